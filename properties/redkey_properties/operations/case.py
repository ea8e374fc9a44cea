"""One input of an operation, and the arrays that are made for it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

import numpy as np

from redkey_properties.floats.rounding import Rounding
from redkey_properties.floats.strides import CONTIGUOUS, EXPANDED, Layout
from redkey_properties.subjects.operation import UPSTREAM, Operation
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats

Inputs = dict[str, Any]  # by argument: float64 or int64. `UPSTREAM` has one for each float output

_LEAD = 20  # of a sure model's logit, which then outweighs all others of any vocabulary


class Contents(Enum):
    """The words read on from the names of the arguments that have them."""

    ORDINARY = ""
    SCALED = "of size {:g}"
    SHIFTED = "near {:g}"
    PEAKED = "as from a model that is sure and right"
    ZERO = "all 0"
    SOME_ZEROS = "with zeros"
    LEVEL = "level in each row"
    TIED = "equal"
    SOME_IGNORED = f"partly {UNSCORED}"
    IGNORED = f"all {UNSCORED}"


# Those with many equal values. Far from 0, rounding makes them.
TIES = Contents.ZERO, Contents.SOME_ZEROS, Contents.LEVEL, Contents.TIED, Contents.SHIFTED


@dataclass(frozen=True)
class OperationCase:
    shape: tuple[tuple[str, int], ...]  # each axis with its size
    backward: bool = False  # whether gradients are taken
    of: tuple[str, ...] = ()  # the arguments that have these contents, or this layout
    contents: Contents = Contents.ORDINARY
    size: float = 1
    layout: Layout = CONTIGUOUS
    seed: int = 0

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.shape)

    @property
    def ordinary(self) -> Self:
        return type(self)(self.shape, self.backward, seed=self.seed)

    def resized(self, sizes: dict[str, int]) -> Self:
        return replace(self, shape=tuple((self.sizes | sizes).items()))

    def described(self, subject: Operation) -> str:
        parts = [
            f"{name}{list(it.shape(self.sizes))}"
            + (f" < {it.bound.size(self.sizes)}" if it.bound else "")
            for name, it in subject.arguments.items()
        ]
        how = self.contents.value.format(self.size) or self.layout.words
        return ", ".join(parts) + (f" ({' and '.join(self.of)} {how})" if self.of else "")


def build_inputs(
    subject: Operation, case: OperationCase, seed: int, rounded: Rounding, shares: Collection[str]
) -> Inputs:
    """The arguments in `shares` lie between 0 and 1, as a logarithm may need."""
    rng, inputs = np.random.default_rng([seed, case.seed]), Inputs()
    for name, argument in subject.arguments.items():
        shape = argument.shape(case.sizes)
        if argument.bound:
            drawn = _integers(rng, shape, argument.bound.size(case.sizes))
        else:
            drawn = _floats(rng, shape)
            drawn = 0.5 + 0.45 * np.tanh(drawn / 2) if name in shares else drawn
        drawn = np.asarray(_with_contents(drawn, case, inputs) if name in case.of else drawn)
        inputs[name] = drawn if argument.bound else np.asarray(rounded(drawn))
    if case.contents is Contents.PEAKED:
        scores, labels = (inputs[name] for name in case.of)
        is_right = labels[..., None] == np.arange(scores.shape[-1])
        inputs[case.of[0]] = rounded(scores + _LEAD * is_right)
    return inputs


def build_upstream(
    case: OperationCase, seed: int, rounded: Rounding, shapes: Iterable[tuple[int, ...]]
) -> list[Floats]:
    """That of a loss is far from 1, which a backward pass might take for granted."""
    rng, upstream = np.random.default_rng([seed, case.seed, 1]), []
    for shape in shapes:
        drawn = _floats(rng, shape)
        if drawn.size == 1 or case.layout is EXPANDED:
            drawn = np.full(shape, rng.choice([-1, 1]) * rng.uniform(1.5, 3))
        drawn = _with_contents(drawn, case, {}) if UPSTREAM in case.of else drawn
        upstream.append(np.asarray(rounded(np.asarray(drawn))))
    return upstream


def _floats(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    """Each row has a mean and a scale of its own. Wide rows would all have the same."""
    rows = (*shape[:-1], 1) if shape else ()
    mean, scale = rng.uniform(-1, 1, rows), 2 ** rng.uniform(-1, 1, rows)
    return np.asarray(mean + scale * rng.standard_normal(shape, np.float32))


def _integers(rng: np.random.Generator, shape: tuple[int, ...], bound: int) -> Any:
    """The first is the highest that there can be, and the last of several is 0."""
    drawn = rng.integers(bound, size=shape)
    drawn.flat[-1], drawn.flat[0] = 0, bound - 1
    return drawn


def _with_contents(x: Any, case: OperationCase, earlier: Inputs) -> Any:
    index = np.arange(x.size).reshape(x.shape)
    # The last of several rows, and every third value of the others.
    some = (index % 3 == 1) | (index >= max(x.size - x.size // len(np.atleast_1d(x)), 1))
    match case.contents:
        case Contents.SCALED:
            return x * case.size
        case Contents.SHIFTED:
            return x + case.size
        case Contents.ZERO:
            return np.zeros_like(x)
        case Contents.SOME_ZEROS:
            return np.where(some, 0, x)
        case Contents.LEVEL:
            return np.broadcast_to(x[..., :1], x.shape)
        case Contents.TIED:
            return earlier.get(case.of[0], x)
        case Contents.SOME_IGNORED:
            return np.where(some, UNSCORED, x)
        case Contents.IGNORED:
            return np.full_like(x, UNSCORED)
    return x
