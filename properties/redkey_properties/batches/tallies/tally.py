"""What the tallies share."""

from abc import ABC, abstractmethod
from typing import ClassVar

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.records import ABSENT
from redkey_properties.data.returned import excerpt
from redkey_properties.engine.findings import Finding, failed, passed, skipped
from redkey_spec.claim import Claim
from redkey_spec.inputs import Mask

FEWEST_ROWS = 16  # for what most rows do to be no coincidence


class Tally(ABC):
    CLAIMS: ClassVar[tuple[Claim, ...]]

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        """`head` are the first batches, which are then added like any other."""
        self.facts = facts
        self.batches = self.rows = self.tokens = 0
        self.to_the_end = False  # whether the batches reached the end of their source
        self.failures: dict[Claim, Finding] = {}
        self.tried: set[Claim] = set()

    @abstractmethod
    def inspect(self, batch: Batch) -> None: ...

    @abstractmethod
    def untried(self, claim: Claim) -> str:
        """Why no batch could try it. It never asks for a fact that is known."""

    def add(self, batch: Batch) -> None:
        self.inspect(batch)
        self.batches += 1
        self.rows += len(batch.text)
        self.tokens += int((batch.text != ABSENT).sum())

    def require(self, claim: Claim, batch: Batch, holds: Mask, complaint: str) -> None:
        """`holds` is [B,T], or has one value for each real token."""
        self.tried.add(claim)
        if claim not in self.failures and not holds.all():
            self.failures[claim] = failure(batch, holds, complaint)

    def finding(self, claim: Claim) -> Finding:
        if claim not in self.tried:
            return skipped(self.untried(claim))
        return self.failures.get(claim) or passed(self.held_on)

    @property
    def held_on(self) -> str:
        return f"Held on {self.tokens:,} tokens in {self.rows:,} rows."


def failure(batch: Batch, holds: Mask, complaint: str) -> Finding:
    """At the first slot where something does not hold."""
    record, first = batch.record, int(holds.argmin())
    row, column = batch.slot_of(first) if holds.ndim == 1 else divmod(first, holds.shape[1])
    shown = {"inputs": record.inputs, "labels": record.labels, "position_ids": record.positions}
    if holds.ndim == 2 and batch.two_sided:
        shown = {"decoder input": record.decoder_inputs, "labels": record.labels}
    rows = {name: array[row] for name, array in shown.items() if array is not None}
    message = f"At position {column} of {batch.place(row)}, {complaint}."
    return failed(message, excerpt(rows, column), *batch.passages(row, column))
