"""Naming the cause of a failure, and only one that reproduces what the subject did."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

from redkey_properties.engine.findings import Finding

_BUDGET = 200  # runs of the oracle


class FitRange(NamedTuple):
    """A value that is fitted: a few settings to screen with, and many to start the fit from."""

    typical: Sequence[float]
    grid: Sequence[float]


@dataclass(frozen=True, eq=False)
class Cause:
    """A known kind of mistake."""

    id: str  # such as "mask.diagonal"
    words: str | Callable[[Any], str]  # they may name its {value}, or be a function of it
    body: Any  # what the kind's oracle does with this mistake in it
    values: Callable[[Any], Iterable[Any]] = lambda evidence: [None]
    fit_range: FitRange | None = None  # in place of `values`, for a `Fitting`
    parts: Collection[str] = ()  # of the subject, in which it may be; none means any

    def may_be_in(self, parts: Collection[str]) -> bool:
        return not parts or not self.parts or not {*parts}.isdisjoint(self.parts)

    def said(self, value: Any = None, **names: Any) -> str:
        words = self.words if isinstance(self.words, str) else self.words(value)
        return words.format(value=value, **names)


@dataclass(frozen=True)
class Guess:
    """A cause with a value."""

    cause: Cause
    value: Any


class OutOfRuns(Exception):
    pass


class Inquiry(ABC):
    """A way to search for the causes of one failure."""

    def __init__(self) -> None:
        # What reproduces the subject, the best first. Each is a guess, or a pair of them.
        self.found: list[tuple[Any, ...]] = []
        self.runs, self.budget = 0, inf
        self.cut_short = False  # by its budget

    def spend(self) -> None:
        """Before each run of the oracle."""
        if self.runs >= self.budget:
            self.cut_short = True
            raise OutOfRuns
        self.runs += 1

    @abstractmethod
    def search(self, causes: Iterable[Cause]) -> None:
        """Until something is `found`."""

    @abstractmethod
    def named_in(self, failure: Finding) -> Finding:
        """With what was found."""


class _InOrder(Inquiry):
    """Each value of each cause takes one run."""

    def __init__(self, evidence: Any, reproduces: Callable[[Cause, Any], bool]) -> None:
        super().__init__()
        self._evidence, self._reproduces = evidence, reproduces

    def search(self, causes: Iterable[Cause]) -> None:
        for cause in causes:
            for value in cause.values(self._evidence):
                self.spend()
                if self._reproduces(cause, value):
                    self.found = [(Guess(cause, value),)]
                    return

    def named_in(self, failure: Finding) -> Finding:
        (guess,) = self.found[0]
        return because(failure, guess.cause, guess.value)


def diagnose(
    failure: Finding,
    causes: Iterable[Cause],
    evidence: Any,
    reproduces: Callable[[Cause, Any], bool] | None = None,
    budget: int = _BUDGET,
    parts: Collection[str] = (),
) -> Finding:
    """The failure, with the cause that reproduces the evidence, if `budget` runs find one.

    With `parts`, only causes that may be in one of those are tried. They are tried in order, and by
    default a body is given the evidence and a value, and says itself whether it reproduces that.
    Evidence that is an `Inquiry`, such as a `Fitting`, searches in its own way.
    """
    reproduces = reproduces or (lambda cause, value: cause.body(evidence, value))
    inquiry = evidence if isinstance(evidence, Inquiry) else _InOrder(evidence, reproduces)
    inquiry.budget = inquiry.runs + budget
    with suppress(OutOfRuns):
        inquiry.search(cause for cause in causes if cause.may_be_in(parts))
    inquiry.budget = inf
    return inquiry.named_in(failure) if inquiry.found else failure


def because(failure: Finding, cause: Cause, value: Any = None) -> Finding:
    named = failure.plus(note=f"Likely cause: {cause.said(value)}.")
    return replace(named, causes=(*failure.causes, cause.id))
