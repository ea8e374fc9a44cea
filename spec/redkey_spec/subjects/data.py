"""The code that makes training examples and scores them, as subjects."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from numbers import Integral, Real
from typing import Any, ClassVar

from redkey_spec.precision import PRECISIONS
from redkey_spec.subjects.base import Call, Function, Implied, Subject, TokenSubject

UNSCORED = -100
RATE = 0.15
SPLIT = (0.8, 0.1, 0.1)  # the mask token, a random token, unchanged
REDUCTIONS = ("mean", "sum", "row_mean")
_BOTH = Implied("both")


@dataclass(frozen=True, eq=False)
class Masker(TokenSubject):
    """BERT's masking: `mask(ids[B,T]) -> (inputs, labels)`.

    Rows arrive with the declared CLS, SEP and padding. A masker that names `words` selects
    whole words; special tokens and padding belong to word -1.
    """

    mask: Function
    _: KW_ONLY
    mask_id: int
    cls_id: int | None = None
    sep_id: int | None = None
    pad_id: int | None = None
    rate: float = RATE
    split: Sequence[float] = SPLIT
    max_predictions: int | None = None
    max_length: int = 1024
    padding: str = _BOTH
    ignore_label: int = UNSCORED

    CALLS: ClassVar = {"mask": Call(("ids",), ("keep", "words", "segments"))}

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_masking(self)
        _require_free_label(self, self.ignore_label)
        self.require_whole("max_length", 1 + (self.cls_id is not None) + (self.sep_id is not None))
        self.require_choice("padding", ("right", "left", "both"))

    @property
    def knows_padding(self) -> bool:
        return self.pad_id is not None or self.accepts("mask", "keep")


@dataclass(frozen=True, eq=False)
class PairSampler(TokenSubject):
    """Sentence pairs: `sample(documents)` gives any number of `(ids, segments, label)`.

    A document is a list of sentences, and a sentence a list of ids. `is_next` is the label of
    a true continuation. The other pairs take their second half from another document, or, if
    `negatives` is "swapped", are a true continuation in the wrong order.
    """

    sample: Function
    _: KW_ONLY
    cls_id: int
    sep_id: int
    max_length: int
    pad_id: int | None = None
    is_next: int = 0
    negatives: str = "random"
    lone_document: bool = False  # whether its corpus may be a single document

    CALLS: ClassVar = {"sample": Call(("documents",)), "pairs": Call(("documents",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_whole("max_length", 8)
        self.require(self.is_next in (0, 1), f"is_next must be 0 or 1, not {self.is_next!r}.")
        _require_flag(self, "lone_document")
        self.require_choice("negatives", ("random", "swapped"))

    def pairs(self, documents: list[list[list[int]]]) -> Any:
        """Run the sampler. It may be a generator, even an endless one."""
        found = self.sample(documents)
        return list(islice(found, 1000)) if isinstance(found, Iterator) else found


@dataclass(frozen=True, eq=False)
class SpanCorrupter(TokenSubject):
    """T5's span corruption: `corrupt(ids[T]) -> (source, target)`, where `ids` has no end token.

    It may return the decoder's input as a third item. `max_length` bounds `ids`.
    """

    corrupt: Function
    _: KW_ONLY
    sentinel_ids: Sequence[int]  # in order of use
    eos_id: int
    max_length: int
    density: float = RATE
    mean_span: float | None = 3.0  # None promises no length
    pad_id: int | None = None
    start_id: int | None = None
    ignore_label: int = UNSCORED

    CALLS: ClassVar = {"corrupt": Call(("ids",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_whole("max_length", 2)
        _require_noise(self, self.density, 1 if self.mean_span is None else self.mean_span)
        _require_free_label(self, self.ignore_label)
        sentinels = {int(token) for token in self.sentinel_ids}
        self.require(
            len(self.sentinel_ids) == len(sentinels - {self.eos_id}) > 0,
            "sentinel_ids must list at least one id, none twice, and not eos_id.",
        )


@dataclass(frozen=True, eq=False)
class Denoiser(TokenSubject):
    """BART's noise: `denoise(ids[T]) -> (source, target)`.

    Rows arrive between the declared BOS and EOS. With `stop_id`, every sentence ends in it,
    and `shuffles` says whether the sentences are permuted.
    """

    denoise: Function
    _: KW_ONLY
    mask_id: int
    max_length: int
    bos_id: int | None = None
    eos_id: int | None = None
    stop_id: int | None = None
    shuffles: bool = False
    density: float = 0.3
    mean_span: float = 3.0

    CALLS: ClassVar = {"denoise": Call(("ids",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_whole("max_length", 8)
        _require_noise(self, self.density, self.mean_span)
        _require_flag(self, "shuffles")
        self.require(
            self.stop_id is not None or not self.shuffles,
            "shuffles=True needs stop_id, the token that ends a sentence.",
        )


@dataclass(frozen=True, eq=False)
class Loss(Subject):
    """`loss(logits[B,T,V], labels[B,T]) -> float`.

    If it `shifts`, it scores the logits at t against the label at t + 1. `reduction` is the
    "mean" over scored tokens, their "sum", or the mean of each row's mean ("row_mean").
    """

    loss: Function
    _: KW_ONLY
    shifts: bool
    reduction: str = "mean"
    ignore_label: int = UNSCORED
    vocab_size: int | None = None  # for a loss that takes only one V
    precision: str | None = None

    CALLS: ClassVar = {"loss": Call(("logits", "labels"), ("total", "keep"))}

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_flag(self, "shifts")
        _require_label(self, self.ignore_label)
        self.require_choice("reduction", REDUCTIONS)
        if self.vocab_size is not None:
            self.require_whole("vocab_size", 3)
        if self.precision is not None:
            self.require_choice("precision", PRECISIONS)


@dataclass(frozen=True, eq=False)
class NextTokenBatcher(TokenSubject):
    """GPT's batches: `collate(rows) -> (inputs, labels)`; rows differ in length and end in EOS.

    If it `shifts`, the label at t is the token at t + 1. If not, that is left to the loss.
    """

    collate: Function
    _: KW_ONLY
    eos_id: int
    pad_id: int
    shifts: bool
    loss: Loss | Function | None = None
    bos_id: int | None = None
    max_length: int = 1024
    ignore_label: int = UNSCORED

    CALLS: ClassVar = {"collate": Call(("rows",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_flag(self, "shifts")
        _require_free_label(self, self.ignore_label)
        self.require_whole("max_length", 2)
        _ = self.paired_loss  # refuses what is no loss

    @property
    def paired_loss(self) -> Loss | None:
        """A plain function is taken to be the loss that suits this batcher."""
        if self.loss is None or isinstance(self.loss, Loss):
            return self.loss
        return Loss(
            self.loss, shifts=not self.shifts, ignore_label=self.ignore_label, arrays=self.arrays
        )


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
        _require_masking(self)
        _require_label(self, self.ignore_label)
        _require_flag(self, "whole_words")
        if self.shifts is not None:
            _require_flag(self, "shifts")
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


def _require_masking(subject: Masker | Batches) -> None:
    _require_share(subject, "rate", subject.rate)
    shares = list(subject.split) if isinstance(subject.split, Iterable) else []
    subject.require(
        len(shares) == 3
        and all(isinstance(share, Real) and share >= 0 for share in shares)
        and math.isclose(sum(shares), 1, abs_tol=1e-6),
        "split must be three shares that sum to 1 (the mask token, a random token, unchanged), "
        f"such as {SPLIT}, not {subject.split!r}.",
    )
    if subject.max_predictions is not None:
        subject.require_whole("max_predictions", 1)


def _require_noise(subject: Subject, density: float, mean_span: float) -> None:
    _require_share(subject, "density", density)
    subject.require(
        isinstance(mean_span, Real) and 1 <= mean_span < math.inf,
        f"mean_span must be a number of at least 1, not {mean_span!r}.",
    )


def _require_share(subject: Subject, keyword: str, value: float) -> None:
    subject.require(
        isinstance(value, Real) and 0 < value <= 1,
        f"{keyword} must be above 0 and at most 1, such as 0.15, not {value!r}.",
    )


def _require_flag(subject: Subject, keyword: str) -> None:
    value = getattr(subject, keyword)
    subject.require(value in (True, False), f"{keyword} must be True or False, not {value!r}.")


def _require_label(subject: Subject, label: Any) -> None:
    subject.require(isinstance(label, Integral), f"ignore_label must be whole, not {label!r}.")


def _require_free_label(subject: TokenSubject, label: int) -> None:
    _require_label(subject, label)
    subject.require(
        label in subject.reserved_ids or not 0 <= label < subject.vocab_size,
        f"ignore_label is {label}, which is also an ordinary token. Add it to special_ids.",
    )
