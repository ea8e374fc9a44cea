"""Preference pairs: two different replies to one prompt, and exactly they are scored."""

from collections.abc import Iterator
from dataclasses import replace

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.cases import AllBatches, EachBatch
from redkey_properties.data.harness.causes import among
from redkey_properties.data.harness.pair_causes import MISSCORED, TIED, UNPAIRED
from redkey_properties.data.harness.pairs import PairFinder, is_paired
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.totals.preferences import Prompts, Replies, Ties
from redkey_properties.engine.findings import Finding, Stop, skipped
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.subjects.batches import Batches
from redkey_spec.claims import preference
from redkey_spec.relations import Exact

_NO_PAIR = "No row has a token."
_NO_LABELS = "The rows have no labels and no mask of the replies, as for a reward model."


@holds(preference.output, Batches)
@given(EachBatch())
def output(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    rows = int(batch.firsts.sum()) if batch.record.aligned else 0
    yield from preference.output(batch.record.lengths, rows)


def _with_both_sides(pipeline: Pipeline, batch: Batch, failure: Finding) -> Finding:
    finder = pipeline.once(PairFinder)
    pairs, row = finder.pairs(batch), batch.firsts[batch.real][: failure.at[0][0] + 1].sum() - 1
    shown = replace(failure, evidence=tuple(finder.both_sides(pairs, row % len(pairs))))
    return among(*UNPAIRED)(pipeline, batch, shown)


@holds(preference.prompt, Batches, if_broken=_with_both_sides)
@given(EachBatch(lambda _, batch: is_paired(batch), otherwise=_NO_PAIR))
def prompt(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    finder = pipeline.once(PairFinder)
    yield finder.placed(batch, preference.prompt(finder.pairs(batch)))


@holds(preference.prompt, Batches, if_broken=among(*UNPAIRED))
@given(AllBatches(Prompts))
def related(pipeline: Pipeline, found: Prompts) -> Iterator[Exact]:
    if found.by_likeness:
        yield preference.related(found.unmarked, found.alike)


@holds(preference.differ, Batches, if_broken=among(*TIED))
@given(AllBatches(Ties))
def differ(pipeline: Pipeline, found: Ties) -> Iterator[Exact]:
    yield from preference.differ(found.pairs, found.identical, found.cut, found.longest_run)


@holds(preference.scored, Batches, if_broken=among(*MISSCORED))
@given(EachBatch(lambda _, batch: is_paired(batch) and batch.record.has_labels, _NO_LABELS))
def scored(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    yield from pipeline.once(PairFinder).scoring(batch)


@holds(preference.scored, Batches, if_broken=among(*MISSCORED))
@given(AllBatches(Replies))
def in_most_pairs(pipeline: Pipeline, found: Replies) -> Iterator[Exact]:
    if not any(batch.record.has_labels for batch in pipeline.sample):
        raise Stop(skipped(_NO_LABELS))
    yield from preference.prompts_left_out(found.pairs, found.bare, found.echoing)
    yield from preference.end_tokens(found.replies, found.ended, found.unended, found.end)
