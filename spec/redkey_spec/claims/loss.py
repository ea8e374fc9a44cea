"""The loss of every objective: the mean of -log p(label) over the scored positions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.errors import brief
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Different, Exact, Same
from redkey_spec.tokens import ahead

_LIKELIHOOD = "GPT, section 3.1, equation 1"
_BERT = "BERT's run_pretraining.py"
_NUDGE = 6  # nats, by which one logit is moved: enough to show in a mean in half precision


@dataclass(frozen=True, eq=False)
class LossInputs:
    """What a loss is given, and what it declares."""

    logits: Floats  # [B,T,V]
    labels: Ids  # [B,T]
    shifts: bool
    reduction: str = "mean"
    total: int | None = None  # of a micro-batch: the whole batch's `count`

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
    def count(self) -> int:
        """What a mean is taken over: the rows, or the scored tokens."""
        return len(self.labels) if self.reduction == "row_mean" else int(self.scored.sum())

    def reduced(self, terms: Floats) -> float:
        """One loss, from those of the single tokens [B,T]."""
        if self.reduction == "row_mean":
            terms = terms.sum(axis=1) / self.scored.sum(axis=1)
        return float(terms.sum() / (1 if self.reduction == "sum" else self.count))

    @cached_property
    def cross_entropy(self) -> float:
        return self.reduced(self.terms)

    def part(self, rows: Any, columns: Any = slice(None)) -> Self:
        return replace(self, logits=self.logits[rows, columns], labels=self.labels[rows, columns])

    def swapped(self, row: int) -> Self:
        """With this row and the next in each other's place."""
        return self.part(np.r_[:row, row + 1, row, row + 2 : len(self.labels)])

    def cut(self, starts: Sequence[int]) -> list[Self]:
        """A new micro-batch starts at each of these rows."""
        return [self.part(slice(*ends)) for ends in pairwise([0, *starts, len(self.labels)])]


Score = Callable[[LossInputs], float]  # the loss under test


def _same(due: float, value: float, complaint: str) -> Same:
    return Same(np.array([due]), np.array([value]), complaint=complaint)


def _unmoved(before: float, after: float, change: str) -> Iterator[Same]:
    if np.isfinite(before):  # or else it is for another claim
        yield _same(before, after, f"{change} moved the loss from {before:.6g} to {after:.6g}")


@claim("loss.output", source=_LIKELIHOOD)
def output(returned: Any) -> Exact:
    """The loss is one finite number."""
    is_one = isinstance(returned, np.ndarray) and returned.size == 1
    complaint = f"The loss should be one number, not {brief(returned)}"
    return Exact(is_one and returned.dtype.kind in "fiu", complaint)


@output.clause
def finite(value: float, where: str = "on ordinary logits") -> Exact:
    """Where other logits give no finite loss, the claim that chose them says so."""
    return Exact(np.isfinite(value), f"The loss is {value} {where}")


def favoured(losses: Mapping[int, float]) -> int | None:
    """The alignment whose loss is far below those of all others, if there is one."""
    best, second, *_, worst = sorted(losses, key=losses.__getitem__)
    return best if losses[second] - losses[best] > (losses[worst] - losses[best]) / 2 else None


def lowest_at(steps: int) -> str:
    label = f"t{steps:+}" if steps else "t"
    return f"It is lowest when the logits at t predict the label at {label}"


@claim("loss.shift", source=_LIKELIHOOD, rests_on=["loss.output"])
def shift(losses: Mapping[int, float], blank: float, shifts: bool) -> Iterator[Exact]:
    """A label is scored against the logits at its own position, or one before if the loss
    shifts.

    `losses[steps]` is the loss when the logits at t predict the label at t + steps, and `blank`
    when they predict nothing. One label that fits by chance stands out too, but does not beat that.
    """
    if (steps := favoured(losses)) is not None and losses[steps] < blank:
        yield Exact(steps == shifts, f"{lowest_at(steps)}, but shifts={shifts} is declared")


@claim("loss.rows", source=_LIKELIHOOD, rests_on=["loss.shift"], despite=["loss.shift"])
def rows(score: Score, inputs: LossInputs) -> Iterator[Same]:
    """A row is never scored against another row's labels."""
    value = score(inputs)
    for row in range(len(inputs.labels) - 1):
        yield from _unmoved(value, score(inputs.swapped(row)), f"Swapping rows {row} and {row + 1}")


@claim("loss.unscored", source=_BERT, rests_on=["loss.rows"])
def unscored(score: Score, inputs: LossInputs, others: Floats) -> Iterator[Same]:
    """The logits at a position that is not scored move nothing."""
    if not inputs.scored.all():
        logits = inputs.logits.copy()
        logits[~inputs.scored] = others  # [unscored,V]
        changed = score(replace(inputs, logits=logits))
        yield from _unmoved(score(inputs), changed, "Changing the logits at unscored positions")


