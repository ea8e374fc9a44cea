"""Hypothesis as a seeded search for the smallest input that breaks a claim."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from unittest import mock

import hypothesis
import numpy as np
from hypothesis.control import _current_build_context
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.strategies import SearchStrategy

from redkey_properties.findings import Finding, Stop
from redkey_properties.trial import Trial

T = TypeVar("T")


class _Falsified(Exception):
    pass


class _ShrunkEnough(BaseException):  # not an Exception, so that Hypothesis lets it through
    pass


def falsify(
    trial: Trial[Any],
    cases: SearchStrategy[T],
    test: Callable[[T], Finding | None],
    examples: int,
    shrinks: int = 200,
) -> tuple[T, Finding] | None:
    """The smallest case found for which `test` returns a finding or stops, with that finding.

    A subject may be random, so the finding is the one that was seen; it need not recur.
    Draw seeds and shapes rather than arrays: Hypothesis is 60 times slower on those.
    """
    if examples < 2:  # the first example is always the simplest, which says little
        return None
    smallest: tuple[T, Finding] | None = None

    seed = hypothesis.seed(int(trial.rng.integers(2**63)))
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),  # not the profile of the user's own tests
        max_examples=examples,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )

    def holds(case: T) -> None:
        nonlocal smallest, shrinks
        if smallest and (shrinks := shrinks - 1) < 0:
            raise _ShrunkEnough
        # Hypothesis resets these for each example, which would make a masker repeat its draws.
        random.seed(int(trial.rng.integers(2**63)))
        np.random.seed(trial.rng.integers(2**32))
        try:
            finding = test(case)
        except Stop as stop:
            finding = stop.finding
        if finding:
            smallest = case, finding
            raise _Falsified

    # Hypothesis mixes in constants from whichever of the user's modules are loaded, and caches
    # them in the working folder. A seed must mean the same everywhere, and leave nothing behind.
    no_constants = mock.patch.object(
        HypothesisProvider, "_maybe_draw_constant", return_value=None, create=True
    )
    # A check may run inside the user's own Hypothesis test, which would refuse a nested one.
    with (
        no_constants,
        _current_build_context.with_value(None),
        suppress(_Falsified, _ShrunkEnough, hypothesis.errors.FlakyFailure),
    ):
        seed(settings(hypothesis.given(cases)(holds)))()
    return smallest
