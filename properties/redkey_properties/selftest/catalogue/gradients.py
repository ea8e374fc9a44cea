"""Training that sends gradient astray, or that changes more than the weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.models import T5, AnyModel, Bart, Bert, Gpt
from redkey_impl.training.gradients import traced_loss
from redkey_impl.training.traced_ops import TracedOps
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.reference.learners import ReferenceLearner
from redkey_properties.selftest.catalogue import Specimen, add, fault, honest
from redkey_properties.selftest.catalogue.models.kit import Masked, Rule, tiny, to_subject
from redkey_properties.subjects.base import Subject
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.facts import UNSCORED


class TracedMasked(Masked, TracedOps):
    """Attention under a rule of its own, which can be trained."""


def _traced(kind: type[AnyModel], **changes: Any) -> AnyModel:
    return tiny(kind, TracedOps(), **changes)


class _Shifting(ReferenceLearner):
    def loss(self, logits: Array, labels: Ids) -> Array:
        return traced_loss(logits[:, :-1], labels[:, 1:])

    def scored(self, labels: Ids) -> int:
        return super().scored(labels[:, 1:])


@dataclass
class _TrainedOnAnotherPath(ReferenceLearner):
    rule: Rule

    def logits(self, model: AnyModel, ids: Ids, source: Ids | None, **options: Any) -> Array:
        return super().logits(replace(model, ops=TracedMasked(self.rule)), ids, source, **options)


@dataclass
class _LeftWithAnotherMask(ReferenceLearner):
    rule: Rule

    def train(self, ids: Ids, labels: Ids, source: Ids | None = None) -> None:
        super().train(ids, labels, source)
        assert isinstance(self.model.ops, TracedMasked)
        self.model.ops.rule = self.rule


@fault("gradients.only_scored")
def unscored_trained_towards_zero() -> Subject:
    """The unscored label is clipped to id 0 for the look-up, and never masked out afterwards."""

    class Clipping(ReferenceLearner):
        def loss(self, logits: Array, labels: Ids) -> Array:
            return traced_loss(logits, np.maximum(labels, 0))

    return Clipping(_traced(Bert)).as_learner()


@fault("gradients.only_scored")
def logit_penalty_everywhere() -> Subject:
    """A faint penalty on large logits is averaged over all positions, scored or not."""

    class Penalised(ReferenceLearner):
        def loss(self, logits: Array, labels: Ids) -> Array:
            return traced_loss(logits, labels) + 1e-6 * (logits * logits).mean()

    return Penalised(_traced(T5)).as_learner()


@fault("gradients.only_scored")
def trained_with_undeclared_shift() -> Subject:
    """The labels come aligned, and the loss shifts them all the same."""
    return _Shifting(_traced(Gpt)).as_learner()


@fault("gradients.only_scored")
def only_first_label_trained() -> Subject:
    """Each row learns from its first scored position alone."""

    class FirstLabelOnly(ReferenceLearner):
        def loss(self, logits: Array, labels: Ids) -> Array:
            first = (labels != UNSCORED).cumsum(axis=1) == 1
            return traced_loss(logits, np.where(first, labels, UNSCORED))

    return FirstLabelOnly(_traced(Bert)).as_learner()


@fault("gradients.no_future")
def training_path_unmasked() -> Subject:
    """Inference is causal, but the kernel that training uses is not told to be."""
    return _TrainedOnAnotherPath(_traced(Gpt), lambda query, key: True).as_learner()


@fault("gradients.no_future")
def training_path_masks_by_block() -> Subject:
    """In training, the tokens of one block of 4 all read each other, from the second block on."""

    def rule(query: Ids, key: Ids) -> Array:
        return (key <= query) | ((key // 4 == query // 4) & (query >= 4))

    return _TrainedOnAnotherPath(_traced(Gpt), rule).as_learner()


def _with_head_copied(model: AnyModel) -> AnyModel:
    return replace(model, weights={**model.weights, "lm.table": model.weights["tokens"].copy()})


@fault("gradients.stay_tied")
def head_tied_by_copying() -> Subject:
    """The head starts as a copy of the token table, and is then trained apart from it."""
    return ReferenceLearner(_with_head_copied(_traced(Gpt, tied=False))).as_learner()


@fault("gradients.stay_tied")
def head_never_tied() -> Subject:
    """The head is said to be the token table, but was initialised on its own."""
    return ReferenceLearner(_traced(Bert, tied=False)).as_learner()


def _remasked(kind: type[AnyModel], before: Rule, after: Rule) -> Subject:
    return _LeftWithAnotherMask(tiny(kind, TracedMasked(before)), after).as_learner()


@fault("gradients.same_visibility")
def triangle_lost_in_fine_tuning() -> Subject:
    """Fine-tuning switches the triangle off, and it stays off."""
    return _remasked(Gpt, lambda query, key: key <= query, lambda query, key: True)


@fault("gradients.same_visibility")
def encoder_causal_after_fine_tuning() -> Subject:
    """A trainer for decoders marks the encoder as causal, and it stays so."""
    return _remasked(Bert, lambda query, key: True, lambda query, key: key <= query)


@honest
def learner_that_shifts() -> Subject:
    """The loss shifts the labels itself, and says so."""
    return _Shifting(_traced(Gpt)).as_learner(shifts=True)


@honest
def learner_with_a_window() -> Subject:
    """A decoder that reads 3 tokens back, before and after training."""
    model = tiny(Gpt, TracedMasked(lambda query, key: (key <= query) & (key > query - 3)))
    return ReferenceLearner(model).as_learner(model=to_subject(model, window=3))


@honest
def learner_with_a_transposed_head() -> Subject:
    """BART, whose head is handed over as [D, V]."""
    learner = ReferenceLearner(_traced(Bart))
    return learner.as_learner(tied=lambda: (learner.tied()[0], learner.tied()[1].T))


@honest
def learner_with_smoothed_labels() -> Subject:
    """Each scored position is also pulled a little towards another token."""

    class Smoothing(ReferenceLearner):
        def loss(self, logits: Array, labels: Ids) -> Array:
            others = np.where(labels == UNSCORED, UNSCORED, 0)
            return 0.9 * traced_loss(logits, labels) + 0.1 * traced_loss(logits, others)

    return Smoothing(_traced(Bert)).as_learner()


@fault("gradients.only_scored")
def head_detached_from_the_body() -> Subject:
    """Only the head learns: no gradient reaches the token vectors."""
    learner = ReferenceLearner(_traced(Gpt))

    def gradients(ids: Ids, labels: Ids) -> tuple[Array, Array]:
        of_vectors, of_logits = learner.gradients(ids, labels)
        return 0 * of_vectors, of_logits

    return learner.as_learner(gradients=gradients)


def _unmasked_in_training(precision: str) -> Subject:
    learner = _TrainedOnAnotherPath(_traced(Gpt), lambda query, key: True)
    return learner.as_learner(model=to_subject(learner.model, precision=precision), train=None)


for _precision in "float16", "bfloat16", "int8":
    add(
        Specimen(
            f"training_path_unmasked_in_{_precision}",
            f"Training is not causal, and {_precision} is declared.",
            partial(_unmasked_in_training, _precision),
            "gradients.no_future",
        )
    )


@fault("gradients.same_visibility")
def optimiser_never_steps() -> Subject:
    """`train` computes the gradients, and does nothing with them."""
    learner = ReferenceLearner(_traced(Gpt))
    return learner.as_learner(train=lambda ids, labels: learner.gradients(ids, labels))


@fault("gradients.same_visibility")
def training_ends_in_nan() -> Subject:
    """The optimiser divides 0 by 0."""
    learner = ReferenceLearner(_traced(Gpt))
    return learner.as_learner(
        train=lambda ids, labels: learner.model.weights["tokens"].fill(np.nan)
    )


@honest
def learner_that_accumulates() -> Subject:
    """The weights move at every eighth call."""
    learner, calls = ReferenceLearner(_traced(Gpt)), count(1)

    def train(ids: Ids, labels: Ids) -> None:
        if next(calls) % 8 == 0:
            learner.train(ids, labels)

    return learner.as_learner(train=train)


def _accumulating(learner: ReferenceLearner, **facts: Any) -> Subject:
    """With no other function, so that only its accumulation is tried."""
    alone: dict[str, Any] = {"accumulate": learner.accumulate, "gradients": None, "train": None}
    return learner.as_learner(**alone | facts)


def _weighing(
    weights: Callable[[Ids], Array], rounded: Callable[[Array], Array] = np.asarray, **declared: Any
) -> Subject:
    """The gradient of each micro-batch's mean is multiplied by `weights(their scored tokens)`."""
    learner = ReferenceLearner(_traced(Gpt, layers=1))

    def accumulate(batches: list[MicroBatch]) -> Array:
        counts = np.array([learner.scored(labels) for _, labels in batches])
        parts = zip(batches, counts, weights(counts), strict=True)
        return sum(rounded(w * learner.weight_gradient(*batch)) for batch, n, w in parts if n)

    return _accumulating(
        learner, accumulate=accumulate, model=to_subject(learner.model, **declared)
    )


