"""The one table of causes, for both oracles, and where in a model a cause may sit.

An entry's body alters the reference. oracles/hf/causes has the bodies that alter transformers.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from redkey_properties.engine.diagnose import Cause, Guess

# Whether the step or weight with this name is affected. Those of a layer begin like "decoder.0.".
At = Callable[[str], bool]
Alter = Callable[[Any, At, Any], Any]  # (model, at, value) -> model

# Patterns of layer numbers, and the words for them.
LATER_LAYERS = r"[1-9]\d*"
LAYERS = {
    "0": "the first layer",
    "1": "the second layer",
    "{last}": "the last layer",
    LATER_LAYERS: "every layer but the first",
}


class Part(StrEnum):
    """Of a model. A search can be narrowed to the causes of some."""

    EMBEDDING = "embedding"
    POSITION = "position"  # tables, buckets and rotation, though the last two act in attention
    ATTENTION = "attention"
    NORM = "norm"
    FEED_FORWARD = "feed-forward"
    ROUTING = "routing"
    HEAD = "head"


@dataclass(frozen=True, eq=False)
class ModelCause(Cause):
    """Its words may also say {where}. Its functions take the oracle's own kind of configuration."""

    # Patterns of the names that it may be confined to, and the words for them. The widest is first.
    places: Mapping[str, str] = field(default_factory=lambda: {"": ""})
    applies: Callable[[Any], object] = lambda _: True
    whole_model: bool = False  # whether it can't be confined to a stack or a layer
    asks: str = ""  # what the checkpoint asks for instead, as a format of `config`
    option: Callable[[Any], str] = lambda _: ""  # the key of config.json that it misreads, if any

    def __call__(self, value: Any = None, place: str | None = None, **scope: str) -> "Fault":
        return Fault(self, value, next(iter(self.places)) if place is None else place, **scope)

    def places_among(self, names: Collection[str]) -> list[str]:
        """Those that a model with these names has."""
        return [place for place in self.places if any(map(re.compile(place).search, names))]

    def faults(self, config: Any, names: Collection[str]) -> list["Fault"]:
        """With each value and in each place that is worth screening."""
        if not self.applies(config):
            return []
        values = self.fit_range.typical if self.fit_range else self.values(config)
        return [self(value, place) for value in values for place in self.places_among(names)]


@dataclass(frozen=True)
class Fault(Guess):
    """A cause with a value, in one place."""

    cause: ModelCause
    place: str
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
        pattern = re.compile(f"{scope}.*(?:{self.place})")
        return self.cause.body(model, lambda name: bool(pattern.match(name)), self.value)

    def words(self, config: Any) -> str:
        cause, stack = self.cause, self.stack and f"the {self.stack}"
        where = " of ".join(filter(None, (cause.places[self.place], LAYERS.get(self.layer), stack)))
        words = cause.said(self.value, where=where and f" in {where}", config=config)
        words = instead(words, cause.asks.format(config=config))
        return f"{words} (see `{key}`)" if (key := cause.option(config)) else words


FaultSet = tuple[Fault, ...]


def instead(words: str, asked: str) -> str:
    """Only the reference knows what its checkpoint asks for."""
    return f"{words}; the checkpoint asks for {asked}" if asked else words


CAUSES: list[ModelCause] = []


def cause(
    id: str, words: str | Callable[[Any], str], *parts: Part, **details: Any
) -> Callable[[Alter | None], ModelCause]:
    """Enter the decorated body. A cause that no part is named for may be in any."""

    def enter(body: Alter | None) -> ModelCause:
        CAUSES.append(ModelCause(id, words, body, parts=parts, **details))
        return CAUSES[-1]

    return enter


def not_in_the_reference(id: str, words: Any, *parts: Part, **details: Any) -> ModelCause:
    """Its models can't have this mistake, so only transformers has a body for it."""
    return cause(id, words, *parts, **details)(None)
