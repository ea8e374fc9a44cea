"""The number formats that a subject may declare, and how far each may round."""

from dataclasses import dataclass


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

    @property
    def coarse(self) -> bool:
        """Whether rounding is large enough to hide a real effect."""
        return self.rounding > 1e-5


PRECISIONS = {
    precision.name: precision
    for precision in (
        # Models that return float64 often take a softmax or a norm in float32.
        Precision("float64", 2**-24, floor=1e-5, ceiling=3e-4),
        Precision("float32", 2**-24, floor=1e-5, ceiling=3e-4),
        Precision("tf32", 2**-11, floor=6e-3, ceiling=3e-2),
        Precision("float16", 2**-11, floor=6e-3, ceiling=3e-2),
        Precision("bfloat16", 2**-8, floor=4e-2, ceiling=1e-1),
        Precision("int8", 2**-7, floor=2e-1, ceiling=3e-1, shared_scales=True),
    )
}
