"""The step that turns logits into the next token, as a subject."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import ClassVar

from redkey_properties.subjects.base import ArraySubject, Call, Function

# Every draw costs a whole row of logits. The largest vocabularies in use are a quarter of this.
_WIDEST_ROW = 2**20
_TEMPERATURES = 1e-6, 1e6  # logits are sent in multiples of it, which float32 must hold


@dataclass(frozen=True, eq=False)
class Sampler(ArraySubject):
    """`sample(logits[B,V]) -> ids[B]`, with the settings that it has built in.

    They apply in the order of the keywords, each to what the last one left, renormalised.
    """

    sample: Function
    _: KW_ONLY
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    vocab_size: int | None = None  # for a sampler that takes only one V

    CALLS: ClassVar = {"sample": Call(("logits",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = _TEMPERATURES
        self.require(
            _within(self.temperature, 0, 0) or _within(self.temperature, low, high),
            f"temperature must be 0, for greedy, or from {low:g} to {high:g}, "
            f"not {self.temperature!r}.",
        )
        self._require_filter(
            "top_k",
            isinstance(self.top_k, Integral) and _within(self.top_k, 1, _WIDEST_ROW),
            f"a whole number from 1 to {_WIDEST_ROW:,}",
        )
        is_share = _within(self.top_p, 0, 1) and self.top_p != 0
        self._require_filter("top_p", is_share, "above 0 and at most 1")
        self._require_filter("min_p", _within(self.min_p, 0, 1), "from 0 to 1")
        self._require_vocabulary()

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1 or self.min_p == 1

    def _require_filter(self, keyword: str, holds: bool, allowed: str) -> None:
        value = getattr(self, keyword)
        self.require(
            value is None or holds,
            f"{keyword} must be {allowed}, not {value!r}. For no such filter, leave it out.",
        )

    def _require_vocabulary(self) -> None:
        if self.vocab_size is None:
            self.require(len(self.special_ids) == 0, "special_ids needs vocab_size.")
            return
        self.require_whole("vocab_size", 2)
        self.require(
            self.vocab_size <= _WIDEST_ROW,
            f"vocab_size is {self.vocab_size:,}; the limit is {_WIDEST_ROW:,}.",
        )
        for token in self.special_ids:
            self.require(
                isinstance(token, Integral) and _within(token, 0, self.vocab_size - 1),
                f"special_ids has {token!r}, but ids run from 0 to {self.vocab_size - 1}.",
            )
        self.require(
            self.vocab_size - len({int(token) for token in self.special_ids}) >= 2,
            "fewer than 2 ids are left for ordinary tokens. Raise vocab_size, or reserve fewer.",
        )


def _within(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high
