"""Of a masked model's batches."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.batches.batch import Batch, after
from redkey_properties.data.harness.counts import Rule, first_that_fits
from redkey_properties.data.harness.masker import MaskedBatch
from redkey_properties.data.harness.repeats import Repeats
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed
from redkey_properties.engine.judges import judged
from redkey_spec.claims import mlm
from redkey_spec.relations import BANDS, band
from redkey_spec.row_counts import Count, Histogram, candidates

# Repeated masks are not draws of their own. A stream of them counts for no more selected tokens
# than a usual batch has, which still shows a gross deviation.
_SELECTED_IN_A_BATCH = 600
_UNDECLARED = 0.01  # of recorded tokens may be special without our knowing, as the unknown one is
_UNMERGED = 200  # batches' histograms


class MaskRepeats(Totals):
    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        self.repeats, self._calls = Repeats(), 0

    def add(self, batch: Batch) -> None:
        call, self._calls = self._calls, self._calls + 1
        recorded = batch.record.whereabouts.name
        name = recorded if self.source.recorded else lambda row: f"row {row} of call {call}"
        self.repeats.add(batch.ordinary, batch.selected, name)

    def summary(self) -> Finding:
        if not any(trials for _, trials in self.repeats.counts.values()):
            return inconclusive("The masks have so few choices that they repeat by chance.")
        return passed("")

    def explained(self, failure: Finding) -> Finding:
        return self.repeats.explained(failure)


def fresh_part(source: BatchSource[Any], selected: float) -> float:
    """The part of the selected tokens that are draws of their own. A masker's all are."""
    if not (source.recorded and source.trial.known_to_fail(mlm.independent)):
        return 1
    fresh = source.once(MaskRepeats).repeats.fresh_share
    return min(fresh, _SELECTED_IN_A_BATCH / max(selected, 1))


class Selections(Totals):
    """With and without its optional arguments, a masker may count in different ways."""

    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        self.by_path: dict[bool, list[Histogram]] = defaultdict(list)

    def add(self, batch: Batch) -> None:
        real, ordinary = batch.real, batch.ordinary.sum(axis=1)
        side = np.where(real[:, 0], ~real[:, -1], 2)
        sums = ordinary, real.sum(axis=1) - ordinary, side, batch.selected.sum(axis=1)
        seen = self.by_path[isinstance(batch, MaskedBatch) and batch.given.shape.bare]
        seen.append(Histogram(*sums, np.ones_like(side)).where(ordinary > 0))
        if len(seen) > _UNMERGED:
            seen[:] = [Histogram.merged(seen)]


class Counted(NamedTuple):
    """Some rows, and the way to count that comes nearest. None if only a rough rate can be told."""

    what: str
    seen: Histogram
    way: Count | None
    spared: float
    fresh: float


def counted_rows(source: BatchSource[Any]) -> list[Counted]:
    facts, found = source.facts, []
    paths = source.once(Selections).by_path
    for bare in sorted(paths):
        what = "selected tokens" + " without the optional arguments" * bare
        seen = Histogram.merged(paths[bare])
        if not len(seen.rows):
            raise Stop(inconclusive("There is no ordinary token."))
        # Special tokens and padding may use up a row's count, so keep to long rows without padding.
        if beside_specials := source.trial.known_to_fail(mlm.specials):
            seen = seen.where((seen.side == 0) & (2 * seen.eligible > seen.eligible.max()))
            if not len(seen.rows):
                raise Stop(
                    inconclusive("Special tokens are selected too, and long rows are padded.")
                )
        fresh = fresh_part(source, seen.total(seen.selected))
        rows = Counted(what, seen, None, _UNDECLARED * source.recorded, fresh)
        if not (beside_specials or fresh < 1 or facts.whole_words):
            ways, rule = _ways_to_count(source, rows)
            fitting = first_that_fits(ways, rule, source.alpha / len(paths))
            rows = rows._replace(way=fitting or ways[-1])
        found.append(rows)
    return found


def _ways_to_count(source: BatchSource[Any], rows: Counted) -> tuple[list[Count], Rule]:
    """Those that may explain the rows, and the rule for each."""
    rate, cap = source.facts.rate, source.facts.max_predictions
    ways = candidates(rows.seen, mlm.ways_to_count(rows.seen, rate, cap), rate)
    return ways, lambda count: mlm.rate(rows.seen, count, rate, cap, rows.what, rows.spared)


def holds_by_some_count(source: BatchSource[Any], rows: Counted) -> bool:
    if not len(rows.seen.rows):
        return False
    ways, rule = _ways_to_count(source, rows)
    return any(judged(rule(count)).verdict.held for count in ways)


class Branches(Totals):
    """What became of the selected tokens. The arrays are those of `mlm.split`."""

    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        self.taken = np.zeros((3, len(BANDS), len(BANDS), 2), np.int64)
        self.neighbours = np.zeros((3, 3), np.int64)
        self._highest = 0

    def add(self, batch: Batch) -> None:
        at = rows, columns = np.nonzero(batch.drawn)
        branches = mlm.branches(batch.text[at], batch.inputs[at], self.facts.mask_id)
        lengths, padded = band(batch.ordinary.sum(axis=1)), np.where(batch.real.all(axis=1), 0, 1)
        np.add.at(self.taken, (branches, lengths[rows], band(columns + 1), padded[rows]), 1)
        apart = branches[~after(batch.selected)[at]]  # tokens that touch may be one word unnoticed
        np.add.at(self.neighbours, (apart[:-1:2], apart[1::2]), 1)
        self._highest = max(self._highest, int(batch.text.max()))

    def summary(self) -> Finding:
        selected, unchanged = self.taken.sum(), self.taken[2].sum()
        return passed(f"Of {selected:,} selected tokens, {unchanged:,} stand in the input.")

    @property
    def choices(self) -> int:
        """The fewest ids that a random token may be drawn from."""
        return max(((self.facts.vocab_size or self._highest) - len(self.facts.specials)) // 2, 2)
