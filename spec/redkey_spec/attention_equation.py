"""Attention in float64: softmax(cap(scale * query . key) + bias) @ value, over the visible keys.

A head's sink is one more score in that softmax, with no value. It is neither scaled nor capped.
Each intermediate result passes through `rounded`, which shows what a coarser precision may do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from redkey_spec.facts import AttentionFacts
from redkey_spec.inputs import Floats, Mask
from redkey_spec.softmax import softmax
from redkey_spec.visibility import reads

Rounding = Callable[[Floats], Floats]


@dataclass(frozen=True)
class AttentionInputs:
    query: Floats  # [B,H,T,W]
    key: Floats  # [B,G,S,W]
    value: Floats  # [B,G,S,V]
    keep: Mask | None = None  # [B,S]
    bias: Floats | None = None  # [B,H,T,S]
    scale: float | None = None
    sinks: Floats | None = None  # [H]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:3], self.value.shape[3]

    @property
    def scale_in_force(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def by_query_head(self, keys_or_values: Floats) -> Floats:
        """[B,G,S,W] -> [B,H,S,W]. Query head h reads key head h // (H / G)."""
        group = self.query.shape[1] // self.key.shape[1]
        return keys_or_values.repeat(group, axis=1) if group > 1 else keys_or_values


def exact(x: Floats) -> Floats:
    return x


def visible(subject: AttentionFacts, queries: int, keys: int) -> Mask:
    """[T,S]"""
    positions = np.arange(queries)[:, None] + (keys - queries if subject.align == "end" else 0)
    return reads(positions, np.arange(keys), causal=subject.causal, window=subject.window)


def capped_products(subject: AttentionFacts, inputs: AttentionInputs, rounded: Rounding) -> Floats:
    """[B,H,T,S]"""
    query = rounded(inputs.query * inputs.scale_in_force)
    products, cap = rounded(query @ inputs.by_query_head(inputs.key).mT), subject.softcap
    return rounded(cap * rounded(np.tanh(rounded(products / cap)))) if cap else products


def scores(subject: AttentionFacts, inputs: AttentionInputs, rounded: Rounding = exact) -> Floats:
    """[B,H,T,S], and minus infinity where a key is hidden."""
    found = capped_products(subject, inputs, rounded)
    if inputs.bias is not None:
        found = rounded(found + inputs.bias)
    return hidden(subject, inputs, found)


def hidden(subject: AttentionFacts, inputs: AttentionInputs, found: Floats) -> Floats:
    """Scores [B,H,T,S], with minus infinity where a key is not to be read."""
    readable = visible(subject, *found.shape[2:])
    if inputs.keep is not None:
        readable = readable & inputs.keep[:, None, None, :]
    return np.where(readable, found, -np.inf)


def shares(inputs: AttentionInputs, found: Floats, rounded: Rounding = exact) -> Floats:
    """Scores [B,H,T,S] -> their weights, which sum to one less the share of the sink."""
    if inputs.sinks is None:
        return rounded(softmax(found))
    sinks = np.broadcast_to(rounded(inputs.sinks)[:, None, None], (*found.shape[:3], 1))
    return rounded(softmax(np.concatenate([found, sinks], axis=-1))[..., :-1])


def attention(
    subject: AttentionFacts, inputs: AttentionInputs, rounded: Rounding = exact
) -> Floats:
    """[B,H,T,V]"""
    weights = shares(inputs, scores(subject, inputs, rounded), rounded)
    return rounded(weights @ inputs.by_query_head(inputs.value))


def with_capped_bias(subject: AttentionFacts, inputs: AttentionInputs) -> Floats:
    """[B,H,T,V], if the bias is added before the cap."""
    found = inputs.query * inputs.scale_in_force @ inputs.by_query_head(inputs.key).mT
    found, cap = found + (0 if inputs.bias is None else inputs.bias), subject.softcap
    weights = shares(inputs, hidden(subject, inputs, cap * np.tanh(found / cap) if cap else found))
    return weights @ inputs.by_query_head(inputs.value)


def derivatives(
    subject: AttentionFacts, inputs: AttentionInputs, of_output: Floats, rounded: Rounding = exact
) -> list[Floats]:
    """The gradients of the query, key, value and any sinks, from that of the output [B,H,T,V]."""
    key, value = map(inputs.by_query_head, (inputs.key, inputs.value))
    weights = shares(inputs, scores(subject, inputs, rounded), rounded)  # [B,H,T,S]
    mean = (of_output * rounded(weights @ value)).sum(axis=-1, keepdims=True)
    of_scores = rounded(weights * (rounded(of_output @ value.mT) - mean))
    if subject.softcap:
        capped = capped_products(subject, inputs, rounded)
        of_scores = of_scores * (1 - (capped / subject.softcap) ** 2)
    of_products = rounded(of_scores * inputs.scale_in_force)

    def by_key_head(gradient: Floats) -> Floats:
        """[B,H,S,W] -> [B,G,S,W]"""
        grouped = gradient.reshape(*inputs.key.shape[:2], -1, *gradient.shape[2:])
        return rounded(rounded(grouped).sum(axis=2))

    of_key, of_value = of_products.mT @ inputs.query, weights.mT @ of_output
    gradients = [rounded(of_products @ key), by_key_head(of_key), by_key_head(of_value)]
    if inputs.sinks is not None:
        # A sink's score has a gradient like any other's, and its value is 0.
        of_sinks = rounded((weights.sum(axis=-1, keepdims=True) - 1) * mean)  # [B,H,T,1]
        gradients.append(rounded(of_sinks.sum(axis=(0, 2, 3))))
    return gradients
