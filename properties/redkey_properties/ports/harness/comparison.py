"""A subject's outputs on one checkpoint, beside the oracle's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties import frameworks
from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.calls import precision_of
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.faults import Fault
from redkey_properties.ports.harness import calls
from redkey_properties.ports.harness.loading import loaded, ordinary_model, suite_for
from redkey_properties.ports.oracles.oracle import Arguments, Oracle, real_tokens
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_spec.claims import numerics
from redkey_spec.claims.numerics import rms
from redkey_spec.precision import PRECISIONS

_DRAWS_IF_ROUTED = 3  # a near tie between experts is gone with other tokens, and a fault is not
_SHORT_CHUNK = 3  # tokens, fewer than any designed window has
_BLIND = 1  # outputs that are all zero are this far off, so a wider bound tests nothing


@dataclass(frozen=True, eq=False)
class OracleOutput:
    """Inputs for a checkpoint, and what its oracle computes from them: [outputs, D]."""

    checkpoint: DesignedCheckpoint
    inputs: Arguments
    logits: bool  # or else final hidden states
    centred: bool = False  # whether the logits are without their common offset
    _sound: dict[str, Array] = field(default_factory=dict, init=False)  # outputs, by precision

    def without_offset(self) -> "OracleOutput":
        twin = replace(self, centred=True)
        twin._sound.update(self._sound)
        return twin

    @cached_property
    def exact(self) -> Array:
        return self.rounded("")

    @cached_property
    def size(self) -> float:
        return rms(self.exact)

    @property
    def rows(self) -> Array:
        """The row of the inputs that each output belongs to."""
        keep = real_tokens(self.inputs)
        pooled = self.logits and self.checkpoint.outline.pooled
        return np.arange(len(keep)) if pooled else np.nonzero(keep)[0]

    def with_faults(self, faults: Sequence[Fault]) -> Array:
        return self.rounded("", faults) if faults else self.exact

    def rounded(self, precision: str, faults: Sequence[Fault] = ()) -> Array:
        oracle = self.checkpoint.oracle
        if faults:
            return self.read(oracle.outputs(self.inputs, self.logits, faults, precision))
        if precision not in self._sound:
            self._sound[precision] = oracle.outputs(self.inputs, self.logits, (), precision)
        return self.read(self._sound[precision])

    def read(self, outputs: Array) -> Array:
        """Anyone's outputs, as they are compared here."""
        return numerics.without_offset(outputs) if self.centred else outputs

    def noise(self, precision: str, faults: Sequence[Fault] = ()) -> float:
        """How far rounding alone takes the oracle from float64, relative to its outputs."""
        gap = rms(self.rounded(precision, faults) - self.with_faults(faults)) / self.size
        return max(self.checkpoint.noise_factor * gap, self.checkpoint.least_noise)


@dataclass(frozen=True, eq=False)
class Comparison:
    expected: OracleOutput
    outputs: Array  # the subject's
    precision: str
    noise: float
    # For each stack, its hidden states, if the subject gave them.
    states: dict[str, list[Array]] = field(default_factory=dict)
    steps: "Comparison | None" = None  # of its outputs in cached steps, if those were taken

    @property
    def checkpoint(self) -> DesignedCheckpoint:
        return self.expected.checkpoint

    @property
    def oracle(self) -> Oracle:
        return self.checkpoint.oracle

    def distance(self, output: Array) -> float:
        """From an altered oracle's output, on the scale of `residual` and `noise`."""
        distance = rms(self.outputs - output) / self.expected.size
        return distance if np.isfinite(distance) else np.inf

    @cached_property
    def residual(self) -> float:
        return numerics.distance(self.outputs, self.expected.exact)

    @property
    def ratio(self) -> float:
        return self.residual / self.noise

    @property
    def allowance(self) -> float:
        return PRECISIONS[self.precision].allowance

    @property
    def bound(self) -> float:
        """The largest residual that passes."""
        return self.allowance * self.noise

    @property
    def blind(self) -> bool:
        return self.bound >= _BLIND

    @cached_property
    def departs(self) -> bool:
        return not numerics.values(self.outputs, self.expected.exact, self.noise, self.allowance)

    def rules_out(self, faults: Sequence[Fault]) -> bool:
        """Whether a subject with these faults could not have given these outputs."""
        return self.distance(self.expected.with_faults(faults)) > self.bound

    def judged_in(self, precision: str) -> "Comparison":
        return replace(self, precision=precision, noise=self.expected.noise(precision))

    def strictest(self) -> "Comparison":
        """Itself, unless it passes only because its logits have a large common offset."""
        if self.departs or not self.expected.logits or self.outputs.shape[1] == 1:
            return self
        expected = self.expected.without_offset()
        centred = replace(self, expected=expected, outputs=expected.read(self.outputs))
        centred = centred.judged_in(self.precision)
        return centred if centred.departs or centred.blind else self

    def worst_row(self, output: Array) -> "Comparison":
        """The one row that is furthest from an output: a cheap stand-in for them all."""
        rows = self.expected.rows
        if len(rows) == len(real_tokens(self.expected.inputs)):  # one output is too little to fit
            return self
        row = np.bincount(rows, np.square(self.outputs - output).sum(axis=1)).argmax()
        inputs = {name: array[[row]] for name, array in self.expected.inputs.items()}
        expected = replace(self.expected, inputs=inputs)
        return replace(self, expected=expected, outputs=self.outputs[rows == row])


