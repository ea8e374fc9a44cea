"""An attention function as its properties and their judges see it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from redkey_properties.attention.harness.case import (
    IDLE_SINK,
    TIED_BEYOND,
    AttentionCase,
    build_inputs,
)
from redkey_properties.attention.harness.limits import Limits, declared_limits, measured_limits
from redkey_properties.engine.cases import Index
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import FLOAT32, Gap, Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.caller import KernelCaller
from redkey_properties.floats.formats import as_it_runs
from redkey_properties.floats.rounding import Rounding, emulated_noise
from redkey_properties.frameworks import as_numbers
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, attention
from redkey_spec.claims.attention import output
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.inputs import Floats
from redkey_spec.relations import Relation, Same

_SHOWN = 6  # features of a vector
_TANH = 4  # roundings of 1 by which a tanh may be off, even near 0, as 2 * sigmoid(2x) - 1 is


class AttentionCaller(KernelCaller[Attention]):
    FUNCTION, SHAPE_KEYWORDS = "attend", "head_widths, value_widths, equal_lengths or max_length"

    def __init__(self, trial: Trial[Attention], limits: Limits | None = None) -> None:
        """By default, it has the shapes and the precision that the function really has."""
        super().__init__(trial)
        self.limits = limits or trial.cached(_as_it_runs)
        self.subject = self.limits.subject
        self.inputs = lru_cache(1)(self._inputs)  # which the judge asks for again

    def _inputs(self, case: AttentionCase) -> AttentionInputs:
        return build_inputs(self.subject, case, self.trial.seed)

    def call(self, function: str, inputs: AttentionInputs, *further: Floats) -> Any:
        """An argument that has no default is always given, with a value that changes nothing."""
        keep, bias, sinks, subject = inputs.keep, inputs.bias, inputs.sinks, self.subject
        needs, keys = self.trial.subject.extras[function].get, inputs.key.shape[2]
        if keep is None and needs("keep"):
            keep = np.ones((len(inputs.key), keys), bool)
        if bias is None and needs("bias"):
            bias = np.zeros((*inputs.query.shape[:3], keys))
        if sinks is None and needs("sinks"):
            sinks = np.full(inputs.query.shape[1], IDLE_SINK)
        arrays = inputs.query, inputs.key, inputs.value, *further
        given = dict(zip(subject.CALLS[function].given, arrays, strict=True))
        scale = inputs.scale_in_force if needs("scale") else inputs.scale
        offered = {"keep": keep, "bias": bias, "scale": scale, "sinks": sinks}
        named = {k: x for k, x in offered.items() if needs(k) is not None and x is not None}
        return self.run(function, getattr(self.trial.subject, function), given, named)

    def returned(self, inputs: AttentionInputs) -> Any:
        """An array, if that is what it is."""
        returned = self.call("attend", inputs)
        if isinstance(returned, tuple) or (outputs := as_numbers(returned)) is None:
            return returned
        is_from_json = isinstance(returned, list) and outputs.dtype.kind == "i"  # 1.0 is written 1
        return outputs.astype(float) if is_from_json else outputs

    def attend(self, inputs: AttentionInputs) -> Floats:
        require(output(outputs := self.returned(inputs), inputs))
        return np.asarray(outputs, float)

    # For the judges.

    def gaps(self, case: Any, relation: Any) -> Floats:
        return gap_of_outputs(case.keys)(relation.one, relation.other)

    def noise(self, case: Any, relation: Relation) -> Noise:
        inputs = self.inputs(case)
        return noise_of_outputs(self.subject, inputs, gap=lambda: self.gaps(case, relation).max())

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        row, head, position = at
        return f"on {case}, {self.vector(relation)} {position} (row {row}, head {head})"

    def vector(self, relation: Any) -> str:
        return "the output of query"

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        if not isinstance(relation, Same):
            return ()
        vectors = {"expected": relation.one[at], "measured": relation.other[at]}
        return [Rows({name: [f"{x:.6g}" for x in each[:_SHOWN]] for name, each in vectors.items()})]


class CommonValueCaller(AttentionCaller):
    """For keys that all have one value, in whose mean nothing cancels."""

    def gaps(self, case: Any, relation: Any) -> Floats:
        return Gap(size=1)(relation.one, relation.other)

    def noise(self, case: Any, relation: Relation) -> Noise:
        in_float32 = float32_noise(self.subject, self.inputs(case))
        return emulated_noise(self.subject.precision, lambda rounded: 0, in_float32)


def _as_it_runs(trial: Trial[Attention]) -> Limits:
    kernel = AttentionCaller(trial, declared_limits(trial.subject))
    limits = measured_limits(trial, kernel.limits, lambda x: kernel.returned(kernel.inputs(x)))
    largest = limits.planned(trial, large=False)[-1]
    precision = as_it_runs(trial.subject.precision, lambda: kernel.attend(kernel.inputs(largest)))
    return replace(limits, subject=replace(limits.subject, precision=precision))


def gap_of_outputs(keys: int) -> Gap:
    return Gap(size=2 / math.sqrt(keys + 3))  # about the length of a mean of so many values


def float32_noise(subject: Attention, inputs: AttentionInputs) -> float:
    """What the order of operations may change: a score by its last bits, and a long sum by more."""
    query, key = (np.linalg.norm(each, axis=-1).max() for each in (inputs.query, inputs.key))
    largest_product = min(query * key * inputs.scale_in_force, TIED_BEYOND)
    largest_score = max(largest_product, _TANH * (subject.softcap or 0))
    return float(FLOAT32.rounding * max(largest_score, math.sqrt(inputs.key.shape[2])))


def noise_of_outputs(
    subject: Attention, inputs: AttentionInputs, gap: Callable[[], float] | None = None
) -> Noise:
    exact = lru_cache(lambda: attention(subject, inputs))

    def moved_by(rounded: Rounding) -> float:
        emulated = attention(subject, inputs, rounded)
        return float(gap_of_outputs(inputs.key.shape[2])(exact(), emulated).max())

    return emulated_noise(subject.precision, moved_by, float32_noise(subject, inputs), gap)
