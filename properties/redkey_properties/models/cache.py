"""Feeding a text piece by piece gives what one pass over the whole text gives."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import because
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds
from redkey_properties.models.harness import cache_causes, memos, noise
from redkey_properties.models.harness.caller import SHORT, ModelCaller
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_properties.models.harness.cases import calling, model_cases, only_examples
from redkey_properties.models.harness.examples import far_positions, wide_padded_batches
from redkey_properties.models.harness.influence import Influence
from redkey_properties.models.harness.stepping import shortest_prompt
from redkey_properties.subjects.models import Writer
from redkey_spec.claims import cache, causal
from redkey_spec.inputs import Floats, Forward, ModelInputs
from redkey_spec.relations import Different, Same

_HAS_STEP = declared("step")
afresh, stepping = calling("step", afresh=True), calling("step")


@holds(cache.fresh, Writer, needs=_HAS_STEP)
@given(model_cases(through=afresh, shortest=2, longest=lambda model: SHORT, weight=0.5))
def fresh(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    text, last = model.inputs(case), [case.length - 1]
    due = model.feed(text, last)
    # A stale state may be replaced only when the shape changes, so that comes first.
    for other in replace(case.redrawn(0), rows=case.rows + 1), case.redrawn(1):
        model.feed(model.inputs(other), last)
    yield cache.fresh(model.feed, text, last, due, "other texts")


@holds(cache.fresh, Writer, if_broken=lambda model, case, failure: because(failure, memos.BY_IDS))
@given(only_examples(through=afresh, padded="also"), examples=[memos.a_padded_batch])
def no_memo_by_ids(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    if found := memos.met_unpadded(model, case, partial(model.feed, starts=[])):
        yield cache.fresh(model.feed, found[0], [], found[1], "the same ids without padding")


@holds(cache.fresh, Writer, if_broken=lambda model, case, failure: because(failure, memos.BY_START))
@given(only_examples(through=afresh), examples=[memos.two_long_prompts])
def no_memo_by_start(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    (text, others), last = model.draw(case), [case.length - 1]
    twin, first = memos.begins_alike(model, text, others), model.feed(text, last)
    continued_alike = not model.gap(first, model.feed(twin, last))[-1, -1]
    # A cache that is simply wrong is so the first time too, and is for another claim to find.
    if continued_alike and model.agree(model.run(text), first):
        yield cache.fresh(model.feed, twin, last, model.run(twin), "a text that begins alike")


def _full_pass(model: ModelCaller, starts: list[int]) -> Forward:
    """Where outputs depend on the length, each chunk gets a pass over the text so far."""

    def so_far(inputs: ModelInputs) -> Floats:
        chunks = pairwise([0, *starts, len(inputs.slots)])
        return np.hstack([model.run(inputs.part(slots=slice(b)))[:, a:] for a, b in chunks])

    return so_far if model.trial.has_failed(causal.no_length) else model.run


def past_the_switch(model: ModelCaller) -> list[ModelCase]:
    """The steps must cross the length at which outputs are known to change."""
    switch = model.trial.finding(causal.no_length).smallest
    return [model.small_case(switch.length + 2)] if switch else []


def over_each_edge(model: ModelCaller) -> list[ModelCase]:
    """Its last steps cross it, where a rolling buffer wraps round, or a page of any size opens."""
    page = 2 ** (min(model.budget.longest - 2, 256 if model.small else 128).bit_length() - 1)
    edges = page, *filter(model.budget.crossing, model.subject.all_edges)
    return [model.small_case(edge + 2) for edge in edges if edge >= 1]


def _singles(model: ModelCaller, case: ModelCase) -> list[int]:
    affordable = max(model.rounds(replace(case, length=1, source=0)), 4)
    prompt = 1 if case.layout % 2 else case.length // 2
    first = max(prompt, shortest_prompt(model.inputs(case)), case.length - affordable)
    return list(range(first, case.length))


@holds(
    cache.steps,
    Writer,
    needs=_HAS_STEP,
    if_broken=cache_causes.of_steps(_singles, cache_causes.STEPS),
)
@given(
    model_cases(
        through=stepping,
        padded="also",
        prefixed="also",
        weight=2.5,
        to_the_limit="always",
        across_edges=True,
    ),
    examples=[past_the_switch, over_each_edge, far_positions, wide_padded_batches],
)
def steps(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    starts = _singles(model, case)
    prompt = case.length - len(starts)
    yield cache.steps(_full_pass(model, starts), model.feed, model.inputs(case), prompt)


def one_cached_token(model: ModelCaller) -> list[ModelCase]:
    return [model.small_case(model.first_free + 2)] if model.precision.coarse else []


def _nor_does_forward(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding | None:
    influence = Influence(model)
    moves = (
        influence.moved(case.redrawn(n), case.length - 2)[0, -1] for n in range(model.draws // 4)
    )
    return failure if np.median(list(moves)) > influence.threshold else None


@holds(cache.steps, Writer, unless=_nor_does_forward)
@given(only_examples(through=calling("step", rounding=noise.no_noise)), examples=[one_cached_token])
def reads_its_cache(model: ModelCaller, case: ModelCase) -> Iterator[Different]:
    yield cache.reads_its_cache(model.feed, *model.draw(case))


def _chunks(model: ModelCaller, case: ModelCase) -> list[int]:
    """The last chunk has several tokens if it can: that is the case that kernels get wrong."""
    rng = model.generator(Stream.CHUNKS, case.layout)
    slots = np.arange(shortest_prompt(model.inputs(case)), case.length - 1)
    return sorted(rng.permutation(slots)[: rng.integers(1, 4)].tolist())


def _rows_with_chunks(model: Any) -> int:
    return 256 if model.subject.batched_chunks else 1


def _say_if_unbatched(model: ModelCaller, held: Finding) -> Finding:
    said = "Batches were not tried: its step takes chunks only of one row."
    return held.adding(said) if _rows_with_chunks(model) == 1 else held


@holds(
    cache.chunks,
    Writer,
    needs=_HAS_STEP,
    if_broken=cache_causes.of_steps(_chunks, cache_causes.CHUNKS),
    if_held=_say_if_unbatched,
)
@given(
    model_cases(
        through=stepping,
        shortest=3,
        max_rows=_rows_with_chunks,
        padded="also",
        prefixed="also",
        weight=1.5,
        to_the_limit="if small",
    ),
    examples=[past_the_switch],
)
def chunks(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    starts = _chunks(model, case)
    yield cache.chunks(_full_pass(model, starts), model.feed, model.inputs(case), starts)
