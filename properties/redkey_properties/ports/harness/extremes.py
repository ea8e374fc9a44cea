"""A port at extreme attention scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.findings import Stop, inconclusive, skipped
from redkey_properties.ports.causes.rotary import is_rotary
from redkey_properties.ports.causes.table import Fault
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.checkpoints.extreme_scores import (
    ExtremeCheckpoint,
    far_below_zero,
    further,
)
from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.ports.checkpoints.scales import scaled
from redkey_properties.ports.harness import calls
from redkey_properties.ports.harness.caller import PortCaller, PortCase
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.oracles.oracle import Arguments, gap
from redkey_spec.claims import numerics
from redkey_spec.relations import Same, all_hold


class AtExtremes(PortCaller):
    tried_the_mask = False

    def each_extreme(self) -> list[PortCase]:
        assert isinstance(self.suite, ReferenceSuite)
        if self.ordinary.outline.pooled:
            advice = "Check the model without its classifier."
            raise Stop(skipped(f"It needs an output for each token. {advice}"))
        first = PortCase(far_below_zero(self.suite))
        if holds_for(_with_heads_lost(self.compare(first))):
            advice = "Check a finer build."
            raise Stop(
                inconclusive(f"Rounding to {self.precision} could hide a lost head. {advice}")
            )
        return [first, *map(PortCase, further(self.suite, self.precision))]

    @cached_property
    def allowed(self) -> str:
        """If it is known to depart at ordinary scores, the finest that rounds as much."""
        if not self.trial.known_to_fail(numerics.values):
            return self.precision
        mild = (each for each in self.usual if each.name in ("ordinary", "long"))
        if known := self.comparisons(map(PortCase, mild)):
            if not any(comparison.departs for comparison in known):
                return self.precision
            for precision in ("tf32", "bfloat16"):
                if all(comparison.judged_in(precision).ratio <= 1 for comparison in known):
                    return precision
        too_far = f"Outputs are finite, but too far off to compare: see {numerics.values.id}."
        raise Stop(inconclusive(too_far))

    def with_other_hidden_tokens(self, checkpoint: DesignedCheckpoint) -> list[Array] | None:
        """Outputs before and after a change of what they must not read, if anything is hidden."""
        with self.loaded(checkpoint) as model:
            inputs = checkpoint.inputs(model.subject.extras["forward"], model.subject.special_ids)
            changed, judged = _hidden_changed(inputs, checkpoint)
            if judged is None:
                return None
            # One batch holds both, so that scales taken from the whole batch are the same for both.
            both = {name: np.concatenate([inputs[name], changed[name]]) for name in inputs}
            outputs = calls.outputs_of(calls.forward(model, both), both, checkpoint.outline)
        self.tried_the_mask = True
        return [half[judged] for half in np.split(outputs, 2)]


def holds_for(comparison: Comparison, mask: Sequence[Fault] = ()) -> bool:
    """Whether the rule would hold, were the reference's mask this one."""
    checkpoint, precision = comparison.checkpoint, comparison.precision
    assert isinstance(checkpoint, ExtremeCheckpoint)

    def is_rounding(same: Same) -> bool:
        assert same.rounded is not None
        noise = checkpoint.noise(precision, gap(same.one, same.rounded))
        return noise.explains(gap(same.one, same.other))

    due, vocab_size = comparison.expected.due(precision, mask), checkpoint.outline.vocab_size
    relations = numerics.extremes(comparison.outputs, due, checkpoint.near_ties, vocab_size)
    return all(is_rounding(r) if isinstance(r, Same) else all_hold(r) for r in relations)


def _with_heads_lost(comparison: Comparison) -> Comparison:
    """As if the port's attention gave zeros, which is what these scores do to a faulty one."""
    expected, oracle = comparison.expected, comparison.oracle
    layers = "0" if is_rotary(oracle.config) else r"\d+"  # those whose scores are shifted
    lost = oracle.with_weights(lambda weights: scaled(weights, {rf"\.{layers}\.\w+\.value\.": 0}))
    return replace(comparison, outputs=lost.outputs(expected.inputs, expected.logits))


def _hidden_changed(
    inputs: Arguments, checkpoint: DesignedCheckpoint
) -> tuple[Arguments, Array | None]:
    """Other tokens in the padding and the late future, and which real outputs must not move."""
    changed = dict(inputs)
    name = "target" if "target" in inputs else "ids"
    keep = inputs.get("keep", np.ones(inputs[name].shape, bool))
    hidden = {name: ~keep}
    if "decoder" in checkpoint.outline.stacks:
        hidden[name] |= np.arange(keep.shape[1]) >= max(keep.shape[1] // 4, 1)
    if "source_keep" in inputs:
        hidden["source"] = ~inputs["source_keep"]
    for key, slots in hidden.items():
        others = np.resize(inputs[name][0, :0:-1], slots.shape)  # the first row has no padding
        changed[key] = np.where(slots, others, inputs[key])
    return changed, ~hidden[name][keep] if hidden[name].any() else None
