"""What a cause is, where it may sit, and the means to alter the reference from outside."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from redkey_impl.arrays import Array
from redkey_impl.models import AnyModel
from redkey_impl.weights import shapes
from redkey_spec.configs.config import Config

T = TypeVar("T")
At = Callable[[str], bool]  # whether the part with this name is affected
Alter = Callable[[AnyModel, At, Any], AnyModel]

# Patterns of layer numbers, and the words for them.
LATER_LAYERS = r"[1-9]\d*"
LAYERS = {
    "0": "the first layer",
    "1": "the second layer",
    "{last}": "the last layer",
    LATER_LAYERS: "every layer but the first",
}


class FitRange(NamedTuple):
    """A value that is fitted: a few settings to screen with, and many to start the fit from."""

    typical: Sequence[float]
    grid: Sequence[float]


@dataclass(frozen=True, eq=False)
class Cause:
    alter: Alter
    # A format of `value`, `where` and `config`, or a function that returns one.
    words: str | Callable[[Any], str]
    # Patterns of the parts that it may be confined to, and the words for them. The widest is first.
    parts: Mapping[str, str] = field(default_factory=lambda: {"": ""})
    choices: Callable[[Config], Iterable[Any]] = lambda _: [None]
    fit_range: FitRange | None = None
    applies: Callable[[Config], object] = lambda _: True

    def __call__(self, value: Any = None, part: str | None = None, **scope: str) -> "Fault":
        return Fault(self, value, next(iter(self.parts)) if part is None else part, **scope)

    def parts_of(self, config: Config) -> list[str]:
        """Those that this model has."""
        names = _weight_names(config)
        return [part for part in self.parts if any(map(re.compile(part).search, names))]

    def faults(self, config: Config) -> list["Fault"]:
        if not self.applies(config):
            return []
        values = self.fit_range.typical if self.fit_range else self.choices(config)
        return [self(value, part) for value in values for part in self.parts_of(config)]


@dataclass(frozen=True)
class Fault:
    """A cause with a value, in one place."""

    cause: Cause
    value: Any
    part: str
    stack: str = ""
    layer: str = ""

    def alter(self, model: AnyModel) -> AnyModel:
        stacks = [
            rf"{stack}\." + (self.layer and self.layer.format(last=depth - 1) + r"\.")
            for stack, depth in model.config.stacks.items()
            if self.stack in ("", stack)
        ]
        scope = f"(?={'|'.join(stacks)})" if self.stack or self.layer else ""
        pattern = re.compile(f"{scope}.*(?:{self.part})")
        return self.cause.alter(model, lambda name: bool(pattern.match(name)), self.value)

    def words(self, config: Config) -> str:
        places = (
            self.cause.parts[self.part],
            LAYERS.get(self.layer),
            self.stack and f"the {self.stack}",
        )
        where = " of ".join(filter(None, places))
        words = (
            self.cause.words if isinstance(self.cause.words, str) else self.cause.words(self.value)
        )
        return words.format(value=self.value, where=where and f" in {where}", config=config)


@lru_cache(8)
def _weight_names(config: Config) -> list[str]:
    return list(shapes(config))


CAUSES: list[Cause] = []


def cause(words: str | Callable[[Any], str], **details: Any) -> Callable[[Alter], Cause]:
    def register(alter: Alter) -> Cause:
        CAUSES.append(Cause(alter, words, **details))
        return CAUSES[-1]

    return register


def altered(model: AnyModel, faults: Iterable[Fault]) -> AnyModel:
    """Where two causes alter one step, the one that is defined first acts first."""
    for fault in sorted(faults, key=lambda fault: -CAUSES.index(fault.cause)):
        model = fault.alter(model)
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


def in_parts(target: T, at: At, **changes: Callable[..., Any]) -> T:
    """The same for methods whose first argument names a part. `change` is spared that name."""

    def confined(change: Callable[..., Any], plain: Any, name: str, *arguments: Any) -> Any:
        return change(partial(plain, name), *arguments) if at(name) else plain(name, *arguments)

    return overriding(target, **{key: partial(confined, item) for key, item in changes.items()})


def in_ops(model: AnyModel, at: At, **changes: Callable[..., Any]) -> AnyModel:
    return replace(model, ops=in_parts(model.ops, at, **changes))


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
