"""Logits and labels for a loss, what it returned, and what it should have."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.data.drawing import compiles, spread_lengths
from redkey_properties.data.returned import brief, malformed
from redkey_properties.data.runner import DataRunner
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import dtype_name, to_numpy
from redkey_properties.subjects.data import TOTAL_NAMES, Loss
from redkey_spec.claims import loss
from redkey_spec.evidence import Rows
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids
from redkey_spec.precision import PRECISIONS, Precision
from redkey_spec.relations import Different, Same
from redkey_spec.tokens import ahead

Logits = NDArray[np.float32]
Sizes = st.SearchStrategy[int]
WIDE = 1024  # classes, beyond which only a few positions are affordable
DRAWN = 2, 6, 200  # cases in each profile, for the claims that take several calls a case
_DENOMINATOR_SLACK = 4e-5  # BERT adds 1e-5 to its denominator


class Unscored(Enum):
    """Where the unscored labels are."""

    NONE, RIGHT, LEFT, SCATTERED, WHOLE_ROWS = range(5)


EVERY_ROW_SCORED = [Unscored.NONE, Unscored.RIGHT, Unscored.LEFT, Unscored.SCATTERED]


class LossCase(NamedTuple):
    rows: int
    targets: int  # in each row
    classes: int
    unscored: Unscored = Unscored.NONE
    confidence: float = 0.0  # added to the logit of each label


@dataclass(frozen=True)
class Scored(loss.Batch):
    precision: Precision

    @property
    def shape(self) -> tuple[int, int]:
        return self.labels.shape[0], self.labels.shape[1]

    @property
    def conditions(self) -> set[str]:
        conditions = {
            "unscored labels": UNSCORED in self.labels,
            "several rows": len(self.labels) > 1,
        }
        return {condition for condition, present in conditions.items() if present}

    @cached_property
    def _largest_logit(self) -> float:
        return float(np.abs(self.logits).max())

    def tolerance(self, value: loss.Number) -> float:
        """How far rounding may move such a loss of this batch. The logits' size sets that."""
        rounding = self.precision.rounding * (1 if self.precision.coarse else 4)
        scale = self._largest_logit * (self.scored.sum() if self.reduction == "sum" else 1)
        return float((_DENOMINATOR_SLACK + 3 * rounding) * abs(value) + rounding * scale)

    def agree(self, relation: Same | Different) -> bool:
        """Whether two losses of this batch are one, up to rounding."""
        return bool(abs(relation.one - relation.other) <= self.tolerance(relation.other))

    @property
    def evidence(self) -> list[Rows]:
        if self.labels.size > 48:
            return []
        rows = {f"labels[{index}]": row for index, row in enumerate(self.labels.tolist())}
        if self.logits.size <= 16:
            for row, column in np.ndindex(self.shape):
                rows[f"logits[{row},{column}]"] = self.logits[row, column].tolist()
        return [Rows(rows)]


def one_number(value: Any) -> float:
    value = getattr(value, "loss", value)
    array = to_numpy(value) if not isinstance(value, tuple | list | dict) else None
    # Where a loss is not finite, the claim that chose those logits says so.
    if array is None or array.dtype.kind not in "fiu" or not loss.output(np.nan_to_num(array)):
        malformed(f"The loss should be one number, not {brief(value)}.")
    return float(array.item())


def _call(
    trial: Trial[Loss],
    logits: Floats,
    labels: Ids,
    total: int | None = None,
    ignore_label: int | None = None,
) -> Any:
    """Unscored labels are handed over as `ignore_label`, by default the subject's own."""
    subject, keep = trial.subject, labels != UNSCORED
    if total is None and any(map(subject.extras["loss"].get, TOTAL_NAMES)):
        total = loss.Batch(logits, labels, subject.shifts, subject.reduction, None).total
    theirs = np.where(keep, labels, subject.ignore_label if ignore_label is None else ignore_label)
    # transformers' Trainer passes a tensor, and code that is written for it may rely on that.
    items = np.array(total) if total is not None and subject.arrays == "torch" else total
    return trial.call("loss", logits, theirs, total=total, num_items_in_batch=items, keep=keep)


def score(trial: Trial[Loss], logits: Floats, labels: Ids, **how: int | None) -> Scored:
    subject, value = trial.subject, one_number(_call(trial, logits, labels, **how))
    precision = trial.cached(_precision)
    return Scored(logits, labels, subject.shifts, subject.reduction, value, precision)


def scorer(trial: Trial[Loss]) -> loss.Score:
    """The subject as a plain function, for a rule to call."""
    return lambda logits, labels, total=None: one_number(_call(trial, logits, labels, total))


