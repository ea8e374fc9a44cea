"""Gradients that are not their loss's derivative, and steps that do not do what they should."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import autograd.numpy as traced
import numpy as np
from autograd.tracer import getval as detached

from redkey_impl.arrays import Array, Ids
from redkey_impl.models import T5, AnyModel, Bert, Gpt
from redkey_impl.training.gradients import traced_loss, unflatten
from redkey_impl.training.loop import Adam
from redkey_impl.training.traced_ops import TracedOps
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.reference.learners import ReferenceLearner
from redkey_properties.reference.models import as_subject
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.selftest.catalogue.models.kit import tiny
from redkey_properties.subjects.learner import Learner
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.facts import UNSCORED

Change = Callable[[Any], Any]


def _model(kind: type[AnyModel] = Gpt, ops: TracedOps | None = None) -> AnyModel:
    return tiny(kind, ops or TracedOps(), layers=1)


def _only(learner: ReferenceLearner, *functions: str, **facts: Any) -> Learner:
    """With no other function, so that few other claims are tried."""
    others = {"gradients", "train", "tied", "accumulate", "loss", "save", "load"} - {*functions}
    return learner.in_full("", **dict.fromkeys(others) | facts)


def _same(value: Any) -> Any:
    return value


@dataclass
class _Altered(ReferenceLearner):
    """Each of these changes one thing on the way from the logits to the weights."""

    of_loss: Callable[[Array, Ids], Array] = traced_loss
    of_gradient: Change = _same
    on_the_way: Change = _same  # to the optimiser
    of_step: Callable[[str, Array], Array] = lambda name, step: step
    frozen: tuple[str, ...] = ()

    def loss(self, logits: Array, labels: Ids) -> Array:
        return self.of_loss(logits, labels)

    def weight_gradient(self, ids: Ids, labels: Ids, source: Ids | None = None) -> Array:
        return self.of_gradient(super().weight_gradient(ids, labels, source))

    def accumulate(self, batches: list[MicroBatch]) -> Any:
        by_name = unflatten(super().accumulate(batches), self.model.weights)
        return {name: each for name, each in by_name.items() if name not in self.frozen}

    def handed(self, gradient: Array) -> Array:
        return self.on_the_way(gradient)

    def move(self, name: str, step: Array) -> None:
        super().move(name, self.of_step(name, step))


def _gradient(
    model: AnyModel | None = None, precision: str | None = None, **changes: Any
) -> Learner:
    learner = _Altered(model or _model(), **changes)
    return _only(
        learner, "accumulate", "loss", model=as_subject(learner.model, precision=precision)
    )


def _stepping(**changes: Any) -> Learner:
    return _only(_Altered(_model(), **changes), "accumulate", "loss", "train")


class _NormWithoutItsTerm(TracedOps):
    def layer_norm(self, name: str, x: Array, gain: Array, bias: Array, eps: float) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        spread = np.sqrt(detached(centred * centred).mean(axis=-1, keepdims=True) + eps)
        return gain * centred / spread + bias


class _DetachedKeys(TracedOps):
    def linear(self, name: str, x: Array, weight: Array, bias: Array | None = None) -> Array:
        projected = super().linear(name, x, weight, bias)
        return detached(projected) if name.endswith("key") else projected


def _normaliser_detached(logits: Array, labels: Ids) -> Array:
    rows, slots = np.nonzero(labels != UNSCORED)
    total = traced.log(traced.exp(detached(logits[rows, slots])).sum(axis=1))
    return (total - logits[rows, slots, labels[rows, slots]]).mean()


def _backward_by_rows(logits: Array, labels: Ids) -> Array:
    """The mean over tokens, with the gradient of the mean of the rows' means."""
    rows = [traced_loss(logits[n : n + 1], labels[n : n + 1]) for n in range(len(labels))]
    by_rows = sum(rows) / len(rows)
    return by_rows - detached(by_rows) + detached(traced_loss(logits, labels))


def _backward_of_one_chunk(logits: Array, labels: Ids) -> Array:
    chunks = logits[:, :64], detached(logits[:, 64:])
    return traced_loss(traced.concatenate(chunks, axis=1), labels)


