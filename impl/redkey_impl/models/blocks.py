"""What every family is built from: embeddings, one attention, a feed-forward network, a stack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from redkey_impl.arrays import Array, Ids, Mask, Weights
from redkey_impl.fast_ops import FastOps
from redkey_impl.ops import Ops
from redkey_spec.configs.config import Config
from redkey_spec.errors import UsageError

# Filled on request, by name: "encoder.embeddings" and "encoder.0" are hidden states [B, T, D],
# and "encoder.0.attention" and "decoder.0.cross" are attention maps [B, H, T, K].
# "decoder.0.feed_forward.router" is the experts' scores [B, T, E].
Trace = dict[str, Array]


class Source(NamedTuple):
    """What an encoder hands to a decoder."""

    hidden: Array  # [B, S, D]
    keep: Mask | None = None  # [B, S]


class Cache(NamedTuple):
    """What a decoder keeps of the tokens so far. It is never changed, so it can be used again."""

    length: int = 0
    entries: Mapping[str, tuple[Array, Array]] = {}  # each attention's keys and values
    source: Source | None = None


class Output(NamedTuple):
    hidden: Array  # [B, T, D]
    cache: Cache


@dataclass
class Context:
    """What the layers of one pass share."""

    positions: Ids  # [B or 1, T]
    visible: Mask  # [B or 1, T or 1, K]
    bias: Array | None  # [B or 1, H, T, K]
    entries: dict[str, tuple[Array, Array]]  # the cache, which each attention extends
    source: Source | None
    trace: Trace | None

    def record(self, name: str, value: Array) -> None:
        if self.trace is not None:
            self.trace[name] = value


@dataclass(frozen=True, eq=False, repr=False)
class Transformer:
    config: Config
    weights: Weights
    ops: Ops = field(default_factory=FastOps)

    def astype(self, dtype: DTypeLike) -> Self:
        return replace(self, weights={name: w.astype(dtype) for name, w in self.weights.items()})

    def run(
        self,
        stack: str,
        ids: Ids,  # [B, T]
        keep: Mask | None = None,  # [B, K], true for a real token, cached or new
        positions: Ids | None = None,  # [B, T]
        segments: Ids | None = None,  # [B, T]
        *,
        cache: Cache | None = None,
        visible: Mask | None = None,  # [B or 1, T, K], in place of the stack's own rule
        embeddings: Array | None = None,  # [B, T, D], in place of the token table's rows
        trace: Trace | None = None,
    ) -> Output:
        """Take new tokens through the "encoder" or the "decoder"."""
        cache = cache or Cache()
        ids, keep = _checked(ids, keep, cache.length)
        keys = np.arange(cache.length + ids.shape[1])
        queries = keys[cache.length :]
        positions = (
            self.positions(ids, keep, queries) if positions is None else np.asarray(positions)
        )
        if visible is None:
            visible = self.visible(stack, queries, keys, keep)
        bias = self.score_bias(stack, queries, keys)
        context = Context(positions, visible, bias, dict(cache.entries), cache.source, trace)

        x = self.look_up("tokens", ids) if embeddings is None else embeddings
        x = self.embed(stack, x, positions, segments)
        context.record(f"{stack}.embeddings", x)
        for index in range(self.config.stacks[stack]):
            x = self.layer(f"{stack}.{index}", x, context)
            context.record(f"{stack}.{index}", x)
        return Output(self.finish(stack, x), Cache(len(keys), context.entries, cache.source))

    # What is the same for every layer

    def positions(self, ids: Ids, keep: Mask | None, slots: Ids) -> Ids:
        """A token's position is the number of real tokens before it."""
        return slots[None] if keep is None else np.maximum(keep.cumsum(axis=1) - 1, 0)[:, slots]

    def visible(self, stack: str, queries: Ids, keys: Ids, keep: Mask | None) -> Mask:
        """An encoder reads every real token; a decoder reads itself and its past."""
        last = queries[:, None] if stack == "decoder" else np.full((len(queries), 1), keys[-1])
        visible = (keys <= last)[None]
        return visible if keep is None else visible & keep[:, None, :]

    def score_bias(self, stack: str, queries: Ids, keys: Ids) -> Array | None:
        return None

    def embed(self, stack: str, tokens: Array, positions: Ids, segments: Ids | None) -> Array:
        """Each family adds its own to the token vectors."""
        return tokens

    def position_vectors(self, stack: str, positions: Ids) -> Array:
        if positions.max() >= self.config.max_length:
            raise UsageError(
                f"The input reaches {positions.max() + 1:,} tokens, "
                f"but this model has {self.config.max_length:,} positions. Shorten it."
            )
        return self.look_up(f"{stack}.positions", positions + self.config.layout.position_offset)

    def finish(self, stack: str, x: Array) -> Array:
        return self.norm(f"{stack}.final_norm", x) if self.config.layout.pre_norm else x

    # One layer

    def layer(self, name: str, x: Array, context: Context) -> Array:
        x = self.sublayer(f"{name}.attention", self.self_attention, x, context)
        if context.source is not None:
            x = self.sublayer(f"{name}.cross", self.cross_attention, x, context)
        return self.sublayer(f"{name}.feed_forward", self.feed_forward, x, context)

    def sublayer(self, name: str, branch: Callable[..., Array], x: Array, context: Context) -> Any:
        if self.config.layout.pre_norm:
            return self.ops.residual(name, x, branch(name, self.norm(f"{name}.norm", x), context))
        return self.norm(f"{name}.norm", self.ops.residual(name, x, branch(name, x, context)))

    def self_attention(self, name: str, x: Array, context: Context) -> Array:
        keys = self.project(f"{name}.key", x, context)
        values = self.project(f"{name}.value", x, context)
        if name.startswith("decoder"):
            keys, values = self.remember(name, keys, values, context)
        return self.attention(name, x, keys, values, context.visible, context.bias, context)

    def remember(self, name: str, keys: Array, values: Array, context: Context) -> Any:
        """Put the new keys and values after the cached ones, and return them all."""
        if name in context.entries:
            past_keys, past_values = context.entries[name]
            keys = self.ops.append(f"{name}.key", past_keys, keys)
            values = self.ops.append(f"{name}.value", past_values, values)
        context.entries[name] = keys, values
        return keys, values

    def cross_attention(self, name: str, x: Array, context: Context) -> Array:
        """Queries from the decoder; keys and values from the encoder, computed once."""
        assert context.source is not None
        hidden, keep = context.source
        if name not in context.entries:
            keys = self.project(f"{name}.key", hidden, context)
            context.entries[name] = keys, self.project(f"{name}.value", hidden, context)
        visible = np.ones((1, 1, hidden.shape[1]), bool) if keep is None else keep[:, None, :]
        return self.attention(name, x, *context.entries[name], visible, None, context)

    def attention(
        self,
        name: str,
        x: Array,  # [B, T, D]
        keys: Array,  # [B, H, K, W]
        values: Array,  # [B, H, K, W]
        visible: Mask,
        bias: Array | None,
        context: Context,
    ) -> Array:
        queries = self.project(f"{name}.query", x, context) * self.score_scale(name)
        visible = visible[:, None]  # the same for every head
        ops = self.ops.with_score_cap(self.cap(name))
        if context.trace is not None:
            context.record(name, ops.attention_map(name, queries, keys, visible, bias))
        mixed = ops.attend(name, queries, keys, values, visible, bias)  # [B, H, T, W]
        return self.linear(f"{name}.output", self.ops.merge_heads(name, mixed))

    def project(self, name: str, x: Array, context: Context) -> Array:
        """Queries, keys or values: [B, T, D] -> [B, H or G, T, W]"""
        grouped = 0 if name.endswith("query") else self.config.key_heads
        return self.ops.split_heads(name, self.linear(name, x), grouped or self.config.heads)

    def cap(self, name: str) -> float:
        """The soft cap on an attention's scores, or on the logits of "lm"; 0 for none."""
        return self.config.logit_cap if name == "lm" else self.config.score_cap

    def score_scale(self, name: str) -> float:
        config = self.config
        width = config.score_width or config.width_per_head
        scale = float(width**-0.5 if config.scale_scores else 1)
        return scale / (int(name.split(".")[1]) + 1) if config.scale_scores_by_layer else scale

    def feed_forward(self, name: str, x: Array, context: Context) -> Array:
        inner = self.linear(f"{name}.up", x)
        if self.config.gated:
            inner = inner * self.activate(name, self.linear(f"{name}.gate", x))
        else:
            inner = self.activate(name, inner)
        return self.linear(f"{name}.down", inner)

    # Weights, by name

    def look_up(self, name: str, ids: Ids) -> Array:
        table, ids = self.weights[name], np.asarray(ids)
        if ids.min() < 0 or ids.max() >= len(table):  # NumPy would count -1 from the end
            stray = ids.min() if ids.min() < 0 else ids.max()
            raise UsageError(f"{name} has rows 0 to {len(table) - 1}, and no row {stray}.")
        return self.ops.embed(name, table, ids)

    def linear(self, name: str, x: Array) -> Array:
        weights = self.weights
        return self.ops.linear(name, x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(self, name: str, x: Array) -> Array:
        gain, epsilon = self.weights[f"{name}.gain"], self.config.epsilon
        if offset := self.config.layout.gain_offset:
            gain = gain + np.full(1, offset, x.dtype)  # summed in the activations' precision
        if self.config.layout.norm == "layer":
            return self.ops.layer_norm(name, x, gain, self.weights[f"{name}.bias"], epsilon)
        return self.ops.rms_norm(name, x, gain, epsilon)

    def activate(self, name: str, x: Array) -> Array:
        return self.ops.activate(name, x, self.config.activation)

    def logits(self, hidden: Array) -> Array:
        """Score every token of the vocabulary: [..., D] -> [..., V]"""
        table = self.weights["tokens" if self.config.tied else "lm.table"]
        return self.ops.linear("lm", hidden, table.T, self.weights.get("lm.bias"))

    def head(self, hidden: Array) -> Array:
        """Logits, or the hidden states themselves if the model has no language head."""
        return self.logits(hidden) if self.config.has_lm_head else hidden


def _checked(ids: Ids, keep: Mask | None, cached: int) -> tuple[Ids, Mask | None]:
    ids, keep = np.asarray(ids), None if keep is None else np.asarray(keep, bool)
    if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
        raise UsageError(
            f"ids must be [rows, tokens] of whole numbers, not {list(ids.shape)} of {ids.dtype}."
        )
    wanted = len(ids), cached + ids.shape[1]
    if keep is not None and keep.shape != wanted:
        raise UsageError(
            f"keep must cover every token so far, {list(wanted)}, but is {list(keep.shape)}."
        )
    return ids, keep
