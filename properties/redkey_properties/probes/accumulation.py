"""The gradient that a training loop accumulates, held against that of the whole batch."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive
from redkey_properties.engine.registry import declared, probe
from redkey_properties.probes.data.loss_causes import constant_factor
from redkey_properties.probes.data.returned import brief
from redkey_properties.probes.data.runner import try_cases
from redkey_properties.probes.gradients import as_numbers, runner_of, training_batch
from redkey_spec.claims import gradients
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS
from redkey_spec.subjects.learner import Learner
from redkey_spec.subjects.models import EncoderDecoder

_SLOTS = 8  # in a row, that may be scored
_DRAWN = 2, 8, 100  # batches, in each profile
# A large weight's gradient is added up into this many numbers, so that several copies of a real
# model's fit in memory. It is prime, so that no column is summed: a softmax makes such sums 0.
_FOLDED = 65_521
_MIXED = PRECISIONS["bfloat16"]  # what a loop may compute in, though `forward` does not


class _Case(NamedTuple):
    rows: int  # in each micro-batch
    counts: Sequence[int]  # of scored tokens in each, as far as they fit


_PLANNED = (
    *(_Case(1, (1, 8)), _Case(2, (16, 1, 5)), _Case(2, (3, 3))),
    _Case(1, (2, 7, 1, 4, 8, 1, 3, 6, 5)),
    *(_Case(2, (0, 5)), _Case(2, (4, 0, 1, 0))),
)


@probe(gradients.accumulated, Learner, needs=declared("accumulate"))
def accumulated(context: ProbeContext[Learner]) -> Finding:
    precision = runner_of(context).precision
    accumulate, tolerance = partial(_accumulate, context), precision.ceiling
    gaps: list[float] = []

    def test(case: _Case) -> Finding | None:
        batches, counts = _micro_batches(context, case)
        over_parts, whole, _ = gradients.accumulated(accumulate, batches)
        given = f"micro-batches with {counts} scored tokens"
        empty = "" if all(counts) else "A micro-batch without labels should add nothing."
        if not np.isfinite(over_parts).all() or not np.isfinite(whole).all():
            return failed(f"On {given}, the gradient is not finite.", notes=[empty])
        if not whole.any():
            return failed(f"On one batch with {sum(counts)} scored tokens, every gradient is 0.")
        gaps.append(gap := _gap(over_parts, whole))
        if gap <= tolerance:
            return None
        _require_repeatable(context, batches, over_parts, tolerance)
        alone = [accumulate([batch]) for batch, count in zip(batches, counts, strict=True) if count]
        # What is far off may be named despite the rounding of mixed precision.
        cause = _cause(over_parts, whole, alone, max(tolerance, min(gap / 10, _MIXED.ceiling)))
        if not cause and gap <= _MIXED.ceiling:
            return None
        return failed(
            f"Over {given}, the accumulated gradient is {gap:.1%} off that of the same rows as "
            "one batch.",
            notes=[cause, empty],
        )

    counts = st.lists(st.integers(0, 2 * _SLOTS), min_size=2, max_size=6).filter(any)
    cases = st.builds(_Case, st.integers(1, 3), counts)
    held = f"Held on {len(_PLANNED)} batches in 2 to 9 micro-batches, some without labels."
    finding = try_cases(context, cases, _PLANNED, test, held, context.effort(*_DRAWN))
    if not finding.verdict.held:
        return finding
    if max(gaps) > tolerance:
        return inconclusive(
            f"The gradients differ by up to {max(gaps):.1e}, which is too much for "
            f"{precision.name}, but may be the rounding of mixed precision. Accumulate in float32, "
            "or declare the model's precision."
        )
    return finding.adding(f"The gradients differed by at most {max(gaps):.0e}.")


def _micro_batches(
    context: ProbeContext[Learner], case: _Case
) -> tuple[list[MicroBatch], list[int]]:
    """With the number of scored tokens in each."""
    learner, rng = context.subject, context.rng
    slots = min(_SLOTS, learner.model.max_length - learner.shifts)
    batches, counts = [], []
    for count in case.counts:
        chosen = rng.permutation(case.rows * slots).reshape(case.rows, slots) < count
        source, ids, labels, _ = training_batch(context, rng, chosen)
        if learner.shifts and count:  # as in real batches: a label that the shift drops
            labels[:, 0] = ids[:, 0]
        has_source = isinstance(learner.model, EncoderDecoder)
        batches.append((ids, labels, source) if has_source else (ids, labels))
        counts.append(int(chosen.sum()))
    return batches, counts


def _accumulate(context: ProbeContext[Learner], batches: Sequence[MicroBatch]) -> Floats:
    """All gradients as one vector, in which each weight keeps its place from call to call."""
    returned = context.call("accumulate", list(batches))
    sizes = context.cached(_weight_sizes)
    found = {key: _folded(item) for key, item in _items(returned) if item is not None}
    if not found:
        raise Stop(failed(f"accumulate should return gradients, but returned {brief(returned)}."))
    for key, values in found.items():
        if sizes.setdefault(key, len(values)) != len(values):
            raise Stop(failed("accumulate should return the weights' gradients: theirs is a size that no batch changes."))
    # A weight that no token reached, such as an idle expert's, has no gradient.
    return np.concatenate([found.get(key, np.zeros(size)) for key, size in sizes.items()])
