"""What a rule returns if it is not exact: a relation that must hold, up to noise."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from redkey_spec.inputs import Floats, Mask, ModelInputs


class Same(NamedTuple):
    """Two routes give the same numbers, up to rounding."""

    one: Floats
    other: Floats
    at: Any = ...  # where in a batch's outputs [B,T] they belong


class Different(NamedTuple):
    """Two routes give numbers that differ somewhere, by more than rounding."""

    one: Floats
    other: Floats


class Unmoved(NamedTuple):
    """A change of the inputs moves none of the watched outputs."""

    before: ModelInputs
    after: ModelInputs
    watched: Mask  # [B,T]


class Moved(NamedTuple):
    """A change of the inputs moves the watched outputs, at least for some tokens."""

    before: ModelInputs
    after: ModelInputs
    watched: Mask  # [B,T]
    order: Any = slice(None)  # the slot in which each output is found afterwards


class Share(NamedTuple):
    """Each of the `trials` is a hit with a chance from `least` to `most`.

    A field is one number, or has one for each observation, such as a token or a row.
    """

    name: str
    hits: Any
    least: Any
    most: Any
    trials: Any = 1


# An exact rule of several parts yields each in words, and whether or where in a row it holds.
# Each part assumes the earlier ones, so read only as far as the first that is broken.
Clauses = Iterator[tuple[str, Any]]
