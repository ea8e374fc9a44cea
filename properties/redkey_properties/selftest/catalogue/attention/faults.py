"""Mistakes in a tiled attention kernel."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Mask
from redkey_impl.ops import Ops
from redkey_properties.reference.attention import attention_of, attention_with_sinks
from redkey_properties.selftest.catalogue import fault, faults
from redkey_properties.selftest.catalogue.attention.kernel import (
    Kernel,
    changed,
    is_unsupported,
    refusing,
)
from redkey_properties.subjects.attention import Attention

_SMALL: dict[str, Any] = {"max_length": 70, "head_widths": [16]}
_LATENT: dict[str, Any] = {"max_length": 70, "head_widths": [192], "value_widths": [128]}  # as MLA


def _with_other_sinks(change: Any, **fields: Any) -> Attention:
    """`change(sinks, key_heads)` gives those that it uses."""
    kernel = changed(sink_of_each_head=lambda _, *given: change(*given))
    return kernel(**fields).with_sinks(**_SMALL)


def _unscaled(_: Kernel, old: Array, rescale: Array, part: Array) -> Array:
    return old + part


def _whole_tiles(kernel: Kernel, keys: int) -> list[slice]:
    return Kernel.tiles(kernel, keys - keys % kernel.tile)


def _scaling_in_place(query: Array, key: Array, value: Array) -> Array:
    query /= math.sqrt(query.shape[-1])
    return Kernel().attend(query, key, value, scale=1)


@fault("attention.untouched")
def attention_that_scales_its_query_in_place() -> Attention:
    """Its outputs are right, but the caller's query is left scaled."""
    return Attention(_scaling_in_place, causal=True, **_SMALL)


def _wrapped(kernel: Kernel, change: Any, **facts: Any) -> Attention:
    """`change(attend, query, key, value)` takes the kernel's place."""
    return replace(kernel.subject(**facts), attend=lambda q, k, v: change(kernel.attend, q, k, v))


