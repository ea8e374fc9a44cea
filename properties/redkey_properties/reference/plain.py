"""The reference's equations as plain functions, for arrays of NumPy, torch or JAX.

Each computes in float32 at least, and returns the dtype of its first argument.
"""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from redkey_impl.arrays import Array
from redkey_impl.ops import Ops
from redkey_spec.facts import UNSCORED

# By the package of an array's class: its functions, and where its `erf` is.
_MODULES = {
    "torch": ("torch", "torch"),
    "jax": ("jax.numpy", "jax.scipy.special"),
    "jaxlib": ("jax.numpy", "jax.scipy.special"),
    "numpy": ("autograd.numpy", "autograd.scipy.special"),
}


class _AnyOps(Ops):
    """Those that torch spells otherwise than NumPy."""

    def __init__(self, package: str) -> None:
        self.xp, self._special = import_module(_MODULES[package][0]), _MODULES[package][1]

    def erf(self, x: Array) -> Array:
        return import_module(self._special).erf(x)

    def relu(self, x: Array) -> Array:
        return self.xp.where(x > 0, x, 0 * x)

    def softmax(self, name: str, x: Array) -> Array:
        return self.xp.exp(self.log_softmax(x))

    def log_softmax(self, x: Array) -> Array:
        x = x - self.xp.amax(x, axis=-1, keepdims=True)
        return x - self.xp.log(self.xp.exp(x).sum(axis=-1, keepdims=True))


_ops_of = cache(_AnyOps)


def _ops(x: Array) -> _AnyOps:
    packages = (base.__module__.partition(".")[0] for base in type(x).__mro__)
    return _ops_of(next((name for name in packages if name in _MODULES), "numpy"))


def _as(x: Array, dtype: Any) -> Array:
    if x.dtype == dtype:
        return x
    return x.to(dtype) if hasattr(x, "to") else x.astype(dtype)


def _widened(function: Callable[..., Array]) -> Callable[..., Array]:
    @wraps(function)
    def call(x: Array, *given: Any, **named: Any) -> Array:
        def wide(item: Any) -> Any:
            is_half = str(getattr(item, "dtype", "")).endswith("float16")
            return _as(item, _ops(item).xp.float32) if is_half else item

        keywords = {key: wide(item) for key, item in named.items()}
        return _as(function(wide(x), *map(wide, given), **keywords), x.dtype)

    return call


@_widened
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """[..., in] by [in, out]"""
    return _ops(x).linear("", x, weight, bias)


@_widened
def layer_norm(x: Array, gain: Array, bias: Array, epsilon: float = 1e-5) -> Array:
    return _ops(x).layer_norm("", x, gain, bias, epsilon)


@_widened
def rms_norm(x: Array, gain: Array, epsilon: float = 1e-6) -> Array:
    return _ops(x).rms_norm("", x, gain, epsilon)


@_widened
def gelu(x: Array) -> Array:
    return _ops(x).gelu(x)


@_widened
def gelu_tanh(x: Array) -> Array:
    return _ops(x).gelu_tanh(x)


@_widened
def relu(x: Array) -> Array:
    return _ops(x).relu(x)


@_widened
def silu(x: Array) -> Array:
    return _ops(x).silu(x)


@_widened
def soft_cap(x: Array, cap: float) -> Array:
    return _ops(x).soft_cap("", x, cap)


@_widened
def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Turn features i and i + R/2 of [..., W] together, by angles [..., R/2]."""
    return _ops(x).rotate("", x, cos, sin)


@_widened
def softmax(x: Array) -> Array:
    return _ops(x).softmax("", x)


@_widened
def log_softmax(x: Array) -> Array:
    return _ops(x).log_softmax(x)


@_widened
def cross_entropy(logits: Array, labels: Array, reduction: str = "mean") -> Array:
    """[..., V] and [...]. A label of -100 is not scored. `reduction` is also "sum" or "none"."""
    xp, vocabulary = _ops(logits).xp, logits.shape[-1]
    place = {"device": logits.device} if xp.__name__ == "torch" else {}
    is_right = labels[..., None] == xp.arange(vocabulary, **place)  # [..., V]
    losses = -(_ops(logits).log_softmax(logits) * is_right).sum(axis=-1)
    if reduction == "none":
        return losses
    count = {"mean": _as((labels != UNSCORED).sum(), losses.dtype), "sum": 1}[reduction]
    return losses.sum() / count
