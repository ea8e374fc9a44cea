"""A subject's outputs on one checkpoint, beside the oracle's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import Noise, size
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.ports.causes.table import Fault
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.harness import calls
from redkey_properties.ports.oracles.oracle import Arguments, Oracle, gap, real_tokens
from redkey_spec.claims import numerics, output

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
        return size(self.exact)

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

    def due(self, precision: str, faults: Sequence[Fault] = ()) -> numerics.Due:
        exact, rounded = self.with_faults(faults), self.rounded(precision, faults)
        return numerics.Due(exact, rounded, self.logits, self.checkpoint.oracle.NAME)

    def noise(self, precision: str) -> Noise:
        return self.checkpoint.noise(precision, gap(self.exact, self.rounded(precision)))


@dataclass(frozen=True, eq=False)
class Comparison:
    """What a failure is explained from. It is the rules that decide whether there is one."""

    expected: OracleOutput
    outputs: Array  # the subject's
    noise: Noise
    # For each stack, its hidden states, if the subject gave them.
    states: dict[str, list[Array]] = field(default_factory=dict)

    @property
    def checkpoint(self) -> DesignedCheckpoint:
        return self.expected.checkpoint

    @property
    def oracle(self) -> Oracle:
        return self.checkpoint.oracle

    @property
    def precision(self) -> str:
        return self.noise.precision.name

    @cached_property
    def residual(self) -> float:
        return gap(self.expected.exact, self.outputs)

    def distance(self, output: Array) -> float:
        """From an altered oracle's output, on the scale of `residual`."""
        distance = size(self.outputs - output) / self.expected.size
        return distance if np.isfinite(distance) else np.inf

    @property
    def rounding(self) -> float:
        """The oracle's own: the bound without its allowance."""
        return self.noise.bound / self.noise.precision.allowance

    @property
    def ratio(self) -> float:
        return self.residual / self.rounding

    @property
    def blind(self) -> bool:
        return self.noise.bound >= _BLIND

    @property
    def departs(self) -> bool:
        return not self.noise.explains(self.residual)

    def rules_out(self, faults: Sequence[Fault]) -> bool:
        """Whether a subject with these faults could not have given these outputs."""
        return not self.noise.explains(self.distance(self.expected.with_faults(faults)))

    def judged_in(self, precision: str) -> "Comparison":
        return replace(self, noise=self.expected.noise(precision))

    @cached_property
    def strictest(self) -> "Comparison":
        """Itself, unless it agrees only because its logits have a large common offset."""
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


def in_one_pass(
    model: ModelCalls, checkpoint: DesignedCheckpoint, precision: str, draw: int
) -> Comparison:
    outline, subject = checkpoint.outline, model.subject
    checkpoint = replace(checkpoint, seed=checkpoint.seed + draw) if draw else checkpoint
    inputs = checkpoint.inputs(subject.extras["forward"], subject.special_ids)
    returned = calls.forward(model, inputs, bare=checkpoint.shape.bare)
    outputs = calls.outputs_of(returned, inputs, outline)
    expected = OracleOutput(checkpoint, inputs, calls.are_logits(outputs, inputs, outline))
    if not np.isfinite((noise := expected.noise(precision)).bound):
        oracle = checkpoint.oracle.NAME
        raise Stop(inconclusive(f"Even {oracle} overflows in {precision}. Check a float32 build."))
    return Comparison(expected, outputs, noise, calls.hidden_states(returned, outline))


def in_cached_steps(model: ModelCalls, whole: Comparison) -> Comparison:
    """On the same inputs."""
    inputs = whole.expected.inputs

    def in_chunks(chunk: int) -> Comparison:
        outputs, keep = calls.in_steps(model, inputs, chunk), real_tokens(inputs)
        require(output.shape("step", outputs, len(keep), keep.shape[1], whole.outputs.shape[1]))
        return replace(whole, outputs=outputs[keep].astype(np.float64), states={})

    try:
        return in_chunks(0)
    except Stop:
        # A cache may refuse more tokens at once than its window, and be silently wrong on fewer.
        with suppress(Stop):
            if (short := in_chunks(_SHORT_CHUNK)).strictest.departs:
                return short
        raise


def without_near_ties(on_draw: Callable[[int], Comparison]) -> Comparison:
    """The strictest form of a draw of tokens that shows only what lasts."""
    drawn = [on_draw(0).strictest]
    draws = _DRAWS_IF_ROUTED if drawn[0].checkpoint.outline.routed else 1
    while len(drawn) < draws and drawn[-1].departs and np.isfinite(drawn[-1].residual):
        drawn.append(on_draw(len(drawn)).strictest)
    return min(drawn, key=lambda each: each.ratio) if np.isfinite(drawn[-1].residual) else drawn[-1]


def compared(model: ModelCalls, checkpoint: DesignedCheckpoint, precision: str) -> Comparison:
    """For a checkpoint that only an explanation needs."""
    return without_near_ties(lambda draw: in_one_pass(model, checkpoint, precision, draw))
