"""Batches of a masked model."""

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.records import ABSENT
from redkey_properties.batches.tallies.tally import Tally
from redkey_properties.data.counts import Histogram
from redkey_properties.data.mlm_selection import (
    rate_beside_specials,
    rough_rate,
    selection_rate,
)
from redkey_properties.data.repeats import Repeats
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_properties.engine.statistics import judge, pooled
from redkey_spec.claim import Claim
from redkey_spec.claims import mlm
from redkey_spec.facts import UNSCORED

# Repeated masks are not draws of their own. A stream of them counts for no more selected tokens
# than a usual batch has, which still shows a gross deviation.
_SELECTED_IN_A_BATCH = 600
_UNDECLARED = 0.01  # of the tokens may be special without our knowing, as the unknown token is
_FEWEST_SELECTED = 30  # for most of them to stay unchanged by no chance
_UNMERGED = 200  # batches' histograms


class MaskedTally(Tally):
    CLAIMS = mlm.output, mlm.labels, mlm.hidden, mlm.specials, mlm.independent, mlm.rate, mlm.split

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        specials = facts.cls_id, facts.sep_id, facts.pad_id, facts.eos_id, *facts.special_ids
        self.specials = [token for token in specials if token is not None]
        self.repeats = Repeats(mlm.independent)
        self.counts: list[Histogram] = []
        self.branches = np.zeros(3, np.int64)
        self.highest = self.selected = self.unchanged = 0

    def inspect(self, batch: Batch) -> None:
        record = batch.record
        inputs, labels, ids = record.inputs, record.labels, record.inputs.clip(0)  # none ABSENT
        if not (record.aligned and mlm.output(ids, ids, labels, self.facts.vocab_size, UNSCORED)):
            batch.reject_lengths()
        mask_id, selected, originals = self.facts.mask_id, record.scored, record.originals
        self.tried.add(mlm.output)
        real = batch.real
        eligible = real & ~np.isin(originals, self.specials)
        if self.specials or record.keep is not None:
            complaint = "a special token or padding is selected"
            spared = mlm.specials(originals, inputs, labels, eligible)
            self.require(mlm.specials, batch, spared, complaint)
        selected = selected & eligible
        self.selected += int(selected.sum())
        self.unchanged += int((selected & (inputs == labels)).sum())
        if mask_id is not None:
            # The text is not known, but it held no mask token.
            text = np.where(real & (originals == mask_id), ABSENT, originals)
            holds = mlm.labels(text, labels) & mlm.untouched(text, inputs, labels)
            self.require(mlm.labels, batch, holds, "a mask token has no label, or itself as one")
            # The pieces of a word may share their branch, so a run of them counts once.
            follows = self.facts.whole_words & np.roll(selected, 1, axis=1)
            at = selected & ~follows
            self.branches += mlm.branches(originals[at], inputs[at], mask_id).sum(axis=1)
            self.tried.add(mlm.split)
        self.highest = max(self.highest, int(originals.max()))
        self.repeats.add(eligible, selected, record.origin.place())
        rows = eligible.any(axis=1)
        self.counts.append(Histogram.in_batch(real[rows], eligible[rows], selected[rows]))
        if len(self.counts) > _UNMERGED:
            self.counts = [Histogram.merged(self.counts)]

    def untried(self, claim: Claim) -> str:
        if claim is mlm.specials:
            return "Declare cls_id, sep_id or pad_id."
        return "Declare mask_id: no token usually stands in for the labels."

    def finding(self, claim: Claim) -> Finding:
        if claim is mlm.independent:
            return self.repeats.finding()
        if mlm.labels in self.failures and mlm.labels.id in claim.despite:
            return inconclusive("With wrong labels, the original text is not known.")
        if claim is mlm.hidden:
            return self._hidden()
        if claim is mlm.rate:
            return self._rate(Histogram.merged(self.counts))
        if claim is mlm.split and claim in self.tried:
            choices = max((self.facts.vocab_size or self.highest) // 2, 2)
            shares = mlm.split(self.branches, self.facts.split, choices)
            part = self._independent_part(self.branches.sum())
            return judge([pooled(share).thinned(part) for share in shares], needed=0.1)
        return super().finding(claim)

    def _hidden(self) -> Finding:
        if self.selected < _FEWEST_SELECTED:
            return inconclusive(f"Only {self.selected} tokens are selected.")
        found = f"Of {self.selected:,} selected tokens, {self.unchanged:,} stand in the input."
        if mlm.hidden(self.selected, self.unchanged, self.facts.split):
            return passed(found)
        return failed(f"{found} The model learns to copy them.")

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
