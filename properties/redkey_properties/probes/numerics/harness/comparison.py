"""A port's outputs on one checkpoint, beside the reference's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import AnyModel
from redkey_impl.ops import Ops
from redkey_properties.engine import frameworks
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Stop, failed, inconclusive
from redkey_properties.probes.models.harness.model_runner import ModelRunner
from redkey_properties.probes.models.harness.outputs import read_outputs
from redkey_properties.probes.numerics.causes.cause import Fault, altered, overriding
from redkey_properties.probes.numerics.harness.checkpoint import Arguments, DesignedCheckpoint
from redkey_properties.probes.numerics.harness.loading import loaded, ordinary_model
from redkey_properties.reference.rounding import EMULATIONS
from redkey_spec.claims import numerics
from redkey_spec.claims.numerics import rms
from redkey_spec.subjects.models import Model
from redkey_spec.subjects.port import Port


class Exact(Ops):
    """Float64 from the first step on, without a second copy of the weights."""

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return table[ids].astype(np.float64)


def real_tokens(inputs: Arguments) -> Mask:
    ids = inputs["target" if "target" in inputs else "ids"]
    return np.asarray(inputs.get("keep", np.ones(ids.shape, bool)))


@dataclass(frozen=True, eq=False)
class ReferenceOutput:
    """Inputs for a checkpoint, and what the reference computes from them: [real tokens, D]."""

    checkpoint: DesignedCheckpoint
    inputs: Arguments
    logits: bool  # or else final hidden states

    @cached_property
    def exact(self) -> Array:
        return self._output_of(self.exact_model)

    @cached_property
    def size(self) -> float:
        return rms(self.exact)

    def with_faults(self, faults: Sequence[Fault]) -> Array:
        return self._output_of(altered(self.exact_model, faults)) if faults else self.exact

    def rounded(self, precision: str, faults: Sequence[Fault] = ()) -> Array:
        return self._output_of(altered(self.rounded_model(precision), faults))

    def noise(self, precision: str, faults: Sequence[Fault] = ()) -> float:
        """How far rounding alone takes the reference from float64, relative to its outputs."""
        gap = rms(self.rounded(precision, faults) - self.with_faults(faults)) / self.size
        return max(self.checkpoint.noise_factor * gap, self.checkpoint.least_noise)

    @cached_property
    def exact_model(self) -> AnyModel:
        return self._computing(Exact())

    def rounded_model(self, precision: str) -> AnyModel:
        return self._computing(EMULATIONS[precision]())

    def _output_of(self, model: AnyModel) -> Array:
        hidden = model.hidden(**self.inputs)[real_tokens(self.inputs)]
        return model.logits(hidden) if self.logits else hidden

    def _computing(self, ops: Ops) -> AnyModel:
        # Padding takes its slot's position, as in most ports. That shows only if the mask leaks.
        model = replace(self.checkpoint.model, ops=ops)
        return overriding(model, positions=lambda plain, ids, _, slots: plain(ids, None, slots))


@dataclass(frozen=True, eq=False)
class Comparison:
    reference: ReferenceOutput
    outputs: Array  # the port's, [real tokens, D]
    precision: str
    noise: float
    states: dict[str, list[Array]]  # for each stack, its hidden states, if the port gave them

    @property
    def checkpoint(self) -> DesignedCheckpoint:
        return self.reference.checkpoint

    def distance(self, output: Array) -> float:
        """From an altered reference's output, on the scale of `residual` and `noise`."""
        distance = rms(self.outputs - output) / self.reference.size
        return distance if np.isfinite(distance) else np.inf

    @cached_property
    def residual(self) -> float:
        return numerics.distance(self.outputs, self.reference.exact)

    @property
    def ratio(self) -> float:
        return self.residual / self.noise

    @cached_property
    def departs(self) -> bool:
        return not numerics.values(self.outputs, self.reference.exact, self.noise)

    def judged_in(self, precision: str) -> "Comparison":
        return replace(self, precision=precision, noise=self.reference.noise(precision))

    def worst_row(self, output: Array) -> "Comparison":
        """The one row that is furthest from an output: a cheap stand-in for them all."""
        rows = np.nonzero(real_tokens(self.reference.inputs))[0]
        row = np.bincount(rows, np.square(self.outputs - output).sum(axis=1)).argmax()
        inputs = {name: array[[row]] for name, array in self.reference.inputs.items()}
        reference = replace(self.reference, inputs=inputs)
        return replace(self, reference=reference, outputs=self.outputs[rows == row])


def compare(context: ProbeContext[Port], checkpoint: DesignedCheckpoint) -> Comparison:
    precision = ModelRunner(context.for_subject(context.cached(ordinary_model))).precision.name
    with loaded(context, checkpoint) as model:
        return compare_loaded(context.for_subject(model), checkpoint, precision)


def compare_loaded(
    context: ProbeContext[Model], checkpoint: DesignedCheckpoint, precision: str
) -> Comparison:
    inputs = checkpoint.inputs(context.subject.extras["forward"], context.subject.special_ids)
    returned = call_forward(context, inputs, bare=checkpoint.shape.bare)
    outputs = outputs_of(returned, inputs)
    reference = ReferenceOutput(checkpoint, inputs, _are_logits(outputs, checkpoint))
    if not np.isfinite(noise := reference.noise(precision)):
        raise Stop(inconclusive(f"The reference overflows in {precision}. Check a float32 build."))
    return Comparison(reference, outputs, precision, noise, _hidden_states(returned, checkpoint))


def call_forward(context: ProbeContext[Model], inputs: Arguments, bare: bool = False) -> Any:
    """Offer `forward` the inputs, and a neutral value for whatever else it names."""
    keep = real_tokens(inputs)
    zeros = np.zeros(keep.shape, np.int64)
    neutral = {"keep": keep, "segments": zeros, "documents": zeros, "prefix": 0}
    neutral["positions"] = zeros + np.arange(keep.shape[1])
    if "source" in inputs:
        neutral["source_keep"] = np.ones(inputs["source"].shape, bool)
    named = context.subject.extras["forward"]
    offers = {name: (neutral | inputs)[name] for name in named if named[name] or not bare}
    given = (inputs[name] for name in context.subject.CALLS["forward"].given)
    return context.call("forward", *given, **offers)


def outputs_of(returned: Any, inputs: Arguments) -> Array:
    keep = real_tokens(inputs)
    return read_outputs(returned, "forward", *keep.shape)[keep].astype(np.float64)


def _are_logits(outputs: Array, checkpoint: DesignedCheckpoint) -> bool:
    config, width = checkpoint.config, outputs.shape[1]
    if width == config.vocab_size and config.has_lm_head:
        return True
    if width != config.width:
        logits = f"logits ({config.vocab_size}) or " if config.has_lm_head else ""
        message = f"Outputs are {width} wide; expected {logits}hidden states ({config.width})."
        raise Stop(failed(message))
    return False


def _hidden_states(returned: Any, checkpoint: DesignedCheckpoint) -> dict[str, list[Array]]:
    """Under transformers' names. They only help to locate a fault, so odd ones are ignored."""
    stacks, found = checkpoint.config.stacks, {}
    for stack in stacks:
        name = f"{stack}_hidden_states" if len(stacks) == 2 else "hidden_states"
        states = returned.get(name) if isinstance(returned, dict) else getattr(returned, name, None)
        if isinstance(states, list | tuple) and all(hasattr(state, "shape") for state in states):
            found[stack] = [frameworks.to_numpy(state) for state in states]
    return found
