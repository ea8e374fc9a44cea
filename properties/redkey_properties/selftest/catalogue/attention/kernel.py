"""A tiled attention with a running softmax, in float32. A subclass changes one of its steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.subjects.attention import Attention


@dataclass
class Kernel:
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    align: str = "end"
    precision: str = "float32"
    tile: int = 64

    def subject(self, **facts: Any) -> Attention:
        own = {name: value for name, value in vars(self).items() if name != "tile"}
        own |= {"grouped": True, "max_length": 600}
        return Attention(self.attend, **own | facts)

    def with_sinks(self, **facts: Any) -> Attention:
        return replace(self.subject(**facts), attend=self.attend_with_sinks)

    def attend(
        self,
        query: Array,
        key: Array,
        value: Array,
        keep: Mask | None = None,
        bias: Array | None = None,
        scale: float | None = None,
    ) -> Array:
        return self.attend_with_sinks(query, key, value, keep, bias, scale)

    def attend_with_sinks(
        self,
        query: Array,
        key: Array,
        value: Array,
        keep: Mask | None = None,
        bias: Array | None = None,
        scale: float | None = None,
        sinks: Array | None = None,
    ) -> Array:
        key_heads = key.shape[1]
        query, key, value = (each.astype(np.float32) for each in (query, key, value))
        key, value = (self.for_each_head(each, query.shape[1]) for each in (key, value))
        queries, keys = query.shape[2], key.shape[2]
        positions = self.first_position(queries, keys) + np.arange(queries)[:, None]  # [T,1]
        highest = np.full((*query.shape[:3], 1), self.lowest(), np.float32)
        total = np.zeros_like(highest)
        output = np.zeros((*query.shape[:3], value.shape[3]), np.float32)
        for part in self.tiles(keys):
            scores = self.capped(query @ key[:, :, part].mT, self.scale(query, scale))  # [B,H,T,N]
            if bias is not None:
                scores = self.biased(scores, bias[..., part])
            readable = self.readable(positions, np.arange(keys)[part])
            if keep is not None:
                readable = self.padded(readable, keep[:, None, None, part])
            before, highest = highest, np.maximum(highest, self.maximum(scores, readable))
            powers = self.exp(self.hidden(scores, readable) - highest)
            rescale = self.exp(before - highest)
            total = self.add_to_total(total, rescale, powers.sum(axis=-1, keepdims=True))
            output = self.add_to_output(output, rescale, self.stored(powers) @ value[:, :, part])
        if sinks is not None:
            sinks = self.sink_of_each_head(sinks.astype(np.float32), key_heads)[:, None, None]
            total = self.add_sink(total, highest, sinks)
        return self.stored(self.normalised(output, total))

    def for_each_head(self, x: Array, heads: int) -> Array:
        return x.repeat(heads // x.shape[1], axis=1)

    def first_position(self, queries: int, keys: int) -> int:
        return keys - queries if self.align == "end" else 0

    def lowest(self) -> float:
        return float(np.finfo(np.float32).min)

    def tiles(self, keys: int) -> list[slice]:
        return [slice(start, start + self.tile) for start in range(0, keys, self.tile)]

    def scale(self, query: Array, given: float | None) -> float:
        return given or 1 / math.sqrt(query.shape[-1])

    def capped(self, products: Array, scale: float) -> Array:
        cap = self.softcap
        return cap * np.tanh(products * scale / cap) if cap else products * scale

    def biased(self, scores: Array, bias: Array) -> Array:
        return scores + bias

    def readable(self, query: Ids, key: Ids) -> Mask:
        near = abs(query - key) < (self.window or math.inf)
        return np.asarray(near & (key <= query) if self.causal else near)

    def padded(self, readable: Mask, keep: Mask) -> Mask:
        return readable & keep

    def hidden(self, scores: Array, readable: Mask) -> Array:
        return np.where(readable, scores, -np.inf)

    def maximum(self, scores: Array, readable: Mask) -> Array:
        return self.hidden(scores, readable).max(axis=-1, keepdims=True)

    def exp(self, x: Array) -> Array:
        return np.exp(x)

    def add_to_total(self, total: Array, rescale: Array, part: Array) -> Array:
        return total * rescale + part

    def add_to_output(self, output: Array, rescale: Array, part: Array) -> Array:
        return output * rescale + part

    def sink_of_each_head(self, sinks: Array, key_heads: int) -> Array:
        return sinks

    def add_sink(self, total: Array, highest: Array, sinks: Array) -> Array:
        return total + self.exp(sinks - highest)

    def normalised(self, output: Array, total: Array) -> Array:
        return output / total

    def stored(self, x: Array) -> Array:
        if self.precision == "bfloat16":
            return round_to_bfloat16(x)
        return x.astype(np.float16) if self.precision == "float16" else x


def changed(**steps: Any) -> type[Kernel]:
    """A kernel with other steps, each a function that takes the kernel first."""
    return type("Changed", (Kernel,), steps)


def refusing(subject: Attention, refuses: Callable[[Array, Array, Array], bool]) -> Attention:
    """It raises where `refuses(query, key, value)`."""

    @wraps(subject.attend)
    def attend(*given: Array, **offered: Any) -> Any:
        if refuses(*given):
            raise RuntimeError("No available kernel.")
        return subject.attend(*given, **offered)

    return replace(subject, attend=attend)


def is_unsupported(query: Array, key: Array, value: Array) -> bool:
    """As for a fused kernel: one key, more than 200, or a width that is no multiple of 8."""
    return not 1 < key.shape[2] <= 200 or bool(key.shape[3] % 8 or value.shape[3] % 8)
