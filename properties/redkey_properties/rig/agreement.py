"""Tests that two routes give one answer.

Different shapes round differently, and a sharp softmax or a router can magnify that a great
deal. But rounding strikes at random positions, and a fault at the same ones whatever the tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from redkey_properties.findings import Finding, Stop, failed, inconclusive
from redkey_properties.rig import noise
from redkey_properties.rig.hunt import hunt
from redkey_properties.rig.plans import Plan
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs, Scene
from redkey_spec.results import Verdict

_REDRAWS = 6


@dataclass(frozen=True)
class Comparison:
    inputs: Inputs
    gaps: Floats  # [B,T]
    routes: str  # completes "Output 3 differs by 1e-2 between ..."
    cause: Callable[[], str] = str


def agree(rig: Rig, plan: Plan, compare: Callable[[Scene], Comparison]) -> Finding:
    blur = 0.0

    def test(scene: Scene) -> Finding | None:
        nonlocal blur
        comparison = compare(scene)
        gaps = comparison.gaps
        if not gaps.any():
            return None
        if not noise.tolerated(rig, gaps.max()):
            again = [compare(scene.redrawn(1 + turn)).gaps for turn in range(_REDRAWS)]
            return _judge(rig, comparison, np.stack(again))
        rig.rounding = max(rig.rounding, float(gaps.max()))
        blur = max(blur, float(gaps[comparison.inputs.keep].mean()))
        return None

    finding = hunt(rig, plan, test)
    blurred = finding.verdict is Verdict.PASS and rig.precision.coarse and blur
    # An effect of a few roundings shows only as last bits that flip, as rounding itself does.
    if blurred and (effect := noise.order_effect(rig)) < max(2 * blur, 4 * rig.precision.rounding):
        return inconclusive(
            f"In {rig.precision.name} the two routes differ by {blur:.0e}. That may be rounding, "
            f"but a token out of place moves outputs by only {effect:.0e}, so a fault could hide "
            "in it. Check a float32 copy."
        )
    return finding


def _judge(rig: Rig, comparison: Comparison, again: Floats) -> Finding | None:
    """`again` is [redraws,B,T]: the same comparison on other tokens."""
    precision, tolerance, gaps = rig.precision, noise.tolerance(rig), comparison.gaps
    row, slot = divmod(int(gaps.argmax()), gaps.shape[1])
    persistent = np.sort(again[:, row, slot])[_REDRAWS // 3]  # reached in two redraws of three
    # A fault that depends on the tokens, such as an expert's capacity, wanders but is large.
    if precision.coarse:  # rounding tips a router at a few positions, but not at a quarter of them
        struck = (again > 2 * tolerance).sum(axis=(1, 2)) >= max(np.count_nonzero(gaps) / 4, 2)
    else:
        struck = again.max(axis=(1, 2)) > 0.03
    wandering = struck.sum() >= _REDRAWS // 2
    where = f"Output {slot}" + (f" of row {row}" if len(gaps) > 1 else "")
    seen = f"{where} differs by {gaps.max():.1e} between {comparison.routes}"
    if wandering or persistent > tolerance * (2 if precision.coarse else 4):
        message = f"{seen} (rounding explains {tolerance:.0e})."
        notes = [_cause_if_any(comparison), _precision_advice(rig, gaps.max())]
        return failed(message, comparison.inputs.show(marked=(slot,), about=row), notes=notes)
    if persistent > tolerance or gaps.max() > 10 * precision.ceiling or precision.coarse:
        return inconclusive(f"{seen}: too close to {precision.name} rounding to call.")
    rig.rounding = max(rig.rounding, float(gaps.max()))
    return None


def _cause_if_any(comparison: Comparison) -> str:
    try:
        return comparison.cause()
    except Stop:  # the subject refused an input that only the explanation needed
        return ""


def _precision_advice(rig: Rig, gap: float) -> str:
    """A small difference may be honest rounding in a format that the output's dtype hides."""
    if rig.model.precision or rig.precision.coarse or gap > 0.03:
        return ""
    return "If the model computes in TF32, half precision or int8, declare `precision=`."
