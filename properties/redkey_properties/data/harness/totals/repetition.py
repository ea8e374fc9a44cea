"""Whether new rows keep coming."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.data.harness.totals.history import History
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_spec.claims import stream
from redkey_spec.inputs import Ids

_REMEMBERED = 2**17  # distinct rows; then all but the commonest are forgotten, and count again
_COMMONEST = 1024


def _texts(batch: Batch) -> list[Ids]:
    """Each document: the same under other padding, and under another mask."""
    record, real = batch.record, batch.real
    if batch.two_sided:
        sides = zip(record.inputs, real, record.labels, record.scored, strict=True)
        return [np.r_[source[kept], target[scored]] for source, kept, target, scored in sides]
    # A saved data set may hold each text under several masks, as BERT's does.
    text = record.inputs if record.whereabouts.gathered else batch.text
    return np.split(text[real], np.flatnonzero(batch.firsts[real])[1:])


def _sizes(batch: Batch, texts: list[Ids]) -> list[int]:
    """What there is to learn in each. A masker chooses among all of its tokens."""
    if batch.facts.objective == "mlm":
        return [len(text) for text in texts]
    labels = batch.per_document(batch.learned)
    if not batch.two_sided:  # then a row without a real token is no text
        labels = labels[batch.per_document(batch.real) > 0]
    return labels.tolist() or [0]


class RowRepeats(Totals):
    """A row is known by its hash."""

    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        self.history = History("compared", "repeated")  # tokens, with the batch before
        self.copies: Counter[int] = Counter()
        self.sizes: dict[int, int] = {}  # of the rows that recur
        self.previous: set[int] = set()
        self.previous_new: set[int] = set()
        self.stale: Counter[int] = Counter()  # the latest rows, as long as each has come often
        none = self._recurring({})
        self._seen = stream.Repetition(self.history.stretches, commonest=none, cycle=none)

    def add(self, batch: Batch) -> None:
        at, seen, texts = batch.record.whereabouts, self._seen, _texts(batch)
        sizes = _sizes(batch, texts)
        if self.facts.objective == "preference" and len(texts) % 2 == 0:
            # One reply may be ranked against several others, so it is the pair that must be new.
            half = len(texts) // 2
            texts = [np.r_[pair] for pair in zip(texts[:half], texts[half:], strict=True)]
            sizes = np.add(sizes[:half], sizes[half:]).tolist()
        keys = [hash(text.tobytes()) for text in texts]
        seen.rows += len(keys)
        seen.batches += 1
        seen.items += at.items(len(keys))
        if len(self.copies) > _REMEMBERED:
            self._forget()
        new: set[int] = set()
        for key, text, size in zip(keys, texts, sizes, strict=True):
            self.copies[key] += 1
            seen.size += size
            if self.copies[key] == 1:
                new.add(key)
                seen.new_tokens += len(text)
                seen.new_size += size
            else:
                self.sizes[key] = size
                seen.echoed_tokens += len(text) * (key in new or key in self.previous_new)
            if self.copies[key] > stream.SEVERAL_EPOCHS:
                self.stale[key] += 1
            if self.stale and (key not in self.stale or len(self.stale) >= seen.handful):
                self._end_stretch()
        seen.distinct += len(new)
        # A small set of single rows fills every batch that is gathered from it.
        compared = at.follows and not (at.gathered and seen.distinct <= len(keys))
        repeats = compared and self.previous.issuperset(keys)
        seen.repeats += repeats
        lengths = np.array([len(text) for text in texts])
        self.history.add(lengths * at.follows, lengths * repeats)
        self.previous, self.previous_new = set(keys), new

    def _forget(self) -> None:
        kept = {*self.stale, *dict(self.copies.most_common(_COMMONEST))}
        self.copies = Counter({key: self.copies[key] for key in kept})
        self.sizes = {key: self.sizes[key] for key in kept & self.sizes.keys()}

    def _recurring(self, here: Mapping[int, int]) -> stream.Recurring:
        table = [(self.copies[key], here[key], self.sizes.get(key, 0)) for key in here]
        return stream.Recurring(*np.array(table, np.int64).reshape(-1, 3).T)

    def _end_stretch(self) -> None:
        stretches = self._seen.cycle, self._recurring(self.stale)
        self._seen.cycle = max(stretches, key=lambda rows: rows.here @ rows.size)
        self.stale.clear()

    @property
    def repetition(self) -> stream.Repetition:
        self._end_stretch()
        seen = self._seen
        seen.commonest = self._recurring(dict(self.copies.most_common(_COMMONEST)))
        distinct = f"over {_REMEMBERED:,}" if seen.distinct > _REMEMBERED else f"{seen.distinct:,}"
        rows = "pairs" if self.facts.objective == "preference" else "rows"
        seen.found = f"Of {seen.rows:,} {rows}, {distinct} are distinct."
        return seen

    def summary(self) -> Finding:
        seen = self.repetition
        if not seen.stalls:
            return passed(seen.found)
        return inconclusive(
            f"{seen.found} Of {seen.batches:,} batches, {seen.repeats:,} only repeat rows of the "
            "one before. That is too few to tell from epochs."
        )
