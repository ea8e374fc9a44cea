"""Counts over all batches, in constant memory, for the claims that no single batch decides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.engine.findings import Finding, passed
from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Mask


class Totals(ABC):
    first_place = ""  # of what is counted as wrong
    first_shown: Sequence[Evidence] = ()

    def __init__(self, source: Any) -> None:
        """It may look at the source's sample, whose batches are then added like any other."""
        self.source = source
        self.facts: Facts = source.facts

    @abstractmethod
    def add(self, batch: Batch) -> None: ...

    def keep_first(self, batch: Batch, wrong: Mask) -> None:
        """`wrong` is [B,T], or has one value for each real token."""
        if not self.first_place and wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            self.first_place = f"at {batch.place(None, None, at)}"
            self.first_shown = batch.show(None, None, at)

    def summary(self) -> Finding:
        """If the claim holds. There may have been too little for a pass."""
        return passed("")

    def explained(self, failure: Finding) -> Finding:
        note = self.first_place and f"The first is {self.first_place}."
        return failure.plus(*self.first_shown, note=note)
