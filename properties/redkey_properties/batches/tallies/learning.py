"""Whether there is something to learn, for any objective."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.tallies.history import History, Stretch
from redkey_properties.batches.tallies.tally import FEWEST_ROWS, Tally
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_spec.claim import Claim
from redkey_spec.claims import stream
from redkey_spec.evidence import Evidence, Text
from redkey_spec.inputs import Ids, Mask

_KEYS = 1024  # among which the rows' labels are spread, so that their count stays small
_BY_CHANCE = 0.1  # a masker may leave a row without a label this often, if the row is short
_SHOWN = 256  # tokens that are decoded on each side of a first label
_EMPTY = 2  # tokens: an empty text may still have a start token and EOS
_SHORT_STRETCHES = 1 / 8, 1 / 16, 1 / 32, 1 / 64  # of the rows


class LearningTally(Tally):
    CLAIMS = stream.scored, stream.varied

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        # Of the rows without a label, those too short to have one and those as long as any.
        self.history = History("tokens", "scored", "unlabelled", "short", "long")
        self.longest = self.labelled_long = 0
        self.labels: Counter[int] = Counter()
        self.sequences: Counter[Hashable] = Counter()
        self.examples: dict[str, list[Evidence]] = {}  # a row with labels, and one without
        self.packed = False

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
        self._record(tokens, labels, unlabelled)

        found, counts = np.unique(record.labels[scored], return_counts=True)
        self.labels.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        sequences = np.split(record.labels[scored], labels.cumsum()[:-1])
        self.sequences.update(hash(tuple(each.tolist())) % _KEYS for each in sequences if len(each))
        for name, rows in {"with": scored.any(axis=1), "without": ~scored.any(axis=1)}.items():
            if name not in self.examples and rows.any():
                row = int(rows.argmax())
                self.examples[name] = [*batch.passages(row, int(scored[row].argmax()), _SHOWN)]

    def _record(self, tokens: Ids, labels: Ids, unlabelled: Mask) -> None:
        if tokens.max() > self.longest:
            self.history.forget("long")
            self.longest, self.labelled_long = int(tokens.max()), 0
        short, long = tokens <= _EMPTY, (tokens == self.longest) & (tokens > _EMPTY)
        self.labelled_long += int((long & ~unlabelled).sum())
        self.history.add(tokens, labels, unlabelled, unlabelled & short, unlabelled & long)

    def untried(self, claim: Claim) -> str:
        return "There is no row."

    def finding(self, claim: Claim) -> Finding:
        return self._scored() if claim is stream.scored else self._varied()

    def _scored(self) -> Finding:
        whole, rows = self.history.whole, "documents" if self.packed else "rows"
        parts = {"in all": whole}
        if self.to_the_end:  # or else nothing that was read is late
            quarters = list(self.history.stretches(1 / 4))
            parts |= {"first quarter": quarters[0].sums, "last quarter": quarters[-1].sums}
        lines = [f"{'':14}{rows:>12}  tokens scored  without a label"]
        lines += (
            f"{name:14}{part['rows']:12,}  {_share(part, 'scored', 'tokens'):>13}  "
            f"{_share(part, 'unlabelled', 'rows'):>15}"
            for name, part in parts.items()
        )
        table, without = Text("\n".join(lines)), self.examples.get("without", [])
        if not whole["scored"]:
            return failed(f"None of {whole['tokens']:,} tokens is scored.", table, *without)
        if gap := self._without_labels():
            found = f"{gap.sums['unlabelled']:,} of {gap.sums['rows']:,} {rows} have no label"
            if gap.sums != whole:
                found += f", from {gap.start:.0%} to {gap.end:.0%} of the way through those read"
            note = "Are they cut short before the text that is scored?"
            return failed(f"{found}.", table, *without, notes=[note])

        def over_time(count: str, of: str) -> str:
            overall, *ends = (_share(part, count, of) for part in parts.values())
            return f"{overall} ({ends[0]} early, {ends[1]} late)" if ends else overall

        return passed(
            f"Of {whole['tokens']:,} tokens, {over_time('scored', 'tokens')} are scored. "
            f"Of {whole['rows']:,} {rows}, {over_time('unlabelled', 'rows')} have no label.",
            *self.examples.get("with", []),
        )

    def _without_labels(self) -> Stretch | None:
        """Where the claim breaks. Sorting by length gathers the empty rows and those cut short."""
        whole = self.history.whole
        if not stream.scored(whole["rows"], whole["unlabelled"]):
            return Stretch(0, 1, whole)
        # A row's length shows that it was cut only if those with a label are mostly shorter.
        cut = self.labelled_long < (whole["rows"] - whole["unlabelled"]) / 2

        def unexplained(stretch: Stretch) -> int:
            return stretch.sums["unlabelled"] - stretch.sums["short"] - cut * stretch.sums["long"]

        worst = max(self.history.stretches(1 / 4), key=unexplained)
        rows = worst.sums["rows"]
        if rows >= FEWEST_ROWS and not stream.scored(rows, unexplained(worst)):
            return worst
        for share in _SHORT_STRETCHES:
            for each in self.history.stretches(share):
                if stream.is_deserted(
                    each.sums["rows"] - each.sums["unlabelled"], unexplained(each)
                ):
                    return each
        return None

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
