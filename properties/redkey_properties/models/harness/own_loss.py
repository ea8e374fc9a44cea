"""Calling a model's own loss, with labels for which its logits are known."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.cases import Caller, Cases, Index, towards_one
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed, skipped
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.slips import Mend, call_of, lambda_for
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.caller import nats_apart, one_number
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.evidence import show
from redkey_properties.subjects.models import Decoder, EncoderDecoder, Model
from redkey_spec.claims import span
from redkey_spec.claims.loss import LossInputs
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids, ModelInputs
from redkey_spec.relations import Relation
from redkey_spec.tokens import ahead

_SUM_ROUNDING = 1e-4  # of a loss in float32, beyond what the logits' own precision allows


class LabelledCase(NamedTuple):
    rows: int
    length: int
    unscored: int = 0  # labels at the end of the first row
    draw: int = 0  # seeds the tokens
    # Whether each label is one that its position favours: a wrong shift then costs the most.
    favourites: bool = False


class OwnLossCaller(Caller[Model]):
    def __init__(self, trial: Trial[Model]) -> None:
        super().__init__(trial)
        self.model = ModelCaller(trial)
        self.auxiliary_losses: list[float] = []  # that made up a difference
        # Each is asked for again by the judge, or by a search for the cause.
        self.labelled, self.own_loss, self.beside_its_logits = (
            lru_cache(1)(self._labelled),
            lru_cache(1)(self._own_loss),
            lru_cache(1)(self._beside_its_logits),
        )

    @property
    def gives_logits(self) -> bool:
        return self.model.profile.width >= self.subject.vocab_size

    def _labelled(self, case: LabelledCase) -> tuple[ModelInputs, Ids]:
        model, shifts = self.model, self.subject.shifts
        inputs = model.inputs(model.small_case(case.length, case.rows, case.draw))
        inputs = inputs.in_one_segment()  # `loss` is told of no segments
        labels = inputs.ids.copy()
        if isinstance(self.subject, Decoder) and not shifts:  # they come shifted
            labels = np.roll(labels, -1, axis=1)
        if model.first_free:  # the start token is no label
            labels[:, 0] = inputs.source[:, 0]
        labels[0, max(labels.shape[1] - case.unscored, 2) :] = UNSCORED
        if case.favourites:
            labels = self._favourites(inputs, labels)
        return self._teacher_forced(inputs, labels), labels

    def _favourites(self, inputs: ModelInputs, labels: Ids) -> Ids:
        ordinary, shifts = self.trial.ordinary_ids, self.subject.shifts
        for slot in range(labels.shape[1] - shifts):
            if not slot or self.model.has_source:  # whose labels are its decoder's input too
                logits = self.model.raw(self._teacher_forced(inputs, labels))[..., ordinary]
            lead = np.nan_to_num(logits[:, slot] - logits.mean(axis=1), nan=-np.inf)  # [B,V]
            labels[:, slot + shifts] = ordinary[lead.argmax(axis=1)]
        return labels

    def _teacher_forced(self, inputs: ModelInputs, labels: Ids) -> ModelInputs:
        if not isinstance(model := self.subject, EncoderDecoder):
            return inputs
        assert model.start_id is not None
        # Only labels that are unscored themselves come after the padding.
        shifted = span.teacher_forced(labels, model.start_id)
        return replace(inputs, ids=np.where(shifted == UNSCORED, model.pad_id or 0, shifted))

    def _as_given(self, labels: Ids) -> Ids:
        return np.where(labels == UNSCORED, self.subject.ignore_label, labels)

    def returned(self, case: LabelledCase) -> Any:
        inputs, labels = self.labelled(case)
        theirs = self._as_given(labels)
        if self.model.has_source:
            return self.model.call("loss", inputs, inputs.source, theirs, keep=inputs.source_keep)
        return self.model.call("loss", inputs, inputs.ids, theirs)

    def _own_loss(self, case: LabelledCase) -> float:
        return one_number(self.returned(case))

    def auxiliary_loss(self, case: LabelledCase) -> float:
        """It is not shown the labels, so it can't make up for a wrong use of them."""
        if self.subject.auxiliary_loss is None:
            return 0
        inputs, _ = self.labelled(case)
        given = (inputs.source, inputs.ids) if self.model.has_source else (inputs.ids,)
        return one_number(self.model.call("auxiliary_loss", inputs, *given))

    def _beside_its_logits(self, case: LabelledCase) -> LossInputs:
        inputs, labels = self.labelled(case)
        return LossInputs(self.model.raw(inputs), labels, self.subject.shifts)

    def under_other_shifts(self, case: LabelledCase) -> dict[int, float]:
        """The cross-entropy of its logits, against the labels so many steps ahead."""
        right = self.beside_its_logits(case)
        length = right.labels.shape[1]
        return {
            steps: LossInputs(right.logits, ahead(right.labels, steps, length), False).cross_entropy
            for steps in range(min(3, length))
            if steps != right.shifts
        }

    def rounding(self, case: LabelledCase, auxiliary: float = 0) -> Noise:
        precision, due = self.model.precision, self.beside_its_logits(case).cross_entropy
        bound = (_SUM_ROUNDING + 4 * precision.rounding) * (abs(due) + 1)
        return Noise.stated(precision, bound + precision.rounding * abs(auxiliary))

    def would_show_a_shift(self, case: LabelledCase) -> bool:
        due, bound = self.beside_its_logits(case).cross_entropy, self.rounding(case).bound
        return all(abs(other - due) > 2 * bound for other in self.under_other_shifts(case).values())

    # For the judges.

    def gap(self, one: Floats, other: Floats) -> Floats:
        return nats_apart(one, other)

    def noise(self, case: Any, relation: Relation) -> Noise:
        return self.rounding(case)

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        inputs, labels = self.labelled(case)
        theirs = self._as_given(labels).tolist()
        return show(inputs), Rows({f"labels[{index}]": row for index, row in enumerate(theirs)})


