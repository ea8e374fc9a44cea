"""Next-token batches, in any released convention: padded or packed, with or without BOS."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.batches.batch import Batch, Untold, after
from redkey_properties.batches.columns import columns
from redkey_properties.batches.records import Record, as_ids, read, with_unscored
from redkey_properties.data.harness.collator import (
    Collator,
    DataCase,
    Exchange,
    advice_on_error,
    in_arrays,
)
from redkey_properties.data.harness.lengths import compiles
from redkey_properties.data.harness.unpacking import PackedRows
from redkey_properties.engine.cases import Describer, towards_one
from redkey_properties.engine.judges import require
from redkey_properties.subjects.data import NextTokenBatcher
from redkey_spec.claims import clm
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask

Lengths = tuple[int, ...]  # of the rows, each with its EOS
GIVEN_ROWS = "the rows that it was given"
_LISTED = 8  # row lengths in a message


class Collating(NamedTuple):
    rows: list[Ids]
    columns: Mapping[str, Any]  # all that the batcher returned, if that was a dict


@dataclass(frozen=True, eq=False)
class PackedBatch(Batch):
    """As the batcher returned it. Its documents are known."""

    found: PackedRows

    @cached_property
    def real(self) -> Mask:
        return self.found.real

    @cached_property
    def _edges(self) -> Mask:
        begins = np.zeros(self.inputs.shape, bool)
        begins.flat[self.found.begins] = True
        return begins

    @cached_property
    def starts(self) -> Mapping[str, Mask]:
        return {GIVEN_ROWS: self._edges[self.real], **super().starts}

    @cached_property
    def predicted(self) -> Mask:
        scored = self.found.labels != UNSCORED
        return after(scored & (self.inputs == self.facts.eos_id)) if self.facts.shifts else scored

    def row_name(self, row: int) -> str:
        return f"row {row}"


@dataclass(frozen=True, eq=False)
class CollatedBatch(Batch):
    """It has a line for each row, even if the batcher packed them."""

    texts: list[Ids]
    found: PackedRows | None = field(repr=False)
    columns: Mapping[str, Any] = field(repr=False)

    @cached_property
    def lengths(self) -> Ids:
        """[B,1]"""
        return np.array([[len(row)] for row in self.texts])

    @cached_property
    def _first_columns(self) -> Ids:
        """[B,1], of each row's first token."""
        special = np.isin(self.inputs, self.facts.specials) | (self.inputs == self.facts.bos_id)
        return np.asarray(special.argmin(axis=1)[:, None])

    @cached_property
    def places(self) -> Ids:
        """Where each column falls in its row: negative before it."""
        return np.arange(self.inputs.shape[1]) - self._first_columns

    @cached_property
    def has_bos(self) -> bool:
        """A pad before the text is padding, unless the longest row has just that one."""
        if self._first_columns.min() <= 1:
            return bool(self._first_columns.min())
        before, facts = self.inputs[self.places == -1], self.facts
        return facts.bos_id == facts.pad_id or bool((before != facts.pad_id).all())

    @cached_property
    def bos(self) -> Mask:
        return np.asarray((self.places == -1) & self.has_bos)

    @cached_property
    def tokens(self) -> Ids:
        tokens = np.full((len(self.texts), (self._first_columns + self.lengths).max()), UNSCORED)
        for line, row, start in zip(tokens, self.texts, self._first_columns[:, 0], strict=True):
            line[start : start + len(row)] = row
        return tokens

    @cached_property
    def untold(self) -> Untold:
        return Untold(shift=False, eos=False, padding=self.bos)

    @cached_property
    def packed(self) -> PackedBatch | None:
        if self.found is None or not self.columns:
            return None
        record = read(columns(self.columns), self.facts.vocab_size, self.facts.ignore_label)
        return PackedBatch(record, self.facts, self.found) if record.edges else None

    def row_name(self, row: int) -> str:
        lengths = ", ".join([*map(str, self.lengths[:_LISTED, 0]), "..."][: len(self.texts)])
        apart = "; the batcher packed them, and they are shown apart" if self.found else ""
        return f"row {row} (row lengths: {lengths}{apart})"

    def rows(self, row: int, of_targets: bool) -> dict[str, Ids]:
        return {"row": self.texts[row]} | super().rows(row, of_targets)


