"""The attention of the reference's models, by itself, as subjects."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Mask
from redkey_impl.fast_ops import FastOps
from redkey_impl.ops import Ops
from redkey_spec.subjects.attention import Attention
from redkey_spec.subjects.base import Subject


def reference_attention() -> list[Subject]:
    facts = {"causal": True, "window": 40, "softcap": 30.0, "max_length": 100, "head_widths": [8]}
    capped = attention_of(Ops(), name="reference causal attention", **facts)
    return [
        attention_of(FastOps(), name="reference attention", causal=False, max_length=300),
        # No model has both a cap and a bias.
        replace(capped, attend=lambda q, k, v, keep=None: capped.attend(q, k, v, keep)),
    ]


def attention_of(ops: Ops, **facts: Any) -> Attention:
    ops = ops.with_score_cap(facts.get("softcap", 0.0))

    def attend(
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
        visible = (abs(behind) < facts.get("window", math.inf)) & (
            (behind >= 0) | (not facts["causal"])
        )
        visible = visible[None, None] & (True if keep is None else keep[:, None, None])
        key, value = (each.repeat(heads // key.shape[1], axis=1) for each in (key, value))
        return ops.attend("", query * (scale or 1 / math.sqrt(width)), key, value, visible, bias)

    return Attention(attend, grouped=True, **facts)
