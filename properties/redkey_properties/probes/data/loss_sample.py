"""Logits and labels for a loss, what it returned, and what it should have."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from redkey_impl.objectives import Flags, Ids
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.frameworks import dtype_name, to_numpy
from redkey_properties.probes.data.drawing import compiles, spread_lengths
from redkey_properties.probes.data.exact import Experiment
from redkey_properties.probes.data.returned import brief, malformed
from redkey_spec.evidence import Rows
from redkey_spec.precision import PRECISIONS, Precision
from redkey_spec.subjects.data import UNSCORED, Loss

Logits = NDArray[np.float32]
PATTERNS = ("none", "right", "left", "scattered", "rows")  # of the unscored labels


class Plan(NamedTuple):
    rows: int
    targets: int  # in each row
    classes: int
    unscored: str = "none"
    confidence: float = 0.0  # added to the logit of each label


@dataclass(frozen=True)
class Scored:
    subject: Loss
    logits: Logits  # [B,T,V]
    labels: Ids  # [B,T]
    value: float
    precision: Precision

    @property
    def shape(self) -> tuple[int, int]:
        return self.labels.shape[0], self.labels.shape[1]

    @property
    def traits(self) -> set[str]:
        traits = {"unscored labels": UNSCORED in self.labels, "several rows": len(self.labels) > 1}
        return {trait for trait, present in traits.items() if present}

    @property
    def counted(self) -> Flags:
        """The positions whose logits are scored."""
        return np.asarray(aligned(self.labels, self.subject.shifts) != UNSCORED)

    def reference(self, **changes: Any) -> float:
        declared: dict[str, Any] = {
            "shift": self.subject.shifts,
            "reduction": self.subject.reduction,
        }
        return cross_entropy(self.logits, self.labels, **declared | changes)

    def near(self, expected: float) -> bool:
        terms = self.counted.sum() if self.subject.reduction == "sum" else 1
        return close(self.value, expected, terms * np.abs(self.logits).max(), self.precision)

    @property
    def evidence(self) -> list[Rows]:
        if self.labels.size > 48:
            return []
        rows = {f"labels[{index}]": row for index, row in enumerate(self.labels.tolist())}
        if self.logits.size <= 16:
            for row, column in np.ndindex(self.shape):
                rows[f"logits[{row},{column}]"] = self.logits[row, column].tolist()
        return [Rows(rows)]


def close(value: float, expected: float, scale: float, precision: Precision) -> bool:
    """A loss is a difference of numbers of size `scale`. BERT adds 1e-5 to its denominator."""
    rounding = precision.rounding * (1 if precision.coarse else 4)
    return bool(abs(value - expected) <= (4e-5 + 3 * rounding) * abs(expected) + rounding * scale)


def aligned(labels: Ids, shifts: bool) -> Ids:
    """At each position, the label that its logits are scored against."""
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=UNSCORED) if shifts else labels


def one_number(value: Any) -> float:
    value = getattr(value, "loss", value)
    array = to_numpy(value) if not isinstance(value, tuple | list | dict) else None
    if array is None or array.size != 1 or array.dtype.kind not in "fiu":
        malformed(f"The loss should be one number, not {brief(value)}.")
    return float(array.item())


def denominator(subject: Loss, labels: Ids) -> int:
    scored = aligned(labels, subject.shifts) != UNSCORED
    return len(labels) if subject.reduction == "row_mean" else int(scored.sum())


def _call(
    context: ProbeContext[Loss],
    logits: Logits,
    labels: Ids,
    total: int | None = None,
    ignore_label: int | None = None,
) -> Any:
    """Unscored labels are handed over as `ignore_label`, by default the subject's own."""
    subject, keep = context.subject, labels != UNSCORED
    if total is None and subject.extras["loss"].get("total"):
        total = denominator(subject, labels)
    theirs = np.where(keep, labels, subject.ignore_label if ignore_label is None else ignore_label)
    return context.call("loss", logits, theirs, total=total, keep=keep)


def score(context: ProbeContext[Loss], logits: Logits, labels: Ids, **how: int | None) -> Scored:
    value = one_number(_call(context, logits, labels, **how))
    return Scored(context.subject, logits, labels, value, context.cached(_precision))


