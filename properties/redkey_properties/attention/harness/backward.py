"""The backward pass: one that is given, or that torch or JAX derives."""

from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.attention.harness.caller import AttentionCaller, float32_noise
from redkey_properties.attention.harness.case import AttentionCase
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
_GAP = Gap(size=0.25)  # a gradient may be 0 by cancellation, and its rounding then is not


class BackwardCaller(AttentionCaller):
    """A relation is `at` the argument whose gradients it compares."""

    def __init__(self, trial: Trial[Attention]) -> None:
        super().__init__(trial)
        backward = self.subject.backward or backward_of(self.subject, "attend")
        self.subject = replace(self.subject, backward=backward)
        self.trial = trial.for_subject(self.subject)

    def of_output(self, case: AttentionCase) -> Floats:
        rng = np.random.default_rng([self.trial.seed, case.seed, 1])
        return ROUNDINGS[self.subject.precision](rng.standard_normal(self.inputs(case).query.shape))

    def backward(self, inputs: AttentionInputs, of_output: Floats) -> Any:
        """A list of arrays, if that is what it returns."""
        returned = self.call("backward", inputs, of_output)
        if not isinstance(returned, tuple | list):
            return returned
        return [each if (array := as_numbers(each)) is None else array for each in returned]

    def gaps(self, case: Any, relation: Any) -> Floats:
        return _GAP(relation.one, relation.other)

    def noise(self, case: Any, relation: Any) -> Noise:
        subject, inputs = self.subject, self.inputs(case)

        def moved_by(rounded: Rounding) -> float:
            emulated = derivatives(subject, inputs, self.of_output(case), rounded)
            return float(_GAP(relation.one, emulated[ARGUMENTS.index(relation.at)]).max())

        in_float32 = _CANCELLATION * float32_noise(subject, inputs)
        return emulated_noise(
            subject.precision, moved_by, in_float32, lambda: self.gaps(case, relation).max()
        )

    def vector(self, relation: Any) -> str:
        return f"the gradient of {relation.at}"
