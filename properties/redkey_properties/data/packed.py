"""Packed rows: what marks the documents' edges is right, and no label crosses one."""

from collections.abc import Iterator
from typing import Any

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.batcher import GIVEN_ROWS, BatcherCaller
from redkey_properties.data.harness.cases import AllBatches, EachBatch
from redkey_properties.data.harness.collator import DataCase
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals.packing import (
    NOT_PACKED,
    Crossings,
    Edges,
    first_position,
)
from redkey_properties.engine.findings import Finding, skipped
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import NextTokenBatcher
from redkey_spec.claims import packed
from redkey_spec.relations import Exact


def _has_positions(source: BatchSource[Any], batch: Batch) -> bool:
    return batch.packed is not None and batch.packed.record.positions is not None


@holds(packed.positions, NextTokenBatcher, Batches)
@given(EachBatch(_has_positions, otherwise=NOT_PACKED))
def positions(source: BatchSource[Any], case: Any) -> Iterator[Exact]:
    if (batch := source.call(case).packed) and batch.record.positions is not None:
        given, firsts = batch.record.positions[batch.real], batch.row_firsts[batch.real]
        known = batch.starts.get(GIVEN_ROWS, False)
        yield packed.positions(given, firsts, source.once(first_position), known)


def _marks_an_edge(source: BatchSource[Any], made: Batch) -> bool:
    """Positions that count on through a line make it plain concatenation."""
    if not (batch := made.packed):
        return False
    return any(
        (edges & batch.real & ~batch.row_firsts).any() for edges in batch.record.edges.values()
    )


def _has_two_accounts(source: BatchSource[Any], batch: Batch) -> bool:
    """Of its edges: by the rows that a batcher was given, by a second column, or by EOS."""
    if not source.recorded:
        return _marks_an_edge(source, batch)
    joins = batch.packed and source.once(Edges).joins(batch)
    by_eos = joins and joins.judged.any() and joins.eos_id in joins.text
    return bool(batch.packed and (by_eos or len(batch.starts) > 1))


def _why_only_one(source: BatchSource[Any]) -> Finding:
    if not (source.recorded and source.once(Edges).edges):
        return skipped(NOT_PACKED)
    if source.facts.eos_id is None:
        return skipped("Declare eos_id, to hold the documents' edges against it.")
    return skipped("Only one column gives the edges, and no EOS shows where a document ends.")


@holds(packed.edges, NextTokenBatcher, Batches)
@given(EachBatch(_has_two_accounts, otherwise=_why_only_one))
def edges(source: BatchSource[Any], case: Any) -> Iterator[Exact]:
    if batch := source.call(case).packed:
        yield packed.edges(batch.starts, batch.row_firsts[batch.real])
        if source.recorded and (joins := source.once(Edges).joins(batch)):
            yield from packed.beside_eos(joins)


@holds(packed.edges, Batches)
@given(AllBatches(Edges))
def mostly_after_eos(pipeline: Pipeline, found: Edges) -> Iterator[Exact]:
    yield packed.mostly_after_eos(found.judged, found.astray, found.eoses, pipeline.facts.eos_id)


@holds(packed.labels, NextTokenBatcher)
@given(EachBatch(_marks_an_edge, otherwise=NOT_PACKED))
def labels(batcher: BatcherCaller, case: DataCase) -> Iterator[Exact]:
    if batch := batcher.call(case).packed:
        yield packed.labels(batch.predicted, batch.edges)


@holds(packed.labels, Batches)
@given(AllBatches(Crossings))
def by_chance_at_most(pipeline: Pipeline, found: Crossings) -> Iterator[Exact]:
    yield packed.by_chance_at_most(found.crossing, found.scored)
