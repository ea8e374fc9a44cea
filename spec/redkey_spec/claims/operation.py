"""Any function of arrays, beside a plain one that is run in float64.

Each claim from `values` on is their agreement, on inputs of one more kind.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.errors import brief
from redkey_spec.inputs import Floats
from redkey_spec.relations import Exact, Same

Results = Mapping[str, Floats]  # of one call, by names such as "the output", "the gradient of x"

_PLAIN = "The plain function"
_AUTOGRAD = "PyTorch's autograd notes"
_BOTH = ["operation.values", "operation.gradients"]


class Part(NamedTuple):
    """What is compared: one result, or a sum of them on which all subgradients agree."""

    names: tuple[str, ...]
    by_row: bool = False

    def of(self, results: Results) -> Floats:
        first, *others = (results[name] for name in self.names)
        total = np.atleast_1d(sum(others, first))
        return total.mean(axis=-1, keepdims=True) if self.by_row else total

    def __str__(self) -> str:
        return "the row mean of " * self.by_row + " plus ".join(self.names)


class Pair(NamedTuple):
    case: Any
    due: Results  # the plain function's
    found: Results


def _agree(pair: Pair, sums: Sequence[Part] = (), when: str = "") -> Iterator[Exact | Same]:
    """Each `Same` is `at` its case and its part."""
    case, due, found = pair
    for name in due:
        yield Exact(np.isfinite(np.atleast_1d(found[name])), f"{name} is not finite{when}")
    for part in *(Part((name,)) for name in due), *sums:
        complaint = f"{{place}} is off by {{gap:.1e}} of its size{when}"
        yield Same(part.of(due), part.of(found), at=(case, part), complaint=complaint)


def nothing_overwritten(overwritten: Sequence[str], on: str) -> Exact:
    advice = "If that is meant, declare in_place=True."
    return Exact(not overwritten, f"On {on}, it overwrote {' and '.join(overwritten)}. {advice}")


@claim("operation.output", source=_PLAIN)
def output(due: Results, returned: Sequence[Any], on: str) -> Iterator[Exact]:
    """It returns as many arrays as the plain function, of the same shapes and kinds of number."""
    count = f"{len(returned)} array{'s' * (len(returned) != 1)}"
    yield Exact(len(returned) == len(due), f"On {on}, it gave {count} for {', '.join(due)}")
    for (name, expected), found in zip(due.items(), returned, strict=False):
        has_its_shape = isinstance(found, np.ndarray) and found.shape == expected.shape
        are_floats = expected.dtype.kind == "f"
        wanted = f"{'floats' if are_floats else 'integers'} of the shape {list(expected.shape)}"
        yield Exact(
            has_its_shape and (found.dtype.kind == "f") == are_floats,
            f"On {on}, {name} should be {wanted}, but is {brief(found)}"
            + (f" of {found.dtype}" if has_its_shape else ""),
        )


@claim("operation.untouched", source=_AUTOGRAD, rests_on=["operation.output"])
def untouched(overwritten: Sequence[str], on: str) -> Exact:
    """Its inputs come back unchanged, and so does the upstream gradient."""
    return nothing_overwritten(overwritten, on)


@claim("operation.repeatable", source=_PLAIN, rests_on=["operation.output"])
def repeatable(
    case: Any, first: Results, second: Results, interrupted: bool = False
) -> Iterator[Exact | Same]:
    """A second call gives the same outputs and gradients, whatever was asked in between.

    It may be `interrupted` by another, before its outputs are read and its gradients are taken.
    """
    when = " after a later forward call" if interrupted else " in a second call"

    def finite(results: Results) -> Results:  # NaN in the first is for the later claims
        return {name: np.where(np.isfinite(first[name]), results[name], 0) for name in first}

    return _agree(Pair(case, finite(first), finite(second)), when=when)


@claim("operation.values", source=_PLAIN, rests_on=["operation.repeatable"])
def values(pair: Pair) -> Iterator[Exact | Same]:
    """Its outputs are the plain function's, from one row to widths beyond the largest block."""
    return _agree(pair)


@claim("operation.gradients", source=_PLAIN, rests_on=["operation.values"])
def gradients(pair: Pair) -> Iterator[Exact | Same]:
    """Its gradients are the plain function's, for an upstream gradient that differs by row."""
    return _agree(pair)


@claim(
    "operation.strides",
    source=_PLAIN,
    rests_on=_BOTH,
    variants={"refuses_strides": "It refuses some strided inputs, and is right on any it takes."},
)
def strides(pair: Pair) -> Iterator[Exact | Same]:
    """They agree on inputs that are transposed or sliced, and on such an upstream gradient."""
    return _agree(pair)


@claim("operation.extremes", source=_PLAIN, rests_on=_BOTH)
def extremes(pair: Pair) -> Iterator[Exact | Same]:
    """They agree on very large and very small values, and on rows that lie far from zero."""
    return _agree(pair)


@claim("operation.ties", source=_AUTOGRAD, rests_on=_BOTH)
def ties(pair: Pair, sums: Sequence[Part]) -> Iterator[Exact | Same]:
    """They agree on zeros and on exact ties, where any subgradient is right.

    Tied values may share a gradient in any way, but the `sums` of their shares are fixed.
    """
    return _agree(pair, sums)


@claim("operation.ignored", source=_PLAIN, rests_on=_BOTH)
def ignored(pair: Pair) -> Iterator[Exact | Same]:
    """They agree where labels are -100, if the plain function ignores those."""
    return _agree(pair)
