"""Exact binomial tests, with intervals and power, inside one claim's false-alarm budget.

A share may pool draws with different chances. The binomial test at their mean chance is then
conservative (Hoeffding, 1956, "On the distribution of the number of successes in independent
trials"), and so it is for draws without replacement.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from redkey_spec.evidence import Rate
from redkey_spec.relations import Share

# Each claim's fixed share of the false-alarm budget: a run of 100 statistical claims errs with
# probability at most 1e-6, and a claim gives the same verdict when it is run alone.
ALPHA = 1e-8
POWER = 0.99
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
