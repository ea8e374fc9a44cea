"""Losses, alone and inside a model."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.models import tiny_model
from redkey_impl.objectives import Ids
from redkey_impl.objectives.cross_entropy import cross_entropy, token_losses
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.losses.harness.case import Logits
from redkey_properties.reference.models import as_subject
from redkey_properties.reference.objectives import loss
from redkey_properties.selftest.catalogue import Specimen, add, fault, faults, honest
from redkey_properties.selftest.catalogue.data.next_token import shift_again
from redkey_properties.selftest.catalogue.models.kit import fresh
from redkey_properties.subjects.base import Function, Subject
from redkey_properties.subjects.data import Loss
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats


@honest
def loss_that_shifts() -> Loss:
    """As in transformers, with the whole batch's denominator always given."""
    return loss(
        lambda logits, labels, total: cross_entropy(logits, labels, shift=True, total=total),
        shifts=True,
    )


@honest
def loss_as_in_bert() -> Loss:
    """In float32, with 1e-5 added to the denominator, and 0 for an unscored label."""

    def bert(logits: Logits, labels: Ids) -> Any:
        losses = token_losses(logits, np.where(labels == 0, UNSCORED, labels)).astype(np.float32)
        return losses.sum() / (np.count_nonzero(labels) + 1e-5)

    return loss(bert, ignore_label=0)


@honest
def loss_as_in_gpt1() -> Loss:
    """The mean of row means, declared."""
    function = partial(cross_entropy, shift=True, reduction="row_mean")
    return loss(function, shifts=True, reduction="row_mean")


@honest
def loss_summed_in_bfloat16() -> Loss:
    """A sum of terms that were rounded to bfloat16."""
    return loss(
        lambda logits, labels: round_to_bfloat16(token_losses(logits, labels)).sum(),
        reduction="sum",
    )


faults(
    "loss.denominator",
    mean_over_all_positions=(
        "Unscored positions add nothing, but are counted.",
        lambda: loss(lambda logits, labels: token_losses(logits, labels).mean()),
    ),
    row_means_not_declared=(
        "Tokens of short rows weigh more.",
        lambda: loss(partial(cross_entropy, reduction="row_mean")),
    ),
    step_is_a_mean_of_means=(
        "A whole step averages the means of micro-batches of 2 rows.",
        lambda: loss(lambda logits, labels: np.nanmean(_means_of(2, logits, labels)[0])),
    ),
    step_is_a_mean_of_large_means=(
        "A step averages the means of micro-batches of 16 rows, so every small batch is right.",
        lambda: loss(lambda logits, labels: np.nanmean(_means_of(16, logits, labels)[0])),
    ),
)
faults(
    "loss.cross_entropy",
    log_likelihood_not_negated=(
        "It favours every alignment but the right one.",
        lambda: loss(lambda logits, labels: -cross_entropy(logits, labels)),
    ),
    loss_divided_by_steps=(
        "It divides by 8 accumulation steps, which is the loop's job.",
        lambda: loss(lambda logits, labels: cross_entropy(logits, labels) / 8),
    ),
    two_classes_swapped=(
        "The difference of the two logits has the wrong sign.",
        lambda: loss(partial(_logistic, sign=-1), vocab_size=2),
    ),
)
faults(
    "loss.micro_batches",
    total_ignored=(
        "Gradient accumulation adds up the means of micro-batches.",
        lambda: loss(lambda logits, labels, total=None: cross_entropy(logits, labels)),
    ),
    num_items_in_batch_ignored=(
        "It takes transformers' argument, and does not pass it on.",
        lambda: loss(lambda logits, labels, num_items_in_batch=None: cross_entropy(logits, labels)),
    ),
)


@fault("loss.output")
def loss_not_reduced() -> Loss:
    """It returns a loss for each token."""
    return loss(token_losses)


@fault("loss.shift")
def aligned_labels_shifted() -> Loss:
    """A causal loss is applied to labels that are aligned already."""
    return loss(lambda logits, labels: cross_entropy(*shift_again(logits, labels)))


@fault("loss.rows")
def shifted_after_flattening() -> Loss:
    """Each row's last position is scored against the next row's first label."""

    def flat(logits: Logits, labels: Ids) -> float:
        return cross_entropy(logits.reshape(1, labels.size, -1), labels.reshape(1, -1), shift=True)

    return loss(flat, shifts=True)


@fault("loss.unscored")
def unscored_labels_clamped() -> Loss:
    """-100 is clamped to class 0 for the lookup, and never masked again."""
    return loss(lambda logits, labels: cross_entropy(logits, labels.clip(0)))


