"""Of how the rows open."""

from collections import Counter
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.guesses import usual
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, passed, skipped, variant


def tells_from_padding(batch: Batch, token: int | None) -> bool:
    return token is not None and (token != batch.facts.pad_id or batch.record.keep is not None)


class Openings(Totals):
    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        head, tokenizer = source.sample, self.facts.tokenizer
        self._longest = max((int(batch.real.sum(axis=1).max()) for batch in head), default=0)
        self.token = self.facts.bos_id
        if self.token is None:  # then the one that could be the start token
            opener = usual([batch.text[batch.firsts] for batch in head], least=3)
            self.token = None if tokenizer and opener not in tokenizer.special_ids else opener
        self.counts: Counter[str] = Counter()

    def add(self, batch: Batch) -> None:
        if not tells_from_padding(batch, self.token):
            return
        if self.facts.bos_id is None:
            self._add_pairs(batch)
            return
        opens, firsts = batch.text == self.token, batch.row_firsts
        self.counts.update(
            rows=len(opens),
            unopened=int((firsts & ~opens).sum()),
            short=int((batch.real.sum(axis=1) < self._longest).sum()),
            inside=int((opens & batch.real & ~firsts).sum()),
        )
        self.keep_first(batch, (firsts & ~opens)[batch.real])

    def _add_pairs(self, batch: Batch) -> None:
        hits, firsts = batch.text[batch.real] == self.token, batch.firsts[batch.real]
        pairs, seconds = hits & np.roll(hits, 1) & ~firsts, np.roll(firsts, 1) & ~firsts
        later = ~firsts & ~seconds
        self.counts.update(
            rows=int(firsts.sum()),
            doubled=int((pairs & seconds).sum()),
            later=int(later.sum()),
            later_hits=int((later & hits).sum()),
            later_pairs=int((later & pairs).sum()),
        )
        self.keep_first(batch, pairs & seconds)

    def summary(self) -> Finding:
        facts = self.facts
        if facts.bos_id is None and facts.tokenizer:
            return skipped("The tokenizer adds no start token.")
        if facts.bos_id is None:
            return skipped(
                "No start token is doubled. Declare bos_id, if the rows should open with one."
            )
        if not self.counts["rows"]:
            return skipped("The start token is the pad too. Record the attention_mask.")
        windows = variant("concatenated", "The start token stands within rows.")
        return windows if self.counts["unopened"] else passed("")
