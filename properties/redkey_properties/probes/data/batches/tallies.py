"""All that is kept of a stream of batches: counts, and the first failure of each claim."""

from collections import Counter
from itertools import islice

import numpy as np

from redkey_properties.engine.findings import Finding, failed, inconclusive, passed, skipped
from redkey_properties.engine.statistics import judge, pooled
from redkey_properties.probes.data.batches.facts import real_tokens
from redkey_properties.probes.data.batches.records import ABSENT, Record
from redkey_properties.probes.data.clm import MOSTLY, shift_found
from redkey_properties.probes.data.counts import Histogram
from redkey_properties.probes.data.mlm_selection import (
    rate_beside_specials,
    rough_rate,
    selection_rate,
)
from redkey_properties.probes.data.repeats import Repeats
from redkey_properties.probes.data.returned import differ_in_shape, excerpt, first_broken
from redkey_properties.probes.data.span_exact import decoder_input_failure
from redkey_spec.claim import Claim
from redkey_spec.claims import clm, mlm, span
from redkey_spec.inputs import Mask
from redkey_spec.subjects.batches import Batches
from redkey_spec.subjects.data import UNSCORED
from redkey_spec.tokens import ahead

# Repeated masks are not draws of their own. A stream of them counts for no more selected tokens
# than a usual batch has, which still shows a gross deviation.
_SELECTED_IN_A_BATCH = 600
_UNDECLARED = 0.01  # of the tokens may be special without our knowing, as the unknown token is
_UNMERGED = 200  # batches' histograms


class Tally:
    CLAIMS: tuple[Claim, ...] = ()  # the first is about the output's form

    def __init__(self, facts: Batches) -> None:
        self.facts = facts
        self.batches = self.rows = self.tokens = 0
        self.failures: dict[Claim, Finding] = {}
        self.tried = {self.CLAIMS[0]}

    def add(self, record: Record) -> None:
        self.inspect(record)
        self.batches += 1
        self.rows += len(record.inputs)
        self.tokens += int((record.inputs != ABSENT).sum())

    def inspect(self, record: Record) -> None:
        raise NotImplementedError

    def require(self, claim: Claim, record: Record, holds: Mask, complaint: str) -> None:
        self.tried.add(claim)
        if claim not in self.failures and not holds.all():
            row, column = np.argwhere(~holds)[0]
            shown = {"inputs": record.inputs[row], "labels": record.labels[row]}
            message = f"At position {column} of {self.place(row)}, {complaint}."
            self.failures[claim] = failed(message, excerpt(shown, column))

    def place(self, row: int) -> str:
        return f"row {self.rows + row + 1:,} (counted from 1 over all batches)"

    def finding(self, claim: Claim) -> Finding:
        if claim not in self.tried:
            return skipped(f"Declare {_NEEDS[claim]}.")
        held = passed(f"Held on {self.tokens:,} tokens in {self.rows:,} rows.")
        return self.failures.get(claim, held)


_NEEDS: dict[Claim, str] = {
    mlm.labels: "mask_id: no token usually stands in for the labels",
    mlm.split: "mask_id: no token usually stands in for the labels",
    mlm.specials: "cls_id, sep_id or pad_id",
    clm.eos: "eos_id, if the rows hold one",
    clm.padding: "pad_id, or record the attention_mask, if the rows are padded",
    span.eos: "eos_id: the targets end in no one token",
    span.sentinels: "sentinel_ids",
    span.decoder_input: "nothing, but record decoder_input_ids",
}


