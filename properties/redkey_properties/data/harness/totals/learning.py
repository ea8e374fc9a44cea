"""Of what there is to learn, for any objective."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.data.harness.totals.history import History
from redkey_properties.engine.findings import Finding, passed
from redkey_spec.claims.stream import Lead, Unlabelled
from redkey_spec.evidence import Evidence, Text
from redkey_spec.inputs import Ids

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


class _Race(NamedTuple):
    """Of the rows without a label against those with one. It starts anew when they fall behind."""

    ahead: int = 0
    lead: Lead = Lead()

    def after(self, steps: Ids, name: Callable[[int], str]) -> "_Race":
        """A step is 1 for a row without a label, -1 for one with, and 0 if it does not count."""
        sums = self.ahead + steps.cumsum()
        ahead = sums - np.minimum.accumulate(sums.clip(None, 0))
        most = int(ahead.argmax())
        lead = Lead(int(ahead[most]), name(most)) if ahead[most] > self.lead.rows else self.lead
        return _Race(int(ahead[-1]), lead)


class Scoring(Totals):
    def __init__(self, source: Pipeline) -> None:
        super().__init__(source)
        self.history = History("tokens", "scored", "unlabelled", "short", "long")
        self._longest = self._labelled_long = self._longest_prompt = 0
        self._race = self._race_of_uncut = _Race()
        self._bare_rows, self._labelled_files = Counter[str](), set[str]()
        self.rows = "rows"  # or "documents", if they are packed
        self._shown: dict[bool, list[Evidence] | None] = {}  # a row with labels, and one without

    def add(self, batch: Batch) -> None:
        labels, rows = batch.per_document(batch.learned), batch.document_rows
        if batch.two_sided:
            tokens = batch.real.sum(axis=1) + labels
        else:
            tokens = batch.per_document(batch.real | batch.learned)
        labelled, unlabelled, short = labels > 0, labels == 0, tokens <= _EMPTY
        if self.facts.objective == "mlm":
            unlabelled &= (tokens == 0) | ((1 - self.facts.rate) ** tokens < _BY_CHANCE)
        if len(rows) > len(batch.inputs):
            self.rows = "documents"
            # A row's last document may go on in the next row.
            is_last = np.diff(rows, append=-1) != 0
            short |= is_last & (np.diff(rows, prepend=-1) == 0) & batch.real[rows, -1]
        if tokens.max() > self._longest:  # so no limit has cut the rows so far
            self.history.forget("long")
            self._longest, self._labelled_long = int(tokens.max()), 0
            self._race_of_uncut = self._race
        long, bare = (tokens == self._longest) & ~short, unlabelled & ~short
        self._labelled_long += int((long & ~unlabelled).sum())
        self._longest_prompt = int((tokens - labels)[labelled].max(initial=self._longest_prompt))
        self.history.add(tokens, labels, unlabelled, unlabelled & short, unlabelled & long)

        def name(document: int) -> str:
            return batch.row_name(int(rows[document]))

        self._race = self._race.after(1 * bare - labelled, name)
        self._race_of_uncut = self._race_of_uncut.after(1 * (bare & ~long) - labelled, name)
        if (at := batch.record.whereabouts).files:
            self._bare_rows.update(at.file(row)[1] for row in rows[bare].tolist())
            self._labelled_files.update(at.file(row)[1] for row in rows[labelled].tolist())
        for with_labels in True, False:
            if self._shown.get(with_labels) is None:
                self._shown[with_labels] = _first_row(batch, with_labels)

    @property
    def unlabelled(self) -> Unlabelled:
        whole = self.history.stretches(1)[0].sums
        return Unlabelled(
            self.history.stretches,
            self._race.lead,
            self._race_of_uncut.lead,
            {name: n for name, n in self._bare_rows.items() if name not in self._labelled_files},
            limit_is_rare=self._labelled_long < (whole["rows"] - whole["unlabelled"]) / 2,
            long_prompts=self._longest_prompt > self._longest / 2,
            by_chance=_BY_CHANCE if self.facts.objective == "mlm" else 0,
            rows=self.rows,
        )

    @property
    def _parts(self) -> dict[str, dict[str, int]]:
        parts = {"in all": self.history.stretches(1)[0].sums}
        if self.source.reader.to_the_end:  # or else nothing that was read is late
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
