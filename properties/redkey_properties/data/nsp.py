"""Sentence pairs: their layout, and whether the label says truly that the second half follows."""

from collections.abc import Iterator

from redkey_properties.data.harness import causes
from redkey_properties.data.harness.cases import EachBatch, whole_sample
from redkey_properties.data.harness.collator import DataCase
from redkey_properties.data.harness.pair_sampler import CorpusShape, PairSamplerCaller
from redkey_properties.engine.findings import Finding, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.subjects.data import PairSampler
from redkey_spec.claims import nsp
from redkey_spec.relations import Exact, Share

_SMALLEST_VOCABULARY = 200  # so that each document has a dozen tokens of its own


def _traceable(subject: PairSampler) -> str:
    enough = subject.vocab_size - len(subject.reserved_ids) >= _SMALLEST_VOCABULARY
    return "" if enough else f"Tracing needs {_SMALLEST_VOCABULARY} ordinary ids: raise vocab_size."


@holds(nsp.layout, PairSampler, needs=_traceable)
@given(EachBatch())
def layout(sampler: PairSamplerCaller, case: DataCase) -> Iterator[Exact]:
    subject = sampler.subject
    for pair in sampler.call(case).pairs:
        yield from nsp.layout(pair, subject.cls_id, subject.sep_id, subject.max_length)


@holds(nsp.layout, PairSampler)
@given(whole_sample)
def some_pair(sampler: PairSamplerCaller, _: None) -> Iterator[Exact]:
    yield nsp.some_pair(sampler.pairs)


@holds(nsp.segments, PairSampler, needs=_traceable)
@given(EachBatch())
def segments(sampler: PairSamplerCaller, case: DataCase) -> Iterator[Exact]:
    for pair in sampler.call(case).traced:
        yield nsp.segments(pair, sampler.subject.sep_id)


@holds(nsp.positives, PairSampler, needs=_traceable, if_broken=causes.among(causes.OTHER_POLARITY))
@given(EachBatch())
def positives(sampler: PairSamplerCaller, case: DataCase) -> Iterator[Exact]:
    for pair in sampler.call(case).traced:
        if pair.label == sampler.is_next:
            yield nsp.positives(pair, sampler.subject.max_length)


def a_lone_document(sampler: PairSamplerCaller) -> list[DataCase]:
    lone = CorpusShape(2, 4 * sampler.subject.max_length, documents=1)
    return [DataCase(lone)] if sampler.subject.lone_document else []


@holds(nsp.negatives, PairSampler, needs=_traceable)
@given(EachBatch(), examples=[a_lone_document])
def negatives(sampler: PairSamplerCaller, case: DataCase) -> Iterator[Exact]:
    subject = sampler.subject
    for pair in sampler.call(case).traced:
        if pair.label != sampler.is_next:
            yield nsp.negatives(pair, subject.max_length, subject.negatives == "swapped")


def _name_forced_negatives(sampler: PairSamplerCaller, held: Finding) -> Finding:
    plain, _ = sampler.by_sentences
    is_traced = all(pair.halves for pair in sampler.pairs)
    if not (
        is_traced and sampler.subject.negatives == "random" and any(p.ends_document for p in plain)
    ):
        return held
    overall = sum(pair.label != sampler.is_next for pair in plain) / len(plain)
    message = f"{held.message} With the forced ones it was {overall:.0%}."
    return variant("forced_negatives", message, *held.evidence)


@holds(nsp.balance, PairSampler, needs=_traceable, if_held=_name_forced_negatives)
@given(whole_sample)
def balance(sampler: PairSamplerCaller, _: None) -> Iterator[Share]:
    (plain, others), swapped = sampler.by_sentences, sampler.subject.negatives == "swapped"
    longest = max(each.shape.document for each in sampler.sample if each.shape.sentence == 1)
    yield from nsp.balance(plain, others, sampler.is_next, swapped, longest)
