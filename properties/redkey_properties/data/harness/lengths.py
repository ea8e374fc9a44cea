"""The lengths of the rows that a collator is sent."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.cases import towards_one
from redkey_properties.engine.trial import Trial

_LONGEST_COMMON = 4096  # longer rows are sent only at the subject's limit itself
LONGEST_DRAWN = 32  # the planned cases cover the long rows


def compiles(trial: Trial[Any]) -> bool:
    """JAX compiles every operation anew for each shape, so it is sent few shapes, many times."""
    return bool(trial.subject.arrays == "jax")


class RowLengths:
    """Those that the subject takes."""

    def __init__(self, trial: Trial[Any]) -> None:
        self._trial = trial
        self.shortest: int = trial.subject.shortest
        self.longest: int = trial.subject.max_length

    def nearest(self, length: int) -> int:
        return min(max(length, self.shortest), self.longest)

    def drawn(self) -> st.SearchStrategy[int]:
        """Short ones. If the subject takes none so short, then near its shortest."""
        longest = LONGEST_DRAWN + self.shortest * (self.shortest > LONGEST_DRAWN)
        return st.integers(self.shortest, self.nearest(longest))

    def shorter(self, length: int) -> list[int]:
        below = self.shortest - 1
        return [below + each for each in towards_one(length - below)]

    def edges(self) -> list[int]:
        """Every short length, those around each power of two, and the longest."""
        around = (2**power + step for power in range(5, 13) for step in (-1, 0, 1))
        lengths = {self.shortest, self.shortest + 1, self.longest}
        if not compiles(self._trial):
            lengths |= {*range(34), *around}
        return sorted(length for length in lengths if self.nearest(length) == length)

    def spread(self, count: int, shortest: int = 1, longest: int = _LONGEST_COMMON) -> list[int]:
        """Random lengths, about as many in each doubling."""
        shortest = self.nearest(shortest)
        longest = max(self.nearest(longest), shortest)
        logs = self._trial.rng.uniform(np.log(shortest), np.log(longest + 1), count)
        if compiles(self._trial):
            logs = np.resize(np.quantile(logs, [0.1, 0.4, 0.7, 0.9]), count)
        return [int(length) for length in np.exp(logs).clip(shortest, longest)]
