"""The equations, as autograd sees them.

With `xp` and a rule for `erf` it could trace them all. The other rules double its speed: such an
equation is still computed by `Ops`, but is recorded as one step.
"""

from collections.abc import Callable
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp_argnums, primitive

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.ops import Ops

# From the output `y`, its gradient `g` and the arguments: each argument's gradient, or None.
Rule = Callable[..., list[Array]]


def one_step(forward: Callable[..., Array], backward: Rule) -> Any:
    """`forward`, which autograd will not look into but differentiate by `backward`."""

    def pull_back(traced: tuple[int, ...], y: Array, arguments: tuple[Any], _: object) -> Any:
        def to_traced(g: Array) -> list[Array]:
            gradients = backward(y, g, *arguments)
            return [gradients[index] for index in traced]

        return to_traced

    step = primitive(forward)
    defvjp_argnums(step, pull_back)
    return step


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _sum_of_rows(x: Array) -> Array:
    return np.einsum("nd->d", _rows(x))  # on short rows, several times faster than `sum`


def _dot(x: Array, y: Array) -> Array:
    return np.einsum("...d,...d->...", x, y)[..., None]


class _Untraced(Ops):
    def mean(self, x: Array) -> Array:
        return np.einsum("...d->...", x)[..., None] / x.shape[-1]


_OPS = _Untraced()


def _embed(y: Array, g: Array, name: str, table: Array, ids: Ids) -> list[Array]:
    cells = np.arange(table.size).reshape(table.shape)[ids]
    sums = np.bincount(cells.ravel(), g.ravel(), table.size)
    return [None, sums.reshape(table.shape).astype(table.dtype)]


def _linear(y: Array, g: Array, name: str, x: Array, weight: Array, bias: Array) -> list[Array]:
    g = _rows(g)
    return [None, (g @ weight.T).reshape(x.shape), _rows(x).T @ g, _sum_of_rows(g)]


def _rms_norm(y: Array, g: Array, name: str, x: Array, gain: Array, epsilon: float) -> list[Array]:
    scale = (_dot(x, x) / x.shape[-1] + epsilon) ** -0.5
    unit, g_unit = x * scale, g * gain
    g_x = (g_unit - unit * (_dot(g_unit, unit) / x.shape[-1])) * scale
    return [None, g_x, _sum_of_rows(g * unit)]


def _layer_norm(
    y: Array, g: Array, name: str, x: Array, gain: Array, bias: Array, epsilon: float
) -> list[Array]:
    """An RMS norm of the centred input, plus a bias."""
    _, g_centred, g_gain = _rms_norm(y, g, name, x - _OPS.mean(x), gain, epsilon)
    return [None, g_centred - _OPS.mean(g_centred), g_gain, _sum_of_rows(g)]


def _split_heads(y: Array, g: Array, name: str, x: Array, heads: int) -> list[Array]:
    return [None, _OPS.merge_heads(name, g)]


def _merge_heads(y: Array, g: Array, name: str, x: Array) -> list[Array]:
    return [None, _OPS.split_heads(name, g, x.shape[1])]


def _hide(y: Array, g: Array, name: str, scores: Array, visible: Mask) -> list[Array]:
    return [None, g * visible]


def _softmax(y: Array, g: Array, name: str, x: Array) -> list[Array]:
    return [None, y * (g - _dot(g, y))]


def _relu(y: Array, g: Array, x: Array) -> list[Array]:
    return [g * (x > 0)]


def _erf(y: Array, g: Array, x: Array) -> list[Array]:
    return [g * np.exp(-x * x) * (2 / np.pi**0.5)]


class TracedOps(Ops):
    xp = anp
    embed = staticmethod(one_step(_OPS.embed, _embed))
    linear = staticmethod(one_step(_OPS.linear, _linear))
    layer_norm = staticmethod(one_step(_OPS.layer_norm, _layer_norm))
    rms_norm = staticmethod(one_step(_OPS.rms_norm, _rms_norm))
    split_heads = staticmethod(one_step(_OPS.split_heads, _split_heads))
    merge_heads = staticmethod(one_step(_OPS.merge_heads, _merge_heads))
    hide = staticmethod(one_step(_OPS.hide, _hide))
    softmax = staticmethod(one_step(_OPS.softmax, _softmax))
    relu = staticmethod(one_step(_OPS.relu, _relu))
    erf = staticmethod(one_step(_OPS.erf, _erf))
