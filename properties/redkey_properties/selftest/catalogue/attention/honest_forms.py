"""Right attention functions, in forms that could be mistaken for wrong ones."""

import math
from dataclasses import replace

import numpy as np

from redkey_impl.arrays import Array, Mask
from redkey_properties.reference.attention import attention_of, attention_with_sinks
from redkey_properties.reference.rounding import Bfloat16, Float16, Tf32
from redkey_properties.selftest.catalogue import honest
from redkey_properties.selftest.catalogue.attention.kernel import (
    Kernel,
    changed,
    is_unsupported,
    refusing,
)
from redkey_properties.subjects.attention import Attention


@honest
def attention_tiles_backwards() -> Attention:
    """From the last key, in tiles of 48 and with a window."""
    kernel = changed(tiles=lambda kernel, keys: Kernel.tiles(kernel, keys)[::-1])
    return kernel(window=100, tile=48).subject()


@honest
def attention_by_powers_of_two() -> Attention:
    """With torch's alignment, and a window to both sides."""
    kernel = changed(exp=lambda _, x: np.exp2(x * math.log2(math.e)))
    return kernel(causal=False, window=17, align="start").subject()


@honest
def attention_summed_in_bfloat16() -> Attention:
    """The running sum and output are rounded after each tile."""

    def add(kernel: Kernel, old: Array, rescale: Array, part: Array) -> Array:
        return kernel.stored(kernel.stored(old * rescale) + kernel.stored(part))

    return changed(add_to_total=add, add_to_output=add)(precision="bfloat16").subject()


@honest
def attention_eager_in_bfloat16() -> Attention:
    """The scores are rounded too."""
    return attention_of(Bfloat16(), causal=True, precision="bfloat16", softcap=50.0, max_length=300)


@honest
def attention_capped_step_by_step_in_bfloat16() -> Attention:
    """Each step of the cap is rounded, as in transformers' Gemma 2."""

    def capped(kernel: Kernel, products: Array, scale: float) -> Array:
        stored = kernel.stored
        return stored(50 * stored(np.tanh(stored(stored(stored(products) * scale) / 50))))

    return changed(capped=capped)(softcap=50.0, precision="bfloat16").subject(max_length=300)


@honest
def attention_tanh_by_sigmoid() -> Attention:
    """As in Triton. Even near 0 it is off by the rounding of 1."""
    kernel = changed(capped=lambda _, x, scale: 50 * (2 / (1 + np.exp(-2 * x * scale / 50)) - 1))
    return kernel(softcap=50.0).subject(max_length=300)


@honest
def attention_eager_in_float16() -> Attention:
    """Eager attention that rounds every step to float16."""
    subject = attention_of(Float16(), causal=False, precision="float16", max_length=300)

    def widened(*given: Array) -> Array:
        return subject.attend(*(each.astype(np.float32) for each in given))

    return replace(subject, attend=widened, backward=None)


@honest
def attention_in_tf32() -> Attention:
    """Only the factors of its products are rounded."""
    return attention_of(Tf32(), causal=True, precision="tf32", max_length=300)


@honest
def attention_with_a_finite_mask() -> Attention:
    """It adds -10,000, as the released BERT does."""
    return changed(hidden=lambda _, x, readable: np.where(readable, x, x - 1e4))().subject()


@honest
def attention_caps_its_bias() -> Attention:
    """The bias is added first."""

    def biased(_: Kernel, capped: Array, bias: Array) -> Array:
        return 30 * np.tanh(np.arctanh(capped / 30) + bias / 30)

    return changed(biased=biased)(softcap=30.0).subject(max_length=200)


@honest
def attention_of_few_shapes() -> Attention:
    """It refuses all others, and needs every argument."""
    kernel = Kernel(precision="float16", align="start")

    def attend(q: Array, k: Array, v: Array, keep: Mask, bias: Array, scale: float) -> Array:
        if q.shape != k.shape or q.shape[-1] not in (32, 64) or q.dtype != np.float16:
            raise ValueError("unsupported")
        return kernel.attend(q, k, v, keep, bias + 0, scale + 0)

    facts = {"head_widths": [32, 64], "equal_lengths": True, "grouped": False, "max_length": 300}
    return replace(kernel.subject(**facts), attend=attend)


@honest
def attention_sinks_by_sigmoid() -> Attention:
    """The output is shrunk afterwards, by sigmoid(lse - sink). With a window and wider values."""

    def add_sink(_: Kernel, total: Array, highest: Array, sinks: Array) -> Array:
        return total * (1 + np.exp(sinks - (highest + np.log(total))))

    kernel = changed(add_sink=add_sink)(window=40)
    return kernel.with_sinks(max_length=130, head_widths=[7, 16], value_widths=[16, 24])


@honest
def attention_sinks_beside_a_cap_in_float16() -> Attention:
    """With MLA's widths."""
    kernel = Kernel(softcap=30.0, precision="float16")
    return kernel.with_sinks(max_length=70, head_widths=[192], value_widths=[128])


@honest
def attention_sinks_eager_in_bfloat16() -> Attention:
    """As in gpt-oss, it must be given them. Each step is rounded, and they get gradients."""
    facts = {"window": 128, "max_length": 200, "head_widths": [64], "value_widths": [32]}
    return attention_with_sinks(Bfloat16(), causal=True, precision="bfloat16", **facts)


@honest
def attention_refuses_some_shapes() -> Attention:
    """None of them is declared."""
    return refusing(Kernel(causal=False).subject(), is_unsupported)


@honest
def attention_refuses_short_inputs_in_bfloat16() -> Attention:
    """It needs a whole tile of 16 queries, as many keys or more, and values no wider than those."""

    def refuses(query: Array, key: Array, value: Array) -> bool:
        return not 16 <= query.shape[2] <= key.shape[2] or value.shape[3] > key.shape[3]

    kernel = Kernel(precision="bfloat16", align="start")
    subject = kernel.subject(max_length=256, head_widths=[16, 32], value_widths=[16, 32])
    return refusing(subject, refuses)
