"""Lengths and text to send to a data subject."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_spec.inputs import Ids

LONGEST_COMMON = 4096  # longer rows are sent only at the subject's limit itself
_EXTREME = 0.1  # the share of a text that is the two lowest and two highest ids
_SHORT = 16  # tokens, below which an exception may be due to the length


class TakesLengths(Protocol):
    @property
    def shortest(self) -> int: ...

    @property
    def max_length(self) -> int: ...


def nearest_length(subject: TakesLengths, length: int) -> int:
    """The nearest that the subject takes."""
    return min(max(length, subject.shortest), subject.max_length)


def drawn_lengths(subject: TakesLengths, longest: int) -> st.SearchStrategy[int]:
    """Up to `longest`. If the subject takes none so short, up to that many above its shortest."""
    if longest < subject.shortest:
        longest += subject.shortest
    return st.integers(subject.shortest, min(longest, subject.max_length))


@contextmanager
def advice_on_error(length: int, further: str = "") -> Iterator[None]:
    """Around a call with a row of this length: say what to declare, if it is not valid input."""
    try:
        yield
    except Stop as stop:
        short = "If it takes no rows so short, declare min_length." if length < _SHORT else ""
        raise Stop(stop.finding.plus(note=short).plus(note=further)) from None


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
    longest = max(min(longest, LONGEST_COMMON), shortest)
    logs = trial.rng.uniform(np.log(shortest), np.log(longest + 1), count)
    if compiles(trial):
        logs = np.resize(np.quantile(logs, [0.1, 0.4, 0.7, 0.9]), count)
    return [int(length) for length in np.exp(logs).clip(shortest, longest)]


def text(trial: Trial[Any], length: int) -> Ids:
    """Ordinary tokens. The lowest and highest ids, which code mistakes for special, are common."""
    vocabulary, rng = trial.ordinary_ids, trial.rng
    ranks = rng.integers(len(vocabulary), size=length)
    extreme = rng.random(length) < _EXTREME
    ranks[extreme] = ranks[extreme] % 4 - 2
    return vocabulary[ranks]
