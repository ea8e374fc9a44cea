"""The shape of an input, and where its padding and its documents fall."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np

from redkey_spec.inputs import Ids, Mask


class Stream(IntEnum):
    """A claim's random streams. Each purpose has its own, so that no draw disturbs another."""

    # Each number is part of a seed, so to change one changes what is drawn.
    LAYOUT, TOKENS, SLOTS, REPLAY, KEY, OTHERS, LENGTH = range(7)
    TARGET, CHUNKS, CAUSE = range(8, 11)


@dataclass(frozen=True)
class ModelCase:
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
    start: int = 0  # the position of its first token
    cuts: tuple[int, ...] = ()  # the slots at which a test must be made, whatever that costs
    every_slot: bool = False  # whether the test is made at every slot, whatever that costs
    effort: int = 1  # multiplies the calls that it may take
    alphabet: int = 0  # if so few tokens are drawn from, again and again
    ends_with: int | None = None  # the last token of each row, and of its source
    # If the tokens are not drawn, in a single row: its ids, and its source's.
    tokens: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    def redrawn(self, turn: int) -> Self:
        """The same layout with other tokens."""
        return replace(self, draw=self.draw + turn, tokens=None)

    def may_trigger(self, smallest: Self) -> bool:
        """Whether this has all that sets a failure's smallest case apart from a plain one."""
        padded = self.padding != "none"
        given_more = padded or bool(self.optional) or self.documents > 1 or self.prefix > 0
        return (
            (padded or smallest.padding == "none")
            and (self.rows > 1 or smallest.rows == 1 or smallest.padding != "none")
            and (given_more or not smallest.optional)
            and (self.start > 0 or not smallest.start)
            and (self.prefix > 0 or not smallest.prefix)
            and (self.documents > 1 or smallest.documents == 1)
            and self.length > safe_length(smallest.length)
            and self.source >= safe_length(smallest.source)
        )


def safe_length(failing: int) -> int:
    """The longest row that is clear of a failure at this length. Shrinking may stop short."""
    return failing // 2


def padded(rng: np.random.Generator, case: ModelCase, length: int, padding: str) -> Mask:
    """Where the real tokens are. By turns the last row has no padding, the first, or none."""
    rows = case.rows
    if padding == "none" or length < 2:
        return np.ones((rows, length), bool)
    real = rng.integers(1, length, size=(rows, 1)).clip(max(case.fewest, case.prefix), length - 1)
    if rows > 1:
        real[([-1], [0], [-1], [0], [])[case.layout % 5]] = length
    on_left = {"left": True, "right": False, "mixed": np.arange(rows)[:, None] % 2 == 0}[padding]
    slots = np.arange(length)
    return np.where(on_left, slots >= length - real, slots < real)


def numbered_runs(rng: np.random.Generator, keep: Mask, count: int) -> Ids:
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
