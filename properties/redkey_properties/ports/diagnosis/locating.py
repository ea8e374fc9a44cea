"""Where an unexplained departure comes from: which part, which layer, or mere rounding."""

from functools import cache

import numpy as np

from redkey_impl.arrays import Array, Weights
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.noise import size
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.checkpoints.scales import scaled
from redkey_properties.ports.harness.caller import PortCaller
from redkey_properties.ports.harness.comparison import Comparison, compared
from redkey_properties.ports.oracles.oracle import real_tokens
from redkey_properties.ports.oracles.reference import ReferenceOracle
from redkey_properties.reference.rounding import has_few_bits
from redkey_spec.precision import ALLOWANCE, PRECISIONS

# A sub-layer whose last projection is zero adds nothing, unless it overflows before that.
_SWITCHES = r"\.(query|up|gate|output|down)\."
_FAINT = 2**-9  # a norm undoes a wrong scale of the embeddings, unless its epsilon outweighs them
_SHARED = (
    "One fault in what they share would do that: the norms, the residual, the matrix products "
    "or the embeddings' scale."
)
PERTURBATION = 0.05  # of each weight: more than a step of int8, and little to the model
_ALIKE = 0.5  # a correlation halfway between that of fresh noise and that of one error twice


def _compared(port: PortCaller, checkpoint: DesignedCheckpoint) -> Comparison:
    with port.loaded(checkpoint) as model:
        return compared(model, checkpoint, port.precision)


def departing_parts(port: PortCaller, comparison: Comparison, in_a_batch: bool) -> str:
    """Give the port the same checkpoint with all but one kind of sub-layer switched off.

    If the departure shows only `in_a_batch`, one that outlasts them all may be in no part.
    """
    checkpoint, coarse = comparison.checkpoint, PRECISIONS[comparison.precision].lossy
    if checkpoint.folder or not isinstance(checkpoint.oracle, ReferenceOracle):
        return ""

    @cache
    def narrowed(*live: str, scores: float = 1, tokens: float = 1) -> Comparison:
        off = {f"^(?!{'|'.join(live) or '$'}).*{_SWITCHES}": 0.0, r"\.query\.": scores}
        off["^tokens$"] = tokens
        return _compared(port, checkpoint.altered("narrowed", lambda w: scaled(w, off)))

    def departs(*live: str, **changes: float) -> bool:
        part = narrowed(*live, **changes)
        # With less to round, the emulation may round less than an honest port of its kind does.
        return part.departs and not (coarse and part.residual <= comparison.noise.bound)

    def attention(words: str, *live: str) -> list[str]:
        if not departs(*live):
            return []
        if departs(*live, scores=0):
            return [f"{words}, even with all queries zero"]
        if has_few_bits(comparison.precision):  # their rounding may have covered what was left
            return [words]
        if np.isfinite(comparison.residual):
            return [f"{words}, in its scores"]
        return [f"{words}, in its scores (its softmax may not subtract the largest)"]

    def sublayers(stack: str, owner: str, *live: str) -> list[str]:
        dense = departs(rf"{stack}\.\d+\.feed_forward", *live)
        found = attention(f"{owner}self-attention", rf"{stack}\.\d+\.attention", *live)
        return [*found, f"{owner or 'the '}feed-forward network"] if dense else found

    try:
        if not np.isfinite(narrowed().residual):  # a NaN from any part outlasts a factor of 0
            return ""
        if departs() or (not coarse and departs(tokens=_FAINT)):
            if in_a_batch:
                return ""
            head = ", the head" if comparison.expected.logits else ""
            return (
                "It departs even with attention and the feed-forward networks switched off: "
                f"look at the embeddings{head} and the norms."
            )
        stacks, cross = list(checkpoint.outline.stacks), r"decoder\.\d+\.cross"
        found = sublayers(stacks[-1], "the decoder's " if len(stacks) == 2 else "")
        if len(stacks) == 2:  # the encoder shows only through cross-attention
            words = "cross-attention or the encoder's embeddings and norms"
            found += attention(words, cross) or sublayers("encoder", "the encoder's ", cross)
    except Stop:  # a port need not take matrices of zeros: quantising one divides by zero
        return ""
    if not found:  # in a coarse format, rounding may have covered each part's share
        return "" if coarse else "Each kind of sub-layer agrees when the others are switched off."
    words = f"With the other parts switched off, it departs in {'; and in '.join(found)}."
    return f"{words} {_SHARED}" if len(found) > 1 else words


def is_systematic(port: PortCaller, comparison: Comparison) -> bool:
    """Perturb the weights: rounding errors are then drawn afresh, but a fault's stay much alike."""
    if comparison.checkpoint.folder:
        return False
    rng = np.random.default_rng(comparison.checkpoint.seed)

    def perturbed(weights: Weights) -> Weights:
        return {
            name: round_to_bfloat16(
                w * (1 + PERTURBATION * rng.standard_normal(w.shape, np.float32))
            )
            for name, w in weights.items()
        }

    try:
        again = _compared(port, comparison.checkpoint.altered("perturbed", perturbed))
    except Stop:
        return False
    if again.checkpoint.seed != comparison.checkpoint.seed:  # a routed model drew other tokens
        return False
    one, other = (each.outputs - each.expected.exact for each in (comparison, again))
    return bool(np.mean(one * other) > _ALIKE * size(one) * size(other))


def first_departure(comparison: Comparison) -> str:
    """The first of the port's hidden states that is not the oracle's."""
    oracle, inputs = comparison.oracle, comparison.expected.inputs
    if not comparison.states:
        return ""
    exact, rounded = oracle.states(inputs), oracle.states(inputs, comparison.precision)
    rounding = PRECISIONS[comparison.precision].rounding  # the emulation may have had none so far

    def agrees(state: Array, exact: Array, rounded: Array) -> bool:
        return size(state - exact) <= ALLOWANCE * max(size(rounded - exact), rounding * size(exact))

    any_compared = False
    for stack, states in comparison.states.items():
        names = [name for name in exact if name.startswith(stack) and name != f"{stack}.last"]
        if not states or len(names) - len(states) not in (0, 1):  # with the embeddings or without
            continue
        keep = _real(comparison, stack)
        for name, state in zip(names[-len(states) :], states, strict=True):
            if state.shape != exact[name].shape:
                return ""
            # transformers gives the last layer's state after the final norm.
            either = [name, f"{stack}.last"] if name == names[-1] else [name]
            if not any(agrees(state[keep], exact[n][keep], rounded[n][keep]) for n in either):
                layer = name.partition(".")[2]
                place = "embeddings" if layer == "embeddings" else f"layer {layer} (from 0)"
                return f"The first hidden state that departs is that of the {stack}'s {place}."
        any_compared = True
    return "Every hidden state agrees, so it arises after the last layer." if any_compared else ""


def _real(comparison: Comparison, stack: str) -> Array:
    inputs = comparison.expected.inputs
    if stack == "encoder" and "source" in inputs:
        return inputs.get("source_keep", np.ones(inputs["source"].shape, bool))
    return real_tokens(inputs)
