"""Masking: which tokens are selected, what becomes of them, and what they are scored against."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness import causes, masker
from redkey_properties.data.harness.cases import AllBatches, EachBatch, measured, whole_sample
from redkey_properties.data.harness.collator import DataCase
from redkey_properties.data.harness.counts import naming
from redkey_properties.data.harness.masker import MaskedBatch, MaskerCaller, OrdinaryTokens
from redkey_properties.data.harness.mends import other_forms
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals.masked import (
    Branches,
    MaskRepeats,
    Selections,
    counted_rows,
    fresh_part,
)
from redkey_properties.engine.findings import (
    Finding,
    Inapplicable,
    Stop,
    inconclusive,
    passed,
    skipped,
)
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds, named
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import Masker
from redkey_spec.claims import mlm
from redkey_spec.relations import Exact, Share
from redkey_spec.row_counts import percent

_NO_MASK_ID = "Declare mask_id: no token usually stands in for the labels."
_FEWEST_SELECTED = 30  # for most of them to stay unchanged by no chance


@holds(mlm.output, Masker, mends=other_forms)
@given(EachBatch())
def output(source: MaskerCaller, case: DataCase) -> Iterator[Exact]:
    call, subject = source.exchange(case), source.subject
    yield from mlm.output(call.given.ids, call.returned, subject.vocab_size, subject.ignore_label)


@holds(mlm.output, Batches)
@given(EachBatch())
def aligned(pipeline: Pipeline, batch: Batch) -> Iterator[Exact]:
    yield mlm.aligned(batch.record.lengths)


@holds(
    mlm.labels,
    Masker,
    Batches,
    if_broken=causes.among(causes.LABELS_COPIED_LATE, causes.OTHER_IGNORE_LABEL),
)
@given(EachBatch(lambda _, batch: batch.facts.mask_id is not None, otherwise=_NO_MASK_ID))
def labels(source: BatchSource[Any], case: Any) -> Iterator[Exact]:
    batch = source.call(case)
    yield from mlm.labels(
        batch.text, batch.inputs, batch.labels, batch.ordinary, batch.facts.mask_id
    )


def _tells_specials(source: BatchSource[Any], batch: Batch) -> bool:
    return not source.recorded or bool(batch.facts.specials) or batch.record.keep is not None


@holds(mlm.specials, Masker, Batches, if_broken=causes.among(causes.LEFT_PADDING))
@given(EachBatch(_tells_specials, otherwise="Declare cls_id, sep_id or pad_id."))
def specials(source: BatchSource[Any], case: Any) -> Iterator[Exact]:
    batch = source.call(case)
    yield from mlm.specials(batch.text, batch.inputs, batch.labels, batch.ordinary, batch.real)


@holds(mlm.untouched, Masker)
@given(EachBatch())
def untouched(source: MaskerCaller, case: DataCase) -> Iterator[Exact]:
    batch = source.call(case)
    yield mlm.untouched(batch.text, batch.inputs, batch.labels, batch.ordinary)


@holds(mlm.independent, Masker)
@given(measured(masker.one_batch_again))
def varies(source: MaskerCaller, calls: tuple[MaskedBatch, ...]) -> Iterator[Exact]:
    yield mlm.varies(np.array([batch.selected for batch in calls]), calls[0].ordinary)


@holds(mlm.independent, Masker, Batches)
@given(AllBatches(MaskRepeats, of=lambda source: [*masker.one_batch_again(source), *source.sample]))
def independent(source: BatchSource[Any], masks: MaskRepeats) -> Iterator[Share]:
    yield from mlm.independent(masks.repeats.counts)


@holds(
    mlm.rate,
    Masker,
    Batches,
    if_broken=causes.among(causes.UNDECLARED_CAP, causes.PADDING_COUNTED),
    if_held=lambda source, held: naming(source.once(counted_rows)[0].way, held),
)
@given(AllBatches(Selections, of=masker.fresh_selections))
def rate(source: BatchSource[Any], _: Selections) -> Iterator[Exact | Share]:
    rate, cap = source.facts.rate, source.facts.max_predictions
    for rows in source.once(counted_rows):
        if rows.way:
            yield from mlm.rate(rows.seen, rows.way, rate, cap, rows.what, rows.spared)
        else:
            yield mlm.rough_rate(rows.seen, rate, cap, rows.what, rows.fresh)


@holds(mlm.positions, Masker, if_broken=causes.among(causes.SPARED_ID))
@given(measured(masker.ordinary_tokens))
def positions(source: MaskerCaller, tokens: OrdinaryTokens) -> Iterator[Share]:
    vocabulary, rate = source.trial.ordinary_ids, source.subject.rate
    yield from mlm.positions(
        tokens.ids, tokens.selected, tokens.segments, tokens.lengths, vocabulary, rate
    )


@holds(mlm.split, Masker, Batches)
@given(AllBatches(Branches, of=masker.fresh_hidings))
def split(source: BatchSource[Any], found: Branches) -> Iterator[Share]:
    if source.facts.mask_id is None:
        raise Stop(skipped(_NO_MASK_ID))
    fresh = fresh_part(source, found.taken.sum())
    yield from mlm.split(found.taken, found.neighbours, source.facts.split, found.choices, fresh)


def _draws_random_tokens(subject: Masker) -> str:
    return "" if subject.split[1] else Inapplicable("The declared split has no random tokens.")


@holds(mlm.random_tokens, Masker, needs=_draws_random_tokens)
@given(whole_sample)
def random_tokens(source: MaskerCaller, _: None) -> Iterator[Share]:
    drawn, original = masker.random_tokens(source)
    vocabulary, size = source.trial.ordinary_ids, source.subject.vocab_size
    yield from mlm.random_tokens(drawn, original, vocabulary, size)


@holds(mlm.whole_words, Masker, needs=named("mask", "words"))
@given(EachBatch())
def whole_words(source: MaskerCaller, case: DataCase) -> Iterator[Exact]:
    batch = source.call(case)
    yield mlm.whole_words(batch.selected, batch.given.words)


def _name_the_budget(source: MaskerCaller, held: Finding) -> Finding:
    subject, rows = source.subject, masker.word_counts(source.once(masker.of_whole_words))
    unit = rows.budget(subject.rate, subject.max_predictions)
    budget = f"Each row's budget is {percent(subject.rate)} of its {unit}."
    return passed(budget) if unit else held


def _say_if_single_tokens_hold(source: MaskerCaller, case: Any, failure: Finding) -> Finding:
    note = "It holds while every word is a single token."
    return failure.plus(note=note) if source.trial.verdict(mlm.rate).held else failure


@holds(mlm.whole_words, Masker, if_held=_name_the_budget, if_broken=_say_if_single_tokens_hold)
@given(measured(masker.of_whole_words))
def word_rate(source: MaskerCaller, batches: tuple[MaskedBatch, ...]) -> Iterator[Exact | Share]:
    subject = source.subject
    yield from mlm.word_rate(masker.word_counts(batches), subject.rate, subject.max_predictions)


@holds(mlm.hidden, Batches)
@given(AllBatches(Branches))
def hidden(pipeline: Pipeline, found: Branches) -> Iterator[Exact]:
    selected, unchanged = found.taken.sum(), found.taken[2].sum()
    if selected < _FEWEST_SELECTED:
        raise Stop(inconclusive(f"Only {selected} tokens are selected."))
    yield mlm.hidden(selected, unchanged, pipeline.facts.split)
