"""A `Trainer`'s training, on its own batches."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.learner import Trainer
from redkey_properties.subjects.models import EncoderDecoder
from redkey_properties.training.harness.of_a_learner import LearnerTraining
from redkey_properties.training.harness.training import Batch, Steps, Training
from redkey_properties.training.harness.weights import TorchWeights
from redkey_spec.claims import step
from redkey_spec.claims.loss import LossInputs
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids

_BATCHES = 8  # enough for a case and its redraws


class TrainerTraining(Training):
    subject: Trainer
    routes, shapes = ["backward"], [(2, 0)]

    def __init__(self, trial: Trial[Trainer]) -> None:
        super().__init__(trial)
        trained, *others = self.subject.modules
        self.weights = TorchWeights([trained], others)
        self.can_save = step.reloads.id not in self.subject.cannot

    def kept(self) -> AbstractContextManager[Any]:
        return self.subject.kept()

    def batch(self, draw: int, shape: tuple[int, int] | None = None) -> Batch:
        batches = self.trial.cached(_batches)
        return batches[draw % len(batches)]

    def attempt(self, route: str, batch: Batch, dropout: bool = True) -> Any:
        return self.trial.call(route, batch, dropout)

    def take(self, steps: Steps) -> None:
        halves = self.subject.halves
        lists = [halves(each)[1] if self.subject.accumulates else [each] for each in steps.batches]
        self.trial.call(
            "run",
            lists,
            steps.after,
            folder=steps.folder,
            saves=steps.saves,
            resume=steps.resume_from,
        )

    def outputs(self, batch: Batch) -> Floats:
        with frameworks.seeded(self.trial.common_seed):
            return frameworks.to_numpy(self.trial.call("outputs", batch))

    def scores(self, batch: Batch) -> LossInputs | None:
        """A label for each row stands in a row of one slot."""
        labels = frameworks.as_numbers(batch.get("labels"))
        if labels is None or labels.dtype.kind != "i":
            return None
        logits = self.outputs(batch)
        if logits.shape[:-1] != labels.shape or labels.max() >= logits.shape[-1]:
            return None
        if "shift_labels" in batch:
            return LossInputs(logits, frameworks.to_numpy(batch["shift_labels"]), shifts=False)
        if labels.ndim == 1:
            return LossInputs(logits[:, None], labels[:, None], shifts=False)
        return LossInputs(logits, labels, self.subject.shifts and not self._come_shifted)

    @cached_property
    def _come_shifted(self) -> bool:
        """Whether its labels are the next tokens already, so that its loss must not shift them."""
        ids, labels = self.inputs(first := self.batch(0)), frameworks.to_numpy(first["labels"])
        are_next = (labels[:, :-1] == ids[:, 1:]).sum()
        return bool(are_next > (labels == ids).sum())

    def plain_loss(self, batch: Batch) -> tuple[str, float] | None:
        if self.subject.has_pairs and "completion_mask" not in batch:
            chosen, rejected = np.split(self.outputs(batch), 2)  # [B/2,1] rewards
            if chosen.shape[1:] == (1,):
                return "the pairs' ranking loss", float(np.logaddexp(0, rejected - chosen).mean())
        if "labels" in batch or "completion_mask" not in batch:
            return super().plain_loss(batch)
        is_reply = frameworks.to_numpy(batch["completion_mask"]).astype(bool)
        labels = np.where(is_reply, self.inputs(batch), UNSCORED)
        terms = LossInputs(self.outputs(batch), labels, shifts=True).terms
        chosen, rejected = np.split(terms, 2)
        return "the rejected replies' lead", float(chosen.sum() - rejected.sum())

    def relabelled(self, batch: Batch, labels: Ids) -> Batch:
        old = batch["labels"]
        return {**batch, "labels": frameworks.beside(labels, old).reshape(old.shape)}

    def misread(self, batch: Batch, cause: str) -> Batch | None:
        labels, model = batch["labels"], self.subject.model
        if cause == "step.mask_dropped" and "attention_mask" in batch:
            return {**batch, "attention_mask": batch["attention_mask"].clamp(min=1)}
        if cause == "step.positions_dropped" and "position_ids" in batch:
            return {key: item for key, item in batch.items() if key != "position_ids"}
        if cause == "step.decoder_reads_labels" and isinstance(model, EncoderDecoder):
            filled = labels.where(labels != UNSCORED, model.pad_id or 0)
            return {**batch, "decoder_input_ids": filled}
        return None

    def inputs(self, batch: Batch) -> Ids:
        return frameworks.to_numpy(batch["input_ids"])


def _batches(trial: Trial[Trainer]) -> list[Batch]:
    return list(trial.call("draw", _BATCHES))


def training_of(trial: Trial[Any]) -> Training:
    return (TrainerTraining if isinstance(trial.subject, Trainer) else LearnerTraining)(trial)
