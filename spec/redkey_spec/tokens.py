"""What the rules about training data ask of rows of ids."""

from collections.abc import Sequence

import numpy as np

from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask


def in_vocabulary(ids: Ids, vocab_size: int | None, ignore_label: int | None = None) -> Mask:
    """Where there is an id of the vocabulary or, among labels, the one that means unscored."""
    known = (ids >= 0) & (ids < (vocab_size or np.inf))
    return known if ignore_label is None else known | (ids == ignore_label)


def matches(one: Ids | Sequence[int], other: Ids | Sequence[int]) -> Mask:
    """Where two rows agree. Beyond the end of the shorter, they do not."""
    shared, agree = min(len(one), len(other)), np.zeros(max(len(one), len(other)), bool)
    agree[:shared] = np.equal(one[:shared], other[:shared])
    return agree


def ahead(rows: Ids, steps: int, width: int) -> Ids:
    """[B,width]: in each column, what `rows` has `steps` further on; UNSCORED beyond its ends."""
    moved, first = np.full((len(rows), width), UNSCORED), max(-steps, 0)
    part = rows[:, max(steps, 0) : width + steps]
    moved[:, first : first + part.shape[1]] = part
    return moved
