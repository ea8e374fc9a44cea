"""Judges `Same`: two routes must give one answer.

Different shapes round differently, and a sharp softmax or a router can magnify that a great
deal. But rounding strikes at random positions, and a fault at the same ones whatever the tokens.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.counterexample import (
    find_counterexample,
    with_rounding,
)
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import SearchSpace
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.relations import Same
from redkey_spec.results import Verdict

_REDRAWS = 6  # of the tokens, to tell whether a difference stays where it is
# Tolerances that a lasting difference must reach to fail. Coarse ones are wide already.
_CLEAR, _CLEAR_IF_COARSE = 4, 2
_GROSS = 0.03  # a difference that neither fine rounding nor a hidden half precision explains


@dataclass(frozen=True)
class TwoRoutes:
    inputs: ModelInputs
    gaps: Floats  # [B,T]
    routes: str  # completes "Output 3 differs by 1e-2 between ..."
    cause: Callable[[], str] = str

    @classmethod
    def of(
        cls,
        runner: ModelCaller,
        inputs: ModelInputs,
        relations: Iterable[Same],
        routes: str,
        cause: Callable[[], str] = str,
    ) -> Self:
        gaps = np.zeros(inputs.ids.shape)
        for same in relations:
            gaps[same.at] = runner.gap(same.one, same.other)
        return cls(inputs, gaps, routes, cause)


def check_agreement(
    runner: ModelCaller, space: SearchSpace, compare: Callable[[ModelCase], TwoRoutes]
) -> Finding:
    largest = typical = 0.0  # of the differences that were put down to rounding

    def test(case: ModelCase) -> Finding | None:
        nonlocal largest, typical
        compared = compare(case)
        gaps = compared.gaps
        if noise.tolerated(runner, gaps.max()):
            typical = max(typical, float(gaps[compared.inputs.keep].mean()))
        else:
            again = [compare(case.redrawn(1 + turn)).gaps for turn in range(_REDRAWS)]
            if finding := _judge(runner, compared, np.stack(again)):
                return finding
        largest = max(largest, float(gaps.max()))
        return None

    finding = find_counterexample(runner, space, test)
    if finding.verdict is not Verdict.PASS:
        return finding
    precision = runner.precision
    # An effect of a few roundings shows only as last bits that flip, as rounding itself does.
    hidden = max(2 * typical, 4 * precision.rounding)
    if precision.coarse and typical and (effect := noise.order_effect(runner)) < hidden:
        return inconclusive(
            f"In {precision.name} the two routes differ by {typical:.0e}. That may be rounding, "
            f"but a token out of place moves outputs by only {effect:.0e}, so a fault could hide "
            "in it. Check a float32 copy."
        )
    return with_rounding(finding, largest)


def _judge(runner: ModelCaller, compared: TwoRoutes, again: Floats) -> Finding | None:
    """`again` is [redraws,B,T]: the same comparison on other tokens."""
    precision, tolerance, gaps = runner.precision, noise.tolerance(runner), compared.gaps
    clear = tolerance * (_CLEAR_IF_COARSE if precision.coarse else _CLEAR)
    row, slot = divmod(int(gaps.argmax()), gaps.shape[1])
    persistent = np.sort(again[:, row, slot])[_REDRAWS // 3]  # reached in two redraws of three
    # A fault that depends on the tokens, such as an expert's capacity, wanders but is large.
    if precision.coarse:  # rounding tips a router at a few positions, but not at a quarter of them
        struck = (again > clear).sum(axis=(1, 2)) >= max(np.count_nonzero(gaps) / 4, 2)
    else:
        struck = again.max(axis=(1, 2)) > _GROSS
    wandering = struck.sum() >= _REDRAWS // 2
    where = f"Output {slot}" + (f" of row {row}" if len(gaps) > 1 else "")
    seen = f"{where} differs by {gaps.max():.1e} between {compared.routes}"
    if wandering or persistent > clear:
        message = f"{seen} (rounding explains {tolerance:.0e})."
        notes = [_cause_if_any(compared), _precision_advice(runner, gaps.max())]
        return failed(message, show(compared.inputs, marked=(slot,), about=row), notes=notes)
    if persistent > tolerance or gaps.max() > 10 * precision.ceiling or precision.coarse:
        return inconclusive(f"{seen}: too close to {precision.name} rounding to call.")
    return None


def _cause_if_any(compared: TwoRoutes) -> str:
    try:
        return compared.cause()
    except Stop:  # the subject refused an input that only the explanation needed
        return ""


def _precision_advice(runner: ModelCaller, gap: float) -> str:
    """A small difference may be honest rounding in a format that the output's dtype hides."""
    if runner.model.precision or runner.precision.coarse or gap > _GROSS:
        return ""
    return "If the model computes in TF32, half precision or int8, declare `precision=`."
