"""The number formats that a subject may declare, and how far each may round."""

from dataclasses import dataclass, replace

# A subject may be this many times as far from float64 as its oracle is in the same format.
ALLOWANCE = 4


@dataclass(frozen=True)
class Precision:
    """All figures are relative: the RMS of a difference over the RMS of the output."""

    name: str
    rounding: float  # of one operation
    # Two routes to one answer may differ by what the subject's measured noise suggests, but
    # always by `floor`, and never by more than `ceiling`: a fault can't raise its own noise.
    floor: float
    ceiling: float
    # Quantisation scales taken from the whole batch let every token touch every output.
    shared_scales: bool = False
    weight_bits: int = 0  # if weights are stored as small whole numbers, with scales
    allowance: float = ALLOWANCE

    @property
    def coarse(self) -> bool:
        """Whether rounding is large enough to hide a real effect."""
        return self.rounding > 1e-5

    @property
    def lossy(self) -> bool:
        """Whether outputs are visibly not the original's, however exact the arithmetic is."""
        return self.coarse or bool(self.weight_bits)


_FLOAT32 = Precision("float32", 2**-24, floor=1e-5, ceiling=3e-4)
_INT8 = Precision("int8", 2**-7, floor=2e-1, ceiling=3e-1, shared_scales=True)
# The error of so few bits varies little between schemes, and four times it would hide anything.
_INT4 = replace(_INT8, name="int4", shared_scales=False, weight_bits=4, allowance=2)

PRECISIONS = {
    precision.name: precision
    for precision in (
        # Models that return float64 often take a softmax or a norm in float32.
        replace(_FLOAT32, name="float64"),
        _FLOAT32,
        Precision("tf32", 2**-11, floor=6e-3, ceiling=3e-2),
        Precision("float16", 2**-11, floor=6e-3, ceiling=3e-2),
        Precision("bfloat16", 2**-8, floor=4e-2, ceiling=1e-1),
        _INT8,
        # Each token has its own scale, as in CTranslate2; or each 32 of its features, as in Q8_0.
        replace(_INT8, name="int8-rows", shared_scales=False, weight_bits=8),
        replace(_INT8, name="int8-blocks", shared_scales=False, weight_bits=8),
        # Only the weights are quantised, and the arithmetic is float32's.
        replace(_FLOAT32, name="int8-weights", weight_bits=8),
        replace(_FLOAT32, name="int4-weights", weight_bits=4, allowance=_INT4.allowance),
        # Weights of 4 to 6 bits, or of 2 to 3, with activations in half precision or int8.
        _INT4,
        replace(_INT4, name="int2", weight_bits=2),
    )
}
