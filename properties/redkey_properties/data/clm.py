"""Next-token batches: each position is scored against the token that follows it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness import causes
from redkey_properties.data.harness.batcher import BatcherCaller, CollatedBatch
from redkey_properties.data.harness.cases import AllBatches, EachBatch, spoilt_by, whole_sample
from redkey_properties.data.harness.collator import DataCase
from redkey_properties.data.harness.mends import other_forms
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals.next_token import TextEnds, WindowEnds
from redkey_properties.data.harness.with_loss import BatcherAndLoss, ShortBatches
from redkey_properties.engine.findings import (
    Finding,
    Inapplicable,
    Stop,
    inconclusive,
    skipped,
    variant,
)
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import NextTokenBatcher
from redkey_spec.claims import clm
from redkey_spec.relations import Exact, Same, all_hold
from redkey_spec.tokens import FEWEST_ROWS, ahead


@holds(clm.output, NextTokenBatcher, mends=other_forms)
@given(EachBatch())
def output(batcher: BatcherCaller, case: DataCase) -> Iterator[Exact]:
    subject, returned = batcher.subject, batcher.exchange(case).returned
    yield from clm.output(returned, subject.shifts, subject.vocab_size, subject.ignore_label)
    batcher.call(case)  # which requires `clm.every_row`, once it has looked for packed rows


@holds(clm.output, Batches)
@given(EachBatch())
def aligned(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    yield clm.aligned(batch.record.lengths)


@holds(clm.inputs, NextTokenBatcher, if_broken=causes.among(causes.UNDECLARED_BOS))
@given(EachBatch())
def inputs(batcher: BatcherCaller, case: DataCase) -> Iterator[Exact]:
    batch = batcher.call(case)
    yield from clm.inputs(batch.tokens, batch.inputs, batcher.subject.pad_id, batch.bos)


def _has_wrong_inputs(batcher: BatcherCaller, batch: CollatedBatch) -> bool:
    return not all_hold(clm.inputs(batch.tokens, batch.inputs, batcher.subject.pad_id, batch.bos))


def _is_misaligned(batcher: BatcherCaller, batch: CollatedBatch) -> bool:
    """Rows of 2 tokens hide a wrong shift, so a label must also be seen in its right place."""
    shifts, labels = batcher.subject.shifts, batch.labels
    right = batch.record.scored & (labels == ahead(batch.tokens, shifts, labels.shape[1]))
    seen = right[batch.places + shifts < batch.lengths - 1].any()
    return not (seen and all_hold(clm.shift(batch.tokens, batch.inputs, labels, shifts, False)))


_SPOILT = spoilt_by({clm.inputs: _has_wrong_inputs, clm.shift: _is_misaligned})


def _say_who_shifts(source: BatchSource[Any], held: Finding) -> Finding:
    if source.facts.shifts:
        return held.adding("The labels are shifted once. The loss must not shift them.")
    return held.adding("The labels are not shifted. The loss must shift them.")


@holds(
    clm.shift,
    NextTokenBatcher,
    Batches,
    unless=_SPOILT,
    if_broken=causes.among(*causes.OTHER_SHIFTS),
    if_held=_say_who_shifts,
)
@given(EachBatch())
def shift(source: BatchSource[Any], case: Any) -> Iterator[Exact]:
    batch, shifts = source.call(case), bool(source.facts.shifts)
    yield clm.shift(batch.tokens, batch.inputs, batch.labels, shifts, batch.untold.shift)


@holds(clm.shift, Batches)
@given(whole_sample)
def not_again(pipeline: Pipeline, _: None) -> Iterator[Exact]:
    for batch in pipeline.sample:
        yield clm.not_again(batch.record.names, pipeline.facts.guessed.get("shifts", False))


@holds(clm.eos, Batches)
@given(AllBatches(TextEnds))
def stops(pipeline: Pipeline, ends: TextEnds) -> Iterator[Exact]:
    yield clm.stops(ends.of_texts, ends.eoses, pipeline.facts.eos_id)


@holds(
    clm.eos,
    NextTokenBatcher,
    Batches,
    unless=_SPOILT,
    if_broken=causes.among(causes.EOS_TAKEN_FOR_PADDING),
)
@given(EachBatch(lambda _, batch: batch.eos_id is not None))
def eos(source: BatchSource[Any], case: Any) -> Iterator[Exact]:
    batch, shifts = source.call(case), bool(source.facts.shifts)
    yield clm.eos(batch.tokens, batch.labels, shifts, batch.eos_id, batch.untold.eos)


def _tells_padding(source: BatchSource[Any], batch: Batch) -> bool:
    record = batch.record
    return source.facts.pad_id is not None or record.keep is not None or bool(record.edges)


def _name_a_scored_first_token(source: BatchSource[Any], held: Finding) -> Finding:
    for batch in source.sample if source.facts.shifts and not source.recorded else ():
        if not batch.has_bos and batch.record.scored[batch.places == -1].any():
            return variant("first_token", held.message)
    return held


@holds(clm.padding, NextTokenBatcher, Batches, unless=_SPOILT, if_held=_name_a_scored_first_token)
@given(
    EachBatch(
        _tells_padding,
        otherwise="Declare pad_id, or record the attention_mask, if the rows are padded.",
    )
)
def padding(source: BatchSource[Any], case: Any) -> Iterator[Exact]:
    batch, shifts = source.call(case), bool(source.facts.shifts)
    yield clm.padding(batch.tokens, batch.labels, shifts, batch.untold.padding)


def _it_may_be_eos(pipeline: Pipeline, windows: WindowEnds, failure: Finding) -> Finding:
    firsts, lasts = windows.ends.T
    token, *others = np.unique(firsts[firsts == lasts])
    if others or pipeline.facts.eos_id is not None:
        return failure
    return inconclusive(f"Most rows begin and end with {token}, which may be EOS. Declare eos_id.")


@holds(clm.no_wrap, Batches, unless=_it_may_be_eos)
@given(AllBatches(WindowEnds))
def no_wrap(pipeline: Pipeline, windows: WindowEnds) -> Iterator[Exact]:
    if not pipeline.facts.shifts:
        raise Stop(
            skipped(Inapplicable("The labels are not shifted, so none lies beyond its window."))
        )
    if len(windows.ends) < FEWEST_ROWS // 2:
        raise Stop(skipped("Too few rows end in a label that could be their first input."))
    yield clm.no_wrap(*windows.ends.T)


@holds(
    clm.with_loss,
    NextTokenBatcher,
    needs=declared("loss"),
    if_broken=causes.among(causes.BOTH_OR_NEITHER),
)
@given(ShortBatches)
def with_loss(both: BatcherAndLoss, case: DataCase) -> Iterator[Same]:
    scored, shifts = both.score(case), both.subject.shifts
    yield clm.with_loss(scored.value, both.fitting(case, shifts) or scored.readings[0], shifts)
