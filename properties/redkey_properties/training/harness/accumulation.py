"""Micro-batches for a training loop, the gradient that it accumulates, and why that is wrong."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases, towards_one
from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Enough, Finding, passed
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import Gap, Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.backward import before_each_step
from redkey_properties.frameworks.products import formats_in_use
from redkey_properties.losses.harness.causes import constant_factor
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import EncoderDecoder
from redkey_properties.training.harness.caller import LearnerCaller, as_floats
from redkey_properties.training.harness.of_a_trainer import TrainerTraining
from redkey_properties.training.harness.weights import flattened
from redkey_spec.claims import gradients
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS, Precision
from redkey_spec.relations import Relation, Same

_SLOTS = 8  # in a row, that may be scored
# The gradients are added up into this many numbers, so that several copies of a real model's fit
# in memory. It is prime, so that no column is summed: a softmax makes such sums 0.
_FOLDED = 65_521
_MIXED = PRECISIONS["bfloat16"]  # what a loop may compute in, though `forward` does not


class LoopCase(NamedTuple):
    rows: int  # in each micro-batch
    counts: tuple[int, ...]  # of scored tokens in each, as far as they fit


class LoopCaller(LearnerCaller):
    def micro_batches(self, case: LoopCase) -> tuple[list[MicroBatch], list[int]]:
        """With the number of scored tokens in each."""
        rng = np.random.default_rng([self.trial.seed, case.rows, *case.counts])
        shifts, has_source = self.subject.shifts, isinstance(self.subject.model, EncoderDecoder)
        slots = self.slots(_SLOTS + shifts)
        batches: list[MicroBatch] = []
        for count in case.counts:
            chosen = rng.permutation(case.rows * slots).reshape(case.rows, slots) < count
            source, ids, labels, _ = self.batch(rng, chosen)
            if shifts and count:  # as in real batches: a label that the shift drops
                labels[:, 0] = ids[:, 0]
            batches.append((ids, labels, source) if has_source else (ids, labels))
        return batches, [min(count, case.rows * slots) for count in case.counts]

    def accumulate(self, batches: Sequence[MicroBatch]) -> Floats:
        """All gradients, folded into one vector."""
        returned = self.trial.call("accumulate", list(batches))
        folded, size = np.zeros(_FOLDED), 0
        for name, gradient in flattened(returned):
            size += _fold_into(folded, name, gradient)
        require(gradients.of_the_weights(returned, size))
        return folded

    def joined(self, case: LoopCase) -> MicroBatch:
        batches, _ = self.micro_batches(case)
        return tuple(np.concatenate(arrays) for arrays in zip(*batches, strict=True))

    @property
    def precision(self) -> Precision:
        return self.model.precision

    def noise(self, case: Any, relation: Relation) -> Noise:
        precision = max(self.precision, _MIXED, key=lambda each: each.ceiling)
        return Noise.stated(precision, precision.ceiling, verb="would explain")

    def patience(self, case: Any, relation: Relation) -> int:
        return 1


class TrainerLoopCaller(LoopCaller):
    """A case is the draw of one of its own batches, which is split in two."""

    def __init__(self, trial: Trial[Any]) -> None:
        super().__init__(trial)
        self.training = TrainerTraining(trial)
        self._formats: set[str] = set()

    def micro_batches(self, case: Any) -> tuple[list[Any], list[int]]:
        _, halves = self.training.subject.halves(self.training.batch(case))
        labels = (half.get("labels", half.get("completion_mask")) for half in halves)
        return halves, [1 if each is None else int((each > 0).sum()) or 1 for each in labels]

    def joined(self, case: Any) -> Any:
        return self.training.subject.halves(self.training.batch(case))[0]

    def accumulate(self, batches: Sequence[Any]) -> Floats:
        """What its loop has added up by the time that it calls the optimiser."""
        folded, training = np.zeros(_FOLDED), self.training

        def read(optimiser: Any) -> None:
            for name, weight in training.weights.trainable.items():
                if weight.grad is not None:
                    _fold_into(folded, name, weight.grad.to_dense())
            raise Enough

        with (
            training.leaving_no_trace(),
            before_each_step(read),
            formats_in_use() as formats,
            suppress(Enough),
        ):
            self.trial.call("run", [list(batches)], lambda taken: taken > 0, steady=True)
        self._formats |= formats & PRECISIONS.keys()
        return folded

    @property
    def precision(self) -> Precision:
        return max(
            (PRECISIONS[name] for name in ("float32", *self._formats)), key=lambda p: p.ceiling
        )


def _fold_into(folded: Floats, name: str, gradient: Any) -> int:
    """A weight's name decides where it begins. It returns how many numbers there were."""
    numbers = as_floats(gradient).ravel()
    start = zlib.crc32(name.encode()) % _FOLDED
    padded = np.pad(numbers, (start, -(start + len(numbers)) % _FOLDED))
    folded += padded.reshape(-1, _FOLDED).sum(axis=0)
    return len(numbers)


