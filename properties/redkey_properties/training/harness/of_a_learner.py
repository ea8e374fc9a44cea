"""A `Learner`'s training, on batches of redkey's."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial, wraps
from itertools import count
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.noise import size
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.modules import near
from redkey_properties.losses.harness.caller import one_number
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import EncoderDecoder
from redkey_properties.training.harness.caller import LearnerCaller, TrainingBatch
from redkey_properties.training.harness.training import Steps, Training
from redkey_properties.training.harness.weights import TorchWeights, Weights, flattened
from redkey_spec.claims import span
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.claims.loss import LossInputs
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids
from redkey_spec.precision import Precision


def routes_of(learner: Learner) -> list[str]:
    """Only torch's backward pass can be seen from outside."""
    if not learner.modules:
        return ["accumulate"] * bool(learner.accumulate)
    return [name for name in ("accumulate", "train", "loss") if name in learner.extras] or ["loss"]


def has_weights(learner: Learner) -> bool:
    return bool(learner.modules or Weights(learner.model.parameters or {}).all)


class LearnerTraining(Training):
    subject: Learner

    def __init__(self, trial: Trial[Learner], weights: Weights | None = None) -> None:
        super().__init__(trial)
        self.learner = LearnerCaller(trial)
        self.routes, self.can_save = routes_of(self.subject), bool(self.subject.save)
        # One row, and rows that cross the blocks of a loss or a kernel.
        self.shapes = [(3, 9), (1, 3), (2, 67)][: 3 if self.small else 1]
        self.returned: Any = None  # by `train`, when it was last called
        self.weights = weights or trial.cached(_weights)

    @property
    def declared_precision(self) -> Precision:
        return self.learner.model.precision

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A schedule must not be used up."""
        with ExitStack() as undo:
            if self.in_torch and self.subject.train:
                for each in near(self.subject.train):
                    if isinstance(each, sys.modules["torch"].optim.lr_scheduler.LRScheduler):
                        undo.callback(each.load_state_dict, each.state_dict())
            yield

    def batch(self, draw: int, shape: tuple[int, int] | None = None) -> TrainingBatch:
        """Each row has fewer labels than the one before."""
        (rows, length), model = shape or self.shapes[0], self.subject.model
        rng = np.random.default_rng([self.trial.common_seed, draw, rows, length])
        slots = max(self.learner.slots(length), 1)
        chosen = np.arange(slots) < np.ceil(slots / (1 + (1 + draw % 2) * np.arange(rows)))[:, None]
        batch = self.learner.batch(rng, chosen)
        if isinstance(model, EncoderDecoder) and model.start_id is not None:
            # Some loops make the decoder's input from the labels.
            ids = span.teacher_forced(batch.labels, model.start_id)
            return batch._replace(ids=np.where(ids == model.ignore_label, model.pad_id or 0, ids))
        return batch

    def micro_batch(self, batch: TrainingBatch) -> MicroBatch:
        has_source = isinstance(self.subject.model, EncoderDecoder)
        return (batch.ids, batch.labels, batch.source)[: 2 + has_source]

    def attempt(self, route: str, batch: TrainingBatch, dropout: bool = True) -> Any:
        if route == "train":
            return self.learner.call("train", batch)
        if route == "loss" and self.subject.loss:
            return self._with_a_backward_pass.call("loss", batch)
        trial = self.trial if route == "accumulate" else self._by_its_loss
        return trial.call("accumulate", [self.micro_batch(batch)])

    @cached_property
    def _with_a_backward_pass(self) -> LearnerCaller:
        own: Any = self.subject.loss

        @wraps(own)
        def loss(*given: Any, **named: Any) -> None:
            if not hasattr(returned := own(*given, **named), "backward"):
                raise TypeError(f"it must return a torch tensor, not {returned!r:.40}")
            returned.backward()

        return LearnerCaller(self.trial.for_subject(replace(self.subject, loss=loss)))

    @cached_property
    def _by_its_loss(self) -> Trial[Learner]:
        def accumulate(batches: Sequence[MicroBatch]) -> None:
            _torch_loss(self.subject, *batches[0]).backward()

        return self.trial.for_subject(replace(self.subject, accumulate=accumulate))

    def loss(self, route: str, batch: Any, passes: int = 1, dropout: bool = True) -> float:
        if self.in_torch and passes:
            return super().loss(route, batch, passes)
        if self.subject.loss:
            with frameworks.seeded(self.trial.common_seed):
                return one_number(self.learner.call("loss", batch))
        scores = self.scores(batch)
        return scores.cross_entropy * (scores.count if self._sums else 1) if scores else np.nan

    @cached_property
    def _sums(self) -> bool:
        return bool(self.subject.accumulate) and self.trial.cached(_sums_its_terms)

    def take(self, steps: Steps) -> None:
        if steps.resume_from:
            self.trial.call("load", steps.folder)
        for taken in count(steps.resume_from):
            if steps.after(taken):
                return
            if steps.saves(taken):
                self.trial.call("save", steps.folder)
            with frameworks.seeded(self.trial.common_seed):
                self.returned = self.attempt("train", steps.batches[taken % len(steps.batches)])

    def outputs(self, batch: TrainingBatch) -> Floats:
        model = self.learner.model
        rows, length = batch.ids.shape
        inputs = model.inputs(model.small_case(length, rows)).in_one_segment()
        source = batch.source if model.has_source else inputs.source
        with frameworks.seeded(self.trial.common_seed):
            return model.raw(replace(inputs, ids=batch.ids, source=source))

    def scores(self, batch: TrainingBatch) -> LossInputs | None:
        model = self.subject.model
        if (logits := self.outputs(batch)).shape[-1] < model.vocab_size:
            return None
        labels = np.where(batch.labels == model.ignore_label, UNSCORED, batch.labels)
        return LossInputs(logits, labels, self.subject.shifts)

    def relabelled(self, batch: TrainingBatch, labels: Ids) -> TrainingBatch:
        ignored = self.subject.model.ignore_label
        return batch._replace(labels=np.where(labels == UNSCORED, ignored, labels))

    def inputs(self, batch: TrainingBatch) -> Ids:
        return batch.ids


def _torch_loss(learner: Learner, ids: Any, labels: Any, *source: Any) -> Any:
    """Its model's, or else the cross-entropy of its model's outputs."""
    model = learner.model
    if model.loss and model.shifts == learner.shifts:
        return model.loss(*source or [ids], labels)
    logits = frameworks.unwrap(model.forward(*source, ids)).float()  # [B,T,V]
    if learner.shifts:
        logits, labels = logits[:, :-1], labels[:, 1:]
    scored = labels != model.ignore_label
    cross_entropy = sys.modules["torch"].nn.functional.cross_entropy
    return cross_entropy(logits[scored], labels[scored] % logits.shape[-1])


def _sums_its_terms(trial: Trial[Learner]) -> bool:
    """Then each row twice gives twice the gradient."""
    training = LearnerTraining(trial)
    once = training.micro_batch(training.batch(0))
    sizes = [
        sum(size(frameworks.to_numpy(g)) for _, g in flattened(trial.call("accumulate", [batch])))
        for batch in (once, tuple(map(partial(np.repeat, repeats=2, axis=0), once)))
    ]
    return sizes[1] > 1.5 * sizes[0]


def _weights(trial: Trial[Learner]) -> Weights:
    """Without a teacher or an average of the weights: modules that are neither read nor trained."""
    if not (modules := trial.subject.modules):
        return Weights(trial.subject.model.parameters or {})
    within = {part for module in modules for part in module.modules() if part is not module}
    outermost = [module for module in modules if module not in within]
    training = LearnerTraining(trial, everything := TorchWeights(outermost))
    if len(outermost) == 1:
        return everything
    batch = training.batch(0)
    gradients = training.backward(training.routes[0], batch).by_weight
    outputs = training.outputs(batch)

    def takes_part(module: Any) -> bool:
        own = set(map(id, module.parameters()))
        names = [name for name, weight in everything.all.items() if id(weight) in own]
        if any(gradients[name].any() for name in names if name in gradients):
            return True
        with everything.moved({name: -everything.values(name) / 2 for name in names[-8:]}):
            return not np.array_equal(training.outputs(batch), outputs)

    taking_part = list(filter(takes_part, outermost)) or outermost
    return TorchWeights(taking_part, bystanders=outermost)
