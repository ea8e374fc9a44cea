"""The gradient that a training loop accumulates, held against that of the whole batch."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.data.returned import brief
from redkey_properties.data.runner import try_cases
from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.causes import constant_factor
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import EncoderDecoder
from redkey_properties.training.gradients import as_numbers, runner_of, training_batch
from redkey_spec.claims import gradients
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS

_SLOTS = 8  # in a row, that may be scored
_DRAWN = 2, 8, 100  # batches, in each profile
# The gradients are added up into this many numbers, so that several copies of a real model's fit
# in memory. It is prime, so that no column is summed: a softmax makes such sums 0.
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
def accumulated(trial: Trial[Learner]) -> Finding:
    precision = runner_of(trial).precision
    accumulate = partial(_accumulate, trial)
    gaps: list[float] = []
    wholes: list[Floats] = []

    def test(case: _Case) -> Finding | None:
        batches, counts = _micro_batches(trial, case)
        in_parts, whole, *_ = gradients.accumulated(accumulate, batches)
        given = f"micro-batches with {counts} scored tokens"
        empty = "" if all(counts) else "A micro-batch without labels should add nothing."
        if not np.isfinite(whole).all() or not whole.any():
            what = "0" if np.isfinite(whole).all() else "not finite"
            return failed(f"On one batch with {sum(counts)} scored tokens, the gradient is {what}.")
        if not np.isfinite(in_parts).all():
            return failed(f"Over {given}, the gradient is not finite.", notes=[empty])
        wholes.append(whole)
        gaps.append(gap := _gap(in_parts, whole))
        if gap <= max(precision.ceiling, _MIXED.ceiling):
            return None
        if (again := _gap(accumulate(batches), in_parts)) > gap / 2:
            return failed(
                f"Two calls on the same micro-batches gave gradients that are {again:.1%} apart.",
                notes=["Clear the gradients first, take no step, and turn dropout off."],
            )
        alone = [accumulate([batch]) for batch in compress(batches, counts)]
        cause = _cause(in_parts, whole, alone, min(gap / 5, _MIXED.ceiling))
        return failed(
            f"Over {given}, the accumulated gradient is {gap:.1%} off that of the same rows as "
            "one batch.",
            notes=[cause, empty],
        )

    counts = st.lists(st.integers(0, 2 * _SLOTS), min_size=2, max_size=6).filter(any)
    cases = st.builds(_Case, st.integers(1, 3), counts)
    held = f"Held on {len(_PLANNED)} batches in 2 to 9 micro-batches, some without labels."
    finding = try_cases(trial, cases, _PLANNED, test, held, trial.effort(*_DRAWN))
    if not finding.verdict.held:
        return finding
    if max(_gap(whole, wholes[0]) for whole in wholes) <= _MIXED.ceiling:
        return failed("accumulate returned much the same for every batch, so it is no gradient.")
    if max(gaps) > precision.ceiling:
        return inconclusive(
            f"The gradients differ by up to {max(gaps):.1e}, which is too much for "
            f"{precision.name}, but may be the rounding of mixed precision. Accumulate in float32, "
            "or declare the model's precision."
        )
    return finding.adding(f"The gradients differed by at most {max(gaps):.0e}.")


def _gap(one: Floats, other: Floats) -> float:
    return float(np.linalg.norm(one - other) / np.linalg.norm(other))


def _cause(in_parts: Floats, whole: Floats, alone: list[Floats], tolerance: float) -> str:
    """`alone` has the gradient of each micro-batch with labels, as a batch of its own."""

    def is_a_multiple(of: Floats) -> bool:
        return _gap(of * (in_parts @ of) / (of @ of), in_parts) <= tolerance

    if is_a_multiple(whole):
        return f"It is off by {constant_factor(float(in_parts @ whole / (whole @ whole)))}."
    if len(alone) > 1 and is_a_multiple(np.sum(alone, axis=0)):
        return (
            "It is a mean of means: each micro-batch weighs the same, however many tokens it "
            "scores. Divide each one's sum by the scored tokens of all."
        )
    for which, gradient in ("first", alone[0]), ("last", alone[-1]):
        if is_a_multiple(gradient):
            return f"Only the {which} micro-batch counts."
    return ""


def _micro_batches(trial: Trial[Learner], case: _Case) -> tuple[list[MicroBatch], list[int]]:
    """With the number of scored tokens in each."""
    learner, rng = trial.subject, trial.rng
    slots = min(_SLOTS, learner.model.max_length - learner.shifts)
    batches: list[MicroBatch] = []
    counts = []
    for count in case.counts:
        chosen = rng.permutation(case.rows * slots).reshape(case.rows, slots) < count
        source, ids, labels, *_ = training_batch(trial, rng, chosen)
        if learner.shifts and count:  # as in real batches: a label that the shift drops
            labels[:, 0] = ids[:, 0]
        has_source = isinstance(learner.model, EncoderDecoder)
        batches.append((ids, labels, source) if has_source else (ids, labels))
        counts.append(int(chosen.sum()))
    return batches, counts


def _accumulate(trial: Trial[Learner], batches: Sequence[MicroBatch]) -> Floats:
    """All gradients, folded into one vector. A weight's name decides where it begins."""
    returned = trial.call("accumulate", list(batches))
    folded, size = np.zeros(_FOLDED), 0
    for name, gradient in _gradients("", returned):
        numbers = as_numbers(gradient).ravel()
        start = zlib.crc32(name.encode()) % _FOLDED
        padded = np.pad(numbers, (start, -(start + len(numbers)) % _FOLDED))
        folded += padded.reshape(-1, _FOLDED).sum(axis=0)
        size += len(numbers)
    if size < 2:
        wanted = "the weights' gradients, in a list or a dict"
        raise Stop(failed(f"accumulate should return {wanted}, but returned {brief(returned)}."))
    return folded


def _gradients(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """They may be nested, as JAX's are. A weight that is frozen, or an idle expert's, has None."""
    if isinstance(item, list | tuple) and not all(isinstance(each, Real) for each in item):
        item = dict(enumerate(item))
    if isinstance(item, Mapping):
        for key, inner in item.items():
            yield from _gradients(f"{name}.{key}", inner)
    elif item is not None:
        yield name, item
