"""A bare attention function. `attention` is its equation, in attention_equation.py.

Each claim from `values` on is that equation, on inputs that have one more of its parts.
"""

from collections.abc import Callable

import numpy as np

from redkey_spec.attention_equation import AttentionInputs, attention, derivatives, visible
from redkey_spec.claim import claim
from redkey_spec.facts import AttentionFacts
from redkey_spec.inputs import Floats, Mask
from redkey_spec.relations import Same
from redkey_spec.visibility import pairs

Attend = Callable[[AttentionInputs], Floats]  # -> [B,H,T,W]

_EQUATION = "Transformer, section 3.2.1"
_FEATURES = ["attention.softcap", "attention.groups", "attention.padding"]


@claim("attention.output", source=_EQUATION)
def output(outputs: Floats, inputs: AttentionInputs) -> bool:
    """There is one output vector for each query of each head."""
    return outputs.shape == inputs.query.shape and outputs.dtype.kind == "f"


@claim("attention.alone", source="Transformer, section 3.2.2", rests_on=["attention.output"])
def alone(attend: Attend, inputs: AttentionInputs, others: AttentionInputs, own: Mask) -> Same:
    """A head's output depends only on its own inputs: not on chance, or on other rows or heads.

    `own` is [B,H], and marks the heads that keep their inputs.
    """

    def mixed(name: str) -> Floats:
        kept, other = getattr(inputs, name), getattr(others, name)
        return np.asarray(np.where(own[:, :, None, None], kept, other))

    changed = AttentionInputs(mixed("query"), mixed("key"), mixed("value"))
    return Same(attend(changed)[own], attend(inputs)[own], at=own)


@claim(
    "attention.reads",
    source="Transformer, section 3.2.3",
    rests_on=["attention.alone"],
    figures=lambda: [
        pairs("Causal attention", "BOS red key .", "BOS red key .", causal=True),
        pairs("Cross-attention", "BOS <S0> red key <S1>", "<S0> .", causal=False),
    ],
)
def reads(subject: AttentionFacts, measured: Mask) -> Mask:
    """A query reads every key, or if it is causal, exactly those up to its own position.

    `measured` is [T,S]. The queries are the last T of the S positions, or with `align="start"` the
    first.
    """
    return np.asarray(measured == visible(subject, *measured.shape))


@claim("attention.window", source="Longformer, section 3.1", rests_on=["attention.reads"])
def window(subject: AttentionFacts, measured: Mask) -> Mask:
    """Of those keys, a query reads exactly the ones with |query - key| < window."""
    return reads(subject, measured)


@claim("attention.normalised", source=_EQUATION, rests_on=["attention.window"])
def normalised(outputs: Floats, common_value: Floats) -> Same:
    """A query's weights sum to one: if all keys have one value, that is the output."""
    return Same(outputs, np.broadcast_to(common_value, outputs.shape))


@claim("attention.values", source=_EQUATION, rests_on=["attention.normalised"])
def values(subject: AttentionFacts, inputs: AttentionInputs, outputs: Floats) -> Same:
    """The output is softmax(query . key / sqrt(W)) @ value."""
    return Same(outputs, attention(subject, inputs))


@claim("attention.softcap", source="Gemma 2, section 2", rests_on=["attention.values"])
def softcap(subject: AttentionFacts, inputs: AttentionInputs, outputs: Floats) -> Same:
    """A score of any size becomes cap * tanh(score / cap), before any key is hidden."""
    return values(subject, inputs, outputs)


@claim("attention.groups", source="GQA, section 2.2", rests_on=["attention.values"])
def groups(subject: AttentionFacts, inputs: AttentionInputs, outputs: Floats) -> Same:
    """With G key heads, query head h reads key head h // (H / G)."""
    return values(subject, inputs, outputs)


@claim("attention.padding", source="BERT's modeling.py", rests_on=["attention.groups"])
def padding(subject: AttentionFacts, inputs: AttentionInputs, outputs: Floats) -> Same:
    """A key that `keep` hides gets no weight, even if whole tiles are hidden."""
    return values(subject, inputs, outputs)


@claim(
    "attention.bias",
    source="T5, section 2.1",
    rests_on=_FEATURES,
    variants={"capped": "The bias is added before the soft cap, and not after it."},
)
def bias(subject: AttentionFacts, inputs: AttentionInputs, outputs: Floats) -> Same:
    """`bias` is added to the scores, after the scale and the cap."""
    return values(subject, inputs, outputs)


@claim("attention.scale", source=_EQUATION, rests_on=_FEATURES)
def scale(subject: AttentionFacts, inputs: AttentionInputs, outputs: Floats) -> Same:
    """A given `scale` takes the place of 1 / sqrt(W)."""
    return values(subject, inputs, outputs)


@claim(
    "attention.extremes",
    source="FlashAttention, section 3.1",
    rests_on=_FEATURES,
    variants={
        "limited_range": "It holds for scores of 1,000, but not for all that its format can hold, "
        "as with the mask of -10,000 in the released BERT and GPT, or a product that overflows "
        "float16 before it is scaled."
    },
)
def extremes(subject: AttentionFacts, inputs: AttentionInputs, outputs: Floats) -> Same:
    """The equation holds where the scores are far above or far below zero."""
    return values(subject, inputs, outputs)


@claim(
    "attention.gradients",
    source="FlashAttention, appendix B.2",
    rests_on=["attention.bias", "attention.scale"],
)
def gradients(
    subject: AttentionFacts, inputs: AttentionInputs, of_output: Floats, measured: list[Floats]
) -> list[Same]:
    """The gradients of the query, the key and the value are the equation's."""
    return list(map(Same, measured, derivatives(subject, inputs, of_output)))
