"""How much a model's outputs move when nothing that matters has changed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.noise import DEEP, FLOAT32, MARGIN, Gap, Noise, of_a_network
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.subjects.models import Model
from redkey_spec.claims import determinism
from redkey_spec.precision import ALLOWANCE
from redkey_spec.results import Verdict

BY_SUMS = 16  # roundings of a fine format, by which the order of sums moves an output


def across_shapes(model: ModelCalls) -> Noise:
    """Between two routes to one answer, whose shapes differ."""
    more: dict[str, Any] = {"routers": model.subject.layers or DEEP}
    if model.precision.coarse:  # where even a gross fault is only a few bounds
        more |= {"stray": 1, "subtle": partial(measured, model, order_effect)}
    return Noise.sampled(model.precision, partial(measured, model, _cross_shape), **more)


def between_calls(model: ModelCalls) -> Noise:
    """On one input, if sums are taken in any order."""
    return Noise.stated(model.precision, max(2 * model.precision.rounding, FLOAT32.floor))


def of_shared_scales(model: ModelCalls) -> Noise:
    """Of dynamic int8, between two batches that hold one row."""
    return Noise.stated(model.precision, model.precision.floor, **of_a_network(DEEP))


def no_noise(model: ModelCalls) -> Noise:
    return Noise.stated(model.precision, 0)


def usual_across_shapes(model: ModelCalls) -> Noise:
    """Without the allowance, for what must differ rather than agree."""
    return Noise.stated(model.precision, across_shapes(model).bound / ALLOWANCE)


def at_one_shape(model: ModelCalls) -> Noise:
    """For a change of tokens. A smaller movement shows no dependence."""

    def bound() -> float:
        if not model.precision.coarse:
            return MARGIN * measured(model, stillness)
        drifts = model.trial.verdict(determinism.repeats) is Verdict.VARIANT
        # One sample of the drift would often be exceeded.
        return 2 * between_calls(model).bound if drifts else measured(model, stillness)

    return Noise(model.precision, bound, least=0)


def of_sums(model: ModelCalls) -> Noise:
    """Of float32's sums alone, in whatever format their results are stored."""
    return Noise.stated(model.precision, BY_SUMS * FLOAT32.rounding)


def tipping_chance(model: ModelCalls, length: int) -> float:
    """The share of rows in which those sums tip a coarse format's rounding by a whole step.

    Each of a row's numbers has the chance of the one rounding to the other. A real effect moves
    more rows than that, or at least most of them.
    """
    each = FLOAT32.rounding / model.precision.rounding if model.precision.coarse else 0
    return min(length * model.profile.width * each, 1 / 2)


def of_reordering(model: ModelCalls) -> Noise:
    """For a swap of tokens, which changes the order of sums."""
    precision = model.precision
    if precision.coarse:
        return Noise.stated(precision, 2 * precision.rounding)
    rounding = partial(measured, model, _cross_shape)
    return Noise.emulated(precision, rounding, BY_SUMS * precision.rounding)


def measured(model: ModelCalls, measure: Callable[[ModelCalls], float]) -> float:
    """Taken once for all claims."""
    return model.trial.cached(_measured, measure, model.function)


def _measured(trial: Trial[Model], measure: Callable[[ModelCalls], float], function: str) -> float:
    return measure(ModelCalls(trial, function, seeded=needs_seeding(trial, function)))


def needs_seeding(trial: Trial[Model], function: str) -> bool:
    """Even with dropout, calls of one shape can be compared if the generators are fixed."""
    seeded = trial.has_failed(determinism.repeats) and trial.cached(_seeding_steadies, function)
    for claim in (determinism.repeats, determinism.no_trace):
        if trial.has_failed(claim) and not seeded:
            raise Stop(inconclusive(f"It rests on {claim.id}, which failed."))
    return seeded


def _seeding_steadies(trial: Trial[Model], function: str) -> bool:
    model, seeded = ModelCalls(trial, function), ModelCalls(trial, function, seeded=True)
    inputs = model.inputs(model.small_case(16, rows=2))
    unsteady = model.gap(model.run(inputs), model.run(inputs)).any()
    return bool(unsteady) and not model.gap(seeded.run(inputs), seeded.run(inputs)).any()


def stillness(model: ModelCalls) -> float:
    """How far rounding moves a row at one shape. Routed experts are not exact: other rows change
    the shapes of their products.
    """
    inputs = model.inputs(model.small_case(8, rows=4))
    others = np.arange(4)[:, None] != 1
    before, after = model.run_both(inputs, model.vary(inputs, model.trial.rng, others, others))
    moved = float(model.gap(before[1], after[1]).max())
    return moved if moved < model.precision.floor else 0.0


def _cross_shape(model: ModelCalls) -> float:
    """How far rounding typically moves a row from one shape to another."""
    inputs = model.inputs(model.small_case(8, rows=4))
    whole = model.run(inputs)
    gaps = [model.gap(whole[1], model.run(inputs.alone(1))[0])]
    if model.causal:  # a single token takes other kernels
        gaps.append(model.gap(whole[:1, :1], model.run(inputs.part([0], [0]))))
    typical = [float(np.median(gap)) for gap in gaps]
    # Anything above the ceiling is a fault, for another claim to find.
    return max((gap for gap in typical if gap < model.precision.ceiling), default=0.0)


def order_effect(model: ModelCalls, gap: Gap | None = None) -> float:
    """The size of a subtle fault: of two tokens swapped, or of a position that is off by one."""
    inputs, apart = model.inputs(model.small_case(8, rows=4)), gap or model.gap
    start, pair, rest = np.hsplit(inputs.ids, [model.first_free, model.first_free + 2])
    swapped = replace(inputs, ids=np.c_[start, pair[:, ::-1], rest])
    moved = apart(*model.run_both(inputs, swapped))[:, model.first_free + 2 :]
    effects = [float(np.median(moved)) if moved.size else 0.0]
    # A causal mask tells a swap even where positions count for little.
    if model.accepts("positions"):
        told, last = inputs.at(inputs.positions), inputs.ids.shape[1] - 1
        lagging, constant = (
            apart(*model.run_both(told, inputs.at(inputs.positions.clip(0, most))))
            for most in (last - 1, 0)
        )
        if constant.any():  # or else the model has no use for them
            effects.append(float(np.median(lagging[:, last])))
    return min(effects)
