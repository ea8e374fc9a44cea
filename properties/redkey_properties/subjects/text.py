"""What takes text, as subjects: a tokenizer, and a model with all that surrounds it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

from redkey_properties.frameworks.signatures import signature_of
from redkey_properties.subjects.base import INTERNAL, Call, Function, Subject, library_class
from redkey_properties.subjects.keywords import require_flag, require_loss
from redkey_properties.subjects.own_texts import read_own_texts
from redkey_properties.subjects.pipeline import Pipeline

_SECOND_TEXT = re.compile(r"pair|second|other|2$|(^|_)b$")  # in an argument's name
_METHODS = {"SentenceTransformer": "encode", "CrossEncoder": "predict"}


class Encoding(NamedTuple):
    ids: list[int]
    segments: list[int] | None  # where they are told


@dataclass(frozen=True, eq=False)
class Tokenizer(Subject):
    """`encode(text) -> ids`. With a second argument such as `pair=None`, it takes pairs too."""

    encode: Function
    decode: Function | None = None  # of ids, to text
    pieces: Function | None = None  # of ids, to the text that is streamed for each
    chat: Function | None = None  # of messages, each with a "role" and a "content", to ids
    _: KW_ONLY
    against: "Tokenizer | None" = None  # its original, or a target that has one
    texts: Any = ()  # the user's own
    # A checkpoint leaves some things to its caller, so it has other readings: "cut" at its limit,
    # with the reply "unopened", and by its "file" alone.
    readings: Mapping[str, "Tokenizer"] = field(default_factory=dict, metadata=INTERNAL)
    special_words: Sequence[str] = field(default=(), metadata=INTERNAL)
    vocab_size: int = field(default=0, metadata=INTERNAL)

    CALLS: ClassVar = {
        "encode": Call(("text",)),
        "decode": Call(("ids",)),
        "pieces": Call(("ids",)),
        "chat": Call(("messages",)),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.decode is not None or self.pieces is None, "pieces needs `decode=` too.")
        read_own_texts(self)
        self.require_an_original_like(Tokenizer)

    @property
    def takes_pairs(self) -> bool:
        signature = signature_of(self.encode)
        second = list(signature.parameters.values())[1:2] if signature else []
        return any(p.default is None and _SECOND_TEXT.search(p.name) for p in second)


@dataclass(frozen=True, eq=False)
class TextModel(Subject):
    """`predict(texts) -> [B,D]` or `[B]`, from a list of strings, or of `pairs` of them.

    A SentenceTransformer or a CrossEncoder may stand for `predict`.
    """

    predict: Function
    pairs: bool = False
    _: KW_ONLY
    precision: str | None = None
    against: "TextModel | None" = None  # its original, or a target that has one
    max_kl: float | None = None  # the loss of quality that is accepted, for logits or a score
    min_cosine: float | None = None  # and for embeddings
    texts: Any = ()  # the user's own
    pipeline: Pipeline | None = field(default=None, metadata=INTERNAL)  # its steps, if known

    CALLS: ClassVar = {"predict": Call(("texts",))}

    def __post_init__(self) -> None:
        if method := _METHODS.get(library_class(self.predict)):
            object.__setattr__(self, "predict", getattr(self.predict, method))
            object.__setattr__(self, "pairs", self.pairs or method == "predict")
        super().__post_init__()
        require_flag(self, "pairs")
        require_loss(self)
        read_own_texts(self)
        self.require_an_original_like(TextModel)
