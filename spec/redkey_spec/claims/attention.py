"""A bare attention function. `attention` is its equation, in attention_equation.py.

Each claim from `values` on is that equation, on inputs that have one more of its parts.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_spec.attention_equation import (
    AttentionInputs,
    attention,
    derivatives,
    visible,
    with_capped_bias,
)
from redkey_spec.claim import claim
from redkey_spec.claims.operation import nothing_overwritten
from redkey_spec.errors import brief
from redkey_spec.facts import AttentionFacts
from redkey_spec.inputs import Floats, Mask
from redkey_spec.relations import Exact, Same
from redkey_spec.visibility import pairs

Attend = Callable[[AttentionInputs], Floats]  # -> [B,H,T,V]
Backward = Callable[[AttentionInputs, Floats], Any]  # -> a list, with a gradient for each of these
ARGUMENTS = "query", "key", "value", "sinks"  # the last may be left out

_EQUATION = "Transformer, section 3.2.1"
_FEATURES = ["attention.softcap", "attention.groups", "attention.padding"]
_WITH_SINKS = [*_FEATURES, "attention.sinks"]


def _same(due: Floats, found: Floats, when: str = "") -> Same:
    how = "is off by {gap:.1e} of its size" if np.isfinite(found).all() else "is not finite"
    return Same(due, found, complaint=f"{{place}} {how}{when}")


@claim("attention.output", source=_EQUATION)
def output(returned: Any, inputs: AttentionInputs) -> Exact:
    """There is one output vector for each query of each head, as wide as a value."""
    has_its_shape = isinstance(returned, np.ndarray) and returned.shape == inputs.output_shape
    what = brief(returned) + (f" of {returned.dtype}" if has_its_shape else "")
    advice = " Return the output alone." if isinstance(returned, tuple) else ""
    return Exact(
        has_its_shape and returned.dtype.kind == "f",
        f"It should return floats of the shape {list(inputs.output_shape)}, but returned "
        f"{what}.{advice}",
    )


@claim("attention.untouched", source="PyTorch's autograd notes", rests_on=["attention.output"])
def untouched(overwritten: Sequence[str], on: str) -> Exact:
    """Its inputs come back unchanged."""
    return nothing_overwritten(overwritten, on)


@claim("attention.alone", source="Transformer, section 3.2.2", rests_on=["attention.output"])
def alone(
    attend: Attend, inputs: AttentionInputs, others: AttentionInputs, own: Mask, axis: str
) -> Same:
    """A head's output depends only on its own inputs: not on chance, or on other rows or heads.

    `own` is [B,H], and marks the heads that keep their inputs: some of the rows, or of the heads.
    """

    def mixed(name: str) -> Floats:
        kept, other = getattr(inputs, name), getattr(others, name)
        return np.asarray(np.where(own[:, :, None, None], kept, other))

    changed = AttentionInputs(mixed("query"), mixed("key"), mixed("value"))
    before, after = attend(inputs), attend(changed)
    watched = own[:, :, None, None] & np.isfinite(before)  # NaN there is for the later claims
    before, after = np.where(watched, before, 0), np.where(watched, after, 0)
    return _same(before, after, f" after a change to the other {axis}")


@claim(
    "attention.reads",
    source="Transformer, section 3.2.3",
    rests_on=["attention.alone"],
    figures=lambda: [
        pairs("Causal attention", "BOS red key .", "BOS red key .", causal=True),
        pairs("Cross-attention", "BOS <S0> red key <S1>", "<S0> .", causal=False),
    ],
)
def reads(subject: AttentionFacts, read: Mask, measured: Mask) -> Iterator[Exact]:
    """A query reads every key, or if it is causal, exactly those up to its own position.

    `read` is [T,S], and `measured` [S] marks the keys of which a finite output told. The queries
    are the last T of the S positions, or with `align="start"` the first.
    """
    lengths = "With T={} and S={}".format(*read.shape)
    yield Exact(measured.any(), f"{lengths}, and scores of 0, no output is finite")
    wrong = read != visible(subject, *read.shape)
    query, key = np.unravel_index(wrong.argmax(), wrong.shape)
    verb = "reads" if read[query, key] else "does not read"
    yield Exact(not wrong.any(), f"{lengths}, query {query} {verb} key {key}")


@claim("attention.window", source="Longformer, section 3.1", rests_on=["attention.reads"])
def window(subject: AttentionFacts, read: Mask, measured: Mask) -> Iterator[Exact]:
    """Of those keys, a query reads exactly the ones with |query - key| < window."""
    return reads(subject, read, measured)


@claim("attention.normalised", source=_EQUATION, rests_on=["attention.window"])
def normalised(attend: Attend, inputs: AttentionInputs) -> Same:
    """A query's weights sum to one: if all keys have one value, that is the output."""
    common = inputs.value[:, :, :1]  # [B,H,1,W]
    outputs = attend(replace(inputs, value=common.repeat(inputs.key.shape[2], axis=2)))
    return _same(np.broadcast_to(common, outputs.shape), outputs, " when all keys have one value")


