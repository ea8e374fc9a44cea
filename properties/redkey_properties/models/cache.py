"""Probes that hold `step` against `forward`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from redkey_properties.engine.findings import Finding, failed
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.agreement import TwoRoutes, check_agreement
from redkey_properties.models.harness.cases import ModelCase, Stream
from redkey_properties.models.harness.counterexample import find_counterexample
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import SearchSpace, wide_cases
from redkey_properties.models.harness.stale_cache import keyed_on_ids, keyed_on_start
from redkey_properties.models.harness.stepping import (
    being_written,
    build_text,
    feed,
    shortest_prompt,
    stepped,
    stepping_sides,
)
from redkey_spec.claims import cache, causal
from redkey_spec.inputs import Floats, Ids, ModelInputs
from redkey_spec.relations import Same
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Writer


def _space(runner: ModelCaller, weight: float, longest: bool) -> SearchSpace:
    prefixes = (False, runner.accepts("prefix") and runner.model.accepts("step", "prefix"))
    paddings = ("none", *stepping_sides(runner))
    space = SearchSpace(paddings, prefixes=prefixes, budget_weight=weight, try_longest=longest)
    if switch := runner.trial.finding(causal.no_length).smallest:  # the steps must cross it
        return replace(space, always_try=(runner.small_case(switch.length + 2),))
    return space


def _two_routes(
    runner: ModelCaller, inputs: ModelInputs, starts: list[int], same: Same
) -> TwoRoutes:
    gaps = runner.gap(same.one, same.other)
    sizes = np.diff([0, *starts, inputs.ids.shape[1]]).tolist()
    chunks = " + ".join(map(str, sizes if len(sizes) < 8 else [*sizes[:3], "...", sizes[-1]]))
    cause = partial(_cause, runner, inputs, starts, same.other, gaps)
    return TwoRoutes(inputs, gaps, f"forward and step in chunks of {chunks}", cause)


def _full_pass(runner: ModelCaller, inputs: ModelInputs, starts: list[int]) -> Floats:
    """Where outputs depend on the length, each chunk gets a pass over the text so far."""
    if runner.trial.verdict(causal.no_length) is not Verdict.FAIL:
        return runner.run(inputs)
    chunks = pairwise([0, *starts, inputs.ids.shape[1]])
    passes = (runner.run(inputs.part(slots=slice(end)))[:, start:] for start, end in chunks)
    return np.hstack(list(passes))


_WRONG_POSITIONS: dict[str, Callable[[Ids], Ids]] = {
    "positions restart in the cache": lambda right: right * 0,
    "a new token's position is one too low": lambda right: right - 1,
    "a new token's position is one too high": lambda right: right + 1,
}


def _told(
    runner: ModelCaller, inputs: ModelInputs, first_step: int, mistake: Callable[[Ids], Ids]
) -> Floats:
    """What `forward` gives if the tokens after the prompt get wrong positions."""
    right, new = inputs.positions, np.arange(inputs.ids.shape[1]) >= first_step
    wrong = np.where(new, mistake(right), right).clip(0, runner.model.max_length - 1)
    return runner.run(inputs.at(wrong))


def _cause(
    runner: ModelCaller, inputs: ModelInputs, starts: list[int], cached: Floats, gaps: Floats
) -> str:
    """The first explanation that reproduces what `step` gave."""

    def same(one: Floats, other: Floats) -> bool:
        return noise.tolerated(runner, runner.gap(one, other).max())

    steps = partial(feed, runner)
    if not starts or not noise.tolerated(runner, gaps[:, : starts[0]].max()):
        return "Already the first chunk differs, before anything is cached."
    slots, start = np.arange(inputs.ids.shape[1]), starts[-1]
    if runner.trial.claim is cache.chunks:
        other_end = runner.vary(inputs, runner.generator(Stream.CAUSE), ids=slots == slots[-1])
        if same(cached[:, :-1], steps(other_end, starts)[:, :-1]):
            return "Holds one token at a time."
        return "Holds one token at a time. Within a chunk, an output depends on a later token."
    last = inputs.part(slots=slice(start, None))
    alone = replace(last, positions=last.positions * 0)  # which is no target if the start is fixed
    if not runner.first_free and same(cached[:, start:], runner.run(alone)):
        return "Likely cause: the cache is not read; a step equals its token alone."
    # After one cached token, restarting is being one too low. So a longer text must agree too.
    text = replace(build_text(runner, runner.small_case(5)), optional=inputs.optional)
    singles = list(range(1, text.ids.shape[1]))
    for words, mistake in _WRONG_POSITIONS.items() if runner.accepts("positions") else ():
        told = (_told(runner, *case, mistake) for case in ((inputs, starts[0]), (text, 1)))
        if same(cached, next(told)) and same(steps(text, singles), next(told)):
            return f"Likely cause: {words}. `forward` gives the same when it is told so."
    # With absolute positions, only they can tell the copies of a repeated token apart.
    repeated = replace(text, ids=text.ids * 0 + text.ids[0, 0])
    full, singly = runner.run(repeated)[0], steps(repeated, singles)[0]
    if same(singly[-1], singly[0]) and not same(full[-1], full[0]):
        return "Likely cause: positions restart in the cache."
    return ""


_HAS_STEP = declared("step")


@probe(cache.fresh, Writer, needs=_HAS_STEP)
def fresh(trial: Trial[Writer]) -> Finding:
    runner = ModelCaller(trial, afresh=True)

    def at_once(inputs: ModelInputs) -> Floats:
        return stepped(runner, being_written(runner, inputs), [])

    def last_apart(inputs: ModelInputs) -> Floats:
        return feed(runner, inputs, [inputs.ids.shape[1] - 1])

    def test(case: ModelCase) -> Finding | None:
        text, other = build_text(runner, case), build_text(runner, case.redrawn(1))
        wider = build_text(runner, replace(case, rows=case.rows + 1))
        # A stale state may be replaced only when the shape changes, so that comes before `other`.
        same = cache.fresh(partial(feed, runner), text, [wider, other])
        moved = runner.gap(same.one, same.other).max()
        if noise.tolerated(runner, moved):
            return None
        message = f"From state=None, one text gave outputs {moved:.1e} apart at different times."
        return failed(message, show(text))

    finding = find_counterexample(runner, SearchSpace(shortest=2, up_to=8, budget_weight=0.5), test)
    finding = finding.unless(lambda: keyed_on_ids(runner, at_once, stepping_sides(runner)))
    return finding.unless(lambda: keyed_on_start(runner, last_apart))


@probe(cache.steps, Writer, needs=_HAS_STEP)
def steps(trial: Trial[Writer]) -> Finding:
    runner = ModelCaller(trial)

    def compare(case: ModelCase) -> TwoRoutes:
        inputs = build_text(runner, case)
        affordable = max(runner.rounds(replace(case, length=1, source=0)), 4)
        prompt = 1 if case.layout % 2 else case.length // 2
        prompt = max(prompt, shortest_prompt(inputs), case.length - affordable)
        starts = list(range(prompt, case.length))
        forward = partial(_full_pass, runner, starts=starts)
        same = cache.steps(forward, partial(feed, runner), inputs, prompt)
        return _two_routes(runner, inputs, starts, same)

    space = _space(runner, 2.5, True)
    space = replace(space, always_try=(*space.always_try, *wide_cases(runner, space.paddings[-1])))
    finding = check_agreement(runner, space, compare)
    if runner.precision.coarse and not finding.verdict.broken:
        return _unread_cache(runner) or finding
    return finding


def _unread_cache(runner: ModelCaller) -> Finding | None:
    """Coarse rounding can cover a small difference, but not that the cache counts for nothing."""
    moves_forward = 0
    for draw in range(runner.patience // 4):
        before = build_text(runner, runner.small_case(runner.first_free + 2, draw=draw))
        last = before.ids.shape[1] - 1
        after = runner.vary(before, runner.generator(Stream.CAUSE, draw), before.slots == last - 1)
        both = before.above(after)  # in one batch, for a model whose rows share their scales
        first, second = feed(runner, both, [last])[:, last]
        if runner.gap(first, second):
            return None
        moved = runner.gap(*runner.run_both(before, after))[0, last]
        moves_forward += bool(moved > noise.threshold(runner))
    if moves_forward <= runner.patience // 8:
        return None
    message = "Changing the cached token never moved the next step's output, as it does forward's."
    return failed(message, show(before, after))


@probe(cache.chunks, Writer, needs=_HAS_STEP)
def chunks(trial: Trial[Writer]) -> Finding:
    runner = ModelCaller(trial)

    def compare(case: ModelCase) -> TwoRoutes:
        inputs, rng = build_text(runner, case), runner.generator(Stream.CHUNKS, case.layout)
        # The last chunk has several tokens if it can: that is the case that kernels get wrong.
        slots = np.arange(shortest_prompt(inputs), case.length - 1)
        starts = sorted(rng.permutation(slots)[: rng.integers(1, 4)].tolist())
        forward = partial(_full_pass, runner, starts=starts)
        same = cache.chunks(forward, partial(feed, runner), inputs, starts)
        return _two_routes(runner, inputs, starts, same)

    space = replace(_space(runner, 1.5, runner.small), shortest=3)
    if trial.subject.batched_chunks:
        return check_agreement(runner, space, compare)
    finding = check_agreement(runner, replace(space, max_rows=1), compare)
    if finding.verdict is not Verdict.PASS:
        return finding
    return finding.adding("Batches were not tried: its step takes chunks only of one row.")
