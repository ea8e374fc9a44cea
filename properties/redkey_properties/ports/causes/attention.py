"""Faults in the scale, the mask, the projections and the heads of attention."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import AnyModel
from redkey_properties.engine.diagnose import FitRange
from redkey_properties.ports.causes.altering import (
    configured,
    in_ops,
    in_places,
    key_of,
    overriding,
    renamed,
)
from redkey_properties.ports.causes.rotary import is_rotary
from redkey_properties.ports.causes.table import (
    At,
    Part,
    cause,
    instead,
    not_in_the_reference,
)
from redkey_spec.configs.config import Config

ATTENTIONS = {"": "", "attention": "self-attention", "cross": "cross-attention"}
ROLES = ("query", "key", "value")

ASKED_SCALAR = "1/sqrt(`query_pre_attn_scalar`)"
_EVEN_SHARE = "1/sqrt(width / heads)"
_SCALES: dict[str, Callable[[Config], float]] = {
    "1 (no scaling)": lambda _: 1.0,
    "1/sqrt(head width)": lambda config: config.width_per_head**-0.5,
    "1/sqrt(width)": lambda config: config.width**-0.5,
    "1/(head width)": lambda config: 1 / config.width_per_head,
    "sqrt(head width)": lambda config: config.width_per_head**0.5,
    _EVEN_SHARE: lambda config: (config.width / config.heads) ** -0.5,
}
_FACTORS = FitRange([0.1, 0.7], np.geomspace(1 / 32, 8, 9).tolist())


def _wrong_scales(config: Config) -> list[tuple[str, str]]:
    right = "1/sqrt(head width)" if config.scale_scores else "1 (no scaling)"
    if config.score_width:
        right = ASKED_SCALAR
    redundant = (right,) if config.head_width and config.scale_scores else (right, _EVEN_SHARE)
    return [(right, rule) for rule in _SCALES if rule not in redundant]


@cause(
    "attention.scale_rule",
    lambda rules: instead(f"the attention scale is {rules[1]}{{where}}", rules[0]),
    Part.ATTENTION,
    places=ATTENTIONS,
    values=_wrong_scales,
)
def scale_rule(model: AnyModel, at: At, rules: tuple[str, str]) -> AnyModel:
    scale = _SCALES[rules[1]](model.config)
    return in_places(model, at, score_scale=lambda _: scale)


@cause(
    "attention.scale_factor",
    "the attention scale is {value:g} times what it should be{where}",
    Part.ATTENTION,
    places=ATTENTIONS,
    fit_range=_FACTORS,
)
def scale_factor(model: AnyModel, at: At, factor: float) -> AnyModel:
    return in_places(model, at, score_scale=lambda plain: plain() * factor)


@cause(
    "attention.fixed_scale",
    "the attention scale is {value:g} whatever the head width{where}",
    Part.ATTENTION,
    fit_range=_FACTORS,
    applies=lambda config: config.scale_scores,
)
def fixed_scale(model: AnyModel, at: At, scale: float) -> AnyModel:
    return in_places(model, at, score_scale=lambda _: scale)


@cause(
    "attention.scale_by_layer",
    lambda on: f"the attention scale is {'' if on else 'not '}divided by the layer's number",
    Part.ATTENTION,
    values=lambda config: [not config.scale_scores_by_layer],
    option=key_of("scale_scores_by_layer"),
)
def scale_by_layer(model: AnyModel, at: At, on: bool) -> AnyModel:
    return configured(model, scale_scores_by_layer=on)


@cause(
    "mask.missing", "the attention mask is not applied{where}", Part.ATTENTION, places=ATTENTIONS
)
def no_mask(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_ops(model, at, hide=lambda _, scores, visible: scores)


_EDGES = {
    1: "the causal mask is off by one{where}: a position also reads the next token",
    -1: "the causal mask is off by one{where}: a position does not read itself",
}


@cause(
    "mask.off_by_one",
    _EDGES.__getitem__,
    Part.ATTENTION,
    values=lambda _: _EDGES,
    applies=lambda c: "decoder" in c.stacks,
)
def causal_edge(model: AnyModel, at: At, shift: int) -> AnyModel:
    def visible(plain: Any, stack: str, queries: Ids, *rest: Any) -> Any:
        return plain(stack, queries + shift * at(f"{stack}."), *rest)

    return overriding(model, visible=visible)


_CONSTANTS = FitRange([-8, -60], [0, *(-np.geomspace(1, 400, 28))])


@cause(
    "mask.constant_added",
    "the mask adds a finite constant, {value:g}, to hidden scores{where}",
    Part.ATTENTION,
    places=ATTENTIONS,
    fit_range=_CONSTANTS,
)
def mask_added(model: AnyModel, at: At, constant: float) -> AnyModel:
    def hide(_: Any, scores: Array, visible: Mask) -> Array:
        return np.where(visible, scores, scores + constant)

    return in_ops(model, at, hide=hide)


@cause(
    "mask.constant_set",
    "the mask sets hidden scores to a finite constant, {value:g}{where}",
    Part.ATTENTION,
    places=ATTENTIONS,
    fit_range=_CONSTANTS,
)
def mask_set(model: AnyModel, at: At, constant: float) -> AnyModel:
    return in_ops(model, at, hide=lambda _, scores, visible: np.where(visible, scores, constant))


def _may_group(config: Config) -> bool:
    return is_rotary(config) or bool(config.key_heads)


@cause(
    "attention.role_order",
    lambda order: (
        "Q, K and V are in the wrong order{where}: "
        f"they are read as {', '.join(role[0].upper() for role in order)}"
    ),
    Part.ATTENTION,
    places=ATTENTIONS,
    # Where heads may be grouped, only keys and values are alike in shape.
    values=lambda config: list(permutations(ROLES))[1 : 2 if _may_group(config) else None],
)
def role_order(model: AnyModel, at: At, order: tuple[str, ...]) -> AnyModel:
    return renamed(model, at, dict(zip(ROLES, order, strict=True)))


_FUSIONS = {
    True: "the fused projection{where} is read as all queries, all keys and all values; it holds "
    "the three head by head",
    False: "the fused projection{where} is read head by head; it holds all queries, all keys and "
    "all values",
}
fused_layout = not_in_the_reference(
    "attention.fused_layout", _FUSIONS.__getitem__, Part.ATTENTION, values=lambda _: _FUSIONS
)


def _split_interleaved(_: Any, x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], -1, heads).transpose((0, 3, 1, 2))


def _merge_interleaved(_: Any, x: Array) -> Array:
    return x.transpose((0, 2, 3, 1)).reshape(len(x), x.shape[2], -1)


def _split_in_place(_: Any, x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, x.shape[1], -1)


def _merge_in_place(_: Any, x: Array) -> Array:
    return x.reshape(len(x), x.shape[2], -1)


_INTERLEAVED, _IN_PLACE = "as [head width, heads]", "by a reshape without a transpose"
_SPLITS: dict[str, dict[str, Any]] = {
    f"split {_INTERLEAVED}": {"split_heads": _split_interleaved},
    f"merged {_INTERLEAVED}": {"merge_heads": _merge_interleaved},
    f"split and merged {_INTERLEAVED}": {
        "split_heads": _split_interleaved,
        "merge_heads": _merge_interleaved,
    },
    f"split {_IN_PLACE}": {"split_heads": _split_in_place},
    f"merged {_IN_PLACE}": {"merge_heads": _merge_in_place},
    f"split and merged {_IN_PLACE}": {
        "split_heads": _split_in_place,
        "merge_heads": _merge_in_place,
    },
}


@cause(
    "attention.head_split",
    "the head split is wrong{where}: heads are {value}",
    Part.ATTENTION,
    values=lambda _: _SPLITS,
)
def head_split(model: AnyModel, at: At, manner: str) -> AnyModel:
    return in_ops(model, at, **_SPLITS[manner])


_COUNTS: dict[str, Callable[[int, int], int]] = {
    "one head": lambda heads, head_width: 1,
    "half as many heads": lambda heads, head_width: max(heads // 2, 1),
    "twice as many heads": lambda heads, head_width: heads * (2 - head_width % 2),
    "as many heads as each should be wide": lambda heads, head_width: head_width,
}


@cause(
    "attention.head_count",
    "the head split is wrong{where}: it makes {value[0]}",
    Part.ATTENTION,
    values=lambda _: [(count, rescaled) for count in _COUNTS for rescaled in (True, False)],
    # A relative bias has a column for each head, and groups and rotations have shapes too.
    applies=lambda config: config.layout.positions == "table" and not config.key_heads,
)
def head_count(model: AnyModel, at: At, choice: tuple[str, bool]) -> AnyModel:
    config, (rule, rescaled) = model.config, choice
    heads = _COUNTS[rule](config.heads, config.width // config.heads)
    factor = (heads / config.heads) ** 0.5 if rescaled else 1
    model = in_ops(model, at, split_heads=lambda plain, x, _: plain(x, heads))
    return in_places(model, at, score_scale=lambda plain: plain() * factor)


TILED = "they are tiled (0, 1, 0, 1), but should be repeated (0, 0, 1, 1)"
# Each gives the key head that each query head reads, from the numbers of the latter.
_GROUPINGS: dict[str, Callable[[Ids, int], Ids]] = {
    TILED: np.mod,
    "every query head reads the first one": lambda heads, _: 0 * heads,
    "a query head's number is divided by the number of groups, not by their size": (
        lambda heads, groups: np.minimum(heads // groups, groups - 1)
    ),
}


@cause(
    "attention.grouping",
    "key and value heads are mapped to the wrong query heads{where}: {value}",
    Part.ATTENTION,
    places={"": "", "key": "the keys", "value": "the values"},
    values=lambda _: _GROUPINGS,
    applies=lambda config: config.key_heads > 1,
)
def grouping(model: AnyModel, at: At, rule: str) -> AnyModel:
    heads, groups = np.arange(model.config.heads), model.config.key_heads
    return in_places(model, at, head_groups=lambda _: _GROUPINGS[rule](heads, groups))