@claim("attention.values", source=_EQUATION, rests_on=["attention.normalised"])
def values(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """The output is softmax(query . key / sqrt(W)) @ value."""
    return _same(attention(subject, inputs), attend(inputs))


@claim("attention.softcap", source="Gemma 2, section 2", rests_on=["attention.values"])
def softcap(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """A score of any size becomes cap * tanh(score / cap), before any key is hidden."""
    return values(attend, subject, inputs)


@claim("attention.groups", source="GQA, section 2.2", rests_on=["attention.values"])
def groups(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """With G key heads, query head h reads key head h // (H / G)."""
    return values(attend, subject, inputs)


@claim("attention.padding", source="BERT's modeling.py", rests_on=["attention.groups"])
def padding(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """A key that `keep` hides gets no weight, even if whole tiles are hidden."""
    return values(attend, subject, inputs)


@claim("attention.sinks", source="transformers' modeling_gpt_oss.py", rests_on=_FEATURES)
def sinks(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """Head h's softmax has exp(sinks[h]) in its sum, with no scale, cap or mask on it."""
    return values(attend, subject, inputs)


@claim(
    "attention.bias",
    source="T5, section 2.1",
    rests_on=_WITH_SINKS,
    variants={"capped": "The bias is added before the soft cap, and not after it."},
)
def bias(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """`bias` is added to the scores, after the scale and the cap."""
    return values(attend, subject, inputs)


@bias.clause
def bias_under_the_cap(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """The variant `capped`."""
    return _same(with_capped_bias(subject, inputs), attend(inputs))


@claim("attention.scale", source=_EQUATION, rests_on=_WITH_SINKS)
def scale(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """A given `scale` takes the place of 1 / sqrt(W)."""
    return values(attend, subject, inputs)


@claim(
    "attention.extremes",
    source="FlashAttention, section 3.1",
    rests_on=_WITH_SINKS,
    variants={
        "limited_range": "It holds for scores of 1,000, but not for all that its format can hold, "
        "as with the mask of -10,000 in the released BERT and GPT, or a product that overflows "
        "float16 before it is scaled."
    },
)
def extremes(attend: Attend, subject: AttentionFacts, inputs: AttentionInputs) -> Same:
    """The equation holds where the scores are far above or far below zero."""
    return values(attend, subject, inputs)


@claim(
    "attention.gradients",
    source="FlashAttention, appendix B.2",
    rests_on=["attention.bias", "attention.scale"],
)
def gradients(
    backward: Backward,
    subject: AttentionFacts,
    inputs: AttentionInputs,
    of_output: Floats,
    may_have_sinks: bool,
) -> Iterator[Exact | Same]:
    """The gradients of the query, the key, the value and any sinks are the equation's."""
    returned = backward(inputs, of_output)
    are_all = isinstance(returned, list) and len(returned) in (3, 3 + may_have_sinks)
    wanted = "the gradients of the query, the key and the value"
    yield Exact(are_all, f"It should return {wanted}, but returned {brief(returned)}")
    if are_all:
        due = derivatives(subject, inputs, of_output)
        for name, expected, found in zip(ARGUMENTS, due, returned, strict=False):
            has_its_shape = isinstance(found, np.ndarray) and found.shape == expected.shape
            wanted = f"The gradient of the {name} should have its shape, {list(expected.shape)}"
            yield Exact(has_its_shape, f"{wanted}, but is {brief(found)}")
            if has_its_shape:
                yield _same(*np.atleast_2d(expected, found))._replace(at=name)
