"""Hypothesis as a seeded search, unaffected by the program around the check."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar
from unittest import mock

import hypothesis
import numpy as np
from hypothesis.errors import FlakyFailure, Unsatisfiable
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants
from hypothesis.strategies import SearchStrategy

from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.trial import Trial

T = TypeVar("T")

_CONSTANTS: dict[Any, Any] = {}  # Hypothesis's own, by the range that is drawn from


class _Falsified(Exception):
    pass


class _Enough(BaseException):  # not an Exception, so that Hypothesis lets it through
    pass


def falsify(
    trial: Trial[Any],
    cases: SearchStrategy[T],
    test: Callable[[T], Finding | None],
    examples: int,
    shrinks: int = 200,
    until: Callable[[], bool] = lambda: False,
    skip_simplest: bool = False,
) -> tuple[T, Finding] | None:
    """The smallest case found for which `test` returns a finding or stops, with that finding.

    Hypothesis tries its simplest case, and draws `examples` more, or stops once `until` is true.
    Where calls are costly, `skip_simplest`: it says little.

    A subject may be random, so the finding is the one that was seen; it need not recur.
    """

    def finding_of(case: T) -> Finding | None:
        try:
            return test(case)
        except Stop as stop:
            return stop.finding

    smallest: tuple[T, Finding] | None = None
    seed = hypothesis.seed(int(trial.rng.integers(2**63)))
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),  # not the profile of the user's own tests
        max_examples=examples + 1,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )

    def holds(case: T) -> None:
        nonlocal smallest, shrinks, skip_simplest
        if skip_simplest:
            skip_simplest = False
            return
        shrinks -= smallest is not None
        if shrinks < 0 or (smallest is None and until()):
            raise _Enough
        # Hypothesis resets these for each example, which would make a masker repeat its draws.
        random.seed(int(trial.rng.integers(2**63)))
        np.random.seed(trial.rng.integers(2**32))
        if finding := finding_of(case):
            smallest = case, finding
            raise _Falsified

    with without_local_constants(), suppress(_Falsified, _Enough, FlakyFailure, Unsatisfiable):
        seed(settings(_given(cases)(holds)))()
    return smallest


def _given(cases: SearchStrategy[Any]) -> Any:
    """A check may run inside the user's own Hypothesis test, whose thread refuses another."""
    if not hypothesis.currently_in_test_context():
        return hypothesis.given(cases)
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(lambda: hypothesis.given(cases)).result()


def without_local_constants() -> AbstractContextManager[Any]:
    """A seed must mean the same everywhere, and leave nothing behind.

    Hypothesis mixes in constants from whichever of the user's modules are loaded, and caches them
    in the working folder. It has no setting for that, and even another backend would shrink with
    them. These two names are private: without them a user's run goes on, and our tests fail.
    """
    return mock.patch.multiple(
        providers, create=True, _get_local_constants=Constants, CONSTANTS_CACHE=_CONSTANTS
    )
