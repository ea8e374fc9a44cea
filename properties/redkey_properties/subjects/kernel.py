"""What the functions of floats share, such as an attention or a fused norm."""

from dataclasses import dataclass

from redkey_properties.subjects.base import ArraySubject, Implied
from redkey_properties.subjects.keywords import require_flag

_PRECISIONS = "float64", "float32", "tf32", "float16", "bfloat16"
_FLOAT32 = Implied("float32")


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelSubject(ArraySubject):
    precision: str = _FLOAT32  # of its inputs
    in_place: bool = False  # whether it may overwrite them

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choice("precision", _PRECISIONS)
        require_flag(self, "in_place")
