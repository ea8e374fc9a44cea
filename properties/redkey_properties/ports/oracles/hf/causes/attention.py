"""Faults in the scale, the heads, the mask and the rotary positions of attention."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import torch

from redkey_properties.ports.causes import attention, rotary
from redkey_properties.ports.oracles.hf.arithmetic import PRODUCTS
from redkey_properties.ports.oracles.hf.causes.body import Undo, around, body_of, replaced
from redkey_properties.ports.oracles.hf.sites import Site, is_attention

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


def _in_products(site: Site, in_scores: Factors, in_values: Factors = lambda *both: both) -> Undo:
    """Scores are queries [B,H,T,W] by keys [B,H,W,S]; then come weights by values [B,H,S,W]."""

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        with _Products(in_scores, in_values):
            return plain(*args, **kwargs)

    return around(site, forward)


# Each rule's value, from the shape of the queries.
_SCALES: dict[str, Callable[[int, int], float]] = {
    "1 (no scaling)": lambda heads, head_width: 1.0,
    "1/sqrt(head width)": lambda heads, head_width: head_width**-0.5,
    "1/sqrt(width)": lambda heads, head_width: (heads * head_width) ** -0.5,
    "1/(head width)": lambda heads, head_width: 1 / head_width,
}


@body_of(
    attention.scale_rule,
    fits=lambda site: is_attention(site) and hasattr(site.module, "scaling"),
    values=lambda _: [("", rule) for rule in _SCALES],
)
def scale_rule(site: Site, rules: tuple[str, str], _: Sequence[Site]) -> Undo:
    def rescaled(queries: Any, keys: Any) -> tuple[Any, Any]:
        return queries * (_SCALES[rules[1]](*queries.shape[1::2]) / site.module.scaling), keys

    return _in_products(site, rescaled)


@body_of(attention.scale_factor, fits=is_attention)
def scale_factor(site: Site, factor: float, _: Sequence[Site]) -> Undo:
    return _in_products(site, lambda queries, keys: (queries * factor, keys))


@body_of(
    attention.grouping,
    fits=lambda site: is_attention(site) and getattr(site.module, "num_key_value_groups", 1) > 1,
    values=lambda _: [attention.TILED],
)
def tiled_groups(site: Site, _: str, __: Sequence[Site]) -> Undo:
    repeats = site.module.num_key_value_groups

    def tiled(left: Any, repeated: Any) -> tuple[Any, Any]:
        return left, repeated[:, ::repeats].repeat(1, repeats, 1, 1)

    return _in_products(site, tiled, tiled)


@body_of(attention.no_mask, fits=is_attention)
def no_mask(site: Site, _: None, __: Sequence[Site]) -> Undo:
    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        masks = {key: None for key in ("attention_mask", "mask") if key in kwargs}
        return plain(*args, **kwargs | masks)

    return around(site, forward)


@cache
def _rotations(module: str) -> list[str]:
    """The functions of a modeling file that rotate queries and keys."""
    return list(filter(re.compile(r"_?apply_rotary(?!.*vision)").match, vars(sys.modules[module])))


def _rotates(site: Site) -> bool:
    return is_attention(site) and bool(_rotations(type(site.module).__module__))


def _in_rotations(site: Site, change: Callable[..., Any]) -> Undo:
    """`change(rotate, x, role)` gives the rotated queries or keys, [..., W]."""
    file = type(site.module).__module__
    functions = vars(sys.modules[file])

    def rotation(plain: Any, calls: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(plain(*args, **kwargs), tuple):  # it is called for each in turn
            role = ("query", "key")[next(calls) % 2]
            return change(lambda x: plain(x, *args[1:], **kwargs), args[0], role)
        queries, keys, *rest = args
        return (
            change(lambda x: plain(x, keys, *rest, **kwargs)[0], queries, "query"),
            change(lambda x: plain(queries, x, *rest, **kwargs)[1], keys, "key"),
        )

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        changed = {name: partial(rotation, functions[name], count()) for name in _rotations(file)}
        with replaced(functions, changed):
            return plain(*args, **kwargs)

    return around(site, forward)


@body_of(rotary.no_rotation, fits=_rotates, values=rotary.no_rotation.values)
def unrotated(site: Site, roles: tuple[str, ...], _: Sequence[Site]) -> Undo:
    return _in_rotations(site, lambda rotate, x, role: x if role in roles else rotate(x))


def _rotated_channels(rotate: Any, x: Any) -> Any:
    """Only a share of a head may be rotated."""
    moved = (rotate(x) != x).flatten(0, -2).any(0).nonzero()
    return torch.arange(int(moved[0]), int(moved[-1]) + 1)


@body_of(rotary.layout, fits=_rotates, values=lambda _: [(True, True), (False, False)])
def rotary_layout(site: Site, interleaved: tuple[bool, bool], _: Sequence[Site]) -> Undo:
    def change(rotate: Any, x: Any, _: str) -> Any:
        order, channels = torch.arange(x.shape[-1]), _rotated_channels(rotate, x)
        order[channels] = channels.view((-1, 2) if all(interleaved) else (2, -1)).T.flatten()
        return rotate(x[..., order])[..., order.argsort()]

    return _in_rotations(site, change)


@body_of(rotary.direction, fits=_rotates)
def rotary_sign(site: Site, _: None, __: Sequence[Site]) -> Undo:
    def change(rotate: Any, x: Any, _: str) -> Any:
        signs, channels = torch.ones(x.shape[-1]), _rotated_channels(rotate, x)
        # Mirroring one channel of each pair turns the other way. These are so in either layout.
        first, second = channels.chunk(2)
        signs[first[1::2]] = signs[second[::2]] = -1
        return rotate(x * signs) * signs

    return _in_rotations(site, change)
