"""Faults in the kind, the epsilon and the place of a norm."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_impl.models import AnyModel, Context
from redkey_properties.engine.diagnose import FitRange
from redkey_properties.ports.causes.altering import (
    in_ops,
    in_places,
    key_of,
    overriding,
    renamed,
)
from redkey_properties.ports.causes.table import At, Part, cause
from redkey_spec.configs.config import Config

_SINGLE = {
    r"attention\.norm": "the self-attention norms",
    r"cross\.norm": "the cross-attention norms",
    r"feed_forward\.norm": "the feed-forward norms",
    r"(query|key)\.norm": "the query and key norms",
    r"query\.norm": "the query norms",
    r"key\.norm": "the key norms",
    "branch_norm": "the norms after each sub-layer",
    r"attention\.branch_norm": "the norms after self-attention",
    r"feed_forward\.branch_norm": "the norms after the feed-forward network",
    "embedding_norm": "the embedding norm",
    "final_norm": "the final norm",
    r"lm\.norm": "the head's norm",
}
NORMS = {"": "", r"\d\.": "the layers' own norms", "coder": "all norms but the head's", **_SINGLE}
SUBLAYERS = {
    "": "",
    "attention": "self-attention",
    "cross": "cross-attention",
    "feed_forward": "the feed-forward network",
}


def _has_layer_norm(config: Config) -> bool:
    return config.layout.norm == "layer"


def _in_norms(model: AnyModel, at: At, change: Callable[..., Array]) -> AnyModel:
    """`change(plain, x, gain, bias, epsilon)` serves for both kinds of norm."""

    def without_bias(plain: Any, x: Array, gain: Array, epsilon: float) -> Array:
        return change(lambda x, gain, _, epsilon: plain(x, gain, epsilon), x, gain, 0, epsilon)

    return in_ops(model, at, layer_norm=change, rms_norm=without_bias)


@cause(
    "norm.epsilon",
    lambda value: f"the norm's epsilon is {'{value:g}' if value else '0, or nearly so'}{{where}}",
    Part.NORM,
    asks="{config.epsilon:g}",
    places=NORMS,
    fit_range=FitRange([2e-5], [0, *np.logspace(-10, -1, 10)]),
    option=key_of("epsilon"),
)
def epsilon(model: AnyModel, at: At, value: float) -> AnyModel:
    return _in_norms(model, at, lambda plain, x, gain, bias, _: plain(x, gain, bias, value))


@cause(
    "norm.epsilon_outside",
    "the norm adds its epsilon outside the square root{where}",
    Part.NORM,
    places=NORMS,
)
def epsilon_outside(model: AnyModel, at: At, _: None) -> AnyModel:
    def change(plain: Any, x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True) if _has_layer_norm(model.config) else x
        deviation = np.sqrt(np.square(centred).mean(axis=-1, keepdims=True))
        return plain(x, gain, bias, epsilon * (2 * deviation + epsilon))  # (d + e)^2 - d^2

    return _in_norms(model, at, change)


@cause(
    "norm.unbiased_variance",
    "the norm's variance is unbiased{where}: it divides by width - 1, not by width",
    Part.NORM,
    places=NORMS,
)
def unbiased_variance(model: AnyModel, at: At, _: None) -> AnyModel:
    def change(plain: Any, x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
        share = 1 - 1 / x.shape[-1]
        return plain(x, gain * np.sqrt(share, dtype=x.dtype), bias, epsilon * share)

    return _in_norms(model, at, change)


@cause(
    "norm.mean_kept",
    "this is an RMS norm{where}, which does not subtract the mean; the checkpoint has LayerNorm",
    Part.NORM,
    places=NORMS,
    applies=_has_layer_norm,
)
def rms_for_layer_norm(model: AnyModel, at: At, _: None) -> AnyModel:
    def change(plain: Any, x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
        return model.ops.rms_norm("", x, gain, epsilon) + bias

    return in_ops(model, at, layer_norm=change)


@cause(
    "norm.mean_subtracted",
    "this is LayerNorm{where}, which subtracts the mean; the checkpoint has an RMS norm",
    Part.NORM,
    places=NORMS,
    applies=lambda config: config.layout.norm == "rms",
)
def layer_norm_for_rms(model: AnyModel, at: At, _: None) -> AnyModel:
    def change(plain: Any, x: Array, gain: Array, epsilon: float) -> Array:
        return plain(x - x.mean(axis=-1, keepdims=True), gain, epsilon)

    return in_ops(model, at, rms_norm=change)


@cause("norm.no_gain", "the norm's gain is ignored{where}", Part.NORM, places=NORMS)
def no_gain(model: AnyModel, at: At, _: None) -> AnyModel:
    return _in_norms(model, at, lambda plain, x, gain, *rest: plain(x, 1, *rest))


@cause("norm.gain_plus_one", "the norm multiplies by 1 + gain{where}, not by the gain", Part.NORM)
def gain_plus_one(model: AnyModel, at: At, _: None) -> AnyModel:
    return _in_norms(model, at, lambda plain, x, gain, *rest: plain(x, 1 + gain, *rest))


@cause(
    "norm.no_gain_offset",
    "the norm multiplies by the stored weight{where}; this family's multiplies by 1 + weight",
    Part.NORM,
    places=NORMS,
    applies=lambda config: config.layout.gain_offset,
)
def no_gain_offset(model: AnyModel, at: At, _: None) -> AnyModel:
    return _in_norms(model, at, lambda plain, x, gain, *rest: plain(x, gain - 1, *rest))


@cause(
    "norm.after_rotation",
    "queries and keys are normalised after their rotation{where}; it belongs before",
    Part.NORM,
    Part.ATTENTION,
    applies=lambda config: config.layout.query_key_norms,
)
def norm_after_rotation(model: AnyModel, at: At, _: None) -> AnyModel:
    def rotate(plain: Any, name: str, *arguments: Any) -> Any:
        turned = plain(name, *arguments)
        has_norm = at(name) and not name.endswith("value")  # another fault may rotate values
        return plain.__self__.norm(f"{name}.norm", turned) if has_norm else turned

    return overriding(in_places(model, at, head_norm=lambda _, heads: heads), rotate=rotate)


@cause(
    "norm.gains_swapped",
    "the gains of the query and key norms are swapped{where}",
    Part.NORM,
    Part.ATTENTION,
    applies=lambda config: config.layout.query_key_norms,
)
def head_norms_swapped(model: AnyModel, at: At, _: None) -> AnyModel:
    swaps = {"query": "key", "key": "query"}
    return renamed(model, lambda name: at(name) and ".norm." in name, swaps)


@cause(
    "norm.no_bias",
    "the norm's bias is missing{where}",
    Part.NORM,
    places=NORMS,
    applies=_has_layer_norm,
)
def no_norm_bias(model: AnyModel, at: At, _: None) -> AnyModel:
    return _in_norms(model, at, lambda plain, x, gain, _, epsilon: plain(x, gain, 0, epsilon))


@cause("norm.skipped", "normalisation is skipped{where}", Part.NORM, places=_SINGLE)
def no_norm(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_places(model, at, norm=lambda _, x: x)


# The words for each, and the sub-layer's output from its input, its branch and its norm.
_PLACEMENTS: dict[str, tuple[str, Callable[..., Array]]] = {
    "before": (
        "the norm opens the sub-layer (pre-norm){where}; it belongs after the residual",
        lambda x, branch, norm: x + branch(norm(x)),
    ),
    "after": (
        "the norm follows the residual (post-norm){where}; it belongs before the sub-layer",
        lambda x, branch, norm: norm(x + branch(x)),
    ),
    "both": (
        "the residual is taken after the norm{where}; it belongs before it",
        lambda x, branch, norm: norm(x) + branch(norm(x)),
    ),
    "branch": (
        "the norm comes before the residual is added{where}, on the sub-layer's output alone",
        lambda x, branch, norm: x + norm(branch(x)),
    ),
}


@cause(
    "norm.placement",
    lambda place: _PLACEMENTS[place][0],
    Part.NORM,
    Part.ATTENTION,
    Part.FEED_FORWARD,
    places=SUBLAYERS,
    values=lambda config: ("after", "both") if config.layout.pre_norm else ("before", "branch"),
)
def norm_placement(model: AnyModel, at: At, place: str) -> AnyModel:
    def sublayer(plain: Any, name: str, branch: Any, x: Array, context: Context) -> Array:
        def norm(x: Array) -> Array:
            return plain.__self__.norm(f"{name}.norm", x)

        if not at(name):
            return plain(name, branch, x, context)
        return _PLACEMENTS[place][1](x, lambda x: branch(name, x, context), norm)

    return overriding(model, sublayer=sublayer)


@cause(
    "residual.factor",
    "a sub-layer adds {value:g} times what it should to the residual{where}",
    Part.ATTENTION,
    Part.FEED_FORWARD,
    places=SUBLAYERS,
    fit_range=FitRange([0.5], np.geomspace(1 / 16, 4, 7).tolist()),
)
def branch_factor(model: AnyModel, at: At, factor: float) -> AnyModel:
    return in_ops(model, at, residual=lambda plain, x, branch: plain(x, branch * factor))


@cause(
    "residual.missing",
    "the residual connection is missing{where}",
    Part.ATTENTION,
    Part.FEED_FORWARD,
    places=SUBLAYERS,
)
def no_residual(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_ops(model, at, residual=lambda _, x, branch: branch)
