"""Of an encoder-decoder's targets."""

from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.findings import Finding, Stop, passed, skipped
from redkey_properties.engine.judges.exact import excerpt
from redkey_spec.claims import seq2seq
from redkey_spec.tokens import FEWEST_ROWS


class TargetEnds(Totals):
    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        lengths = (int(batch.record.scored.sum(axis=1).max()) for batch in source.sample)
        self.longest = max(lengths, default=0)
        self.targets = self.cut_short = 0

    def add(self, batch: Batch) -> None:
        lengths = batch.record.scored.sum(axis=1)
        self.targets += int((lengths > 0).sum())
        if self.facts.eos_id is not None:
            unended = seq2seq.unended(batch.labels, self.facts.eos_id)
            self.cut_short += int(unended[lengths >= self.longest].sum())
            self.keep_first(batch, unended)

    def require_enough(self) -> None:
        if self.facts.eos_id is None and self.targets < FEWEST_ROWS:
            raise Stop(skipped("Declare eos_id: the targets are too few to tell it."))


class Copies(Totals):
    targets = copies = 0

    def add(self, batch: Batch) -> None:
        scored = batch.record.scored
        for row in np.flatnonzero(scored.any(axis=1)).tolist():
            source, target = batch.inputs[row, batch.real[row]], batch.labels[row, scored[row]]
            is_copy = seq2seq.is_copy(source, target)
            self.targets += 1
            self.copies += is_copy
            if is_copy and not self.first_place:
                self.first_place = f"in {batch.row_name(row)}"
                self.first_shown = [excerpt({"source": source, "target": target})]

    def summary(self) -> Finding:
        return passed(f"Of {self.targets:,} targets, {self.copies:,} copy their source.")
