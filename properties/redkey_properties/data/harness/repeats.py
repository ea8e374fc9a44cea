"""Finding masks that were drawn twice, in constant memory."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.judges.exact import excerpt
from redkey_properties.engine.statistics import special
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, Mask
from redkey_spec.tokens import REPEAT_CHANCE

RowName = Callable[..., str]  # of a row's index

_REMEMBERED = 4096  # masks


@dataclass
class _Comparison:
    """One way to compare masks."""

    rows: int | None  # short rows repeat by chance, but not several together; None is a batch
    columns: int | None  # rows of different lengths that share their draws agree at the start
    seen: OrderedDict[int, tuple[RowName, int]] = field(default_factory=OrderedDict)
    trials: int = 0
    hits: int = 0
    first: tuple[str, Rows] | None = None

    def add(self, eligible: Mask, selected: Mask, name: RowName) -> None:
        eligible, selected = eligible[:, : self.columns], selected[:, : self.columns]
        bits, choices = np.packbits(selected, axis=1), _log_choices(eligible, selected)
        size = self.rows or len(bits)
        groups = len(bits) // size
        bits = bits[: groups * size].reshape(groups, size * bits.shape[1])
        choices = choices[: groups * size].reshape(groups, size).sum(axis=1)
        for group in np.flatnonzero(choices > -np.log(REPEAT_CHANCE)).tolist():
            if choices[group] < np.log((len(self.seen) + 1) / REPEAT_CHANCE):
                continue
            key, row = hash(bits[group].tobytes().rstrip(b"\0")), group * size
            self.trials += 1
            self.hits += key in self.seen
            if key in self.seen and not self.first:
                earlier, its_row = self.seen[key]
                note = f"The mask in {name(row)} is the same as in {earlier(its_row)}."
                positions = np.flatnonzero(selected[row])[:12]
                self.first = note, excerpt({"selected positions": positions})
            elif key not in self.seen and len(self.seen) == _REMEMBERED:
                self.seen.popitem(last=False)
            self.seen.setdefault(key, (name, row))


def _log_choices(eligible: Mask, selected: Mask) -> Floats:
    """For each row, the log of the number of ways to place its runs of selected tokens."""
    runs = (np.diff(selected, axis=1, prepend=False) & selected).sum(axis=1)
    gaps = np.maximum((eligible & ~selected).sum(axis=1) + 1, runs)
    log_factorial = special().gammaln
    return np.asarray(
        log_factorial(gaps + 1) - log_factorial(runs + 1) - log_factorial(gaps - runs + 1)
    )


class Repeats:
    def __init__(self) -> None:
        self._comparisons = {
            "rows": _Comparison(rows=1, columns=None),
            "batches": _Comparison(rows=None, columns=None),
            "the starts of rows": _Comparison(rows=1, columns=64),
            "the starts of 4 rows": _Comparison(rows=4, columns=32),
            "the starts of batches": _Comparison(rows=None, columns=16),
        }

    def add(self, eligible: Mask, selected: Mask, name: RowName) -> None:
        for way in self._comparisons.values():
            way.add(eligible, selected, name)

    @property
    def counts(self) -> dict[str, tuple[int, int]]:
        return {among: (way.hits, way.trials) for among, way in self._comparisons.items()}

    @property
    def fresh_share(self) -> float:
        """The share of masks that were new, in the comparison that found the most repeats."""
        return min(1 - hits / max(trials, 1) for hits, trials in self.counts.values())

    def explained(self, failure: Finding) -> Finding:
        """With the first repeat, if repeats are what failed."""
        test: Any = failure.relation
        way = self._comparisons.get(getattr(test, "name", "").removeprefix("repeats among "))
        return failure.plus(way.first[1], note=way.first[0]) if way and way.first else failure
