"""What a batcher that packs says of its documents' edges, which are known here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from redkey_properties.batches.batch import after
from redkey_properties.batches.columns import columns
from redkey_properties.batches.records import Record, read
from redkey_properties.data.clm import COLLATING, Collated
from redkey_properties.data.returned import excerpt
from redkey_properties.engine.findings import Finding, failed, skipped
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import NextTokenBatcher
from redkey_spec.claims import packed
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Mask


@dataclass(frozen=True)
class Layout:
    """Each mask has one value for each real token."""

    record: Record
    real: Mask  # [B,T]
    firsts: Mask  # of the batch's lines
    starts: Mask  # of the documents
    predicted: Mask

    @classmethod
    def of(cls, batch: Collated) -> Self | None:
        """None if the rows are not packed, or no column says where they begin."""
        subject, found = batch.subject, batch.packed
        if found is None or not isinstance(found.returned, Mapping):
            return None
        record = read(columns(found.returned), subject.vocab_size, subject.ignore_label)
        if not record.edges:
            return None
        real, starts = found.real, np.zeros(found.inputs.shape, bool)
        starts.flat[found.begins] = True
        firsts = real & ~after(np.logical_or.accumulate(real, axis=1))
        predicted = found.labels != UNSCORED
        if subject.shifts:
            predicted = after(predicted & (found.inputs == subject.eos_id))
        return cls(record, real, firsts[real], starts[real], predicted[real])

    @property
    def restarts(self) -> bool:
        """Positions that count on through a line make it plain concatenation."""
        return any(
            (marked[self.real] & ~self.firsts).any() for marked in self.record.edges.values()
        )

    def failure(self, holds: Mask, complaint: str) -> Finding | None:
        if holds.all():
            return None
        record, (row, column) = self.record, np.argwhere(self.real)[holds.argmin()]
        shown = {"inputs": record.inputs, "labels": record.labels, "position_ids": record.positions}
        rows = {name: array[row] for name, array in shown.items() if array is not None}
        return failed(f"At position {column} of row {row}, {complaint}.", excerpt(rows, column))


def _check(
    trial: Trial[NextTokenBatcher],
    test: Callable[[Layout], Finding | None],
    applies: Callable[[Layout], bool],
) -> Finding:
    layouts = filter(None, map(Layout.of, COLLATING.sample(trial)))
    if not any(map(applies, layouts)):
        return skipped("No column, such as position_ids, says that the rows are packed.")
    return COLLATING.check(
        trial, lambda batch: test(found) if (found := Layout.of(batch)) else None
    )


@probe(packed.positions, NextTokenBatcher)
def positions(trial: Trial[NextTokenBatcher]) -> Finding:
    def test(layout: Layout) -> Finding | None:
        if (given := layout.record.positions) is None:
            return None
        # Documents of one input each may follow each other here.
        holds = packed.positions(given[layout.real], layout.firsts)
        holds |= layout.starts & (given[layout.real] == 0)
        return layout.failure(holds, "the position neither counts on by one nor restarts at 0")

    return _check(trial, test, lambda layout: layout.record.positions is not None)


@probe(packed.edges, NextTokenBatcher)
def edges(trial: Trial[NextTokenBatcher]) -> Finding:
    def test(layout: Layout) -> Finding | None:
        for name, marked in layout.record.edges.items():
            holds = packed.edges([layout.starts, marked[layout.real]], layout.firsts)
            begins = layout.starts[holds.argmin()]
            complaint = f"{'a' if begins else 'no'} document begins, but {name} says otherwise"
            if failure := layout.failure(holds, complaint):
                return failure
        return None

    return _check(trial, test, lambda layout: layout.restarts)


@probe(packed.labels, NextTokenBatcher)
def labels(trial: Trial[NextTokenBatcher]) -> Finding:
    def test(layout: Layout) -> Finding | None:
        holds = packed.labels(layout.predicted, layout.starts & ~layout.firsts)
        complaint = "a document begins, and its first token is predicted from the last one"
        return layout.failure(holds, complaint)

    return _check(trial, test, lambda layout: layout.restarts)
