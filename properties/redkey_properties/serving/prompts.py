"""A server answers any prompt, and reads the tokens that the checkpoint gives it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from redkey_properties.engine.diagnose import diagnose
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import has_an_original, holds
from redkey_properties.serving import causes
from redkey_properties.serving.caller import Case, ServerCaller
from redkey_properties.serving.cases import at_each_endpoint, not_ascii, own_texts, server_cases
from redkey_properties.serving.visit import Refused
from redkey_properties.subjects.server import Server
from redkey_spec.claims import server
from redkey_spec.relations import Exact
from redkey_spec.texts import ODD, PARAGRAPHS, common_words

_ODD = [" ".join(texts)[:40] for kind, texts in ODD.items() if kind != "control characters"]
_CHATS = [
    ("", "Hi"),
    ("Be brief.", "Hi"),
    ("", "Hi", "Hello", "Why?"),
    ("Be brief.", PARAGRAPHS[0][:60], "Go on.", "Thanks", "Bye", "Wait"),
    ("", " Hi \n"),
    ("", "Où est 語 🙂?"),
]
# In words, by profile: past the 2,048 and 4,096 tokens at which some servers cut unasked; and the
# most that are sent to pass a limit that is known.
_LONG, _LONGEST = (2_100, 4_200, 33_000), (10_000, 42_000, 270_000)


def odd_texts(caller: ServerCaller) -> list[Case]:
    return [Case(1, written=1, text=text, is_chat=caller.chats) for text in _ODD]


@holds(server.output, Server)
@given(server_cases(), examples=[at_each_endpoint, odd_texts, not_ascii, own_texts])
def output(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    """The visit holds all that comes back to this claim's rules."""
    caller.reply(caller.request(case))
    caller.compared += 1
    yield server.varies([caller.reply(caller.request(each)) for each in at_each_endpoint(caller)])


def _cannot_count(caller: ServerCaller, is_chat: bool) -> str:
    if is_chat not in caller.endpoints:
        return f"The server takes no {'chats' if is_chat else 'completions'}."
    if is_chat and not caller.original.tokenizer.subject.chat:
        return "The original has no chat template."
    return "" if caller.endpoint(is_chat).counts else "Let the server give `usage`."


def _counts(caller: ServerCaller, case: Case) -> Iterator[tuple[int, int]]:
    """The server's and the original's, unless the prompt is no valid one."""
    request = caller.request(case)
    if caller.original.is_sure_of(request.prompt) and (usage := caller.reply(request).usage):
        caller.compared += 1
        yield usage.prompt, len(caller.original.ids(request.prompt))


def plain_prompts(caller: ServerCaller) -> list[Case]:
    cases = *at_each_endpoint(caller), *odd_texts(caller), *own_texts(caller)
    return [replace(case, is_chat=False) for case in cases]


def chats(caller: ServerCaller) -> list[Case]:
    return [Case(1, written=1, text=turns, is_chat=True) for turns in _CHATS]


def _of_other_tokens(caller: ServerCaller, case: Case, failure: Finding) -> Finding:
    others = chats(caller) if case.is_chat else plain_prompts(caller)[:3]
    counted = causes.Counted(
        caller,
        {caller.request(c).prompt: ours for c in (case, *others) for ours, _ in _counts(caller, c)},
    )
    return diagnose(failure, causes.OF_A_CHAT if case.is_chat else causes.OF_A_PROMPT, counted)


@holds(server.prompt, Server, needs=has_an_original, if_broken=_of_other_tokens)
@given(
    server_cases(weight=0, unit="prompts", lacks=lambda caller: _cannot_count(caller, False)),
    examples=[plain_prompts],
)
def prompt(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    for counted, due in _counts(caller, case):
        yield server.prompt(counted, due)


@holds(server.chat, Server, needs=has_an_original, if_broken=_of_other_tokens)
@given(
    server_cases(weight=0, unit="chats", lacks=lambda caller: _cannot_count(caller, True)),
    examples=[chats],
)
def chat(caller: ServerCaller, case: Case) -> Iterator[Exact]:
    for counted, due in _counts(caller, case):
        yield server.chat(counted, due)


class LongPrompts(ServerCaller):
    outcomes: tuple[str, ...] = ()


def long_prompts(caller: ServerCaller) -> list[Case]:
    """A server that states its limit is taken at its word up to there."""
    usual, most = caller.trial.effort(*_LONG), caller.trial.effort(*_LONGEST)
    beyond = caller.limit + 16 if caller.limit else most + 1
    lengths = [usual] * (beyond > most or (beyond > usual and not caller.subject.max_length))
    return [Case(length, written=1) for length in (*lengths, beyond) if length <= most]


def _say_what_it_did(caller: LongPrompts, held: Finding) -> Finding:
    if not caller.outcomes:
        return inconclusive(
            "It gives neither `usage` nor log-probabilities, so a cut can't be seen."
        )
    passes_it = caller.limit and caller.limit < caller.trial.effort(*_LONGEST)
    why = "is too far for this profile" if caller.limit else "is not known: declare `max_length=`"
    coverage = "" if passes_it else f"No prompt passed the server's limit, which {why}."
    return replace(passed(" ".join(caller.outcomes)), coverage=coverage)


@holds(
    server.long_prompt,
    Server,
    if_held=_say_what_it_did,
    if_broken=lambda caller, case, failure: replace(failure, evidence=()),
)
@given(server_cases(through=LongPrompts, weight=0), examples=[long_prompts])
def long_prompt(caller: LongPrompts, case: Case) -> Iterator[Exact]:
    """Each of its words is a token or more."""
    words, caller.compared = common_words(case.length).split(), 1
    request = caller.request(replace(case, text=" ".join(words)))
    try:
        reply = caller.ask(request)
    except Refused:
        caller.outcomes += (f"It refuses a prompt of {len(words):,} words.",)
        return
    if reply.usage:
        yield server.long_prompt(reply.usage.prompt, len(words))
    is_suspect = not reply.usage or len(words) > (caller.subject.max_length or len(words))
    if reply.tokens and is_suspect:
        reply = caller.ask(request)  # now from its cache, so that it rounds as the others will
        for part, at in ("start", 0), ("middle", len(words) // 2), ("end", len(words) - 4):
            changed = " ".join([*words[:at], *islice(caller.words(at), 4), *words[at + 4 :]])
            with suppress(Refused):
                other = caller.ask(caller.request(replace(case, text=changed)))
                yield server.reads(part, reply, other)
    if reply.usage or reply.tokens:
        caller.outcomes += (f"It reads a prompt of {len(words):,} words whole.",)