def _equally(counts: Ids) -> Array:
    return np.full(len(counts), 1 / len(counts))


def _by_tokens(counts: Ids) -> Array:
    return counts / counts.sum()


@fault("gradients.accumulated")
def accumulates_a_mean_of_means() -> Subject:
    """Each micro-batch's mean is divided by the number of steps."""
    return _weighing(_equally)


@fault("gradients.accumulated")
def accumulates_a_mean_of_means_in_bfloat16() -> Subject:
    """Micro-batches are weighed equally, in bfloat16, where rounding is expected."""
    return _weighing(_equally, round_to_bfloat16, precision="bfloat16")


@fault("gradients.accumulated")
def accumulates_a_mean_of_means_in_mixed_precision() -> Subject:
    """Micro-batches are weighed equally, with rounding that is not declared."""
    return _weighing(_equally, round_to_bfloat16)


@fault("gradients.accumulated")
def accumulation_divided_by_steps_too() -> Subject:
    """The loss is divided by all the scored tokens, and the loop divides by its steps as well."""
    return _weighing(lambda counts: _by_tokens(counts) / len(counts))


@fault("gradients.accumulated")
def gradients_cleared_in_the_loop() -> Subject:
    """Each micro-batch wipes out the gradient of the one before."""
    return _weighing(lambda counts: _by_tokens(counts) * np.eye(len(counts))[-1])


