"""Mistakes in a tiled attention kernel."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Mask
from redkey_impl.ops import Ops
from redkey_properties.reference.attention import attention_of
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.attention.kernel import Kernel, changed
from redkey_properties.subjects.attention import Attention


def _unscaled(_: Kernel, old: Array, rescale: Array, part: Array) -> Array:
    return old + part


def _whole_tiles(kernel: Kernel, keys: int) -> list[slice]:
    return Kernel.tiles(kernel, keys - keys % kernel.tile)


def _wrapped(kernel: Kernel, change: Any, **facts: Any) -> Attention:
    """`change(attend, query, key, value)` takes the kernel's place."""
    return replace(kernel.subject(**facts), attend=lambda q, k, v: change(kernel.attend, q, k, v))


@fault("attention.output")
def attention_heads_last() -> Attention:
    """It returns [B,T,H,W]."""
    return _wrapped(Kernel(), lambda attend, *inputs: attend(*inputs).swapaxes(1, 2))


@fault("attention.alone")
def attention_values_of_the_first_row() -> Attention:
    """The values' stride over the rows is 0."""
    return _wrapped(Kernel(), lambda attend, q, k, v: attend(q, k, v[:1]))


@fault("attention.alone")
def attention_heads_reshaped() -> Attention:
    """The output is reshaped where it should be transposed."""
    return _wrapped(
        Kernel(), lambda attend, q, k, v: attend(q, k, v).swapaxes(1, 2).reshape(q.shape)
    )


@fault("attention.alone")
def attention_maximum_over_all_heads() -> Attention:
    """That is right until another head's scores are large."""
    kernel = changed(maximum=lambda kernel, *given: Kernel.maximum(kernel, *given).max())
    return kernel().subject()


@fault("attention.alone")
def attention_with_dropout() -> Attention:
    """A tenth of the weights are dropped."""
    kernel = changed(exp=lambda _, x: np.exp(x) * (np.random.random(x.shape) > 0.1))
    return kernel().subject()


@fault("attention.reads")
def attention_aligned_to_the_start() -> Attention:
    """As with torch's is_causal after a cache."""
    return Kernel(align="start").subject(align="end")


@fault("attention.reads")
def attention_diagonal_one_ahead() -> Attention:
    """Each query reads the next key too."""
    return changed(readable=lambda _, query, key: key <= query + 1)().subject()