@fault("loss.every_target")
def class_zero_ignored() -> Loss:
    """The test for a scored label is `> 0`."""
    return loss(lambda logits, labels: cross_entropy(logits, np.where(labels, labels, UNSCORED)))


@fault("loss.cross_entropy")
def softmax_taken_twice() -> Loss:
    """Probabilities are passed where logits belong."""

    def twice(logits: Logits, labels: Ids) -> float:
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return cross_entropy(weights / weights.sum(axis=-1, keepdims=True), labels)

    return loss(twice)


@fault("loss.denominator")
def mean_of_block_means() -> Loss:
    """To save memory, long rows are scored in blocks of 512, whose means are averaged."""

    def in_blocks(logits: Logits, labels: Ids) -> Any:
        blocks = [np.s_[:, start : start + 512] for start in range(0, labels.shape[1], 512)]
        return np.nanmean([cross_entropy(logits[block], labels[block]) for block in blocks])

    return loss(in_blocks)


@fault("loss.denominator")
def mean_of_chunk_means() -> Loss:
    """The flattened batch is scored in chunks of 8,192, whose means are averaged."""

    def in_chunks(logits: Logits, labels: Ids) -> Any:
        losses = np.where(labels == UNSCORED, np.nan, token_losses(logits, labels)).ravel()
        chunks = np.split(losses, range(8192, len(losses), 8192))
        return np.mean([np.nanmean(chunk) for chunk in chunks if np.isfinite(chunk).any()])

    return loss(in_chunks)


@fault("loss.stable")
def perfect_predictions_not_counted() -> Loss:
    """The denominator counts the terms that are not 0, rather than the labels."""

    def over_nonzero(logits: Logits, labels: Ids) -> Any:
        losses = token_losses(logits, labels)
        return losses.sum() / max(np.count_nonzero(losses), 1)

    return loss(over_nonzero)


@fault("loss.stable")
def probability_floored() -> Loss:
    """The log is taken of the probability plus 1e-12."""

    def floored(logits: Logits, labels: Ids) -> Any:
        return -np.log(np.exp(-token_losses(logits, labels)[labels >= 0]) + 1e-12).mean()

    return loss(floored)


@fault("loss.stable")
def maximum_not_subtracted() -> Loss:
    """The exponential overflows."""
    return loss(lambda logits, labels: cross_entropy(np.log(np.exp(logits)), labels))


@fault("loss.every_target")
def loss_is_constant() -> Loss:
    """It favours no alignment, since it reads no logit."""
    return loss(lambda logits, labels: np.log(logits.shape[-1]))


@fault("loss.micro_batches")
def total_and_steps_both_divide() -> Loss:
    """Given the whole batch's denominator, it still divides by 4 accumulation steps."""

    def twice(logits: Logits, labels: Ids, total: int | None = None) -> float:
        return cross_entropy(logits, labels, total=total) / (4 if total else 1)

    return loss(twice)


@fault("loss.no_labels")
def mean_rescaled_to_the_total() -> Loss:
    """A micro-batch's mean is weighted by its share of the tokens: with none, 0 / 0 times 0."""

    def rescaled(logits: Logits, labels: Ids, total: int) -> Any:
        return cross_entropy(logits, labels) * (labels != UNSCORED).sum() / total

    return loss(rescaled)


@fault("loss.no_labels")
def guard_misses_a_label_that_is_shifted_out() -> Loss:
    """It returns 0 if there is no label, but looks before the shift has dropped the first."""

    def guarded(logits: Logits, labels: Ids) -> Any:
        if (labels == UNSCORED).all():
            return 0.0
        return cross_entropy(logits, labels, shift=True) * (labels[:, 1:] != UNSCORED).sum()

    return loss(guarded, shifts=True, reduction="sum")


@honest
def loss_with_num_items_in_batch() -> Loss:
    """The whole batch's denominator has transformers' name."""

    def causal(logits: Logits, labels: Ids, num_items_in_batch: int | None = None) -> float:
        return cross_entropy(logits, labels, shift=True, total=num_items_in_batch)

    return loss(causal, shifts=True)


def _means_of(size: int, logits: Logits, labels: Ids) -> tuple[Floats, Ids]:
    """Of each micro-batch of so many rows: its mean, and its scored tokens."""
    parts = [slice(start, start + size) for start in range(0, len(labels), size)]
    means = np.array([cross_entropy(logits[part], labels[part]) for part in parts])
    return means, np.array([(labels[part] != UNSCORED).sum() for part in parts])


