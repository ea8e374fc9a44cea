"""Recorded pairs of source and target: the decoder predicts the target, and then stops."""

from collections.abc import Iterable, Iterator

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.records import ABSENT
from redkey_properties.data.harness.cases import AllBatches, EachBatch
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.totals.targets import Copies, TargetEnds
from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.subjects.batches import Batches
from redkey_spec.claims import seq2seq, span
from redkey_spec.inputs import Mask
from redkey_spec.relations import Exact
from redkey_spec.tokens import FEWEST_ROWS


@holds(span.output, Batches)
@holds(seq2seq.output, Batches)
@given(EachBatch())
def output(pipeline: Pipeline, batch: Batch) -> Iterable[Exact]:
    """A batch can't be read unless `seq2seq.output` holds of it, so that is required by then."""
    return ()


def _hidden(batch: Batch) -> Mask:
    keep = batch.record.keep
    return np.zeros(batch.inputs.shape, bool) if keep is None else ~keep & (batch.inputs != ABSENT)


@holds(span.padding, Batches)
@holds(seq2seq.padding, Batches)
@given(
    EachBatch(
        lambda _, batch: batch.facts.pad_id is not None or _hidden(batch).any(),
        otherwise="Declare pad_id, if the targets are padded.",
    )
)
def padding(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    facts = pipeline.facts
    rule = span.padding if facts.objective == "span" else seq2seq.padding
    yield from rule(batch.inputs, _hidden(batch), batch.labels, facts.pad_id, facts.eos_id)


@holds(seq2seq.target, Batches)
@given(AllBatches(Copies))
def target(pipeline: Pipeline, found: Copies) -> Iterator[Exact]:
    if found.targets < FEWEST_ROWS // 2:
        raise Stop(inconclusive(f"Only {found.targets} of the rows have a label."))
    yield seq2seq.target(found.targets, found.copies)


@holds(seq2seq.eos, Batches)
@given(AllBatches(TargetEnds))
def most_end(pipeline: Pipeline, ends: TargetEnds) -> Iterator[Exact]:
    ends.require_enough()
    yield seq2seq.some_eos(pipeline.facts.eos_id)
    yield seq2seq.mostly_whole(ends.targets, ends.cut_short, pipeline.facts.eos_id)


@holds(seq2seq.eos, Batches)
@given(EachBatch(lambda _, batch: batch.facts.eos_id is not None))
def eos(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    yield seq2seq.eos(batch.labels, pipeline.facts.eos_id, pipeline.once(TargetEnds).longest)


@holds(seq2seq.decoder_input, Batches)
@given(
    EachBatch(
        lambda _, batch: batch.record.decoder_inputs is not None,
        otherwise="Record decoder_input_ids, unless the model makes them itself.",
    )
)
def decoder_input(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    assert batch.record.decoder_inputs is not None
    yield seq2seq.decoder_input(batch.record.decoder_inputs, batch.labels)
