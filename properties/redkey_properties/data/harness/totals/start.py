"""Of how the rows open."""

from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.guesses import usual
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, Inapplicable, passed, skipped, variant
from redkey_spec.claims import stream
from redkey_spec.claims.chat import latest
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import all_hold


def tells_from_padding(batch: Batch, token: int | None) -> bool:
    return token is not None and (token != batch.facts.pad_id or batch.record.keep is not None)


def _texts(batch: Batch, texts: str) -> tuple[Ids, Mask, Mask]:
    """The ids, which of them are text, and which begin one."""
    if texts == "rows":
        return batch.text, batch.real, batch.firsts
    given, scored = batch.record.decoder_inputs, batch.record.scored
    ids = given if texts == "decoder inputs" and given is not None else batch.labels
    return ids, scored, scored & (scored.cumsum(axis=1) == 1)


class _Doubles(Totals):
    def __init__(self, source: BatchSource[Any], texts: str) -> None:
        super().__init__(source)
        head, tokenizer = (_texts(batch, texts) for batch in source.sample), self.facts.tokenizer
        token = usual([ids[firsts] for ids, _, firsts in head], least=3)
        is_a_word = tokenizer and token not in tokenizer.special_ids
        self.found = stream.Doubling(None if is_a_word else token, texts)

    def add(self, batch: Batch) -> None:
        found, of_rows = self.found, self.found.texts == "rows"
        if found.token is None or (of_rows and not tells_from_padding(batch, found.token)):
            return
        ids, real, firsts = _texts(batch, found.texts)
        hits, firsts = ids[real] == found.token, firsts[real]
        pairs, later = hits & np.roll(hits, 1) & ~firsts, latest(~hits) >= latest(firsts)
        doubled = np.zeros(ids.shape, bool)
        doubled[real] = pairs & np.roll(firsts, 1)
        found.total += int(firsts.sum())
        found.doubled += int(doubled.sum())
        found.later += int(later.sum())
        found.later_hits += int((later & hits).sum())
        found.later_pairs += int((later & pairs).sum())
        self.keep_first(batch, doubled[real] if of_rows else doubled)


class Openings(Totals):
    rows = unopened = short = inside = 0  # as `stream.opens_rows` has them

    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        head = source.sample
        self._longest = max((int(batch.real.sum(axis=1).max()) for batch in head), default=0)
        has = {
            "rows": self.facts.bos_id is None,  # or else each batch is held to that token
            "targets": any(batch.two_sided for batch in head),
            "decoder inputs": any(batch.record.decoder_inputs is not None for batch in head),
        }
        self.doubles = [_Doubles(source, texts) for texts in has if has[texts]]

    def add(self, batch: Batch) -> None:
        for each in self.doubles:
            each.add(batch)
        if not tells_from_padding(batch, self.facts.bos_id):
            return
        opens, firsts = batch.text == self.facts.bos_id, batch.row_firsts
        self.rows += len(opens)
        self.unopened += int((firsts & ~opens).sum())
        self.short += int((batch.real.sum(axis=1) < self._longest).sum())
        self.inside += int((opens & batch.real & ~firsts).sum())
        self.keep_first(batch, (firsts & ~opens)[batch.real])

    def explained(self, failure: Finding) -> Finding:
        for each in self.doubles:
            if not all_hold(stream.not_doubled(each.found)):
                return each.explained(failure)
        return super().explained(failure)

    def summary(self) -> Finding:
        facts = self.facts
        if facts.bos_id is None and facts.tokenizer:
            return skipped(Inapplicable("The tokenizer adds no start token."))
        if facts.bos_id is None:
            return skipped(
                "No start token is doubled. Declare bos_id, if the rows should open with one."
            )
        if not self.rows:
            return skipped("The start token is the pad too. Record the attention_mask.")
        windows = variant("concatenated", "The start token stands within rows.")
        return windows if self.unopened else passed("")
