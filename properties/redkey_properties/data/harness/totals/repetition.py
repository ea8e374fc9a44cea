"""Whether new rows keep coming."""

from collections import Counter
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.data.harness.totals.history import History
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_spec.claims import stream
from redkey_spec.inputs import Ids

_REMEMBERED = 2**17  # distinct rows; then they are forgotten, and count again


def _texts(batch: Batch) -> list[Ids]:
    """Each document: the same under other padding, and under another mask."""
    record, real = batch.record, batch.real
    if batch.two_sided:
        sides = zip(record.inputs, real, record.labels, record.scored, strict=True)
        return [np.r_[source[kept], target[scored]] for source, kept, target, scored in sides]
    # A saved data set may hold each text under several masks, as BERT's does.
    text = record.inputs if record.whereabouts.gathered else batch.text
    return np.split(text[real], np.flatnonzero(batch.firsts[real])[1:])


class RowRepeats(Totals):
    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        self.history = History("compared", "repeated")  # tokens, with the batch before
        self.seen: set[int] = set()
        self.previous: set[int] = set()
        self.previous_new: set[int] = set()
        self.counts: Counter[str] = Counter()

    def add(self, batch: Batch) -> None:
        at, counts, texts = batch.record.whereabouts, self.counts, _texts(batch)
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
        counts["batches"] += 1
        counts["distinct"] += len(new)
        counts["items"] += len(keys) if at.gathered else 1
        # A small set of single rows fills every batch that is gathered from it.
        compared = at.follows and not (at.gathered and counts["distinct"] <= len(keys))
        repeats = compared and self.previous.issuperset(keys)
        counts["repeats"] += repeats
        lengths = np.array([len(text) for text in texts])
        self.history.add(lengths * at.follows, lengths * repeats)
        self.previous, self.previous_new = set(keys), new

    @property
    def repetition(self) -> stream.Repetition:
        counts, rows, distinct = self.counts, self.history.rows, self.counts["distinct"]
        shown = f"over {_REMEMBERED:,}" if distinct > _REMEMBERED else f"{distinct:,}"
        return stream.Repetition(
            rows,
            distinct,
            counts["batches"],
            batch_size=rows / counts["items"],
            new_tokens=counts["new"],
            echoed_tokens=counts["echoed"],
            repeats=counts["repeats"],
            stretches=self.history.stretches,
            found=f"Of {rows:,} rows, {shown} are distinct.",
        )

    def summary(self) -> Finding:
        seen = self.repetition
        if not seen.stalls:
            return passed(seen.found)
        return inconclusive(
            f"{seen.found} Of {seen.batches:,} batches, {seen.repeats:,} only repeat rows of the "
            "one before. That is too few to tell from epochs."
        )
