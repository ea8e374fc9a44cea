"""The shape of an input, and the arrays that fill it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from redkey_spec.evidence import Rows

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Scene:
    length: int
    rows: int = 1
    padding: str = "none"  # or "right", "left", "mixed"; an encoder-decoder's is its source's
    optional: tuple[str, ...] = ()  # the arguments with a default that are passed all the same
    source: int = 0  # an encoder-decoder's source length
    prefix: int = 0
    documents: int = 1
    fewest: int = 1  # real tokens in a padded row
    layout: int = 0  # seeds where padding, segments and documents fall
    draw: int = 0  # seeds the tokens

    def redrawn(self, attempt: int) -> Self:
        """The same layout with other tokens."""
        return replace(self, draw=self.draw + attempt)

    def may_trigger(self, smallest: Self) -> bool:
        """Whether this has all that sets a failure's smallest scene apart from a plain one."""
        padded = self.padding != "none"
        given_more = padded or bool(self.optional) or self.documents > 1 or self.prefix > 0
        return (
            (padded or smallest.padding == "none")
            and (self.rows > 1 or smallest.rows == 1 or smallest.padding != "none")
            and (given_more or not smallest.optional)
            and (self.prefix > 0 or not smallest.prefix)
            and (self.documents > 1 or smallest.documents == 1)
            and self.length > safe_length(smallest.length)
            and self.source >= safe_length(smallest.source)
        )


def safe_length(failing: int) -> int:
    """The longest row that is clear of a failure at this length. Shrinking may stop short."""
    return failing // 2


@dataclass(frozen=True)
class Inputs:
    ids: Ids  # [B,T]
    keep: Mask  # [B,T]
    segments: Ids  # [B,T]
    documents: Ids  # [B,T]
    positions: Ids  # [B,T]
    source: Ids  # [B,S]; S is 0 unless the model has one
    source_keep: Mask  # [B,S]
    prefix: int
    optional: tuple[str, ...]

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

    def show(
        self, changed: Self | None = None, marked: tuple[int, ...] = (), about: int = 0
    ) -> Rows:
        """Four rows as evidence, `about` among them, with `_` for padding and what changed."""
        shown: dict[str, list[int | float | str]] = {}
        for row in (0, 1, 2, max(about, 3))[: len(self.ids)]:
            index = f"[{row}]" if len(self.ids) > 1 else ""
            for name, keep in (("source", self.source_keep[row]), ("ids", self.keep[row])):
                before = getattr(self, name)[row]
                after = getattr(changed or self, name)[row]
                if before.size:
                    shown[f"{name}{index}"] = _cells(before, keep, after != before)
                if (after != before).any():
                    shown[f"{name}{index} changed"] = _cells(after, keep, after != before)
            if self.documents[row].any():
                shown[f"documents{index}"] = self.documents[row].tolist()
        if self.prefix:
            shown["two-way prefix"] = ["+"] * self.prefix
        if changed and not marked:
            moved = (changed.ids != self.ids).any(axis=0)
            sources = (changed.source != self.source).any(axis=0)
            marked = tuple(np.flatnonzero(moved if moved.any() else sources).tolist())
        return Rows(shown, marked)


_ALONG_IDS = ("ids", "keep", "segments", "documents", "positions")


def _cells(ids: Ids, keep: Mask, changed: Mask) -> list[int | float | str]:
    return [
        token if real else f"_{token}" if matters else "_"
        for token, real, matters in zip(ids.tolist(), keep, changed, strict=True)
    ]


def padded(rng: np.random.Generator, scene: Scene, length: int, padding: str) -> Mask:
    """Where the real tokens are. By turns the last row has no padding, the first, or none."""
    rows = scene.rows
    if padding == "none" or length < 2:
        return np.ones((rows, length), bool)
    real = rng.integers(1, length, size=(rows, 1)).clip(max(scene.fewest, scene.prefix), length - 1)
    if rows > 1:
        real[([-1], [0], [-1], [0], [])[scene.layout % 5]] = length
    on_left = {"left": True, "right": False, "mixed": np.arange(rows)[:, None] % 2 == 0}[padding]
    slots = np.arange(length)
    return np.where(on_left, slots >= length - real, slots < real)


def runs(rng: np.random.Generator, keep: Mask, count: int) -> Ids:
    """Number each row's real tokens 0, 0, 1, 1, 1, 2, ...: up to `count` runs, none empty."""
    starts = np.zeros(keep.shape, np.int64)
    for row, real in enumerate(keep if count > 1 else ()):
        starts[row, rng.permutation(np.flatnonzero(real)[1:])[: count - 1]] = 1
    return starts.cumsum(axis=1)


def positions_of(keep: Mask, documents: Ids) -> Ids:
    """Count real tokens from 0, and from 0 again in each document."""
    count = np.maximum(keep.cumsum(axis=1) - 1, 0)
    starts = np.where(np.diff(documents, prepend=0) > 0, count, 0)
    return np.asarray(count - np.maximum.accumulate(starts, axis=1))
