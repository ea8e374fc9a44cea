"""The backward pass: one that is given, or that torch or JAX derives."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.attention.harness.caller import AttentionCaller, float32_noise
from redkey_properties.attention.harness.case import AttentionCase
from redkey_properties.attention.harness.limits import measured_limits
from redkey_properties.engine.cases import Index
from redkey_properties.engine.noise import Gap, Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.gradients import backward_of
from redkey_properties.floats.rounding import ROUNDINGS, Rounding, emulated_noise
from redkey_properties.frameworks import as_numbers
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, derivatives
from redkey_spec.claims.attention import ARGUMENTS
from redkey_spec.inputs import Floats

_CANCELLATION = 64  # times the forward noise: a score's gradient is a difference of large sums
_SIZE = 0.25  # a gradient may be 0 by cancellation, and its rounding then is not
_TERM = 0.1  # about what one output adds to the gradient of a sink


class BackwardCaller(AttentionCaller):
    """A relation is `at` the argument whose gradients it compares."""

    def __init__(self, trial: Trial[Attention]) -> None:
        super().__init__(trial)
        backward = self.subject.backward or backward_of(self.subject, "attend", also=["sinks"])
        self.subject = replace(self.subject, backward=backward)
        self.trial = trial.for_subject(self.subject)
        self.gives_sinks = False  # whether it has returned their gradient
        self.limits = measured_limits(
            trial,
            self.limits,
            lambda case: self.backward(self.inputs(case), self.of_output(case)),
            "its backward pass",
            large=False,
        )

    def of_output(self, case: AttentionCase) -> Floats:
        rng = np.random.default_rng([self.trial.seed, case.seed, 1])
        shape = self.inputs(case).output_shape
        return ROUNDINGS[self.subject.precision](rng.standard_normal(shape))

    def backward(self, inputs: AttentionInputs, of_output: Floats) -> Any:
        """A list of arrays, if that is what it returns."""
        returned = self.call("backward", inputs, of_output)
        if not isinstance(returned, tuple | list):
            return returned
        self.gives_sinks |= len(returned) == len(ARGUMENTS)
        return [each if (array := as_numbers(each)) is None else array for each in returned]

    def gaps(self, case: Any, relation: Any) -> Floats:
        return _gap(case, relation)(relation.one, relation.other)

    def noise(self, case: Any, relation: Any) -> Noise:
        subject, inputs = self.subject, self.inputs(case)

        def moved_by(rounded: Rounding) -> float:
            emulated = derivatives(subject, inputs, self.of_output(case), rounded)
            moved = _gap(case, relation)(relation.one, emulated[ARGUMENTS.index(relation.at)])
            return float(moved.max())

        in_float32 = _CANCELLATION * float32_noise(subject, inputs)
        return emulated_noise(
            subject.precision, moved_by, in_float32, lambda: self.gaps(case, relation).max()
        )

    def place(self, case: Any, relation: Any, at: Index) -> str:
        if relation.at == "sinks":
            return f"on {case}, the gradient of the sinks"
        return super().place(case, relation, at)

    def vector(self, relation: Any) -> str:
        return f"the gradient of {relation.at}"


def _gap(case: AttentionCase, relation: Any) -> Gap:
    """A sink's gradient is a sum over all of its head's outputs, and has the rounding of each."""
    outputs = case.rows * case.queries * case.widths.value
    return Gap(size=_TERM * math.sqrt(outputs) if relation.at == "sinks" else _SIZE)
