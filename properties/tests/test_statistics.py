"""The tests are exact, calibrated, and as powerful as they say."""

import numpy as np
import pytest
from scipy.stats import binomtest

from redkey_properties.engine.judges import judged
from redkey_properties.engine.statistics import POWER, BinomialTest
from redkey_spec.relations import BANDS, Share, band

DRAWS = 20_000
CHANCES = np.linspace(0.01, 0.29, 400)


def p_values(hits, trials, chance):
    values, index = np.unique(hits, return_inverse=True)
    return np.array([BinomialTest("", int(k), trials, chance, chance).p_value for k in values])[
        index
    ]


@pytest.mark.parametrize(("hits", "trials"), [(0, 40), (3, 40), (40, 40), (14_500, 100_000)])
def test_the_figures_are_scipys(hits, trials):
    rate = BinomialTest("", hits, trials, 0.15, 0.15).rate(alpha=1e-6)
    tails = [binomtest(hits, trials, 0.15, side).pvalue for side in ("less", "greater")]
    assert rate.p_value == pytest.approx(min(1, 2 * min(tails)))
    interval = binomtest(hits, trials).proportion_ci(1 - 1e-6)
    assert (rate.low, rate.high) == pytest.approx(interval, abs=1e-9)


@pytest.mark.parametrize("level", [0.2, 0.05, 0.01])
def test_p_values_are_calibrated(level):
    hits = np.random.default_rng(0).binomial(100_000, 0.15, DRAWS)
    alarms = (p_values(hits, 100_000, 0.15) <= level).sum()
    assert binomtest(int(alarms), DRAWS, level).pvalue > 1e-3


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: (rng.random((DRAWS, 400)) < CHANCES).sum(axis=1),
        lambda rng: rng.hypergeometric(150, 850, 400, DRAWS),
    ],
    ids=["unequal chances", "without replacement"],
)
def test_pooled_draws_raise_no_more_alarms(draw):
    found = p_values(draw(np.random.default_rng(0)), 400, 0.15)
    assert all((found <= level).mean() <= level for level in (0.2, 0.05, 0.01))


def test_the_detectable_deviation_is_detected():
    trials, alpha = 50_000, 1e-8
    deviation = BinomialTest("", 7500, trials, 0.15, 0.15).rate(alpha).detectable
    rng = np.random.default_rng(0)
    caught = [
        (p_values(rng.binomial(trials, 0.15 + step, DRAWS), trials, 0.15) <= alpha).mean()
        for step in (deviation, -deviation, deviation / 2)
    ]
    assert caught[0] == pytest.approx(POWER, abs=0.003)
    assert caught[1] >= POWER
    assert caught[2] < 0.2


@pytest.mark.parametrize(
    ("hits", "trials", "verdict"),
    [
        (15, 100, "inconclusive"),
        (90, 100, "fail"),
        (15_000, 100_000, "pass"),
        (0, 0, "inconclusive"),
    ],
)
def test_too_small_a_sample_can_fail_but_not_pass(hits, trials, verdict):
    assert judged([Share("", hits, 0.15, 0.15, trials, needed=0.05)]).verdict == verdict


def test_the_budget_is_split_among_the_tests():
    main = Share("main", 500, 0.5, 0.5, 1000, needed=1)
    odd, even = Share("odd", 550, 0.5, 0.5, 1000), Share("even", 500, 0.5, 0.5, 1000)
    alpha = 3 * BinomialTest("odd", 550, 1000, 0.5, 0.5).p_value
    assert judged([main, odd], alpha).verdict == "fail"
    assert judged([main, odd, even], alpha).verdict == "pass"


def test_bands_double():
    names = [BANDS[at] for at in band([1, 4, 5, 8, 9, 17])]
    assert names == ["1", "4", "5-8", "5-8", "9-16", "17-32"]
