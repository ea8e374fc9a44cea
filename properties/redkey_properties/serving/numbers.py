"""A server's numbers are its original's, or else its tokens are."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.cases import through
from redkey_properties.engine.findings import Finding, Stop, inconclusive
from redkey_properties.engine.properties import given, one_case
from redkey_properties.engine.registry import has_an_original, holds
from redkey_properties.reference.rounding import has_few_bits
from redkey_properties.serving.caller import Case, ServerCaller, usual_cases
from redkey_properties.serving.cases import own_texts, server_cases
from redkey_properties.serving.explain import of_a_departure
from redkey_properties.serving.noise import typical_gap
from redkey_properties.serving.quality import quality_of
from redkey_properties.subjects.server import Server
from redkey_spec.claims import server
from redkey_spec.relations import Exact, Relation
from redkey_spec.replies import Reply, Request

_FAR = 2  # bounds, and near ties: no rounding takes a token so far behind
_SHORTEST_LONG = 140  # tokens: past a block of 128
_TEXT_ALONE = 160  # tokens, which a share needs


def beside_the_original(
    caller: ServerCaller, request: Request, reply: Reply, counted: bool = True
) -> Iterator[Relation]:
    """From text alone, only replies that are `counted` add to the share."""
    if reply.has_reasoning or not caller.original.is_sure_of(request.prompt):
        return
    row, noise = caller.original.rescored(request.prompt, reply), caller.yardstick.noise
    caller.compared += counted * len(row.written)
    if reply.tokens and row.written:
        yield server.numbers(row.values, row.originals)
        own = np.array([token.logprob for token in reply.tokens[: len(row.written)]])
        yield server.best(own, row.logprobs[:-1].max(axis=1))
    elif request.top and counted and not reply.tokens:
        yield server.tokens(reply)
    if not noise.routers:  # a near tie between experts can move a token any distance
        far = _FAR * max(noise.bound, server.NEAR_TIE)
        yield server.never_far_behind(row.behind_with_the_next, far)
    if counted and not reply.tokens:
        yield server.mostly_the_best(row.behind, noise.bound)


def _require_the_same_tokens(caller: ServerCaller) -> None:
    if caller.misreads_prompts:
        claim = server.chat if caller.chats else server.prompt
        raise Stop(inconclusive(f"It rests on {claim.id}, which failed."))
    if caller.chats and not caller.original.tokenizer.subject.chat:
        raise Stop(inconclusive("The server takes only chats, and the original has no template."))


def short_rows(caller: ServerCaller) -> Iterator[Case]:
    _require_the_same_tokens(caller)
    yield from (*usual_cases(caller), *own_texts(caller))
    if not caller.has_numbers:
        yield from (Case(30, 32, draw) for draw in range(_TEXT_ALONE // 32 * 3))


def chats_too(caller: ServerCaller) -> list[Case]:
    """Another template may give as many tokens, and a long chat may take a path of its own."""
    is_due = not caller.chats and caller.trial.verdict(server.chat).held
    short = Case(1, 16, text=("Be brief.", "Why is the sky blue?"), is_chat=True)
    return [short, Case(_SHORTEST_LONG, 8, is_chat=True)] * is_due


def long_rows(caller: ServerCaller) -> list[Case]:
    """The longest that the original can afford, and one past each length that it names."""
    budget, limit = caller.original.calls.budget, caller.limit or 0
    edges = (edge for edge in caller.original.model.all_edges if edge < limit)
    lengths = {_SHORTEST_LONG, budget.longest, *filter(None, map(budget.crossing, edges))}
    return [Case(length, 16, draw=length) for length in sorted({min(n, limit) for n in lengths})]


class Numbers(ServerCaller):
    longest = 0  # row that was compared


def _say_how_alike(caller: Numbers, held: Finding) -> Finding:
    noise, words, _ = caller.yardstick
    held = held.adding(f"The longest row had {caller.longest:,} tokens.")
    said = [words]
    if caller.has_numbers:
        gap = typical_gap([caller.rescored(case) for case in usual_cases(caller)])
        held = held.adding(f"They are typically {gap:.1e} nats from the original's; {noise}.")
        # Weights of 8 bits round about as bfloat16 does, so an estimate can't tell the two apart.
        is_lossy = noise.precision.lossy and noise.precision.name != "float16"
        said += [str(caller.trial.cached(quality_of))] if is_lossy or caller.subject.max_kl else []
    else:
        said += ["Without `logprobs`, only a fault that changes which token is best can show."]
    held = replace(held, coverage=" ".join(filter(None, said)))
    edges = caller.original.model.all_edges
    if missed := [edge for edge in edges if caller.longest <= edge < (caller.limit or 0) - 64]:
        doubt = f"No row passed its edge at {missed[0]:,} tokens. Try `--profile thorough`."
    elif has_few_bits(noise.precision.name) and not caller.subject.max_kl:
        doubt = "Gross faults can hide in so few bits. Say what loss you accept with `max_kl=`."
    else:
        return held
    return replace(inconclusive(f"{doubt} {held.message}"), coverage=held.coverage)


@holds(
    server.numbers, Server, needs=has_an_original, if_broken=of_a_departure, if_held=_say_how_alike
)
@given(
    server_cases(through=Numbers, unit="tokens", weight=2),
    # Chats come last: only once plain prompts of every length agree is a chat's path to blame.
    examples=[short_rows, long_rows, chats_too],
)
def numbers(caller: Numbers, case: Case) -> Iterator[Relation]:
    if case.written > 16 and caller.compared >= _TEXT_ALONE:
        return
    reply = caller.reply(request := caller.request(case))
    before = caller.compared
    yield from beside_the_original(caller, request, reply)
    if caller.compared > before:
        caller.longest = max(caller.longest, len(caller.original.ids(request.prompt)))


def _unless_too_close(caller: ServerCaller, held: Finding) -> Finding:
    quality, limit = caller.trial.cached(quality_of), caller.subject.max_kl or 0
    if quality.loss.high > limit:
        return inconclusive(f"It is too close to max_kl={limit:g} to call. {quality}")
    return replace(held, message="")


@holds(
    server.numbers,
    Server,
    needs=lambda subject: "" if subject.max_kl else "It has no `max_kl=`.",
    if_held=_unless_too_close,
)
@given(through(ServerCaller), examples=[one_case])
def within_the_accepted_loss(caller: ServerCaller, case: None) -> Iterator[Exact]:
    _require_the_same_tokens(caller)
    if not caller.has_numbers:
        raise Stop(inconclusive("`max_kl=` needs the server's `logprobs`."))
    quality = caller.trial.cached(quality_of)
    yield server.quality(quality.loss.low, caller.subject.max_kl or 0, str(quality))
