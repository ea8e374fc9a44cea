"""The user's plain `@given`, made to follow the run's seed and profile.

Hypothesis seeds every registered generator before an example, which tells us that one begins. An
observation then tells how it ended.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import hypothesis
import numpy as np
from hypothesis import Phase, core, settings
from hypothesis.configuration import set_hypothesis_home_dir, storage_directory
from hypothesis.observability import ObservabilityConfig, Observation, TestCaseObservation

from redkey_properties.engine.drawing import without_local_constants
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import seeded_torch

# By profile. The default is half of Hypothesis's, as a real model takes a second for each.
_EXAMPLES = (10, 50, 500)


@dataclass
class Examples:
    """What the `@given` functions of one claim did."""

    trial: Trial[Any]
    rng: np.random.Generator  # the claim's
    restart_clock: Callable[[], None]
    held: int = 0
    failure: TestCaseObservation | None = None  # the latest
    called: set[str] = field(default_factory=set)  # the functions' names
    _seed: int = 0
    _shrinking: bool = False
    _undo: ExitStack = field(default_factory=ExitStack)  # at the claim's end
    _torch: ExitStack = field(default_factory=ExitStack)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._undo as undo, self._torch:
            undo.enter_context(without_local_constants())
            undo.callback(set_hypothesis_home_dir, storage_directory(intent_to_write=False).path)
            home = TemporaryDirectory(prefix="redkey-")  # `st.text()` saves its tables there
            set_hypothesis_home_dir(undo.enter_context(home))
            self._overrule(
                settings.get_profile("default"),  # not the profile of the user's own tests
                max_examples=self.trial.effort(*_EXAMPLES),
                derandomize=False,
                phases=[Phase.explicit, Phase.generate, Phase.target, Phase.shrink],
                print_blob=False,
                report_multiple_bugs=False,
                suppress_health_check=list(hypothesis.HealthCheck),  # some depend on timing
                verbosity=hypothesis.Verbosity.normal,  # a quiet one would not show its example
            )
            undo.enter_context(mock.patch.object(core, "global_force_seed", self._next_seed()))
            undo.enter_context(mock.patch.object(_listener(), "examples", self))
            yield

    def begin(self) -> None:
        """Each example gets other random numbers; after a failure the same, so that it shrinks."""
        self.restart_clock()
        if (own := settings()).deadline or own.observability != _OBSERVED:
            self._overrule(own)
        if not self._shrinking:
            self._seed = self._next_seed()
            vars(core)["global_force_seed"] = self._seed  # for the claim's next function
        self.rng.bit_generator.state = np.random.default_rng(self._seed).bit_generator.state
        random.seed(self._seed)
        np.random.seed(self._seed % 2**32)
        self._torch.close()
        self._torch.enter_context(seeded_torch(self._seed))

    def end(self, example: TestCaseObservation) -> None:
        self.called.add(example.representation.partition("(")[0])
        if example.how_generated.startswith("minimal"):
            self._shrinking = False
        elif example.status == "failed":
            self.failure, self._shrinking = example, True
        else:
            self.held += example.status == "passed"

    def _overrule(self, parent: settings, **changes: Any) -> None:
        """Change the settings that are in force, in place, until the claim ends.

        A profile would reach neither a function that was decorated before the claim ran, nor one
        that is running, and could not be unloaded within a Hypothesis test of the user's.
        """
        ours = settings(parent, database=None, deadline=None, observability=_OBSERVED, **changes)
        self._undo.enter_context(mock.patch.dict(vars(settings.default), vars(ours)))

    def _next_seed(self) -> int:
        return int(self.trial.rng.integers(2**63))


class _Listener:
    """Has the methods of a generator. It stays registered, and is idle outside own claims."""

    examples: Examples | None = None

    def seed(self, _: object) -> None:
        if self.examples:
            self.examples.begin()

    def getstate(self) -> None: ...

    def setstate(self, _: object) -> None: ...


@cache
def _listener() -> _Listener:
    # Hypothesis registers NumPy's generator in its first test, and we must seed that after it has.
    hypothesis.given(hypothesis.strategies.none())(lambda _: None)()
    hypothesis.register_random(_LISTENER)
    return _LISTENER


def _observe(observation: Observation) -> None:
    if _LISTENER.examples and isinstance(observation, TestCaseObservation):
        _LISTENER.examples.end(observation)


_LISTENER = _Listener()
_OBSERVED = ObservabilityConfig(coverage=False, callbacks=(_observe,))
