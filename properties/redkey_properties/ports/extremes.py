"""The probe that holds a port against the reference at extreme attention scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.findings import (
    Finding,
    Stop,
    failed,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.ports.causes.rotary import is_rotary
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.checkpoints.extreme_scores import (
    ExtremeCheckpoint,
    far_below_zero,
    further,
)
from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.ports.checkpoints.scales import scaled
from redkey_properties.ports.diagnosis.masks import agrees, finite_mask, mask_matters
from redkey_properties.ports.findings import clues, how_far, listed
from redkey_properties.ports.harness.calls import call_forward, outputs_of
from redkey_properties.ports.harness.comparison import Comparison, compare
from redkey_properties.ports.harness.loading import loaded, suite_for
from redkey_properties.ports.oracles.oracle import Arguments, real_tokens
from redkey_properties.ports.values import compare_all, compare_values
from redkey_properties.subjects.port import Port
from redkey_spec.claims import numerics
from redkey_spec.results import Verdict

_LIKE_SIZE = 30  # two departures within this factor may be one fault's


def _lacks_designed_scores(port: Port) -> str:
    if not port.in_reference:
        return "Its weights are designed only for the reference's families."
    return "" if port.checkpoint is None else "It takes designed weights. Leave out `checkpoint=`."


@probe(numerics.extremes, Port, needs=_lacks_designed_scores)
def extremes(trial: Trial[Port]) -> Finding:
    suite = suite_for(trial)
    assert isinstance(suite, ReferenceSuite)
    if suite.ordinary().outline.pooled:
        return skipped("It needs an output for each token. Check the model without its classifier.")
    first = compare(trial, far_below_zero(suite))
    if agrees(_with_heads_lost(first)):
        return inconclusive(
            f"Rounding to {first.precision} could hide a lost head. Check a finer build."
        )
    checkpoints = further(suite, first.precision)
    others, refusals = compare_all(trial, checkpoints, steps=False)
    comparisons = [first, *others]
    departing = [comparison for comparison in comparisons if not agrees(comparison)]
    for comparison in departing:
        if not np.isfinite(comparison.residual):
            return _at_ordinary_scores(trial, comparison) or failed(how_far(comparison))
    if trial.verdict(numerics.values) is Verdict.FAIL:
        precision = _precision_that_covers(trial.cached(compare_values)[0])
        comparisons = [comparison.judged_in(precision) for comparison in comparisons]
        departing = [comparison for comparison in comparisons if not agrees(comparison)]

    if refusals and not departing:
        raise Stop(refusals[0])
    pair = None if departing else _with_other_hidden_tokens(trial, checkpoints[-1])
    if departing or (pair and not numerics.mask_holds(*pair)):
        finding = _at_ordinary_scores(trial, departing[0]) if departing else None
        return finding or _departure_at_extremes(
            departing or comparisons[-1:], comparisons, refusals
        )

    length = real_tokens(first.expected.inputs).shape[1]
    held = (
        f"Outputs are the reference's, up to {comparisons[0].precision} rounding, on rows of "
        f"up to {length} tokens with: {listed(comparisons)}."
    )
    if cap := first.oracle.config.score_cap:
        held += f" Those are scores before the cap, which holds them within {cap:g}."
    if pair is None:
        return skipped(f"{held} To try the mask, let `forward` take `keep`.")
    return passed(f"{held} Hidden tokens stay hidden.")


def _with_heads_lost(comparison: Comparison) -> Comparison:
    """As if the port's attention gave zeros, which is what these scores do to a faulty one."""
    expected, oracle = comparison.expected, comparison.oracle
    layers = "0" if is_rotary(oracle.config) else r"\d+"  # those whose scores are shifted
    lost = oracle.with_weights(lambda weights: scaled(weights, {rf"\.{layers}\.\w+\.value\.": 0}))
    return replace(
        comparison, outputs=expected.read(lost.outputs(expected.inputs, expected.logits))
    )


def _precision_that_covers(values: Sequence[Comparison]) -> str:
    """The finest precision whose rounding is as large as a known departure at ordinary scores."""
    usual = [
        comparison for comparison in values if comparison.checkpoint.name in ("ordinary", "long")
    ]
    if usual and not any(comparison.departs for comparison in usual):
        return usual[0].precision
    for precision in ("tf32", "bfloat16"):
        if usual and all(comparison.judged_in(precision).ratio <= 1 for comparison in usual):
            return precision
    raise Stop(
        inconclusive(f"Outputs are finite, but too far off to compare: see {numerics.values.id}.")
    )


def _at_ordinary_scores(trial: Trial[Port], extreme: Comparison) -> Finding | None:
    """These batches are the largest, so a fault may show here that is not about the scores."""
    assert isinstance(extreme.checkpoint, ExtremeCheckpoint)
    controls, _ = compare_all(trial, [extreme.checkpoint.control()], steps=False)
    if not controls:
        return None
    control = controls[0].judged_in(extreme.precision)
    # A faint fault of another kind must not take the blame.
    if not control.departs or control.residual < extreme.residual / _LIKE_SIZE:
        return None
    rows, length = real_tokens(control.expected.inputs).shape
    words = f"It departs at ordinary scores too, on the same {rows} rows of {length} tokens."
    return failed(" ".join([words, how_far(control), *clues(trial, control)]))


def _departure_at_extremes(
    departing: Sequence[Comparison], comparisons: Sequence[Comparison], refusals: Sequence[Finding]
) -> Finding:
    """A finite mask is granted only if the reference, given one, computes what the port does."""
    if mask := finite_mask(departing, comparisons):
        if refusals:
            raise Stop(refusals[0])
        return variant(
            "finite_mask",
            f"Hidden tokens are read with: {listed(departing)}. "
            f"The reference gives the same outputs if {mask}.",
        )
    first, agreeing = departing[0], [each for each in comparisons if each not in departing]
    message = how_far(first)
    if all(map(mask_matters, departing)):
        message += " No finite mask that was tried explains it."
    return failed(
        message,
        notes=[
            f"It also departs with: {listed(departing[1:])}." if departing[1:] else "",
            f"It agrees with: {listed(agreeing)}." if agreeing else "",
        ],
    )


def _with_other_hidden_tokens(
    trial: Trial[Port], checkpoint: DesignedCheckpoint
) -> tuple[Array, Array] | None:
    """Outputs before and after a change of what they must not read. None if nothing is hidden.

    The port is held against itself, which shows a leak that near-ties would cover.
    """
    with loaded(trial, checkpoint) as model:
        inputs = checkpoint.inputs(model.extras["forward"], model.special_ids)
        changed, judged = _hidden_changed(inputs, checkpoint)
        if judged is None:
            return None
        # One batch holds both, so that scales taken from the whole batch are the same for both.
        both = {name: np.concatenate([inputs[name], changed[name]]) for name in inputs}
        returned = call_forward(trial.for_subject(model), both)
        before, after = np.split(outputs_of(returned, both, checkpoint.outline), 2)
    return before[judged], after[judged]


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
