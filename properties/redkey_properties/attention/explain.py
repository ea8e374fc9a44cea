"""Naming a failure's cause. It must give the subject's outputs on several inputs."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from redkey_properties.attention import causes
from redkey_properties.attention.cases import EXTREMES, FAR, AttentionCase, longest
from redkey_properties.attention.causes import Causes, Equation
from redkey_properties.attention.noise import ROUNDINGS, departure_of_output, difference
from redkey_properties.attention.runner import AttentionRunner
from redkey_properties.engine.findings import Finding, Stop, failed
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, attention
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS
from redkey_spec.relations import Same

_TILES = [4, 8, 16, 32, 64, 128, 256, 512]
_LENGTHS = (3, 3), (5, 37), (70, 70), (2, 300), (40, 150)  # on which a cause must hold too
_REPEATED = 64  # queries and keys, among whose weights even a rare dropout shows
_FAINTEST = 0.1  # of a precision's step: less is not its rounding
_UNRELATED = 0.5  # the correlation, at most, of two departures that are rounding


class Sample(NamedTuple):
    inputs: AttentionInputs
    outputs: Floats


def chance(runner: AttentionRunner, failing: AttentionCase) -> Finding | None:
    """Whether it is random, which would fail any claim and make a search for a cause futile."""
    subject = runner.subject
    length = min(_REPEATED, longest(subject))
    for case in failing, AttentionCase(length, length, failing.width, rows=2, heads=2):
        with suppress(Stop):
            inputs = runner.inputs(case)
            if found := difference(runner.attend(inputs), runner.attend(inputs), subject, inputs):
                return failed(
                    f"On {case}, two identical calls differ: an output {found}.",
                    notes=["Is dropout left on? If not, look for a race or unwritten memory."],
                )
    return None


def likely_cause(runner: AttentionRunner, smallest: AttentionCase, first: AttentionCase) -> str:
    """Empty if none fits."""
    subject, samples = runner.subject, _samples(runner, smallest, first)
    if not samples or _fits(attention, subject, samples):
        return ""
    # A window or a tile of any size first shows on about that many keys.
    near = [smallest.keys - 1, smallest.keys, smallest.queries - 1]
    tiles = list(dict.fromkeys([*_TILES, *(size for size in near if size > min(_TILES))]))
    known = chain(
        causes.of_the_arguments(subject),
        causes.of_the_mask(subject, near),
        causes.of_the_scale(subject),
        causes.of_the_softmax(),
        causes.of_the_tiles(tiles),
        _fitted(subject, samples[-1]),
    )
    named = (said for said, equation in known if _fits(equation, subject, samples))
    return next(named, "") or _coarser_precision(runner, samples)


def _samples(
    runner: AttentionRunner, smallest: AttentionCase, first: AttentionCase
) -> list[Sample]:
    """The last has ordinary scores."""
    subject, widths = runner.subject, sorted(runner.subject.head_widths)
    cases = [smallest, first]
    wider = replace(first, rows=2, heads=max(min(first.heads, 8), 2), size=AttentionCase.size)
    # A cap's mistakes show only on scores near it or beyond it.
    kinds = EXTREMES if first.scores in EXTREMES or subject.softcap else ()
    cases += [replace(wider, queries=9, keys=9, scores=kind, size=FAR) for kind in kinds]
    if subject.softcap:
        cases.append(replace(wider, queries=9, keys=9, scores="level", size=subject.softcap / 2))
    for index, (queries, keys) in enumerate(_LENGTHS):
        keys, width = min(keys, longest(subject)), widths[-index % len(widths)]
        queries = keys if subject.equal_lengths else min(queries, keys)
        cases.append(replace(wider, queries=queries, keys=keys, width=width, scores="level"))
    samples = []
    for case in cases:
        if case.suits(subject):
            with suppress(Stop):
                inputs = runner.inputs(case)
                samples.append(Sample(inputs, runner.attend(inputs)))
    return samples


def _fits(
    equation: Equation, subject: Attention, samples: list[Sample], precision: str = ""
) -> bool:
    """Where the mistake gives NaN, a kernel may have a guard that gives 0."""

    def fits(inputs: AttentionInputs, outputs: Floats) -> bool:
        predicted = equation(subject, inputs)
        undefined = ~np.isfinite(predicted) & (~np.isfinite(outputs) | (outputs == 0))
        same = Same(np.where(undefined, 0, outputs), np.where(undefined, 0, predicted))
        return not departure_of_output(same, subject, inputs, precision)

    return all(fits(*sample) for sample in samples)


def _fitted(subject: Attention, sample: Sample) -> Causes:
    """The causes that have a number, which is fitted to one sample."""
    from scipy.optimize import minimize_scalar  # slow to import, and only a failure needs it

    def best(equation: Callable[[float], Equation], least: float, most: float) -> float:
        def loss(exponent: float) -> float:
            predicted = equation(math.exp(exponent))(subject, sample.inputs)
            return float(np.nan_to_num(np.mean((predicted - sample.outputs) ** 2), nan=np.inf))

        bounds = math.log(least), math.log(most)
        fit = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-8})
        return math.exp(fit.x)

    def scaled(factor: float) -> Equation:
        return causes.with_scale(lambda inputs: factor * inputs.scale_in_force)

    if sample.inputs.bias is not None:
        factor = best(causes.with_bias_times, 1 / 30, 30)
        yield f"the bias is {factor:.3g} times what it should be", causes.with_bias_times(factor)
    factor = best(scaled, 1 / 30, 30)
    yield f"the scale is {factor:.3g} times what it should be", scaled(factor)
    fixed = factor * sample.inputs.scale_in_force
    yield f"the scale is {fixed:.3g} whatever the width", causes.with_scale(lambda _: fixed)
    cap = best(causes.with_cap, 1, 1000)
    yield f"the scores have a soft cap of {cap:.3g}", causes.with_cap(cap)


def _coarser_precision(runner: AttentionRunner, samples: list[Sample]) -> str:
    """A departure is rounding if it is of that size, and is another on slightly other inputs."""
    subject, (inputs, outputs) = runner.subject, samples[-1]
    for precision in "float16", "bfloat16":
        step = PRECISIONS[precision].rounding
        if step > PRECISIONS[subject.precision].rounding and _fits(
            attention, subject, samples, precision
        ):
            rng, rounded = runner.trial.rng, ROUNDINGS[subject.precision]
            parts = {name: getattr(inputs, name) for name in ("query", "key", "value")}
            moved = {n: rounded(x * rng.normal(1, 4 * step, x.shape)) for n, x in parts.items()}
            nearby = replace(inputs, **moved)  # type: ignore[arg-type]
            one = outputs - attention(subject, inputs)
            other = runner.attend(nearby) - attention(subject, nearby)
            is_felt = one.std() > _FAINTEST * step * outputs.std()
            if is_felt and np.corrcoef(one.ravel(), other.ravel())[0, 1] < _UNRELATED:
                advice = f'If so meant, declare precision="{precision}"'
                return f"it rounds inside, as {precision} does. {advice}"
    return ""
