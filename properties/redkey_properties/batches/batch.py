"""One batch in the light of the facts: its real tokens, its documents, and what is predicted."""

from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from redkey_properties.batches.facts import Facts
from redkey_properties.batches.records import ABSENT, Record, real_tokens
from redkey_properties.data.returned import malformed
from redkey_spec.evidence import Passage
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.tokens import ahead

AROUND = 16  # tokens that are shown on each side of a wrong one


def after(marked: Mask) -> Mask:
    """The slots just after the marked ones."""
    return np.pad(marked[:, :-1], ((0, 0), (1, 0)))


@dataclass(frozen=True, eq=False)
class Batch:
    """Its arrays are [B,T]."""

    record: Record
    facts: Facts

    @property
    def two_sided(self) -> bool:
        """Whether the labels are a text of their own."""
        return self.facts.objective in ("span", "seq2seq") or not self.record.aligned

    @cached_property
    def text(self) -> Ids:
        masked = self.facts.objective == "mlm" and self.record.aligned
        return self.record.originals if masked else self.record.inputs

    @cached_property
    def _edges(self) -> Mask:
        """By any column, and in the padding too."""
        marks = [np.zeros(self.text.shape, bool), *self.record.edges.values()]
        return np.asarray(np.any(marks, axis=0))

    @cached_property
    def final_run(self) -> Mask:
        """The run of one token that ends a row."""
        text, present = self.text, self.text != ABSENT
        last = np.take_along_axis(text, present.sum(axis=1, keepdims=True).clip(1) - 1, axis=1)
        alike = np.logical_and.accumulate(((text == last) | ~present)[:, ::-1], axis=1)[:, ::-1]
        return np.asarray(alike & present)

    @cached_property
    def real(self) -> Mask:
        record, facts = self.record, self.facts
        real = real_tokens(self.text, record.keep, facts.pad_id)
        if record.keep is not None:
            return real
        if facts.objective == "clm" and facts.eos_id in (None, facts.pad_id):
            real |= after(real) & (self.text != ABSENT) & ~self._edges  # it may be a real EOS
        if not record.edges or self.two_sided:
            return real
        # Packed rows are padded with a last document of one token, none of which is scored.
        filling = np.logical_or.accumulate(self.final_run & self._edges, axis=1)
        return np.asarray(real & ~(filling & ~(filling & record.scored).any(axis=1, keepdims=True)))

    @cached_property
    def row_firsts(self) -> Mask:
        return self.real & ~after(np.logical_or.accumulate(self.real, axis=1))

    @cached_property
    def edges(self) -> Mask:
        """Where a further document begins within a row."""
        return self._edges & self.real & ~self.row_firsts

    @cached_property
    def firsts(self) -> Mask:
        return self.row_firsts | self.edges

    @cached_property
    def lasts(self) -> Mask:
        """The last token of each document."""
        lasts = np.zeros(self.real.shape, bool)
        lasts[self.real] = np.roll(self.firsts[self.real], -1)
        return lasts

    @cached_property
    def documents(self) -> Ids:
        """Numbered through the batch from 0. A row without a real token is one too."""
        begins = self.edges.copy()
        begins[:, 0] = True
        return np.asarray(begins.cumsum().reshape(begins.shape) - 1)

    @cached_property
    def predicted(self) -> Mask:
        """The inputs that some label stands for."""
        if not self.facts.shifts:
            return self.record.scored
        return after(self.record.labels == ahead(self.record.inputs, 1, self.text.shape[1]))

    def reject_lengths(self) -> NoReturn:
        inputs, labels = self.record.lengths
        row = int((inputs != labels).argmax())
        found = f"There are {inputs[row]} inputs and {labels[row]} labels in {self.place(row)}."
        malformed(f"{found} Each input needs a label, if only one that means unscored.")

    def place(self, row: int) -> str:
        return self.record.origin.place(row)

    def slot_of(self, index: int) -> tuple[int, int]:
        """The row and the column of one of the real tokens, which count through the batch."""
        row, column = np.argwhere(self.real)[index].tolist()
        return row, column

    def passages(self, row: int, column: int, reach: int = AROUND) -> list[Passage]:
        """The text around a slot, if there is a tokenizer."""
        tokenizer, near = self.facts.tokenizer, slice(max(column - reach, 0), column + reach + 1)
        if tokenizer is None:
            return []
        if self.two_sided:
            source, labels = self.text[row, self.real[row]], self.record.labels[row, near]
            sides = ("source", source, False), ("target", labels[labels != UNSCORED], True)
            return [
                tokenizer.passage(ids, np.full(len(ids), scored), name)
                for name, ids, scored in sides
                if len(ids)
            ]
        shown = self.real[row, near] | self.predicted[row, near]
        ids, scored = self.text[row, near][shown], self.predicted[row, near][shown]
        return [tokenizer.passage(ids, scored, "scored")] if len(ids) else []
