"""The lengths of the rows that a collator is sent."""

from typing import Any, Protocol

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.cases import towards_one
from redkey_properties.engine.trial import Trial

_LONGEST_COMMON = 4096  # longer rows are sent only at the subject's limit itself
LONGEST_DRAWN = 32  # the planned cases cover the long rows


class TakesLengths(Protocol):
    @property
    def shortest(self) -> int: ...

    @property
    def max_length(self) -> int: ...


def nearest_length(subject: TakesLengths, length: int) -> int:
    """The nearest that the subject takes."""
    return min(max(length, subject.shortest), subject.max_length)


def drawn_lengths(subject: TakesLengths) -> st.SearchStrategy[int]:
    """Short ones. If the subject takes none so short, then near its shortest."""
    longest = LONGEST_DRAWN + subject.shortest * (subject.shortest > LONGEST_DRAWN)
    return st.integers(subject.shortest, min(longest, subject.max_length))


def shorter_lengths(subject: TakesLengths, length: int) -> list[int]:
    below = subject.shortest - 1
    return [below + each for each in towards_one(length - below)]


def compiles(trial: Trial[Any]) -> bool:
    """JAX compiles every operation anew for each shape, so it is sent few shapes, many times."""
    return bool(trial.subject.arrays == "jax")


def edge_lengths(trial: Trial[Any], shortest: int, longest: int) -> list[int]:
    """Every short length, those around each power of two, and the longest."""
    around = (2**power + step for power in range(5, 13) for step in (-1, 0, 1))
    lengths = {shortest, shortest + 1, longest}
    if not compiles(trial):
        lengths |= {*range(shortest, 34), *around}
    return sorted(length for length in lengths if shortest <= length <= longest)


def spread_lengths(trial: Trial[Any], shortest: int, longest: int, count: int) -> list[int]:
    """Random lengths, about as many in each doubling."""
    shortest = min(shortest, longest)
    longest = max(min(longest, _LONGEST_COMMON), shortest)
    logs = trial.rng.uniform(np.log(shortest), np.log(longest + 1), count)
    if compiles(trial):
        logs = np.resize(np.quantile(logs, [0.1, 0.4, 0.7, 0.9]), count)
    return [int(length) for length in np.exp(logs).clip(shortest, longest)]
