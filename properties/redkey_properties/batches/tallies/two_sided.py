"""Batches of an encoder-decoder: corrupted spans, or pairs of source and target."""

from itertools import islice

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.records import ABSENT, real_tokens
from redkey_properties.batches.tallies.tally import FEWEST_ROWS, Tally, failure
from redkey_properties.data.returned import excerpt, first_broken
from redkey_properties.data.span_exact import decoder_input_failure
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_spec.claim import Claim
from redkey_spec.claims import seq2seq, span
from redkey_spec.facts import UNSCORED

_TO_ADD = {
    "padding": "Declare pad_id, if the targets are padded.",
    "eos": "Declare eos_id: the targets are too few to tell it.",
    "sentinels": "Declare sentinel_ids.",
    "decoder_input": "Record decoder_input_ids, unless the model makes them itself.",
}
_NO_END = "The targets end in no one token, so no EOS is scored. The model does not learn to stop."


class SpanTally(Tally):
    CLAIMS = span.output, span.eos, span.sentinels, span.decoder_input

    def inspect(self, batch: Batch) -> None:
        record = batch.record
        self.tried.add(span.output)
        facts, sentinels = self.facts, np.array(self.facts.sentinel_ids, np.int64)
        pad_id = None if facts.pad_id == facts.eos_id else facts.pad_id
        real = real_tokens(record.inputs, record.keep, pad_id)
        for row, labels in enumerate(record.labels):
            given = None if record.decoder_inputs is None else record.decoder_inputs[row]
            target = labels[(labels != UNSCORED) & (labels != pad_id)]
            example = span.Example(record.inputs[row, real[row]], target, sentinels, facts.eos_id)
            shown = {"source": example.source, "target": target}
            findings: dict[Claim, Finding | None] = {}
            if facts.eos_id is not None:
                # Texts are often packed with an EOS between them, so only the end is looked at.
                ends = islice(span.eos(example, example.source_ends), 1)
                findings[span.eos] = first_broken(ends, shown)
            cut_short = findings.get(span.eos) and len(target) == len(labels)
            if len(sentinels) and not cut_short:
                findings[span.sentinels] = first_broken(span.sentinels(example), shown)
            if given is not None:
                findings[span.decoder_input] = decoder_input_failure(given, target, None)
            self.tried |= findings.keys()
            for claim, finding in findings.items():
                if finding:
                    self.failures.setdefault(claim, finding.plus(note=f"In {batch.place(row)}."))

    def untried(self, claim: Claim) -> str:
        return _TO_ADD[claim.id.partition(".")[2]]

    def finding(self, claim: Claim) -> Finding:
        if claim is span.eos and self.facts.eos_id is None and self.rows >= FEWEST_ROWS:
            return failed(_NO_END)
        if claim is span.sentinels and len(self.facts.sentinel_ids) and claim not in self.tried:
            return inconclusive("Every target lacks its EOS, and may have been cut short.")
        return super().finding(claim)


class PairsTally(Tally):
    CLAIMS = seq2seq.output, seq2seq.padding, seq2seq.target, seq2seq.eos, seq2seq.decoder_input

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        # A target as long as the longest of the first ones may have been cut short.
        self.longest = max((int(b.record.scored.sum(axis=1).max()) for b in head), default=0)
        self.targets = self.cut_short = self.copies = 0
        self.copy: Finding | None = None  # the first target that is its source
        self.unended: Finding | None = None  # the first of those that has no EOS

    def inspect(self, batch: Batch) -> None:
        facts, record = self.facts, batch.record
        labels, lengths = record.labels, record.scored.sum(axis=1)
        self.tried.add(seq2seq.output)  # when the batch was read
        self.targets += int((lengths > 0).sum())
        self._inspect_copies(batch)
        if facts.pad_id is not None:
            holds = seq2seq.padding(labels, facts.pad_id, facts.eos_id)
            self.require(seq2seq.padding, batch, holds, f"padding ({facts.pad_id}) is scored")
        if record.keep is not None and (hidden := ~record.keep & (record.inputs != ABSENT)).any():
            holds = seq2seq.hides_only_padding(record.inputs, hidden, facts.pad_id)
            if not holds.all() and seq2seq.padding not in self.failures:
                row, column = np.argwhere(~holds)[0].tolist()
                rows = {"source": record.inputs[row], "mask": record.keep[row].astype(int)}
                place = f"At position {column} of {batch.place(row)}"
                message = f"{place}, the attention mask hides a token that is not padding."
                self.failures[seq2seq.padding] = failed(message, excerpt(rows, column))
            self.tried.add(seq2seq.padding)
        if facts.eos_id is not None:
            last = record.scored & (record.scored.cumsum(axis=1) == lengths[:, None])
            unended = last & ~seq2seq.eos(labels, facts.eos_id)[:, None]
            long = (lengths >= self.longest)[:, None]
            complaint = f"the target ends without a scored EOS ({facts.eos_id})"
            self.require(seq2seq.eos, batch, ~unended | long, complaint)
            self.cut_short += int((unended & long).sum())
            if unended.any() and not self.unended:
                self.unended = failure(batch, ~unended, complaint)
        if record.decoder_inputs is not None:
            holds = seq2seq.decoder_input(record.decoder_inputs, labels)
            complaint = "the decoder's input is not the label before it"
            self.require(seq2seq.decoder_input, batch, holds, complaint)

    def _inspect_copies(self, batch: Batch) -> None:
        record = batch.record
        for row in np.flatnonzero(record.scored.any(axis=1)).tolist():
            source = record.inputs[row, batch.real[row]]
            target = record.labels[row, record.scored[row]]
            if seq2seq.is_copy(source, target):
                self.copies += 1
                self.copy = self.copy or failed(
                    f"In {batch.place(row)}, the target is a copy of the source.",
                    excerpt({"source": source, "target": target}),
                )

    def _target(self) -> Finding:
        if self.targets < FEWEST_ROWS // 2:
            return inconclusive(f"Only {self.targets} of the rows have a label.")
        found = f"Of {self.targets:,} targets, {self.copies:,} copy their source."
        if seq2seq.target(self.targets, self.copies) or not self.copy:
            return passed(found)
        return self.copy.plus(note=f"{found} Were the labels taken from the wrong column?")

    def untried(self, claim: Claim) -> str:
        return _TO_ADD[claim.id.partition(".")[2]]

    def finding(self, claim: Claim) -> Finding:
        if claim is not seq2seq.output and not self.targets:
            return inconclusive("No label is scored.")
        if claim is seq2seq.target:
            return self._target()
        if claim is seq2seq.eos and self.facts.eos_id is None and self.targets >= FEWEST_ROWS:
            return failed(_NO_END)
        if claim is seq2seq.eos and self.unended and self.cut_short > self.targets / 2:
            return self.unended.plus(note="Most targets do. Are they cut after EOS is added?")
        return super().finding(claim)
