"""The means to alter the reference from outside."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from redkey_impl.arrays import Array
from redkey_impl.models import AnyModel
from redkey_properties.ports.causes.table import CAUSES, At, Fault
from redkey_spec.configs.config import Config
from redkey_spec.configs.dialects import DIALECTS

T = TypeVar("T")


def key_of(field: str) -> Callable[[Config], str]:
    """What the family's config.json calls a field of `Config`."""
    return lambda config: DIALECTS[config.family].keys.get(field, "")


def altered(model: AnyModel, faults: Iterable[Fault]) -> AnyModel:
    """Where two causes alter one step, the one that is defined first acts first."""
    for fault in sorted(faults, key=lambda fault: -CAUSES.index(fault.cause)):
        model = fault.alter(model, model.config.stacks)
    return model


def overriding(target: T, **changes: Callable[..., Any]) -> T:
    """A copy in which each named method is `change(plain method, *arguments)`."""
    base = type(target)

    def method(plain: Callable[..., Any], change: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *arguments: change(MethodType(plain, self), *arguments)

    methods = {name: method(getattr(base, name), change) for name, change in changes.items()}
    clone = copy.copy(target)
    object.__setattr__(clone, "__class__", type(base.__name__, (base,), methods))
    return clone


def in_places(target: T, at: At, **changes: Callable[..., Any]) -> T:
    """The same for methods whose first argument names a step. `change` is spared that name."""

    def confined(change: Callable[..., Any], plain: Any, name: str, *arguments: Any) -> Any:
        return change(partial(plain, name), *arguments) if at(name) else plain(name, *arguments)

    return overriding(target, **{key: partial(confined, item) for key, item in changes.items()})


def configured(model: AnyModel, **changes: Any) -> AnyModel:
    return replace(model, config=replace(model.config, **changes))


def in_ops(model: AnyModel, at: At, **changes: Callable[..., Any]) -> AnyModel:
    return replace(model, ops=in_places(model.ops, at, **changes))


def in_weights(model: AnyModel, at: At, ending: str, change: Callable[[Array], Array]) -> AnyModel:
    weights = model.weights
    changed = {n: change(w) for n, w in weights.items() if n.endswith(ending) and at(n)}
    return replace(model, weights={**weights, **changed})


def renamed(model: AnyModel, at: At, swaps: Mapping[str, str]) -> AnyModel:
    """Each weight with one of these words in its name gives way to the one with the other."""
    weights = dict(model.weights)
    for name in filter(at, model.weights):
        other = ".".join(swaps.get(word, word) for word in name.split("."))
        weights[name] = model.weights.get(other, weights[name])
    return replace(model, weights=weights)
