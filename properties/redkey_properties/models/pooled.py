"""One answer for a whole row must come from the whole row."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.noise import Gap, Noise
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.caller import SHORT, ModelCaller
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import calling, model_cases
from redkey_properties.models.harness.examples import every_token
from redkey_properties.subjects.models import Pooled
from redkey_spec.claims import pooled
from redkey_spec.relations import Different, Moved

_ROWS = 8
_FAINTEST = 1e-3  # of what other tokens do to an answer: the least that their order does
_ROOM = 30  # bounds, by which other tokens must move it for their order to show
_WIDE = 16  # numbers in an answer


def _stretches(model: ModelCaller, case: ModelCase) -> Iterator[range]:
    """Single tokens; or in a coarse format, where one of many is lost, an eighth of the row."""
    size = -(-case.length // SHORT) if model.precision.coarse else 1
    return (range(max(key + 1 - size, 0), key + 1) for key in model.keys(case))


def _of_unread_tokens(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    advice = "If it cuts a longer row by design, declare that `max_length=`."
    return failure.plus(note=advice * (case.length > 2 * SHORT))


@holds(pooled.reads, Pooled, if_broken=_of_unread_tokens)
@given(
    model_cases(longest=lambda model: model.full_attention, to_the_limit="always"),
    examples=[every_token],
)
def reads(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    inputs, others = model.draw(case)
    for slots in _stretches(model, case):
        yield pooled.reads(inputs, others, slots)


def _token_effect(model: ModelCalls) -> float:
    """How far answers move if the tokens between the ends are replaced."""
    inputs = model.inputs(model.small_case(SHORT, _ROWS))
    inner = (inputs.slots > 0) & (inputs.slots < inputs.slots[-1])
    before, after = model.run_both(inputs, model.vary(inputs, model.trial.rng, ids=inner))
    return float(Gap()(before.ravel(), after.ravel()))


def _of_an_order(model: ModelCalls) -> Noise:
    """One score has no other entries for its rounding to average out with, so this is relative."""
    least = _FAINTEST * noise.measured(model, _token_effect)
    return Noise.stated(model.precision, max(noise.of_reordering(model).bound, least))


def _order_effect(model: ModelCalls) -> float:
    """On a typical row. Rounding may swallow a move of a few numbers, but not one of many."""
    inputs = model.inputs(model.small_case(SHORT, _ROWS)).in_one_segment()
    one, other, *_ = pooled.order(model.run, inputs)
    gaps = Gap()(np.reshape(one, (_ROWS, -1)), np.reshape(other, (_ROWS, -1)))
    return float(np.median(gaps)) if np.size(one) >= _ROWS * _WIDE else np.inf


def _lost_in_rounding(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    effect, bound = noise.measured(model, _token_effect), model.tolerance.bound
    if effect > _ROOM * bound:
        return failure
    if effect > bound and noise.measured(model, _order_effect) <= _FAINTEST * effect:
        return failure
    faint = f"Even other tokens move it little beyond {model.precision.name} rounding."
    return inconclusive(f"{failure.message} {faint}")


@holds(pooled.order, Pooled, unless=_lost_in_rounding)
@given(
    model_cases(
        through=calling(rounding=_of_an_order),
        shortest=4,
        longest=lambda model: min(SHORT, model.full_attention),
        min_rows=_ROWS,
        weight=0.3,
    )
)
def order(model: ModelCaller, case: ModelCase) -> Iterator[Different]:
    yield pooled.order(model.run, model.inputs(replace(case, alphabet=0)).in_one_segment())
