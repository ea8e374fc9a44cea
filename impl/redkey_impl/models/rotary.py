"""Rotary frequencies: the angle, in radians, by which each pair of features turns a position."""

import math

import numpy as np

from redkey_impl.arrays import Array
from redkey_spec.configs.config import Config, RotaryScaling


def frequencies(config: Config) -> Array:
    """[R/2] in float64, where R features of a head are turned. The fastest pair comes first."""
    pairs = config.rotary_width // 2
    plain = float(config.rotary_base) ** (-np.arange(pairs) / pairs)
    scaling = config.rotary_scaling
    if scaling is None:
        return plain
    if scaling.kind == "linear":
        return plain / scaling.factor
    slowed = _llama3(plain, scaling) if scaling.kind == "llama3" else _yarn(config, scaling)
    return slowed * plain / scaling.factor + (1 - slowed) * plain


def _llama3(plain: Array, scaling: RotaryScaling) -> Array:
    """How far each pair is slowed, from 0 to 1: a ramp over the turns that it makes."""
    turns = scaling.original_length * plain / (2 * math.pi)
    return np.interp(turns, (scaling.slow_turns, scaling.fast_turns), (1, 0))


def _yarn(config: Config, scaling: RotaryScaling) -> Array:
    """The same, as a ramp over the pairs, with the ends that YaRN's released code gives it."""
    pairs = config.rotary_width // 2

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(scaling.original_length / (2 * math.pi * turns), config.rotary_base)

    first, last = pair_that_makes(scaling.fast_turns), pair_that_makes(scaling.slow_turns)
    if scaling.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rotary_width - 1)
    return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
