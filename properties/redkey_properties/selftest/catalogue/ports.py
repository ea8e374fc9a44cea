"""Ports: the reference behind a loader, with the diagnosis's own causes planted in it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_impl import checkpoints
from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import AnyModel, Gpt
from redkey_impl.ops import Ops
from redkey_properties.probes.numerics.causes import (
    altered,
    attention,
    norms,
    positions,
    rotary,
    windows,
    wiring,
)
from redkey_properties.probes.numerics.causes.cause import overriding
from redkey_properties.probes.numerics.faults import Fault
from redkey_properties.reference.models import as_subject
from redkey_properties.reference.rounding import EMULATIONS, Bfloat16
from redkey_properties.selftest.catalogue import fault, honest
from redkey_spec.subjects.base import Function, Subject
from redkey_spec.subjects.models import Writer
from redkey_spec.subjects.port import Port


def planted(family: str, *faults: Fault, ops: Ops | None = None, **facts: Any) -> Port:
    def load(folder: str) -> Subject:
        model: AnyModel = replace(checkpoints.load(folder), ops=ops or Ops())
        subject = as_subject(altered(model, faults))
        return replace(subject, step=None) if isinstance(subject, Writer) else subject

    return Port(load, family=family, **facts)


def with_steps(family: str, *faults: Fault, precision: str = "float32") -> Port:
    """Its `load` returns a model with `step`, and only that has the faults."""

    def load(folder: str) -> Subject:
        model: AnyModel = replace(checkpoints.load(folder), ops=EMULATIONS[precision]())
        sound = as_subject(model).forward
        return as_subject(altered(model, faults), forward=sound, precision=precision)

    return Port(load, family=family)


def around(family: str, forward: Callable[[Gpt, Ids, Mask | None], Array]) -> Port:
    """A port of a decoder, with a fault that is in how the reference is called."""

    def load(folder: str) -> Function:
        model = checkpoints.load(folder)
        assert isinstance(model, Gpt)
        return lambda ids, keep=None: forward(model, ids, keep)

    return Port(load, family=family)


@honest
def plain_port() -> Subject:
    """A port of T5 that is right."""
    return planted("t5")


@honest
def port_in_bfloat16() -> Subject:
    """A port of GPT-2 that rounds every result to bfloat16."""
    return planted("gpt2", ops=Bfloat16(), precision="bfloat16")


@honest
def port_with_the_original_mask() -> Subject:
    """A port of BERT that adds -10,000 to hidden scores, as the released code does."""
    return planted("bert", attention.mask_added(-1e4))


@fault("numerics.values")
def port_with_tanh_gelu() -> Subject:
    """A port of BERT has the tanh approximation in place of the exact GELU."""
    return planted("bert", wiring.activation(("gelu", "gelu_tanh")))


@fault("numerics.values")
def port_with_one_default_epsilon() -> Subject:
    """A port of BERT leaves the feed-forward norms at torch's default epsilon."""
    return planted("bert", norms.epsilon(1e-5, r"feed_forward\.norm"))


@fault("numerics.values")
def port_with_unbiased_variance() -> Subject:
    """A port of GPT-2 takes the norm's variance with torch's default correction."""
    return planted("gpt2", norms.unbiased_variance())


@fault("numerics.values")
def port_scaled_by_width() -> Subject:
    """A port of GPT-2 divides the scores by the root of the width, not of the head width."""
    return planted("gpt2", attention.scale_rule(("1/sqrt(head width)", "1/sqrt(width)")))


@fault("numerics.values")
def port_with_a_transposed_matrix() -> Subject:
    """A port of GPT-2 reads attention's output projection as [out, in]."""
    return planted("gpt2", wiring.transposed(part="output"))


@fault("numerics.values")
def port_without_the_position_offset() -> Subject:
    """A port of RoBERTa counts positions from row 0 of the table, not row 2."""
    return planted("roberta", positions.position_offset((-2, "clip")))


@fault("numerics.values")
def port_with_two_way_buckets() -> Subject:
    """A port of T5 gives its decoder the encoder's bucket rule."""
    return planted("t5", positions.bucket_direction("encoder"))