def with_and_without_unscored(model: OwnLossCaller) -> list[LabelledCase]:
    cases = [LabelledCase(1, 8), LabelledCase(3, 8), LabelledCase(3, 8, unscored=3, draw=3)]
    is_cheap = model.model.small or model.trial.options.profile != "quick"
    return cases if is_cheap and model.gives_logits else cases[-1:]


class LabelledCases(Cases[LabelledCase]):
    shrinks = 40  # each takes two passes

    def __init__(self, trial: Trial[Model]) -> None:
        self.trial, self.caller = trial, OwnLossCaller(trial)
        self._is_telling = not self.caller.gives_logits

    def planned(self, examples: Sequence[LabelledCase]) -> Iterator[LabelledCase]:
        for case in *examples, LabelledCase(3, 8, favourites=True):
            if not (case.favourites and self._is_telling):
                yield case
                self._is_telling = self._is_telling or self.caller.would_show_a_shift(case)

    def strategy(self) -> st.SearchStrategy[LabelledCase] | None:
        rows, longest = (4, 24) if self.caller.model.small else (2, 8)
        sizes = (1, rows), (4, longest), (0, 6), (0, 999)
        cases = st.tuples(*(st.integers(*each) for each in sizes)).map(lambda n: LabelledCase(*n))
        return cases if self.caller.gives_logits else None

    def draws(self) -> int:
        return self.trial.effort(*((3, 8, 200) if self.caller.model.small else (1, 1, 40)))

    def smaller(self, case: LabelledCase) -> Iterator[LabelledCase]:
        yield from (case._replace(rows=rows) for rows in towards_one(case.rows))
        yield case._replace(unscored=0)

    def summary(self, tried: Sequence[LabelledCase], drawn: int) -> Finding:
        if not self.caller.gives_logits:
            return skipped("Let `forward` return logits.")
        if not self._is_telling:
            return inconclusive(
                "The logits are so flat that a wrong shift would give this loss too."
            )
        return passed(
            f"Held on {len(tried)} batches, with and without unscored labels. "
            f"Hypothesis drew {drawn} of them."
        )


def loss_mends(trial: Trial[Model]) -> Iterator[Mend]:
    """For a loss that comes in a tuple, of which it is the only number."""
    with suppress(Stop):
        returned = OwnLossCaller(trial).returned(LabelledCase(3, 8))
        items = enumerate(returned if isinstance(returned, tuple) else ())
        numbers = [at for at, item in items if getattr(item, "ndim", 1) == 0 or type(item) is float]
        if len(numbers) == 1:
            item = call_of(trial.subject, "loss").then(f"%[{numbers[0]}]", itemgetter(numbers[0]))
            wrapper = lambda_for(trial.subject, "loss", item)
            yield Mend("loss", ("returns the loss in a tuple",), wrapper)