class LoopCases(Cases[LoopCase]):
    shrinks = 20  # each is several backward passes

    def __init__(self, trial: Trial[Learner]) -> None:
        self.trial, self.caller = trial, LoopCaller(trial)

    def strategy(self) -> st.SearchStrategy[LoopCase]:
        counts = st.lists(st.integers(0, 2 * _SLOTS), min_size=2, max_size=6).filter(any)
        return st.builds(LoopCase, st.integers(1, 3), counts.map(tuple))

    def draws(self) -> int:
        return self.trial.effort(2, 8, 100)

    def allows(self, case: LoopCase) -> bool:
        return len(case.counts) > 1 and any(case.counts)

    def smaller(self, case: LoopCase) -> Iterator[LoopCase]:
        rows, counts = case
        yield from (LoopCase(fewer, counts) for fewer in towards_one(rows))
        yield from (LoopCase(rows, counts[:at] + counts[at + 1 :]) for at in range(len(counts)))

    def summary(self, tried: Sequence[LoopCase], drawn: int) -> Finding:
        return passed(
            f"Held on {len(tried)} batches in 2 to {max(len(case.counts) for case in tried)} "
            f"micro-batches, some without labels. Hypothesis drew {drawn} of them."
        )


@dataclass
class Accumulated:
    """A gradient that is not the whole batch's."""

    learner: LoopCaller
    case: LoopCase
    whole: Floats
    in_parts: Floats
    gap: float

    @cached_property
    def alone(self) -> list[Floats]:
        """The gradient of each micro-batch with labels, as a batch of its own."""
        labelled = compress(*self.learner.micro_batches(self.case))
        return [self.learner.accumulate([batch]) for batch in labelled]

    def drift(self) -> float:
        again = self.learner.accumulate(self.learner.micro_batches(self.case)[0])
        return float(Gap()(self.in_parts, again))

    def factor(self, of: Floats) -> float:
        return float(self.in_parts @ of / (of @ of))

    def is_a_multiple(self, of: Floats) -> bool:
        return bool(Gap()(self.in_parts, self.factor(of) * of) <= min(self.gap / 5, _MIXED.ceiling))


CAUSES = (
    Cause(
        "gradients.unrepeatable",
        "two calls on the same micro-batches give gradients that are {value:.1%} apart. Clear the "
        "gradients first, take no step, and turn dropout off",
        lambda found, drift: drift > found.gap / 2,
        lambda found: [found.drift()],
    ),
    Cause(
        "gradients.constant_factor",
        "it is off by {value}",
        lambda found, _: True,
        lambda found: (
            [constant_factor(found.factor(found.whole))] if found.is_a_multiple(found.whole) else []
        ),
    ),
    Cause(
        "gradients.mean_of_means",
        "it is a mean of means: each micro-batch weighs the same, however many tokens it scores. "
        "Divide each one's sum by the scored tokens of all",
        lambda found, _: len(found.alone) > 1 and found.is_a_multiple(np.sum(found.alone, axis=0)),
    ),
    Cause(
        "gradients.only_first",
        "only the first micro-batch counts",
        lambda found, _: found.is_a_multiple(found.alone[0]),
    ),
    Cause(
        "gradients.only_last",
        "only the last micro-batch counts",
        lambda found, _: found.is_a_multiple(found.alone[-1]),
    ),
)


def of_accumulation(learner: LoopCaller, case: Any, failure: Finding) -> Finding:
    if isinstance(same := failure.relation, Same):
        found = Accumulated(learner, case, same.one, same.other, failure.size)
        failure = diagnose(failure, CAUSES, found)
    is_empty = not all(learner.micro_batches(case)[1])
    return failure.plus(note="A micro-batch without labels should add nothing." * is_empty)