class BatcherCaller(Collator[NextTokenBatcher]):
    OBJECTIVE = "clm"

    def describer(self, case: Any) -> Describer:
        batch = super().describer(case)
        if self.trial.claim.topic == "packed" and isinstance(batch, Batch):
            return batch.packed or batch  # as it stands
        return batch

    def planned_shapes(self) -> list[Lengths]:
        trial, shortest = self.trial, self.subject.shortest
        shapes: list[Lengths] = []
        for length in self.lengths.edges():
            shorter = max(length - 1, shortest)
            shapes += [(length,), (length, length), (length, shorter), (shortest, length)]
        for length in self.lengths.spread(8 if compiles(trial) else trial.effort(30, 120, 1000)):
            sizes = [3, 8, min(length, 64), 4096 // length % 300 + 1]
            rows = 3 if compiles(trial) else trial.rng.choice(sizes)
            shapes.append(tuple(trial.rng.integers(shortest, length + 1, rows).tolist()))
        return shapes

    def drawn_shapes(self) -> st.SearchStrategy[Lengths]:
        return st.lists(self.lengths.drawn(), min_size=1, max_size=4).map(tuple)

    def smaller_shapes(self, shape: Lengths) -> Iterator[Lengths]:
        for rows in towards_one(len(shape)):
            yield from (shape[:rows], shape[-rows:])
        for most in self.lengths.shorter(max(shape)):
            yield tuple(min(length, most) for length in shape)
        for row, length in enumerate(shape):
            for shorter in self.lengths.shorter(length):
                yield *shape[:row], shorter, *shape[row + 1 :]

    def tokens_in(self, shape: Lengths) -> int:
        return sum(shape)

    def size(self, view: CollatedBatch) -> tuple[int, int]:
        return len(view.texts), int(view.lengths.max())

    def conditions(self, view: CollatedBatch) -> set[str]:
        return {"padding"} if np.ptp(view.lengths) else set()

    def send(self, case: DataCase) -> Exchange:
        lengths = [self.lengths.nearest(length) for length in case.shape]
        texts = np.split(self.text(sum(lengths), case.tokens), np.cumsum(lengths[:-1]))
        for text in texts:
            text[-1] = self.subject.eos_id
        with advice_on_error(min(lengths)):
            returned = self.trial.call("collate", texts)
        given = Collating(texts, returned if isinstance(returned, Mapping) else {})
        return Exchange(given, in_arrays(self._as_trained_on(returned)))

    def _as_trained_on(self, returned: Any) -> Any:
        """transformers' loss takes `shift_labels` as they are, and then ignores `labels`."""
        if not isinstance(returned, Mapping) or returned.get("shift_labels") is None:
            return returned
        labels, unscored = as_ids(returned["shift_labels"]), self.subject.ignore_label
        if not self.subject.shifts and getattr(labels, "ndim", 0) == 2:
            # The labels that a loss which shifts would make these of.
            labels = np.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=unscored)
        return {**returned, "labels": labels}

    def view(self, given: Collating, returned: Any) -> CollatedBatch:
        subject, rows, found = self.subject, given.rows, None
        require(clm.output(returned, subject.shifts, subject.vocab_size, subject.ignore_label))
        inputs, labels = returned[0], with_unscored(returned[1], subject.ignore_label)
        if labels.shape != inputs.shape:  # the last input has no label
            labels = np.pad(labels, ((0, 0), (0, 1)), constant_values=UNSCORED)
        ordinary = np.isin(inputs, list(subject.reserved_ids), invert=True)
        lines = [
            np.append(line[at], subject.eos_id) for line, at in zip(inputs, ordinary, strict=True)
        ]
        if sorted(map(np.ndarray.tobytes, lines)) == sorted(map(np.ndarray.tobytes, rows)):
            rows = lines  # a batcher may sort its rows
        elif found := PackedRows.find(subject, rows, inputs, labels):
            rows, (inputs, labels) = found.rows, found.apart()
        require(clm.every_row(len(rows), inputs))
        return CollatedBatch(Record.of(inputs, labels), self.facts, rows, found, given.columns)
