"""The loss of every objective: the mean of -log p(label) over the scored positions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Different, Same
from redkey_spec.tokens import ahead

_LIKELIHOOD = "GPT, section 3.1, equation 1"
_BERT = "BERT's run_pretraining.py"
_NUDGE = 6  # nats, by which one logit is moved: enough to show in a mean in half precision

Number = Any  # one float
Score = Callable[..., Number]  # the loss under test: (logits, labels[, total])


@dataclass(frozen=True)
class Batch:
    """What a loss was given, what it declares, and the value that it returned."""

    logits: Floats  # [B,T,V]
    labels: Ids  # [B,T]
    shifts: bool
    reduction: str
    value: Number

    @cached_property
    def targets(self) -> Ids:
        """[B,T]: the label that each position's logits are scored against."""
        return ahead(self.labels, self.shifts, self.labels.shape[1])

    @cached_property
    def scored(self) -> Mask:
        return np.asarray(self.targets != UNSCORED)

    @cached_property
    def terms(self) -> Floats:
        """[B,T]: -log softmax(logits)[target], in nats, and 0 where nothing is scored."""
        logits = self.logits[self.scored].astype(np.float64)  # [N,V]
        logits -= logits.max(axis=1, keepdims=True)  # changes no softmax, and nothing overflows
        right = np.take_along_axis(logits, self.targets[self.scored][:, None], axis=1)[:, 0]
        terms = np.zeros(self.labels.shape)
        terms[self.scored] = np.log(np.exp(logits).sum(axis=1)) - right
        return terms

    @property
    def total(self) -> int:
        """What a mean is taken over: the rows, or the scored tokens."""
        return len(self.labels) if self.reduction == "row_mean" else int(self.scored.sum())


@claim("loss.output", source=_LIKELIHOOD)
def output(value: Floats) -> bool:
    """The loss is one finite number."""
    return value.size == 1 and bool(np.isfinite(value).all())


@claim("loss.shift", source=_LIKELIHOOD, rests_on=["loss.output"])
def shift(losses: Mapping[int, Number], shifts: bool) -> bool:
    """A label is scored against the logits at its own position, or one before if the loss
    shifts.

    `losses[steps]` is the loss when the logits at t predict the label at t + steps.
    """
    return min(losses, key=losses.__getitem__) == shifts


@claim("loss.rows", source=_LIKELIHOOD, rests_on=["loss.shift"], despite=["loss.shift"])
def rows(score: Score, batch: Batch, order: list[int]) -> Same:
    """A row is never scored against another row's labels."""
    return Same(batch.value, score(batch.logits[order], batch.labels[order]))


@claim("loss.unscored", source=_BERT, rests_on=["loss.rows"])
def unscored(score: Score, batch: Batch, others: Floats) -> Same:
    """The logits at a position that is not scored move nothing."""
    changed = batch.logits.copy()
    changed[~batch.scored] = others  # [unscored,V]
    return Same(batch.value, score(changed, batch.labels))


@claim(
    "loss.every_target",
    source=_LIKELIHOOD,
    rests_on=["loss.unscored"],
    despite=["loss.rows", "loss.unscored"],
)
def every_target(score: Score, batch: Batch, row: int, column: int) -> Different:
    """Every scored position counts, wherever it is and whatever its class."""
    nudge = np.zeros_like(batch.logits)
    nudge[row, column, batch.targets[row, column]] = _NUDGE
    return Different(*(score(batch.logits + change, batch.labels) for change in (nudge, -nudge)))


@claim(
    "loss.denominator",
    source=f"{_BERT}; GPT's train.py takes the mean of row means",
    rests_on=["loss.every_target"],
)
def denominator(batch: Batch, terms: Floats) -> Same:
    """The sum is divided by the number of scored tokens, unless another reduction is declared.

    `terms` [B,T] are the losses of the single tokens, whatever those are.
    """
    if batch.reduction == "row_mean":
        terms = terms.sum(axis=1) / batch.scored.sum(axis=1)
    return Same(batch.value, terms.sum() / (1 if batch.reduction == "sum" else batch.total))


@claim(
    "loss.cross_entropy",
    source=_LIKELIHOOD,
    rests_on=["loss.denominator"],
    despite=["loss.denominator"],
)
def cross_entropy(batch: Batch) -> Same:
    """The loss is the cross-entropy over the scored positions, in nats."""
    return denominator(batch, batch.terms)


@claim(
    "loss.stable",
    source=f"{_BERT} (log_softmax)",
    rests_on=["loss.cross_entropy"],
    despite=[
        "loss.shift",
        "loss.rows",
        "loss.unscored",
        "loss.every_target",
        "loss.denominator",
        "loss.cross_entropy",
    ],
)
def stable(extreme: Batch) -> Same:
    """It stays so when the logits are large, or the model is confidently wrong.

    So no exponential overflows, no probability has a floor, and a term of 0 still counts.
    """
    return cross_entropy(extreme)


@claim(
    "loss.micro_batches",
    source=_LIKELIHOOD,
    rests_on=["loss.cross_entropy"],
    despite=["loss.cross_entropy"],
)
def micro_batches(score: Score, batch: Batch, cuts: Sequence[int]) -> Same:
    """The losses of micro-batches add up to the loss of the whole batch.

    Each is told the whole batch's denominator, if there is one.
    """
    total = None if batch.reduction == "sum" else batch.total
    parts = zip(np.split(batch.logits, cuts), np.split(batch.labels, cuts), strict=True)
    added: Number = sum(score(logits, labels, total) for logits, labels in parts)
    return Same(batch.value, added)


@claim(
    "loss.no_labels",
    source=_LIKELIHOOD,
    rests_on=["loss.micro_batches"],
    despite=["loss.cross_entropy"],
)
def no_labels(value: Number) -> bool:
    """A micro-batch without a scored label adds nothing: its loss is 0, and not NaN.

    It is told the denominator of a whole batch that has some.
    """
    return bool(value == 0)


@claim(
    "loss.own_logits",
    source=_LIKELIHOOD,
    rests_on=["determinism.repeats"],
    variants={
        "auxiliary_loss": "The loss adds a term that does not depend on the labels, such as a "
        "router's balancing loss or a z-loss."
    },
)
def own_logits(value: Number, logits: Floats, labels: Ids, shifts: bool) -> Same:
    """A model's own loss is the cross-entropy of its own logits.

    Unless declared otherwise, a decoder `shifts` its labels and an encoder does not. An
    encoder-decoder never does: its decoder is given them `span.teacher_forced`.
    """
    return cross_entropy(Batch(logits, labels, shifts, "mean", value))