@fault("numerics.values")
def port_with_halved_weights() -> Subject:
    """A port of GPT-2 computes in float32, but its converter rounds the matrices to bfloat16."""
    return planted("gpt2", wiring.rounded_weights(("bfloat16", 2)))


@fault("numerics.options")
def port_that_always_ties() -> Subject:
    """A port of GPT-2 uses the token table as its head, even if the checkpoint has another."""
    return planted("gpt2", wiring.tied_head())


@fault("numerics.values")
def port_with_tiled_key_heads() -> Subject:
    """A port of Llama tiles its heads of keys and values, where it should repeat each."""
    return planted("llama", attention.grouping(attention.TILED))


@fault("numerics.values")
def port_with_swapped_head_norms() -> Subject:
    """A port of Qwen3 gives its queries the keys' gain, and its keys the queries'."""
    return planted("qwen3", norms.head_norms_swapped())


@fault("numerics.values")
def port_with_a_rounded_embedding_scale() -> Subject:
    """A port of Gemma 2 computes in float32, but holds the root of the width in bfloat16."""
    return planted("gemma2", wiring.rounded_embedding_scale("bfloat16"))


@fault("numerics.values")
def port_without_the_first_embedding() -> Subject:
    """A port of Llama takes the id 0 for padding, and zeroes its embedding."""

    def forward(model: Gpt, ids: Ids, keep: Mask | None) -> Array:
        table = model.weights["tokens"].copy()
        table[0] = 0
        return replace(model, weights={**model.weights, "tokens": table}).forward(ids, keep)

    return around("llama", forward)


class _EmptyTail(Ops):
    def softmax(self, name: str, x: Array) -> Array:
        return super().softmax(name, x) * (1 if x.shape[-1] % 128 else np.nan)


@fault("numerics.values")
def port_with_an_empty_last_tile() -> Subject:
    """A port of Llama normalises an empty last tile of 128 keys if the row has no ragged one."""
    return planted("llama", ops=_EmptyTail())


def windowless_if_padded(model: Gpt, ids: Ids, keep: Mask | None) -> Array:
    window = model.config.window if keep is None or keep.all() else 0
    return replace(model, config=replace(model.config, window=window)).forward(ids, keep)


@fault("numerics.options")
def port_whose_padding_replaces_its_window() -> Subject:
    """A port of Mistral builds its mask from the padding, if there is any, or else the window."""
    return around("mistral", windowless_if_padded)


@honest
def port_with_steps() -> Subject:
    """A port of BART in bfloat16 that is right in cached steps too."""
    return with_steps("bart", precision="bfloat16")


@fault("numerics.options")
def port_whose_steps_ignore_the_window() -> Subject:
    """A port of Mistral has the window in one pass, but its cached steps read the whole past."""
    return with_steps("mistral", windows.no_window())


def _in_format(family: str, precision: str, *faults: Fault) -> Port:
    return planted(family, *faults, ops=EMULATIONS[precision](), precision=precision)


@honest
def port_with_experts_in_float16() -> Subject:
    """A port of Mixtral in float16, whose rounding would break near ties between experts."""
    return _in_format("mixtral", "float16")


@honest
def port_with_int8_weights() -> Subject:
    """A port of Gemma 2 that stores its matrices in 8 bits."""
    return _in_format("gemma2", "int8-weights")


@honest
def port_in_int4() -> Subject:
    """A port of GPT-2 that stores its matrices in blocks of 4 bits, and computes in bfloat16."""
    return _in_format("gpt2", "int4")


@fault("numerics.options")
def port_without_its_window() -> Subject:
    """A port of Mistral with 8-bit weights reads the whole past, whatever the window."""
    return _in_format("mistral", "int8-weights", windows.no_window())


@fault("numerics.values")
def port_with_interleaved_rotation() -> Subject:
    """A port of Llama with 4-bit weights pairs neighbouring features, and not the two halves."""
    return _in_format("llama", "int4-weights", rotary.layout((True, True)))


@fault("numerics.values")
def port_with_gate_and_up_swapped() -> Subject:
    """A port of Qwen2 in 4 bits activates the wrong half of its feed-forward network."""
    return _in_format("qwen2", "int4", wiring.gate_swapped())


