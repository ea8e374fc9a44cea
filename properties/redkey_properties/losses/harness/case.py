"""The shape of a loss's input, and the logits and labels that fill it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.subjects.data import Loss
from redkey_spec.claims.loss import LossInputs
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids

Logits = NDArray[np.float32]
WIDE = 1024  # classes, beyond which only a few positions are affordable


class Unscored(IntEnum):
    """Where the unscored labels are. A loss that shifts never scores a row's first label."""

    NONE, RIGHT, LEFT, SCATTERED, WHOLE_ROWS, ALL, ALL_THAT_COUNT = range(7)


EVERY_ROW_SCORED = Unscored.NONE, Unscored.RIGHT, Unscored.LEFT, Unscored.SCATTERED
SOME_SCORED = *EVERY_ROW_SCORED, Unscored.WHOLE_ROWS
NONE_SCORED = Unscored.ALL, Unscored.ALL_THAT_COUNT


@dataclass(frozen=True)
class LossCase:
    rows: int
    targets: int  # in each row
    classes: int  # unless the loss takes only one number of them
    unscored: Unscored = Unscored.NONE
    confidence: float = 0  # added to the logit of each label
    seed: int = 0
    label: int | None = None  # the class at one scored position, which is singled out
    extreme: str = ""  # one of EXTREMES, by this size
    size: int = 0
    cuts: tuple[int, ...] = ()  # the rows at which a new micro-batch starts
    total: int | None = None  # the denominator of a whole batch, of which this is a part

    @property
    def ordinary(self) -> "LossCase":
        return replace(self, label=None, extreme="", size=0)


def random_logits(
    rng: np.random.Generator, shape: tuple[int, ...], deviation: float = 1.5
) -> Logits:
    """Values that half precision holds exactly, so that a cast loses nothing."""
    *positions, classes = shape
    if classes <= WIDE:
        return np.asarray(round_to_bfloat16(rng.normal(0, deviation, shape)))
    # Drawing them all would take longer than the loss, so each position gets a stretch of one draw.
    count = prod(positions)
    drawn = round_to_bfloat16(rng.normal(0, deviation, classes + 8 * count))
    starts = rng.choice(8 * count + 1, count, replace=False)
    return np.asarray(sliding_window_view(drawn, classes)[starts].reshape(shape))


def favour(logits: Floats, targets: Ids, amount: float) -> Floats:
    """Add `amount` to the logit of each position's target."""
    moved, scored = logits.copy(), targets != UNSCORED
    at = (*np.nonzero(scored), targets[scored])
    moved[at] = round_to_bfloat16(moved[at] + np.float32(amount))
    return moved


def filled(loss: Loss, case: LossCase, rng: np.random.Generator) -> LossInputs:
    """With ordinary logits."""
    classes = loss.vocab_size or case.classes
    shape = rows, length = case.rows, case.targets + loss.shifts
    labels = rng.integers(classes, size=shape)
    labels[labels == loss.ignore_label] = (loss.ignore_label + 1) % classes

    column = np.arange(length) - loss.shifts + np.zeros((rows, 1), int)  # [B,T]
    anchor = rng.integers(case.targets, size=(rows, 1))  # is scored, if any of its row is
    unscored = {
        Unscored.RIGHT: column > anchor,
        Unscored.LEFT: column < anchor,
        Unscored.SCATTERED: (column != anchor) & (rng.random(shape) < 0.6),
        Unscored.ALL: np.ones(shape, bool),
        Unscored.ALL_THAT_COUNT: column >= 0,
    }.get(case.unscored, np.zeros(shape, bool))
    if case.unscored is Unscored.WHOLE_ROWS and loss.reduction != "row_mean":
        # Neighbours, so that a loss that cuts the batch itself meets a part without labels.
        unscored[(rng.integers(rows) + np.arange(rows // 2)) % rows] = True
    labels[unscored] = UNSCORED

    total = None if loss.reduction == "sum" else case.total
    logits = random_logits(rng, (*shape, classes))
    inputs = LossInputs(logits, labels, loss.shifts, loss.reduction, total)
    if not case.confidence:
        return inputs
    return replace(inputs, logits=favour(logits, inputs.targets, case.confidence))


def singled_out(inputs: LossInputs, label: int) -> tuple[int, int]:
    """The row and the column of a scored position. One label after another gets the next."""
    places = np.argwhere(inputs.scored)
    row, column = places[(label + 1) % len(places)].tolist()
    return row, column


def with_label(inputs: LossInputs, label: int) -> LossInputs:
    """The logits are flattened, so that no label is all but certain already."""
    (row, column), labels = singled_out(inputs, label), inputs.labels.copy()
    labels[row, column + inputs.shifts] = label % inputs.logits.shape[-1]
    return replace(inputs, logits=inputs.logits / 4, labels=labels)


def _labels_moved(sign: int, rows: slice = slice(None)) -> Callable[[LossInputs, int], Floats]:
    def moved(inputs: LossInputs, size: int) -> Floats:
        targets = np.full_like(inputs.targets, UNSCORED)
        targets[rows] = inputs.targets[rows]
        return favour(inputs.logits, targets, sign * size)

    return moved


EXTREMES: dict[str, Callable[[LossInputs, int], Floats]] = {
    "each label's logit {} below the others": _labels_moved(-1),
    "each label's logit {} above the others": _labels_moved(+1),
    # A term of exactly 0, or a huge one, must still count beside ordinary ones.
    "the first row's labels {} above the others": _labels_moved(+1, slice(1)),
    "the first row's labels {} below the others": _labels_moved(-1, slice(1)),
    "all logits raised by {}": lambda inputs, size: inputs.logits + size,
    "all logits lowered by {}": lambda inputs, size: inputs.logits - size,
    "only the first position's logits raised by {}": (
        lambda inputs, size: inputs.logits + size * np.eye(inputs.logits.shape[1], 1)
    ),
}


def made_extreme(inputs: LossInputs, case: LossCase) -> LossInputs:
    return replace(inputs, logits=round_to_bfloat16(EXTREMES[case.extreme](inputs, case.size)))
