"""The reference in number formats that NumPy lacks, emulated by rounding in float32.

A product, a lookup and `round` also take torch's tensors, and leave them on their device.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.ops import Ops
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.frameworks import namespace
from redkey_spec.precision import PRECISIONS

_BLOCK = 32  # weights that share a scale


class Rounded(Ops):
    """Each operation works in float32 and stores a rounded result, as most kernels do."""

    def round(self, x: Array) -> Array:
        raise NotImplementedError

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return self.round(super().embed(name, table, ids))

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        return self.round(super().linear(name, self.round(x), self.round(weight), bias))

    def residual(self, name: str, x: Array, branch: Array) -> Array:
        return self.round(super().residual(name, x, branch))

    def layer_norm(self, name: str, x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
        return self.round(super().layer_norm(name, self.round(x), gain, bias, epsilon))

    def rms_norm(self, name: str, x: Array, gain: Array, epsilon: float) -> Array:
        return self.round(super().rms_norm(name, self.round(x), gain, epsilon))

    def activate(self, name: str, x: Array, activation: str) -> Array:
        return self.round(super().activate(name, x, activation))

    def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
        return self.round(super().scores(name, self.round(queries), keys, bias))

    def softmax(self, name: str, x: Array) -> Array:
        return self.round(super().softmax(name, x))

    def soft_cap(self, name: str, x: Array, cap: float) -> Array:
        return self.round(super().soft_cap(name, x, cap))

    def add_expert(self, name: str, total: Array, output: Array, share: Array) -> Array:
        return self.round(super().add_expert(name, total, output, share))

    def rotate(self, name: str, x: Array, cos: Array, sin: Array) -> Array:
        return self.round(super().rotate(name, x, self.round(cos), self.round(sin)))


class Bfloat16(Rounded):
    def round(self, x: Array) -> Array:
        return round_to_bfloat16(x) if isinstance(x, np.ndarray) else x.bfloat16().float()


class Float16(Rounded):
    def round(self, x: Array) -> Array:
        return (
            x.astype(np.float16).astype(np.float32)
            if isinstance(x, np.ndarray)
            else x.half().float()
        )


class Tf32(Ops):
    """Only the factors of a matrix product are rounded, to 10 bits."""

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        return super().linear(name, to_tf32(x), to_tf32(weight), bias)

    def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
        return super().scores(name, to_tf32(queries), to_tf32(keys), bias)

    def attend(
        self, name: str, queries: Array, keys: Array, values: Array, visible: Mask, bias: Array
    ) -> Array:
        return to_tf32(self.attention_map(name, queries, keys, visible, bias)) @ to_tf32(values)


class Int8(Ops):
    """Dynamic quantisation: one scale for each weight matrix, and one for each whole input."""

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return quantised(table[ids], 8)

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        x = _to_steps(x, (max(x.max(), 0) - min(x.min(), 0)) / 255)
        return super().linear(name, x, _to_steps(weight, abs(weight).max() / 127), bias)


class QuantisedWeights(Ops):
    """Matrices and tables of so many bits."""

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return quantised(table[ids], self.bits)

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        return super().linear(name, x, quantised(weight.T, self.bits).T, bias)


class QuantisedInBfloat16(QuantisedWeights, Bfloat16):
    """The same, with every result rounded too."""


class Int8Rows(QuantisedWeights):
    """Dynamic quantisation with one scale for each token's input, and for each row of weights."""

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        return super().linear(name, quantised(x, self.bits), weight, bias)


class Int8Blocks(Ops):
    """The same with a scale for each block, so that a large feature coarsens only a few others."""

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return quantised(table[ids], 8, in_blocks=True)

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        x, rows = (quantised(each, 8, in_blocks=True) for each in (x, weight.T))
        return super().linear(name, x, rows.T, bias)


def quantised(x: Array, bits: int, in_blocks: bool = False) -> Array:
    """With one scale for each row, or for each block of one. Fewer than 8 bits are in blocks."""
    in_blocks = (in_blocks or bits < 8) and x.shape[-1] % _BLOCK == 0
    blocks = x.reshape(-1, _BLOCK) if in_blocks else x
    xp = namespace(x)
    step = xp.amax(abs(blocks), axis=-1, keepdims=True) / (2 ** (bits - 1) - 1)
    return ((blocks / xp.where(step > 0, step, 1)).round() * step).reshape(x.shape)


def has_few_bits(precision: str | None) -> bool:
    """Whether its weights have fewer than 8, and so round by as much as some gross faults."""
    return precision is not None and 0 < PRECISIONS[precision].weight_bits < 8


def to_tf32(x: Array) -> Array:
    xp = namespace(x)
    bits = (np.asarray(x, np.float32) if xp is np else x).view(xp.int32)
    return ((bits + 0x1000) & ~0x1FFF).view(xp.float32)


def _to_steps(x: Array, step: float) -> Array:
    return (x / step).round() * step if step else x


# For each precision that a subject may declare. A float64 subject is allowed float32's rounding.
EMULATIONS: dict[str, Callable[[], Ops]] = {
    "float64": Ops,
    "float32": Ops,
    "tf32": Tf32,
    "float16": Float16,
    "bfloat16": Bfloat16,
    "int8": Int8,
    "int8-rows": partial(Int8Rows, 8),
    "int8-blocks": Int8Blocks,
    "int8-weights": partial(QuantisedWeights, 8),
    "int4-weights": partial(QuantisedWeights, 4),
    "int4": partial(QuantisedInBfloat16, 4),
    "int2": partial(QuantisedInBfloat16, 2),
}
