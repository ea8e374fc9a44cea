"""Weights that start at zero, as a new LoRA's do, and hide whatever lies behind them."""

import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from redkey_properties.frameworks import is_uninitialised, to_numpy
from redkey_properties.frameworks.modules import stored_weights, torch_modules
from redkey_properties.subjects.learner import Learner, Trainer
from redkey_properties.subjects.models import Model
from redkey_spec.results import few

_BIAS = re.compile(r"bias(es)?(_\w+)?'*$")
_SMALLEST_PART = 8  # a part of a fused matrix is at least this fraction of it


@dataclass(frozen=True)
class Zeros:
    weights: Mapping[str, Any]  # by name: tensors or NumPy arrays
    fixed: tuple[str, ...] = ()  # the names of those that can't be written to, such as JAX's

    @classmethod
    def of(cls, subject: object) -> Self:
        """Biases are left alone: they hide nothing."""
        model = subject.model if isinstance(subject, Learner | Trainer) else subject
        if not isinstance(model, Model):
            return cls({})
        weights = ((n, w) for n, w in weights_of(model).items() if not _BIAS.search(n))
        parts = (part for name, weight in weights for part in _parts(name, weight, model))
        zeros = {name: part for name, part in parts if _is_zero(part)}
        writable = {name: part for name, part in zeros.items() if _is_writable(part)}
        return cls(writable, tuple(name for name in zeros if name not in writable))

    def __bool__(self) -> bool:
        return bool(self.weights)

    def __str__(self) -> str:
        return f"weights that are all zero ({few(self.weights, 2)})"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self.weights.items()}

    @contextmanager
    def filled(self) -> Iterator[None]:
        """They are written in place, so that views and compiled code see the values too."""
        # They are filled already if one claim consults another.
        empty = [weight for weight in self.weights.values() if _is_zero(weight)]
        try:
            for weight in empty:
                _write(weight, self._values[tuple(weight.shape)])
            yield
        finally:
            for weight in empty:
                _write(weight, np.zeros(()))

    @cached_property
    def _values(self) -> dict[tuple[int, ...], Any]:
        """By shape, so that a copy of a weight stays one. None is faint, as a gate must open."""
        values = {}
        for shape in {*self.shapes.values()}:
            rng = np.random.default_rng(zlib.crc32(str(shape).encode()))
            drawn = 2 * rng.random(shape, np.float32) - 1
            values[shape] = np.asarray((drawn + np.sign(drawn)) / 2 / max(shape, default=1) ** 0.5)
        return values


def weights_of(model: Model) -> dict[str, Any]:
    """Those that can be read: of the torch modules behind its functions, and its `parameters`."""
    modules = (module for name in model.extras for module in torch_modules(getattr(model, name)))
    named = [item for module in modules for item in stored_weights(module)]
    distinct = {id(weight): (name, weight) for name, weight in (*named, *_declared(model))}
    weights: dict[str, Any] = {}
    for name, weight in filter(lambda item: _has_values(item[1]), distinct.values()):
        while name in weights:  # in another module
            name += "'"
        weights[name] = weight
    return weights


def _parts(name: str, weight: Any, model: Model) -> Iterator[tuple[str, Any]]:
    """The weight, or the end of it that may be zero: of fused projections, the last may be."""
    if weight[(-1,) * weight.ndim]:  # this settles nearly all, without a pass over billions
        return
    if not weight.any():
        yield name, weight
        return
    for axis, size in enumerate(weight.shape if weight.ndim > 1 else ()):
        if any(0 <= size - rows <= 2 + rows // 64 for rows in (model.vocab_size, model.max_length)):
            continue  # the zeros of a table are its unused rows, or a fault
        line = to_numpy(weight[(-1,) * axis + (slice(None),) + (-1,) * (weight.ndim - axis - 1)])
        start = len(np.trim_zeros(line, "b"))
        if start and (size - start) * _SMALLEST_PART >= size:
            yield f"the end of {name}", weight[(slice(None),) * axis + (slice(start, None),)]


def _declared(model: Model) -> Iterator[tuple[str, Any]]:
    return ((str(name), weight) for name, weight in (model.parameters or {}).items())


def _has_values(weight: Any) -> bool:
    if isinstance(weight, np.ndarray):
        return weight.dtype.kind == "f" and weight.size > 0
    if type(weight).__module__.startswith("jaxlib"):
        return bool(weight.size) and "float" in str(weight.dtype)
    torch = sys.modules.get("torch")
    if not torch or type(weight) not in (torch.Tensor, torch.nn.Parameter):
        return False  # a shape, or a quantised or sharded tensor
    if is_uninitialised(weight) or weight.is_meta or weight.layout != torch.strided:
        return False
    return bool(weight.is_floating_point() and weight.element_size() > 1 and weight.numel())


def _is_zero(weight: Any) -> bool:
    return not weight.any()


def _is_writable(weight: Any) -> bool:
    if isinstance(weight, np.ndarray):
        return weight.flags.writeable
    return hasattr(weight, "stride") and 0 not in weight.stride()


def _write(weight: Any, values: Any) -> None:
    if isinstance(weight, np.ndarray):
        weight[...] = values
    else:
        torch = sys.modules["torch"]
        with torch.inference_mode():  # which may write to any tensor
            weight.data.copy_(torch.from_numpy(values))
