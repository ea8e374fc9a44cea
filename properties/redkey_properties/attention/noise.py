"""Telling a departure from rounding, vector by vector."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.reference.rounding import to_tf32
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, Rounding, attention
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS
from redkey_spec.relations import Same

# Each returns float64. A float64 subject is allowed float32's rounding, as elsewhere.
ROUNDINGS: dict[str, Rounding] = {
    "float64": lambda x: x.astype(np.float32).astype(float),
    "float32": lambda x: x.astype(np.float32).astype(float),
    "tf32": lambda x: to_tf32(x).astype(float),
    "float16": lambda x: x.astype(np.float16).astype(float),
    "bfloat16": lambda x: round_to_bfloat16(x).astype(float),
}
_MOST_NOISE = 0.5  # an output that is further off is another output
_MARGIN = 2  # unless the emulation is itself that far off, within this factor
# One emulation may round luckily. Each of these factors shifts the format's grid, and keeps ties.
_GRIDS = 2 ** -(np.arange(8) / 8)
TIED_BEYOND = 1e5  # larger scores tie exactly or lie far apart, so their last bits change nothing
_TANH = 4  # roundings of 1 by which a tanh may be off, even near 0, as 2 * sigmoid(2x) - 1 is


class Departure(NamedTuple):
    """Of the vector that is furthest off."""

    size: float  # relative, and infinite for NaN
    allowed: float
    at: tuple[int, ...]

    def __str__(self) -> str:
        if math.isinf(self.size):
            return "is not finite"
        return f"is off by {self.size:.1e} of its size (rounding allows {self.allowed:.1e})"


def distances(same: Same, least: float) -> Floats:
    """A vector that happens to be short is measured against `least`."""

    def lengths(vectors: Floats) -> Floats:
        return np.asarray(np.sqrt(np.mean(vectors**2, axis=-1)))

    found = lengths(same.one - same.other) / np.maximum(lengths(same.other), least)
    return np.nan_to_num(found, nan=np.inf, posinf=np.inf)


def float32_noise(subject: Attention, inputs: AttentionInputs) -> float:
    """What the order of operations may change: a score by its last bits, and a long sum by more."""
    query, key = (np.linalg.norm(each, axis=-1).max() for each in (inputs.query, inputs.key))
    largest_product = min(query * key * inputs.scale_in_force, TIED_BEYOND)
    largest_score = max(largest_product, _TANH * (subject.softcap or 0))
    return float(
        PRECISIONS["float32"].rounding * max(largest_score, math.sqrt(inputs.key.shape[2]))
    )


def departure(
    same: Same,
    precision: str,
    least_noise: float,
    least_length: float,
    noise: Callable[[Rounding], Same] | None = None,
) -> Departure | None:
    """`noise` holds the equation in a precision against the exact one."""
    found, facts = distances(same, least_length), PRECISIONS[precision]
    allowed = max(facts.floor, facts.allowance * least_noise)
    for grid in _GRIDS if facts.coarse and np.isfinite(found.max()) else _GRIDS[:1]:
        if noise and found.max() > allowed:
            emulated = distances(noise(_shifted(ROUNDINGS[precision], grid)), least_length).max()
            if math.isfinite(emulated):
                ceiling = max(_MOST_NOISE, _MARGIN * emulated)
                allowed = max(allowed, min(facts.allowance * emulated, ceiling))
    if found.max() <= allowed:
        return None
    at = np.unravel_index(found.argmax(), found.shape)
    return Departure(float(found.max()), allowed, tuple(map(int, at)))


def _shifted(rounded: Rounding, grid: float) -> Rounding:
    return lambda x: rounded(x * grid) / grid


def departure_of_output(
    same: Same, subject: Attention, inputs: AttentionInputs, precision: str = ""
) -> Departure | None:
    def noise(rounded: Rounding) -> Same:
        return Same(attention(subject, inputs, rounded), attention(subject, inputs))

    by_chance = 2 / math.sqrt(inputs.key.shape[2] + 3)  # about the length of a mean of S values
    least_noise = float32_noise(subject, inputs)
    return departure(same, precision or subject.precision, least_noise, by_chance, noise)


def difference(
    one: Floats, other: Floats, subject: Attention, inputs: AttentionInputs
) -> Departure | None:
    """Of two of the subject's own outputs. NaN in the `other` is for the claims on values."""
    known = np.isfinite(other)
    same = Same(np.where(known, one, 0), np.where(known, other, 0))
    return departure_of_output(same, subject, inputs)