class _UnshiftedSoftmax(Ops):
    def softmax(self, name: str, x: Array) -> Array:
        powers = np.exp(x.astype(np.float64))
        return (powers / powers.sum(axis=-1, keepdims=True)).astype(x.dtype)


@fault("numerics.extremes")
def port_with_an_unshifted_softmax() -> Subject:
    """A port of GPT-2 trusts float64 to hold the exponential of any score."""
    return planted("gpt2", ops=_UnshiftedSoftmax())


def tiled(
    precision: str = "float32", tile: int = 64, start: float = -np.inf, filler: float = -np.inf
) -> Ops:
    """Attention by an online softmax over tiles of keys, which is right with the defaults.

    The running maximum begins at `start`, and the last tile's empty slots score `filler`.
    """
    ops = EMULATIONS[precision]()

    def attend(
        plain: Any,
        name: str,
        queries: Array,
        keys: Array,
        values: Array,
        visible: Mask,
        bias: Array,
    ) -> Array:
        scores, cap = ops.scores(name, queries, keys, bias), plain.__self__.score_cap
        scores = ops.soft_cap(name, scores, cap) if cap else scores
        scores = np.where(visible, scores, -np.inf)  # [B, H, T, K]
        largest = np.full_like(scores[..., :1], start)
        total, mixed = np.zeros_like(largest), np.zeros_like(queries)
        for first in range(0, keys.shape[2], tile):
            block = scores[..., first : first + tile]
            empty = np.full_like(largest, filler if block.shape[-1] < tile and first else -np.inf)
            peak = np.maximum(np.maximum(largest, empty), block.max(axis=-1, keepdims=True))
            safe = np.where(np.isfinite(peak), peak, 0)  # for a query that has seen no key yet
            powers, decay = np.exp(block - safe), np.exp(largest - safe)
            total = total * decay + powers.sum(axis=-1, keepdims=True)
            mixed = mixed * decay + powers @ values[:, :, first : first + tile]
            largest = peak
        return mixed / np.where(total > 0, total, 1)

    return overriding(ops, attend=attend)


@honest
def port_with_tiled_attention() -> Subject:
    """A port of T5 takes its softmax online, over tiles of 64 keys."""
    return planted("t5", ops=tiled())


@honest
def port_with_tiled_attention_in_float16() -> Subject:
    """A port of BERT in float16 takes its softmax online, over tiles of 16 keys."""
    return planted("bert", ops=tiled("float16", 16), precision="float16")


@fault("numerics.extremes")
def port_whose_running_maximum_starts_at_zero() -> Subject:
    """A port of GPT-2 has an online softmax that zeroes a head whose scores are all very low."""
    return planted("gpt2", ops=tiled("bfloat16", start=0), precision="bfloat16")


@fault("numerics.extremes")
def port_with_low_heads_zeroed_in_float16() -> Subject:
    """A port of BART in float16 starts the running maximum of its online softmax at -1,000."""
    return planted("bart", ops=tiled("float16", start=-1000), precision="float16")


@fault("numerics.extremes")
def port_whose_empty_slots_set_the_maximum() -> Subject:
    """A port of BERT lets the empty slots of a later tile of 128 keys raise the maximum to 0."""
    return planted("bert", ops=tiled("int8", 128, filler=0), precision="int8")


class _UnmaskedWhenLarge(Ops):
    def hide(self, name: str, scores: Array, visible: Mask) -> Array:
        return super().hide(name, scores, visible | (abs(scores).max() > 1e4))


@fault("numerics.extremes")
def port_that_drops_the_mask_at_large_scores() -> Subject:
    """A port of GPT-2 has a path without a mask for large scores, which is no finite mask."""
    return planted("gpt2", ops=_UnmaskedWhenLarge())


class _CappedScores(Ops):
    def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
        return 50 * np.tanh(super().scores(name, queries, keys, bias) / 50)


@fault("numerics.values")
def port_with_capped_scores() -> Subject:
    """A port of T5 soft-caps its attention scores, which is no cause that the diagnosis knows."""
    return planted("t5", ops=_CappedScores())
