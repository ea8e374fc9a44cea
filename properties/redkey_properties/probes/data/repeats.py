"""Finding masks that were drawn twice, in constant memory."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from redkey_impl.objectives import Flags
from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.statistics import ALPHA, Share, judge, special
from redkey_properties.probes.data.returned import excerpt
from redkey_spec.evidence import Rows
from redkey_spec.results import Verdict

_REMEMBERED = 4096
# A mask is counted only if evenly drawn ones would repeat it this rarely. The test allows a
# thousand times as much, since whole words and spans leave fewer choices.
_CHANCE, _ALLOWED = 1e-6, 1e-3


@dataclass
class _View:
    """One way to compare masks."""

    name: str
    rows: int | None  # short rows repeat by chance, but not several together; None is a batch
    columns: int | None  # rows of different lengths that share their draws agree at the start
    seen: OrderedDict[int, str] = field(default_factory=OrderedDict)
    trials: int = 0
    hits: int = 0
    first: tuple[str, Rows] | None = None

    def add(self, eligible: Flags, selected: Flags, place: str) -> None:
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
            if key in self.seen:
                self.hits += 1
                positions = {"selected positions": np.flatnonzero(selected[row])[:12]}
                message = f"The mask in {here} is the same as in {self.seen[key]}."
                self.first = self.first or (message, excerpt(positions))
            elif len(self.seen) == _REMEMBERED:
                self.seen.popitem(last=False)
            self.seen.setdefault(key, here)

    @property
    def share(self) -> Share:
        return Share(f"repeats among {self.name}", self.hits, self.trials, 0, _ALLOWED)


def _log_choices(eligible: Flags, selected: Flags) -> np.ndarray:
    """For each row, the log of the number of ways to place its runs of selected tokens."""
    runs = (np.diff(selected, axis=1, prepend=False) & selected).sum(axis=1)
    gaps = np.maximum((eligible & ~selected).sum(axis=1) + 1, runs)
    log_factorial = special().gammaln
    return np.asarray(
        log_factorial(gaps + 1) - log_factorial(runs + 1) - log_factorial(gaps - runs + 1)
    )


class Repeats:
    def __init__(self) -> None:
        self._views = [
            _View("rows", rows=1, columns=None),
            _View("batches", rows=None, columns=None),
            _View("the starts of rows", rows=1, columns=64),
            _View("the starts of 4 rows", rows=4, columns=32),
            _View("the starts of batches", rows=None, columns=16),
        ]

    def add(self, eligible: Flags, selected: Flags, place: str) -> None:
        for view in self._views:
            view.add(eligible, selected, place)

    def finding(self, alpha: float = ALPHA) -> Finding:
        main, *others = sorted(self._views, key=lambda view: -view.trials)
        if not main.trials:
            return inconclusive("The masks have so few choices that they repeat by chance.")
        finding = judge([main.share], [view.share for view in others], needed=0.5, alpha=alpha)
        if finding.verdict is not Verdict.FAIL:
            return finding
        culprit = min(self._views, key=lambda view: view.share.p_value)
        assert culprit.first
        message, positions = culprit.first
        return failed(message, positions, *finding.evidence, notes=[finding.message])

    @property
    def fresh_share(self) -> float:
        """The share of masks that were new, in the view that found the most repeats."""
        return min(1 - view.hits / max(view.trials, 1) for view in self._views)
