"""Exact tests of a tally against what is expected of it."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from redkey_properties.engine.statistics import ALPHA, BinomialTest, at_least, bands, series
from redkey_properties.sampling.draws import Tally
from redkey_properties.sampling.expected import Expected
from redkey_spec.claims import sampling
from redkey_spec.inputs import Floats, Ids
from redkey_spec.relations import Share

# A sampler with another order must get through the tests of three claims on two samples, and it
# is still to be accused no more often than one claim may.
LEVEL = ALPHA / 8
EACH = LEVEL / 100  # for one look at one design: a claim has at most 32 designs, and three looks
_ID_BANDS = 32

Rule = Callable[[Ids, Floats, Ids], Share]


def strays(tally: Tally, expected: Expected) -> int:
    """How many draws are of tokens that should have been dropped."""
    return int(tally.counts[~sampling.allowed(tally.counts, expected.most)].sum())


def beyond_rounding(count: int, tally: Tally, expected: Expected) -> bool:
    """In float32, chances sum to a little under 1, and a draw may fall into that gap."""
    return at_least(count, len(tally.ids), expected.rounding) <= EACH


def missing(tally: Tally, expected: Expected) -> range:
    """Ranks that were never drawn, beyond all chance: one alone, or all from some rank on."""
    unseen = ~sampling.reachable(tally.counts, expected.least)
    enough = draws_to_miss(expected)
    after = int(tally.ranks.max()) + 1
    if (expected.least[after:].sum() - expected.rounding) * len(tally.ids) >= enough:
        return range(after, expected.sure)
    alone = np.flatnonzero(
        unseen & ((expected.least - expected.rounding) * len(tally.ids) >= enough)
    )
    return range(alone[-1], alone[-1] + 1) if len(alone) else range(0)


def draws_to_miss(expected: Expected) -> float:
    """A token that is due this often can't be missed by chance, among so many tokens and tails."""
    return float(np.log(2 * max(expected.sure, 1) / EACH))


def by_rank(
    tally: Tally, expected: Expected, rule: Rule = sampling.frequencies
) -> list[BinomialTest]:
    """The likeliest tokens one by one, and the others in doubling bands."""
    names, groups = bands(np.arange(len(tally.counts)) + 1)
    share = _share(rule, tally.counts, expected.least, expected.most, groups, expected.rounding)
    places = [f"{name} with {tally.design.name}" for name in names]
    return series(share, "rank", places, np.arange(len(share.hits)))


def by_id(tallies: Sequence[Tally], expected: Sequence[Expected]) -> list[BinomialTest]:
    """Over all designs of the first one's width: the first id, the last, and bands between."""
    width = tallies[0].design.width
    edges = np.unique([0, *np.linspace(1, width - 1, _ID_BANDS + 1).astype(int), width])
    groups = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    shares = [
        _share(
            sampling.frequencies,
            np.bincount(tally.ids[tally.layout == index], minlength=width),
            *(due.least[ranks], due.most[ranks], groups, due.rounding),
        )
        for tally, due in zip(tallies, expected, strict=True)
        if tally.design.width == width and due.sure
        for index, ranks in enumerate(tally.layouts)
    ]
    if not shares:
        return []
    fields = zip(*(np.broadcast_arrays(*share[1:5]) for share in shares), strict=True)
    places = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise(edges)]
    hits, least, most, trials = map(np.concatenate, fields)
    together = Share("draws", hits, least, most, trials)
    return series(together, "id", places, np.tile(np.arange(len(places)), len(shares)))


def fits(tally: Tally, expected: Expected, level: float = EACH) -> bool:
    """Whether nothing in this tally speaks against what is expected."""
    tests = by_rank(tally, expected)
    return not (
        beyond_rounding(strays(tally, expected), tally, expected)
        or missing(tally, expected)
        or any(test.p_value <= level / len(tests) for test in tests)
    )


def _share(rule: Rule, counts: Ids, least: Floats, most: Floats, groups: Ids, room: float) -> Share:
    low, high = rule(counts, least, groups), rule(counts, most, groups)
    return low._replace(least=(low.least - room).clip(0, 1), most=(high.most + room).clip(0, 1))
