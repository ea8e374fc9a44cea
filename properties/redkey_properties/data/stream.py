"""A stream of batches gives a model something to learn, whatever its objective."""

from collections.abc import Iterator

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.cases import AllBatches, EachBatch
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.totals.learning import LabelCounts, Scoring
from redkey_properties.data.harness.totals.repetition import RowRepeats
from redkey_properties.data.harness.totals.start import Openings, tells_from_padding
from redkey_properties.engine.findings import Inapplicable, Stop, inconclusive, skipped
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.subjects.batches import Batches
from redkey_spec.claims import stream
from redkey_spec.relations import Exact
from redkey_spec.tokens import FEWEST_ROWS


@holds(stream.scored, Batches)
@given(AllBatches(Scoring))
def scored(pipeline: Pipeline, found: Scoring) -> Iterator[Exact]:
    yield from stream.scored(found.unlabelled)


@holds(stream.advances, Batches)
@given(AllBatches(RowRepeats))
def advances(pipeline: Pipeline, rows: RowRepeats) -> Iterator[Exact]:
    seen = rows.repetition
    if seen.batches < 2 and seen.rows < FEWEST_ROWS:
        raise Stop(skipped("There are too few rows to tell if they repeat."))
    yield from stream.advances(seen)


@holds(stream.varied, Batches)
@given(AllBatches(LabelCounts))
def varied(pipeline: Pipeline, found: LabelCounts) -> Iterator[Exact]:
    if (rows := found.sequences.total()) < FEWEST_ROWS // 2:
        raise Stop(inconclusive(f"Only {rows} of the rows have a label."))
    yield from stream.varied(found.labels, found.sequences)


_NO_MASK = Inapplicable("The batches have no attention mask.")


@holds(stream.mask, Batches)
@given(EachBatch(lambda _, batch: batch.record.keep is not None, otherwise=_NO_MASK))
def mask(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    assert batch.record.keep is not None
    yield stream.mask(batch.text, batch.record.keep, batch.padding_in_view)


@holds(stream.start, Batches)
@given(AllBatches(Openings))
def opens_rows(pipeline: Pipeline, found: Openings) -> Iterator[Exact]:
    for each in found.doubles:
        yield stream.not_doubled(each.found)
    bos_id = pipeline.facts.bos_id
    yield stream.opens_rows(found.rows, found.unopened, found.short, found.inside, bos_id)


@holds(stream.start, Batches)
@given(EachBatch(lambda _, batch: tells_from_padding(batch, batch.facts.bos_id)))
def start(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    real, facts = batch.real, pipeline.facts
    text, firsts, edges = batch.text[real], batch.firsts[real], batch.edges[real]
    yield from stream.start(text, firsts, edges, facts.bos_id, facts.eos_id, not real.all())
