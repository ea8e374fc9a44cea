"""Lengths and text to send to a data subject."""

from typing import Any

import numpy as np

from redkey_properties.engine.context import ProbeContext
from redkey_spec.inputs import Ids

LONGEST_COMMON = 4096  # longer rows are sent only at the subject's limit itself
_EXTREME = 0.1  # the share of a text that is the two lowest and two highest ids


def compiles(context: ProbeContext[Any]) -> bool:
    """JAX compiles every operation anew for each shape, so it is sent few shapes, many times."""
    return bool(context.subject.arrays == "jax")


def edge_lengths(context: ProbeContext[Any], shortest: int, longest: int) -> list[int]:
    """Every short length, those around each power of two, and the longest."""
    around = (2**power + step for power in range(5, 13) for step in (-1, 0, 1))
    lengths = {shortest, shortest + 1, longest}
    if not compiles(context):
        lengths |= {*range(shortest, 34), *around}
    return sorted(length for length in lengths if shortest <= length <= longest)


def spread_lengths(
    context: ProbeContext[Any], shortest: int, longest: int, count: int
) -> list[int]:
    """Random lengths, about as many in each doubling."""
    longest = min(longest, LONGEST_COMMON)
    shortest = min(shortest, longest)
    logs = context.rng.uniform(np.log(shortest), np.log(longest + 1), count)
    if compiles(context):
        logs = np.resize(np.quantile(logs, [0.1, 0.4, 0.7, 0.9]), count)
    return [int(length) for length in np.exp(logs).clip(shortest, longest)]


def text(context: ProbeContext[Any], length: int) -> Ids:
    """Ordinary tokens. The lowest and highest ids, which code mistakes for special, are common."""
    vocabulary, rng = context.ordinary_ids, context.rng
    ranks = rng.integers(len(vocabulary), size=length)
    extreme = rng.random(length) < _EXTREME
    ranks[extreme] = ranks[extreme] % 4 - 2
    return vocabulary[ranks]
