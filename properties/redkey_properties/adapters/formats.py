"""From the number formats in a model's file to the precision that it is judged in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Formats:
    weight_bits: frozenset[int] = frozenset()  # of the quantised weights
    # What activations are rounded to, if not float32: "float16", "bfloat16", "int8", "int8-blocks".
    activations: frozenset[str] = frozenset()
    shared_scales: bool = False  # whether int8's scales may be taken from the whole batch

    def __or__(self, other: "Formats") -> "Formats":
        return Formats(
            self.weight_bits | other.weight_bits,
            self.activations | other.activations,
            self.shared_scales or other.shared_scales,
        )

    @property
    def precision(self) -> str | None:
        """None if nothing is coarser than float32."""
        if self.shared_scales:
            return "int8"
        if not self.weight_bits:
            return min(self.activations, default=None)  # bfloat16 is the coarser half
        if (bits := min(self.weight_bits)) < 4:
            return "int2"
        if bits < 8:
            return "int4" if self.activations else "int4-weights"
        if "int8-blocks" in self.activations:
            return "int8-blocks"
        return "int8-rows" if self.activations else "int8-weights"
