"""A loss as its properties and their judges see it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.cases import Caller, Index
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import as_numbers, dtype_name
from redkey_properties.losses.harness.case import (
    LossCase,
    favour,
    filled,
    made_extreme,
    random_logits,
    with_label,
)
from redkey_properties.losses.harness.sample import sample_cases
from redkey_properties.subjects.data import TOTAL_NAMES, Loss
from redkey_spec.claims import loss
from redkey_spec.claims.loss import LossInputs
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS, Precision
from redkey_spec.relations import Relation

_DENOMINATOR_SLACK = 4e-5  # BERT adds 1e-5 to its denominator
_ALIGNMENTS = 0, 1, 2, -1  # steps from a position's logits to the label that they may predict
_SURE = 8  # nats, by which such a prediction leads


def read_loss(returned: Any) -> Any:
    """An array, if that is what a loss returned."""
    returned = getattr(returned, "loss", returned)
    array = None if isinstance(returned, tuple | list) else as_numbers(returned)
    return returned if array is None else array


def one_number(returned: Any) -> float:
    require(loss.output(returned := read_loss(returned)))
    return float(returned.item())


def nats_apart(one: Floats, other: Floats) -> Floats:
    """The gap of two losses [1]. It is not relative, as a loss may well be 0."""
    gap = abs(one[0] - other[0])
    return np.asarray(np.inf if np.isnan(gap) else gap)


class LossCaller(Caller[Loss]):
    def __init__(self, trial: Trial[Loss]) -> None:
        super().__init__(trial)
        self.inputs = lru_cache(2)(self._inputs)

    @cached_property
    def sample(self) -> dict[LossCase, LossInputs]:
        """The cases that several claims share."""
        return self.trial.cached(_sample)

    @cached_property
    def _answers(self) -> dict[LossInputs, Any]:
        return self.trial.cached(_answers)

    def generator(self, case: LossCase, purpose: int = 0) -> np.random.Generator:
        key = case.rows, case.targets, case.classes, case.unscored, case.seed
        return np.random.default_rng([self.trial.common_seed, purpose, *key])

    def _inputs(self, case: LossCase) -> LossInputs:
        if case.label is not None:
            return with_label(self.inputs(case.ordinary), case.label)
        if case.extreme:
            return made_extreme(self.inputs(case.ordinary), case)
        return self.sample.get(case) or filled(self.subject, case, self.generator(case))

    def other_logits(self, case: LossCase) -> Floats:
        """For the unscored positions: [unscored,V]."""
        inputs = self.inputs(case)
        shape = int((~inputs.scored).sum()), inputs.logits.shape[-1]
        return random_logits(self.generator(case, purpose=1), shape, deviation=4)

    def micro_batches(self, case: LossCase) -> list[LossInputs]:
        whole = self.inputs(case)
        told = whole if whole.reduction == "sum" else replace(whole, total=whole.count)
        return told.cut(case.cuts)

    def call(self, inputs: LossInputs, ignore_label: int | None = None) -> Any:
        """Unscored labels are handed over as `ignore_label`, by default the subject's own."""
        subject, total, keep = self.subject, inputs.total, inputs.labels != UNSCORED
        if total is None and any(map(subject.extras["loss"].get, TOTAL_NAMES)):
            total = inputs.count
        unscored = subject.ignore_label if ignore_label is None else ignore_label
        given = inputs.logits, np.where(keep, inputs.labels, unscored)
        # transformers' Trainer passes a tensor, and code that is written for it may rely on that.
        items = np.array(total) if total is not None and subject.arrays == "torch" else total
        return self.trial.call("loss", *given, total=total, num_items_in_batch=items, keep=keep)

    def returned(self, inputs: LossInputs) -> Any:
        """It is asked once for each input of the sample."""
        if inputs not in self._answers:
            return read_loss(self.call(inputs))
        if self._answers[inputs] is None:
            self._answers[inputs] = read_loss(self.call(inputs))
        return self._answers[inputs]

    def score(self, inputs: LossInputs) -> float:
        return one_number(self.returned(inputs))

    def whole_loss(self, inputs: LossInputs) -> float:
        """The true one is free of rounding, but this loss may be known to be another."""
        is_another = self.trial.known_to_fail(loss.cross_entropy)
        return self.score(inputs) if is_another else inputs.cross_entropy

    def by_alignment(self, case: LossCase) -> tuple[dict[int, float], float]:
        """The losses when the logits predict the label so many steps ahead, and when none."""
        inputs = self.inputs(case)
        blank = replace(inputs, logits=0 * inputs.logits)
        predicting = {
            steps: favour(blank.logits, np.roll(inputs.labels, -steps, axis=1), _SURE)
            for steps in _ALIGNMENTS
        }
        losses = {steps: self.score(replace(blank, logits=x)) for steps, x in predicting.items()}
        return losses, self.score(blank)

    def own_terms(self, inputs: LossInputs) -> Floats:
        """[B,T]: its loss for each scored token alone."""
        terms, width = np.zeros(inputs.labels.shape), 1 + inputs.shifts
        for row, column in np.argwhere(inputs.scored):
            terms[row, column] = self.score(inputs.part([row], slice(column, column + width)))
        return terms

    @cached_property
    def precision(self) -> Precision:
        return self.trial.cached(_precision)

    def rounding(self, inputs: LossInputs, value: float) -> Noise:
        """How far it may move such a loss of these inputs. The logits' size sets that."""
        step = self.precision.rounding * (1 if self.precision.coarse else 4)
        largest = max(inputs.logits.max(), -inputs.logits.min())
        scale = float(largest) * (inputs.count if inputs.reduction == "sum" else 1)
        size = abs(value) if np.isfinite(value) else 0
        return Noise.stated(self.precision, (_DENOMINATOR_SLACK + 3 * step) * size + step * scale)

    def agree(self, inputs: LossInputs, due: float, value: float) -> bool:
        return self.rounding(inputs, due).explains(abs(value - due))

    # For the judges.

    def gap(self, one: Floats, other: Floats) -> Floats:
        return nats_apart(one, other)

    def noise(self, case: Any, relation: Any) -> Noise:
        return self.rounding(self.inputs(case), float(relation.one[0]))

    def patience(self, case: Any, relation: Relation) -> int:
        return 1

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        inputs = self.inputs(case)
        rows = {f"labels[{index}]": row for index, row in enumerate(inputs.labels.tolist())}
        if inputs.logits.size <= 16:
            for row, column in np.ndindex(inputs.labels.shape):
                rows[f"logits[{row},{column}]"] = inputs.logits[row, column].tolist()
        return [Rows(rows)] if inputs.labels.size <= 48 else []


