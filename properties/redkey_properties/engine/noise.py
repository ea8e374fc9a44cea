"""The noise rule: how far apart two outputs are, and how much of that rounding explains."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from redkey_spec.inputs import Floats, Mask
from redkey_spec.precision import PRECISIONS, Precision
from redkey_spec.relations import Same

FLOAT32 = PRECISIONS["float32"]
# A black box's rounding is sampled on one small input, and the largest of many is some times that.
# Fine rounding is so far below any fault that a wider margin costs nothing.
MARGIN, _FINE_MARGIN = 8, 32
# By the bits of a weight: how far a small trained model may honestly be from its original.
_QUANTISED = {8: PRECISIONS["int8"].ceiling, 4: 0.5, 2: 1.0}
# Bounds that a lasting gap must reach where the noise is only sampled. Lossy ones are wide already.
_CLEAR, _CLEAR_IF_LOSSY = 4, 2
_GROSS = 100  # bounds: no rounding reaches so far, unless it tips a router
DEEP = 48  # layers, of a model that declares none


def rms(values: Floats) -> Floats:
    """[..., D] -> [...]"""
    squares = np.einsum("...d,...d->...", values, values)
    if not np.isfinite(squares).all():  # float32 overflows on outputs beyond 1e19
        squares = np.einsum("...d,...d->...", values, values, dtype=np.float64)
    return np.asarray(np.sqrt(squares / values.shape[-1]))


def size(values: Floats) -> float:
    """Their RMS, as one vector."""
    return float(rms(np.asarray(values, np.float64).ravel()))


@dataclass(frozen=True)
class Gap:
    """The RMS of two vectors' difference, over that of the first; infinite for what is no number.

    A softmax ignores an offset that all entries share, and a large one would make any fault look
    small. So where `signal` is known, the gap is also taken without it, and the larger one counts.
    """

    size: float = 0  # the RMS of a typical vector, for one that happens to be short
    signal: float = 0  # and that without its offset
    counted: Mask | None = None  # [D], the entries that the offset is of, if not all
    slack: float = 0  # the share of the offset by which rounding may move an entry

    @classmethod
    def like(cls, outputs: Floats, counted: Mask) -> Self:
        typical, signal = np.median(rms(outputs)), np.median(outputs[..., counted].std(axis=-1))
        return cls(float(typical) or 1.0, float(signal), None if counted.all() else counted)

    def __call__(self, one: Floats, other: Floats) -> Floats:
        """[..., D] -> [...]"""
        differences = other - one
        if not (gaps := rms(differences)).any():
            return gaps
        sizes = rms(one)
        gaps = np.where(gaps == 0, 0, gaps / np.maximum(sizes, self.size))
        if 0 < self.signal < self.size / 2:  # a small offset hides nothing
            beyond = rms(self.centred(differences)) - self.slack * sizes
            gaps = np.maximum(gaps, beyond / np.maximum(rms(self.centred(one)), self.signal))
        return np.where(np.isnan(gaps), np.inf, gaps)

    def centred(self, outputs: Floats) -> Floats:
        counted = outputs if self.counted is None else outputs[..., self.counted]
        return np.asarray(counted - counted.mean(axis=-1, keepdims=True))


@dataclass(frozen=True)
class Noise:
    """One bound on a gap, with its reason. Make one with a class method."""

    precision: Precision
    measure: Callable[[], float] = field(repr=False)  # gives the bound, at the cost of some calls
    least: float  # that the bound can be, so that a smaller gap needs no measuring
    verb: str = "explains"
    clear: float = 1  # bounds: a gap that lasts, but is less than this, is left undecided
    # A sharp softmax or a router magnifies rounding at single outputs, which change with the
    # tokens. Up to `stray` bounds that is usual. Beyond it, it takes a near tie in one of `routers`
    # layers, which are known to be there if the noise is `certain`.
    stray: float = 1
    routers: int = 0
    certain: bool = True
    # The bound at one index of a relation, where rounding may be greater than usual.
    local: Callable[[Same, Any], float] = lambda same, at: 0
    # The size of a subtle fault, such as a token out of place, if a pass must rule that out.
    subtle: Callable[[], float] | None = None

    @classmethod
    def emulated(
        cls, precision: Precision, rounding: Callable[[], float], least: float = 0, **more: Any
    ) -> Self:
        """`rounding` is how far an oracle moves from its exact outputs in this precision."""
        return cls(precision, lambda: max(precision.allowance * rounding(), least), least, **more)

    @classmethod
    def sampled(cls, precision: Precision, rounding: Callable[[], float], **more: Any) -> Self:
        """`rounding` is how far a black box moves when only its batch's shape changes.

        The bound stays within the format's floor and ceiling, so that a fault can't excuse itself.
        """

        def measure() -> float:
            margin = MARGIN if precision.coarse else _FINE_MARGIN
            return float(np.clip(margin * rounding(), precision.floor, precision.ceiling))

        return cls(precision, measure, precision.floor, **_of_a_black_box(precision) | more)

    @classmethod
    def stated(cls, precision: Precision, bound: float, **more: Any) -> Self:
        return cls(precision, lambda: bound, bound, **more)

    @classmethod
    def usual(cls, precision: Precision, bound: float = 0, **more: Any) -> Self:
        """What a lossy format does to a black box, beside an exact one."""
        details = _of_a_black_box(precision) | {"verb": "is allowed"} | more
        return cls.stated(precision, bound or usual_bound(precision), **details)

    @cached_property
    def bound(self) -> float:
        return self.measure()

    def explains(self, gap: float) -> bool:
        return bool(gap <= self.least or gap <= self.bound)

    def __str__(self) -> str:
        return f"{self.precision.name} rounding {self.verb} {self.bound:.0e}"


def of_rotary_angles(position: int) -> float:
    """They are products with the position, so float32 rounds far ones more."""
    return FLOAT32.rounding * position


def usual_bound(precision: Precision) -> float:
    return _QUANTISED.get(precision.weight_bits, precision.ceiling)


def of_a_network(routers: int) -> dict[str, Any]:
    """For the noise of a whole model, which has so many layers with experts."""
    return {"stray": _GROSS, "routers": routers}


def _of_a_black_box(precision: Precision) -> dict[str, Any]:
    clear = _CLEAR_IF_LOSSY if precision.lossy else _CLEAR
    return of_a_network(DEEP) | {"clear": clear, "certain": False}
