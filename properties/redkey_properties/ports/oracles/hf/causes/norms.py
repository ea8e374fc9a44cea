"""Faults in the kind, the gain and the epsilon of a norm."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from redkey_properties.ports.faults import FitRange
from redkey_properties.ports.oracles.hf.causes.cause import (
    Undo,
    all_or_each,
    around,
    cause,
    each_part,
    in_weights,
    replaced,
)
from redkey_properties.ports.oracles.hf.parts import Part, is_norm, weight_of

_EPSILONS = ("eps", "variance_epsilon", "epsilon")
_OF_HEADS = ("q_", "k_", "query_", "key_")  # how the norms of queries and keys begin


def _of_heads(norms: Sequence[Part]) -> dict[str, str]:
    inner = each_part([norm for norm in norms if norm.word.startswith(_OF_HEADS)])
    return {"|".join(inner): " and ".join(inner.values())} if len(inner) > 1 else {}


def _anywhere(norms: Sequence[Part]) -> dict[str, str]:
    inner = _of_heads(norms)
    outer = {f"^(?!{pattern})": f"all norms but {words}" for pattern, words in inner.items()}
    layers = {r"^\w+\.\d": "the layers' own norms"}
    return {"": ""} | layers | outer | inner | all_or_each(norms)


def _has_gain(part: Part) -> bool:
    return is_norm(part) and weight_of(part) is not None


def _is_layer_norm(part: Part) -> bool:
    """T5LayerNorm is not one, and CohereLayerNorm is: its code has a `mean`."""
    return is_norm(part) and (
        isinstance(part.module, torch.nn.LayerNorm)
        or "mean" in type(part.module).forward.__code__.co_varnames
    )


@cause(
    lambda value: f"the norm's epsilon is {'{value:g}' if value else '0, or nearly so,'}{{where}}",
    fits=is_norm,
    places=_anywhere,
    fit_range=FitRange([2e-5], [0, *np.logspace(-9, -2, 8)]),
)
def epsilon(part: Part, value: float, _: Sequence[Part]) -> Undo:
    own = vars(part.module)
    return replaced(own, {key: value for key in _EPSILONS if key in own})


@cause(
    "normalisation is skipped{where}",
    fits=is_norm,
    places=lambda norms: _of_heads(norms) | each_part(norms),
)
def no_norm(part: Part, _: None, __: Sequence[Part]) -> Undo:
    return around(part, lambda _, x: x)


_OFFSETS = {
    1: "the norm multiplies by 1 + weight{where}, and should by the weight",
    -1: "the norm multiplies by the weight{where}, and should by 1 + weight",
}


@cause(_OFFSETS.__getitem__, fits=_has_gain, places=_anywhere, choices=lambda _: _OFFSETS)
def gain_offset(part: Part, offset: int, _: Sequence[Part]) -> Undo:
    return in_weights(part, lambda weight: weight + offset, "weight")


@cause("the norm's weight is ignored{where}", fits=_has_gain, places=_anywhere)
def no_gain(part: Part, _: None, __: Sequence[Part]) -> Undo:
    # Weights that are added to 1 lie around 0.
    return in_weights(part, lambda w: torch.full_like(w, float(w.mean() > 1 / 2)), "weight")


@cause(
    "this is LayerNorm{where}, which subtracts the mean; the checkpoint has an RMS norm",
    fits=lambda part: is_norm(part) and not _is_layer_norm(part),
    places=_anywhere,
)
def layer_norm_for_rms(part: Part, _: None, __: Sequence[Part]) -> Undo:
    return around(part, lambda plain, x, *rest: plain(x - x.mean(-1, keepdim=True), *rest))


def _normed(part: Part, x: Any, mean_square: Any) -> Any:
    own, gain, bias = vars(part.module), weight_of(part), weight_of(part, "bias")
    x = x / (mean_square + next(own[key] for key in _EPSILONS if key in own)).sqrt()
    return x * (1 if gain is None else gain) + (0 if bias is None else bias)


@cause(
    "this is an RMS norm{where}, which does not subtract the mean; the checkpoint has LayerNorm",
    fits=_is_layer_norm,
    places=_anywhere,
)
def rms_for_layer_norm(part: Part, _: None, __: Sequence[Part]) -> Undo:
    return around(part, lambda _, x: _normed(part, x, x.square().mean(-1, keepdim=True)))


@cause(
    "the norm's variance is unbiased{where}: it divides by width - 1, not by width",
    fits=_is_layer_norm,
    places=_anywhere,
)
def unbiased_variance(part: Part, _: None, __: Sequence[Part]) -> Undo:
    def forward(_: Any, x: Any) -> Any:
        return _normed(part, x - x.mean(-1, keepdim=True), x.var(-1, keepdim=True))

    return around(part, forward)
