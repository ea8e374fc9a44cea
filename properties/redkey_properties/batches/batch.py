"""One view of a batch, for every claim: its text, its real tokens, its documents, what is scored.

Here they are worked out from what was recorded. A collator's batch is a subclass, which knows some
of them from what the collator was given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.batches.facts import Facts
from redkey_properties.batches.records import ABSENT, Record, Whereabouts, real_tokens
from redkey_properties.engine.cases import Describer, Index
from redkey_properties.engine.judges.exact import excerpt
from redkey_spec.claims.span import SpanExample
from redkey_spec.evidence import Evidence, Passage
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.tokens import ahead

AROUND = 16  # tokens that are shown on each side of a wrong one


def after(marked: Mask) -> Mask:
    """The slots just after the marked ones."""
    moved = np.zeros_like(marked)
    moved[:, 1:] = marked[:, :-1]
    return moved


class Untold(NamedTuple):
    """For each of these claims of `clm`, the labels of which the known text tells nothing."""

    shift: Mask | bool
    eos: Mask | bool
    padding: Mask


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordedExample(SpanExample):
    """One row of corrupted spans."""

    whereabouts: Whereabouts = field(repr=False)
    row: int
    fills_its_row: bool


@dataclass(frozen=True, eq=False)
class Batch(Describer):
    """Its arrays are [B,T]."""

    record: Record
    facts: Facts

    @property
    def inputs(self) -> Ids:
        return self.record.inputs

    @property
    def labels(self) -> Ids:
        return self.record.labels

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
        if facts.next_token and facts.eos_id in (None, facts.pad_id):
            real |= after(real) & (self.text != ABSENT) & ~self._edges  # it may be a real EOS
        if not record.edges or self.two_sided:
            return real
        # Packed rows are padded with a last document of one token, none of which is scored.
        filling = np.logical_or.accumulate(self.final_run & self._edges, axis=1)
        return np.asarray(real & ~(filling & ~(filling & record.scored).any(axis=1, keepdims=True)))

    @cached_property
    def padding_in_view(self) -> Mask:
        """The pads that a token would read unless the mask hides them, if their id is no text."""
        facts, is_pad = self.facts, self.text == self.facts.pad_id
        pads = is_pad & ~real_tokens(self.text, None, facts.pad_id)
        # Padding that the mask leaves in is just what a guess takes for the first or last token.
        ends = ("bos_id", "eos_id", "cls_id", "sep_id")
        known = (getattr(facts, key) for key in ends if key not in facts.guessed)
        if facts.pad_id in known or (is_pad & ~pads).any():
            return np.zeros(self.text.shape, bool)
        if facts.next_token and self.record.aligned:  # no token reads later ones, unless scored
            pads &= np.logical_and.accumulate(is_pad, axis=1) | self.record.scored
        return np.asarray(pads)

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

    @cached_property
    def learned(self) -> Mask:
        """The labels that count. Nothing predicts a first token."""
        unshifted = self.facts.next_token and not self.facts.shifts
        return self.record.scored & ~self.firsts if unshifted else self.record.scored

    def per_document(self, marked: Mask) -> Ids:
        """How many of the labels' slots are marked in each. A target is a document of its own."""
        if self.two_sided or not self.record.edges:
            return np.asarray(marked.sum(axis=1))
        return np.bincount(self.documents[marked], minlength=self.documents.max() + 1)

    @cached_property
    def document_rows(self) -> Ids:
        """The row of each document that `per_document` counts."""
        rows = np.arange(len(self.inputs))
        return rows if self.two_sided else rows.repeat(1 + self.edges.sum(axis=1))

    # Of a masked model.

    @cached_property
    def ordinary(self) -> Mask:
        return self.real & ~np.isin(self.text, self.facts.specials)

    @cached_property
    def selected(self) -> Mask:
        """The ordinary tokens that are scored. Any other is for `mlm.specials` to find."""
        return self.record.scored & self.ordinary

    @cached_property
    def drawn(self) -> Mask:
        """The selected tokens that have a draw of their own, as a word's later pieces may not."""
        return self.selected & ~after(self.selected) if self.facts.whole_words else self.selected

    # Of a model that predicts the next token.

    @cached_property
    def tokens(self) -> Ids:
        """The real ones, with UNSCORED around them."""
        return np.where(self.real, self.inputs, UNSCORED)

    @property
    def eos_id(self) -> int | None:
        """Where an attention mask covers a pad, that pad is a real EOS, unless it covers a run."""
        facts, keep = self.facts, self.record.keep
        if facts.eos_id is not None or keep is None:
            return facts.eos_id
        covered = self.final_run & keep & (self.text == facts.pad_id)
        return None if (covered.sum(axis=1) > 1).any() else facts.pad_id

    @cached_property
    def untold(self) -> Untold:
        facts, labels, scored = self.facts, self.labels, self.record.scored
        # Any label may be left out, as a prompt's are. A row's last token, or a packed document's,
        # may have been cut from the inputs.
        unchecked = ~scored
        if facts.shifts:
            unchecked |= (labels == facts.eos_id) | self.lasts
            unchecked |= ahead(self.inputs, 1, labels.shape[1]) == facts.pad_id
        # An EOS is due after scored text. Without a mask, what ends a row is padding if the row has
        # scored an EOS before.
        ends, no_end = labels == self.eos_id, self.firsts
        if self.record.keep is None:
            no_end = no_end | (self.final_run & ends.any(axis=1, keepdims=True))
        not_due = scored | ~after(scored & ~ends) | np.roll(no_end, -bool(facts.shifts), axis=1)
        return Untold(shift=unchecked, eos=not_due, padding=self.real)

    # Of packed rows.

    @property
    def packed(self) -> "Batch | None":
        """The batch as it stands, if a column says where its documents begin."""
        return self if self.record.edges and self.real.any() else None

    @cached_property
    def starts(self) -> Mapping[str, Mask]:
        """For each thing that tells it: which of the real tokens begin a document."""
        return {name: marked[self.real] for name, marked in self.record.edges.items()}

    # Of corrupted spans.

    @cached_property
    def examples(self) -> list[RecordedExample]:
        record, facts = self.record, self.facts
        pad_id = None if facts.pad_id == facts.eos_id else facts.pad_id
        real = real_tokens(record.inputs, record.keep, pad_id)
        in_target = record.scored & (record.labels != pad_id)
        sentinels = np.array(facts.sentinel_ids, np.int64)
        return [
            RecordedExample(
                record.inputs[row, real[row]],
                record.labels[row, in_target[row]],
                sentinels,
                facts.eos_id,
                None if record.decoder_inputs is None else record.decoder_inputs[row],
                whereabouts=record.whereabouts,
                row=row,
                fills_its_row=full,
            )
            for row, full in enumerate(in_target.all(axis=1).tolist())
        ]

    # For a failure. An index is a row and a column, or counts the real tokens through the batch.

    def slot(self, at: Index) -> tuple[int, int]:
        row, column = at if len(at) == 2 else np.argwhere(self.real)[at].tolist()
        return row, column

    def row_name(self, row: int) -> str:
        return self.record.whereabouts.name(row)

    def place(self, case: Any, relation: Any, at: Index) -> str:
        row, column = self.slot(at)
        return f"position {column} of {self.row_name(row)}"

    def show(self, case: Any, relation: Any, at: Index) -> Sequence[Evidence]:
        if not at:
            return ()
        row, column = self.slot(at)
        shown = self.rows(row, of_targets=len(at) == 2 and self.two_sided)
        has_its_own = relation is not None and relation.rows
        return [*([] if has_its_own else [excerpt(shown, column)]), *self.passages(row, column)]

    def rows(self, row: int, of_targets: bool) -> dict[str, Ids]:
        """What a failure shows, unless its rule has rows of its own."""
        record = self.record
        shown = {"inputs": record.inputs, "labels": record.labels, "position_ids": record.positions}
        if of_targets:
            shown = {"decoder input": record.decoder_inputs, "labels": record.labels}
        return {name: array[row] for name, array in shown.items() if array is not None}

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
