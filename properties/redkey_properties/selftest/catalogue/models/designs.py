"""Sound designs beyond the three papers. They are honest as they stand, and faults spoil them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import Bert, Cache, Context, Gpt, Transformer
from redkey_properties.reference.features import packed_forward
from redkey_properties.selftest.catalogue.models.kit import real, tiny, with_forward
from redkey_properties.subjects.base import Subject

WINDOW = 8
EXPERTS = 4


class Unpositioned(Transformer):
    """A model without its table of positions."""

    def position_vectors(self, stack: str, positions: Ids) -> Array:
        return 0


def rotate(x: Array, positions: Array) -> Array:
    """Turn each pair of features in [B, H, T, W] by an angle that grows with position [B, T]."""
    first, second = np.split(x, 2, axis=-1)
    speeds = 1e4 ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = positions[:, None, :, None] * speeds
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class Rotary(Unpositioned):
    def project(self, name: str, x: Array, context: Context) -> Array:
        heads = super().project(name, x, context)
        return heads if name.endswith("value") else self.turn(heads, context.positions)

    def turn(self, heads: Array, positions: Ids) -> Array:
        return rotate(heads, positions)


class RotaryGpt(Rotary, Gpt):
    pass


class RotaryBert(Rotary, Bert):
    pass


class UnpositionedGpt(Unpositioned, Gpt):
    pass


class Alibi(Unpositioned, Gpt):
    """Each head's scores fall with distance, at a slope of its own."""

    def score_bias(self, stack: str, queries: Ids, keys: Ids) -> Array:
        slopes = 2 ** (-8 * np.arange(1, self.config.heads + 1) / self.config.heads)
        return (slopes[:, None, None] * (keys - queries[:, None]))[None].astype(np.float32)


class Experts(Transformer):
    """Each token goes through one of several feed-forward networks, gathered by expert."""

    def feed_forward(self, name: str, x: Array, context: Context) -> Array:
        routed, y = self.route(x[..., :EXPERTS]), np.zeros_like(x)
        for expert, chosen in enumerate(np.moveaxis(routed, -1, 0)):
            if chosen.any():  # the experts share their weights, and read the features differently
                y[chosen] += super().feed_forward(name, np.roll(x[chosen], expert, -1), context)
        return y

    def route(self, affinity: Array) -> Array:
        """[B, T, E]: whether each token goes to each expert."""
        return affinity.argmax(axis=-1)[..., None] == np.arange(EXPERTS)


class RollingCache(Gpt):
    """A sliding window, with a cache that drops the keys that have left it."""

    kept = WINDOW - 1

    def visible(self, stack: str, queries: Ids, keys: Ids, keep: Mask | None) -> Mask:
        near = queries[:, None] - keys < WINDOW
        held = keys >= queries[0] - self.kept
        return (super().visible(stack, queries, keys, keep) & near)[..., held]

    def remember(self, name: str, keys: Array, values: Array, context: Context) -> Any:
        keys, values = super().remember(name, keys, values, context)
        context.entries[name] = keys[:, :, -self.kept :], values[:, :, -self.kept :]
        return keys, values


def chunked_forward(model: Bert | Gpt, chunk: int) -> Callable[..., Array]:
    """A `forward` whose attention stays within blocks of `chunk` real tokens."""
    packed = packed_forward(model)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        return packed(ids, keep, documents=(real(ids, keep).cumsum(axis=1) - 1) // chunk)

    return forward


def running_forward(model: Bert | Gpt) -> Callable[[Ids, Ids], Array]:
    """A `forward` for packed rows that is not told to restart its positions."""
    packed = packed_forward(model)
    return lambda ids, documents: packed(ids, documents=documents)


def prefix_lm(two_way: Callable[[Any], Any], step_too: bool = True) -> Subject:
    """A decoder whose first `two_way(prefix)` slots are read by every position."""
    model = tiny(Gpt)

    def forward(ids: Ids, keep: Mask | None = None, prefix: Any = 0) -> Array:
        key = np.arange(ids.shape[1])
        visible = (key <= key[:, None]) | (key < two_way(np.reshape(prefix, (-1, 1, 1))))
        return model.forward(ids, keep, visible=visible & real(ids, keep)[:, None])

    def step(ids: Ids, state: Cache | None, prefix: int = 0) -> tuple[Array, Cache]:
        key = np.arange(ids.shape[1] + (state.length if state else 0))
        visible = (key <= key[-ids.shape[1] :, None]) | (key < two_way(prefix) * step_too)
        return model.step(ids, state, visible=visible[None])

    return with_forward(model, forward, step=step, padding="right")
