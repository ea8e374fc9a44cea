"""A bare attention function, as a subject."""

import math
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import ClassVar

from redkey_properties.subjects.base import Call, Function
from redkey_properties.subjects.kernel import KernelSubject
from redkey_properties.subjects.keywords import require_flag

_OFFERED = "keep", "bias", "scale", "sinks"


@dataclass(frozen=True, eq=False)
class Attention(KernelSubject):
    """`attend(query[B,H,T,W], key[B,G,S,W], value[B,G,S,V]) -> [B,H,T,V]`.

    It may also name `keep` (bool [B,S]), `bias` ([B,H,T,S]), `scale` (a number) and `sinks` ([H]).
    """

    attend: Function
    _: KW_ONLY
    causal: bool
    max_length: int | None = None
    grouped: bool = False  # whether G may be less than H
    window: int | None = None
    softcap: float | None = None
    align: str = "end"  # the queries are the last T of the S positions, or the first
    head_widths: Collection[int] = (4, 7, 16, 24, 64, 80, 128)
    value_widths: Collection[int] | None = None  # each goes with each head width; by default V = W
    equal_lengths: bool = False
    gradients: bool = False  # whether to differentiate `attend`
    backward: Function | None = None  # or the gradients of query, key and value, from the output's

    CALLS: ClassVar = {
        "attend": Call(("query", "key", "value"), _OFFERED),
        "backward": Call(("query", "key", "value", "gradient"), _OFFERED),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in "causal", "grouped", "equal_lengths", "gradients":
            require_flag(self, flag)
        self.require_choice("align", ("end", "start"))
        if self.max_length is not None:
            self.require_whole("max_length", 2)
        if self.window is not None:
            self.require_whole("window", 2)
        self.require(
            self.softcap is None
            or (isinstance(self.softcap, Real) and 0 < self.softcap < math.inf),
            f"softcap must be a number above 0, or None, not {self.softcap!r}.",
        )
        self._require_widths("head_widths")
        if self.value_widths is not None:
            self._require_widths("value_widths")
        self.require(
            not self.gradients or self.arrays != "numpy",
            'gradients=True needs arrays="torch" or arrays="jax", which can differentiate. '
            "Or give `backward=`.",
        )

    def _require_widths(self, keyword: str) -> None:
        given = getattr(self, keyword)
        widths = list(given) if isinstance(given, Collection) else []
        self.require(
            bool(widths)
            and all(isinstance(width, Integral) and int(width) > 1 for width in widths),
            f"{keyword} must be a list of widths, such as [64, 128], not {given!r}.",
        )
