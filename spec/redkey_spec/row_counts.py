"""How a rate, such as 15%, becomes a whole number of tokens for each row."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redkey_spec.inputs import Ids

_TIE = 1e-6  # float32 may tip a product that is this close to a tie either way

# Rounding to the nearest, and a draw for each token, are the plain readings of the papers.
COUNT_VARIANTS = {
    "rounded_up": "The count for each row is rounded up.",
    "rounded_down": "The count for each row is rounded down.",
    "randomly_rounded": "The count is rounded up or down at random, as in RoBERTa's code.",
}


class Counting(StrEnum):
    NEAREST = "rounded"
    UP = "rounded up"
    DOWN = "rounded down"
    RANDOM = "randomly rounded"
    DRAWS = "per-token draws"  # a binomial count, held between `fewest` and `most`


class Count(NamedTuple):
    """One way to count, and what it gives each row."""

    way: Counting
    with_specials: bool  # whether a row's length includes its special tokens, as in BERT's code
    floor: int
    fewest: NDArray[Any]
    most: NDArray[Any]
    exact: NDArray[Any]  # before it is made whole: the mean of random rounding

    def __str__(self) -> str:
        specials = ", counting special tokens" if self.with_specials else ""
        return f"{self.way}{specials}, at least 1" if self.floor else f"{self.way}{specials}"

    def allows(self, selected: Ids) -> NDArray[np.bool_]:
        return (self.fewest <= selected) & (selected <= self.most)


def counts(ordinary: Ids, specials: Ids | int, rate: float, cap: Ids) -> Iterator[Count]:
    """Every accepted way, for rows with so many ordinary and special tokens."""
    for with_specials, floor in product((False, True), (0, 1)):
        exact = rate * (ordinary + specials if with_specials else ordinary)
        below, above = exact * (1 - _TIE), exact * (1 + _TIE)
        for way, (fewest, most) in {
            Counting.NEAREST: (np.ceil(below - 0.5), np.floor(above + 0.5)),
            Counting.UP: (np.ceil(below), np.ceil(above)),
            Counting.DOWN: (np.floor(below), np.floor(above)),
            Counting.RANDOM: (np.floor(below), np.ceil(above)),
        }.items():
            yield Count(way, with_specials, floor, *np.clip((fewest, most, exact), floor, cap))
    for floor in 0, 1:  # with a floor, an empty row gets one token, or is drawn again
        yield Count(Counting.DRAWS, False, floor, cap.clip(0, floor), cap, rate * ordinary)


def unrounded(counts: Iterable[Count]) -> NDArray[Any]:
    """Each row's plain share under its cap, for where only a rough count can be told."""
    return next(count.exact for count in counts if count.way is Counting.RANDOM)


def percent(share: float) -> str:
    return f"{100 * share:.2f}".rstrip("0").rstrip(".") + "%"


def in_tokens(mean_span: float) -> str:
    return "1 token" if mean_span == 1 else f"{float(mean_span):g} tokens"
