"""The three architectures as subjects, and any of them with one answer for each row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.subjects.base import (
    INTERNAL,
    Call,
    Function,
    Implied,
    Subject,
    TokenSubject,
    is_whole,
)
from redkey_properties.subjects.inference import Inference, infer
from redkey_properties.subjects.keywords import require_flag, require_label, require_loss
from redkey_properties.subjects.own_texts import read_own_texts
from redkey_properties.subjects.pipeline import Pipeline
from redkey_spec.facts import UNSCORED

_ROW = ("keep", "positions", "segments", "documents")
_RIGHT, _NUMPY = Implied("right"), Implied("numpy")
_TO_INFER: Any = None
# The fields that may be declared anew while narrow copies still stand in.
_NOT_OF_STRUCTURE = {
    *("name", "copies", "companions", "against", "max_kl", "min_cosine", "precision", "texts")
}


@dataclass(frozen=True, eq=False)
class Model(TokenSubject):
    """What `Encoder`, `Decoder`, `EncoderDecoder` and `Pooled` share."""

    forward: Function
    _: KW_ONLY
    arrays: str = _NUMPY
    vocab_size: int = _TO_INFER
    max_length: int = _TO_INFER
    pad_id: int | None = None
    mask_id: int | None = None
    padding: str = _RIGHT
    window: int | None = None
    chunk: int | None = None  # attention stays within blocks of this many tokens
    layers: int | None = None
    edges: Collection[int] = ()  # other lengths at which it changes, as where rotary scaling starts
    precision: str | None = None
    parameters: Mapping[str, Any] | None = None
    config: Any = None
    loss: Function | None = None  # the model's own training loss, to hold against its logits
    auxiliary_loss: Function | None = None  # what `loss` adds to the cross-entropy
    shifts: bool = False  # whether that scores the logits at t against the label at t + 1
    ignore_label: int = UNSCORED
    against: "Model | None" = None  # its original, whose numbers it should give; or a target
    max_kl: float | None = None  # the loss of quality that is accepted beside that, in nats
    min_cosine: float | None = None  # and the same for outputs that are not logits
    tokenize: Function | None = None  # a text's ids, so that quality is measured on text
    texts: Any = ()  # the user's own, on which it is measured then
    # As `forward`, through the head of a task such as tagging. A row's answer is at each token.
    task_head: Function | None = None
    token_table: Function | None = None  # reads it, [V,D], where it is not among the weights
    # Builds narrow copies of the model that it is handed, which is this one.
    copies: "Callable[[Model], Sequence[Model]] | None" = field(default=None, metadata=INTERNAL)
    # By kind, what builds another subject from the same files, or None.
    companions: Mapping[type[Subject], Callable[[], Any]] = field(
        default_factory=dict, metadata=INTERNAL
    )
    # A field, so that a copy keeps it.
    inferred: tuple[Inference, ...] = field(default=(), metadata=INTERNAL)

    def __post_init__(self) -> None:
        if missing := [key for key in ("vocab_size", "max_length") if getattr(self, key) is None]:
            object.__setattr__(self, "inferred", infer(self, missing))
            for reading in self.inferred:
                object.__setattr__(self, reading.keyword, reading.value)
        super().__post_init__()
        self.require_whole("max_length", 2)
        self.require_choice("padding", ("right", "left", "both"))
        require_flag(self, "shifts")
        if self.loss is not None:
            require_label(self, self.ignore_label)
        for keyword, least in (("window", 1), ("chunk", 2), ("layers", 1)):
            if getattr(self, keyword) is not None:
                self.require_whole(keyword, least)
        self.require(
            isinstance(self.edges, Collection)
            and not isinstance(self.edges, str)
            and all(is_whole(edge) and edge >= 0 for edge in self.edges),
            f"edges must be a list of lengths, not {self.edges!r:.60}.",
        )
        require_loss(self)
        self.require(
            self.parameters is None or isinstance(self.parameters, Mapping),
            "parameters must map names to arrays or shapes, like dict(model.named_parameters()).",
        )
        read_own_texts(self)
        self.require_an_original_like(Model)
        if isinstance(self.against, Model):
            self._require_comparable(self.against)

    def _require_comparable(self, original: "Model") -> None:
        ours, theirs = self.name or "it", original.name or "its original"
        self.require(
            isinstance(original, type(self)) or isinstance(self, type(original)),
            f"{ours} can't be held against {theirs}, which is of the kind "
            f"{type(original).__name__}.",
        )
        self.require(
            self.vocab_size == original.vocab_size,
            f"{ours} has a vocabulary of {self.vocab_size:,} tokens, and {theirs} one of "
            f"{original.vocab_size:,}. If one is only padded, cut its logits to the other's size "
            "and declare that vocab_size.",
        )

    @cached_property
    def reserved_ids(self) -> frozenset[int]:
        """With its original's, so that all claims draw the same tokens."""
        own = frozenset(int(token) for _, token in self._declared_ids())
        return own | self.against.reserved_ids if isinstance(self.against, Model) else own

    def companion(self, kind: type[Subject]) -> Any:
        """One that is a model has the same tokenizer."""
        other = self.companions[kind]() if kind in self.companions else None
        rest = {key: build for key, build in self.companions.items() if key is not kind}
        return replace(other, companions=rest) if isinstance(other, Model) else other

    def with_copies(self, copies: "Callable[[], Sequence[Model]]") -> Self:
        """They stand in unless more is declared later, such as a window, which they may lack."""
        facts = [each.name for each in fields(self) if each.name not in _NOT_OF_STRUCTURE]

        def unless_redeclared(now: Model) -> Sequence[Model]:
            return copies() if all(getattr(self, n) is getattr(now, n) for n in facts) else []

        return replace(self, copies=unless_redeclared)

    @cached_property
    def stand_ins(self) -> Sequence["Model"]:
        return self.copies(self) if self.copies else ()

    def stand_ins_for(self, claim: str) -> Sequence["Model"]:
        return () if claim.startswith(("numerics.", "parameters.")) else self.stand_ins

    @property
    def all_edges(self) -> list[int]:
        """With its window and its chunk, if a row can cross them."""
        edges = {int(edge) for edge in (*self.edges, self.window or 0, self.chunk or 0)}
        return sorted(edge for edge in edges if 1 < edge < self.max_length)

    @property
    def knows_padding(self) -> bool:
        """Whether `forward` can be told what is padding: by a mask, or an encoder by its ids."""
        in_ids = isinstance(self, Encoder | Pooled) and self.pad_id is not None
        return in_ids or self.accepts("forward", "keep") or self.accepts("forward", "source_keep")


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoder(Model):
    """A model that reads both ways: `forward(ids[B,T]) -> [B,T,D]`, logits or hidden states."""

    CALLS: ClassVar = {
        "forward": Call(("ids",), _ROW),
        "task_head": Call(("ids",), _ROW),
        "loss": Call(("ids", "labels"), ("keep",)),
        "auxiliary_loss": Call(("ids",), ("keep",)),
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooled(Model):
    """One answer for each row: `forward(ids[B,T]) -> [B,D]` or `[B]`.

    That is class logits, a score or an embedding.
    """

    pipeline: Pipeline | None = field(default=None, metadata=INTERNAL)  # how it pools, if known

    CALLS: ClassVar = {"forward": Call(("ids",), _ROW)}
    IS_POOLED: ClassVar = True

    def __post_init__(self) -> None:
        """A decoder's classifier in transformers finds a row's end by its pad id."""
        heads = (part for part in torch_modules(self.forward) if hasattr(part, "score"))
        configs = (getattr(part, "config", None) for part in heads)
        stated = (getattr(config, "pad_token_id", None) for config in configs)
        if self.pad_id is None and self.accepts("forward", "keep"):
            object.__setattr__(self, "pad_id", next(filter(is_whole, stated), None))
        super().__post_init__()


@dataclass(frozen=True, eq=False, kw_only=True)
class Writer(Model):
    """What the models that write one token after another share."""

    step: Function | None = None
    generate: Function | None = None
    start_id: int | None = None  # what a text begins with, or an encoder-decoder's target
    eos_id: int | None = None
    batched_chunks: bool = True  # whether several rows can each add several tokens to a cache

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag(self, "batched_chunks")


@dataclass(frozen=True, eq=False, kw_only=True)
class Decoder(Writer):
    """A causal model: `forward(ids[B,T]) -> [B,T,D]`, logits or hidden states."""

    shifts: bool = True

    CALLS: ClassVar = {
        "forward": Call(("ids",), (*_ROW, "prefix")),
        "task_head": Call(("ids",), (*_ROW, "prefix")),
        "step": Call(("ids", "state"), (*_ROW, "prefix")),
        "generate": Call(("ids", "count"), (*_ROW, "prefix")),
        "loss": Call(("ids", "labels"), ("keep",)),
        "auxiliary_loss": Call(("ids",), ("keep",)),
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class EncoderDecoder(Writer):
    """`forward(source[B,S], target[B,T]) -> [B,T,D]`, where `target` is the decoder's input."""

    encode: Function | None = None
    fixed_start: bool = False  # whether every target must begin with `start_id`

    # Where only the source is passed, `keep` is another name for `source_keep`.
    CALLS: ClassVar = {
        "forward": Call(("source", "target"), ("source_keep", "keep", "positions")),
        "task_head": Call(("source", "target"), ("source_keep", "keep", "positions")),
        "encode": Call(("source",), ("source_keep", "keep")),
        "step": Call(("source", "ids", "state"), ("source_keep", "keep", "positions")),
        "generate": Call(("source", "count"), ("source_keep", "keep")),
        "loss": Call(("source", "labels"), ("source_keep", "keep")),
        "auxiliary_loss": Call(("source", "target"), ("source_keep",)),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag(self, "fixed_start")
        self.require(
            self.start_id is not None or not self.fixed_start,
            "fixed_start needs start_id, the token that every target begins with.",
        )
        self.require(
            not self.shifts,
            "shifts can't be True: its loss shifts the decoder's input, and not the labels.",
        )
