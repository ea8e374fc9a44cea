"""Whether new rows keep coming."""

from collections import Counter

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.tallies.history import History
from redkey_properties.batches.tallies.tally import FEWEST_ROWS, Tally
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed, skipped
from redkey_spec.claim import Claim
from redkey_spec.claims import stream
from redkey_spec.inputs import Ids

_REMEMBERED = 2**17  # distinct rows; then they are forgotten, and count again
_FEWEST_REPEATS = 8  # batches: a few may come from a data set of one batch


def _texts(batch: Batch) -> list[Ids]:
    """Each document: the same under other padding, and under another mask."""
    record, real = batch.record, batch.real
    if batch.two_sided:
        sides = zip(record.inputs, real, record.labels, record.scored, strict=True)
        return [np.r_[source[kept], target[scored]] for source, kept, target, scored in sides]
    # A saved data set may hold each text under several masks, as BERT's does.
    text = record.inputs if record.origin.gathered else batch.text
    return np.split(text[real], np.flatnonzero(batch.firsts[real])[1:])


class RepetitionTally(Tally):
    CLAIMS = (stream.advances,)

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        self.history = History("compared", "repeated")  # tokens, with the batch before
        self.seen: set[int] = set()
        self.previous: set[int] = set()
        self.previous_new: set[int] = set()
        self.counts: Counter[str] = Counter()

    def inspect(self, batch: Batch) -> None:
        origin, counts, texts = batch.record.origin, self.counts, _texts(batch)
        keys = [hash(text.tobytes()) for text in texts]
        if len(self.seen) > _REMEMBERED:
            self.seen.clear()
        new: set[int] = set()
        for key, text in zip(keys, texts, strict=True):
            if key not in self.seen:
                self.seen.add(key)
                new.add(key)
                counts["new"] += len(text)
            elif key in new or key in self.previous_new:
                counts["echoed"] += len(text)
        counts["distinct"] += len(new)
        counts["items"] += len(keys) if origin.gathered else 1
        # A small set of single rows fills every batch that is gathered from it.
        compared = origin.follows and not (origin.gathered and counts["distinct"] <= len(keys))
        repeats = compared and self.previous.issuperset(keys)
        counts["repeats"] += repeats
        lengths = np.array([len(text) for text in texts])
        self.history.add(lengths * origin.follows, lengths * repeats)
        self.previous, self.previous_new = set(keys), new

    def untried(self, claim: Claim) -> str:
        return "There are too few rows to tell if they repeat."

    def finding(self, claim: Claim) -> Finding:
        counts, rows = self.counts, self.history.rows
        if self.batches < 2 and rows < FEWEST_ROWS:
            return skipped(self.untried(claim))
        distinct = counts["distinct"]
        shown = f"over {_REMEMBERED:,}" if distinct > _REMEMBERED else f"{distinct:,}"
        found = f"Of {rows:,} rows, {shown} are distinct."
        stalls, repeats = self._stalls(), counts["repeats"]
        if stalls:
            found += (
                f" Of {self.batches:,} batches, {repeats:,} only repeat rows of the one before."
            )
        if stalls and repeats >= _FEWEST_REPEATS:
            note = (
                "Is the loader's iterator made anew at each step, or does each worker yield it all?"
            )
            return failed(found, notes=[note])
        size, reach = rows / counts["items"], min(2 * rows / self.batches, rows)
        repetition = stream.Repetition(rows, distinct, size, counts["new"], counts["echoed"], reach)
        if stream.advances(repetition):
            if stalls:
                return inconclusive(f"{found} That is too few to tell from epochs.")
            return passed(found)
        if repetition.goes_in_circles:
            note = "Does the loader start again after a few batches?"
            return failed(f"{found} Each comes {rows / distinct:,.0f} times.", notes=[note])
        note = "Does one index serve a whole batch, or does each worker yield it all?"
        return failed(f"{found} Copies of a row come together.", notes=[note])

    def _stalls(self) -> bool:
        """Short rows repeat by nature, and sorting gathers them. So no quarter counts as small."""
        whole = self.history.whole
        parts = [whole, *(quarter.sums for quarter in self.history.stretches(1 / 4))]
        least = whole["compared"] / 4
        return any(stream.stalls(max(p["compared"], least), p["repeated"]) for p in parts)
