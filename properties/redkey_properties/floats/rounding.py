"""The noise of a function whose equation is known: that equation, rounded at each step."""

import math
from collections.abc import Callable

import numpy as np

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.noise import Noise
from redkey_properties.reference.rounding import to_tf32
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS

Rounding = Callable[[Floats], Floats]

# Each returns float64. A float64 subject is allowed float32's rounding, as elsewhere.
ROUNDINGS: dict[str, Rounding] = {
    "float64": lambda x: x.astype(np.float32).astype(float),
    "float32": lambda x: x.astype(np.float32).astype(float),
    "tf32": lambda x: to_tf32(x).astype(float),
    "float16": lambda x: x.astype(np.float16).astype(float),
    "bfloat16": lambda x: round_to_bfloat16(x).astype(float),
}
MOST_NOISE = 0.5  # an output that is further off is another output
_MARGIN = 2  # unless the emulation is itself that far off, within this factor
# One emulation may round luckily. Each of these factors shifts the format's grid, and keeps ties.
_GRIDS = 2 ** -(np.arange(8) / 8)


def emulated_noise(
    precision: str,
    moved_by: Callable[[Rounding], float],
    in_float32: float,
    gap: Callable[[], float] | None = None,
) -> Noise:
    """`moved_by` gives the equation's largest gap from its exact outputs, under a rounding.

    `in_float32` is what the order of operations may change, which no emulation shows. Emulations
    are costly, so they end once they explain the `gap` that is in question, or if none could.
    """
    facts = PRECISIONS[precision]

    def rounding() -> float:
        largest, in_question = 0.0, gap() if gap else None
        for grid in _GRIDS if facts.coarse else _GRIDS[:1]:
            if math.isfinite(moved := moved_by(_shifted(ROUNDINGS[precision], grid))):
                ceiling = max(MOST_NOISE, _MARGIN * moved) / facts.allowance
                largest = max(largest, min(moved, ceiling))
            if in_question and not facts.allowance * largest < in_question < math.inf:
                break
        return largest

    return Noise.emulated(facts, rounding, max(facts.floor, facts.allowance * in_float32))


def _shifted(rounded: Rounding, grid: float) -> Rounding:
    return lambda x: rounded(x * grid) / grid
