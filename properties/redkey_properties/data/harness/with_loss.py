"""A batcher together with its loss: the one scores what the other makes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from hypothesis import strategies as st

from redkey_properties.data.harness.batcher import BatcherCaller, CollatedBatch, Lengths
from redkey_properties.data.harness.collator import DataCase
from redkey_properties.data.harness.lengths import compiles
from redkey_properties.engine.cases import Caller, Cases, Index
from redkey_properties.engine.judges.exact import excerpt
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.caller import LossCaller, one_number
from redkey_properties.losses.harness.case import WIDE, favour, random_logits
from redkey_properties.subjects.data import REDUCTIONS, Loss, NextTokenBatcher
from redkey_spec.claims.loss import LossInputs
from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Floats
from redkey_spec.tokens import ahead

_CONFIDENCE = 6  # added to the logit of each target, so that another alignment costs much more
# Rows are short, since the logits are wide; but they have a token to score, even if EOS is not.
_SHORTEST, _LONGEST = 3, 6
_PLANNED = (4,), (4, 4), (5, 3), (3, 6, 4)


class ScoredBatch(NamedTuple):
    batch: CollatedBatch
    readings: list[LossInputs]  # one for each reduction that the loss may have
    value: float


class BatcherAndLoss(Caller[NextTokenBatcher]):
    def __init__(self, trial: Trial[NextTokenBatcher]) -> None:
        super().__init__(trial)
        loss = self.subject.paired_loss
        assert loss
        self._batcher, self.loss = BatcherCaller(trial), LossCaller(trial.for_subject(loss))
        self.score = lru_cache(1)(self._score)

    def _score(self, case: DataCase) -> ScoredBatch:
        subject, loss = self.subject, self.loss.subject
        lengths = tuple(length + subject.shortest - 2 for length in case.shape)
        batch = self._batcher.call_anew(lengths)
        shape = *batch.labels.shape, loss.vocab_size or subject.vocab_size
        targets = ahead(batch.labels, not subject.shifts, shape[1])
        logits = favour(random_logits(self.trial.rng, shape), targets, _CONFIDENCE)
        inputs = LossInputs(logits, batch.labels, loss.shifts, loss.reduction)
        # The loss is handed the batcher's own unscored label, whatever it expects.
        value = one_number(self.loss.call(inputs, subject.ignore_label))
        reductions = [loss.reduction] if isinstance(subject.loss, Loss) else REDUCTIONS
        return ScoredBatch(batch, [replace(inputs, reduction=name) for name in reductions], value)

    def fitting(self, case: DataCase, batcher_shifts: bool) -> LossInputs | None:
        """The reading that gives the value, if the batcher shifts or if it does not."""
        _, readings, value = self.score(case)
        shifted = (replace(each, shifts=not batcher_shifts) for each in readings)
        return next((x for x in shifted if self.loss.agree(x, x.cross_entropy, value)), None)

    def gap(self, one: Floats, other: Floats) -> Floats:
        return self.loss.gap(one, other)

    def noise(self, case: DataCase, relation: Any) -> Noise:
        return self.loss.rounding(self.score(case).readings[0], float(relation.one[0]))

    def show(self, case: DataCase, relation: Any, at: Index) -> Sequence[Evidence]:
        batch = self.score(case).batch
        return [excerpt({"inputs": batch.inputs[-1], "labels": batch.labels[-1]})]


class ShortBatches(Cases[DataCase]):
    def __init__(self, trial: Trial[NextTokenBatcher]) -> None:
        self.trial, self.caller = trial, BatcherAndLoss(trial)

    def planned(self, examples: Sequence[DataCase]) -> Iterable[DataCase]:
        return map(DataCase, _PLANNED)

    def strategy(self) -> st.SearchStrategy[DataCase]:
        lengths: st.SearchStrategy[Lengths] = st.sampled_from(_PLANNED)
        if not compiles(self.trial):
            lengths = st.lists(st.integers(_SHORTEST, _LONGEST), min_size=1, max_size=3).map(tuple)
        return st.builds(DataCase, lengths, turn=st.integers(0, 2**16))

    def draws(self) -> int:
        is_wide = self.trial.subject.vocab_size > WIDE
        return self.trial.effort(2, 4, 100) if is_wide else self.trial.effort(5, 20, 200)
