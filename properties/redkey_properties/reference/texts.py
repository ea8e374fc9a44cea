"""The reference from text to answer: a small tokenizer, and tiny models behind it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from redkey_impl.models import Bert, tiny_model
from redkey_impl.ops import Ops
from redkey_impl.tokenizer import PAD, SPECIAL, BytePairs, learn_merges
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Pooled
from redkey_properties.subjects.pipeline import Pipeline, normalised
from redkey_properties.subjects.text import Encoding, TextModel, Tokenizer
from redkey_spec.claims.text import Item, parts
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.texts import PARAGRAPHS, common_words

_MERGES, LIMIT = 160, 64


@cache
def byte_pairs() -> BytePairs:
    """Learnt on our own texts."""
    return BytePairs(learn_merges([*PARAGRAPHS, common_words(300)], _MERGES))


def tokenizer_of(tokenizer: BytePairs, **keywords: Any) -> Tokenizer:
    def encode(text: str, pair: str | None = None) -> Encoding:
        return Encoding(*tokenizer.with_segments(text, pair))

    functions = encode, tokenizer.decode, tokenizer.pieces, tokenizer.chat
    whole = Tokenizer(*functions, special_words=SPECIAL, vocab_size=len(tokenizer.tokens))
    return replace(whole, **keywords)


@dataclass(frozen=True)
class Embedder:
    """Texts in padded batches, as a library runs them. With a head it scores pairs."""

    model: Bert
    tokenizer: BytePairs

    @classmethod
    def tiny(cls, ops: Ops | None = None, scores: bool = False, **changes: Any) -> Any:
        tokenizer = replace(byte_pairs(), limit=LIMIT)
        head: dict[str, Any] = (
            {"task": "classify", "labels": ("relevant",), "pooler": True} if scores else {}
        )
        sizes: dict[str, Any] = {
            "vocab_size": len(tokenizer.tokens),
            "max_length": 2 * LIMIT,
            "layers": 1,
        }
        model: Any = tiny_model("bert", ops=ops, **sizes | head | changes)
        return cls(model, tokenizer)

    def predict(self, texts: Sequence[Item]) -> Floats:
        rows = [self.encode(*parts(item)) for item in texts]
        lengths = np.array([len(ids) for ids, _ in rows])
        keep = np.arange(self.padded_length(lengths)) < lengths[:, None]  # [B,T]
        ids, segments = np.full(keep.shape, PAD), np.zeros(keep.shape, np.int64)
        ids[keep], segments[keep] = np.hstack(rows)
        return self.forward(ids, keep, segments)

    def encode(self, text: str, pair: str | None = None) -> tuple[list[int], list[int]]:
        return self.tokenizer.with_segments(text, pair)

    def padded_length(self, lengths: Ids) -> int:
        return int(lengths.max())

    def forward(self, ids: Ids, keep: Mask | None = None, segments: Ids | None = None) -> Floats:
        hidden = self.model.hidden(ids, keep, segments=segments)  # [B,T,D]
        return self.answer(hidden, np.ones(ids.shape, bool) if keep is None else keep)

    def answer(self, hidden: Floats, keep: Mask) -> Floats:
        if self.model.config.labels:
            return np.asarray(self.model.classify(hidden)[:, 0])
        return normalised((hidden * keep[..., None]).sum(axis=1))

    def pooled(self, **keywords: Any) -> Pooled:
        sizes = {key: getattr(self.model.config, key) for key in ("vocab_size", "max_length")}
        return Pooled(**{"forward": self.forward, "pipeline": self.pipeline(), **sizes} | keywords)

    def text_model(self, **keywords: Any) -> TextModel:
        pairs = bool(self.model.config.labels)
        return replace(TextModel(self.predict, pairs, pipeline=self.pipeline()), **keywords)

    def pipeline(self) -> Pipeline:
        """The steps that a sound one takes."""
        model, bare = self.model, replace(self.tokenizer, start=(), end=())

        def encode(text: str, pair: str | None, marked: bool) -> tuple[list[int], list[int]]:
            return (self.tokenizer if marked else bare).with_segments(text, pair)

        def states(ids: Ids, keep: Mask, segments: Ids) -> Floats:
            hidden = model.hidden(ids, keep, segments=segments)
            return model.classify(hidden) if model.config.labels else np.asarray(hidden[0])

        embeds = not model.config.labels
        return Pipeline(
            encode=encode, states=states, normalize=embeds, max_length=self.tokenizer.limit
        )


def reference_texts() -> list[Subject]:
    """Each beside its twin on the plain operations, and the tokenizer beside a fresh one."""
    tuned, plain = Embedder.tiny, partial(Embedder.tiny, Ops())
    twin = tokenizer_of(replace(byte_pairs()))
    return [
        tokenizer_of(byte_pairs(), name="byte pairs", against=twin),
        tuned().pooled(name="embedder of ids", against=plain().pooled()),
        tuned().text_model(name="embedder", against=plain().text_model()),
        tuned(scores=True).text_model(name="reranker", against=plain(scores=True).text_model()),
    ]
