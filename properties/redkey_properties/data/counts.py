"""Recognising how a subject turns a rate, such as 15%, into a count for each row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.statistics import (
    ALPHA,
    BinomialTest,
    bands,
    judge,
    pooled,
    series,
    special,
)
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Share
from redkey_spec.results import Verdict
from redkey_spec.row_counts import COUNT_VARIANTS, Count, Counting, percent

SIDES = ("none", "right", "left")
# Times as many full rows as independent draws give. Neighbours that share a draw give 5 times.
_CROWDING = 8
# Draws give like rows one count 1 time in 3. So many pairs that nearly all agree were not drawn.
_FEWEST_PAIRS, _AGREEING = 1000, 0.8


class Histogram(NamedTuple):
    """Rows by what they hold: its size does not grow with their number."""

    eligible: Ids
    specials: Ids  # real tokens that can't be selected, but that a rule may count
    side: Ids  # of the padding, in SIDES
    selected: Ids
    rows: Ids

    def total(self, of_each_row: NDArray[Any]) -> float:
        return float(self.rows @ of_each_row)

    def where(self, wanted: Mask) -> Self:
        return type(self)._make(column[wanted] for column in self)

    @classmethod
    def of(cls, *columns: ArrayLike, rows: ArrayLike = 1) -> Self:
        table = np.stack(np.broadcast_arrays(*columns))  # [4,rows]
        sizes = tuple(table.max(axis=1, initial=0) + 1)
        kinds, index = np.unique(np.ravel_multi_index(tuple(table), sizes), return_inverse=True)
        totals = np.bincount(index, np.broadcast_to(rows, index.shape)).astype(np.int64)
        return cls._make([*np.unravel_index(kinds, sizes), totals])

    @classmethod
    def in_batch(cls, real: Mask, eligible: Mask, selected: Mask) -> Self:
        side = np.where(real[:, 0], ~real[:, -1], 2)
        sums = eligible.sum(axis=1), (real & ~eligible).sum(axis=1), side, selected.sum(axis=1)
        return cls._make([*sums, np.ones_like(side)])

    @classmethod
    def merged(cls, several: Sequence[Self]) -> Self:
        *columns, rows = map(np.concatenate, zip(*several, strict=True))
        return cls.of(*columns, rows=rows)


def recognise(
    seen: Histogram,
    counts: Sequence[Count],
    rate: float,
    what: str,
    *,
    alpha: float = ALPHA,
    spared: float = 0.0,
) -> Finding:
    """Hold the rows against each accepted count, and name the first that explains them.

    A share `spared` of the tokens may be special without our knowing. A subject fails only if
    every count is rejected, so each gets all of alpha.
    """
    if not seen.selected.any():
        by_chance = (1 - rate) ** seen.total(seen.eligible) > alpha
        none = f"There were no {what} at all"
        return inconclusive(f"{none}, in too small a sample.") if by_chance else failed(f"{none}.")
    draws = [count for count in counts if count.way is Counting.DRAWS]
    roundings = [count for count in counts if count.way is not Counting.DRAWS]
    fixed, rejections = is_fixed(seen, rate, draws[0].most), []
    for count in roundings if fixed else roundings + draws:
        if not count.allows(seen.selected).all():
            continue
        means = _means(seen, count, rate, spared)
        finding = judge(*_tests(seen, count, means, what), needed=rate / 3, alpha=alpha)
        if finding.verdict is Verdict.FAIL:
            rejections.append(finding)
        elif finding.verdict is Verdict.INCONCLUSIVE:
            return finding
        else:
            named = replace(finding, message=f"Count: {count}. {finding.message}")
            key = count.way.replace(" ", "_")
            is_variant = key in COUNT_VARIANTS
            return replace(named, verdict=Verdict.VARIANT, variant=key) if is_variant else named
    if rejections and not fixed:
        return rejections[-1]
    return _nearest(seen, [c for c in roundings if c.way is not Counting.RANDOM], rate, what)


def _means(seen: Histogram, count: Count, rate: float, spared: float) -> tuple[Floats, Floats]:
    """The least and the most that each kind of row gets on average."""
    if count.way is Counting.RANDOM:
        return count.exact, count.exact
    if count.way is not Counting.DRAWS:
        return count.fewest, count.most
    mean = _capped_mean(seen.eligible, rate, count.most)
    empty = count.floor * (1 - rate) ** seen.eligible.clip(1)  # gets a token, or is drawn again
    return mean * (1 - spared) + empty, mean / (1 - empty)


def _capped_mean(trials: Ids, chance: float, cap: Ids) -> NDArray[np.float64]:
    """The mean of min(X, cap) for a binomial X."""
    cdf = special().bdtr
    capped = trials * chance * cdf(cap - 1, trials - 1, chance)
    return np.where(cap < trials, capped + cap * (1 - cdf(cap, trials, chance)), trials * chance)


def _tests(
    seen: Histogram, count: Count, means: tuple[Floats, Floats], what: str
) -> tuple[list[BinomialTest], list[BinomialTest]]:
    """The main test, and the details."""
    least, most = (mean / seen.eligible.clip(1) for mean in means)
    share = Share(what, seen.rows * seen.selected, least, most, seen.rows * seen.eligible)
    details = series(share, "length", *bands(seen.eligible.clip(1)))
    if seen.side.any():
        details += series(share, "padding", SIDES, seen.side)
    if count.way is Counting.RANDOM:  # its only draw is whether to round up, so test that draw
        lengths, at = np.unique(seen.eligible, return_inverse=True)
        ups, room = seen.selected - count.fewest, count.most - count.fewest
        chance = (count.exact - count.fewest) / room.clip(1)
        rounded_up = Share("counts rounded up", seen.rows * ups, chance, chance, seen.rows * room)
        details += series(rounded_up, "length", [*map(str, lengths)], at)
    if count.way is Counting.DRAWS:
        details.append(_full_rows(seen, means[1], count.most))
    return [pooled(share)], details


def _full_rows(seen: Histogram, mean: Floats, cap: Ids) -> BinomialTest:
    """A rate that swings from row to row has the right mean, but too many rows far above it."""
    rows = int(seen.rows.sum())
    usual = np.minimum(np.ceil(mean + 2 * np.sqrt(mean)), seen.eligible).astype(np.int64)
    # Under a cap the mean understates the chance, so only rows well below theirs are counted.
    free = seen.rows * (usual < cap)
    chance = special().bdtrc(usual, seen.eligible, (mean / seen.eligible.clip(1)).clip(0, 1))
    full = int(free @ (seen.selected > usual))
    most = min(_CROWDING * float(free @ chance) / rows, 1)
    return BinomialTest("rows with far more than their share", full, rows, 0, most)


def _nearest(seen: Histogram, roundings: list[Count], rate: float, what: str) -> Finding:
    """Show the shortest row that no rounding explains, or else that the best one does not."""
    nearest = min(roundings, key=lambda count: seen.total(~count.allows(seen.selected)))
    misfits = ~nearest.allows(seen.selected)
    unexplained = ~np.any([count.allows(seen.selected) for count in roundings], axis=0)
    row = (unexplained if unexplained.any() else misfits).argmax()
    allowed = dict.fromkeys(f"{bound[row]:.0f}" for bound in (nearest.fewest, nearest.most))
    share = seen.total(seen.selected) / seen.total(seen.eligible)
    return failed(
        f"A row of {seen.eligible[row]} ordinary tokens had {seen.selected[row]} {what}. "
        f"The nearest way to count ({percent(rate)}, {nearest}) gives {' or '.join(allowed)}.",
        notes=[
            f"{seen.total(misfits):,.0f} of {seen.rows.sum():,} rows do not fit it. "
            f"The share over all rows is {percent(share)}."
        ],
    )


def is_fixed(seen: Histogram, rate: float, cap: Ids) -> bool:
    """Whether like rows nearly always get one count."""
    mean = rate * seen.eligible
    telling = (mean * (1 - rate) >= 1) & (mean + 1 <= cap)
    _, kind = np.unique(np.stack(seen[:3])[:, telling], axis=1, return_inverse=True)
    same, alike = seen.rows[telling], np.bincount(kind, seen.rows[telling])
    pairs = alike @ (alike - 1)
    return bool(pairs > _FEWEST_PAIRS and same @ (same - 1) > _AGREEING * pairs)
