"""Recognising how a subject turns a rate, such as 15%, into a count for each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redkey_impl.objectives import Flags, Ids
from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.statistics import ALPHA, Share, bands, judge, percent, series, special
from redkey_spec.claims.mlm import COUNT_RULES
from redkey_spec.results import Verdict

SIDES = ("none", "right", "left")
_DRAWS, _RANDOM = "per-token draws", "randomly rounded"
# Times as many full rows as independent draws give. Neighbours that share a draw give 5 times.
_CROWDING = 8


class Counts(NamedTuple):
    """A histogram of rows: its size does not grow with their number."""

    eligible: Ids
    specials: Ids  # real tokens that can't be selected, but that a rule may count
    side: Ids  # of the padding, in SIDES
    selected: Ids
    rows: Ids

    def total(self, of_each_row: NDArray[Any]) -> float:
        return float(self.rows @ of_each_row)

    def where(self, wanted: Flags) -> Self:
        return type(self)._make(column[wanted] for column in self)

    @classmethod
    def of(cls, *columns: ArrayLike, rows: ArrayLike = 1) -> Self:
        table = np.stack(np.broadcast_arrays(*columns))  # [4,rows]
        sizes = tuple(table.max(axis=1, initial=0) + 1)
        kinds, index = np.unique(np.ravel_multi_index(tuple(table), sizes), return_inverse=True)
        totals = np.bincount(index, np.broadcast_to(rows, index.shape)).astype(np.int64)
        return cls._make([*np.unravel_index(kinds, sizes), totals])

    @classmethod
    def in_batch(cls, real: Flags, eligible: Flags, selected: Flags) -> Self:
        side = np.where(real[:, 0], ~real[:, -1], 2)
        counts = eligible.sum(axis=1), (real & ~eligible).sum(axis=1), side, selected.sum(axis=1)
        return cls._make([*counts, np.ones_like(side)])

    @classmethod
    def merged(cls, several: Sequence[Self]) -> Self:
        *columns, rows = map(np.concatenate, zip(*several, strict=True))
        return cls.of(*columns, rows=rows)


@dataclass(frozen=True)
class Rule:
    """For each kind of row: the counts that a rule allows, and the range of their mean."""

    name: str
    details: str
    fewest: NDArray[Any]
    most: NDArray[Any]
    mean: tuple[NDArray[Any], NDArray[Any]]

    def misfits(self, counts: Counts) -> Flags:
        return (counts.selected < self.fewest) | (counts.selected > self.most)

    def test(self, counts: Counts, what: str, needed: float, alpha: float) -> Finding:
        hits, least, most, trials = (
            counts.rows * each for each in (counts.selected, *self.mean, counts.eligible)
        )
        total = max(int(trials.sum()), 1)
        overall = Share(what, int(hits.sum()), total, least.sum() / total, most.sum() / total)
        details = series(what, "length", *bands(counts.eligible.clip(1)), hits, least, most, trials)
        if counts.side.any():
            details += series(what, "padding", SIDES, counts.side, hits, least, most, trials)
        if self.name == _RANDOM:  # its only draw is whether to round up, so test that draw
            lengths, at = np.unique(counts.eligible, return_inverse=True)
            base, room = counts.rows * self.fewest, counts.rows * (self.most - self.fewest)
            ups = hits - base, least - base, most - base, room
            details += series("counts rounded up", "length", [*map(str, lengths)], at, *ups)
        if self.name == _DRAWS:
            details.append(self._full_rows(counts))
        return judge([overall], details, needed=needed, alpha=alpha)

    def _full_rows(self, counts: Counts) -> Share:
        """A rate that swings from row to row has the right mean, but too many rows far above it."""
        mean, rows = self.mean[1], int(counts.rows.sum())
        usual = np.minimum(np.ceil(mean + 2 * np.sqrt(mean)), counts.eligible).astype(np.int64)
        # Under a cap the mean understates the chance, so only rows well below theirs are counted.
        free = counts.rows * (usual < self.most)
        chance = special().bdtrc(
            usual, counts.eligible, (mean / counts.eligible.clip(1)).clip(0, 1)
        )
        full = int(free @ (counts.selected > usual))
        most = min(_CROWDING * float(free @ chance) / rows, 1)
        return Share("rows with far more than their share", full, rows, 0, most)


def recognise(
    counts: Counts,
    rate: float,
    caps: Sequence[Ids],
    what: str,
    *,
    alpha: float = ALPHA,
    spared: float = 0.0,
) -> Finding:
    """Hold the counts against each known rule, and name the first that explains them.

    `caps` are the possible limits for each row. A share `spared` of the tokens may be special
    without our knowing. A subject fails only if every rule is rejected, so each gets all of alpha.
    """
    if not counts.selected.any():
        by_chance = (1 - rate) ** counts.total(counts.eligible) > alpha
        none = f"There were no {what} at all"
        return inconclusive(f"{none}, in too small a sample.") if by_chance else failed(f"{none}.")
    rules = [rule for cap in caps for rule in _rules(counts, rate, cap, spared)]
    rules.sort(key=lambda rule: rule.name == _DRAWS)
    fixed, rejections = is_fixed(counts, rate, caps[0]), []
    for rule in rules:
        if rule.misfits(counts).any() or (fixed and rule.name == _DRAWS):
            continue
        finding = rule.test(counts, what, rate / 3, alpha)
        if finding.verdict is Verdict.FAIL:
            rejections.append(finding)
        elif finding.verdict is Verdict.INCONCLUSIVE:
            return finding
        else:
            named = replace(finding, message=f"Count: {rule.name}{rule.details}. {finding.message}")
            key = rule.name.replace(" ", "_")
            is_variant = key in COUNT_RULES
            return replace(named, verdict=Verdict.VARIANT, variant=key) if is_variant else named
    if rejections and not fixed:
        return rejections[-1]
    return _nearest_rule(counts, rules, rate, what)


def _rules(counts: Counts, rate: float, cap: Ids, spared: float) -> Iterator[Rule]:
    for with_specials, floor in product((False, True), (0, 1)):
        details = ", counting special tokens" if with_specials else ""
        details += ", at least 1" if floor else ""
        exact = rate * (counts.eligible + with_specials * counts.specials)
        below, above = exact * (1 - 1e-6), exact * (1 + 1e-6)  # float32 may tip a tie either way
        for name, bounds in {
            "rounded": (np.ceil(below - 0.5), np.floor(above + 0.5)),
            "rounded up": (np.ceil(below), np.ceil(above)),
            "rounded down": (np.floor(below), np.floor(above)),
        }.items():
            fewest, most = np.clip(bounds, floor, cap)
            yield Rule(name, details, fewest, most, (fewest, most))
        fewest, most, mean = np.clip((np.floor(below), np.ceil(above), exact), floor, cap)
        yield Rule(_RANDOM, details, fewest, most, (mean, mean))

    mean = _capped_mean(counts.eligible, rate, cap)
    empty = (1 - rate) ** counts.eligible.clip(1)
    least = mean * (1 - spared)
    yield Rule(_DRAWS, "", 0 * cap, cap, (least, mean))
    # An empty row gets one token, or is drawn again.
    yield Rule(_DRAWS, ", at least 1", cap.clip(0, 1), cap, (least + empty, mean / (1 - empty)))


def _capped_mean(trials: Ids, chance: float, cap: Ids) -> NDArray[np.float64]:
    """The mean of min(X, cap) for a binomial X."""
    cdf = special().bdtr
    capped = trials * chance * cdf(cap - 1, trials - 1, chance)
    return np.where(cap < trials, capped + cap * (1 - cdf(cap, trials, chance)), trials * chance)


def _nearest_rule(counts: Counts, rules: list[Rule], rate: float, what: str) -> Finding:
    """Show the shortest row that no rounding explains, or else that the best one does not."""
    roundings = [rule for rule in rules if rule.name not in (_DRAWS, _RANDOM)]
    nearest = min(roundings, key=lambda rule: counts.total(rule.misfits(counts)))
    misfits = nearest.misfits(counts)
    hopeless = np.all([rule.misfits(counts) for rule in roundings], axis=0)
    row = (hopeless if hopeless.any() else misfits).argmax()
    allowed = dict.fromkeys(f"{bound[row]:.0f}" for bound in (nearest.fewest, nearest.most))
    share = counts.total(counts.selected) / counts.total(counts.eligible)
    return failed(
        f"A row of {counts.eligible[row]} ordinary tokens had {counts.selected[row]} {what}. "
        f"The nearest rule ({percent(rate)}, {nearest.name}{nearest.details}) gives "
        f"{' or '.join(allowed)}.",
        notes=[
            f"{counts.total(misfits):,.0f} of {counts.rows.sum():,} rows break that rule. "
            f"The share over all rows is {percent(share)}."
        ],
    )


def is_fixed(counts: Counts, rate: float, cap: Ids) -> bool:
    """Whether like rows nearly always get one count, where draws would make that 1 time in 3."""
    mean = rate * counts.eligible
    telling = (mean * (1 - rate) >= 1) & (mean + 1 <= cap)
    _, kind = np.unique(np.stack(counts[:3])[:, telling], axis=1, return_inverse=True)
    same, alike = counts.rows[telling], np.bincount(kind, counts.rows[telling])
    pairs = alike @ (alike - 1)
    return bool(pairs > 1000 and same @ (same - 1) > 0.8 * pairs)
