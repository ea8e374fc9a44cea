"""Where an unexplained departure comes from: which part, which layer, or mere rounding."""

import numpy as np

from redkey_impl.arrays import Array, Weights
from redkey_impl.models import AnyModel
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Stop
from redkey_properties.probes.numerics.comparison import ALLOWANCE, Reading, read, real_tokens, rms
from redkey_properties.probes.numerics.scales import scaled
from redkey_spec.precision import PRECISIONS
from redkey_spec.subjects.port import Port

# A sub-layer whose last projection is zero adds nothing, unless it overflows before that.
_SWITCHES = r"\.(query|up|gate|output|down)\."
JITTER = 0.05  # of each weight: more than a step of int8, and little to the model


def guilty_parts(context: ProbeContext[Port], reading: Reading) -> str:
    """Show the port the same checkpoint with all but one kind of sub-layer switched off."""
    exhibit = reading.exhibit
    if exhibit.folder:
        return ""

    def departs(*live: str, scores: bool = True) -> bool:
        off = {f"^(?!{'|'.join(live) or '$'}).*{_SWITCHES}": 0.0, r"\.query\.": float(scores)}
        part = exhibit.altered("narrowed", exhibit.about, lambda weights: scaled(weights, off))
        return read(context, part).departs

    def attention(words: str, *live: str) -> list[str]:
        if not departs(*live):
            return []
        if departs(*live, scores=False):
            return [f"{words}, even with all queries zero"]
        overflow = (
            "" if np.isfinite(reading.residual) else " (its softmax may not subtract the largest)"
        )
        return [f"{words}, in its scores{overflow}"]

    def sublayers(stack: str, owner: str, *live: str) -> list[str]:
        dense = departs(rf"{stack}\.\d+\.feed_forward", *live)
        found = attention(f"{owner}self-attention", rf"{stack}\.\d+\.attention", *live)
        return found + [f"{owner or 'the '}feed-forward network"] * dense

    try:
        if departs():
            head = ", the head" * reading.question.logits
            return (
                "It departs even with attention and the feed-forward networks switched off: "
                f"look at the embeddings{head} and the norms."
            )
        stacks, cross = list(exhibit.config.stacks), r"decoder\.\d+\.cross"
        found = sublayers(stacks[-1], "the decoder's " * (len(stacks) - 1))
        if len(stacks) == 2:  # the encoder shows only through cross-attention
            words = "cross-attention or the encoder's embeddings and norms"
            found += attention(words, cross) or sublayers("encoder", "the encoder's ", cross)
    except Stop:  # a port need not take matrices of zeros: quantising one divides by zero
        return ""
    if not found:
        return "Each kind of sub-layer agrees when the others are switched off."
    return f"With the other parts switched off, it departs in {'; and in '.join(found)}."


def is_systematic(context: ProbeContext[Port], reading: Reading) -> bool:
    """Jitter the weights: rounding errors are then drawn afresh, but a fault's stay much alike."""
    if reading.exhibit.folder:
        return False
    rng = np.random.default_rng(reading.exhibit.seed)

    def jittered(weights: Weights) -> Weights:
        return {
            name: round_to_bfloat16(w * (1 + JITTER * rng.standard_normal(w.shape, np.float32)))
            for name, w in weights.items()
        }

    try:
        again = read(context, reading.exhibit.altered("jittered", reading.exhibit.about, jittered))
    except Stop:
        return False
    one, other = (r.outputs - r.question.exact for r in (reading, again))
    return bool(np.mean(one * other) > 0.5 * rms(one) * rms(other))


def first_departure(reading: Reading) -> str:
    """The first of the port's hidden states that is not the reference's."""
    question = reading.question
    exact, rounded = (
        _states(reading, model)
        for model in (question.reference, question.rounded(reading.precision))
    )
    rounding = PRECISIONS[reading.precision].rounding  # the emulation may have had none so far

    def agrees(state: Array, exact: Array, rounded: Array) -> bool:
        return rms(state - exact) <= ALLOWANCE * max(rms(rounded - exact), rounding * rms(exact))

    compared = False
    for stack, states in reading.states.items():
        names = [name for name in exact if name.startswith(stack) and name != f"{stack}.last"]
        if len(states) not in (len(names), len(names) - 1):  # with the embeddings or without
            continue
        keep = _real(reading, stack)
        for name, state in zip(names[-len(states) :], states, strict=True):
            if state.shape != exact[name].shape:
                return ""
            # transformers gives the last layer's state after the final norm.
            rivals = [name, f"{stack}.last"] if name == names[-1] else [name]
            if not any(agrees(state[keep], exact[n][keep], rounded[n][keep]) for n in rivals):
                layer = name.partition(".")[2]
                place = "embeddings" if layer == "embeddings" else f"layer {layer} (from 0)"
                return f"The first hidden state that departs is that of the {stack}'s {place}."
        compared = True
    return "Every hidden state agrees, so it arises after the last layer." if compared else ""


def _states(reading: Reading, model: AnyModel) -> dict[str, Array]:
    trace: dict[str, Array] = {}
    model.hidden(**reading.question.inputs, trace=trace)
    states = {name: state for name, state in trace.items() if name.count(".") == 1}
    for stack, depth in model.config.stacks.items():
        states[f"{stack}.last"] = model.finish(stack, states[f"{stack}.{depth - 1}"])
    return states


def _real(reading: Reading, stack: str) -> Array:
    inputs = reading.question.inputs
    if stack == "encoder" and "source" in inputs:
        return inputs.get("source_keep", np.ones(inputs["source"].shape, bool))
    return real_tokens(inputs)
