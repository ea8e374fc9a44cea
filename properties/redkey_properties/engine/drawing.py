"""Hypothesis as a seeded search, unaffected by the program around the check."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock

import hypothesis
import numpy as np
from hypothesis.control import _current_build_context
from hypothesis.errors import FlakyFailure, Unsatisfiable
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.strategies import SearchStrategy

from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.trial import Trial

T = TypeVar("T")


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
    explicit: Iterable[T] = (),
    until: Callable[[], bool] = lambda: False,
    skip_simplest: bool = False,
) -> tuple[T, Finding] | None:
    """The smallest case found for which `test` returns a finding or stops, with that finding.

    The `explicit` cases come first, and are not shrunk. They are not `hypothesis.example`s, which
    must be listed in advance: how many are affordable depends on what the earlier ones cost.
    Then Hypothesis tries its simplest case, and draws `examples` more, or `until` that is true.
    Where calls are dear, `skip_simplest`: it says little.

    A subject may be random, so the finding is the one that was seen; it need not recur.
    Draw seeds and shapes rather than arrays: Hypothesis is 60 times slower on those.
    """

    def finding_of(case: T) -> Finding | None:
        try:
            return test(case)
        except Stop as stop:
            return stop.finding

    for case in explicit:
        if finding := finding_of(case):
            return case, finding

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

    with isolated_hypothesis(), suppress(_Falsified, _Enough, FlakyFailure, Unsatisfiable):
        seed(settings(hypothesis.given(cases)(holds)))()
    return smallest


@contextmanager
def isolated_hypothesis() -> Iterator[None]:
    """Hypothesis, unaffected by the program around the check."""
    # Hypothesis mixes in constants from whichever of the user's modules are loaded, and caches
    # them in the working folder. A seed must mean the same everywhere, and leave nothing behind.
    # The name is private: without it a user's run goes on, and one of our tests fails.
    no_constants = mock.patch.object(
        HypothesisProvider, "_maybe_draw_constant", return_value=None, create=True
    )
    # A check may run inside the user's own Hypothesis test, which would refuse a nested one.
    with no_constants, _current_build_context.with_value(None):
        yield