faults(
    "gradients.derivative",
    gradient_points_uphill=(
        "The gradients are multiplied by -3.",
        lambda: _gradient(of_gradient=lambda gradient: -3 * gradient),
    ),
    gradient_a_twentieth_too_large=(
        "A hand-written backward pass divides by too few tokens.",
        lambda: _gradient(_model(T5), of_gradient=lambda gradient: 1.05 * gradient),
    ),
    norm_backward_lacks_a_term=(
        "The norm's backward pass takes the spread for a constant.",
        lambda: _gradient(_model(Bert, _NormWithoutItsTerm())),
    ),
    norm_backward_lacks_a_term_in_bfloat16=(
        "The norm's backward pass takes the spread for a constant, in bfloat16.",
        lambda: _gradient(
            _model(Gpt, _NormWithoutItsTerm()), "bfloat16", of_gradient=round_to_bfloat16
        ),
    ),
    keys_get_no_gradient=(
        "The keys are detached, as they would be for a cache.",
        lambda: _gradient(_model(Gpt, _DetachedKeys())),
    ),
    loss_normaliser_detached=(
        "No gradient flows through the softmax's sum.",
        lambda: _gradient(of_loss=_normaliser_detached),
    ),
    backward_of_one_chunk_only=(
        "A chunked loss sends gradient back from its first 64 positions alone.",
        lambda: _gradient(
            tiny(Gpt, TracedOps(), layers=1, max_length=80), of_loss=_backward_of_one_chunk
        ),
    ),
)


@fault("gradients.derivative")
def backward_weighs_rows_alike() -> Learner:
    """The loss is a mean over tokens, and its backward pass one over rows."""
    learner = _Altered(_model(), of_loss=_backward_by_rows)
    return _only(learner, "accumulate", "loss")


@fault("gradients.derivative")
def gradient_doubled_with_no_loss_given() -> Learner:
    """The gradients are twice the cross-entropy's, and no other loss is declared."""
    return _only(_Altered(_model(), of_gradient=lambda gradient: 2 * gradient), "accumulate")


def _smoothed(logits: Array, labels: Ids) -> Array:
    others = np.where(labels == UNSCORED, UNSCORED, 0)
    return 0.9 * traced_loss(logits, labels) + 0.1 * traced_loss(logits, others)


def _against_the_reference(precision: str | None = None, **changes: Any) -> Learner:
    return replace(_gradient(precision=precision, **changes), against=_gradient())


faults(
    "gradients.original",
    gradient_of_a_smoothed_loss=(
        "A fused loss smooths its labels, and the original's does not.",
        partial(_against_the_reference, of_loss=_smoothed),
    ),
    gradient_of_a_smoothed_loss_in_bfloat16=(
        "A fused loss smooths its labels in bfloat16, and the original's does not.",
        partial(
            _against_the_reference, "bfloat16", of_loss=_smoothed, of_gradient=round_to_bfloat16
        ),
    ),
)


def _with_the_loss(loss: Callable[[Array, Ids], Array]) -> Learner:
    return _only(_Altered(_model(), loss), "loss", "train")


def _after_a_softmax(logits: Array, labels: Ids) -> Array:
    odds = traced.exp(logits)
    return traced_loss(odds / odds.sum(axis=-1, keepdims=True), labels)


faults(
    "step.loss",
    step_loss_of_probabilities=(
        "The cross-entropy is given the softmax, and takes it again.",
        lambda: _with_the_loss(_after_a_softmax),
    ),
    step_loss_scores_padding=(
        "The labels are clipped at 0 for a lookup, and the unscored ones are then not masked.",
        lambda: _with_the_loss(lambda logits, labels: traced_loss(logits, labels.clip(0))),
    ),
    step_loss_shifts_once_more=(
        "The batches come shifted, and the step's loss shifts them again.",
        lambda: _with_the_loss(lambda logits, labels: traced_loss(logits[:, :-1], labels[:, 1:])),
    ),
    step_loss_over_all_positions=(
        "The step's loss is divided by all positions, scored or not.",
        lambda: _with_the_loss(lambda x, y: traced_loss(x, y) * (y != UNSCORED).mean()),
    ),
    step_loss_negated=(
        "The step minimises the log-likelihood.",
        lambda: _with_the_loss(lambda logits, labels: -traced_loss(logits, labels)),
    ),
    step_loss_of_other_rows=(
        "The rows are sorted for the model, and their labels are not.",
        lambda: _with_the_loss(lambda x, y: traced_loss(x[::-1, ::-1], y)),
    ),
)


@dataclass
class _Buffer:
    """Where gradients are added up."""

    earlier: list[Array] = field(default_factory=list)

    def never_cleared(self, gradient: Array) -> Array:
        self.earlier.append(gradient)
        return sum(self.earlier)

    def a_step_late(self, gradient: Array) -> Array:
        self.earlier.append(gradient)
        return self.earlier[max(len(self.earlier) - 2, 0)]


def _clipped(gradient: Array) -> Array:
    return gradient / max(1, np.linalg.norm(gradient))


def _stale_and_clipped() -> Learner:
    buffer = _Buffer()
    return _stepping(on_the_way=lambda gradient: _clipped(buffer.never_cleared(gradient)))