class MaskedTally(Tally):
    CLAIMS = mlm.output, mlm.labels, mlm.specials, mlm.independent, mlm.rate, mlm.split

    def __init__(self, facts: Batches) -> None:
        super().__init__(facts)
        specials = facts.cls_id, facts.sep_id, facts.pad_id, facts.eos_id, *facts.special_ids
        self.specials = [token for token in specials if token is not None]
        self.repeats = Repeats(mlm.independent)
        self.counts: list[Histogram] = []
        self.branches = np.zeros(3, np.int64)
        self.highest = 0

    def inspect(self, record: Record) -> None:
        inputs, labels, ids = record.inputs, record.labels, record.inputs.clip(0)  # none ABSENT
        if not mlm.output(ids, ids, labels, self.facts.vocab_size, UNSCORED):
            differ_in_shape(inputs=inputs, labels=labels)
        mask_id, selected, originals = self.facts.mask_id, record.scored, record.originals
        real = real_tokens(originals, record.keep, self.facts.pad_id)
        eligible = real & ~np.isin(originals, self.specials)
        if self.specials or record.keep is not None:
            complaint = "a special token or padding is selected"
            spared = mlm.specials(originals, inputs, labels, eligible)
            self.require(mlm.specials, record, spared, complaint)
        selected = selected & eligible
        if mask_id is not None:
            # The text is not known, but it held no mask token.
            text = np.where(real & (originals == mask_id), ABSENT, originals)
            holds = mlm.labels(text, labels) & mlm.untouched(text, inputs, labels)
            self.require(mlm.labels, record, holds, "a mask token has no label, or itself as one")
            # The pieces of a word may share their branch, so a run of them counts once.
            follows = self.facts.whole_words & np.roll(selected, 1, axis=1)
            at = selected & ~follows
            self.branches += mlm.branches(originals[at], inputs[at], mask_id).sum(axis=1)
            self.tried.add(mlm.split)
        self.highest = max(self.highest, int(originals.max()))
        self.repeats.add(eligible, selected, f"batch {self.batches + 1:,}")
        rows = eligible.any(axis=1)
        self.counts.append(Histogram.in_batch(real[rows], eligible[rows], selected[rows]))
        if len(self.counts) > _UNMERGED:
            self.counts = [Histogram.merged(self.counts)]

    def finding(self, claim: Claim) -> Finding:
        if claim is mlm.independent:
            return self.repeats.finding()
        if mlm.labels in self.failures and mlm.labels.id in claim.despite:
            return inconclusive("With wrong labels, the original text is not known.")
        if claim is mlm.rate:
            return self._rate(Histogram.merged(self.counts))
        if claim is mlm.split and claim in self.tried:
            choices = max((self.facts.vocab_size or self.highest) // 2, 2)
            shares = mlm.split(self.branches, self.facts.split, choices)
            part = self._independent_part(self.branches.sum())
            return judge([pooled(share).thinned(part) for share in shares], needed=0.1)
        return super().finding(claim)

    def _independent_part(self, selected: float) -> float:
        """The part of the sample that may be taken for draws of their own."""
        if not self.repeats.finding().verdict.broken:
            return 1
        return min(self.repeats.fresh_share, _SELECTED_IN_A_BATCH / max(selected, 1))

    def _rate(self, counts: Histogram) -> Finding:
        if not counts.total(counts.eligible):
            return inconclusive("There is no ordinary token.")
        part = self._independent_part(counts.total(counts.selected))
        if part < 1 or self.facts.whole_words:
            return judge([rough_rate(self.facts, counts).thinned(part)], needed=self.facts.rate / 2)
        if mlm.specials in self.failures:
            return rate_beside_specials(self.facts, counts)
        return selection_rate(self.facts, counts, spared=_UNDECLARED)


class NextTokenTally(Tally):
    CLAIMS = clm.output, clm.shift, clm.eos, clm.padding

    def __init__(self, facts: Batches) -> None:
        super().__init__(facts)
        self.shifts = facts.shifts
        self.agreement: Counter[int] = Counter()
        self.scored = 0

    def inspect(self, record: Record) -> None:
        facts, inputs, labels, scored = self.facts, record.inputs, record.labels, record.scored
        if not clm.output(inputs.clip(0), labels, facts.vocab_size, UNSCORED):  # none ABSENT
            differ_in_shape(inputs=inputs, labels=labels)
        real, width = real_tokens(inputs, record.keep, facts.pad_id), inputs.shape[1]
        if record.keep is None and facts.eos_id in (None, facts.pad_id):
            real |= _after(real) & (inputs != ABSENT)  # the first pad may be a real EOS
        self.scored += int((scored & real).sum())
        for steps in 0, 1, 2, -1:
            self.agreement[steps] += (scored & real & (labels == ahead(inputs, steps, width))).sum()
        if self.shifts is None and scored.any():
            self.shifts = bool(self.agreement[1] + self.agreement[2] > self.agreement[0])
        shifts, text = bool(self.shifts), np.where(real, inputs, UNSCORED)

        # Any label may be left out, as a prompt's are. A row's last token, or a packed
        # document's, may have been cut from the inputs.
        cut = shifts & ((labels == facts.eos_id) | (ahead(inputs, 1, width) == facts.pad_id))
        holds = clm.shift(text, labels, shifts) | ~scored | cut
        where = "the next position" if shifts else "that position"
        self.require(clm.shift, record, holds, f"the label is not the input at {where}")
        if facts.pad_id is not None or record.keep is not None:
            holds = clm.padding(text, labels, shifts) | real
            self.require(clm.padding, record, holds, "padding is scored")

        # Where an attention mask covers a pad, that pad is a real EOS.
        end = facts.eos_id if facts.eos_id is not None or record.keep is None else facts.pad_id
        due = (ahead(text, shifts, width) == end) & _after(scored & (labels != end))
        if end is not None and due.any():
            holds = clm.eos(text, labels, shifts, end) | ~due | scored
            self.require(clm.eos, record, holds, f"the real EOS ({end}) is not scored")

    def finding(self, claim: Claim) -> Finding:
        finding = super().finding(claim)
        if clm.shift in self.failures and clm.shift.id in claim.despite:
            return inconclusive("With a wrong shift, it is not known which token a label is for.")
        if claim is not clm.shift:
            return finding
        if self.shifts is None:
            return failed("No label is scored.")
        [(steps, agreeing)] = self.agreement.most_common(1)
        found = shift_found(steps, self.facts.shifts if steps != self.shifts else None)
        if finding.verdict.held:
            duty = "must not" if steps else "must"
            return passed(f"{finding.message} {found} The loss {duty} shift them.")
        explains = steps != self.shifts and agreeing > MOSTLY * self.scored
        return finding.plus(note=found) if explains else finding


def _after(marked: Mask) -> Mask:
    """The positions just after the marked ones."""
    return np.pad(marked[:, :-1], ((0, 0), (1, 0)))


class SpanTally(Tally):
    CLAIMS = span.output, span.eos, span.sentinels, span.decoder_input

    def inspect(self, record: Record) -> None:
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
                    self.failures.setdefault(claim, finding.plus(note=f"In {self.place(row)}."))

    def finding(self, claim: Claim) -> Finding:
        if claim is span.sentinels and len(self.facts.sentinel_ids) and claim not in self.tried:
            return inconclusive("Every target lacks its EOS, and may have been cut short.")
        return super().finding(claim)


TALLIES: dict[str | None, type[Tally]] = {
    "mlm": MaskedTally,
    "clm": NextTokenTally,
    "span": SpanTally,
}
