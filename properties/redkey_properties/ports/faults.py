"""What a cause is, and where it may sit. Each kind of oracle has causes of its own."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Whether the part with this name is affected. A layer's parts begin like "decoder.0.".
At = Callable[[str], bool]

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
    """Its functions take the oracle's own kind of model and of configuration."""

    alter: Callable[[Any, At, Any], Any]  # (model, at, value) -> model
    # A format of `value`, `where` and `config`, or a function of the value that returns one.
    words: str | Callable[[Any], str]
    # Patterns of the parts that it may be confined to, and the words for them. The widest is first.
    parts: Mapping[str, str] = field(default_factory=lambda: {"": ""})
    choices: Callable[[Any], Iterable[Any]] = lambda _: [None]
    fit_range: FitRange | None = None
    applies: Callable[[Any], object] = lambda _: True
    whole_model: bool = False  # whether it can't be confined to a stack or a layer
    option: Callable[[Any], str] = lambda _: ""  # the key of config.json that it misreads, if any

    def __call__(self, value: Any = None, part: str | None = None, **scope: str) -> "Fault":
        return Fault(self, value, next(iter(self.parts)) if part is None else part, **scope)

    def parts_among(self, names: Collection[str]) -> list[str]:
        """Those that a model with these weights has."""
        return [part for part in self.parts if any(map(re.compile(part).search, names))]

    def faults(self, config: Any, names: Collection[str]) -> list["Fault"]:
        if not self.applies(config):
            return []
        values = self.fit_range.typical if self.fit_range else self.choices(config)
        return [self(value, part) for value in values for part in self.parts_among(names)]


@dataclass(frozen=True)
class Fault:
    """A cause with a value, in one place."""

    cause: Cause
    value: Any
    part: str
    stack: str = ""
    layer: str = ""

    def alter(self, model: Any, stacks: Mapping[str, int]) -> Any:
        """`stacks` has the model's number of layers in each."""
        starts = [
            rf"{stack}\." + (self.layer and self.layer.format(last=depth - 1) + r"\.")
            for stack, depth in stacks.items()
            if self.stack in ("", stack)
        ]
        scope = f"(?={'|'.join(starts)})" if self.stack or self.layer else ""
        pattern = re.compile(f"{scope}.*(?:{self.part})")
        return self.cause.alter(model, lambda name: bool(pattern.match(name)), self.value)

    def words(self, config: Any) -> str:
        places = (
            self.cause.parts[self.part],
            LAYERS.get(self.layer),
            self.stack and f"the {self.stack}",
        )
        where = " of ".join(filter(None, places))
        words = (
            self.cause.words if isinstance(self.cause.words, str) else self.cause.words(self.value)
        )
        words = words.format(value=self.value, where=where and f" in {where}", config=config)
        return f"{words} (see `{key}`)" if (key := self.cause.option(config)) else words


FaultSet = tuple[Fault, ...]