class Refusal(NamedTuple):
    """A checkpoint on which there was nothing to compare, most often as the port raised."""

    checkpoint: DesignedCheckpoint
    finding: Finding


Outcome = Comparison | Refusal


def attempt(trial: Trial[Port], checkpoint: DesignedCheckpoint, steps: bool = False) -> Outcome:
    try:
        return compare(trial, checkpoint, steps)
    except Stop as stop:
        return Refusal(checkpoint, stop.finding)


def compare(trial: Trial[Port], checkpoint: DesignedCheckpoint, steps: bool = False) -> Comparison:
    """With `steps`, a port that agrees in one pass is also run in cached steps, if it can be."""
    precision = trial.subject.precision or trial.cached(_evident_precision)
    with loaded(trial, checkpoint) as model:
        return compare_loaded(trial.for_subject(model), checkpoint, precision, steps)


def _evident_precision(trial: Trial[Port]) -> str:
    if told := ordinary_model(trial).precision:
        return told
    checkpoint = suite_for(trial).ordinary()
    rows = checkpoint.inputs((), trial.subject.special_ids)
    inputs = {name: array[:, :8] for name, array in rows.items()}
    returned = calls.call_forward(trial.for_subject(ordinary_model(trial)), inputs, bare=True)
    outputs = calls.outputs_of(returned, inputs, checkpoint.outline)
    dtype = frameworks.dtype_name(frameworks.unwrap(returned))
    return precision_of(dtype, outputs[np.isfinite(outputs)])


def compare_loaded(
    trial: Trial[Model],
    checkpoint: DesignedCheckpoint,
    precision: str,
    steps: bool = False,
) -> Comparison:
    tried: list[Comparison] = []
    for draw in range(_DRAWS_IF_ROUTED if checkpoint.outline.routed else 1):
        one = _compare(trial, replace(checkpoint, seed=checkpoint.seed + draw), precision)
        whole = one.strictest()
        stepped = _in_steps(trial, one) if steps and not whole.departs else None
        tried.append(replace(whole, steps=stepped) if stepped else whole)
        last = stepped or whole
        if not last.departs or not np.isfinite(last.residual):
            return tried[-1]
    return min(tried, key=lambda comparison: comparison.ratio)


def _in_steps(trial: Trial[Model], comparison: Comparison) -> Comparison | None:
    def in_chunks(chunk: int) -> Comparison | None:
        outputs = calls.stepped_outputs(trial, comparison.expected.inputs, chunk)
        if outputs is None:
            return None
        if (width := outputs.shape[1]) != (usual := comparison.outputs.shape[1]):
            raise Stop(failed(f"step's outputs are {width} wide, and forward's {usual}."))
        return replace(comparison, outputs=outputs, states={}).strictest()

    try:
        return None if comparison.checkpoint.outline.pooled else in_chunks(0)
    except Stop:
        # A cache may refuse more tokens at once than its window, and be silently wrong on fewer.
        with suppress(Stop):
            if (short := in_chunks(_SHORT_CHUNK)) and short.departs:
                return short
        raise


def _compare(trial: Trial[Model], checkpoint: DesignedCheckpoint, precision: str) -> Comparison:
    outline = checkpoint.outline
    inputs = checkpoint.inputs(trial.subject.extras["forward"], trial.subject.special_ids)
    returned = calls.call_forward(trial, inputs, bare=checkpoint.shape.bare)
    outputs = calls.outputs_of(returned, inputs, outline)
    expected = OracleOutput(checkpoint, inputs, calls.are_logits(outputs, inputs, outline))
    if not np.isfinite(noise := expected.noise(precision)):
        oracle = checkpoint.oracle.NAME
        raise Stop(inconclusive(f"Even {oracle} overflows in {precision}. Check a float32 build."))
    return Comparison(expected, outputs, precision, noise, calls.hidden_states(returned, outline))
