"""The equations that the models are made of, each written once and plainly.

A subclass may tune them, trace them or break them. Each is told the `name` of the part that it
computes, such as "decoder.0.attention.query", so that a change can be confined to one place.
"""

import copy
import math
from typing import Any, Self

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask


class Ops:
    xp: Any = np  # any namespace that has NumPy's functions, such as autograd.numpy
    score_cap = 0.0  # 0 for none

    def with_score_cap(self, cap: float) -> Self:
        """The same operations, for an attention whose scores have this soft cap."""
        if cap == self.score_cap:
            return self
        capped = copy.copy(self)
        capped.score_cap = cap
        return capped

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return table[ids]

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        """[..., in] by [in, out]. One 2-D product is much faster than a stack of them."""
        y = (x.reshape(-1, x.shape[-1]) @ weight).reshape(*x.shape[:-1], -1)
        return y if bias is None else y + bias

    def residual(self, name: str, x: Array, branch: Array) -> Array:
        return x + branch

    def layer_norm(self, name: str, x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
        centred = x - self.mean(x)
        return centred / self.xp.sqrt(self.mean(centred * centred) + epsilon) * gain + bias

    def rms_norm(self, name: str, x: Array, gain: Array, epsilon: float) -> Array:
        return x / self.xp.sqrt(self.mean(x * x) + epsilon) * gain

    def mean(self, x: Array) -> Array:
        return x.sum(axis=-1, keepdims=True) / x.shape[-1]

    def activate(self, name: str, x: Array, activation: str) -> Array:
        known = {
            "gelu": self.gelu,
            "gelu_tanh": self.gelu_tanh,
            "relu": self.relu,
            "silu": self.silu,
        }
        return known[activation](x)

    def gelu(self, x: Array) -> Array:
        return 0.5 * x * (1 + self.erf(x / math.sqrt(2)))

    def gelu_tanh(self, x: Array) -> Array:
        return 0.5 * x * (1 + self.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def relu(self, x: Array) -> Array:
        return self.xp.maximum(x, 0)

    def silu(self, x: Array) -> Array:
        return 0.5 * x * (1 + self.tanh(0.5 * x))  # x * sigmoid(x), in a form that can't overflow

    def tanh(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def erf(self, x: Array) -> Array:
        from scipy.special import erf  # slow to import, and most runs never need it

        return erf(x)

    def soft_cap(self, name: str, x: Array, cap: float) -> Array:
        return cap * self.tanh(x / cap)

    def add_expert(self, name: str, total: Array, output: Array, share: Array) -> Array:
        """[B, T, D], [B, T, D] and [B, T, 1]"""
        return total + share * output

    def rotate(self, name: str, x: Array, cos: Array, sin: Array) -> Array:
        """Turn features i and i + R/2 of [B, H, T, W] together, by angles [B or 1, 1, T, R/2]."""
        half = cos.shape[-1]
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        turned = first * cos - second * sin, second * cos + first * sin
        return self.xp.concatenate([*turned, rest], axis=-1)

    def split_heads(self, name: str, x: Array, heads: int) -> Array:
        """[B, T, H*W] -> [B, H, T, W]"""
        return x.reshape(*x.shape[:2], heads, -1).transpose((0, 2, 1, 3))

    def merge_heads(self, name: str, x: Array) -> Array:
        """[B, H, T, W] -> [B, T, H*W]"""
        return x.transpose((0, 2, 1, 3)).reshape(x.shape[0], x.shape[2], -1)

    def append(self, name: str, past: Array, new: Array) -> Array:
        """Keys or values [B, H, K-T, W] and [B, H, T, W] -> [B, H, K, W]"""
        return self.xp.concatenate([past, new], axis=2)

    def attend(
        self, name: str, queries: Array, keys: Array, values: Array, visible: Mask, bias: Array
    ) -> Array:
        """Each query takes a weighted mean of the values: [B, H, T, W]."""
        return self.attention_map(name, queries, keys, visible, bias) @ values

    def attention_map(
        self, name: str, queries: Array, keys: Array, visible: Mask, bias: Array | None
    ) -> Array:
        """[B, H, T, K]. The queries come scaled; `visible` and `bias` broadcast to the scores."""
        scores = self.scores(name, queries, keys, bias)
        if self.score_cap:
            scores = self.soft_cap(name, scores, self.score_cap)
        return self.softmax(name, self.hide(name, scores, visible))

    def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
        scores = queries @ keys.transpose((0, 1, 3, 2))
        return scores if bias is None else scores + bias

    def hide(self, name: str, scores: Array, visible: Mask) -> Array:
        # With the lowest number and not -inf, a padding query that sees no key stays finite.
        return self.xp.where(visible, scores, np.finfo(scores.dtype).min)

    def softmax(self, name: str, x: Array) -> Array:
        powers = self.xp.exp(x - x.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)