def _precision(context: ProbeContext[Loss]) -> Precision:
    """As declared; else the narrowest format that holds the loss of one token, time after time."""
    if context.subject.precision:
        return PRECISIONS[context.subject.precision]
    returned = [_call(context, *draw(context, Plan(1, 2, 8), only_last=True)) for _ in range(4)]
    values = np.array([one_number(value) for value in returned], np.float32)
    narrow = {"bfloat16": round_to_bfloat16(values), "float16": values.astype(np.float16)}
    fitting = [name for name, rounded in narrow.items() if (rounded == values).all()]
    if len(set(values)) == 1 and dtype_name(returned[0]) not in narrow:
        fitting = []  # a constant tells nothing
    return PRECISIONS[fitting[0] if fitting else "float32"]


def random_logits(
    context: ProbeContext[Any], shape: tuple[int, ...], deviation: float = 1.5
) -> Logits:
    """Values that half precision holds exactly, so that a cast loses nothing."""
    return np.asarray(round_to_bfloat16(context.rng.normal(0, deviation, shape)))


def draw(context: ProbeContext[Loss], plan: Plan, only_last: bool = False) -> tuple[Logits, Ids]:
    subject, rng = context.subject, context.rng
    classes = subject.vocab_size or plan.classes
    shape = rows, length = plan.rows, plan.targets + subject.shifts
    labels = rng.integers(classes, size=shape)
    labels[labels == subject.ignore_label] = (subject.ignore_label + 1) % classes

    column = np.arange(length) - subject.shifts
    anchor = rng.integers(plan.targets, size=(rows, 1))  # is always scored
    unscored = {
        "right": column > anchor,
        "left": column < anchor,
        "scattered": (column != anchor) & (rng.random(shape) < 0.6),
    }.get(plan.unscored, np.zeros(shape, bool))
    if plan.unscored == "rows" and subject.reduction != "row_mean":
        unscored[rng.permutation(rows)[: rows // 2]] = True
    unscored[:, :-1] |= only_last
    labels[unscored] = UNSCORED

    logits = random_logits(context, (*shape, classes))
    return favour(logits, aligned(labels, subject.shifts), plan.confidence), labels


def favour(logits: Logits, targets: Ids, amount: float) -> Logits:
    """Add `amount` to the logit of each position's target."""
    moved, scored = logits.copy(), targets != UNSCORED
    at = (*np.nonzero(scored), targets[scored])
    moved[at] = round_to_bfloat16(moved[at] + np.float32(amount))
    return moved


def _is_wide(subject: Loss) -> bool:
    """Whether its logits are so wide that only a few positions fit in memory."""
    return (subject.vocab_size or 0) > 1024


def _survey(context: ProbeContext[Loss]) -> list[Plan]:
    rng, shifts = context.rng, context.subject.shifts
    # Axes of equal size hide a transposition from the shape checks; sums may go in blocks.
    sizes = [(1, 3, 5), (3, 4 - shifts, 4), (5, 5 - shifts, 5), (1, 1, 2), (4, 9, 33)]
    large = [(3, 1500, 7), (130, 9, 6), (2, 3, 70_001)]
    large += [(4, 4100, 3)] * (context.subject.vocab_size is None)  # just past 2^14 positions
    if _is_wide(context.subject):
        sizes, large = sizes[:4], []
    elif not compiles(context):
        lengths = spread_lengths(context, 1, 300, context.effort(4, 16, 200))
        sizes += [(int(rng.integers(1, 9)), n, int(rng.integers(2, 70))) for n in lengths]
    plans = [Plan(*size, pattern, rng.choice([0, 4])) for size in sizes for pattern in PATTERNS]
    return plans + [Plan(*size, pattern) for size in large for pattern in PATTERNS[:2]]


def _plans(subject: Loss, longest: int) -> st.SearchStrategy[Plan]:
    sizes = (
        st.integers(1, 4),
        st.integers(1, 4 if _is_wide(subject) else longest),
        st.integers(2, 9),
    )
    return st.tuples(*sizes, st.sampled_from(PATTERNS)).map(lambda drawn: Plan(*drawn))


SCORING = Experiment[Plan, Scored](
    lambda context, plan: score(context, *draw(context, plan)), _survey, _plans
)
