"""Which of a model's tensors are which of its original's. Their values tell, not their names."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from redkey_properties.frameworks import to_numpy
from redkey_properties.inside.watching import Spot, Trace
from redkey_spec.inputs import Floats

_ALIKE = 0.8  # the most that a match may be off, over its size; unrelated tensors are off by 1
# Early tokens are the least spoilt by a fault. The first is left out, as it may dwarf the others.
_TOKENS, _COLUMNS = slice(1, 13), 512


def matches(ours: Trace, theirs: Trace) -> dict[Spot, Spot]:
    """Those that are each other's nearest, in the order of ours. Some may only look alike."""
    found: dict[Spot, Spot] = {}
    their_groups = _by_shape(theirs)
    for shape, spots in _by_shape(ours).items():
        if others := their_groups.get(shape):
            gaps = _gaps(_sketches(ours, spots), _sketches(theirs, others))  # [ours,theirs]
            for one, other in enumerate(gaps.argmin(axis=1)):
                if gaps[:, other].argmin() == one and gaps[one, other] < _ALIKE:
                    found[spots[one]] = others[other]
    return {spot: found[spot] for spot in ours.values if spot in found}


def with_neighbours(matched: dict[Spot, Spot], ours: Trace, theirs: Trace) -> dict[Spot, Spot]:
    """A tensor that is grossly wrong has no match by value, but may have one by its place.

    That is where both make tensors of the same shapes, in the same order, between two matches.
    """
    mine, others = list(ours.values), list(theirs.values)
    places = [(mine.index(one), others.index(other)) for one, other in matched.items()]
    found = dict(matched)
    for (a, b), (c, d) in pairwise([(-1, -1), *places, (len(mine), len(others))]):
        some = mine[a + 1 : c]
        more = [spot for spot in others[b + 1 : d] if spot not in matched.values()]
        if [ours.values[p].shape for p in some] == [theirs.values[p].shape for p in more]:
            found |= zip(some, more, strict=True)
    return {spot: found[spot] for spot in mine if spot in found}


def _by_shape(trace: Trace) -> dict[tuple[int, int], list[Spot]]:
    groups = defaultdict(list)
    for spot, values in trace.values.items():
        groups[trace.lengths[spot], values.shape[1]].append(spot)
    return groups


def _sketches(trace: Trace, spots: list[Spot]) -> Floats:
    """[spots,entries]"""
    step = -(-trace.values[spots[0]].shape[1] // _COLUMNS)
    parts = [to_numpy(trace.values[spot][_TOKENS, ::step]).ravel() for spot in spots]
    return np.nan_to_num(np.array(parts, np.float64), posinf=0, neginf=0)


def _gaps(ours: Floats, theirs: Floats) -> Floats:
    one, other = (ours**2).sum(axis=1)[:, None], (theirs**2).sum(axis=1)
    squares = (one + other - 2 * ours @ theirs.T).clip(0) / np.maximum(one, other)
    return np.where(np.isnan(squares), np.inf, np.sqrt(squares))
