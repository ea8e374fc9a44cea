"""Any function of arrays, held against a plain one, as a subject."""

import re
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import NamedTuple

from redkey_properties.subjects.base import Call, Function, is_whole
from redkey_properties.subjects.kernel import KernelSubject
from redkey_spec.errors import suggest

UPSTREAM = "the upstream gradient"  # stands beside the arguments' names
_AXIS = re.compile(r"([1-9]\d*)|(?:([1-9]\d*)\*)?([^\W\d]\w*)")
_EXAMPLE = '{"x": "rows width", "labels": "rows < width"}'


class Axis(NamedTuple):
    """Such as `width`, `2*half` or `3`, which has no name."""

    times: int
    name: str

    def size(self, sizes: Mapping[str, int]) -> int:
        return self.times * (sizes[self.name] if self.name else 1)


class Argument(NamedTuple):
    axes: tuple[Axis, ...]
    bound: Axis | None  # of an argument of integers

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(axis.size(sizes) for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Operation(KernelSubject):
    """`function(*arrays)` returns an array, or several, as the plain function `against` does.

    `shapes` names each argument's axes, in order: `{"x": "rows width", "labels": "rows < width"}`.
    """

    function: Function
    _: KW_ONLY
    shapes: Mapping[str, str]
    against: "Function | Operation | None" = None  # must work in float64 and in `precision`
    sizes: Mapping[str, Collection[int]] = field(default_factory=dict)  # the only ones of an axis
    gradients: bool | Collection[str] = False  # of every argument of floats, or of these
    backward: Function | None = None  # or those gradients, from the arguments and the output's

    def __post_init__(self) -> None:
        self.require(
            isinstance(self.shapes, Mapping) and bool(self.shapes),
            f"shapes must name each argument's axes, such as {_EXAMPLE}, not {self.shapes!r:.60}.",
        )
        self.require(bool(self.floats), "shapes has no argument of floats.")
        super().__post_init__()
        self._require_sizes()
        self._require_gradients()
        if isinstance(self.against, Operation):
            self.require(
                len(self.against.shapes) == len(self.shapes),
                "against is an Operation with another number of arguments.",
            )

    @property
    def CALLS(self) -> dict[str, Call]:  # type: ignore[override]
        call = Call(tuple(self.shapes))
        calls = {"function": call, "backward": Call((*call.given, "gradient"))}
        return calls if isinstance(self.against, Operation) else calls | {"against": call}

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        return {name: self._parsed(name, text) for name, text in self.shapes.items()}

    @cached_property
    def axes(self) -> list[str]:
        """Their names, with those of the bounds."""
        each = (axis for it in self.arguments.values() for axis in (*it.axes, it.bound))
        return list(dict.fromkeys(axis.name for axis in each if axis and axis.name))

    @cached_property
    def floats(self) -> list[str]:
        return [name for name, argument in self.arguments.items() if not argument.bound]

    @cached_property
    def integers(self) -> list[str]:
        return [name for name, argument in self.arguments.items() if argument.bound]

    @cached_property
    def learned(self) -> list[str]:
        """The arguments whose gradients are checked."""
        if isinstance(self.gradients, Collection):
            return [name for name in self.floats if name in self.gradients]
        return self.floats if self.gradients or self.backward else []

    def _parsed(self, name: str, text: str) -> Argument:
        complaint = f"shapes[{name!r}] can't be {text!r:.60}. Write axes as in {_EXAMPLE}."
        self.require(isinstance(name, str) and isinstance(text, str), complaint)

        def axis(word: str) -> Axis:
            if not (found := _AXIS.fullmatch(word)):
                raise self.refusal(complaint)
            return Axis(int(found[1] or found[2] or 1), found[3] or "")

        axes, is_bounded, bound = re.sub(r"\s*\*\s*", "*", text).partition("<")
        return Argument(tuple(map(axis, axes.split())), axis(bound.strip()) if is_bounded else None)

    def _require_sizes(self) -> None:
        example = 'such as {"width": [64, 128]}'
        self.require(isinstance(self.sizes, Mapping), f"sizes must be a dict, {example}.")
        for axis, given in self.sizes.items():
            advice = suggest(str(axis), self.axes)
            self.require(axis in self.axes, f"sizes has {axis!r}, which is no axis. {advice}")
            sizes = list(given) if isinstance(given, Collection) else []
            self.require(
                bool(sizes) and all(is_whole(size) and size > 0 for size in sizes),
                f"sizes must list each axis's sizes, {example}, not {given!r:.60}.",
            )

    def _require_gradients(self) -> None:
        names = self.gradients
        if not isinstance(names, Collection) or isinstance(names, str):
            wanted = "True, False or a list of arguments"
            self.require(names in (True, False), f"gradients must be {wanted}, not {names!r}.")
            return
        for name in names:
            advice = suggest(str(name), self.floats)
            self.require(
                name in self.floats, f"gradients has {name!r}, no argument of floats. {advice}"
            )
