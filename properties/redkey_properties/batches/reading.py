"""Drawing the batches, up to a number of tokens: a pipeline may never end."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from redkey_properties.batches.columns import Columns, NoLabels, columns, grouped, with_inputs
from redkey_properties.batches.indexed import Indexed, Runs, indexed
from redkey_properties.batches.pairing import loads_pairs
from redkey_properties.batches.records import Record, Whereabouts, read
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.batches import Batches, in_order
from redkey_spec.errors import UsageError

_GLANCE = 32  # items, by which to tell how many tokens there are
_LEAST = 64  # tokens that a batch counts for, however small it is


class BatchReader:
    """Once `records` is spent, the attributes say how far it got."""

    def __init__(self, trial: Trial[Batches], vocab_size: int | None) -> None:
        self._trial, self._vocab_size = trial, vocab_size
        self._allowance = trial.effort(10**6, 2 * 10**7, 10**9)
        self.broken: Finding | None = None  # the batch that could not be read
        self.glance: list[Record] = []  # a few from end to end, if the source has an index
        self.only_ids = self.to_the_end = self.loads_pairs = False
        self.no_labels: NoLabels | None = None  # it stands, unless the batches prove to be pairs
        self.coverage = ""

    def records(self) -> Iterator[Record]:
        try:
            source = self._trial.call("source")
            [index] = self._drawn(map(indexed, [source]))
        except Stop as stop:
            self.broken = stop.finding
            return
        self.loads_pairs = loads_pairs(source)
        records = self._start(source) if index is None else self._sample(index)
        yield from (record for record in records if record.inputs.size and record.labels.size)

    def _start(self, source: Any) -> Iterator[Record]:
        tokens = spent = 0
        items = self._drawn(chain.from_iterable(map(in_order, [source])))
        for record in self._read(enumerate(items)):
            if spent >= self._allowance:
                self.coverage = (
                    f"Only the first {tokens:,} tokens were read: the stream goes on, and can't be "
                    "skipped through."
                )
                return
            yield record
            tokens += record.token_count
            spent += max(record.inputs.size, _LEAST)
        self.to_the_end = True

    def _sample(self, source: Indexed) -> Iterator[Record]:
        """The same share of each part, so that data in any order is weighed as it is."""
        self.only_ids, self.to_the_end = source.only_ids, True
        runs: Runs = [range(len(source))]
        if len(source) > _GLANCE:
            self.glance = list(self._take(source, source.spread(_GLANCE)))
            tokens = sum(
                max(r.token_count, 1 if r.whereabouts.gathered else _LEAST) for r in self.glance
            )
            items = sum(r.whereabouts.items(len(r.inputs)) for r in self.glance)
            runs = source.sample(self._allowance * items // max(tokens, 1))
        yield from self._take(source, runs)
        if (count := sum(map(len, runs))) < len(source):
            items_are = "rows" if self.glance and self.glance[0].whereabouts.gathered else "batches"
            self.coverage = (
                f"{count:,} of {len(source):,} {items_are} were read, spread from the first to the "
                "last."
            )

    def _take(self, source: Indexed, runs: Runs) -> Iterator[Record]:
        items = self._drawn(chain.from_iterable(map(source.take, [runs])))
        return self._read(zip(chain(*runs), items, strict=False), source.files())

    def _read(
        self, items: Iterable[tuple[int, Any]], files: Iterable[tuple[int, str]] = ()
    ) -> Iterator[Record]:
        files, following, where = list(files), -1, ""
        try:
            for index, gathered, found in grouped(items, self._columns):
                at = Whereabouts(index, gathered, index == following, files)
                where = f"In {at.name()}."
                record = read(found, self._vocab_size, self._trial.subject.ignore_label, at)
                yield record
                following = index + record.whereabouts.items(len(record.inputs))
                where = f"After {at.name()}."
        except Stop as stop:
            self.broken = stop.finding.plus(note=where)

    def _columns(self, item: Any) -> Columns:
        try:
            found = columns(item)
        except NoLabels as refusal:
            if (found := with_inputs(item)).single:
                raise
            self.no_labels = refusal
        self.loads_pairs |= found.has_sides
        return found

    def _drawn(self, items: Iterator[Any]) -> Iterator[Any]:
        """Each step runs the user's code, and so is a call of the subject."""
        try:
            while drawn := self._trial.call("draw", items):
                yield drawn[0]
        except Stop as stop:
            if isinstance(stop.__context__, UsageError):  # a damaged file is no verdict
                raise stop.__context__ from None
            raise
