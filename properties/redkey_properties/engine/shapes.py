"""The shapes of a model's parameters, however its framework lists them."""

from collections.abc import Iterator, Mapping
from math import prod
from numbers import Integral
from typing import Any

from redkey_properties.engine.findings import Stop, skipped
from redkey_properties.frameworks import is_uninitialised
from redkey_spec.errors import UsageError


def named_shapes(parameters: Any) -> dict[str, tuple[int, ...]]:
    """Of every tensor. If one has no shape yet, the claim that asks is skipped."""
    shapes = {}
    for name, shape in _shapes("", parameters, set()):
        if shape is None:
            advice = "as in a lazy module. Call the model once before it is checked."
            raise Stop(skipped(f"parameters[{name!r}] has no shape yet, {advice}"))
        shapes[name] = shape
    return shapes


def count_so_far(parameters: Any) -> int:
    """The number of parameters, without those that have no shape yet."""
    return sum(prod(shape) for _, shape in _shapes("", parameters, set()) if shape is not None)


def _shapes(
    name: str, item: Any, seen: set[object]
) -> Iterator[tuple[str, tuple[int, ...] | None]]:
    """Each tensor's shape, once. They may be nested, as JAX's are."""
    if is_uninitialised(item):
        yield name, None
    elif hasattr(item, "shape"):
        # A state_dict lists a tied tensor twice, as two objects over the same memory.
        address = item.data_ptr() if hasattr(item, "data_ptr") else 0
        identity = (address, item.numel()) if address else id(item)
        if identity not in seen:
            yield name, tuple(map(int, item.shape))
        seen.add(identity)
    elif isinstance(item, list | tuple) and all(isinstance(n, Integral) for n in item):
        if item or isinstance(item, tuple):
            yield name, tuple(map(int, item))
    elif isinstance(item, Mapping | list | tuple):
        # The list keeps every value alive, so that no id is used twice.
        for key, inner in list(item.items() if isinstance(item, Mapping) else enumerate(item)):
            yield from _shapes(f"{name}.{key}" if name else str(key), inner, seen)
    elif item is not None:
        raise UsageError(f"parameters[{name!r}] must be an array or a shape, not {item!r:.40}.")
