"""What a model is given in one call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]

_ALONG_IDS = ("ids", "keep", "segments", "documents", "positions")


@dataclass(frozen=True)
class ModelInputs:
    ids: Ids  # [B,T]; for an encoder-decoder, the decoder's input
    keep: Mask  # [B,T], true for a real token and false for padding
    segments: Ids  # [B,T]
    documents: Ids  # [B,T], numbered from 0 in each row
    positions: Ids  # [B,T]
    source: Ids  # [B,S]; S is 0 unless the model has a source
    source_keep: Mask  # [B,S]
    prefix: int  # so many slots at the start are read both ways
    optional: tuple[str, ...]  # the arguments with a default that are passed all the same

    @property
    def slots(self) -> Ids:
        """[T]. A slot is a column of the batch; a position counts only a document's own tokens."""
        return np.arange(self.ids.shape[1])

    def changed(self, others: Self, ids: Mask | bool = False, source: Mask | bool = False) -> Self:
        """With the tokens of `others` in the marked slots."""
        return replace(
            self,
            ids=np.where(ids, others.ids, self.ids),
            source=np.where(source, others.source, self.source),
        )

    def holding(self, tokens: Any, slots: Any) -> Self:
        """With these tokens in these slots of each row."""
        ids = self.ids.copy()
        ids[:, slots] = tokens
        return replace(self, ids=ids)

    def in_one_segment(self) -> Self:
        return replace(self, segments=np.zeros_like(self.segments))

    def part(self, rows: Any = slice(None), slots: Any = slice(None)) -> Self:
        """Some rows and some slots of them, with those rows' whole source."""
        arrays = {name: getattr(self, name)[rows][:, slots] for name in _ALONG_IDS}
        return replace(self, **arrays, source=self.source[rows], source_keep=self.source_keep[rows])

    def alone(self, row: int) -> Self:
        """One row, without its padding."""
        one, real = self.part([row], self.keep[row]), self.source_keep[row]
        return replace(one, source=one.source[:, real], source_keep=one.source_keep[:, real])

    def at(self, positions: Ids) -> Self:
        """At other positions. With no mask, transformers would take a break for a new document."""
        return replace(self, positions=positions, optional=(*self.optional, "positions", "keep"))

    def above(self, other: Self) -> Self:
        """One batch that holds the rows of both."""
        names = (*_ALONG_IDS, "source", "source_keep")
        return replace(self, **{n: np.r_[getattr(self, n), getattr(other, n)] for n in names})


Forward = Callable[[ModelInputs], Floats]  # -> [B,T,D]
