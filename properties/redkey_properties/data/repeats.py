"""Finding masks that were drawn twice, in constant memory."""

from collections import OrderedDict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field

import numpy as np

from redkey_properties.data.returned import excerpt
from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.statistics import ALPHA, BinomialTest, judge, special
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Mask
from redkey_spec.results import Verdict

IsNew = Callable[[Hashable, Container[Hashable]], bool]  # the rule of the claim at hand

_REMEMBERED = 4096  # masks
# A mask is counted only if evenly drawn ones would repeat it this rarely. The test allows a
# thousand times as much, since whole words and spans leave fewer choices.
_CHANCE, _ALLOWED = 1e-6, 1e-3


@dataclass
class _Comparison:
    """One way to compare masks."""

    name: str
    rows: int | None  # short rows repeat by chance, but not several together; None is a batch
    columns: int | None  # rows of different lengths that share their draws agree at the start
    seen: OrderedDict[int, str] = field(default_factory=OrderedDict)
    trials: int = 0
    hits: int = 0
    first: tuple[str, Rows] | None = None

    def add(self, eligible: Mask, selected: Mask, place: str, is_new: IsNew) -> None:
        eligible, selected = eligible[:, : self.columns], selected[:, : self.columns]
        bits, choices = np.packbits(selected, axis=1), _log_choices(eligible, selected)
        size = self.rows or len(bits)
        groups = len(bits) // size
        bits = bits[: groups * size].reshape(groups, size * bits.shape[1])
        choices = choices[: groups * size].reshape(groups, size).sum(axis=1)
        for group in np.flatnonzero(choices > -np.log(_CHANCE)):
            if choices[group] < np.log((len(self.seen) + 1) / _CHANCE):
                continue
            key = hash(bits[group].tobytes().rstrip(b"\0"))
            row = group * size
            here = f"row {row} of {place}"
            self.trials += 1
            if not is_new(key, self.seen):
                self.hits += 1
                positions = {"selected positions": np.flatnonzero(selected[row])[:12]}
                message = f"The mask in {here} is the same as in {self.seen[key]}."
                self.first = self.first or (message, excerpt(positions))
            elif len(self.seen) == _REMEMBERED:
                self.seen.popitem(last=False)
            self.seen.setdefault(key, here)

    @property
    def test(self) -> BinomialTest:
        return BinomialTest(f"repeats among {self.name}", self.hits, self.trials, 0, _ALLOWED)


def _log_choices(eligible: Mask, selected: Mask) -> np.ndarray:
    """For each row, the log of the number of ways to place its runs of selected tokens."""
    runs = (np.diff(selected, axis=1, prepend=False) & selected).sum(axis=1)
    gaps = np.maximum((eligible & ~selected).sum(axis=1) + 1, runs)
    log_factorial = special().gammaln
    return np.asarray(
        log_factorial(gaps + 1) - log_factorial(runs + 1) - log_factorial(gaps - runs + 1)
    )


class Repeats:
    def __init__(self, is_new: IsNew) -> None:
        self._is_new = is_new
        self._comparisons = [
            _Comparison("rows", rows=1, columns=None),
            _Comparison("batches", rows=None, columns=None),
            _Comparison("the starts of rows", rows=1, columns=64),
            _Comparison("the starts of 4 rows", rows=4, columns=32),
            _Comparison("the starts of batches", rows=None, columns=16),
        ]

    def add(self, eligible: Mask, selected: Mask, place: str) -> None:
        for way in self._comparisons:
            way.add(eligible, selected, place, self._is_new)

    def finding(self, alpha: float = ALPHA) -> Finding:
        main, *others = sorted(self._comparisons, key=lambda way: -way.trials)
        if not main.trials:
            return inconclusive("The masks have so few choices that they repeat by chance.")
        finding = judge([main.test], [way.test for way in others], needed=0.5, alpha=alpha)
        if finding.verdict is not Verdict.FAIL:
            return finding
        culprit = min(self._comparisons, key=lambda way: way.test.p_value)
        assert culprit.first
        message, positions = culprit.first
        return failed(message, positions, *finding.evidence, notes=[finding.message])

    @property
    def fresh_share(self) -> float:
        """The share of masks that were new, in the comparison that found the most repeats."""
        return min(1 - way.hits / max(way.trials, 1) for way in self._comparisons)
