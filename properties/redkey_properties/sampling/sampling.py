"""Which tokens a sampler draws, and how often. One sample serves most of the claims."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from redkey_properties.engine.cases import through
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed, skipped
from redkey_properties.engine.properties import given, one_case
from redkey_properties.engine.registry import holds
from redkey_properties.engine.slips import Mend, in_each_framework
from redkey_properties.engine.trial import Trial
from redkey_properties.sampling.harness.caller import (
    Designs,
    RepeatingCaller,
    SamplerCaller,
    ShiftingCaller,
)
from redkey_properties.sampling.harness.causes import of_dependent_draws, of_the_draws
from redkey_properties.sampling.harness.designs import Design, Designer, sensitivity
from redkey_properties.sampling.harness.draws import lay_out, returned
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claims import sampling
from redkey_spec.evidence import Rate
from redkey_spec.inputs import Floats
from redkey_spec.relations import Exact, Share

# For a pass, the sample must show a temperature this far off, or else a share.
_GROSS_TEMPERATURE, _GROSS_SHARE = 0.25, 0.02
_NO_CHOICE = "These settings leave one token to take, so there is no draw to test."


def _has_a_choice(subject: Sampler) -> str:
    return _NO_CHOICE if subject.greedy else ""


def _plain_logits(trial: Trial[Sampler], rows: int) -> Floats:
    design = Designer(trial, sampling.declared_steps(trial.subject)).for_independence()
    return lay_out(trial, design)[1][:rows]


def _mends(trial: Trial[Sampler]) -> list[Mend]:
    with suppress(Stop):
        returned(trial, _plain_logits(trial, 1))
        return []
    return in_each_framework(trial.subject, "sample")


def _in_the_sample_too(sampler: SamplerCaller, held: Finding) -> Finding:
    designs = sampler.sample.draws  # each call's ids are held to the same rule as they come
    widths = " and ".join(dict.fromkeys(f"{design.width:,}" for design in designs))
    return passed(f"Held on {sum(design.draws for design in designs):,} rows of {widths} logits.")


@holds(sampling.output, Sampler, mends=_mends, if_held=_in_the_sample_too)
@given(through(SamplerCaller), examples=[lambda sampler: [1, 3]])
def output(sampler: SamplerCaller, rows: int) -> Iterator[Exact]:
    logits = _plain_logits(sampler.trial, rows)
    yield from sampling.output(returned(sampler.trial, logits), *logits.shape)


@holds(sampling.independent, Sampler, needs=_has_a_choice, if_broken=of_dependent_draws)
@given(through(RepeatingCaller), examples=[one_case])
def independent(sampler: RepeatingCaller, case: None) -> Iterator[Share]:
    chances = sampling.chances(sampler.design.logits, sampling.declared_steps(sampler.subject))
    if np.count_nonzero(chances) < 2:
        raise Stop(skipped(_NO_CHOICE))
    if len(np.unique(ids := sampler.ids)) == 1:
        raise Stop(
            inconclusive(f"All {ids.size:,} draws from the same logits gave the same token.")
        )
    yield from sampling.independent(ids)


def finite_logits(sampler: SamplerCaller) -> list[Design]:
    return sampler.sample.finite


def the_clearest(sampler: SamplerCaller) -> list[Design]:
    """Of those: one with stray draws beyond doubt, or else all."""
    return sampler.sample.to_judge_for_strays(sampler.sample.finite)


@holds(sampling.allowed, Sampler, if_broken=of_the_draws)
@given(Designs, examples=[the_clearest])
def allowed(sampler: SamplerCaller, design: Design) -> Iterator[Share]:
    yield sampling.allowed(sampler.sample.for_strays(design))


@holds(sampling.reachable, Sampler, needs=_has_a_choice, if_broken=of_the_draws)
@given(Designs, examples=[finite_logits])
def reachable(sampler: SamplerCaller, design: Design) -> Iterator[Exact]:
    yield sampling.reachable(counts := sampler.sample.for_the_edge(design))
    if sampler.sample.edge_is_unseen(design, counts):
        unseen = f"With {design.name}, the last token that is kept was not drawn"
        raise Stop(inconclusive(f"{unseen}, but {counts.drawn.sum():,} draws are too few to tell."))


def if_any_has_a_choice(sampler: SamplerCaller) -> list[Design]:
    if all(sampler.sample.expected[design].sure <= 1 for design in sampler.sample.finite):
        raise Stop(skipped(_NO_CHOICE))
    return sampler.sample.finite


def _by_temperature(sampler: SamplerCaller) -> float:
    """How far the first design's leading share moves with the logarithm of the temperature."""
    return sensitivity(sampler.sample.finite[0].logits, sampler.sample.steps)[1]


def _say_which_temperature(sampler: SamplerCaller, held: Finding) -> Finding:
    rate, change = held.evidence[0], _by_temperature(sampler)
    if not change or not isinstance(rate, Rate):
        return held
    return held.adding(f"So would a temperature about {rate.detectable / change:.1%} off.")


@holds(
    sampling.frequencies,
    Sampler,
    needs=_has_a_choice,
    if_broken=of_the_draws,
    if_held=_say_which_temperature,
)
@given(Designs, examples=[if_any_has_a_choice])
def frequencies(sampler: SamplerCaller, design: Design) -> Iterator[Share]:
    sample, first = sampler.sample, sampler.sample.finite[0]
    if design is first:
        needed = max(_GROSS_TEMPERATURE * _by_temperature(sampler), _GROSS_SHARE)
        yield sampling.of_the_leader(sample.counts(design), needed)
    yield sampling.frequencies(sample.counts(design))
    if design.width == first.width and sample.expected[design].sure:
        yield sampling.by_id(sample.draws[design].by_id(sample.expected[design]))


def minus_infinite_logits(sampler: SamplerCaller) -> list[Design]:
    sample = sampler.sample
    return [design for design in sample.draws if design not in sample.finite]


@holds(
    sampling.banned, Sampler, if_broken=lambda sampler, _, fault: sampler.with_stray_draws(fault)
)
@given(Designs, examples=[minus_infinite_logits])
def banned(sampler: SamplerCaller, design: Design) -> Iterator[Share | Exact]:
    sample, trial = sampler.sample, sampler.trial
    counts, logits = sample.for_strays(design), np.append(design.logits, design.rest)
    yield sampling.banned(counts, logits)
    # The other tokens keep their chances, unless those are wrong on any logits.
    if not trial.is_broken(sampling.reachable) and not trial.is_broken(sampling.frequencies):
        yield from (sampling.allowed(counts), sampling.frequencies(counts))


def _of_large_logits(sampler: ShiftingCaller, design: None, failure: Finding) -> Finding:
    return sampler.with_stray_draws(failure).plus(
        note="It is right on logits near 0. Does it subtract each row's own maximum before exp, "
        "and does it leave large logits unclipped?"
    )


@holds(
    sampling.shift,
    Sampler,
    if_broken=_of_large_logits,
    if_held=lambda sampler, held: held.adding(f"Each had {sampler.size:g} added or taken away."),
)
@given(partial(Designs, through=ShiftingCaller), examples=[the_clearest])
def shift(sampler: ShiftingCaller, design: Design) -> Iterator[Share]:
    yield from sampling.shift(sampler.sample.for_strays(design))