def _sample(trial: Trial[Loss]) -> dict[LossCase, LossInputs]:
    generator = LossCaller(trial).generator
    return {case: filled(trial.subject, case, generator(case)) for case in sample_cases(trial)}


def _answers(trial: Trial[Loss]) -> dict[LossInputs, Any]:
    return dict.fromkeys(trial.cached(_sample).values())


def _precision(trial: Trial[Loss]) -> Precision:
    """As declared; else the narrowest format that holds the loss of one token, time after time."""
    if trial.subject.precision:
        return PRECISIONS[trial.subject.precision]
    tokens = (filled(trial.subject, LossCase(1, 2, 8), trial.rng) for _ in range(4))
    returned = [LossCaller(trial).call(_only_the_last(inputs)) for inputs in tokens]
    values = np.array([one_number(value) for value in returned], np.float32)
    narrow = {"bfloat16": round_to_bfloat16(values), "float16": values.astype(np.float16)}
    fitting = [name for name, rounded in narrow.items() if (rounded == values).all()]
    if len(set(values)) == 1 and dtype_name(returned[0]) not in narrow:
        fitting = []  # a constant tells nothing
    return PRECISIONS[fitting[0] if fitting else "float32"]


def _only_the_last(inputs: LossInputs) -> LossInputs:
    labels = inputs.labels.copy()
    labels[:, :-1] = UNSCORED
    return replace(inputs, labels=labels)
