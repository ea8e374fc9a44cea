"""Faults in rotary positions: what is turned, which features are paired, and how fast they turn."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_impl.models import AnyModel, Context
from redkey_properties.engine.diagnose import FitRange
from redkey_properties.ports.causes.altering import (
    configured,
    in_ops,
    in_places,
    overriding,
)
from redkey_properties.ports.causes.table import At, ModelCause, Part, cause
from redkey_spec.configs.config import SCALINGS, Config


def is_rotary(config: Config) -> bool:
    return config.layout.positions == "rotary"


def _kind(config: Config) -> str:
    return config.rotary_scaling.kind if config.rotary_scaling else ""


_UNTURNED = {
    ("query", "key"): "there is no rotation{where}: queries and keys get no rotary positions",
    ("key",): "only the queries are rotated{where}; the keys must be too",
    ("query",): "only the keys are rotated{where}; the queries must be too",
}


@cause(
    "rotary.missing",
    _UNTURNED.__getitem__,
    Part.POSITION,
    values=lambda _: _UNTURNED,
    applies=is_rotary,
)
def no_rotation(model: AnyModel, at: At, roles: tuple[str, ...]) -> AnyModel:
    return in_places(
        model, lambda name: at(name) and name.endswith(roles), rotate=lambda _, x, __: x
    )


@cause(
    "rotary.values",
    "the values are rotated too{where}; only queries and keys should be",
    Part.POSITION,
    applies=is_rotary,
)
def values_rotated(model: AnyModel, at: At, _: None) -> AnyModel:
    def project(plain: Any, name: str, x: Array, context: Context) -> Array:
        heads, turned = plain(name, x, context), name.endswith("value") and at(name)
        return plain.__self__.rotate(name, heads, context.positions) if turned else heads

    return overriding(model, project=project)


# Whether the pairs are neighbours, and whether the angles are laid out for neighbours.
_LAYOUTS = {
    (True, True): "the rotary layout is interleaved{where}: it pairs neighbouring features, "
    "but the checkpoint pairs the two halves of a head",
    (True, False): "the rotary layout is mixed{where}: pairs are interleaved, "
    "but their angles are laid out in halves",
    (False, True): "the rotary layout is mixed{where}: pairs are in halves, "
    "but their angles are interleaved",
    (False, False): "the rotary layout is in halves{where}: it pairs the two halves of a head, "
    "but the checkpoint pairs neighbouring features",
}


@cause(
    "rotary.layout",
    _LAYOUTS.__getitem__,
    Part.POSITION,
    values=lambda _: filter(any, _LAYOUTS),
    applies=is_rotary,
)
def layout(model: AnyModel, at: At, interleaved: tuple[bool, bool]) -> AnyModel:
    pairs, angles = interleaved

    def rotate(_: Any, x: Array, cos: Array, sin: Array) -> Array:
        half = cos.shape[-1]
        features = np.arange(2 * half)
        partners = features ^ 1 if pairs else np.roll(features, half)
        is_first = features < partners
        angle = features // 2 if angles else features % half
        sin = np.where(is_first, -sin[..., angle], sin[..., angle])
        turned = x[..., features] * cos[..., angle] + x[..., partners] * sin
        return np.concatenate([turned, x[..., 2 * half :]], axis=-1)

    return in_ops(model, at, rotate=rotate)


@cause(
    "rotary.direction",
    "the rotation turns the wrong way{where}: its sine has the wrong sign",
    Part.POSITION,
    applies=is_rotary,
)
def direction(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_ops(model, at, rotate=lambda plain, x, cos, sin: plain(x, cos, -sin))


@cause(
    "rotary.partial",
    "the rotation is partial: it turns {value:.0%} of each head's features, not all",
    Part.POSITION,
    values=lambda _: (0.25, 0.5, 0.75),
    applies=is_rotary,
    whole_model=True,
)
def partial_rotation(model: AnyModel, at: At, share: float) -> AnyModel:
    turned = int(model.config.width_per_head * share)
    return configured(model, rotary_share=share) if turned and turned % 2 == 0 else model


_LEAST_BASE = 1.001  # a fit may step below what a configuration allows


@cause(
    "rotary.base",
    "the rotary base is {value:,.10g}",
    Part.POSITION,
    asks="{config.rotary_base:,.10g}",
    fit_range=FitRange([300, 3e4, 1e7], [*np.logspace(0.5, 9, 18), 5e5]),
    applies=is_rotary,
    whole_model=True,
    option=lambda _: "rope_theta",
)
def base(model: AnyModel, at: At, value: float) -> AnyModel:
    return configured(model, rotary_base=max(value, _LEAST_BASE))


@cause(
    "rotary.exponent_by_width",
    "the exponents of the rotary frequencies are divided by the model's width, not by a head's",
    Part.POSITION,
    applies=is_rotary,
    whole_model=True,
)
def exponent_by_width(model: AnyModel, at: At, _: None) -> AnyModel:
    config = model.config
    return configured(model, rotary_base=config.rotary_base ** (config.rotary_width / config.width))


@cause(
    "rotary.angle_factor",
    "the rotary angles are {value:g} times what they should be{where}",
    Part.POSITION,
    fit_range=FitRange([0.3, 0.9], np.geomspace(1 / 32, 2, 25).tolist()),
    applies=is_rotary,
)
def angle_factor(model: AnyModel, at: At, factor: float) -> AnyModel:
    return in_places(model, at, frequencies=lambda plain: plain() * factor)


# A port has code for each kind of scaling, so each of these faults is in one kind only.

_OF_SCALING: dict[str, Any] = {"whole_model": True, "option": lambda _: "rope_scaling"}


def _rescaled(model: AnyModel, kind: str, /, **changes: Any) -> AnyModel:
    scaling = model.config.rotary_scaling
    if scaling is None or scaling.kind != kind:
        return model
    return configured(model, rotary_scaling=replace(scaling, **changes))


@cause(
    "scaling.ignored",
    "rotary scaling of type {value} is ignored",
    Part.POSITION,
    values=lambda config: {_kind(config)} - {""},
    **_OF_SCALING,
)
def no_scaling(model: AnyModel, at: At, kind: str) -> AnyModel:
    return _rescaled(model, kind, factor=1.0, magnitude=1.0)


@cause(
    "scaling.linear",
    "rotary scaling of type {value} is taken for linear: every pair of features is slowed alike",
    Part.POSITION,
    values=lambda config: {_kind(config)} - {"", "linear"},
    **_OF_SCALING,
)
def linear_scaling(model: AnyModel, at: At, kind: str) -> AnyModel:
    return _rescaled(model, kind, kind="linear", magnitude=1.0)


@cause(
    "scaling.no_magnitude",
    "rotary scaling of type yarn lacks its attention factor, which multiplies queries and keys",
    Part.POSITION,
    applies=lambda config: _kind(config) == "yarn",
    **_OF_SCALING,
)
def no_yarn_magnitude(model: AnyModel, at: At, _: None) -> AnyModel:
    return _rescaled(model, "yarn", magnitude=1.0)


@cause(
    "scaling.longest_length",
    "rotary scaling of type {value} takes the longest length for the original one",
    Part.POSITION,
    values=lambda config: {_kind(config)} - {"", "linear"},
    **_OF_SCALING,
)
def original_length(model: AnyModel, at: At, kind: str) -> AnyModel:
    return _rescaled(model, kind, original_length=model.config.max_length)


_PUBLISHED_LENGTHS = (4096, 8192, 32768)


@cause(
    "scaling.fixed_length",
    "rotary scaling of type {value[0]} takes the original length to be {value[1]:,}",
    Part.POSITION,
    asks="{config.rotary_scaling.original_length:,}",
    values=lambda config: product({_kind(config)} - {"", "linear"}, _PUBLISHED_LENGTHS),
    **_OF_SCALING,
)
def fixed_original_length(model: AnyModel, at: At, choice: tuple[str, int]) -> AnyModel:
    return _rescaled(model, choice[0], original_length=choice[1])


_TURNS = {"slow_turns": 1.0, "fast_turns": 4.0}
_LLAMA_3_1 = {
    "frequency factors, 1 and 4,": _TURNS,
    "frequency factors and original length": _TURNS | {"original_length": 8192},
    "numbers": _TURNS | {"original_length": 8192, "factor": 8.0},
}


@cause(
    "scaling.built_in",
    "rotary scaling of type llama3 has Llama 3.1's {value} built in",
    Part.POSITION,
    values=lambda config: _LLAMA_3_1 if _kind(config) == "llama3" else (),
    **_OF_SCALING,
)
def built_in_scaling(model: AnyModel, at: At, which: str) -> AnyModel:
    return _rescaled(model, "llama3", **_LLAMA_3_1[which])


@cause(
    "scaling.inverted",
    "rotary scaling of type {value} multiplies the frequencies by its factor; it should divide",
    Part.POSITION,
    values=lambda config: {_kind(config)} - {""},
    **_OF_SCALING,
)
def inverted_scaling(model: AnyModel, at: At, kind: str) -> AnyModel:
    scaling = model.config.rotary_scaling
    return _rescaled(model, kind, factor=1 / scaling.factor) if scaling else model


def _scaling_factor(kind: str) -> ModelCause:
    return cause(
        f"scaling.{kind}_factor",
        f"the factor of rotary scaling of type {kind} is {{value:g}}",
        Part.POSITION,
        asks="{config.rotary_scaling.factor:g}",
        fit_range=FitRange([2, 8], np.geomspace(1 / 8, 64, 19).tolist()),
        applies=lambda config: _kind(config) == kind,
        **_OF_SCALING,
    )(lambda model, _, factor: _rescaled(model, kind, factor=abs(factor) or 1.0))


scaling_factor = {kind: _scaling_factor(kind) for kind in SCALINGS}
