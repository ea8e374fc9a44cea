"""A request has one answer, by whatever route the server comes to it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from threading import Barrier

from redkey_properties.engine.diagnose import diagnose
from redkey_properties.engine.findings import Finding, Stop, skipped, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.engine.search import Search
from redkey_properties.serving import causes
from redkey_properties.serving.caller import Case, ServerCaller, usual_cases
from redkey_properties.serving.cases import (
    at_each_endpoint,
    holds_but_for_near_ties,
    not_ascii,
    server_cases,
)
from redkey_properties.serving.noise import of_a_black_box
from redkey_properties.serving.numbers import beside_the_original
from redkey_properties.serving.replies import lacks_numbers, one_at_each_endpoint
from redkey_properties.serving.visit import Refused
from redkey_properties.subjects.server import Server
from redkey_spec.claims import server
from redkey_spec.relations import Relation, Same
from redkey_spec.replies import Reply, Request

_WARM, _HOT = 0.6, 2.0  # temperatures


def _further(
    caller: ServerCaller, request: Request, one: Reply, other: Reply
) -> Iterator[Relation]:
    """Beside a claim's own rule: what tells a near tie from a fault where there are no numbers.

    The original also catches what spoils both replies alike, as a wrong entry in a cache does.
    """
    caller.compared += 1
    if not (one.tokens and other.tokens):
        share = server.seldom_part(
            one, other, one.usage.written if one.usage else request.max_tokens
        )
        caller.partings += share.hits, share.trials
        yield share
    if caller.follows_its_original:
        for reply in (one, other) if request.is_chat == caller.chats else ():
            yield from beside_the_original(caller, request, reply, counted=False)


def _say_how_finely(caller: ServerCaller, held: Finding) -> Finding:
    if caller.follows_its_original:
        return held.adding("They were held against the original too.")
    if caller.has_numbers:
        return held.adding(
            f"They may differ by {of_a_black_box(caller.subject.precision).bound:.2g} nats."
        )
    limit = (
        "From text alone, a route shows a fault only if that changes replies within a few tokens."
    )
    return replace(held, coverage=limit)


def _of_another_choice(caller: ServerCaller, case: Case | None, failure: Finding) -> Finding:
    requests = map(caller.request, filter(None, [case, *usual_cases(caller)]))
    choices = [
        c for request in requests for c in causes.own_choices(request, caller.reply(request))
    ]
    return diagnose(failure, [causes.PENALTY], choices)


@holds_but_for_near_ties(server.greedy, if_broken=_of_another_choice)
@given(server_cases(), examples=[at_each_endpoint])
def greedy(caller: ServerCaller, case: Case) -> Iterator[Relation]:
    """Without numbers, it must repeat itself. The first reply may be a cold one, so is left out."""
    if (first := caller.reply(request := caller.request(case))).tokens:
        caller.compared += 1
        yield from server.greedy(first)
    else:
        second, third = caller.ask(request), caller.ask(request)
        yield from server.same_answer(second, third, "two replies to one request")
        yield from _further(caller, request, second, third)


def _at_a_temperature(caller: ServerCaller, case: Case, divisor: float) -> Iterator[Same]:
    cold = caller.reply(request := caller.request(case))
    warm = caller.reply(replace(request, max_tokens=1, temperature=_WARM))
    if cold.tokens and warm.tokens:
        caller.compared += 1
        yield server.temperature(*server.side_by_side(cold.tokens[:1], warm.tokens), divisor)


_FIRST_TOKENS = server_cases(lacks=lacks_numbers)


@given(_FIRST_TOKENS, examples=[usual_cases])
def after_the_temperature(caller: ServerCaller, case: Case) -> Iterator[Same]:
    yield from _at_a_temperature(caller, case, _WARM)


def _unless_taken_after_it(caller: ServerCaller, case: Case, failure: Finding) -> Finding:
    other = Search(after_the_temperature, caller.trial).run()
    return variant("after_temperature", other.message) if other.verdict.held else failure


def _unless_ignored(caller: ServerCaller, held: Finding) -> Finding:
    requests = [caller.request(case) for case in usual_cases(caller)]
    for request, ask in product(requests, (caller.reply, caller.ask)):  # two draws of each
        if ask(replace(request, temperature=_HOT)).text != caller.reply(request).text:
            return held
    return skipped(f"Let the server sample: at a temperature of {_HOT:g} it writes as at 0.")


@holds(server.temperature, Server, if_broken=_unless_taken_after_it, if_held=_unless_ignored)
@given(_FIRST_TOKENS, examples=[usual_cases])
def temperature(caller: ServerCaller, case: Case) -> Iterator[Same]:
    yield from _at_a_temperature(caller, case, 1)


@holds(server.temperature, Server, if_held=lambda _, held: replace(held, message=""))
@given(server_cases(weight=0, lacks=lacks_numbers), examples=[lambda c: usual_cases(c)[:1]])
def sampled_tokens(caller: ServerCaller, case: Case) -> Iterator[Relation]:
    """Each has its own log-probability, and not that of the best."""
    caller.compared += 1
    yield from server.as_listed(caller.reply(caller.request(case, temperature=_HOT)))


@holds_but_for_near_ties(server.streamed, if_held=_say_how_finely)
@given(server_cases(unit="pairs of replies"), examples=[one_at_each_endpoint, not_ascii])
def streamed(caller: ServerCaller, case: Case) -> Iterator[Relation]:
    whole = caller.reply(request := caller.request(case))
    try:
        stream = caller.ask(replace(request, stream=True))
    except Refused:  # some list no tokens in a stream
        try:
            stream = caller.ask(replace(request, stream=True, top=0))
        except Refused as refusal:
            raise Stop(skipped(f"Let the server stream. It says: {refusal.words}.")) from None
    if not stream.is_streamed:
        raise Stop(skipped("Let the server stream: it ignores `stream`."))
    yield from server.streamed(whole, stream)
    if stream.tokens and not stream.has_reasoning:
        yield server.tokens(stream)
    yield from _further(caller, request, whole, stream)


def _lacks_completions(caller: ServerCaller) -> str:
    if False not in caller.endpoints:
        return "Let the server take completions."
    if caller.frames_prompts:
        return "Let the server take a completion's prompt as it is, without the chat template."
    return "" if caller.endpoint(False).counts else "Let the server give `usage`."


@holds_but_for_near_ties(server.continued, if_held=_say_how_finely)
@given(server_cases(unit="pairs of replies", lacks=_lacks_completions), examples=[usual_cases])
def continued(caller: ServerCaller, case: Case) -> Iterator[Relation]:
    """It is compared only if the beginning, read as text, has as many tokens as were written."""
    count = 1 + case.length % 7
    whole = caller.reply(request := caller.request(replace(case, is_chat=False)))
    start = caller.reply(replace(request, max_tokens=count))
    if start.finish != "length" or not (whole.text.startswith(start.text) and start.text.isascii()):
        return
    longer = replace(
        request, prompt=f"{request.prompt}{start.text}", max_tokens=case.written - count
    )
    resumed = caller.ask(longer)
    if start.usage and resumed.usage and resumed.usage.prompt == start.usage.total:
        rest = Reply(whole.text.removeprefix(start.text), whole.finish, tokens=whole.tokens[count:])
        yield from server.continued(rest, resumed)
        yield from _further(caller, longer, resumed, rest)


def _unseen(caller: ServerCaller, case: Case) -> str:
    """A passage that no cache has from another claim, case or run."""
    turn = int(caller.trial.rng.integers(2**32))
    start = "".join(next(caller.words(caller.subject.nonce, turn, n)) for n in range(4))
    return f"{start.lstrip()} {caller.passage(case)}"


def _for(caller: ServerCaller, text: str, written: int, **options: object) -> Request:
    return caller.request(Case(1, written, text=text), **options)


def long_enough_to_cache(caller: ServerCaller) -> list[Case]:
    """Caches keep blocks of 16 to 256 tokens."""
    return [Case(length, 8, draw=length) for length in (45, min(300, (caller.limit or 600) // 2))]


@holds_but_for_near_ties(server.prefix, if_held=_say_how_finely)
@given(server_cases(unit="pairs of replies", weight=1), examples=[long_enough_to_cache])
def prefix(caller: ServerCaller, case: Case) -> Iterator[Relation]:
    text = _unseen(caller, case)
    other = f"{text[: len(text) * 7 // 8]} and so, as we were saying"
    request, branch = (_for(caller, each, case.written) for each in (text, other))
    cold = caller.ask(request)
    after_a_prefix, warm = caller.ask(branch), caller.ask(request)
    yield from server.prefix(cold, warm)
    yield from _further(caller, request, cold, warm)
    again = caller.ask(branch)
    yield from server.prefix(after_a_prefix, again)
    yield from _further(caller, branch, after_a_prefix, again)


@holds(server.prefix, Server, if_held=lambda _, held: replace(held, message=""))
@given(
    server_cases(weight=0, lacks=lacks_numbers),
    examples=[lambda caller: long_enough_to_cache(caller)[:1]],
)
def own_start(caller: ServerCaller, case: Case) -> Iterator[Relation]:
    """Either word is one token, so later ones keep their places. Only warm replies round alike."""
    text = _unseen(caller, case)
    one, other = (_for(caller, f"{word} {text}", 4) for word in "AI")
    _, first, second = map(caller.ask, (one, one, other))
    caller.compared += 1
    if first.tokens and second.tokens:
        yield server.own_start(first.tokens, second.tokens)
    if caller.follows_its_original:
        yield from beside_the_original(caller, other, second, counted=False)


@holds_but_for_near_ties(server.concurrent, if_held=_say_how_finely)
@given(server_cases(unit="pairs of replies"), examples=[lambda _: [Case(24)]])
def concurrent(caller: ServerCaller, case: Case) -> Iterator[Relation]:
    """Half are asked alone beforehand, and half afterwards, so that these are cold among others."""

    def request(index: int, scale: float, **options: object) -> Request:
        passage = Case(max(round(case.length * scale), 1), draw=case.draw + index)
        return _for(caller, _unseen(caller, passage), case.written, **options)

    watched = [request(n, scale) for n, scale in enumerate((1, 0.2, 2, 0.6))]
    others = [request(4, 0.5, temperature=_HOT, top=0), request(5, 1.5, max_tokens=3)]
    before = [caller.ask(each) for each in watched[:2]]
    together = _at_once(caller, [others[0], *watched, others[1]])[1:-1]
    alone = [*before, *map(caller.ask, watched[2:])]
    for each, one, other in zip(watched, alone, together, strict=True):
        yield from server.concurrent(one, other)
        yield from _further(caller, each, one, other)


def _at_once(caller: ServerCaller, requests: list[Request]) -> list[Reply]:
    all_ready = Barrier(len(requests))

    def ask(request: Request) -> Reply:
        all_ready.wait()
        return caller.ask(request)

    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(ask, requests))
