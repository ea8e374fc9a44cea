"""The start token: whether it opens each row, and only once."""

from collections import Counter

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.guesses import usual
from redkey_properties.batches.tallies.tally import Tally, failure
from redkey_properties.engine.findings import Finding, variant
from redkey_spec.claim import Claim
from redkey_spec.claims import stream

_REMAINDERS = 0.05  # of the windows may be short: the last of each text that was cut up


class StartTally(Tally):
    CLAIMS = (stream.start,)

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        self.longest = max((int(batch.real.sum(axis=1).max()) for batch in head), default=0)
        self.short_rows = 0
        self.starts_inside = False
        self.unopened: Finding | None = None  # the first row without the start token
        # If none is known, the token that could be it.
        self.opener = usual([batch.text[batch.firsts] for batch in head], least=3)
        if facts.tokenizer and self.opener not in facts.tokenizer.special_ids:
            self.opener = None
        self.counts: Counter[str] = Counter()
        self.doubled: Finding | None = None  # the first row that opens with it twice

    def inspect(self, batch: Batch) -> None:
        token = self.opener if self.facts.bos_id is None else self.facts.bos_id
        if token is None or (token == self.facts.pad_id and batch.record.keep is None):
            return  # it can't be told from padding
        if self.facts.bos_id is None:
            self._inspect_opener(batch, token)
        else:
            self._inspect_start(batch, token)

    def _inspect_opener(self, batch: Batch, token: int) -> None:
        text, firsts = batch.text[batch.real], batch.firsts[batch.real]
        _, once = stream.start(text, firsts, token)
        seconds = np.roll(firsts, 1) & ~firsts
        doubled, later = ~once & seconds, ~firsts & ~seconds
        self.counts.update(
            rows=int(firsts.sum()),
            doubled=int(doubled.sum()),
            later=int(later.sum()),
            later_hits=int((later & (text == token)).sum()),
            later_pairs=int((later & ~once).sum()),
        )
        if doubled.any() and not self.doubled:
            self.doubled = failure(batch, ~doubled, _twice(token))

    def _inspect_start(self, batch: Batch, bos_id: int) -> None:
        real = batch.real
        opened, once = stream.start(batch.text[real], batch.firsts[real], bos_id)
        if bos_id == self.facts.eos_id:  # then two may meet where texts were joined
            once |= ~np.roll(batch.firsts[real], 1) | real.all()
        self.require(stream.start, batch, once, _twice(bos_id))
        complaint = f"the text does not open with the start token ({bos_id})"
        self.require(stream.start, batch, opened | batch.row_firsts[real], complaint)
        if not opened.all() and not self.unopened:
            self.unopened = failure(batch, opened, complaint)
        self.short_rows += int((real.sum(axis=1) < self.longest).sum())
        self.starts_inside |= bool(((batch.text == bos_id) & real & ~batch.row_firsts).any())

    def untried(self, claim: Claim) -> str:
        if self.facts.bos_id is not None:
            return "The start token is the pad too. Record the attention_mask."
        if self.facts.tokenizer:
            return "The tokenizer adds no start token."
        return "No start token is doubled. Declare bos_id, if the rows should open with one."

    def finding(self, claim: Claim) -> Finding:
        counts = self.counts
        rows, doubled = counts["rows"], counts["doubled"]
        frequency = counts["later_hits"] / max(counts["later"], 1)
        doubling = stream.Doubling(rows, doubled, frequency, counts["later_pairs"])
        if self.doubled and doubling.is_of_a_start_token:
            return self.doubled.plus(
                note=f"{doubled:,} of {rows:,} rows open so. Do the template and the tokenizer "
                "each add it?"
            )
        if claim in self.failures or not self.unopened:
            return super().finding(claim)
        if self.starts_inside and self.short_rows <= 1 + _REMAINDERS * self.rows:
            return variant("concatenated", f"{self.held_on} The start token stands within rows.")
        return self.unopened


def _twice(token: int) -> str:
    return f"the start token ({token}) stands twice"