faults(
    "step.gradient",
    gradients_never_cleared=(
        "There is no `zero_grad`.",
        lambda: _stepping(on_the_way=_Buffer().never_cleared),
    ),
    gradients_never_cleared_but_clipped=(
        "There is no `zero_grad`, and clipping keeps the norm from growing.",
        _stale_and_clipped,
    ),
    optimiser_a_step_late=(
        "The optimiser steps before the backward pass.",
        lambda: _stepping(on_the_way=_Buffer().a_step_late),
    ),
    gradients_never_unscaled=(
        "The optimiser gets the gradients at 1,024 times their size.",
        lambda: _stepping(on_the_way=lambda gradient: 1024 * gradient),
    ),
)

faults(
    "step.moves",
    optimiser_lacks_the_gains=(
        "The weights are split into groups for their decay, and the gains fall in none.",
        lambda: _stepping(of_step=lambda name, step: step * (not name.endswith("gain"))),
    ),
    frozen_table_moves=(
        "The position table is frozen, but the optimiser still holds it.",
        lambda: _stepping(frozen=("decoder.positions",)),
    ),
)

faults(
    "step.descends",
    optimiser_ascends=(
        "The step is added where it should be subtracted.",
        lambda: _stepping(of_step=lambda name, step: -step),
    ),
    optimiser_ascends_in_one_group=(
        "The keys have an update rule of their own, with the wrong sign.",
        lambda: _stepping(of_step=lambda name, step: -step if "key" in name else step),
    ),
    rate_a_thousand_times_too_large=(
        "The rate is 1, where 1e-3 was meant.",
        lambda: _stepping(of_step=lambda name, step: 1000 * step),
    ),
)


@dataclass
class _Checkpointing(ReferenceLearner):
    stored: Callable[[str, Array], Array | None] = lambda name, weight: weight
    resumed: Callable[[Adam], Adam] = _same

    def save(self, folder: str) -> None:
        super().save(folder)
        kept = {name: self.stored(name, weight) for name, weight in self.model.weights.items()}
        np.savez(Path(folder, "weights.npz"), **{n: w for n, w in kept.items() if w is not None})

    def load(self, folder: str) -> None:
        super().load(folder)
        self.adam = self.resumed(self.adam)


def _checkpointing(**changes: Any) -> Learner:
    return _only(_Checkpointing(_model(), **changes), "train", "save", "load")


faults(
    "step.reloads",
    checkpoint_lacks_the_tied_table=(
        "The table is left out as a duplicate of the head, and the head as one of the table.",
        partial(_checkpointing, stored=lambda name, weight: None if name == "tokens" else weight),
    ),
    checkpoint_lacks_a_faint_weight=(
        "The queries' bias is not saved, which the outputs hardly show.",
        partial(_checkpointing, stored=lambda name, w: None if "query.bias" in name else w),
    ),
    checkpoint_in_bfloat16=(
        "The float32 weights are saved in bfloat16.",
        partial(_checkpointing, stored=lambda name, weight: round_to_bfloat16(weight)),
    ),
)

faults(
    "step.resumes",
    resumed_without_the_moments=(
        "A resumed run starts a new optimiser.",
        partial(_checkpointing, resumed=lambda adam: Adam()),
    ),
    resumed_at_step_zero=(
        "Adam's moments are restored, and its count of steps is not.",
        partial(_checkpointing, resumed=lambda adam: replace(adam, steps=0)),
    ),
)


@honest
def learner_that_clips() -> Learner:
    """The gradient is clipped to a norm of 1."""
    return _stepping(on_the_way=_clipped)


@honest
def learner_that_clips_by_value() -> Learner:
    """Each entry of the gradient is clipped."""
    return _stepping(on_the_way=lambda gradient: gradient.clip(-0.01, 0.01))


@honest
def learner_with_a_frozen_table() -> Learner:
    """The position table gets no gradient, and does not move."""
    frozen = ("decoder.positions",)
    return _stepping(frozen=frozen, of_step=lambda name, step: step * (name not in frozen))


@honest
def learner_with_a_loss_of_its_own() -> Learner:
    """It smooths its labels, and declares that loss."""
    return _stepping(of_loss=_smoothed)


@honest
def learner_in_bfloat16_against_float32() -> Learner:
    """Its gradients are rounded, as is declared."""
    return _against_the_reference("bfloat16", of_gradient=round_to_bfloat16)


@honest
def learner_with_relu_and_fixed_weights() -> Learner:
    """Its weights can't be widened, so differences are taken in float32, across ReLU's kinks."""
    learner = ReferenceLearner(_model(T5))
    model = as_subject(learner.model, parameters=dict(learner.model.weights))
    return _only(learner, "accumulate", model=model)


@honest
def learner_that_resumes() -> Learner:
    """Its checkpoint has the weights and all of Adam's state."""
    return _checkpointing()
