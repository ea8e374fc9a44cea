"""How a rate, such as 15%, becomes a whole number of tokens for each row."""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import BANDS, Exact, Share, band

SIDES = ("none", "right", "left")
# Times as many full rows as independent draws give. Neighbours that share a draw give 5 times.
_CROWDING = 8
# Draws give like rows one count 1 time in 3. So many pairs that nearly all agree were not drawn.
_FEWEST_PAIRS, _AGREEING = 1000, 0.8
_TIE = 1e-6  # float32 may tip a product that is this close to a tie either way

# Rounding to the nearest, and a draw for each token, are the plain readings of the papers.
COUNT_VARIANTS = {
    "rounded_up": "The count for each row is rounded up.",
    "rounded_down": "The count for each row is rounded down.",
    "randomly_rounded": "The count is rounded up or down at random, as in RoBERTa's code.",
}


class Histogram(NamedTuple):
    """Rows by what they hold: its size does not grow with their number."""

    eligible: Ids
    specials: Ids  # real tokens that can't be selected, but that a way to count may include
    side: Ids  # of the padding, in SIDES
    selected: Ids
    rows: Ids

    @classmethod
    def of(cls, *columns: ArrayLike, rows: ArrayLike = 1) -> Self:
        table = np.stack(np.broadcast_arrays(*columns))  # [4,rows]
        sizes = tuple(table.max(axis=1, initial=0) + 1)
        kinds, index = np.unique(np.ravel_multi_index(tuple(table), sizes), return_inverse=True)
        totals = np.bincount(index, np.broadcast_to(rows, index.shape)).astype(np.int64)
        return cls._make([*np.unravel_index(kinds, sizes), totals])

    @classmethod
    def merged(cls, several: Sequence[Self]) -> Self:
        *columns, rows = map(np.concatenate, zip(*several, strict=True))
        return cls.of(*columns, rows=rows)

    def total(self, of_each_row: NDArray[Any]) -> float:
        return float(self.rows @ of_each_row)

    def where(self, wanted: Mask) -> Self:
        return type(self)._make(column[wanted] for column in self)

    def is_fixed(self, rate: float, cap: Ids) -> bool:
        """Whether like rows nearly always get one count."""
        mean = rate * self.eligible
        telling = (mean * (1 - rate) >= 1) & (mean + 1 <= cap)
        _, kind = np.unique(np.stack(self[:3])[:, telling], axis=1, return_inverse=True)
        same, alike = self.rows[telling], np.bincount(kind, self.rows[telling])
        pairs = alike @ (alike - 1)
        return bool(pairs > _FEWEST_PAIRS and same @ (same - 1) > _AGREEING * pairs)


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


def candidates(seen: Histogram, counts: Sequence[Count], rate: float) -> list[Count]:
    """The ways that may explain the rows, the plainest first. If none does, the last is nearest."""
    draws = [count for count in counts if count.way is Counting.DRAWS]
    if not seen.selected.any():  # rounding down is no excuse for that
        return draws[:1]
    roundings = [count for count in counts if count.way is not Counting.DRAWS]
    fitting = [count for count in roundings if count.allows(seen.selected).all()]
    drawn = [count for count in draws if count.allows(seen.selected).all()]
    if drawn and not seen.is_fixed(rate, draws[0].most):
        return fitting + drawn
    steady = (count for count in roundings if count.way is not Counting.RANDOM)
    return [*fitting, min(steady, key=lambda count: seen.total(~count.allows(seen.selected)))]


def counted(
    seen: Histogram, count: Count, rate: float, what: str, spared: float = 0
) -> Iterator[Exact | Share]:
    """Each row gets what this way allows, and all get their share, by length and by padding.

    A share `spared` of the tokens may be special without our knowing.
    """
    misfits = ~count.allows(seen.selected)
    row, overall = misfits.argmax(), seen.total(seen.selected) / seen.total(seen.eligible)
    allowed = dict.fromkeys(f"{bound[row]:.0f}" for bound in (count.fewest, count.most))
    yield Exact(
        not misfits.any(),
        f"A row of {seen.eligible[row]} ordinary tokens had {seen.selected[row]} {what}. "
        f"The nearest way to count ({percent(rate)}, {count}) gives {' or '.join(allowed)}. "
        f"{seen.total(misfits):,.0f} of {seen.rows.sum():,} rows do not fit it, and the share "
        f"over all rows is {percent(overall)}",
    )
    least, most = (mean / seen.eligible.clip(1) for mean in _means(seen, count, rate, spared))
    share = Share(what, seen.rows * seen.selected, least, most, seen.rows * seen.eligible, rate / 3)
    yield share
    yield share.grouped("length", BANDS, band(seen.eligible))
    if seen.side.any():
        yield share.grouped("padding", SIDES, seen.side)
    if count.way is Counting.RANDOM:  # its only draw is whether to round up, so test that draw
        lengths, at = np.unique(seen.eligible, return_inverse=True)
        ups, room = seen.selected - count.fewest, count.most - count.fewest
        chance = (count.exact - count.fewest) / room.clip(1)
        name = f"counts of {what} that are rounded up"
        rounded_up = Share(name, seen.rows * ups, chance, chance, seen.rows * room)
        yield rounded_up.grouped("length", [*map(str, lengths)], at)
    if count.way is Counting.DRAWS:
        yield _full_rows(seen, most, count.most, what)


def _means(seen: Histogram, count: Count, rate: float, spared: float) -> tuple[Floats, Floats]:
    """The least and the most that each kind of row gets on average."""
    from scipy.special import bdtr  # here, as it is slow to import

    if count.way is Counting.RANDOM:
        return count.exact, count.exact
    if count.way is not Counting.DRAWS:
        return count.fewest, count.most
    tokens, cap = seen.eligible, count.most
    capped = tokens * rate * bdtr(cap - 1, tokens - 1, rate) + cap * (1 - bdtr(cap, tokens, rate))
    mean = np.where(cap < tokens, capped, tokens * rate)  # of min(X, cap), for a binomial X
    empty = count.floor * (1 - rate) ** tokens.clip(1)  # gets a token, or is drawn again
    return mean * (1 - spared) + empty, mean / (1 - empty)


def _full_rows(seen: Histogram, rates: Floats, cap: Ids, what: str) -> Share:
    """A rate that swings from row to row has the right mean, but too many rows far above it."""
    from scipy.special import bdtrc

    rows, mean = int(seen.rows.sum()), rates * seen.eligible
    usual = np.minimum(np.ceil(mean + 2 * np.sqrt(mean)), seen.eligible).astype(np.int64)
    # Under a cap the mean understates the chance, so only rows well below theirs are counted.
    free = seen.rows * (usual < cap)
    most = min(_CROWDING * float(free @ bdtrc(usual, seen.eligible, rates.clip(0, 1))) / rows, 1)
    full = int(free @ (seen.selected > usual))
    return Share(f"rows with far more than their share of {what}", full, 0, most, rows)


def percent(share: float) -> str:
    return f"{100 * share:.2f}".rstrip("0").rstrip(".") + "%"


def in_tokens(mean_span: float) -> str:
    return "1 token" if mean_span == 1 else f"{float(mean_span):g} tokens"
