"""Judges `Share`, on all the cases together, inside one claim's budget for false alarms."""

from collections import Counter
from dataclasses import replace
from typing import Any

from redkey_properties.engine.cases import Describer
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.judges.judge import Again, Judge, failure
from redkey_properties.engine.statistics import BinomialTest, tests_of
from redkey_spec.evidence import Rate
from redkey_spec.relations import Share
from redkey_spec.row_counts import percent

_LONGEST_SERIES = 20  # that is kept as evidence


class ShareJudge(Judge[Share]):
    def __init__(self, caller: Describer, alpha: float | None = None) -> None:
        super().__init__(caller)
        self._alpha = alpha
        self._tests: dict[tuple[str, str, str], BinomialTest] = {}
        self._needed: dict[tuple[str, str, str], float] = {}  # of the main shares

    def __call__(self, case: Any, share: Share, again: Again[Share] | None = None) -> None:
        for test in tests_of(share):
            key = test.name, test.by, test.at
            self._tests[key] = self._tests[key] + test if key in self._tests else test
            if share.needed is not None:
                self._needed[key] = share.needed

    def conclude(self, held: Finding) -> Finding:
        """Half of the budget goes to the main shares, and half to the details."""
        if not self._tests:
            return held
        tests = {key: test for key, test in self._tests.items() if test.trials}
        main = {key: test for key, test in tests.items() if key in self._needed}
        counts = {True: len(main), False: len(tests) - len(main)}
        alpha = self._alpha or self.caller.alpha
        levels = {key: alpha / 2 / counts[key in main] for key in tests}
        rejected = [key for key in tests if tests[key].p_value <= levels[key]]
        culprit = min(rejected, key=lambda k: (k not in main, tests[k].p_value), default=None)
        series = Counter(key[:2] for key in tests)
        shown = (key for key in tests if series[key[:2]] <= _LONGEST_SERIES or key == culprit)
        rates = {key: tests[key].rate(levels[key]) for key in (*main, *shown)}
        if culprit:
            related = (rate for key, rate in rates.items() if key in main or key[:2] == culprit[:2])
            message = f"{_estimate(rates[culprit])}, but should be {_range(tests[culprit])}."
            return failure(message, *related, relation=tests[culprit])
        if empty := [name for name, *_ in self._needed.keys() - main]:
            return inconclusive(f"There was nothing to count for the share of {min(empty)}.")
        if not main:
            return held
        weakest = max(main, key=lambda key: rates[key].detectable / self._needed[key])
        power = f"a deviation of {100 * rates[weakest].detectable:.2f} points would have shown"
        if rates[weakest].detectable > self._needed[weakest]:
            too_few = f"The sample of {rates[weakest].samples:,} is too small: only {power}."
            return inconclusive(too_few, *rates.values())
        counted = passed(f"{_estimate(rates[next(iter(main))])}; {power}.", *rates.values())
        return replace(held, message=counted.message, evidence=counted.evidence)


def _estimate(rate: Rate) -> str:
    where = f" ({rate.by}: {rate.at})" if rate.by else ""
    return (
        f"The share of {rate.name}{where} is {percent(rate.estimate)} "
        f"({percent(rate.low)} to {percent(rate.high)}, of {rate.samples:,})"
    )


def _range(test: BinomialTest) -> str:
    if test.least <= 0 < test.most:
        return f"at most {percent(test.most)}"
    return " to ".join(dict.fromkeys([percent(test.least), percent(test.most)]))
