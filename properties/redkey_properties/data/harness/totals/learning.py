"""Of what there is to learn, for any objective."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.data.harness.totals.history import History
from redkey_properties.engine.findings import Finding, passed
from redkey_spec.evidence import Evidence, Text

_KEYS = 1024  # among which the rows' labels are spread, so that their count stays small
_BY_CHANCE = 0.1  # a masker may leave a row without a label this often, if the row is short
_SHOWN = 256  # tokens that are decoded on each side of a first label
_EMPTY = 2  # tokens: an empty text may still have a start token and EOS


def _first_row(batch: Batch, labelled: bool) -> list[Evidence] | None:
    rows = np.asarray(batch.learned.any(axis=1) == labelled)
    if not rows.any():
        return None
    row = int(rows.argmax())
    return [*batch.passages(row, int(batch.learned[row].argmax()), _SHOWN)]


class Scoring(Totals):
    def __init__(self, source: Pipeline) -> None:
        super().__init__(source)
        self._reader = source.reader
        # Of the rows without a label, those too short to have one and those as long as any.
        self.history = History("tokens", "scored", "unlabelled", "short", "long")
        self._longest = self.labelled_long = 0
        self.rows = "rows"  # or "documents", if they are packed
        self._shown: dict[bool, list[Evidence] | None] = {}  # a row with labels, and one without

    def add(self, batch: Batch) -> None:
        labels, tokens = batch.per_document(batch.learned), batch.real.sum(axis=1)
        if batch.two_sided:
            tokens = tokens + labels
        else:
            tokens = batch.per_document(batch.real | batch.learned)
        if len(labels) > len(batch.inputs):
            self.rows = "documents"
        unlabelled = labels == 0
        if self.facts.objective == "mlm":
            unlabelled &= (tokens == 0) | ((1 - self.facts.rate) ** tokens < _BY_CHANCE)
        if tokens.max() > self._longest:
            self.history.forget("long")
            self._longest, self.labelled_long = int(tokens.max()), 0
        short, long = tokens <= _EMPTY, (tokens == self._longest) & (tokens > _EMPTY)
        self.labelled_long += int((long & ~unlabelled).sum())
        self.history.add(tokens, labels, unlabelled, unlabelled & short, unlabelled & long)
        for labelled in True, False:
            if self._shown.get(labelled) is None:
                self._shown[labelled] = _first_row(batch, labelled)

    @property
    def _parts(self) -> dict[str, dict[str, int]]:
        parts = {"in all": self.history.stretches(1)[0].sums}
        if self._reader.to_the_end:  # or else nothing that was read is late
            quarters = self.history.stretches(1 / 4)
            parts |= {"first quarter": quarters[0].sums, "last quarter": quarters[-1].sums}
        return parts

    def summary(self) -> Finding:
        parts = self._parts

        def over_time(count: str, of: str) -> str:
            overall, *ends = (_share(part, count, of) for part in parts.values())
            return f"{overall} ({ends[0]} early, {ends[1]} late)" if ends else overall

        whole = parts["in all"]
        return passed(
            f"Of {whole['tokens']:,} tokens, {over_time('scored', 'tokens')} are scored. "
            f"Of {whole['rows']:,} {self.rows}, {over_time('unlabelled', 'rows')} have no label.",
            *self._shown[True] or (),
        )

    def explained(self, failure: Finding) -> Finding:
        lines = [f"{'':14}{self.rows:>12}  tokens scored  without a label"]
        lines += (
            f"{name:14}{part['rows']:12,}  {_share(part, 'scored', 'tokens'):>13}  "
            f"{_share(part, 'unlabelled', 'rows'):>15}"
            for name, part in self._parts.items()
        )
        return failure.plus(Text("\n".join(lines)), *self._shown[False] or ())


def _share(part: dict[str, int], count: str, of: str) -> str:
    return f"{part[count] / max(part[of], 1):.1%}"


class LabelCounts(Totals):
    def __init__(self, source: BatchSource[Any]) -> None:
        super().__init__(source)
        self.labels: Counter[int] = Counter()
        self.sequences: Counter[Hashable] = Counter()

    def add(self, batch: Batch) -> None:
        labels = batch.labels[batch.learned]
        if not self.labels:
            self.first_shown = _first_row(batch, labelled=True) or []
        found, counts = np.unique(labels, return_counts=True)
        self.labels.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        sequences = np.split(labels, batch.per_document(batch.learned).cumsum()[:-1])
        self.sequences.update(hash(tuple(each.tolist())) % _KEYS for each in sequences if len(each))

    def summary(self) -> Finding:
        if not self.labels:
            return passed("")
        [(token, count)] = self.labels.most_common(1)
        return passed(f"The commonest label, {token}, is {count:,} of {self.labels.total():,}.")
