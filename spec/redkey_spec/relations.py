"""What a rule yields: a relation that must hold. Each kind has one judge, in the engine."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Floats, Mask, ModelInputs

# Bands of positive numbers, by which to group a share: the first few alone, and then doubling.
_LASTS = [1, 2, 3, *(2**power for power in range(2, 32))]
BANDS = ["1", "2", "3", "4", *(f"{last // 2 + 1}-{last}" for last in _LASTS[4:])]


def band(numbers: Any) -> Any:
    """The index in BANDS of each."""
    return np.searchsorted(_LASTS, numbers)


class Exact(NamedTuple):
    """It holds with no allowance: as a whole, or at each position of a row [T] or a batch [B,T]."""

    holds: Any
    # What is wrong if it does not. For a position, it may name a row to give its value there.
    complaint: str = "It does not hold."
    rows: Mapping[str, Any] = MappingProxyType({})  # to show
    figure: Sequence[Evidence] = ()  # expected beside measured, which is shown even if it holds


class Same(NamedTuple):
    """Two routes give the same vectors [..., D], up to rounding. `one` sets the scale."""

    one: Floats
    other: Floats
    between: str = "the two routes"
    at: Any = ...  # where in a batch's outputs [B,T] they belong
    complaint: str = ""  # in place of the usual words. It may name the {place} and the {gap}.
    rounded: Floats | None = None  # what rounding alone makes of `one`, if an oracle can tell


class Different(NamedTuple):
    """Two routes give vectors [..., D] that differ by more than rounding, for some inputs."""

    one: Floats
    other: Floats
    complaint: str


class Unmoved(NamedTuple):
    """A change of the inputs moves none of the watched outputs."""

    before: ModelInputs
    after: ModelInputs
    watched: Mask  # [B,T]
    change: str = ""  # reads on from "Changing"; by default, the tokens that differ


class Moved(NamedTuple):
    """A change of the inputs moves each of the watched outputs, at least for some tokens."""

    before: ModelInputs
    after: ModelInputs
    watched: Mask  # [B,T]
    change: str  # such as "Changing token 3"
    each: bool = True  # or else one output that moves is enough
    # If the change only reorders tokens: the slot in which each output is found afterwards.
    order: Any = None


class Share(NamedTuple):
    """Each of the `trials` is a hit with a chance from `least` to `most`.

    These fields are one number, or have one for each observation, such as a token or a row.
    """

    name: str
    hits: Any
    least: Any
    most: Any
    trials: Any = 1
    # For a claim's main share: the deviation that a sample must be able to show, for a pass.
    needed: float | None = None
    # For one test in each group of the observations: what sets them apart, such as "length", the
    # groups' names, and each observation's group.
    by: str = ""
    groups: Sequence[str] = ("",)
    group: Any = 0

    def grouped(self, by: str, groups: Sequence[str], group: Any) -> "Share":
        """The same observations, as a detail: one test for each group of them."""
        return self._replace(needed=None, by=by, groups=groups, group=group)

    def thinned(self, part: float) -> "Share":
        """The same share, if only this part of its trials are draws of their own."""
        return self._replace(hits=part * np.asarray(self.hits), trials=part * self.trials)

    def clumped(self, size: float) -> "Share":
        """The same share, if its hits come in runs of this mean size.

        Runs of geometric length have 2 * size - 1 times the binomial variance, and Poisson ones
        have less.
        """
        return self.thinned(1 / (2 * size - 1))


Relation = Exact | Same | Different | Unmoved | Moved | Share


def all_hold(relations: Exact | Iterable[Exact]) -> bool:
    """For what asks without judging, such as whether a known failure spoils an input."""
    if not isinstance(relations, Exact):
        return all(map(all_hold, relations))
    if (holds := relations.holds) is True:
        return True
    holds = np.asarray(holds)
    return bool(np.count_nonzero(holds) == holds.size)  # on short rows, far quicker than `all`
