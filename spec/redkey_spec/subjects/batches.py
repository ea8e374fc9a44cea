"""The batches that a pipeline yields, as a subject."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from numbers import Integral
from typing import Any, ClassVar

from redkey_spec.subjects.base import Call, Subject
from redkey_spec.subjects.data import RATE, SPLIT, UNSCORED
from redkey_spec.subjects.keywords import require_flag, require_label, require_masking


@dataclass(frozen=True, eq=False)
class Batches(Subject):
    """What a pipeline really yields: dicts, or tuples `(inputs, labels)`. They are read once.

    A fact that is left out is inferred from the first batches, where they can tell it.
    """

    batches: Iterable[Any]
    _: KW_ONLY
    objective: str | None = None  # "mlm", "clm" or "span"
    vocab_size: int | None = None
    mask_id: int | None = None
    cls_id: int | None = None
    sep_id: int | None = None
    pad_id: int | None = None
    eos_id: int | None = None
    sentinel_ids: Sequence[int] = ()
    shifts: bool | None = None
    rate: float = RATE
    split: Sequence[float] = SPLIT
    max_predictions: int | None = None
    whole_words: bool = False
    ignore_label: int = UNSCORED

    CALLS: ClassVar = {"start": Call(()), "draw": Call(("stream",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            isinstance(self.batches, Iterable) and not isinstance(self.batches, str | dict),
            f"batches must be an iterable of batches, not {self.batches!r:.60}. Put a single "
            "batch in a list, and open a file with redkey.recorded_batches(path).",
        )
        require_masking(self)
        require_label(self, self.ignore_label)
        require_flag(self, "whole_words")
        if self.shifts is not None:
            require_flag(self, "shifts")
        if self.objective is not None:
            self.require_choice("objective", ("mlm", "clm", "span"))
        if self.vocab_size is not None:
            self.require_whole("vocab_size", 2)
        self.require(isinstance(self.sentinel_ids, Iterable), "sentinel_ids must be a list of ids.")
        ids = self.mask_id, self.cls_id, self.sep_id, self.pad_id, self.eos_id
        for token in (*ids, *self.sentinel_ids, *self.special_ids):
            known = isinstance(token, Integral) and 0 <= int(token) < (self.vocab_size or math.inf)
            self.require(token is None or known, f"{token!r} is not an id of the vocabulary.")

    def start(self) -> Iterator[Any]:
        return iter(self.batches)

    def draw(self, stream: Iterator[Any]) -> list[Any]:
        """The next batch in a list, which is empty at the end."""
        return list(islice(stream, 1))
