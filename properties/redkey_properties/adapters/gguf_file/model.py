"""A loaded GGUF file as `forward`, `step` and `encode`."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from redkey_properties.adapters.gguf_file.engine import (
    LEAST_ROOM,
    MOST_ROWS,
    LlamaContext,
    Tokens,
    Weights,
)
from redkey_properties.subjects.pipeline import normalised
from redkey_spec.inputs import Floats, Ids, Mask


class Transcript(NamedTuple):
    """All that a batch has been fed, from which its cache can be filled again."""

    source: Tokens | None = None
    chunks: tuple[Tokens, ...] = ()

    def then(self, ids: Ids, keep: Mask | None) -> "Transcript":
        """`keep` may cover the earlier tokens too."""
        earlier = sum(chunk.keep.sum(axis=1, keepdims=True) for chunk in self.chunks)
        return Transcript(self.source, (*self.chunks, _tokens(ids, keep, earlier)))

    def rows(self, rows: slice) -> "Transcript":
        source = self.source.rows(rows) if self.source else None
        return Transcript(source, tuple(chunk.rows(rows) for chunk in self.chunks))

    @property
    def room(self) -> int:
        """A power of two, so that few contexts serve all sizes."""
        source = self.source.ids.size if self.source else 0
        return _room(max(source, sum(chunk.ids.size for chunk in self.chunks)))


class GgufModel:
    """One stack. Each row is a sequence, and a batch of them is decoded in one call."""

    def __init__(self, weights: Weights, causal: bool) -> None:
        self._weights, self._causal = weights, causal
        # A context of the length that a model was trained on may take many gigabytes.
        self._contexts: dict[tuple[int, int], LlamaContext] = {}  # by first row and room
        self._cached: Transcript | None = None  # what they hold now

    def forward(self, ids: Ids, keep: Mask | None = None) -> Floats:
        if not self._weights.has_decoder:
            return self.encode(ids, keep)
        return self.step(ids, None, keep)[0]

    def step(
        self, ids: Ids, state: Transcript | None, keep: Mask | None = None
    ) -> tuple[Floats, Transcript]:
        before = state or Transcript()
        after = before.then(ids, keep)
        held, self._cached = self._cached is before, None
        outputs = []
        for rows in _groups(ids):
            old, new = before.rows(rows), after.rows(rows)
            context = self._context(rows, new.room)
            if not held or old.room < new.room:
                _fill(context, old)
            outputs.append(context.decode(new.chunks[-1]))
        self._cached = after
        return np.concatenate(outputs), after

    def encode(self, source: Ids, source_keep: Mask | None = None) -> Floats:
        tokens, self._cached = _tokens(source, source_keep), None
        parts = ((rows, tokens.rows(rows)) for rows in _groups(source))
        return np.concatenate(
            [self._context(rows, _room(part.ids.size)).encode(part) for rows, part in parts]
        )

    def forward_from(self, source: Ids, target: Ids, source_keep: Mask | None = None) -> Floats:
        return self.step_from(source, target, None, source_keep)[0]

    def step_from(
        self, source: Ids, ids: Ids, state: Transcript | None, source_keep: Mask | None = None
    ) -> tuple[Floats, Transcript]:
        return self.step(ids, state or Transcript(_tokens(source, source_keep)))

    def _context(self, rows: slice, room: int) -> LlamaContext:
        if (rows.start, room) not in self._contexts:
            self._contexts[rows.start, room] = LlamaContext(self._weights, room, self._causal)
        return self._contexts[rows.start, room]


class PoolingModel:
    """An embedding is normalised, as llama.cpp's programs do. A reranker's score is not."""

    def __init__(self, weights: Weights, scores: int) -> None:
        self._context = cache(partial(LlamaContext, weights, causal=False, pools=True))
        self._scores, self._width = scores, scores or weights.width

    def forward(self, ids: Ids, keep: Mask | None = None) -> Floats:
        parts = [_tokens(ids, keep).rows(rows) for rows in _groups(ids)]
        pooled = np.concatenate(
            [self._context(_room(p.ids.size)).pool(p, self._width) for p in parts]
        )
        return pooled if self._scores else normalised(pooled)


def _fill(context: LlamaContext, text: Transcript) -> None:
    context.clear()
    if text.source:
        context.encode(text.source)
    for chunk in text.chunks:
        context.decode(chunk)


def _tokens(ids: Ids, keep: Mask | None, earlier: Ids | int = 0) -> Tokens:
    real = np.ones(ids.shape, bool) if keep is None else np.array(keep[:, -ids.shape[1] :], bool)
    return Tokens(ids.copy(), real, earlier + real.cumsum(axis=1) - 1)


def _groups(ids: Ids) -> Iterator[slice]:
    return (slice(first, first + MOST_ROWS) for first in range(0, len(ids), MOST_ROWS))


def _room(tokens: int) -> int:
    return max(LEAST_ROOM, 1 << (tokens - 1).bit_length())
