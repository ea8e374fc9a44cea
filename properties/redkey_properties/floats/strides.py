"""Arrays that do not lie in memory row after row, as a model's often do not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.frameworks import namespace
from redkey_spec.inputs import Floats


class Layout(NamedTuple):
    words: str  # read on from an argument's name
    rank: int  # the fewest axes that it needs
    stored: Callable[[Floats], Floats]  # the array of which it is a view
    view: Callable[[Any, tuple[int, ...]], Any]  # of that, in NumPy or torch, with this shape


def _swapped(words: str, one: int, other: int) -> Layout:
    return Layout(
        words, -one, lambda x: x.swapaxes(one, other), lambda x, _: x.swapaxes(one, other)
    )


CONTIGUOUS = Layout("contiguous", 0, lambda x: x, lambda x, _: x)
# What lies between the values is of their kind, so that a kernel which reads it does not crash.
STRIDED = (
    Layout(
        "sliced from a wider array",
        1,
        lambda x: np.concatenate([np.flip(x), x, np.flip(x)], axis=-1),
        lambda x, shape: x[..., shape[-1] : 2 * shape[-1]],
    ),
    Layout(
        "with a step of 2",
        1,
        lambda x: np.stack([x, np.flip(x)], axis=-1).reshape(*x.shape[:-1], -1),
        lambda x, _: x[..., ::2],
    ),
    _swapped("transposed", -2, -1),
    _swapped("with two outer axes swapped", -3, -2),
)
# As the gradient that `output.sum()` sends back.
EXPANDED = Layout(
    "expanded from one number",
    1,
    lambda x: x.reshape(-1)[:1],
    lambda x, shape: namespace(x).broadcast_to(x, shape),
)


def read_as_contiguous(array: Floats, layout: Layout) -> Floats:
    """What a kernel reads that starts at the right address, and ignores the strides."""
    if array.ndim < layout.rank or layout is EXPANDED:  # which has too little memory to read
        return array
    view = layout.view(np.array(layout.stored(array), order="C"), array.shape)
    return np.lib.stride_tricks.as_strided(view, strides=np.empty_like(view, order="C").strides)
