"""A reply's tokens, its counts and its end agree with what was asked and what came back."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.diagnose import diagnose
from redkey_properties.engine.findings import Finding, Stop, inconclusive, skipped, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import has_an_original, holds
from redkey_properties.serving import causes
from redkey_properties.serving.caller import Case, ServerCaller, usual_cases
from redkey_properties.serving.cases import (
    at_each_endpoint,
    holds_but_for_near_ties,
    not_ascii,
    own_texts,
    server_cases,
)
from redkey_properties.serving.numbers import long_rows
from redkey_properties.serving.visit import Refused
from redkey_properties.subjects.server import Server
from redkey_spec.claims import server
from redkey_spec.relations import Exact
from redkey_spec.replies import Reply, Request

_UNWRITTEN = "§§"
_SHORTEST = 8  # characters of a reply, in which a stop string can be placed
_ENOUGH_ENDS = 2
_SAYS_YES = ("", "Say yes.", "Yes.", "Say yes.", "Yes.", "Say yes.")


def lacks_numbers(caller: ServerCaller) -> str:
    if any(endpoint.top for endpoint in caller.endpoints.values()):
        return ""
    return "Let the server give `logprobs`, with the likeliest tokens at each place."


@holds(server.tokens, Server)
@given(server_cases(lacks=lacks_numbers), examples=[at_each_endpoint, not_ascii, own_texts])
def tokens(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    reply = caller.reply(request := caller.request(case))
    if request.top and not reply.has_reasoning:
        caller.compared += 1
        yield server.tokens(reply)


@holds(
    server.tokens, Server, needs=has_an_original, if_held=lambda _, held: replace(held, message="")
)
@given(server_cases(weight=0, lacks=lacks_numbers), examples=[at_each_endpoint])
def known_tokens(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    reply = caller.reply(caller.request(case))
    caller.compared += 1
    if reply.text.isascii():  # servers spell a character's parts in many ways
        yield server.known([t for token in reply.tokens for t in token.top], caller.original.id_of)


def _tokens_in(caller: ServerCaller, request: Request, reply: Reply) -> int | None:
    """By the server's own list, or else by the original. A list may merge a character's parts."""
    if reply.tokens:
        listed = reply.tokens_of_the_text
        is_plain = reply.text.isascii() and all(token.text for token in listed)
        return len(listed) if is_plain and reply.joined(listed) == reply.text else None
    if not caller.follows_its_original or request.is_chat != caller.chats:
        return None
    rescored = caller.original.rescored(request.prompt, reply)
    return len(rescored.written) if rescored.is_whole else None


def chat_that_ends(caller: ServerCaller) -> list[Case]:
    """Where each answer has been short, the next will be."""
    return [Case(1, text=_SAYS_YES, is_chat=True)] if True in caller.endpoints else []


@holds_but_for_near_ties(server.counts)
@given(server_cases(), examples=[at_each_endpoint, not_ascii, chat_that_ends])
def counts(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    replies, cut_short = [], [] if case.text == _SAYS_YES else [1 + case.length % 3]
    for written in (*cut_short, case.written):
        request = caller.request(case, max_tokens=written)
        replies.append(reply := caller.reply(request))
        found = None if reply.has_reasoning else _tokens_in(caller, request, reply)
        yield from server.counts(request, reply, found)
    caller.compared += len(replies)
    if cut_short:
        yield from server.with_more_room(*replies)


def _across_tokens(text: str) -> str:
    return text[len(text) // 2 - 2 :][:6]


def _stopped(
    caller: ServerCaller, request: Request, strings: tuple[str, ...], stream: bool
) -> Reply:
    stream &= caller.trial.verdict(server.streamed).held
    try:
        return caller.reply(replace(request, stop=strings, stream=stream, top=0))
    except Refused as refusal:
        raise Stop(skipped(f"Let the server take `stop`. It says: {refusal.words}.")) from None


def _can_be_stopped(reply: Reply) -> bool:
    return len(reply.text) >= _SHORTEST and reply.text.isascii()


def _of_a_stop(caller: ServerCaller, case: Case, failure: Finding) -> Finding:
    request = caller.request(case)
    whole = caller.reply(request).text
    stopped = caller.reply(replace(request, stop=(string := _across_tokens(whole),))).text
    return diagnose(failure, causes.OF_A_STOP, causes.Stopped(whole, stopped, string))


def one_at_each_endpoint(caller: ServerCaller) -> list[Case]:
    return [case for case in at_each_endpoint(caller) if case.length == 20]


@holds_but_for_near_ties(server.stop, if_broken=_of_a_stop)
@given(server_cases(), examples=[at_each_endpoint])
def stop(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    """The earlier of two strings counts. A stream must hold back what may begin one."""
    whole = caller.reply(request := caller.request(case))
    if _can_be_stopped(whole):
        early, late = _across_tokens(whole.text), whole.text[len(whole.text) * 3 // 4 :][:2]
        in_the_prompt = "".join(request.prompt)[-6:]
        for strings, stream in ((late, early, in_the_prompt), False), ((early,), True):
            caller.compared += 1
            yield from server.stop(whole, _stopped(caller, request, strings, stream), strings)


def _unless_withheld(caller: ServerCaller, case: Case, failure: Finding) -> Finding:
    whole = caller.reply(request := caller.request(case))
    beginning = whole.text[-2:]
    stopped = _stopped(caller, request, (beginning + _UNWRITTEN,), stream=True)
    # The beginning spans two words at most. Tokens before it wait too, while each ends in one.
    earlier = whole.text.removeprefix(stopped.text).split()[:-2]
    is_withheld = all(word.endswith((beginning[0], beginning)) for word in earlier)
    if is_withheld and stopped.finish == whole.finish == "length":
        return variant("withholds_a_beginning", failure.message)
    return failure


@holds_but_for_near_ties(
    server.stop, if_broken=_unless_withheld, if_held=lambda _, held: replace(held, message="")
)
@given(server_cases(weight=0, shrinks=0), examples=[one_at_each_endpoint])
def stop_that_only_begins(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    whole = caller.reply(request := caller.request(case))
    caller.compared += 1
    if _can_be_stopped(whole):
        strings = (whole.text[-2:] + _UNWRITTEN,)
        yield from server.stop(whole, _stopped(caller, request, strings, stream=True), strings)


class Endings(ServerCaller):
    ends = 0  # replies that came to one


def prompts_that_end(caller: Endings) -> list[Case]:
    """Those that are made to end, and then others that may if they have room."""
    model = caller.original.model
    cases = chat_that_ends(caller) if caller.trial.verdict(server.chat).held else []
    if not caller.chats and model.eos_id is not None:
        cases.append(Case(1, text=f"Yes.{caller.original.pieces[model.eos_id]}" * 4 + "Yes"))
    return [*cases, *usual_cases(caller), *(Case(8, 48, draw) for draw in range(6))]


def long_rows_that_ended(caller: Endings) -> list[Case]:
    """A reply that ends at once has given no numbers to compare."""
    return [c for c in long_rows(caller) if caller.reply(caller.request(c)).finish != "length"]


def _unless_none_ended(caller: Endings, held: Finding) -> Finding:
    if not caller.ends:
        return inconclusive("Neither it nor the original came to an end in any reply.")
    return held.adding(f"{caller.ends} came to an end.")


@holds(server.ending, Server, needs=has_an_original, if_held=_unless_none_ended)
@given(server_cases(through=Endings, weight=0), examples=[prompts_that_end, long_rows_that_ended])
def ending(caller: Endings, case: Case) -> Iterator[Exact]:
    if caller.ends >= _ENOUGH_ENDS and case not in long_rows(caller):
        return
    if caller.misreads_prompts:
        raise Stop(inconclusive("It does not read the original's tokens."))
    original, reply = caller.original, caller.reply(request := caller.request(case))
    # A server may rightly take a special token that is written out for plain text.
    if reply.has_reasoning or (
        reply.usage and reply.usage.prompt != len(original.ids(request.prompt))
    ):
        return
    row, ends = caller.rescored(case), original.end_ids(request.is_chat)
    bound = max(2 * caller.yardstick.noise.bound, server.NEAR_TIE / 4)  # two tokens may be off
    caller.compared += 1
    for end in ends:
        yield server.unwritten(reply.text, original.pieces[end])
    count = next((n for n, token in enumerate(row.written) if token in ends), len(row.written))
    has_stopped = row.is_whole and reply.finish != "length"
    went_on = count + (not has_stopped and count < case.written)
    if ends and went_on:
        others = np.delete(row.logprobs[:went_on], ends, axis=1).max(axis=1)
        yield server.ending(float((row.logprobs[:went_on, ends].max(axis=1) - others).max()), bound)
    if has_stopped and original.special_ids:
        caller.ends, last = caller.ends + 1, row.logprobs[count]
        yield server.not_before(float(last.max() - last[original.special_ids].max()), bound)
