"""Whether there is something to learn, for any objective."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from redkey_properties.engine.findings import (
    Finding,
    failed,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_properties.probes.data.batches.batch import Batch
from redkey_properties.probes.data.batches.facts import Facts
from redkey_properties.probes.data.batches.tallies.tally import FEWEST_ROWS, Tally, failure
from redkey_spec.claim import Claim
from redkey_spec.claims import stream
from redkey_spec.evidence import Evidence, Text
from redkey_spec.inputs import Ids

_BLOCKS = 256  # of rows, each twice as long when they run out
_KEYS = 1024  # among which the rows' labels are spread, so that their count stays small
_BY_CHANCE = 0.1  # a masker may leave a row without a label this often, if the row is short
_FEWEST_REPEATS = 8  # batches: a few may come from a data set of one batch
_REMAINDERS = 0.05  # of the windows may be short: the last of each text that was cut up
_SHOWN = 256  # tokens that are decoded on each side of a first label


class History:
    """Sums of each row's counts, early and late in a stream of any length."""

    def __init__(self, *names: str) -> None:
        self.names, self.rows, self.block = ("rows", *names), 0, 1
        self.sums = np.zeros((_BLOCKS, len(self.names)), np.int64)

    def add(self, *counts: Ids) -> None:
        added = np.c_[np.ones(len(counts[0]), np.int64), *counts]
        while self.rows + len(added) > _BLOCKS * self.block:
            halved = self.sums.reshape(_BLOCKS // 2, 2, -1).sum(axis=1)
            self.sums, self.block = np.r_[halved, 0 * halved], 2 * self.block
        np.add.at(self.sums, (self.rows + np.arange(len(added))) // self.block, added)
        self.rows += len(added)

    def parts(self) -> dict[str, dict[str, int]]:
        used = self.sums[self.sums[:, 0] > 0]
        quarter = max(len(used) // 4, 1)
        spans = {"in all": used, "first quarter": used[:quarter], "last quarter": used[-quarter:]}
        return {
            name: dict(zip(self.names, span.sum(axis=0).tolist(), strict=True))
            for name, span in spans.items()
        }


class LearningTally(Tally):
    CLAIMS = stream.scored, stream.advances, stream.varied, stream.start

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        self.history = History("unlabelled", "tokens", "scored", "repeated")
        self.previous: set[Hashable] = set()
        self.repeats = 0
        self.labels: Counter[int] = Counter()
        self.sequences: Counter[Hashable] = Counter()
        self.examples: dict[str, list[Evidence]] = {}  # a row with labels, and one without
        self.longest = max((int(batch.real.sum(axis=1).max()) for batch in head), default=0)
        self.short_rows = 0
        self.starts_inside = self.packed = False
        self.unopened: Finding | None = None  # the first row without the start token

    def inspect(self, batch: Batch) -> None:
        record, real, documents = batch.record, batch.real, batch.documents
        scored = record.scored
        if self.facts.objective == "clm" and not self.facts.shifts:
            scored = scored & ~batch.firsts  # nothing predicts a first token
        if batch.two_sided:
            tokens, labels = real.sum(axis=1) + scored.sum(axis=1), scored.sum(axis=1)
        else:
            count = documents.max() + 1
            tokens, labels = (
                np.bincount(documents[at], minlength=count) for at in (real | scored, scored)
            )
        self.packed |= len(labels) > len(real)
        unlabelled = labels == 0
        if self.facts.objective == "mlm":
            unlabelled &= (tokens == 0) | ((1 - self.facts.rate) ** tokens < _BY_CHANCE)
        self.history.add(unlabelled, tokens, labels, np.full(len(tokens), self._repeats(batch)))

        found, counts = np.unique(record.labels[scored], return_counts=True)
        self.labels.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        sequences = np.split(record.labels[scored], labels.cumsum()[:-1])
        self.sequences.update(hash(tuple(each.tolist())) % _KEYS for each in sequences if len(each))
        for name, rows in {"with": scored.any(axis=1), "without": ~scored.any(axis=1)}.items():
            if name not in self.examples and rows.any():
                row = int(rows.argmax())
                self.examples[name] = [*batch.passages(row, int(scored[row].argmax()), _SHOWN)]
        if self.facts.bos_id is not None:
            self._inspect_start(batch, self.facts.bos_id)

    def _repeats(self, batch: Batch) -> bool:
        """A masked text is the same under another mask, and any text under other padding."""
        record = batch.record
        texts = (row[real].tobytes() for row, real in zip(batch.text, batch.real, strict=True))
        targets = (row[at].tobytes() for row, at in zip(record.labels, record.scored, strict=True))
        rows: set[Hashable] = {*zip(texts, targets, strict=True)} if batch.two_sided else {*texts}
        repeats, self.previous = not stream.advances(rows, self.previous), rows
        self.repeats += repeats
        return repeats

    def _inspect_start(self, batch: Batch, bos_id: int) -> None:
        if bos_id == self.facts.pad_id and batch.record.keep is None:
            return  # it can't be told from padding
        real = batch.real
        opened, once = stream.start(batch.text[real], batch.firsts[real], bos_id)
        if bos_id == self.facts.eos_id:  # then two may meet where texts were joined
            once |= ~np.roll(batch.firsts[real], 1) | real.all()
        self.require(stream.start, batch, once, f"the start token ({bos_id}) stands twice")
        complaint = f"the text does not open with the start token ({bos_id})"
        self.require(stream.start, batch, opened | batch.row_firsts[real], complaint)
        if not opened.all() and not self.unopened:
            self.unopened = failure(batch, opened, complaint)
        self.short_rows += int((real.sum(axis=1) < self.longest).sum())
        self.starts_inside |= bool(((batch.text == bos_id) & real & ~batch.row_firsts).any())

    def untried(self, claim: Claim) -> str:
        if self.facts.bos_id is not None:
            return "The start token is the pad too. Record the attention_mask."
        if self.facts.tokenizer:
            return "The tokenizer adds no start token."
        return "Declare bos_id, if the rows should open with one."

    def finding(self, claim: Claim) -> Finding:
        if claim is not stream.start:
            judged = {stream.scored.id: self._scored, stream.advances.id: self._advances}
            return judged.get(claim.id, self._varied)()
        if claim in self.failures or not self.unopened:
            return super().finding(claim)
        if self.starts_inside and self.short_rows <= 1 + _REMAINDERS * self.rows:
            return variant("concatenated", f"{self.held_on} The start token stands within rows.")
        return self.unopened

    def _scored(self) -> Finding:
        parts = self.history.parts()
        whole, early, late = parts.values()
        rows = "documents" if self.packed else "rows"
        lines = [f"{'':14}{rows:>12}  tokens scored  without a label"]
        lines += (
            f"{name:14}{part['rows']:12,}  {_share(part, 'scored', 'tokens'):>13}  "
            f"{_share(part, 'unlabelled', 'rows'):>15}"
            for name, part in parts.items()
        )
        table, without = Text("\n".join(lines)), self.examples.get("without", [])
        if not whole["scored"]:
            return failed(f"None of {whole['tokens']:,} tokens is scored.", table, *without)
        for name, part in parts.items():
            enough = part is whole or part["rows"] >= FEWEST_ROWS
            if enough and not stream.scored(part["rows"], part["unlabelled"]):
                where = "" if part is whole else f" in the {name} of the stream"
                found = f"{part['unlabelled']:,} of {part['rows']:,} {rows} have no label{where}."
                note = "Are they cut short before the text that is scored?"
                return failed(found, table, *without, notes=[note])

        def over_time(count: str, of: str) -> str:
            first, last = _share(early, count, of), _share(late, count, of)
            return _share(whole, count, of) + f" ({first} early, {last} late)"

        return passed(
            f"Of {whole['tokens']:,} tokens, {over_time('scored', 'tokens')} are scored. "
            f"Of {whole['rows']:,} {rows}, {over_time('unlabelled', 'rows')} have no label.",
            *self.examples.get("with", []),
        )

    def _advances(self) -> Finding:
        if self.batches < 2:
            return skipped("There is only one batch.")
        found = f"Of {self.batches:,} batches, {self.repeats:,} only repeat rows of the one before."
        parts = self.history.parts().values()
        if all(part["repeated"] <= stream.STALLED * part["rows"] for part in parts):
            return passed(found)
        if self.repeats < _FEWEST_REPEATS:
            return inconclusive(f"{found} That is too few to tell from epochs.")
        note = "Is the loader's iterator made anew at each step, or does each worker yield it all?"
        return failed(found, notes=[note])

    def _varied(self) -> Finding:
        if (rows := self.sequences.total()) < FEWEST_ROWS // 2:
            return inconclusive(f"Only {rows} of the rows have a label.")
        [(token, count)] = self.labels.most_common(1)
        found = f"The commonest label, {token}, is {count:,} of {self.labels.total():,}."
        if stream.varied(self.labels, self.sequences):
            return passed(found)
        if count < stream.NEARLY_ALL * self.labels.total():
            found = f"Nearly all of {rows:,} rows have the same labels."
        return failed(f"{found} The model learns nothing else.", *self.examples.get("with", []))


def _share(part: dict[str, int], count: str, of: str) -> str:
    return f"{part[count] / max(part[of], 1):.1%}"
