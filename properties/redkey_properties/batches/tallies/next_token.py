"""Batches of a model that predicts the next token."""

from collections import Counter

import numpy as np

from redkey_properties.batches.batch import Batch, after
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.tallies.tally import FEWEST_ROWS, Tally, failure
from redkey_properties.data.clm import MOSTLY, shift_found
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed, skipped
from redkey_spec.claim import Claim
from redkey_spec.claims import clm
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids
from redkey_spec.tokens import ahead

_MOST_ENDS = 1000  # rows, by which to tell if windows wrap around
_TRANSFORMERS = {"inputs": "input_ids", "labels": "labels"}


class NextTokenTally(Tally):
    CLAIMS = clm.output, clm.shift, clm.eos, clm.padding, clm.no_wrap

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        self.shifts = bool(facts.shifts)
        # transformers' models take these columns, and shift the labels themselves.
        self.shifted_again = facts.guessed.get("shifts") and any(
            _TRANSFORMERS.items() <= batch.record.names.items() for batch in head
        )
        self.has_shift_labels = any("shift_labels" in b.record.names.values() for b in head)
        self.agreement: Counter[int] = Counter()
        self.scored = 0
        self.ended = 0  # documents that are scored to their end, which comes before their row's
        self.eos_scored = False
        self.ends = np.zeros((0, 2), np.int64)  # of the latest rows: first input and last label
        self.wrapped: Finding | None = None  # the first row whose last label is its first input

    def inspect(self, batch: Batch) -> None:
        facts, record, shifts = self.facts, batch.record, self.shifts
        inputs, labels, scored = record.inputs, record.labels, record.scored
        width = inputs.shape[1]
        ids = inputs.clip(0)  # none ABSENT
        if not (record.aligned and clm.output(ids, labels, facts.vocab_size, UNSCORED)):
            batch.reject_lengths()
        self.tried.add(clm.output)
        real, text = batch.real, np.where(batch.real, inputs, UNSCORED)
        self.scored += int((scored & real).sum())
        for steps in 0, 1, 2, -1:
            self.agreement[steps] += (scored & real & (labels == ahead(inputs, steps, width))).sum()

        # Any label may be left out, as a prompt's are. A row's last token, or a packed
        # document's, may have been cut from the inputs.
        cut = (labels == facts.eos_id) | (ahead(inputs, 1, width) == facts.pad_id) | batch.lasts
        holds = clm.shift(text, labels, shifts) | ~scored | (cut & shifts)
        where = "the next position" if shifts else "that position"
        self.require(clm.shift, batch, holds, f"the label is not the input at {where}")
        if facts.pad_id is not None or record.keep is not None or record.edges:
            holds = clm.padding(text, labels, shifts) | real
            self.require(clm.padding, batch, holds, "padding is scored")
        self._inspect_eos(batch, text)
        if shifts:
            self._inspect_ends(batch)

    def _inspect_eos(self, batch: Batch, text: Ids) -> None:
        facts, record, shifts = self.facts, batch.record, self.shifts
        labels, scored, width = record.labels, record.scored, text.shape[1]
        # Where an attention mask covers a pad, that pad is a real EOS.
        end = facts.eos_id if facts.eos_id is not None or record.keep is None else facts.pad_id
        self.eos_scored |= bool((labels == end).any())
        early = batch.lasts & (scored | batch.predicted)
        self.ended += int(early[:, :-1].sum())
        # Without a mask, what ends a row is padding if the row has scored an EOS before.
        padding = (
            batch.final_run & (labels == end).any(axis=1, keepdims=True) & (record.keep is None)
        )
        text = np.where(padding | batch.firsts, UNSCORED, text)
        due = (ahead(text, shifts, width) == end) & after(scored & (labels != end))
        if end is not None and (due.any() or self.eos_scored):
            holds = clm.eos(text, labels, shifts, end) | ~due | scored
            self.require(clm.eos, batch, holds, f"the real EOS ({end}) is not scored")

    def _inspect_ends(self, batch: Batch) -> None:
        record = batch.record
        rows, slots = np.arange(len(batch.text)), np.arange(batch.text.shape[1])
        first, last = batch.real.argmax(axis=1), (batch.real * slots).argmax(axis=1)
        ends = np.c_[record.inputs[rows, first], record.labels[rows, last]]
        # One id may both open and close a text.
        telling = (last > first) & (ends[:, 1] != UNSCORED) & (ends[:, 0] != self.facts.eos_id)
        self.ends = np.r_[self.ends, ends[telling]][-_MOST_ENDS:]
        wraps = (telling & (ends[:, 0] == ends[:, 1]))[:, None] & (slots == last[:, None])
        if wraps.any() and not self.wrapped:
            self.wrapped = failure(batch, ~wraps, "the last label is the row's first input")

    def untried(self, claim: Claim) -> str:
        if claim is clm.padding:
            return "Declare pad_id, or record the attention_mask, if the rows are padded."
        if self.facts.eos_id is None:
            return "Declare eos_id, if the rows hold one."
        return f"No scored text ends in EOS ({self.facts.eos_id})."

    def finding(self, claim: Claim) -> Finding:
        if clm.shift in self.failures and clm.shift.id in claim.despite:
            return inconclusive("With a wrong shift, it is not known which token a label is for.")
        if claim is not clm.output and not self.scored and claim not in self.failures:
            return inconclusive("No label is scored.")
        if claim is clm.no_wrap:
            return self._no_wrap()
        if claim is clm.eos and claim not in self.tried and self._never_ends():
            return failed(
                f"{self.ended:,} texts are scored to their end, but EOS ({self.facts.eos_id}) is "
                "never a label. The model does not learn to stop."
            )
        return self._shift() if claim is clm.shift else super().finding(claim)

    def _never_ends(self) -> bool:
        """A chat may end its turns with another token, which `chat.replies` asks for."""
        facts = self.facts
        chat = facts.reply or (facts.tokenizer and facts.tokenizer.has_template)
        return facts.eos_id is not None and not chat and self.ended >= FEWEST_ROWS

    def _shift(self) -> Finding:
        finding = super().finding(clm.shift)
        [(steps, agreeing)] = self.agreement.most_common(1)
        contradicted = steps != self.shifts and "shifts" not in self.facts.guessed
        found = shift_found(steps, self.shifts if contradicted else None)
        if self.has_shift_labels:
            found = f"{shift_found(steps, None)} They are `shift_labels`, which no loss shifts."
        if finding.verdict.held and self.shifted_again:
            return failed(
                f"{found} But the columns are transformers', input_ids and labels, and its models "
                "would shift them again.",
                notes=["If your loss does not shift them, declare shifts=True."],
            )
        if finding.verdict.held:
            duty = "must not" if steps else "must"
            return passed(f"{finding.message} {found} The loss {duty} shift them.")
        explains = steps != self.shifts and agreeing > MOSTLY * self.scored
        return finding.plus(note=found) if explains else finding

    def _no_wrap(self) -> Finding:
        if not self.shifts:
            return skipped("The labels are not shifted, so none lies beyond its window.")
        if len(self.ends) < FEWEST_ROWS // 2:
            return skipped("Too few rows end in a label that could be their first input.")
        firsts, lasts = self.ends.T
        equal = firsts == lasts
        found = f"The last label is the first input in {equal.sum():,} of {len(equal):,} rows."
        if clm.no_wrap(firsts, lasts) or not self.wrapped:
            return passed(found)
        if self.facts.eos_id is None and not np.ptp(firsts[equal]):
            token = firsts[equal][0]
            return inconclusive(f"{found} It is always {token}, which may be EOS. Declare eos_id.")
        return self.wrapped.plus(note=f"{found} Rolling the inputs by one does that.")
