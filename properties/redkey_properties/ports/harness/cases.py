"""Which cases a port gets: designed checkpoints, and batches for Hypothesis to draw."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding, passed
from redkey_properties.engine.trial import Trial
from redkey_properties.ports.checkpoints.checkpoint import LEAST_TOKENS, InputShape
from redkey_properties.ports.harness.caller import PortCaller, PortCase
from redkey_properties.subjects.port import Port

# Shorter rows repeat the same few outputs, too few to measure the noise of rounding.
_SHORTEST_DRAWN = 8


class PortCases(Cases[PortCase]):
    caller: PortCaller
    shrinks = 0  # the simplest checkpoint comes first, and a shorter batch needs more rows

    def __init__(
        self, trial: Trial[Port], through: type[PortCaller] = PortCaller, drawn: bool = False
    ) -> None:
        self.trial, self.caller, self._drawn = trial, through(trial), drawn

    def planned(self, examples: Sequence[PortCase]) -> Iterator[PortCase]:
        """What the port refuses comes last, so that it hides no wrong number."""
        port = self.caller
        port.tried += examples
        refusals = {case: port.refusal(case) for case in examples}
        for case in sorted(examples, key=lambda case: (bool(refusals[case]), case.stepped)):
            if not ((refusal := refusals[case]) and refusal.is_excused):
                yield case

    def strategy(self) -> st.SearchStrategy[PortCase] | None:
        """Batches for the ordinary checkpoint. Each has enough rows for the noise rule."""
        if not self._drawn:
            return None
        ordinary = self.caller.ordinary
        longest = min(ordinary.outline.max_length - 1, LEAST_TOKENS)  # the last is an option
        # A large model's pass is costly, and the rounding of trained weights varies more by input.
        if ordinary.outline.large or ordinary.folder or longest < _SHORTEST_DRAWN:
            return None

        def batch(length: int, source: int, bare: bool) -> PortCase:
            return PortCase(replace(ordinary, name="drawn", shape=InputShape(length, source, bare)))

        lengths = st.integers(_SHORTEST_DRAWN, longest)
        return st.builds(batch, lengths, lengths, st.booleans())

    def draws(self) -> int:
        return self.trial.effort(1, 4, 40)

    def redrawn(self, case: PortCase, turn: int) -> PortCase:
        """Only near ties between experts make the tokens matter."""
        return case._replace(draw=turn) if case.checkpoint.outline.routed else case

    def summary(self, tried: Sequence[PortCase], drawn: int) -> Finding:
        self.caller.tried += tried[len(tried) - drawn :]
        return passed(f"Hypothesis drew {drawn} of the batches." if drawn else "")


def port_cases(**options: Any) -> Callable[[Trial[Port]], PortCases]:
    """For `given`. The options are those of `PortCases`."""
    return partial(PortCases, **options)
