"""The attention of the reference's models, by itself, as subjects."""

import math
from functools import partial
from typing import Any

import autograd
import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.fast_ops import FastOps
from redkey_impl.ops import Ops
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.subjects.attention import Attention
from redkey_properties.subjects.base import Subject


def reference_attention() -> list[Subject]:
    plain = {"causal": False, "max_length": 300, "head_widths": [7, 16]}
    capped = {"causal": True, "window": 40, "softcap": 30.0, "max_length": 100, "head_widths": [8]}
    wider = {"causal": True, "max_length": 40, "head_widths": [12], "value_widths": [8]}
    return [
        attention_of(FastOps(), name="reference attention", **plain),
        attention_of(Ops(), name="reference causal attention", **capped),
        attention_with_sinks(Ops(), name="reference attention with sinks", **wider),
    ]


def attention_of(ops: Ops, **facts: Any) -> Attention:
    """`facts` are keywords of `Attention`. No model has both a cap and a bias, so it takes one."""

    def attend(
        ops: Ops,
        query: Array,
        key: Array,
        value: Array,
        keep: Mask | None = None,
        bias: Array | None = None,
        scale: float | None = None,
    ) -> Array:
        visible, shared = _who_reads(query, key, keep, facts)
        query = query * (scale or 1 / math.sqrt(query.shape[-1]))
        ops = ops.with_score_cap(facts.get("softcap", 0.0))
        return ops.attend("", query, key[:, shared], value[:, shared], visible, bias)

    def without_bias(query: Array, key: Array, value: Array, keep: Mask | None = None) -> Array:
        return attend(ops, query, key, value, keep)

    def backward(
        query: Array, key: Array, value: Array, gradient: Array, keep: Mask | None = None
    ) -> Any:
        traced = autograd.make_vjp(partial(attend, TracedOps(), keep=keep), (0, 1, 2))
        return traced(query, key, value)[0](gradient)

    forward = without_bias if "softcap" in facts else partial(attend, ops)
    return Attention(forward, grouped=True, backward=backward, **facts)


def attention_with_sinks(ops: Ops, **facts: Any) -> Attention:
    """Each head's sink is one more column of its scores, which is dropped after the softmax."""

    def attend(ops: Ops, query: Array, key: Array, value: Array, sinks: Array) -> Array:
        visible, shared = _who_reads(query, key, None, facts)
        scores = ops.scores("", query / math.sqrt(query.shape[-1]), key[:, shared], None)
        column = sinks[:, None, None] + np.zeros((*query.shape[:3], 1), query.dtype)
        scores = ops.xp.concatenate([ops.hide("", scores, visible), column], axis=-1)
        return ops.softmax("", scores)[..., :-1] @ value[:, shared]

    def backward(query: Array, key: Array, value: Array, gradient: Array, sinks: Array) -> Any:
        traced = autograd.make_vjp(partial(attend, TracedOps()), (0, 1, 2, 3))
        return traced(query, key, value, sinks)[0](gradient)

    return Attention(partial(attend, ops), grouped=True, backward=backward, **facts)


def _who_reads(
    query: Array, key: Array, keep: Mask | None, facts: dict[str, Any]
) -> tuple[Mask, Ids]:
    """The keys that each query reads, [B,1,T,S], and each query head's key head, [H]."""
    (heads, queries), (key_heads, keys) = query.shape[1:3], key.shape[1:3]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)  # [T,S]
    visible = abs(behind) < facts.get("window", math.inf)
    visible &= (behind >= 0) | (not facts["causal"])
    visible = visible[None, None] & (True if keep is None else keep[:, None, None])
    return visible, np.arange(heads) // (heads // key_heads)