def _precision(trial: Trial[Loss]) -> Precision:
    """As declared; else the narrowest format that holds the loss of one token, time after time."""
    if trial.subject.precision:
        return PRECISIONS[trial.subject.precision]
    returned = [_call(trial, *draw(trial, LossCase(1, 2, 8), only_last=True)) for _ in range(4)]
    values = np.array([one_number(value) for value in returned], np.float32)
    narrow = {"bfloat16": round_to_bfloat16(values), "float16": values.astype(np.float16)}
    fitting = [name for name, rounded in narrow.items() if (rounded == values).all()]
    if len(set(values)) == 1 and dtype_name(returned[0]) not in narrow:
        fitting = []  # a constant tells nothing
    return PRECISIONS[fitting[0] if fitting else "float32"]


def random_logits(trial: Trial[Any], shape: tuple[int, ...], deviation: float = 1.5) -> Logits:
    """Values that half precision holds exactly, so that a cast loses nothing."""
    return np.asarray(round_to_bfloat16(trial.rng.normal(0, deviation, shape)))


def draw(trial: Trial[Loss], case: LossCase, only_last: bool = False) -> tuple[Floats, Ids]:
    subject, rng = trial.subject, trial.rng
    classes = subject.vocab_size or case.classes
    shape = rows, length = case.rows, case.targets + subject.shifts
    labels = rng.integers(classes, size=shape)
    labels[labels == subject.ignore_label] = (subject.ignore_label + 1) % classes

    column = np.arange(length) - subject.shifts
    anchor = rng.integers(case.targets, size=(rows, 1))  # is always scored
    unscored = {
        Unscored.RIGHT: column > anchor,
        Unscored.LEFT: column < anchor,
        Unscored.SCATTERED: (column != anchor) & (rng.random(shape) < 0.6),
    }.get(case.unscored, np.zeros(shape, bool))
    if case.unscored is Unscored.WHOLE_ROWS and subject.reduction != "row_mean":
        # Neighbours, so that a loss that cuts the batch itself meets a part without labels.
        unscored[(rng.integers(rows) + np.arange(rows // 2)) % rows] = True
    unscored[:, :-1] |= only_last
    labels[unscored] = UNSCORED

    logits = random_logits(trial, (*shape, classes))
    return favour(logits, ahead(labels, subject.shifts, length), case.confidence), labels


def favour(logits: Floats, targets: Ids, amount: float) -> Floats:
    """Add `amount` to the logit of each position's target."""
    moved, scored = logits.copy(), targets != UNSCORED
    at = (*np.nonzero(scored), targets[scored])
    moved[at] = round_to_bfloat16(moved[at] + np.float32(amount))
    return moved


def _is_wide(subject: Loss) -> bool:
    return (subject.vocab_size or 0) > WIDE


def _planned(trial: Trial[Loss]) -> list[LossCase]:
    rng, shifts = trial.rng, trial.subject.shifts
    # Axes of equal size hide a transposition from the shape checks; sums may go in blocks.
    sizes = [(1, 3, 5), (3, 4 - shifts, 4), (5, 5 - shifts, 5), (1, 1, 2), (4, 9, 33)]
    large = [(3, 1500, 7), (130, 9, 6), (2, 3, 70_001)]
    if trial.subject.vocab_size is None:
        large.append((4, 4100, 3))  # just past 2^14 positions
    if _is_wide(trial.subject):
        sizes, large = sizes[:4], [(17, 2, 2)]  # just past a micro-batch of 16
    elif not compiles(trial):
        lengths = spread_lengths(trial, 1, 300, trial.effort(4, 16, 200))
        sizes += [(int(rng.integers(1, 9)), n, int(rng.integers(2, 70))) for n in lengths]
    cases = [LossCase(*size, where, rng.choice([0, 4])) for size in sizes for where in Unscored]
    cases += [LossCase(*size, where) for size in large for where in EVERY_ROW_SCORED[:2]]
    return cases + [LossCase(*size, Unscored.WHOLE_ROWS) for size in large if size[0] > 16]


def _cases(subject: Loss, longest: int) -> st.SearchStrategy[LossCase]:
    targets = st.integers(1, 4 if _is_wide(subject) else longest)
    return cases_of(st.integers(1, 4), targets, st.integers(2, 9), list(Unscored))


def cases_of(
    rows: Sizes, targets: Sizes, classes: Sizes, unscored: list[Unscored] = EVERY_ROW_SCORED
) -> st.SearchStrategy[LossCase]:
    drawn = st.tuples(rows, targets, classes, st.sampled_from(unscored))
    return drawn.map(lambda fields: LossCase(*fields))


SMALL_CASES = cases_of(st.integers(2, 4), st.integers(1, 7), st.integers(2, 33))
SCORING = DataRunner[LossCase, Scored](
    lambda trial, case: score(trial, *draw(trial, case)), _planned, _cases
)
