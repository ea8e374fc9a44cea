"""The attention of the reference's models, by itself, as subjects."""

import math
from functools import partial
from typing import Any

import autograd
import numpy as np

from redkey_impl.arrays import Array, Mask
from redkey_impl.fast_ops import FastOps
from redkey_impl.ops import Ops
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.subjects.attention import Attention
from redkey_properties.subjects.base import Subject


def reference_attention() -> list[Subject]:
    plain = {"causal": False, "max_length": 300, "head_widths": [7, 16]}
    capped = {"causal": True, "window": 40, "softcap": 30.0, "max_length": 100, "head_widths": [8]}
    return [
        attention_of(FastOps(), name="reference attention", **plain),
        attention_of(Ops(), name="reference causal attention", **capped),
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
        _, heads, queries, width = query.shape
        keys = key.shape[2]
        behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)  # [T,S]
        visible = abs(behind) < facts.get("window", math.inf)
        visible &= (behind >= 0) | (not facts["causal"])
        visible = visible[None, None] & (True if keep is None else keep[:, None, None])
        shared = np.arange(heads) // (heads // key.shape[1])
        query = query * (scale or 1 / math.sqrt(width))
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
