"""What all of a learner's properties need: batches, and a look at its model."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.engine.cases import Caller
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.frameworks import as_numbers
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.subjects.learner import Learner
from redkey_spec.claim import Claim
from redkey_spec.inputs import Floats, Ids, Mask


class TrainingBatch(NamedTuple):
    """A batch, with labels for just the logits that are to be scored."""

    source: Ids  # [B,S], which only an encoder-decoder's functions name
    ids: Ids  # [B,T]
    labels: Ids  # [B,T], where the learner expects them
    scored: Mask  # [B,T], where the logits are


class LearnerCaller(Caller[Learner]):
    @cached_property
    def model(self) -> ModelCaller:
        return ModelCaller(self.trial.for_subject(self.subject.model))

    def slots(self, length: int) -> int:
        """That can be scored in a row of up to this length. A loss that shifts needs one more."""
        return min(length, self.subject.model.max_length) - self.subject.shifts

    def batch(self, rng: np.random.Generator, chosen: Mask) -> TrainingBatch:
        """Ordinary tokens, scored at the `chosen` logits [B,slots]."""
        shifts = self.subject.shifts
        scored = np.pad(chosen, [(0, 0), (0, int(shifts))])
        source, ids, targets = self.model.tokens(rng, (3, *scored.shape))
        labels = np.where(scored, targets, self.subject.model.ignore_label)
        return TrainingBatch(source[:, :5], ids, np.roll(labels, shifts, axis=1), scored)

    def call(self, function: str, batch: TrainingBatch) -> Any:
        return self.trial.call(function, batch.ids, batch.labels, source=batch.source)

    def model_run(self) -> SubjectRun:
        """A fresh one, whose calls count as this claim's."""
        options = Options(self.trial.options.seed, "quick")
        return SubjectRun(self.subject.model, options, watch=lambda _: self.trial.watch())

    def model_meets(self, claim: Claim) -> bool:
        return self.model_run().result(claim).verdict.held


def as_floats(value: Any) -> Floats:
    """An array of no dimensions stands for whatever is not an array of numbers."""
    return np.zeros(()) if (array := as_numbers(value)) is None else array.astype(np.float64)


def as_arrays(returned: Any) -> list[Floats]:
    return [as_floats(each) for each in returned] if isinstance(returned, tuple | list) else []
