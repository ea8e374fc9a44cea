"""Span corruption: the layout of source and target, and where and how much is removed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from redkey_properties.batches.batch import RecordedExample
from redkey_properties.data.harness import causes
from redkey_properties.data.harness.cases import AllBatches, EachBatch, measured, spoilt_by
from redkey_properties.data.harness.collator import DataCase
from redkey_properties.data.harness.corrupter import (
    REPEATED,
    TOO_FEW_SENTINELS,
    Corrupted,
    CorrupterCaller,
    Densities,
    SpanLengths,
    SpanPlaces,
    one_of_each_layout,
)
from redkey_properties.data.harness.counts import naming
from redkey_properties.data.harness.mends import other_forms
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.totals.targets import TargetEnds
from redkey_properties.engine.findings import Finding, inconclusive, skipped, variant
from redkey_properties.engine.judges.exact import excerpt
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import SpanCorrupter
from redkey_spec.claims import span
from redkey_spec.relations import Exact, Share

_SPOILT = spoilt_by(
    {
        # A target without EOS was cut short, unless none has one.
        span.eos: lambda corrupter, example: corrupter.some_end_well and not example.ends_well,
        span.no_leak: lambda _, example: example.size > len(example.text),
        # Tokens that get lost leave some spans empty, and others only short.
        span.sentinels: lambda corrupter, example: (
            not example.has_right_sentinels
            or (corrupter.loses_tokens and example.size < len(example.text))
        ),
    }
)


@holds(span.output, SpanCorrupter, mends=other_forms)
@given(EachBatch())
def output(corrupter: CorrupterCaller, case: DataCase) -> Iterator[Exact]:
    subject, returned = corrupter.subject, corrupter.exchange(case).returned
    yield from span.output(returned, subject.vocab_size, subject.ignore_label)


@holds(span.eos, Batches)
@given(AllBatches(TargetEnds))
def some_eos(pipeline: Pipeline, ends: TargetEnds) -> Iterator[Exact]:
    ends.require_enough()
    yield span.some_eos(pipeline.facts.eos_id)


def _name_sources_without_eos(source: Any, held: Finding) -> Finding:
    if source.recorded or source.sources_end:
        return held
    return variant("target_only", held.message, excerpt(source.sample[0].shown))


@holds(span.eos, SpanCorrupter, Batches, if_held=_name_sources_without_eos)
@given(EachBatch(lambda _, example: example.eos_id is not None, by_row=True))
def eos(source: Any, case: Any) -> Iterator[Exact]:
    yield from span.eos(source.call(case), not source.recorded and source.sources_end)


@holds(span.no_leak, SpanCorrupter)
@given(EachBatch())
def no_leak(corrupter: CorrupterCaller, case: DataCase) -> Iterator[Exact]:
    example = corrupter.call(case)
    yield from span.no_leak(example, example.text)


def _shows_its_sentinels(source: Any, example: Any) -> bool:
    """A recorded target that fills its row and has no EOS was cut short."""
    full = isinstance(example, RecordedExample) and example.fills_its_row
    cut_short = full and example.eos_id is not None and example.eos_id not in example.target[-1:]
    return len(example.sentinel_ids) > 0 and not cut_short


def _why_no_sentinels(pipeline: Pipeline) -> Finding:
    if not len(pipeline.facts.sentinel_ids):
        return skipped("Declare sentinel_ids.")
    return inconclusive("Every target lacks its EOS, and may have been cut short.")


@holds(span.sentinels, SpanCorrupter, Batches, unless=_SPOILT)
@given(EachBatch(_shows_its_sentinels, otherwise=_why_no_sentinels, by_row=True))
def sentinels(source: Any, case: Any) -> Iterator[Exact]:
    yield from span.sentinels(source.call(case))


def _name_the_layout(corrupter: CorrupterCaller, held: Finding) -> Finding:
    for name, has_it in ("no_opening_sentinel", "opens"), ("no_closing_sentinel", "closes"):
        for example in corrupter.sample:
            if example.spans and not getattr(example, has_it) and example.has_right_sentinels:
                return variant(name, held.message, excerpt(example.shown))
    return held


@holds(span.sentinels, SpanCorrupter, if_held=_name_the_layout)
@given(measured(one_of_each_layout))
def one_layout(corrupter: CorrupterCaller, examples: tuple[Corrupted, ...]) -> Iterator[Exact]:
    yield from span.one_layout(examples)


@holds(span.rebuilds, SpanCorrupter, unless=_SPOILT)
@given(EachBatch())
def rebuilds(corrupter: CorrupterCaller, case: DataCase) -> Iterator[Exact]:
    example = corrupter.call(case)
    yield from span.rebuilds(example, example.text)


def _how_to_give_it(source: Any) -> Finding:
    if source.recorded:
        return skipped("Record decoder_input_ids, unless the model makes them itself.")
    return skipped("Let `corrupt` return the decoder's input as a third item.")


@holds(span.decoder_input, SpanCorrupter, Batches)
@given(EachBatch(lambda _, each: each.decoder_input is not None, _how_to_give_it, by_row=True))
def decoder_input(source: Any, case: Any) -> Iterator[Exact]:
    example, start_id = source.call(case), None if source.recorded else source.subject.start_id
    yield from span.decoder_input(example.decoder_input, example.target, start_id)


def _name_fixed_ends(corrupter: CorrupterCaller, held: Finding) -> Finding:
    if not span.ends_removed(corrupter.once(SpanPlaces).masks):
        return held
    found = f"Every text started kept, and ended removed. {held.message}"
    return variant("ends_removed", found, *held.evidence)


@holds(
    span.random,
    SpanCorrupter,
    if_broken=lambda source, _, failure: source.once(SpanPlaces).repeats.explained(failure),
    if_held=_name_fixed_ends,
)
@given(measured(SpanPlaces))
def random(corrupter: CorrupterCaller, spans: SpanPlaces) -> Iterator[Exact | Share]:
    yield span.varies(spans.again, corrupter.subject.mean_span)
    yield from span.random(spans.repeats.counts, spans.masks, spans.places)


def _name_the_count(corrupter: CorrupterCaller, held: Finding) -> Finding:
    texts = corrupter.once(Densities)
    return naming(texts.count, held) if len(texts.free.lengths) else inconclusive(TOO_FEW_SENTINELS)


def _unless_one_unlucky_draw(corrupter: CorrupterCaller, case: Any, failure: Finding) -> Finding:
    texts = corrupter.once(Densities)
    lengths, removed, _ = texts.free if len(texts.free.lengths) else texts.scarce
    return inconclusive(REPEATED) if corrupter.repeats_its_draws(removed, lengths) else failure


@holds(span.density, SpanCorrupter, if_held=_name_the_count, if_broken=_unless_one_unlucky_draw)
@given(measured(Densities))
def density(corrupter: CorrupterCaller, texts: Densities) -> Iterator[Exact | Share]:
    subject = corrupter.subject
    noise = subject.density, subject.mean_span
    if texts.count:
        yield from span.density(texts.seen, texts.count, subject.density)
    elif len(texts.free.lengths):
        yield span.in_whole_spans(texts.free, *noise)
    if len(texts.scarce.lengths):
        yield span.with_few_sentinels(texts.scarce, *noise, len(subject.sentinel_ids))


def _with_the_mean(corrupter: CorrupterCaller, finding: Finding) -> Finding:
    mean = f"A span has {corrupter.once(SpanLengths).mean:.2f} tokens on average."
    return replace(finding, message=f"{mean} {finding.message}")


def _name_single_tokens(corrupter: CorrupterCaller, held: Finding) -> Finding:
    spans, held = corrupter.once(SpanLengths), _with_the_mean(corrupter, held)
    if not (corrupter.subject.mean_span or 0) < spans.by_chance < 1.05 * spans.mean:
        return held
    if not spans.own_draws.held:
        return inconclusive(f"{held.message} There are too few to tell if tokens touch by chance.")
    return variant("single_tokens", held.message, *held.evidence)


def _why_that_length(corrupter: CorrupterCaller, case: Any, failure: Finding) -> Finding:
    explain = causes.among(causes.TOKENS_DRAWN_SINGLY)
    return explain(corrupter, case, _with_the_mean(corrupter, failure))


@holds(
    span.length,
    SpanCorrupter,
    needs=declared("mean_span"),
    if_broken=_why_that_length,
    if_held=_name_single_tokens,
)
@given(measured(SpanLengths))
def length(corrupter: CorrupterCaller, spans: SpanLengths) -> Iterator[Exact | Share]:
    assert corrupter.subject.mean_span
    yield from span.length(spans.texts, spans.density, corrupter.subject.mean_span, spans.by_chance)
