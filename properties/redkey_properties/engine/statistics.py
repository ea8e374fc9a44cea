"""Exact binomial tests, with intervals and power, inside one claim's false-alarm budget.

A share may pool draws with different chances. The binomial test at their mean chance is then
conservative (Hoeffding, 1956, "On the distribution of the number of successes in independent
trials"), and so it is for draws without replacement.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_spec.evidence import Rate
from redkey_spec.relations import Share
from redkey_spec.row_counts import percent

# Each claim's fixed share of the false-alarm budget: a run of 100 statistical claims errs with
# probability at most 1e-6, and a claim gives the same verdict when it is run alone.
ALPHA = 1e-8
POWER = 0.99
_LONGEST_SERIES = 20  # that is kept as evidence
_DIGITS = 12  # so that the mean of many chances of 0.8 is 0.8


@cache
def special() -> Any:
    """SciPy's special functions: the tails of `scipy.stats.binom`, at a third of its import."""
    return import_module("scipy.special")


@dataclass(frozen=True)
class BinomialTest:
    """`hits` of `trials`, whose true share should be from `least` to `most`."""

    name: str
    hits: int
    trials: int
    least: float
    most: float
    by: str = ""
    at: str = ""

    @property
    def p_value(self) -> float:
        too_many = at_least(self.hits, self.trials, self.most)
        too_few = at_least(self.trials - self.hits, self.trials, 1 - self.least)
        return min(1.0, 2 * too_many, 2 * too_few)

    def __add__(self, other: Self) -> Self:
        """One test of the observations of both."""
        trials = self.trials + other.trials
        least, most = (
            round((self.trials * one + other.trials * two) / (trials or 1), _DIGITS)
            for one, two in ((self.least, other.least), (self.most, other.most))
        )
        return replace(self, hits=self.hits + other.hits, trials=trials, least=least, most=most)

    def rate(self, alpha: float) -> Rate:
        hits, trials, misses = self.hits, self.trials, self.trials - self.hits
        estimate = hits / trials
        above = _detectable(trials, self.most, alpha)
        below = _detectable(trials, 1 - self.least, alpha)
        return Rate(
            self.name,
            expected=min(max(estimate, self.least), self.most),
            estimate=estimate,
            low=_chance(hits, trials, alpha / 2),  # Clopper and Pearson's interval
            high=1 - _chance(misses, trials, alpha / 2),
            samples=trials,
            p_value=self.p_value,
            detectable=max(above, below),
            by=self.by,
            at=self.at,
            least=self.least,
            most=self.most,
        )


def pooled(share: Share, by: str = "", at: str = "") -> BinomialTest:
    """One test of all the observations."""
    hits, trials, least, most = (float(np.sum(values)) for values in _observations(share))
    least, most = (round(due / (trials or 1), _DIGITS) for due in (least, most))
    return BinomialTest(share.name, round(hits), round(trials), least, most, by, at)


def series(share: Share, by: str, places: Sequence[str], group: ArrayLike) -> list[BinomialTest]:
    """One test for each `group` of the observations, which is an index into `places`."""
    index = np.asarray(group, np.intp)
    sums = (np.bincount(index, values, len(places)) for values in _observations(share))
    return [
        BinomialTest(share.name, round(hits), round(n), float(low / n), float(high / n), by, place)
        for place, hits, n, low, high in zip(places, *sums, strict=True)
        if n
    ]


def tests_of(share: Share) -> list[BinomialTest]:
    if np.ndim(share.group):
        return series(share, share.by, share.groups, share.group)
    return [pooled(share, share.by, share.groups[share.group])]


def _observations(share: Share) -> Sequence[Any]:
    """Hits, trials, and the least and most hits that are due on average."""
    due = (np.multiply(share.trials, chance) for chance in (share.least, share.most))
    return np.broadcast_arrays(share.hits, share.trials, *due)


def at_least(hits: int, trials: int, chance: float) -> float:
    """P(X >= hits) for a binomial X."""
    if not 0 < hits <= trials:
        return float(hits <= 0)
    return float(special().betainc(hits, trials - hits + 1, min(max(chance, 0.0), 1.0)))


def _chance(hits: int, trials: int, tail: float) -> float:
    """The chance at which P(X >= hits) is `tail`."""
    return float(special().betaincinv(hits, trials - hits + 1, tail)) if hits else 0.0


def _detectable(trials: int, chance: float, alpha: float) -> float:
    """How far above `chance` the truth must be for the test to reject with probability POWER."""
    counts = range(trials + 1)
    critical = bisect_left(counts, True, key=lambda k: at_least(k, trials, chance) <= alpha / 2)
    return (_chance(critical, trials, POWER) if critical <= trials else 1.0) - chance


def judge(
    main: Sequence[BinomialTest],
    details: Iterable[BinomialTest] = (),
    *,
    needed: float,
    alpha: float = ALPHA,
) -> Finding:
    """Test them all. Half of `alpha` goes to the main shares, and half to the details.

    If a main share could be off by `needed` and go unseen, the sample is too small for a pass.
    """
    groups = [[share for share in group if share.trials] for group in (main, details)]
    tests = [(share, alpha / 2 / len(group)) for group in groups for share in group]
    rejected = [(share, level) for share, level in tests if share.p_value <= level]
    worst = min(rejected, key=lambda test: (test[0] not in main, test[0].p_value), default=None)
    sizes = Counter((share.name, share.by) for share, _ in tests)
    rates = {
        share: share.rate(level)
        for share, level in tests
        if sizes[share.name, share.by] <= _LONGEST_SERIES or (share, level) == worst
    }
    if worst:
        culprit = worst[0]
        related = [
            rate
            for share, rate in rates.items()
            if share in main or (share.name, share.by) == (culprit.name, culprit.by)
        ]
        return failed(f"{_estimate(rates[culprit])}, but should be {_range(culprit)}.", *related)
    if not groups[0]:
        return inconclusive("There was nothing to count.")
    weakest = max((rates[share] for share in groups[0]), key=lambda rate: rate.detectable)
    power = f"a deviation of {100 * weakest.detectable:.2f} points would have shown"
    if weakest.detectable > needed:
        too_few = f"The sample of {weakest.samples:,} is too small: only {power}."
        return inconclusive(too_few, *rates.values())
    return passed(f"{_estimate(rates[groups[0][0]])}; {power}.", *rates.values())


def _estimate(rate: Rate) -> str:
    where = f" ({rate.by}: {rate.at})" if rate.by else ""
    return (
        f"The share of {rate.name}{where} is {percent(rate.estimate)} "
        f"({percent(rate.low)} to {percent(rate.high)}, of {rate.samples:,})"
    )


def _range(share: BinomialTest) -> str:
    if share.least <= 0 < share.most:
        return f"at most {percent(share.most)}"
    return " to ".join(dict.fromkeys([percent(share.least), percent(share.most)]))
