"""How much a model's outputs move when nothing that matters has changed."""

from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_spec.claims import determinism
from redkey_spec.inputs import Floats, Mask
from redkey_spec.precision import PRECISIONS
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Model

MARGIN = 8  # noise is sampled on one small input, and the largest of many is some times that
_FINE_MARGIN = 32  # for a typical gap, where rounding is so far below any fault that it is free


def steady_runner(trial: Trial[Model], function: str = "forward") -> ModelCaller:
    """A runner for comparing calls of one shape, which even a model with dropout may allow."""
    drifts = trial.verdict(determinism.repeats) is Verdict.FAIL
    seeded = drifts and trial.cached(_seeding_steadies, function)
    for claim in (determinism.repeats, determinism.no_trace):
        if trial.verdict(claim) is Verdict.FAIL and not seeded:
            raise Stop(inconclusive(f"It rests on {claim.id}, which failed."))
    return ModelCaller(trial, function, seeded)


def _seeding_steadies(trial: Trial[Model], function: str) -> bool:
    """Whether a model that differs between calls stops once the global generators are fixed."""
    runner, seeded = ModelCaller(trial, function), ModelCaller(trial, function, seeded=True)
    inputs = runner.build_inputs(runner.small_case(16, rows=2))
    unsteady = runner.gap(runner.run(inputs), runner.run(inputs)).any()
    return bool(unsteady) and not runner.gap(seeded.run(inputs), seeded.run(inputs)).any()


def same_shape_noise(runner: ModelCaller) -> float:
    """How far rounding moves a row at one shape. Most models are exact, and this is 0."""
    return runner.trial.cached(_same_shape_noise, runner.function)


def unmoved(runner: ModelCaller, moved: Floats, among: Mask | bool = True) -> Mask:
    """Those of the marked outputs that did not move. The noise is measured only if it matters."""
    faint = among & (moved <= MARGIN * runner.precision.floor)
    return faint & (moved <= threshold(runner)) if faint.any() else faint


def threshold(runner: ModelCaller) -> float:
    """The movement at one shape that is too small to show a dependence."""
    if runner.precision.coarse and runner.trial.verdict(determinism.repeats) is Verdict.VARIANT:
        return 2 * drift_limit(runner)  # one sample of the drift would often be exceeded
    return same_shape_noise(runner) * (1 if runner.precision.coarse else MARGIN)


def drift_limit(runner: ModelCaller) -> float:
    """How far two calls on one input may differ, if sums are taken in any order."""
    return max(2 * runner.precision.rounding, PRECISIONS["float32"].floor)


def _same_shape_noise(trial: Trial[Model], function: str) -> float:
    # Routed experts are not exact: other rows change the shapes of the products.
    runner = steady_runner(trial, function)
    inputs = runner.build_inputs(runner.small_case(8, rows=4))
    others = np.arange(4)[:, None] != 1
    before, after = runner.run_both(inputs, runner.vary(inputs, trial.rng, others, others))
    moved = float(runner.gap(before[1], after[1]).max())
    return moved if moved < runner.precision.floor else 0.0


def tolerance(runner: ModelCaller) -> float:
    """How far apart two routes to one answer may be when their shapes differ."""
    precision, noise = runner.precision, cross_shape_noise(runner)
    factor = MARGIN if precision.coarse else _FINE_MARGIN
    return float(np.clip(factor * noise, precision.floor, precision.ceiling))


def tolerated(runner: ModelCaller, gap: float) -> bool:
    """Measuring the tolerance costs calls, which a gap below its floor does not need."""
    return bool(gap <= runner.precision.floor or gap <= tolerance(runner))


def cross_shape_noise(runner: ModelCaller) -> float:
    """How far rounding typically moves a row from one shape to another."""
    return runner.trial.cached(_cross_shape_noise, runner.function)


def _cross_shape_noise(trial: Trial[Model], function: str) -> float:
    runner = ModelCaller(trial, function)
    inputs = runner.build_inputs(runner.small_case(8, rows=4))
    whole = runner.run(inputs)
    gaps = [runner.gap(whole[1], runner.run(inputs.alone(1))[0])]
    if runner.causal:  # a single token takes other kernels
        gaps.append(runner.gap(whole[:1, :1], runner.run(inputs.part([0], [0]))))
    typical = [float(np.median(gap)) for gap in gaps]
    # Anything above the ceiling is a fault, for another claim to find.
    return max((gap for gap in typical if gap < runner.precision.ceiling), default=0.0)


def order_effect(runner: ModelCaller) -> float:
    """The size of a subtle fault: of two tokens swapped, or of a position that is off by one."""
    return runner.trial.cached(_order_effect, runner.function)


def _order_effect(trial: Trial[Model], function: str) -> float:
    runner = ModelCaller(trial, function)
    inputs = runner.build_inputs(runner.small_case(8, rows=4))
    start, pair, rest = np.hsplit(inputs.ids, [runner.first_free, runner.first_free + 2])
    swapped = replace(inputs, ids=np.c_[start, pair[:, ::-1], rest])
    moved = runner.gap(*runner.run_both(inputs, swapped))[:, runner.first_free + 2 :]
    effects = [float(np.median(moved)) if moved.size else 0.0]
    # A causal mask tells a swap even where positions count for little.
    if runner.accepts("positions"):
        told, last = inputs.at(inputs.positions), inputs.ids.shape[1] - 1
        lagging, constant = (
            runner.gap(*runner.run_both(told, inputs.at(inputs.positions.clip(0, most))))
            for most in (last - 1, 0)
        )
        if constant.any():  # or else the model has no use for them
            effects.append(float(np.median(lagging[:, last])))
    return min(effects)
