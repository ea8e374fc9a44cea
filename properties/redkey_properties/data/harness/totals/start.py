"""Of how the rows open."""

from collections import Counter
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.guesses import usual
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, passed, skipped, variant
from redkey_spec.claims import stream
from redkey_spec.claims.chat import latest
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import all_hold


def tells_from_padding(batch: Batch, token: int | None) -> bool:
    return token is not None and (token != batch.facts.pad_id or batch.record.keep is not None)


class _Doubles(Totals):
    """In the "rows", the "targets" or the "decoder inputs"."""

    def __init__(self, source: BatchSource[Any], texts: str) -> None:
        super().__init__(source)
        self._texts, tokenizer = texts, self.facts.tokenizer
        token = usual([text[firsts] for text, firsts in map(self._line, source.sample)], least=3)
        self._token = None if tokenizer and token not in tokenizer.special_ids else token
        self._counts: Counter[str] = Counter()

    def _line(self, batch: Batch) -> tuple[Ids, Mask]:
        """The tokens of all texts, and which of them begin one."""
        record, scored = batch.record, batch.record.scored
        if self._texts == "rows":
            return batch.text[batch.real], batch.firsts[batch.real]
        ids = record.labels if self._texts == "targets" else record.decoder_inputs
        if ids is None:
            return np.zeros(0, np.int64), np.zeros(0, bool)
        return ids[scored], (scored.cumsum(axis=1) == 1)[scored]

    def add(self, batch: Batch) -> None:
        of_rows = self._texts == "rows"
        if self._token is None or (of_rows and not tells_from_padding(batch, self._token)):
            return
        text, firsts = self._line(batch)
        hits = text == self._token
        pairs, later = hits & np.roll(hits, 1) & ~firsts, latest(~hits) >= latest(firsts)
        doubled = pairs & np.roll(firsts, 1)
        self._counts.update(
            total=int(firsts.sum()),
            doubled=int(doubled.sum()),
            later=int(later.sum()),
            later_hits=int((later & hits).sum()),
            later_pairs=int((later & pairs).sum()),
        )
        if doubled.any():
            wrong = np.zeros((batch.real if of_rows else batch.labels).shape, bool)
            wrong[batch.real if of_rows else batch.record.scored] = doubled
            self.keep_first(batch, doubled if of_rows else wrong)

    @property
    def doubling(self) -> stream.Doubling:
        return stream.Doubling(self._token, self._texts, **self._counts)


class Openings(Totals):
    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        head = source.sample
        self._longest = max((int(batch.real.sum(axis=1).max()) for batch in head), default=0)
        texts = ["rows"] if self.facts.bos_id is None else []  # or else each batch is held to it
        texts += ["targets", "decoder inputs"] if any(batch.two_sided for batch in head) else []
        self.doubles = [_Doubles(source, each) for each in texts]
        self.counts: Counter[str] = Counter()

    def add(self, batch: Batch) -> None:
        for each in self.doubles:
            each.add(batch)
        if not tells_from_padding(batch, self.facts.bos_id):
            return
        opens, firsts = batch.text == self.facts.bos_id, batch.row_firsts
        self.counts.update(
            rows=len(opens),
            unopened=int((firsts & ~opens).sum()),
            short=int((batch.real.sum(axis=1) < self._longest).sum()),
            inside=int((opens & batch.real & ~firsts).sum()),
        )
        self.keep_first(batch, (firsts & ~opens)[batch.real])

    def explained(self, failure: Finding) -> Finding:
        for each in self.doubles:
            if not all_hold(stream.not_doubled(each.doubling)):
                return each.explained(failure)
        return super().explained(failure)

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
