"""All that is kept of a stream of batches: counts, and the first breach of each claim."""

from collections import Counter

import numpy as np

from redkey_impl.objectives import Flags
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed, skipped
from redkey_properties.engine.statistics import judge
from redkey_properties.probes.data.batches.facts import real_tokens
from redkey_properties.probes.data.batches.records import ABSENT, Record
from redkey_properties.probes.data.clm import MOSTLY, shift_found
from redkey_properties.probes.data.counts import Counts
from redkey_properties.probes.data.mlm_hiding import branch_of, branch_shares
from redkey_properties.probes.data.mlm_selection import (
    rate_beside_specials,
    rough_rate,
    selection_rate,
)
from redkey_properties.probes.data.repeats import Repeats
from redkey_properties.probes.data.returned import excerpt, same_shape
from redkey_properties.probes.data.span_layout import (
    Layout,
    decoder_input_rule,
    eos_rule,
    sentinel_rule,
)
from redkey_spec.claim import Claim
from redkey_spec.claims import clm, mlm, span
from redkey_spec.subjects.data import UNSCORED, Batches

# Repeated masks are not draws of their own. A stream of them counts for no more selected tokens
# than a usual batch has, which still shows a gross deviation.
_PICKS_OF_A_BATCH = 600


class Tally:
    CLAIMS: tuple[Claim, ...] = ()  # the first is about the output's form

    def __init__(self, facts: Batches) -> None:
        self.facts = facts
        self.batches = self.rows = self.tokens = 0
        self.breaches: dict[Claim, Finding] = {}
        self.tried = {self.CLAIMS[0]}

    def add(self, record: Record) -> None:
        self.inspect(record)
        self.batches += 1
        self.rows += len(record.inputs)
        self.tokens += int((record.inputs != ABSENT).sum())

    def inspect(self, record: Record) -> None:
        raise NotImplementedError

    def forbid(self, claim: Claim, record: Record, wrong: Flags, complaint: str) -> None:
        self.tried.add(claim)
        if claim not in self.breaches and wrong.any():
            row, column = np.argwhere(wrong)[0]
            shown = {"inputs": record.inputs[row], "labels": record.labels[row]}
            message = f"At position {column} of {self.place(row)}, {complaint}."
            self.breaches[claim] = failed(message, excerpt(shown, column))

    def place(self, row: int) -> str:
        return f"row {self.rows + row + 1:,} (counted from 1 over all batches)"

    def finding(self, claim: Claim) -> Finding:
        if claim not in self.tried:
            return skipped(f"Declare {_NEEDS[claim]}.")
        held = passed(f"Held on {self.tokens:,} tokens in {self.rows:,} rows.")
        return self.breaches.get(claim, held)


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
        self.repeats = Repeats()
        self.counts: list[Counts] = []
        self.branches = np.zeros(3, np.int64)
        self.highest = 0

    def inspect(self, record: Record) -> None:
        same_shape(inputs=record.inputs, labels=record.labels)
        mask_id, selected, originals = self.facts.mask_id, record.scored, record.originals
        real = real_tokens(originals, record.keep, self.facts.pad_id)
        eligible = real & ~np.isin(originals, self.specials)
        if self.specials or record.keep is not None:
            complaint = "a special token or padding is selected"
            self.forbid(mlm.specials, record, selected & ~eligible, complaint)
        selected = selected & eligible
        if mask_id is not None:
            lost = real & (originals == mask_id)
            self.forbid(mlm.labels, record, lost, "a mask token has no label, or itself as one")
            # The pieces of a word may share their branch, so a run of them counts once.
            follows = self.facts.whole_words & np.roll(selected, 1, axis=1)
            at = selected & ~follows
            branch = branch_of(originals[at], record.inputs[at], mask_id)
            self.branches += np.bincount(branch, minlength=3)
            self.tried.add(mlm.split)
        self.highest = max(self.highest, int(originals.max()))
        self.repeats.add(eligible, selected, f"batch {self.batches + 1:,}")
        text = eligible.any(axis=1)
        self.counts.append(Counts.in_batch(real[text], eligible[text], selected[text]))
        if len(self.counts) > 200:
            self.counts = [Counts.merged(self.counts)]

    def finding(self, claim: Claim) -> Finding:
        if claim is mlm.independent:
            return self.repeats.finding()
        if mlm.labels in self.breaches and mlm.labels.id in claim.despite:
            return inconclusive("With wrong labels, the original text is not known.")
        if claim is mlm.rate:
            return self._rate(Counts.merged(self.counts))
        if claim is mlm.split and claim in self.tried:
            choices = max((self.facts.vocab_size or self.highest) // 2, 2)
            shares = branch_shares(self.branches, self.facts.split, choices)
            part = self._independent_part(self.branches.sum())
            return judge([share.thinned(part) for share in shares], needed=0.1)
        return super().finding(claim)

    def _independent_part(self, picks: float) -> float:
        """The part of the sample that may be taken for draws of their own."""
        if not self.repeats.finding().verdict.broken:
            return 1
        return min(self.repeats.fresh_share, _PICKS_OF_A_BATCH / max(picks, 1))

    def _rate(self, counts: Counts) -> Finding:
        if not counts.total(counts.eligible):
            return inconclusive("There is no ordinary token.")
        part = self._independent_part(counts.total(counts.selected))
        if part < 1 or self.facts.whole_words:
            return judge([rough_rate(self.facts, counts).thinned(part)], needed=self.facts.rate / 2)
        if mlm.specials in self.breaches:
            return rate_beside_specials(self.facts, counts)
        return selection_rate(self.facts, counts, spared=0.01)  # such as the unknown token


class NextTokenTally(Tally):
    CLAIMS = clm.output, clm.shift, clm.eos, clm.padding

    def __init__(self, facts: Batches) -> None:
        super().__init__(facts)
        self.steps: int | None = None if facts.shifts is None else int(facts.shifts)
        self.agreement: Counter[int] = Counter()
        self.scored = 0

    def inspect(self, record: Record) -> None:
        same_shape(inputs=record.inputs, labels=record.labels)
        facts, inputs, labels, scored = self.facts, record.inputs, record.labels, record.scored
        real = real_tokens(inputs, record.keep, facts.pad_id)
        if record.keep is None and facts.eos_id in (None, facts.pad_id):
            real |= _moved(real, -1) & (inputs != ABSENT)  # the first pad may be a real EOS
        self.scored += int((scored & real).sum())
        for steps in 0, 1, 2, -1:
            self.agreement[steps] += (scored & real & (labels == _moved(inputs, steps))).sum()
        if self.steps is None and scored.any():
            self.steps = int(self.agreement[1] + self.agreement[2] > self.agreement[0])
        steps = self.steps or 0
        target, comparable = _moved(inputs, steps), _moved(real, steps)
        # A row's last token, or a packed document's, may have been cut from the inputs.
        cut = (steps == 1) & ((labels == facts.eos_id) | (target == facts.pad_id))
        wrong = scored & comparable & (labels != target) & ~cut
        self.forbid(clm.shift, record, wrong, f"the label is not the input {_AT[steps]}")

        if facts.pad_id is not None or record.keep is not None:
            outside = ~real & ~comparable
            self.forbid(clm.padding, record, scored & outside, "padding is scored")
        # Where an attention mask covers a pad, that pad is a real EOS.
        end = facts.eos_id if facts.eos_id is not None or record.keep is None else facts.pad_id
        ends = comparable & (target == end) & _moved(scored & (labels != end), -1)
        if end is not None and ends.any():
            self.forbid(clm.eos, record, ends & ~scored, f"the real EOS ({end}) is not scored")

    def finding(self, claim: Claim) -> Finding:
        finding = super().finding(claim)
        if clm.shift in self.breaches and clm.shift.id in claim.despite:
            return inconclusive("With a wrong shift, it is not known which token a label is for.")
        if claim is not clm.shift:
            return finding
        if self.steps is None:
            return failed("No label is scored.")
        [(steps, agreeing)] = self.agreement.most_common(1)
        found = shift_found(steps, self.facts.shifts if steps != self.steps else None)
        if finding.verdict.held:
            duty = "must not" if steps else "must"
            return passed(f"{finding.message} {found} The loss {duty} shift them.")
        explains = steps != self.steps and agreeing > MOSTLY * self.scored
        return finding.plus(note=found) if explains else finding


_AT = "at that position", "at the next position"


def _moved(values: np.ndarray, steps: int) -> np.ndarray:
    """At each position, the value `steps` later; False or ABSENT beyond the ends."""
    filler = False if values.dtype == bool else ABSENT
    padded = np.pad(values, ((0, 0), (2, 2)), constant_values=filler)
    return padded[:, 2 + steps :][:, : values.shape[1]]


class SpanTally(Tally):
    CLAIMS = span.output, span.eos, span.sentinels, span.decoder_input

    def inspect(self, record: Record) -> None:
        facts, sentinels = self.facts, np.array(self.facts.sentinel_ids, np.int64)
        pad_id = None if facts.pad_id == facts.eos_id else facts.pad_id
        real = real_tokens(record.inputs, record.keep, pad_id)
        for row, labels in enumerate(record.labels):
            given = None if record.decoder_inputs is None else record.decoder_inputs[row]
            target = labels[(labels != UNSCORED) & (labels != pad_id)]
            example = Layout(record.inputs[row, real[row]], target, given, sentinels, facts.eos_id)
            findings = {}
            if facts.eos_id is not None:
                # Texts are often packed with an EOS between them, so only the end is looked at.
                end = Layout(target[:0], target[-1:], None, sentinels, facts.eos_id)
                findings[span.eos] = eos_rule(end) and eos_rule(example)
            cut_short = findings.get(span.eos) and len(target) == len(labels)
            if len(sentinels) and not cut_short:
                findings[span.sentinels] = sentinel_rule(example)
            if given is not None:
                findings[span.decoder_input] = decoder_input_rule(example, None)
            self.tried |= findings.keys()
            for claim, finding in findings.items():
                if finding:
                    self.breaches.setdefault(claim, finding.plus(note=f"In {self.place(row)}."))

    def finding(self, claim: Claim) -> Finding:
        if claim is span.sentinels and len(self.facts.sentinel_ids) and claim not in self.tried:
            return inconclusive("Every target lacks its EOS, and may have been cut short.")
        return super().finding(claim)


TALLIES: dict[str | None, type[Tally]] = {
    "mlm": MaskedTally,
    "clm": NextTokenTally,
    "span": SpanTally,
}
