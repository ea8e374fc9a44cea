"""The means to alter a model for the length of one pass."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from redkey_properties.ports.faults import At, Cause, FitRange
from redkey_properties.ports.oracles.hf.blueprint import Setting
from redkey_properties.ports.oracles.hf.parts import Part, weight_of

Undo = AbstractContextManager[Any]
Change = Callable[[Part, Any, Sequence[Part]], Undo]  # (part, value, all parts of the model)
Places = Callable[[Sequence[Part]], dict[str, str]]  # patterns of some parts, and words for them


class _Edit(NamedTuple):
    cause: "PartCause"
    at: At
    value: Any


@dataclass(frozen=True)
class Alteration:
    """What faults make of a model: it is built with other settings, and its parts are edited."""

    settings: tuple[Setting, ...] = ()
    edits: tuple[_Edit, ...] = ()

    def enter(self, parts: Sequence[Part], undo: ExitStack) -> None:
        for cause, at, value in self.edits:
            for part in parts:
                if cause.fits(part) and at(part.name):
                    undo.enter_context(cause.change(part, value, parts))


def each_part(parts: Sequence[Part]) -> dict[str, str]:
    return {part.pattern: f"`{part.label}`" for part in parts}


def all_or_each(parts: Sequence[Part]) -> dict[str, str]:
    each = each_part(parts)
    return {"": ""} | (each if len(each) > 1 else {})


@dataclass(frozen=True)
class PartCause:
    """A cause in the parts that it `fits`. Its places are known once there is a model."""

    change: Change
    words: str | Callable[[Any], str]
    fits: Callable[[Part], object]
    places: Places = all_or_each
    choices: Callable[[Sequence[Part]], Iterable[Any]] = lambda _: [None]
    fit_range: FitRange | None = None

    def among(self, parts: Sequence[Part]) -> Cause | None:
        if not (fitting := list(filter(self.fits, parts))):
            return None

        def alter(model: Alteration, at: At, value: Any) -> Alteration:
            return replace(model, edits=(*model.edits, _Edit(self, at, value)))

        choices = list(dict.fromkeys(self.choices(fitting)))
        return Cause(alter, self.words, self.places(fitting), lambda _: choices, self.fit_range)


def cause(words: str | Callable[[Any], str], **details: Any) -> Callable[[Change], PartCause]:
    return lambda change: PartCause(change, words, **details)


@contextmanager
def replaced(owner: MutableMapping[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    before = {key: owner[key] for key in changes if key in owner}
    owner.update(changes)
    try:
        yield
    finally:
        for key in changes.keys() - before.keys():
            del owner[key]
        owner.update(before)


def around(part: Part, change: Callable[..., Any]) -> Undo:
    """The part computes `change(plain forward, *arguments)`."""
    return replaced(vars(part.module), {"forward": partial(change, part.module.forward)})


def after(part: Part, change: Callable[[Any], Any]) -> Undo:
    return around(part, lambda plain, *args, **kwargs: change(plain(*args, **kwargs)))


def in_weights(part: Part, change: Callable[[Any], Any], *names: str) -> Undo:
    """Those of these weights that the part has. The change must make a new tensor."""
    weights = {name: weight_of(part, name) for name in names}
    changed = {name: change(weight) for name, weight in weights.items() if weight is not None}
    return replaced(vars(part.module), changed)  # an attribute comes before a parameter
