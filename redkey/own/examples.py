"""The user's plain `@given`, made to follow the run's seed and profile.

Hypothesis has no public hook for this. The names that are patched here are private: a check of an
own claim fails with an error if one disappears, and so do our tests.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any
from unittest import SkipTest, mock

import hypothesis
import numpy as np
from hypothesis import Phase, configuration, core
from hypothesis._settings import local_settings
from hypothesis.errors import UnsatisfiedAssumption

from redkey_properties import frameworks
from redkey_properties.engine.drawing import isolated_hypothesis
from redkey_properties.engine.trial import Trial

# By profile. The default is half of Hypothesis's, as a real model takes a second for each.
_EXAMPLES = (10, 50, 500)


@dataclass
class Examples:
    """What the `@given` functions of one claim did."""

    trial: Trial[Any]
    rng: np.random.Generator  # the claim's
    restart_clock: Callable[[], None]
    held: int = 0
    failure: BaseException | None = None  # the latest that an example raised
    uncalled: list[Callable[..., Any]] = field(default_factory=list)

    @contextmanager
    def running(self) -> Iterator[None]:
        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),  # not the profile of the user's own tests
            max_examples=self.trial.effort(*_EXAMPLES),
            phases=[Phase.explicit, Phase.generate, Phase.target, Phase.shrink],
            print_blob=False,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),  # some depend on timing
            verbosity=hypothesis.Verbosity.normal,  # a quiet one would not show its example
        )
        handle, execution = core.HypothesisHandle, core.StateForActualGivenExecution
        define, start = handle.__init__, execution.__init__

        def on_definition(new: Any, test: Any, *rest: Any) -> None:
            self.uncalled.append(test)
            define(new, test, *rest)

        def on_call(
            new: Any, stuff: Any, test: Any, own: Any, random: Any, given: Any, **rest: Any
        ) -> None:
            self.uncalled = [other for other in self.uncalled if other is not test]
            has_settings = hasattr(given, "_hypothesis_internal_settings_applied")
            own = hypothesis.settings(
                own if has_settings else settings, database=None, deadline=None
            )
            if given._hypothesis_internal_use_seed is None:
                random = Random(self._next_seed())
            start(new, stuff, self._seeded(test), own, random, given, **rest)

        with (
            isolated_hypothesis(),
            local_settings(settings),
            TemporaryDirectory(prefix="redkey-") as home,  # `st.text()` saves its tables there
            mock.patch.object(configuration, "__hypothesis_home_directory", Path(home)),
            mock.patch.object(handle, "__init__", on_definition),
            mock.patch.object(execution, "__init__", on_call),
        ):
            yield

    def _seeded(self, test: Callable[..., Any]) -> Callable[..., Any]:
        """Each example gets other random numbers; after a failure the same, so that it shrinks."""
        seed, shrinking = 0, False

        @functools.wraps(test)
        def example(*arguments: Any, **keywords: Any) -> Any:
            nonlocal seed, shrinking
            self.restart_clock()
            seed = seed if shrinking else self._next_seed()
            self.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
            try:
                with frameworks.seeded(seed):
                    returned = test(*arguments, **keywords)
            except (UnsatisfiedAssumption, SkipTest):
                raise
            except core.failure_exceptions_to_catch() as error:
                self.failure, shrinking = error, True
                raise
            self.held += 1
            return returned

        return example

    def _next_seed(self) -> int:
        return int(self.trial.rng.integers(2**63))
