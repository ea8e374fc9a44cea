"""Calling an attention function, in its framework and its precision."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.attention.cases import AttentionCase, build_inputs, planned
from redkey_properties.data.returned import brief
from redkey_properties.engine.findings import Finding, Stop, failed
from redkey_properties.engine.registry import SkipReason, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import import_optional
from redkey_properties.frameworks.modules import device_of
from redkey_properties.frameworks.products import products_during
from redkey_properties.subjects.attention import Attention
from redkey_properties.subjects.base import Implied
from redkey_spec.attention_equation import AttentionInputs
from redkey_spec.claim import Claim
from redkey_spec.claims import attention
from redkey_spec.inputs import Floats

Attempt = Callable[[Trial[Attention]], Finding]


@dataclass(frozen=True)
class AttentionRunner:
    trial: Trial[Attention]

    @property
    def subject(self) -> Attention:
        return self.trial.subject

    def inputs(self, case: AttentionCase) -> AttentionInputs:
        return build_inputs(self.subject, case, self.trial.seed)

    def attend(self, inputs: AttentionInputs) -> Floats:
        returned = self.trial.call("attend", *self.given(inputs), **self.offered(inputs))
        is_sequence = isinstance(returned, tuple)  # such as the output and its weights
        try:
            outputs = frameworks.to_numpy(None if is_sequence else returned)
        except (TypeError, ValueError):
            outputs = np.array(None)
        if isinstance(returned, list) and outputs.dtype.kind == "i":  # JSON writes 1.0 as 1
            outputs = outputs.astype(float)
        if not attention.output(outputs, inputs):
            kind = f" of {outputs.dtype}" if outputs.shape == inputs.query.shape else ""
            wanted = f"floats of the query's shape, {list(inputs.query.shape)}"
            advice = "Return the output alone." if is_sequence else ""
            message = f"It should return {wanted}, but returned {brief(returned)}{kind}."
            raise Stop(failed(message, notes=[advice]))
        return outputs.astype(float)

    def given(self, inputs: AttentionInputs) -> list[Any]:
        return [self.in_precision(each) for each in (inputs.query, inputs.key, inputs.value)]

    def offered(self, inputs: AttentionInputs, function: str = "attend") -> dict[str, Any]:
        """An argument that has no default is always given, with a value that changes nothing."""
        keep, bias, scale = inputs.keep, inputs.bias, inputs.scale
        needs, keys = self.subject.extras[function].get, inputs.key.shape[2]
        if keep is None and needs("keep"):
            keep = np.ones((len(inputs.key), keys), bool)
        if bias is None and needs("bias"):
            bias = np.zeros((*inputs.query.shape[:3], keys))
        return {
            "keep": keep,
            "bias": None if bias is None else self.in_precision(bias),
            "scale": inputs.scale_in_force if needs("scale") else scale,
        }

    def in_precision(self, array: Floats) -> Any:
        """NumPy has no bfloat16, so there its values come in float32. Autocast takes that too."""
        precision, arrays = self.subject.precision, self.subject.arrays
        precision = "float32" if isinstance(precision, Implied) else precision
        if precision != "bfloat16" or arrays == "numpy":
            return array.astype(precision if precision.startswith("float") else np.float32)
        device = device_of(self.subject.attend)
        tensor = frameworks.hand_over(array.astype(np.float32), arrays, device)
        if arrays == "torch":
            return tensor.bfloat16()
        return tensor.astype(import_optional("jax.numpy", "jax").bfloat16)


def attention_probe(claim: Claim, needs: SkipReason = lambda _: "") -> Callable[[Attempt], Attempt]:
    """As `probe`, with the subject in the precision that it really computes in."""

    def register(attempt: Attempt) -> Attempt:
        probe(claim, Attention, needs=needs)(
            lambda c: attempt(c.for_subject(c.cached(_as_it_runs)))
        )
        return attempt

    return register


def _as_it_runs(trial: Trial[Attention]) -> Attention:
    runner, subject = AttentionRunner(trial), trial.subject
    if isinstance(subject.precision, Implied):
        inputs = runner.inputs(planned(trial, large=False)[-1])
        with suppress(Stop):
            setting = products_during(lambda: runner.attend(inputs)).setting
            return replace(subject, precision=Implied(setting))
    return subject
