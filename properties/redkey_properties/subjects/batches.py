"""The batches that a pipeline yields, as a subject."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain, islice, repeat, starmap
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar

from redkey_properties.frameworks.signatures import signature_of
from redkey_properties.subjects.base import Call, Subject
from redkey_properties.subjects.keywords import require_flag, require_label, require_masking
from redkey_spec.facts import RATE, SPLIT, UNSCORED

OBJECTIVES = ("mlm", "clm", "span", "seq2seq", "preference")
SCORED = ("replies", "last_reply", "everything")


def has_index(batches: Any) -> bool:
    """As a list has, and a map-style data set."""
    return all(hasattr(type(batches), name) for name in ("__len__", "__getitem__"))


def in_order(batches: Any) -> Iterable[Any]:
    """A map-style data set need not raise beyond its end, so Python can't iterate over it."""
    if isinstance(batches, Iterable):
        return batches
    return map(batches.__getitem__, range(len(batches)))


def _holds_batches(batches: Any) -> bool:
    return isinstance(batches, Iterable) or has_index(batches)


@dataclass(frozen=True, eq=False)
class Batches(Subject):
    """What a pipeline really yields: dicts, or tuples `(inputs, labels)`. They are read once.

    A function is called for each batch. A fact that is left out is taken from the `tokenizer`, or
    inferred from the first batches where they can tell it.
    """

    batches: Iterable[Any] | Callable[[], Any] = field(repr=False)  # a list may be huge
    _: KW_ONLY
    objective: str | None = None
    vocab_size: int | None = None
    mask_id: int | None = None
    cls_id: int | None = None
    sep_id: int | None = None
    pad_id: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    sentinel_ids: Sequence[int] = ()
    shifts: bool | None = None
    rate: float = RATE
    split: Sequence[float] = SPLIT
    max_predictions: int | None = None
    whole_words: bool = False
    ignore_label: int = UNSCORED
    # A reply is what follows the opening ids, up to and including any one list of closing ids.
    reply: Sequence[Sequence[int]] | None = None
    scored: str | None = None  # of a conversation, as intended: the other conventions then fail
    tokenizer: Any = None  # an object, a folder or a hub name

    CALLS: ClassVar = {"source": Call(()), "draw": Call(("stream",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_batches()
        require_masking(self)
        require_label(self, self.ignore_label)
        require_flag(self, "whole_words")
        if self.shifts is not None:
            require_flag(self, "shifts")
        if self.objective is not None:
            self.require_choice("objective", OBJECTIVES)
        if self.scored is not None:
            self.require_choice("scored", SCORED)
            self.require(self.objective in (None, "clm"), 'scored is for objective="clm".')
        if self.vocab_size is not None:
            self.require_whole("vocab_size", 2)
        self.require(isinstance(self.sentinel_ids, Iterable), "sentinel_ids must be a list of ids.")
        self.require(
            isinstance(self.tokenizer, str | PathLike | None) or hasattr(self.tokenizer, "decode"),
            f"tokenizer must be a tokenizer, a folder or a hub name, not {self.tokenizer!r:.60}.",
        )
        ids = self.mask_id, self.cls_id, self.sep_id, self.pad_id, self.eos_id, self.bos_id
        for token in (*ids, *self.sentinel_ids, *self.special_ids, *self._reply_ids()):
            known = isinstance(token, Integral) and 0 <= int(token) < (self.vocab_size or math.inf)
            self.require(token is None or known, f"{token!r} is not an id of the vocabulary.")

    def _require_batches(self) -> None:
        batches = self.batches
        self.require(
            not isinstance(batches, Mapping),
            "batches must be an iterable of batches, not a dict. Put a single batch in a list, "
            "and choose one split of a data set.",
        )
        if isinstance(batches, str) or not (_holds_batches(batches) or callable(batches)):
            raise self.refusal(  # not `require`: the repr of a whole data set takes long
                f"batches must be an iterable of batches, not {batches!r:.60}. "
                "Open a file with redkey.recorded_batches(path)."
            )
        signature = None if _holds_batches(batches) else signature_of(batches)
        try:
            _ = signature and signature.bind()
        except TypeError:
            advice = 'Wrap it, as in `lambda: get_batch("train")`.'
            raise self.refusal(f"a function must take no argument. {advice}") from None

    def _reply_ids(self) -> list[Any]:
        if self.reply is None:
            return []
        parts = list(self.reply) if isinstance(self.reply, Iterable) else []
        self.require(
            len(parts) >= 2
            and all(isinstance(p, Collection) and not isinstance(p, str) and len(p) for p in parts),
            "reply must be two lists of ids, the opening ones and the closing ones, such as "
            f"([1, 520, 198], [2]), not {self.reply!r:.60}. Further closings may follow.",
        )
        self.require(
            self.objective in (None, "clm", "preference"),
            'reply is for objective="clm" or "preference".',
        )
        return [token for part in parts for token in part]

    def source(self) -> Any:
        """What holds the batches, or yields them."""
        batches: Any = self.batches
        if _holds_batches(batches):
            return batches
        first = batches()
        if _holds_batches(first) and not isinstance(first, Mapping | tuple | list):
            return first  # it makes the loader, or is a generator
        return chain([first], starmap(batches, repeat(())))

    def start(self) -> Iterator[Any]:
        return iter(in_order(self.source()))

    def draw(self, stream: Iterator[Any]) -> list[Any]:
        """The next batch in a list, which is empty at the end."""
        return list(islice(stream, 1))