@fault("attention.reads")
def attention_diagonal_tile_unmasked() -> Attention:
    """Only whole tiles are hidden, from the third on."""
    kernel = changed(readable=lambda _, q, k: (k <= q) | ((k // 64 == q // 64) & (k >= 128)))
    return kernel().subject()


@fault("attention.reads")
def attention_drops_a_ragged_tile() -> Attention:
    """The number of tiles is rounded down."""
    return changed(tiles=_whole_tiles)(causal=False).subject()


@fault("attention.reads")
def attention_drops_a_ragged_tile_in_bfloat16() -> Attention:
    """One key in 257 is far below its rounding."""
    kernel = changed(tiles=lambda kernel, keys: _whole_tiles(kernel, keys) or [slice(None)])
    return kernel(precision="bfloat16", tile=256).subject()


@fault("attention.reads")
def attention_window_undeclared() -> Attention:
    """A default window of 512 is left on."""
    return Kernel(window=512).subject(window=None)


@fault("attention.window")
def attention_window_inclusive() -> Attention:
    """It reads one key too many."""
    return Kernel(window=129).subject(window=128)


@fault("attention.window")
def attention_window_ignored() -> Attention:
    """That shows only beyond the usual lengths."""
    return Kernel().subject(window=4096, max_length=None)


@fault("attention.normalised")
def attention_sum_not_rescaled() -> Attention:
    """The running sum keeps the old maximum."""
    return changed(add_to_total=_unscaled)().subject()


@fault("attention.normalised")
def attention_output_not_rescaled_in_float16() -> Attention:
    """The running output keeps the old maximum."""
    return changed(add_to_output=_unscaled)(precision="float16", tile=32).subject()


@fault("attention.normalised")
def attention_reads_its_filling() -> Attention:
    """The keys are filled up to a tile with zeros, which are not hidden."""

    def filled(attend: Any, query: Array, *others: Array) -> Array:
        ends = (0, 0), (0, 0), (0, -others[0].shape[2] % 16), (0, 0)
        return attend(query, *(np.pad(each, ends) for each in others))

    return _wrapped(Kernel(causal=False), filled)


@fault("attention.normalised")
def attention_epsilon_in_the_sum() -> Attention:
    """A guard of 1e-3 against a division by zero."""
    return changed(normalised=lambda _, output, total: output / (total + 1e-3))().subject()


@fault("attention.normalised")
def attention_rounds_inside() -> Attention:
    """It is declared as float32, and stores its weights in float16."""
    return Kernel(precision="float16").subject(precision="float32")


@fault("attention.values")
def attention_nothing_rescaled() -> Attention:
    """The weights still sum to one."""
    return changed(add_to_total=_unscaled, add_to_output=_unscaled)(tile=128).subject()


@fault("attention.values")
def attention_scaled_by_all_heads() -> Attention:
    """The model's width stands for the head's."""
    kernel = changed(scale=lambda _, query, given: 1 / math.sqrt(query[0, :, 0].size))
    return kernel().subject()


@fault("attention.values")
def attention_scale_of_width_64() -> Attention:
    """It is a constant."""
    return changed(scale=lambda _, query, given: given or 0.125)().subject()


@fault("attention.values")
def attention_scale_of_the_padded_width() -> Attention:
    """The width is rounded up to a power of two."""
    kernel = changed(scale=lambda _, q, given: 2 ** (-(q.shape[-1] - 1).bit_length() / 2))
    return kernel().subject()


@fault("attention.values")
def attention_exp2_in_bfloat16() -> Attention:
    """The factor log2(e) is left out."""
    return changed(exp=lambda _, x: np.exp2(x))(precision="bfloat16").subject()


@fault("attention.values")
def attention_cap_ignored() -> Attention:
    """As where a fused kernel takes over from an eager one."""
    return Kernel().subject(softcap=50.0)


@fault("attention.softcap")
def attention_cap_ignored_in_bfloat16() -> Attention:
    """On ordinary scores that is below its rounding."""
    return Kernel(precision="bfloat16").subject(softcap=50.0)


@fault("attention.softcap")
def attention_tanh_overflows() -> Attention:
    """It is written with exponentials."""

    def capped(_: Kernel, products: Array, scale: float) -> Array:
        power = np.exp(2 * products * scale / 50)
        return 50 * (power - 1) / (power + 1)

    return changed(capped=capped)(softcap=50.0).subject()


@fault("attention.groups")
def attention_key_heads_tiled() -> Attention:
    """They are tiled where they should be repeated."""
    kernel = changed(for_each_head=lambda _, x, heads: np.tile(x, (1, heads // x.shape[1], 1, 1)))
    return kernel().subject()


@fault("attention.padding")
def attention_keep_replaces_the_causal_mask() -> Attention:
    """It takes one mask or the other."""
    return changed(padded=lambda _, readable, keep: keep)().subject()


@fault("attention.padding")
def attention_keep_of_the_first_row() -> Attention:
    """The mask's stride over the rows is 0."""
    return changed(padded=lambda _, readable, keep: readable & keep[:1])().subject()


@fault("attention.padding")
def attention_hidden_tile_gives_nan() -> Attention:
    """The running maximum starts at minus infinity, and has no guard."""
    return changed(lowest=lambda _: -np.inf)().subject()


@fault("attention.bias")
def attention_bias_of_the_first_head() -> Attention:
    """With a cap, where another order would be a variant."""
    return changed(biased=lambda _, scores, bias: scores + bias[:, :1])(softcap=30.0).subject()


@fault("attention.bias")
def attention_bias_in_base_two() -> Attention:
    """Only the products get the factor log2(e) that exp2 needs."""
    return changed(biased=lambda _, scores, bias: scores + bias * math.log(2))().subject()


@fault("attention.scale")
def attention_given_scale_ignored() -> Attention:
    """It is not passed on."""
    return changed(scale=lambda _, query, given: 1 / math.sqrt(query.shape[-1]))().subject()


@fault("attention.extremes")
def attention_never_subtracts() -> Attention:
    """The exponential overflows."""
    return changed(lowest=lambda _: 0, maximum=lambda *_: 0)().subject()


@fault("attention.extremes")
def attention_maximum_starts_at_zero() -> Attention:
    """Where all scores are far below zero, every power is 0."""
    return changed(lowest=lambda _: 0)(precision="bfloat16").subject()


@fault("attention.extremes")
def attention_maximum_of_hidden_keys() -> Attention:
    """It is taken before the mask."""
    kernel = changed(maximum=lambda _, scores, readable: scores.max(axis=-1, keepdims=True))
    return kernel().subject()


@fault("attention.extremes")
def attention_scores_clipped() -> Attention:
    """At 80, so that nothing overflows."""
    return changed(capped=lambda _, x, scale: (x * scale).clip(-80, 80))().subject()


@fault("attention.extremes")
def attention_mask_too_small() -> Attention:
    """It adds -1,000, where -10,000 would be a variant."""
    kernel = changed(hidden=lambda _, x, readable: np.where(readable, x, x - 1000))
    return kernel().subject()


@fault("attention.extremes")
def attention_small_weights_dropped_in_bfloat16() -> Attention:
    """Each is below its rounding, but together they count."""
    return changed(exp=lambda _, x: np.exp(x) * (x > -8))(precision="bfloat16").subject()


@fault("attention.gradients")
def attention_gradient_of_one_head_in_a_group() -> Attention:
    """The heads that share a key overwrite its gradient, where they should add to it."""
    subject = _differentiable()

    def backward(query: Array, key: Array, value: Array, gradient: Array) -> Any:
        assert subject.backward
        group = query.shape[1] // key.shape[1]
        repeated = (each.repeat(group, axis=1) for each in (key, value))
        of_query, of_key, of_value = subject.backward(query, *repeated, gradient)
        return of_query, of_key[:, ::group], of_value[:, ::group]

    return replace(subject, backward=backward)


@fault("attention.gradients")
def attention_gradient_without_the_cap() -> Attention:
    """Only the forward pass has it."""
    return replace(_differentiable(softcap=30.0), backward=_differentiable().backward)


@fault("attention.gradients")
def attention_gradient_without_the_cap_in_bfloat16() -> Attention:
    """On ordinary scores that is below its rounding."""
    subject = _differentiable(softcap=50.0, precision="bfloat16")
    return replace(subject, backward=_differentiable().backward)


def _differentiable(**facts: Any) -> Attention:
    return attention_of(Ops(), causal=True, max_length=64, **facts)


@fault("attention.extremes")
def attention_maximum_skipped_below_200() -> Attention:
    """It is subtracted only from scores that are thought large, and smaller ones overflow too."""

    def maximum(_: Kernel, scores: Array, readable: Mask) -> Array:
        largest = np.where(readable, scores, -np.inf).max(axis=-1, keepdims=True)
        return np.where((largest > 0) & (largest < 200), 0, largest)

    return changed(maximum=maximum)().subject()
