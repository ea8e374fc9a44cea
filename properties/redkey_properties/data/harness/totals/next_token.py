"""Of the batches of a model that predicts the next token."""

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, passed, skipped
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids
from redkey_spec.tokens import ahead

_MOST_ENDS = 1000  # rows, by which to tell if windows wrap around


class TextEnds(Totals):
    ended = 0  # documents that are scored to their end, which comes before their row's
    eoses = 0  # that are labels, or should be

    def add(self, batch: Batch) -> None:
        self.ended += int((batch.lasts & (batch.record.scored | batch.predicted))[:, :-1].sum())
        if batch.eos_id is not None and not self.eoses:
            due = ahead(batch.tokens, bool(self.facts.shifts), batch.labels.shape[1])
            told = (due == batch.eos_id) & np.logical_not(batch.untold.eos)
            self.eoses += int(((batch.labels == batch.eos_id) | told).sum())

    @property
    def of_texts(self) -> int:
        """A chat may end its turns with another token, which `chat.replies` asks for."""
        facts = self.facts
        is_chat = facts.reply or (facts.tokenizer and facts.tokenizer.has_template)
        return 0 if is_chat else self.ended

    def summary(self) -> Finding:
        if self.eoses:
            return passed("")
        if self.facts.eos_id is None:
            return skipped("Declare eos_id, if the rows hold one.")
        return skipped(f"No scored text ends in EOS ({self.facts.eos_id}).")


class WindowEnds(Totals):
    """The first inputs and the last labels of the latest rows."""

    ends: Ids = np.zeros((0, 2), np.int64)

    def add(self, batch: Batch) -> None:
        if not self.facts.shifts:
            return
        rows, slots = map(np.arange, batch.inputs.shape)
        first, last = batch.real.argmax(axis=1), (batch.real * slots).argmax(axis=1)
        ends = np.c_[batch.inputs[rows, first], batch.labels[rows, last]]
        # One id may both open and close a text.
        telling = (last > first) & (ends[:, 1] != UNSCORED) & (ends[:, 0] != self.facts.eos_id)
        self.ends = np.r_[self.ends, ends[telling]][-_MOST_ENDS:]
        if (wraps := telling & (ends[:, 0] == ends[:, 1])).any():
            self.keep_first(batch, wraps[:, None] & (slots == last[:, None]))

    def summary(self) -> Finding:
        equal = np.equal(*self.ends.T)
        return passed(
            f"The last label is the first input in {equal.sum():,} of {len(equal):,} rows."
        )
