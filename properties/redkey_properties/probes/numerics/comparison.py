"""What a port made of an exhibit, held against the reference by the noise rule."""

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
from redkey_properties.engine.findings import Stop, failed
from redkey_properties.probes.models.harness.model_runner import ModelRunner
from redkey_properties.probes.models.harness.outputs import read_outputs
from redkey_properties.probes.numerics.checkpoints import Exhibit, Inputs
from redkey_properties.probes.numerics.diagnosis.causes.cause import Suspect, altered, overriding
from redkey_properties.probes.numerics.loading import loaded, ordinary_model
from redkey_properties.reference.rounding import EMULATIONS
from redkey_spec.subjects.models import Model
from redkey_spec.subjects.port import Port

ALLOWANCE = 4  # a port may be this many times as far from float64 as the rounded reference is
FAR = 0.05  # of a token's output: less than reading another key moves it


class Exact(Ops):
    """Float64 from the first step on, without a second copy of the weights."""

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return table[ids].astype(np.float64)


def rms(x: Array) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def token_errors(outputs: Array, expected: Array) -> Array:
    """[tokens, D] -> [tokens], each relative to the expected output."""
    return np.linalg.norm(outputs - expected, axis=1) / np.linalg.norm(expected, axis=1)


def far_apart(outputs: Array, expected: Array, least: float = 0) -> Mask:
    """[tokens]. What is not a number is far."""
    return ~np.asarray(token_errors(outputs, expected) <= max(FAR, least), bool)


def real_tokens(inputs: Inputs) -> Mask:
    ids = inputs["target" if "target" in inputs else "ids"]
    return np.asarray(inputs.get("keep", np.ones(ids.shape, bool)))


@dataclass(frozen=True, eq=False)
class Question:
    """An exhibit's inputs, and the answer that the reference gives."""

    exhibit: Exhibit
    inputs: Inputs
    logits: bool  # or else final hidden states

    def answer(self, model: AnyModel, **options: Any) -> Array:
        """[real tokens, D]"""
        hidden = model.hidden(**self.inputs, **options)[real_tokens(self.inputs)]
        return model.logits(hidden) if self.logits else hidden

    @cached_property
    def reference(self) -> AnyModel:
        return self._computing(Exact())

    @cached_property
    def exact(self) -> Array:
        return self.answer(self.reference)

    @cached_property
    def size(self) -> float:
        return rms(self.exact)

    def rounded(self, precision: str) -> AnyModel:
        return self._computing(EMULATIONS[precision]())

    def _computing(self, ops: Ops) -> AnyModel:
        # Padding takes its slot's position, as in most ports. That shows only if the mask leaks.
        model = replace(self.exhibit.model, ops=ops)
        return overriding(model, positions=lambda plain, ids, _, slots: plain(ids, None, slots))

    def noise(self, precision: str, faults: Sequence[Suspect] = ()) -> float:
        """How far rounding alone takes the reference from float64, relative to its outputs."""
        exact = self.answer(altered(self.reference, faults)) if faults else self.exact
        rounded = self.answer(altered(self.rounded(precision), faults))
        return max(self.exhibit.slack * rms(rounded - exact) / self.size, self.exhibit.least_noise)


@dataclass(frozen=True, eq=False)
class Reading:
    question: Question
    outputs: Array  # the port's, [real tokens, D]
    precision: str
    noise: float
    states: dict[str, list[Array]]  # for each stack, its hidden states, if the port gave them

    @property
    def exhibit(self) -> Exhibit:
        return self.question.exhibit

    def distance(self, answer: Array) -> float:
        """Relative RMS; infinite if anything is not a number."""
        distance = rms(self.outputs - answer) / self.question.size
        return distance if np.isfinite(distance) else np.inf

    @cached_property
    def residual(self) -> float:
        return self.distance(self.question.exact)

    @property
    def ratio(self) -> float:
        return self.residual / self.noise

    @property
    def departs(self) -> bool:
        return self.ratio > ALLOWANCE

    def judged_in(self, precision: str) -> "Reading":
        return replace(self, precision=precision, noise=self.question.noise(precision))

    def worst_row(self, answer: Array) -> "Reading":
        """The one row that is furthest from an answer: a cheap stand-in for them all."""
        rows = np.nonzero(real_tokens(self.question.inputs))[0]
        row = np.bincount(rows, np.square(self.outputs - answer).sum(axis=1)).argmax()
        inputs = {name: array[[row]] for name, array in self.question.inputs.items()}
        question = replace(self.question, inputs=inputs)
        return replace(self, question=question, outputs=self.outputs[rows == row])


def read(context: ProbeContext[Port], exhibit: Exhibit) -> Reading:
    precision = ModelRunner(context.for_subject(context.cached(ordinary_model))).precision.name
    with loaded(context, exhibit) as model:
        about = context.for_subject(model)
        inputs = exhibit.inputs(model.extras["forward"], model.special_ids)
        returned = call_forward(about, inputs, bare=exhibit.shape.bare)
        outputs = outputs_of(returned, inputs)
        question = Question(exhibit, inputs, _are_logits(outputs, exhibit))
        states = _hidden_states(returned, exhibit)
    return Reading(question, outputs, precision, question.noise(precision), states)


def call_forward(context: ProbeContext[Model], inputs: Inputs, bare: bool = False) -> Any:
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


def outputs_of(returned: Any, inputs: Inputs) -> Array:
    keep = real_tokens(inputs)
    return read_outputs(returned, "forward", *keep.shape)[keep].astype(np.float64)


def _are_logits(outputs: Array, exhibit: Exhibit) -> bool:
    config, width = exhibit.config, outputs.shape[1]
    if width == config.vocab_size and config.has_lm_head:
        return True
    if width != config.width:
        logits = f"logits ({config.vocab_size}) or " * config.has_lm_head
        message = f"Outputs are {width} wide; expected {logits}hidden states ({config.width})."
        raise Stop(failed(message))
    return False


def _hidden_states(returned: Any, exhibit: Exhibit) -> dict[str, list[Array]]:
    """Under transformers' names. They only help to locate a fault, so odd ones are ignored."""
    stacks, found = exhibit.config.stacks, {}
    for stack in stacks:
        name = f"{stack}_hidden_states" if len(stacks) == 2 else "hidden_states"
        states = returned.get(name) if isinstance(returned, dict) else getattr(returned, name, None)
        if isinstance(states, list | tuple) and all(hasattr(state, "shape") for state in states):
            found[stack] = [frameworks.to_numpy(state) for state in states]
    return found