@fault("gradients.accumulated")
def empty_micro_batch_counted_as_one_token() -> Subject:
    """Each count is raised to 1 against a division by 0, and then they are added up."""
    return _weighing(lambda counts: counts / counts.clip(1).sum())


@fault("gradients.accumulated")
def empty_micro_batch_poisons_the_gradient() -> Subject:
    """A micro-batch without labels is weighted by 0, but its own gradient is 0 / 0."""
    learner = ReferenceLearner(_traced(Bert, layers=1))

    def accumulate(batches: list[MicroBatch]) -> Array:
        counts = np.array([learner.scored(labels) for _, labels in batches])
        return learner.accumulate(batches) * np.prod(counts / counts)

    return _accumulating(learner, accumulate=accumulate)


@fault("gradients.accumulated")
def micro_batches_weighted_before_the_shift() -> Subject:
    """Each micro-batch is weighted by its labels, with the first ones, which the shift drops."""

    class CountingAll(_Shifting):
        def scored(self, labels: Ids) -> int:
            return ReferenceLearner.scored(self, labels)

    return _accumulating(CountingAll(_traced(Gpt, layers=1)), shifts=True)


@honest
def accumulates_shifted_labels() -> Subject:
    """The loss shifts, and the loop counts the labels that are left."""
    return _accumulating(_Shifting(_traced(Gpt, layers=1)), shifts=True)


@honest
def accumulates_sums() -> Subject:
    """The loss is a sum, so the loop divides by nothing."""
    return _weighing(lambda counts: counts)


@honest
def accumulates_in_bfloat16() -> Subject:
    """Each micro-batch's gradient is rounded, as is declared."""
    return _weighing(_by_tokens, round_to_bfloat16, precision="bfloat16")
