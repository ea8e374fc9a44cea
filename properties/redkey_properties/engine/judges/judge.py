"""What the judges share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from redkey_properties.engine.cases import Describer, Index
from redkey_properties.engine.findings import Finding
from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.precision import Precision
from redkey_spec.relations import Relation
from redkey_spec.results import Verdict

R = TypeVar("R", bound=Relation)
# Gives the same relation on the n-th redraw of its case, from 1. None if that has no such relation.
Again = Callable[[int], R | None]


class Judge(ABC, Generic[R]):
    """It hears the relations of one property, and may learn from the earlier ones."""

    def __init__(self, caller: Describer) -> None:
        self.caller: Any = caller
        self.rounding = 0.0  # the largest difference that was put down to it

    @abstractmethod
    def __call__(self, case: Any, relation: R, again: Again[R]) -> Finding | None:
        """A failure, a doubt, or nothing if the relation holds."""

    def at_first_sight(self, case: Any, relation: R, known: Finding) -> Finding | None:
        """A failure like the `known` one, where other contents would be another case."""
        return None

    def conclude(self, held: Finding) -> Finding:
        """The last word, once every case has held."""
        return replace(held, rounding=max(held.rounding, self.rounding))

    def failure(
        self, case: Any, relation: R, at: Sequence[Index], message: str, *evidence: Evidence
    ) -> Finding:
        shown = (*evidence, *self.caller.show(case, relation, at[0] if at else ()))
        return failure(message, *shown, relation=relation, at=at)


class Runs(Protocol):
    """What the judges of `Unmoved` and `Moved` need of a caller, as they run the model."""

    @property
    def precision(self) -> Precision: ...

    def run_both(self, one: ModelInputs, other: ModelInputs) -> tuple[Floats, Floats]:
        """Outputs [B,T,D] for two inputs of one shape, under the same rounding."""

    def gap(self, one: Floats, other: Floats) -> Floats: ...

    def stillness(self) -> float:
        """How far rounding moves a row at one shape. Most models are exact, and this is 0."""

    def is_faint(self, moved: Floats, reordered: bool) -> Any:
        """Where a movement is too small to show a dependence."""

    def among_other_tokens(self, change: Any, turn: int) -> tuple[ModelInputs, ModelInputs]:
        """The same change, with other tokens in the slots that it leaves alone."""

    def drift(self, inputs: ModelInputs) -> float:
        """How far two calls on these very inputs are apart."""


def failure(message: str, *evidence: Evidence, **details: Any) -> Finding:
    return Finding(Verdict.FAIL, message, evidence=evidence, **details)


def worst(gaps: Floats) -> Index:
    return tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))


def sentence(words: str) -> str:
    return words[:1].upper() + words[1:]
