"""An encoder's output depends on the tokens on both sides of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from redkey_properties.engine.diagnose import Cause, because
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds
from redkey_properties.models.harness import mask_causes, noise
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import calling, model_cases, only_examples
from redkey_properties.models.harness.examples import every_token, two_tokens
from redkey_properties.models.harness.faint import not_one_short, too_faint
from redkey_properties.models.harness.windows import (
    at_the_reach,
    beyond_the_reach,
    cuts_beyond,
    has_a_reach,
    of_the_reach,
    one_short,
    past_the_reach,
    reach_of,
    reads_others,
)
from redkey_properties.subjects.models import Encoder, EncoderDecoder
from redkey_spec.claims import bidirectional
from redkey_spec.relations import Different, Moved, Unmoved

HIDDEN = Cause(
    "mask.hides_mask_token", "the attention mask hides masked tokens, as if they were padding", None
)


@holds(
    bidirectional.both_sides,
    Encoder,
    unless=too_faint,
    if_broken=mask_causes.of_a_gap,
    if_held=reads_others,
)
@given(
    model_cases(padded="also", packed="also", weight=5, to_the_limit="always"),
    examples=[two_tokens, every_token],
)
def both_sides(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    (inputs, others), subject = model.draw(case), model.subject
    for key in model.keys(case):
        yield bidirectional.both_sides(inputs, others, key, subject.window, subject.chunk)


def _of_the_encoder(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    """Other claims hold the smallest case against `forward`'s, whose source `encode` reads."""
    smallest = failure.smallest and replace(failure.smallest, length=1, source=case.length)
    return replace(mask_causes.of_a_gap(model, case, failure), smallest=smallest)


@holds(
    bidirectional.both_sides,
    EncoderDecoder,
    needs=declared("encode"),
    unless=too_faint,
    if_broken=_of_the_encoder,
    if_held=reads_others,
)
@given(
    model_cases(through=calling("encode"), padded="also", weight=2, to_the_limit="always"),
    examples=[two_tokens, every_token],
)
def both_sides_of_the_source(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    (inputs, others), subject = model.draw(case), model.subject
    for key in model.keys(case):
        yield bidirectional.both_sides(inputs, others, key, subject.window, subject.chunk)


@holds(bidirectional.both_sides, Encoder, unless=not_one_short, if_broken=one_short)
@given(only_examples(), examples=[at_the_reach])
def reads_as_far_as_it_reaches(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    inputs, others = model.draw(case)
    yield bidirectional.reaches(inputs, others, key=0, slot=case.length - 1)
    yield bidirectional.reaches(inputs, others, key=case.length - 1, slot=0)


def _with_mask_token(model: ModelCaller, case: ModelCase, token: Any) -> Iterator[Different]:
    """With an ordinary token, if that is None."""
    inputs, others = model.draw(case)
    masked = inputs if token is None else inputs.holding(token, -1)
    return bidirectional.mask_token(model.run, masked, others)


def _no_token_matters(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding | None:
    """The mask token's effect is absent only beside an ordinary token's that is far greater."""

    def largest_effect(token: int | None) -> float:
        draws = (_with_mask_token(model, case.redrawn(n), token) for n in range(model.draws // 4))
        alike = (r for draw in draws for r in draw if r.complaint == failure.relation.complaint)
        return max(float(model.gap(each.one, each.other).max()) for each in alike)

    effect, usual = largest_effect(model.subject.mask_id), largest_effect(None)
    # With two tokens there is nothing else to attend to, so an effect of 0 is not a faint one.
    if usual >= 10 * max(effect, model.precision.rounding) or (
        case.length == 2 and usual and not effect
    ):
        return because(failure, HIDDEN) if failure.relation.one.ndim == 3 else failure
    is_alike = effect > max(usual / 2, noise.of_reordering(model).bound)
    return None if is_alike else inconclusive("Even ordinary tokens barely move each other.")


def _reads_at_all(model: ModelCaller) -> int:
    return 1 if model.subject.window == 1 else min(6, model.subject.chunk or 6)


@holds(bidirectional.mask_token, Encoder, needs=declared("mask_id"), unless=_no_token_matters)
@given(
    model_cases(
        through=calling(rounding=noise.usual_across_shapes),
        shortest=2,
        longest=_reads_at_all,
        weight=0.5,
    ),
    examples=[two_tokens],
)
def mask_token(model: ModelCaller, case: ModelCase) -> Iterator[Different]:
    yield from _with_mask_token(model, case, model.subject.mask_id)


@holds(bidirectional.window, Encoder, needs=has_a_reach, if_broken=of_the_reach)
@given(
    model_cases(shortest=beyond_the_reach, padded="also", weight=2, to_the_limit="always"),
    examples=[past_the_reach],
)
def window(model: ModelCaller, case: ModelCase) -> Iterator[Unmoved]:
    (inputs, others), cuts = model.draw(case), cuts_beyond(model, case)
    yield from bidirectional.window(inputs, others, cuts, reach_of(model), model.subject.chunk)
