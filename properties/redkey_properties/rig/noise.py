"""How much a model's outputs move when nothing that matters has changed."""

from dataclasses import replace

import numpy as np

from redkey_properties.findings import Stop, inconclusive
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Mask
from redkey_properties.trial import Trial
from redkey_spec.model_subjects import Model
from redkey_spec.outputs import NO_TRACE, REPEATS
from redkey_spec.results import Verdict


def steady_rig(trial: Trial[Model], function: str = "forward") -> Rig:
    """A rig for comparing calls of one shape, which even a model with dropout may allow."""
    rig = Rig(trial, function)
    if trial.verdict(REPEATS) is Verdict.FAIL:
        rig.steadied = trial.shared(seeding_steadies, function)
    for claim in (REPEATS, NO_TRACE):
        if trial.verdict(claim) is Verdict.FAIL and not rig.steadied:
            raise Stop(inconclusive(f"It rests on {claim.id}, which failed."))
    return rig


def seeding_steadies(trial: Trial[Model], function: str) -> bool:
    """Whether a model that differs between calls stops once the global generators are fixed."""
    rig = Rig(trial, function)
    inputs = rig.stage(rig.small_scene(16, rows=2))
    unsteady = rig.gap(rig.run(inputs), rig.run(inputs)).any()
    rig.steadied = True
    return bool(unsteady) and not rig.gap(rig.run(inputs), rig.run(inputs)).any()


def jitter(rig: Rig) -> float:
    """How far rounding moves a row at one shape. Most models are exact, and this is 0."""
    return rig.trial.shared(_jitter, rig.function)


def unmoved(rig: Rig, moved: Floats, among: Mask | bool = True) -> Mask:
    """Those of the marked outputs that felt nothing. The noise is measured only if it matters."""
    faint = among & (moved <= 8 * rig.precision.floor)
    return faint & (moved <= quiet(rig)) if faint.any() else faint


def quiet(rig: Rig) -> float:
    """The movement at one shape that does not count as a change being felt."""
    if rig.precision.coarse and rig.trial.verdict(REPEATS) is Verdict.VARIANT:
        return 2 * drift_limit(rig)  # one sample of the drift would often be exceeded
    return jitter(rig) * (1 if rig.precision.coarse else 8)


def drift_limit(rig: Rig) -> float:
    """How far two calls on one input may differ, if sums are taken in any order."""
    return max(2 * rig.precision.rounding, 1e-5)


def _jitter(trial: Trial[Model], function: str) -> float:
    # Routed experts are not exact: other rows change the shapes of the products.
    rig = steady_rig(trial, function)
    inputs = rig.stage(rig.small_scene(8, rows=4))
    others = np.arange(4)[:, None] != 1
    before, after = rig.run_both(inputs, rig.vary(inputs, trial.rng, ids=others, source=others))
    moved = float(rig.gap(before[1], after[1]).max())
    return moved if moved < rig.precision.floor else 0.0


def tolerance(rig: Rig) -> float:
    """How far apart two routes to one answer may be when their shapes differ."""
    factor = 8 if rig.precision.coarse else 32
    return float(np.clip(factor * wobble(rig), rig.precision.floor, rig.precision.ceiling))


def tolerated(rig: Rig, gap: float) -> bool:
    """Measuring the tolerance costs calls, which a gap below its floor does not need."""
    return bool(gap <= rig.precision.floor or gap <= tolerance(rig))


def wobble(rig: Rig) -> float:
    """How far rounding typically moves a row from one shape to another."""
    return rig.trial.shared(_wobble, rig.function)


def _wobble(trial: Trial[Model], function: str) -> float:
    rig = Rig(trial, function)
    inputs = rig.stage(rig.small_scene(8, rows=4))
    whole = rig.run(inputs)
    gaps = [rig.gap(whole[1], rig.run(inputs.alone(1))[0])]
    if rig.causal:  # a single token takes other kernels
        gaps.append(rig.gap(whole[:1, :1], rig.run(inputs.part([0], [0]))))
    typical = [float(np.median(gap)) for gap in gaps]
    # Anything above the ceiling is a fault, for another claim to find.
    return max((gap for gap in typical if gap < rig.precision.ceiling), default=0.0)


def order_effect(rig: Rig) -> float:
    """The size of a subtle fault: of two tokens swapped, or of a position that is off by one."""
    return rig.trial.shared(_order_effect, rig.function)


def _order_effect(trial: Trial[Model], function: str) -> float:
    rig = Rig(trial, function)
    inputs = rig.stage(rig.small_scene(8, rows=4))
    swapped = replace(inputs, ids=np.c_[inputs.ids[:, 1::-1], inputs.ids[:, 2:]])
    moved = rig.gap(*rig.run_both(inputs, swapped))[:, 2:]
    effects = [float(np.median(moved)) if moved.size else 0.0]
    if rig.names("positions"):  # a causal mask tells a swap even where positions count for little
        told, last = inputs.at(inputs.positions), inputs.ids.shape[1] - 1
        lagging, constant = (
            rig.gap(*rig.run_both(told, inputs.at(inputs.positions.clip(0, most))))
            for most in (last - 1, 0)
        )
        if constant.any():  # or else the model has no use for them
            effects.append(float(np.median(lagging[:, last])))
    return min(effects)
