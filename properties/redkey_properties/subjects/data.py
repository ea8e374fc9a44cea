"""The code that makes training examples and scores them, as subjects."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any, ClassVar

from redkey_properties.subjects.base import Call, Function, Implied, Subject, TokenSubject
from redkey_properties.subjects.keywords import (
    require_flag,
    require_free_label,
    require_label,
    require_lengths,
    require_masking,
    require_noise,
)
from redkey_spec.facts import RATE, SPLIT, UNSCORED
from redkey_spec.precision import PRECISIONS

REDUCTIONS = ("mean", "sum", "row_mean")
# For the whole batch's denominator: ours, and transformers'.
TOTAL_NAMES = ("total", "num_items_in_batch")
_BOTH = Implied("both")


@dataclass(frozen=True, eq=False, kw_only=True)
class MaskAdapter:
    """A function of redkey's own that writes unscored labels. Its `Masker` tells it which."""

    ignore_label: int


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
    min_length: int = 1
    max_length: int = 1024
    only_pairs: bool = False  # whether every row must be two sentences
    padding: str = _BOTH
    ignore_label: int = UNSCORED

    CALLS: ClassVar = {"mask": Call(("ids",), ("keep", "words", "segments"))}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_masking(self)
        require_free_label(self, self.ignore_label)
        require_flag(self, "only_pairs")
        self.require(
            self.sep_id is not None or not self.only_pairs,
            "only_pairs=True needs sep_id, the token that ends each sentence.",
        )
        self.require_whole("max_length", self._smallest_layout)
        require_lengths(self)
        self.require_choice("padding", ("right", "left", "both"))
        if isinstance(self.mask, MaskAdapter):
            object.__setattr__(self, "mask", replace(self.mask, ignore_label=self.ignore_label))

    @property
    def _smallest_layout(self) -> int:
        sentence = 1 + (self.sep_id is not None)
        return (self.cls_id is not None) + sentence * (2 if self.only_pairs else 1)

    @property
    def shortest(self) -> int:
        """The fewest tokens in a row that it is sent, without the padding."""
        return max(self.min_length, self._smallest_layout)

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
        require_flag(self, "lone_document")
        self.require_choice("negatives", ("random", "swapped"))

    def pairs(self, documents: list[list[list[int]]]) -> Any:
        """Run the sampler. It may be a generator, even an endless one."""
        found = self.sample(documents)
        return list(islice(found, 1000)) if isinstance(found, Iterator) else found


@dataclass(frozen=True, eq=False)
class SpanCorrupter(TokenSubject):
    """T5's span corruption: `corrupt(ids[T]) -> (source, target)`, where `ids` has no end token.

    It may return the decoder's input as a third item. The two lengths bound `ids`.
    """

    corrupt: Function
    _: KW_ONLY
    sentinel_ids: Sequence[int]  # in order of use
    eos_id: int
    max_length: int
    min_length: int = 1
    density: float = RATE
    mean_span: float | None = 3.0  # None promises no length
    pad_id: int | None = None
    start_id: int | None = None
    ignore_label: int = UNSCORED

    CALLS: ClassVar = {"corrupt": Call(("ids",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_whole("max_length", 2)
        require_lengths(self)
        require_noise(self, self.density, 1 if self.mean_span is None else self.mean_span)
        require_free_label(self, self.ignore_label)
        sentinels = {int(token) for token in self.sentinel_ids}
        self.require(
            len(self.sentinel_ids) == len(sentinels - {self.eos_id}) > 0,
            "sentinel_ids must list at least one id, none twice, and not eos_id.",
        )

    @property
    def shortest(self) -> int:
        return max(self.min_length, 2)  # a token to remove, and one to keep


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
    min_length: int = 1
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
        require_lengths(self)
        ends = (self.bos_id is not None) + (self.eos_id is not None)
        self.require(
            self.min_length <= self.vocab_size - len(self.reserved_ids) + ends,
            "min_length is more than the vocabulary can fill: no word of a text is drawn twice.",
        )
        require_noise(self, self.density, self.mean_span)
        require_flag(self, "shuffles")
        self.require(
            self.stop_id is not None or not self.shuffles,
            "shuffles=True needs stop_id, the token that ends a sentence.",
        )

    @property
    def shortest(self) -> int:
        return max(self.min_length, 4)  # two words, between BOS and EOS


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

    CALLS: ClassVar = {"loss": Call(("logits", "labels"), (*TOTAL_NAMES, "keep"))}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag(self, "shifts")
        require_label(self, self.ignore_label)
        self.require_choice("reduction", REDUCTIONS)
        if self.vocab_size is not None:
            # Two classes must be left to tell apart.
            self.require_whole("vocab_size", 3 if self.ignore_label in (0, 1) else 2)
        if self.precision is not None:
            self.require_choice("precision", PRECISIONS)

    @property
    def total_name(self) -> str:
        """What the function calls the whole batch's denominator. Empty if it takes none."""
        return next((name for name in TOTAL_NAMES if self.accepts("loss", name)), "")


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
    min_length: int = 1
    max_length: int = 1024
    ignore_label: int = UNSCORED

    CALLS: ClassVar = {"collate": Call(("rows",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag(self, "shifts")
        require_free_label(self, self.ignore_label)
        self.require_whole("max_length", 2)
        require_lengths(self)
        _ = self.paired_loss  # refuses what is no loss

    @property
    def shortest(self) -> int:
        return max(self.min_length, 2)  # a token, and EOS

    @property
    def paired_loss(self) -> Loss | None:
        """A plain function is taken to be the loss that suits this batcher."""
        if self.loss is None or isinstance(self.loss, Loss):
            return self.loss
        return Loss(
            self.loss, shifts=not self.shifts, ignore_label=self.ignore_label, arrays=self.arrays
        )
