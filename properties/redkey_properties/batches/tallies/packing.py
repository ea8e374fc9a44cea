"""Rows that hold several documents."""

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.guesses import usual
from redkey_properties.batches.tallies.tally import Tally, failure
from redkey_properties.engine.findings import Finding
from redkey_spec.claim import Claim
from redkey_spec.claims import packed
from redkey_spec.inputs import Ids

_FEWEST_EDGES = 8  # for most of them to miss an EOS by no chance


def _lengths(batch: Batch) -> Ids:
    """For each real token, the length of its document."""
    documents = batch.documents[batch.real]
    return np.bincount(documents)[documents]


class PackingTally(Tally):
    CLAIMS = packed.positions, packed.edges, packed.labels

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        # A masked model may count from further on, as RoBERTa does from 2.
        given = [b.record.positions[b.real] for b in head if b.record.positions is not None]
        lowest = min((int(each.min()) for each in given if each.size), default=0)
        self.origin = 0 if facts.objective == "clm" else lowest
        # A document as long as the longest of the first ones may have been cut short.
        self.longest = max((int(_lengths(batch).max(initial=0)) for batch in head), default=0)
        self.newline = self._usual_after_eos(head)
        self.edges = self.eos_inside = 0
        self.judged = self.astray = 0  # edges after a whole document, and those not after EOS
        self.scored = self.crossing = 0  # edges with a label, and those whose label crosses
        self.first: dict[Claim, Finding] = {}  # of those astray, and of those that cross

    def _usual_after_eos(self, head: list[Batch]) -> int | None:
        texts = [(batch.text[batch.real], batch.lasts[batch.real]) for batch in head]
        token = usual(
            [text[last & (np.roll(text, 1) == self.facts.eos_id)] for text, last in texts], least=2
        )
        return None if token == self.facts.bos_id else token

    def inspect(self, batch: Batch) -> None:
        record, real = batch.record, batch.real
        if not record.edges or not real.any():
            return
        firsts = batch.row_firsts[real]
        if record.positions is not None:
            holds = packed.positions(record.positions[real], firsts, self.origin)
            complaint = f"the position neither counts on by one nor restarts at {self.origin}"
            self.require(packed.positions, batch, holds, complaint)
        if len(record.edges) > 1:
            starts = {name: marked[real] for name, marked in record.edges.items()}
            holds = packed.edges(list(starts.values()), firsts)
            saying = {name: marked[holds.argmin()] for name, marked in starts.items()}
            yes, no = (" and ".join(n for n in saying if saying[n] == s) for s in (True, False))
            self.require(packed.edges, batch, holds, f"a document begins by {yes}, but not by {no}")
        self.edges += int(batch.edges.sum())
        if self.facts.eos_id is not None and batch.edges.any():
            self._inspect_eos(batch, self.facts.eos_id)
        if self.facts.objective == "clm" and batch.edges.any():
            self._inspect_labels(batch)

    def _inspect_eos(self, batch: Batch, eos_id: int) -> None:
        real, text = batch.real, batch.text[batch.real]
        if self.facts.shifts:  # a document's last token may be among its labels alone
            labels = batch.record.labels[real]
            text = np.where(batch.lasts[real] & (labels == eos_id), eos_id, text)
        ended = packed.after_eos(text, eos_id, self.newline)
        opens_with_eos = text == eos_id
        if self.facts.bos_id == eos_id:
            ended |= opens_with_eos
        judged = batch.edges[real] & (np.roll(_lengths(batch), 1) < self.longest)
        astray = judged & ~ended
        self.eos_inside += int(opens_with_eos.sum())
        self.judged, self.astray = self.judged + int(judged.sum()), self.astray + int(astray.sum())
        if not judged.any() or not self.eos_inside:
            return
        early = f"a document begins at the last one's EOS ({eos_id})"
        if self.facts.bos_id is None:
            early += ". If that is the start token too, declare bos_id"
        self.require(packed.edges, batch, ~(astray & opens_with_eos), early)
        late = astray & np.roll(opens_with_eos, 2)
        self.require(packed.edges, batch, ~late, "a document begins one token too late")
        if astray.any() and packed.edges not in self.first:
            complaint = f"a document begins, but the last one has no EOS ({eos_id})"
            self.first[packed.edges] = failure(batch, ~astray, complaint)

    def _inspect_labels(self, batch: Batch) -> None:
        predicted, scored = batch.predicted, batch.record.scored
        if self.facts.shifts:  # the label may be the document's own EOS, if that opens texts too
            predicted = predicted & (batch.text != self.facts.eos_id)
            scored = np.roll(scored, 1, axis=1)
        holds = packed.labels(predicted, batch.edges)
        self.scored += int((scored & batch.edges).sum())
        self.crossing += int((~holds).sum())
        self.tried.add(packed.labels)
        if not holds.all() and packed.labels not in self.first:
            complaint = "a document begins, and its first token is predicted from the last one"
            self.first[packed.labels] = failure(batch, holds, complaint)

    def untried(self, claim: Claim) -> str:
        if claim is packed.positions or not self.edges:
            return "No column, such as position_ids, says that the rows are packed."
        if claim is packed.labels:
            return 'It is about objective="clm".'
        if self.facts.eos_id is None:
            return "Declare eos_id, to hold the documents' edges against it."
        return "Only one column gives the edges, and no EOS shows where a document ends."

    def finding(self, claim: Claim) -> Finding:
        finding, first = super().finding(claim), self.first.get(claim)
        if finding.verdict.broken or first is None:
            return finding
        if claim is packed.labels:
            # A document's own last label may be the next one's first token by chance.
            count, wrong = self.crossing, self.crossing > self.scored / 2
        else:
            count = self.astray
            usually_ended = self.eos_inside >= self.judged / 2
            wrong = usually_ended and count >= _FEWEST_EDGES and count > self.judged / 2
        return first.plus(note=f"It is so at {count:,} edges.") if wrong else finding