@fault("loss.rows")
def mean_of_means_with_labels_of_other_rows() -> Loss:
    """A mean of means is not all: the labels' rows are reversed."""
    return loss(lambda logits, labels: np.nanmean(_means_of(2, logits, labels[::-1])[0]))


@fault("loss.cross_entropy")
def step_weights_an_empty_mean() -> Loss:
    """Micro-batches of 16 rows are weighted by their tokens, but one with none is NaN."""

    def step(logits: Logits, labels: Ids) -> Any:
        means, counts = _means_of(16, logits, labels)
        return means @ counts / counts.sum()

    return loss(step)


@honest
def step_weighted_by_tokens() -> Loss:
    """Micro-batches of 2 rows are weighted by their tokens, and one with none is left out."""

    def step(logits: Logits, labels: Ids) -> Any:
        means, counts = _means_of(2, logits, labels)
        return np.nansum(means * counts) / counts.sum()

    return loss(step)


def _logistic(logits: Logits, labels: Ids, sign: int) -> Any:
    margins = sign * (logits[..., 1] - logits[..., 0]) * (2 * labels - 1)  # [B,T]
    scored = labels != UNSCORED
    return np.logaddexp(0, -margins[scored]).sum() / scored.sum()


@honest
def loss_of_two_classes() -> Loss:
    """The logistic loss of the difference of two logits, as for next-sentence prediction."""
    return loss(partial(_logistic, sign=1), vocab_size=2)


@fault("loss.shift")
def two_classes_shifted() -> Loss:
    """Aligned labels are shifted, and with two classes half of them still fit."""

    def shifted(logits: Any, labels: Any) -> Any:
        earlier: Any
        earlier, later = shift_again(logits, labels)
        return _logistic(earlier, later, 1)

    return loss(shifted, vocab_size=2)


def _gpt_with(score: Function, **facts: Any) -> Subject:
    gpt = as_subject(tiny_model("gpt2"), **facts)
    return replace(gpt, loss=lambda ids, labels: score(gpt.forward(ids), labels))


@honest
def model_with_its_own_loss() -> Subject:
    """A GPT whose loss shifts the labels once."""
    return _gpt_with(partial(cross_entropy, shift=True))


@fault("loss.own_logits")
def model_shifts_twice() -> Subject:
    """The model shifts its labels, and so does its loss helper."""
    return _gpt_with(lambda logits, labels: cross_entropy(*shift_again(logits, labels), shift=True))


@honest
def model_whose_labels_come_shifted() -> Subject:
    """As in nanoGPT: the batches shift the labels, and the model says that it does not."""
    return _gpt_with(cross_entropy, shifts=False)


@fault("loss.own_logits")
def model_shifts_labels_that_come_shifted() -> Subject:
    """The model says that it does not shift, but its loss helper does."""
    return _gpt_with(partial(cross_entropy, shift=True), shifts=False)


def _with_z_loss(score: Function) -> Subject:
    gpt = as_subject(tiny_model("gpt2"))

    def z_loss(ids: Ids) -> float:
        return 0.01 * float(np.mean(np.logaddexp.reduce(gpt.forward(ids), axis=-1) ** 2))

    def whole(ids: Ids, labels: Ids) -> Any:
        return score(gpt.forward(ids), labels) + z_loss(ids)

    return replace(gpt, loss=whole, auxiliary_loss=z_loss)


@honest
def model_with_an_auxiliary_loss() -> Subject:
    """It adds a z-loss to its cross-entropy, and declares that term."""
    return _with_z_loss(partial(cross_entropy, shift=True))


@fault("loss.own_logits")
def auxiliary_loss_beside_a_wrong_mean() -> Subject:
    """Its z-loss is as declared, but its cross-entropy is divided by all positions."""
    return _with_z_loss(
        lambda logits, labels: cross_entropy(logits, labels, shift=True, total=labels.size)
    )


def _untrained_and_shifting_twice(precision: str) -> Subject:
    gpt = as_subject(fresh(tiny_model("gpt2")), precision=precision)

    def twice(ids: Ids, labels: Ids) -> float:
        return cross_entropy(*shift_again(gpt.forward(ids), labels), shift=True)

    return replace(gpt, loss=twice)


for _precision in "float16", "bfloat16", "int8":
    add(
        Specimen(
            f"untrained_model_shifts_twice_in_{_precision}",
            "Its logits are so flat that random labels cost the same under any shift.",
            partial(_untrained_and_shifting_twice, _precision),
            "loss.own_logits",
        )
    )
