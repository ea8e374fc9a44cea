"""Naming a failure's cause. It must give the subject's outputs on several inputs."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from redkey_properties.attention.harness.caller import (
    AttentionCaller,
    gap_of_outputs,
    noise_of_outputs,
)
from redkey_properties.attention.harness.case import EXTREMES, FAR, AttentionCase, longest
from redkey_properties.attention.harness.causes import CAUSES, Equation
from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.noise import Noise
from redkey_properties.floats.caller import CALLS_DIFFER
from redkey_properties.floats.rounding import ROUNDINGS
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
_SINKS = "If a sink takes the rest of the weight, let `attend` take a `sinks` argument."


class KernelAnswers:
    """What the subject gives on the smallest failing case, and on others with its features."""

    def __init__(self, kernel: AttentionCaller, smallest: AttentionCase) -> None:
        self.kernel, self.subject = kernel, kernel.subject
        # A window or a tile of any size first shows on about that many keys.
        self.sizes = [smallest.keys - 1, smallest.keys, smallest.queries - 1]
        self.tiles = list(dict.fromkeys([*_TILES, *(n for n in self.sizes if n > min(_TILES))]))
        self.pairs: list[tuple[AttentionInputs, Floats]] = []  # the last has ordinary scores
        for case in _like(smallest, kernel):
            if kernel.limits.allow(case):
                with suppress(Stop):
                    self.pairs.append((inputs := kernel.inputs(case), kernel.attend(inputs)))
        self._noise = cache(self._noise_in)

    def _noise_in(self, precision: str, index: int) -> Noise:
        return noise_of_outputs(replace(self.subject, precision=precision), self.pairs[index][0])

    def follow(self, equation: Equation, value: Any = None, precision: str = "") -> bool:
        """Where the mistake gives NaN, a kernel may have a guard that gives 0."""
        for index, (inputs, outputs) in enumerate(self.pairs):
            predicted = equation(self.subject, inputs, value)
            undefined = ~np.isfinite(predicted) & (~np.isfinite(outputs) | (outputs == 0))
            both = (np.where(undefined, 0, each) for each in (predicted, outputs))
            gap = gap_of_outputs(inputs.key.shape[2])(*both).max()
            if not self._noise(precision or self.subject.precision, index).explains(gap):
                return False
        return True

    def fit(self, equation: Equation, least: float, most: float) -> float:
        """The value with which the equation comes nearest, on ordinary scores."""
        from scipy.optimize import minimize_scalar  # slow to import, and only a failure needs it

        inputs, outputs = self.pairs[-1]

        def misfit(exponent: float) -> float:
            predicted = equation(self.subject, inputs, math.exp(exponent))
            return float(np.nan_to_num(np.mean((predicted - outputs) ** 2), nan=np.inf))

        bounds = math.log(least), math.log(most)
        found = minimize_scalar(misfit, bounds=bounds, method="bounded", options={"xatol": 1e-8})
        return math.exp(found.x)


def _like(smallest: AttentionCase, kernel: AttentionCaller) -> Iterator[AttentionCase]:
    subject, widths = kernel.subject, kernel.limits.widths
    yield smallest
    heads = max(smallest.heads, 2 * smallest.group)  # two key heads, which may be confused
    wider = replace(smallest, rows=2, heads=heads, size=AttentionCase.size)
    # A cap's mistakes show only on scores near it or beyond it.
    kinds = EXTREMES if smallest.scores in EXTREMES or subject.softcap else ()
    yield from (replace(wider, queries=9, keys=9, scores=kind, size=FAR) for kind in kinds)
    if subject.softcap:
        yield replace(wider, queries=9, keys=9, scores="level", size=subject.softcap / 2)
    for index, (queries, keys) in enumerate(_LENGTHS):
        keys, width = min(keys, longest(subject)), widths[-index % len(widths)]
        queries = keys if subject.equal_lengths else min(queries, keys)
        yield replace(wider, queries=queries, keys=keys, widths=width, scores="level")


def _right(subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    return attention(subject, inputs)


def _differs_between_calls(kernel: AttentionCaller, failing: AttentionCase) -> bool:
    length = min(_REPEATED, longest(kernel.subject))
    for case in failing, AttentionCase(length, length, failing.widths, rows=2, heads=2):
        with suppress(Stop):
            inputs = kernel.inputs(case)
            one, other = kernel.attend(inputs), kernel.attend(inputs)
            both = (np.where(np.isfinite(one), each, 0) for each in (one, other))
            gap = gap_of_outputs(case.keys)(*both).max()
            if not noise_of_outputs(kernel.subject, inputs).explains(gap):
                return True
    return False


def _rounds_as(answers: KernelAnswers, precision: str) -> bool:
    """A departure is rounding if it is of that size, and is another on slightly other inputs."""
    subject, (inputs, outputs) = answers.subject, answers.pairs[-1]
    step = PRECISIONS[precision].rounding
    if step <= PRECISIONS[subject.precision].rounding or not answers.follow(
        _right, None, precision
    ):
        return False
    rng, rounded = answers.kernel.trial.rng, ROUNDINGS[subject.precision]
    query, key, value = (
        rounded(x * rng.normal(1, 4 * step, x.shape))
        for x in (inputs.query, inputs.key, inputs.value)
    )
    nearby = replace(inputs, query=query, key=key, value=value)
    one = outputs - attention(subject, inputs)
    other = answers.kernel.attend(nearby) - attention(subject, nearby)
    is_felt = one.std() > _FAINTEST * step * outputs.std()
    return bool(is_felt and np.corrcoef(one.ravel(), other.ravel())[0, 1] < _UNRELATED)


RANDOM = Cause(
    "attention.random",
    CALLS_DIFFER,
    lambda evidence, _: _differs_between_calls(*evidence),
)
ROUNDS_INSIDE = Cause(
    "attention.rounds_inside",
    'it rounds inside, as {value} does. If so meant, declare precision="{value}"',
    _rounds_as,
    lambda answers: ["float16", "bfloat16"],
)


def if_random(kernel: AttentionCaller, case: AttentionCase, failure: Finding) -> Finding:
    return diagnose(failure, [RANDOM], (kernel, case))


def of_the_outputs(kernel: AttentionCaller, case: AttentionCase, failure: Finding) -> Finding:
    if (named := if_random(kernel, case, failure)).causes:  # then no equation could fit
        return named
    answers = KernelAnswers(kernel, case)
    if answers.follow(_right):
        return failure
    named = diagnose(failure, CAUSES, answers, lambda cause, x: answers.follow(cause.body, x))
    return named if named.causes else diagnose(failure, [ROUNDS_INSIDE], answers)


def of_the_sum(kernel: AttentionCaller, case: AttentionCase, failure: Finding) -> Finding:
    """A sink takes a share of the weight, even where another mistake hides it from the causes."""
    named = of_the_outputs(kernel, case, failure)
    if named.causes or kernel.subject.accepts("attend", "sinks"):
        return named
    same = failure.relation
    is_short = isinstance(same, Same) and np.linalg.norm(same.other) < np.linalg.norm(same.one)
    return named.plus(note=_SINKS if is_short else "")
