"""BART's noise: the source is the text with spans masked, and the target is all of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.data.harness.cases import EachBatch, measured, spoilt_by, whole_sample
from redkey_properties.data.harness.collator import DataCase
from redkey_properties.data.harness.denoiser import DenoiserCaller, infillings, texts_of_one_length
from redkey_properties.data.harness.mends import other_forms
from redkey_properties.engine.findings import Finding, Inapplicable, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds
from redkey_properties.subjects.data import Denoiser
from redkey_spec.claims import denoise
from redkey_spec.claims.denoise import Infillings
from redkey_spec.relations import Exact, Share, all_hold


@holds(denoise.output, Denoiser, mends=other_forms)
@given(EachBatch())
def output(denoiser: DenoiserCaller, case: DataCase) -> Iterator[Exact]:
    yield from denoise.output(denoiser.exchange(case).returned, denoiser.subject.vocab_size)


@holds(denoise.target, Denoiser)
@given(EachBatch())
def target(denoiser: DenoiserCaller, case: DataCase) -> Iterator[Exact]:
    example = denoiser.call(case)
    yield denoise.target(example.target, example.text)


@holds(denoise.source, Denoiser)
@given(EachBatch())
def source(denoiser: DenoiserCaller, case: DataCase) -> Iterator[Exact]:
    yield from denoise.source(denoiser.call(case))


@holds(denoise.permutation, Denoiser, needs=declared("stop_id"))
@given(whole_sample)
def permutation(denoiser: DenoiserCaller, _: None) -> Iterator[Share]:
    if denoiser.subject.shuffles:
        yield from denoise.permutation([example.order for example in denoiser.sample])


@holds(
    denoise.permutation,
    Denoiser,
    needs=lambda subject: Inapplicable("It shuffles.") if subject.shuffles else "",
    unless=spoilt_by({denoise.source: lambda _, example: not all_hold(denoise.source(example))}),
)
@given(EachBatch())
def in_order(denoiser: DenoiserCaller, case: DataCase) -> Iterator[Exact]:
    yield denoise.in_order(denoiser.call(case))


@holds(denoise.density, Denoiser)
@given(measured(infillings))
def density(denoiser: DenoiserCaller, sums: Infillings) -> Iterator[Share]:
    yield denoise.density(sums, denoiser.subject.density, denoiser.subject.mean_span)


def _name_overlap(denoiser: DenoiserCaller, held: Finding) -> Finding:
    texts = denoiser.once(texts_of_one_length)
    overlap = texts and denoise.overlaps(np.array(texts[0]), texts[1], denoiser.subject.density)
    return variant("overlapping_spans", "") if overlap else held


@holds(denoise.density, Denoiser, if_held=_name_overlap)
@given(measured(texts_of_one_length))
def only_by_overlap(denoiser: DenoiserCaller, texts: Any) -> Iterator[Exact]:
    if texts:
        subject, (removed, tokens) = denoiser.subject, texts
        yield denoise.only_by_overlap(np.array(removed), tokens, subject.density, subject.mean_span)


def _with_the_mean(denoiser: DenoiserCaller, finding: Finding) -> Finding:
    sums = denoiser.once(infillings)
    mean = f"A mask token stands for {sums.removed / max(sums.masks, 1):.2f} tokens on average."
    return replace(finding, message=f"{mean} {finding.message}")


@holds(
    denoise.infilling,
    Denoiser,
    if_broken=lambda denoiser, _, failure: _with_the_mean(denoiser, failure),
    if_held=_with_the_mean,
)
@given(measured(infillings))
def infilling(denoiser: DenoiserCaller, sums: Infillings) -> Iterator[Share]:
    yield denoise.infilling(sums, denoiser.subject.mean_span)
