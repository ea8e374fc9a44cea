"""Faults in the scale, the heads, the mask and the rotary positions of attention."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
import torch

from redkey_properties.ports.faults import FitRange
from redkey_properties.ports.oracles.hf.arithmetic import PRODUCTS
from redkey_properties.ports.oracles.hf.causes.cause import Undo, around, cause, replaced
from redkey_properties.ports.oracles.hf.parts import Part, is_attention

Factors = Callable[[Any, Any], tuple[Any, Any]]


class _Products(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Changes the factors of the products before a softmax, and of those after it."""

    def __init__(self, in_scores: Factors, in_values: Factors) -> None:
        super().__init__()
        self.change, self.in_values = in_scores, in_values

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "softmax":
            self.change = self.in_values
        elif name in PRODUCTS:
            named = [kwargs.pop(key) for key in ("batch1", "batch2") if key in kwargs]
            operands: list[Any] = [*args, *named]
            *rest, left, right = operands
            if right.dim() > 2 and left.shape[-1] > 1:  # neither a weight nor rotary angles
                left, right = self.change(left, right)
            args = *rest, left, right
        return function(*args, **kwargs)


def _in_products(part: Part, in_scores: Factors, in_values: Factors = lambda *both: both) -> Undo:
    """Scores are queries [B,H,T,W] by keys [B,H,W,S]; then come weights by values [B,H,S,W]."""

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        with _Products(in_scores, in_values):
            return plain(*args, **kwargs)

    return around(part, forward)


# Each rule's value, from the shape of the queries.
_SCALES: dict[str, Callable[[int, int], float]] = {
    "1 (no scaling)": lambda heads, head_width: 1.0,
    "1/sqrt(head width)": lambda heads, head_width: head_width**-0.5,
    "1/sqrt(width)": lambda heads, head_width: (heads * head_width) ** -0.5,
    "1/(head width)": lambda heads, head_width: 1 / head_width,
}


@cause(
    "the attention scale is {value}{where}",
    fits=lambda part: is_attention(part) and hasattr(part.module, "scaling"),
    choices=lambda _: _SCALES,
)
def scale_rule(part: Part, rule: str, _: Sequence[Part]) -> Undo:
    def rescaled(queries: Any, keys: Any) -> tuple[Any, Any]:
        return queries * (_SCALES[rule](*queries.shape[1::2]) / part.module.scaling), keys

    return _in_products(part, rescaled)


@cause(
    "the attention scale is {value:g} times what it should be{where}",
    fits=is_attention,
    fit_range=FitRange([0.1, 0.7], np.geomspace(1 / 16, 8, 8).tolist()),
)
def scale_factor(part: Part, factor: float, _: Sequence[Part]) -> Undo:
    return _in_products(part, lambda queries, keys: (queries * factor, keys))


@cause(
    "heads are mapped to the wrong keys and values{where}: head h reads group h % groups, and "
    "should read h // (heads / groups)",
    fits=lambda part: is_attention(part) and getattr(part.module, "num_key_value_groups", 1) > 1,
)
def tiled_groups(part: Part, _: None, __: Sequence[Part]) -> Undo:
    repeats = part.module.num_key_value_groups

    def tiled(left: Any, repeated: Any) -> tuple[Any, Any]:
        return left, repeated[:, ::repeats].repeat(1, repeats, 1, 1)

    return _in_products(part, tiled, tiled)


@cause("the attention mask is not applied{where}", fits=is_attention)
def no_mask(part: Part, _: None, __: Sequence[Part]) -> Undo:
    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        masks = {key: None for key in ("attention_mask", "mask") if key in kwargs}
        return plain(*args, **kwargs | masks)

    return around(part, forward)


@cache
def _rotations(module: str) -> list[str]:
    """The functions of a modeling file that rotate queries and keys."""
    return list(filter(re.compile(r"_?apply_rotary(?!.*vision)").match, vars(sys.modules[module])))


def _rotates(part: Part) -> bool:
    return is_attention(part) and bool(_rotations(type(part.module).__module__))


def _in_rotations(part: Part, change: Callable[..., Any]) -> Undo:
    """`change(rotate, x, role)` gives the rotated queries or keys, [..., W]."""
    file = type(part.module).__module__
    functions = vars(sys.modules[file])

    def rotation(plain: Any, calls: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(plain(*args, **kwargs), tuple):  # it is called for each in turn
            role = ("queries", "keys")[next(calls) % 2]
            return change(lambda x: plain(x, *args[1:], **kwargs), args[0], role)
        queries, keys, *rest = args
        return (
            change(lambda x: plain(x, keys, *rest, **kwargs)[0], queries, "queries"),
            change(lambda x: plain(queries, x, *rest, **kwargs)[1], keys, "keys"),
        )

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        changed = {name: partial(rotation, functions[name], count()) for name in _rotations(file)}
        with replaced(functions, changed):
            return plain(*args, **kwargs)

    return around(part, forward)


_UNROTATED = {
    ("keys",): "only the queries are rotated{where}, and not the keys",
    ("queries",): "only the keys are rotated{where}, and not the queries",
    ("queries", "keys"): "rotary positions are not applied{where}",
}


@cause(_UNROTATED.__getitem__, fits=_rotates, choices=lambda _: _UNROTATED)
def unrotated(part: Part, roles: tuple[str, ...], _: Sequence[Part]) -> Undo:
    return _in_rotations(part, lambda rotate, x, role: x if role in roles else rotate(x))


def _rotated_channels(rotate: Any, x: Any) -> Any:
    """Only a share of a head may be rotated."""
    moved = (rotate(x) != x).flatten(0, -2).any(0).nonzero()
    return torch.arange(int(moved[0]), int(moved[-1]) + 1)


_LAYOUTS = {
    True: "the rotary layout is wrong{where}: it pairs neighbouring channels (interleaved), and "
    "should pair the two halves",
    False: "the rotary layout is wrong{where}: it pairs the two halves, and should pair "
    "neighbouring channels (interleaved)",
}


@cause(_LAYOUTS.__getitem__, fits=_rotates, choices=lambda _: _LAYOUTS)
def rotary_layout(part: Part, interleaved: bool, _: Sequence[Part]) -> Undo:
    def change(rotate: Any, x: Any, _: str) -> Any:
        order, channels = torch.arange(x.shape[-1]), _rotated_channels(rotate, x)
        order[channels] = channels.view((-1, 2) if interleaved else (2, -1)).T.flatten()
        return rotate(x[..., order])[..., order.argsort()]

    return _in_rotations(part, change)


@cause("the rotation has the wrong sign{where}", fits=_rotates)
def rotary_sign(part: Part, _: None, __: Sequence[Part]) -> Undo:
    def change(rotate: Any, x: Any, _: str) -> Any:
        signs, channels = torch.ones(x.shape[-1]), _rotated_channels(rotate, x)
        # Mirroring one channel of each pair turns the other way. These are so in either layout.
        first, second = channels.chunk(2)
        signs[first[1::2]] = signs[second[::2]] = -1
        return rotate(x * signs) * signs

    return _in_rotations(part, change)
