"""Naming the cause of a failure, and only one that reproduces what the subject did."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from redkey_properties.engine.findings import Finding

_BUDGET = 200  # causes, each with one value


@dataclass(frozen=True, eq=False)
class Cause:
    """A known kind of mistake."""

    id: str  # such as "mask.diagonal"
    words: str  # may name its {value}
    body: Any  # what the kind's oracle does with this mistake in it
    values: Callable[[Any], Iterable[Any]] = lambda evidence: [None]


def diagnose(
    failure: Finding,
    causes: Iterable[Cause],
    evidence: Any,
    reproduces: Callable[[Cause, Any], bool] | None = None,
    budget: int = _BUDGET,
) -> Finding:
    """The failure, with the first cause that reproduces the evidence, if any does.

    By default a body is given the evidence and a value, and says so itself.
    """
    reproduces = reproduces or (lambda cause, value: cause.body(evidence, value))
    candidates = ((cause, value) for cause in causes for value in cause.values(evidence))
    for cause, value in islice(candidates, budget):
        if reproduces(cause, value):
            return because(failure, cause, value)
    return failure


def because(failure: Finding, cause: Cause, value: Any = None) -> Finding:
    named = failure.plus(note=f"Likely cause: {cause.words.format(value=value)}.")
    return replace(named, causes=(*failure.causes, cause.id))