faults(
    "attention.reads",
    attention_aligned_to_the_start=(
        "As with torch's is_causal after a cache.",
        lambda: Kernel(align="start").subject(align="end"),
    ),
    attention_diagonal_one_ahead=(
        "Each query reads the next key too.",
        lambda: changed(readable=lambda _, query, key: key <= query + 1)().subject(),
    ),
    attention_drops_a_ragged_tile=(
        "The number of tiles is rounded down.",
        lambda: changed(tiles=_whole_tiles)(causal=False).subject(),
    ),
    attention_window_undeclared=(
        "A default window of 512 is left on.",
        lambda: Kernel(window=512).subject(window=None),
    ),
)
faults(
    "attention.window",
    attention_window_inclusive=(
        "It reads one key too many.",
        lambda: Kernel(window=129).subject(window=128),
    ),
    attention_window_ignored=(
        "That shows only beyond the usual lengths.",
        lambda: Kernel().subject(window=4096, max_length=None),
    ),
)
faults(
    "attention.normalised",
    attention_sum_not_rescaled=(
        "The running sum keeps the old maximum.",
        lambda: changed(add_to_total=_unscaled)().subject(),
    ),
    attention_output_not_rescaled_in_float16=(
        "The running output keeps the old maximum.",
        lambda: changed(add_to_output=_unscaled)(precision="float16", tile=32).subject(),
    ),
    attention_epsilon_in_the_sum=(
        "A guard of 1e-3 against a division by zero.",
        lambda: changed(normalised=lambda _, output, total: output / (total + 1e-3))().subject(),
    ),
    attention_rounds_inside=(
        "It is declared as float32, and stores its weights in float16.",
        lambda: Kernel(precision="float16").subject(precision="float32"),
    ),
)
faults(
    "attention.values",
    attention_nothing_rescaled=(
        "The weights still sum to one.",
        lambda: changed(add_to_total=_unscaled, add_to_output=_unscaled)(tile=128).subject(),
    ),
    attention_scale_of_width_64=(
        "It is a constant.",
        lambda: changed(scale=lambda _, query, given: given or 0.125)().subject(),
    ),
    attention_exp2_in_bfloat16=(
        "The factor log2(e) is left out.",
        lambda: changed(exp=lambda _, x: np.exp2(x))(precision="bfloat16").subject(),
    ),
    attention_cap_ignored=(
        "As where a fused kernel takes over from an eager one.",
        lambda: Kernel().subject(softcap=50.0),
    ),
)
faults(
    "attention.padding",
    attention_keep_replaces_the_causal_mask=(
        "It takes one mask or the other.",
        lambda: changed(padded=lambda _, readable, keep: keep)().subject(),
    ),
    attention_keep_of_the_first_row=(
        "The mask's stride over the rows is 0.",
        lambda: changed(padded=lambda _, readable, keep: readable & keep[:1])().subject(),
    ),
    attention_hidden_tile_gives_nan=(
        "The running maximum starts at minus infinity, and has no guard.",
        lambda: changed(lowest=lambda _: -np.inf)().subject(),
    ),
)
faults(
    "attention.extremes",
    attention_never_subtracts=(
        "The exponential overflows.",
        lambda: changed(lowest=lambda _: 0, maximum=lambda *_: 0)().subject(),
    ),
    attention_maximum_starts_at_zero=(
        "Where all scores are far below zero, every power is 0.",
        lambda: changed(lowest=lambda _: 0)(precision="bfloat16").subject(),
    ),
    attention_scores_clipped=(
        "At 80, so that nothing overflows.",
        lambda: changed(capped=lambda _, x, scale: (x * scale).clip(-80, 80))().subject(),
    ),
    attention_small_weights_dropped_in_bfloat16=(
        "Each is below its rounding, but together they count.",
        lambda: changed(exp=lambda _, x: np.exp(x) * (x > -8))(precision="bfloat16").subject(),
    ),
)
faults(
    "attention.sinks",
    attention_sinks_ignored=(
        "As where a fused kernel takes over from an eager one.",
        lambda: changed(add_sink=lambda _, total, *others: total)().with_sinks(**_SMALL),
    ),
    attention_sinks_over_the_maximum_in_float16=(
        "The maximum is not subtracted from them.",
        lambda: changed(add_sink=lambda _, total, highest, sinks: total + np.exp(sinks))(
            precision="float16"
        ).with_sinks(**_SMALL),
    ),
    attention_sinks_in_base_two_in_bfloat16=(
        "They lack the factor log2(e) that exp2 needs.",
        lambda: _with_other_sinks(lambda sinks, _: sinks * math.log(2), precision="bfloat16"),
    ),
    attention_sinks_of_the_key_heads=(
        "That shows only with groups.",
        lambda: _with_other_sinks(lambda sinks, heads: sinks[:heads].repeat(len(sinks) // heads)),
    ),
    attention_sinks_capped_in_bfloat16=(
        "On ordinary sinks that is below its rounding.",
        lambda: _with_other_sinks(
            lambda sinks, _: 50 * np.tanh(sinks / 50), softcap=50.0, precision="bfloat16"
        ),
    ),
)


@fault("attention.normalised")
def attention_sinks_undeclared() -> Attention:
    """It keeps its own, and names no argument for them."""
    kernel = Kernel()

    def attend(query: Array, key: Array, value: Array) -> Array:
        return kernel.attend_with_sinks(query, key, value, sinks=np.linspace(0, 2, query.shape[1]))

    return replace(kernel.subject(**_SMALL), attend=attend)


@fault("attention.extremes")
def attention_sinks_joined_without_a_maximum() -> Attention:
    """The keys' share is exp(lse) / (exp(lse) + exp(sink)), which overflows."""

    def add_sink(_: Kernel, total: Array, highest: Array, sinks: Array) -> Array:
        of_keys = total * np.exp(highest)
        return total * (of_keys + np.exp(sinks)) / of_keys

    return changed(add_sink=add_sink)().with_sinks(**_SMALL)


def _with_a_wrong_gradient_of_sinks(change: Any, **facts: Any) -> Attention:
    subject = attention_with_sinks(Ops(), causal=True, **_SMALL, **facts)

    def backward(query: Array, key: Array, value: Array, gradient: Array, sinks: Array) -> Any:
        assert subject.backward
        *others, of_sinks = subject.backward(query, key, value, gradient, sinks)
        return *others, change(of_sinks)

    return replace(subject, backward=backward)


faults(
    "attention.gradients",
    attention_sinks_never_learn_in_bfloat16=(
        "Their gradient is left at 0.",
        lambda: _with_a_wrong_gradient_of_sinks(np.zeros_like, precision="bfloat16"),
    ),
    attention_gradient_of_sinks_in_base_two=(
        "It has a factor log2(e) too many.",
        lambda: _with_a_wrong_gradient_of_sinks(lambda gradient: gradient / math.log(2)),
    ),
)


def _scaled_by_the_values(precision: str) -> Attention:
    def attend(kernel: Any, query: Array, key: Array, value: Array) -> Any:
        return kernel(query, key, value, scale=value.shape[3] ** -0.5)

    return _wrapped(Kernel(precision=precision), attend, **_LATENT)


faults(
    "attention.values",
    attention_scaled_by_the_values=(
        "Their width stands for the keys'.",
        lambda: _scaled_by_the_values("float32"),
    ),
    attention_scaled_by_the_values_in_bfloat16=(
        "That is a fifth too much.",
        lambda: _scaled_by_the_values("bfloat16"),
    ),
    attention_keys_cut_to_the_values_in_float16=(
        "The rotary part of each key is never read.",
        lambda: _wrapped(
            Kernel(precision="float16"),
            lambda attend, q, k, v: attend(q, k * (np.arange(k.shape[3]) < v.shape[3]), v),
            **_LATENT,
        ),
    ),
    attention_refuses_and_forgets_to_rescale=(
        "The shapes that it does take show that.",
        lambda: refusing(
            changed(add_to_total=_unscaled, add_to_output=_unscaled)(tile=128).subject(),
            is_unsupported,
        ),
    ),
)


@fault("attention.reads")
def attention_refuses_and_drops_its_last_key_in_float16() -> Attention:
    """Only at the longest length that it takes."""
    kernel = changed(readable=lambda _, query, key: (key <= query) & (key < 199))
    return refusing(kernel(precision="float16").subject(), is_unsupported)


@fault("attention.output")
def attention_values_left_padded() -> Attention:
    """They are filled up to the keys' width, and the output is not cut back."""

    def padded(attend: Any, query: Array, key: Array, value: Array) -> Any:
        return attend(query, key, np.pad(value, [(0, 0)] * 3 + [(0, 64)]))

    return _wrapped(Kernel(), padded, **_LATENT)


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
def attention_diagonal_tile_unmasked() -> Attention:
    """Only whole tiles are hidden, from the third on."""
    kernel = changed(readable=lambda _, q, k: (k <= q) | ((k // 64 == q // 64) & (k >= 128)))
    return kernel().subject()


@fault("attention.reads")
def attention_drops_a_ragged_tile_in_bfloat16() -> Attention:
    """One key in 257 is far below its rounding."""
    kernel = changed(tiles=lambda kernel, keys: _whole_tiles(kernel, keys) or [slice(None)])
    return kernel(precision="bfloat16", tile=256).subject()


@fault("attention.normalised")
def attention_reads_its_filling() -> Attention:
    """The keys are filled up to a tile with zeros, which are not hidden."""

    def filled(attend: Any, query: Array, *others: Array) -> Array:
        ends = (0, 0), (0, 0), (0, -others[0].shape[2] % 16), (0, 0)
        return attend(query, *(np.pad(each, ends) for each in others))

    return _wrapped(Kernel(causal=False), filled)


@fault("attention.values")
def attention_scaled_by_all_heads() -> Attention:
    """The model's width stands for the head's."""
    kernel = changed(scale=lambda _, query, given: 1 / math.sqrt(query[0, :, 0].size))
    return kernel().subject()


@fault("attention.values")
def attention_scale_of_the_padded_width() -> Attention:
    """The width is rounded up to a power of two."""
    kernel = changed(scale=lambda _, q, given: 2 ** (-(q.shape[-1] - 1).bit_length() / 2))
    return kernel().subject()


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
def attention_maximum_of_hidden_keys() -> Attention:
    """It is taken before the mask."""
    kernel = changed(maximum=lambda _, scores, readable: scores.max(axis=-1, keepdims=True))
    return kernel().subject()


@fault("attention.extremes")
def attention_mask_too_small() -> Attention:
    """It adds -1,000, where -10,000 would be a variant."""
    kernel = changed(hidden=lambda _, x, readable: np.where(readable, x, x - 1000))
    return kernel().subject()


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
