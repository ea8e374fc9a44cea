"""Of recorded rows that hold several documents."""

from functools import lru_cache
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.guesses import usual
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, Inapplicable, passed, skipped
from redkey_spec.claims import packed
from redkey_spec.inputs import Ids

NOT_PACKED = "No column, such as position_ids, says that the rows are packed."


def first_position(source: BatchSource[Any]) -> int:
    """A masked model may count from further on, as RoBERTa does from 2."""
    if source.facts.next_token:
        return 0
    given = [b.record.positions[b.real] for b in source.sample if b.record.positions is not None]
    return min((int(each.min()) for each in given if each.size), default=0)


def _lengths(batch: Batch) -> Ids:
    """For each real token, the length of its document."""
    documents = batch.documents[batch.real]
    return np.bincount(documents)[documents]


class Edges(Totals):
    """Those that follow no EOS."""

    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        head, eos_id = source.sample, self.facts.eos_id
        # A document as long as the longest of the first ones may have been cut short.
        self._longest = max((int(_lengths(batch).max(initial=0)) for batch in head), default=0)
        texts = [(batch.text[batch.real], batch.lasts[batch.real]) for batch in head]
        token = usual([text[last & (np.roll(text, 1) == eos_id)] for text, last in texts], least=2)
        self._newline = None if token == self.facts.bos_id else token
        self.joins = lru_cache(1)(self._joins)
        self.edges = self.judged = self.astray = self.eoses = 0

    def _joins(self, batch: Batch) -> packed.Joins | None:
        facts, real = self.facts, batch.real
        if facts.eos_id is None or not batch.edges.any():
            return None
        text = batch.text[real]
        if facts.shifts:  # a document's last token may be among its labels alone
            ends = batch.lasts[real] & (batch.labels[real] == facts.eos_id)
            text = np.where(ends, facts.eos_id, text)
        judged = batch.edges[real] & (np.roll(_lengths(batch), 1) < self._longest)
        return packed.Joins(text, judged, facts.eos_id, facts.bos_id, self._newline)

    def add(self, batch: Batch) -> None:
        if not batch.packed:
            return
        self.edges += int(batch.edges.sum())
        if joins := self.joins(batch):
            astray = joins.astray
            self.judged += int(joins.judged.sum())
            self.astray += int(astray.sum())
            self.eoses += int((joins.text == joins.eos_id).sum())
            self.keep_first(batch, astray)


class Crossings(Totals):
    """The edges that have a label, and those whose label crosses them."""

    edges = scored = crossing = 0

    def add(self, batch: Batch) -> None:
        if not batch.packed:
            return
        self.edges += int(batch.edges.sum())
        if self.facts.objective != "clm":
            return
        predicted, scored = batch.predicted, batch.record.scored
        if self.facts.shifts:  # the label may be the document's own EOS, if that opens texts too
            predicted = predicted & (batch.text != self.facts.eos_id)
            scored = np.roll(scored, 1, axis=1)
        self.scored += int((scored & batch.edges).sum())
        self.crossing += int((predicted & batch.edges).sum())
        self.keep_first(batch, predicted & batch.edges)

    def summary(self) -> Finding:
        if not self.edges:
            return skipped(NOT_PACKED)
        if self.facts.objective != "clm":
            return skipped(Inapplicable('It is about objective="clm".'))
        return passed(self.source.held_on)