@claim(
    "loss.every_target",
    source=_LIKELIHOOD,
    rests_on=["loss.unscored"],
    despite=["loss.rows", "loss.unscored"],
)
def every_target(score: Score, inputs: LossInputs, row: int, column: int) -> Different:
    """Every scored position counts, wherever it is and whatever its class."""
    label = inputs.targets[row, column]

    def nudged(by: float) -> float:
        logits = inputs.logits.copy()
        logits[row, column, label] += by
        return score(replace(inputs, logits=logits))

    high, low = nudged(_NUDGE), nudged(-_NUDGE)
    return Different(
        np.array([high]),
        np.array([low]),
        f"The label {label} at position {column + inputs.shifts} of row {row} is not scored: "
        f"the loss is {high:.6g} whether its logit is high or low.",
    )


@claim(
    "loss.denominator",
    source=f"{_BERT}; GPT's train.py takes the mean of row means",
    rests_on=["loss.every_target"],
)
def denominator(value: float, inputs: LossInputs, terms: Floats) -> Iterator[Same]:
    """The sum is divided by the number of scored tokens, unless another reduction is declared.

    `terms` [B,T] are the losses of the single tokens, whatever those are.
    """
    due = inputs.reduced(terms)
    if np.isfinite([value, due]).all():  # or else it is for another claim
        yield _same(
            due,
            value,
            f"On logits{list(inputs.logits.shape)} the loss is {value:.6g}, but the losses of its "
            f'tokens, with reduction="{inputs.reduction}", make {due:.6g}',
        )


@claim(
    "loss.cross_entropy",
    source=_LIKELIHOOD,
    rests_on=["loss.denominator"],
    despite=["loss.denominator"],
)
def cross_entropy(value: float, inputs: LossInputs) -> Same:
    """The loss is the cross-entropy over the scored positions, in nats."""
    due, shape = inputs.cross_entropy, list(inputs.logits.shape)
    return _same(due, value, f"On logits{shape} the loss is {value:.6g}, but should be {due:.6g}")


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
def stable(value: float, extreme: LossInputs, was_right: bool) -> Same | Exact:
    """It stays so when the logits are large, or the model is confidently wrong.

    So no exponential overflows, no probability has a floor, and a term of 0 still counts. Unless it
    `was_right` on ordinary logits, it can only be asked to stay finite.
    """
    where = f"on logits{list(extreme.logits.shape)}"
    return cross_entropy(value, extreme) if was_right else finite(value, where)


@claim(
    "loss.micro_batches",
    source=_LIKELIHOOD,
    rests_on=["loss.cross_entropy"],
    despite=["loss.cross_entropy"],
)
def micro_batches(score: Score, parts: Sequence[LossInputs], whole: float) -> Iterator[Same]:
    """The losses of micro-batches add up to the loss of the whole batch.

    Each is told the whole batch's denominator, if there is one.
    """
    added, sizes = sum(map(score, parts)), [len(part.labels) for part in parts]
    if np.isfinite(whole):  # or else it is for another claim
        yield _same(
            whole,
            added,
            f"Micro-batches of {sizes} rows{_given(parts[0])} add up to {added:.6g}, but the whole "
            f"batch's loss is {whole:.6g}",
        )


@claim(
    "loss.no_labels",
    source=_LIKELIHOOD,
    rests_on=["loss.micro_batches"],
    despite=["loss.cross_entropy"],
)
def no_labels(value: float, part: LossInputs) -> Exact:
    """A micro-batch without a scored label adds nothing: its loss is 0, and not NaN.

    It is told the denominator of a whole batch that has some.
    """
    what = f"A micro-batch without a scored label{_given(part)}"
    return Exact(value == 0, f"{what} has the loss {value:.6g}, but should add 0")


def _given(part: LossInputs) -> str:
    return "" if part.total is None else f", given a total of {part.total},"


@claim(
    "loss.own_logits",
    source=_LIKELIHOOD,
    rests_on=["determinism.repeats"],
    variants={
        "auxiliary_loss": "The loss adds a term that does not depend on the labels, such as a "
        "router's balancing loss or a z-loss."
    },
)
def own_logits(value: float, inputs: LossInputs) -> Same:
    """A model's own loss is the cross-entropy of its own logits.

    Unless declared otherwise, a decoder `shifts` its labels and an encoder does not. An
    encoder-decoder never does: its decoder is given them `span.teacher_forced`.
    """
    due = inputs.cross_entropy
    complaint = f"The model's loss is {value:.6g}, but the cross-entropy of its logits is {due:.6g}"
    return _same(due, value, complaint)
