"""Faults in the kind, the gain and the epsilon of a norm."""

from collections.abc import Sequence
from typing import Any

import torch

from redkey_properties.ports.causes import norms
from redkey_properties.ports.oracles.hf.causes.body import (
    Undo,
    all_or_each,
    around,
    body_of,
    each_site,
    in_weights,
    replaced,
)
from redkey_properties.ports.oracles.hf.sites import Site, is_norm, weight_of

_EPSILONS = ("eps", "variance_epsilon", "epsilon")
_OF_HEADS = ("q_", "k_", "query_", "key_")  # how the norms of queries and keys begin


def _of_heads(sites: Sequence[Site]) -> dict[str, str]:
    inner = each_site([site for site in sites if site.word.startswith(_OF_HEADS)])
    return {"|".join(inner): " and ".join(inner.values())} if len(inner) > 1 else {}


def _anywhere(sites: Sequence[Site]) -> dict[str, str]:
    inner = _of_heads(sites)
    outer = {f"^(?!{pattern})": f"all norms but {words}" for pattern, words in inner.items()}
    layers = {r"^\w+\.\d": "the layers' own norms"}
    return {"": ""} | layers | outer | inner | all_or_each(sites)


def _has_gain(site: Site) -> bool:
    return is_norm(site) and weight_of(site) is not None


def _is_layer_norm(site: Site) -> bool:
    """By what it computes: T5LayerNorm is not one, and CohereLayerNorm is."""
    return is_norm(site) and site.ignores_a_shift


@body_of(norms.epsilon, fits=is_norm, places=_anywhere)
def epsilon(site: Site, value: float, _: Sequence[Site]) -> Undo:
    own = vars(site.module)
    return replaced(own, {key: value for key in _EPSILONS if key in own})


@body_of(norms.no_norm, fits=is_norm, places=lambda sites: _of_heads(sites) | each_site(sites))
def no_norm(site: Site, _: None, __: Sequence[Site]) -> Undo:
    return around(site, lambda _, x: x)


@body_of(norms.gain_plus_one, fits=_has_gain, places=_anywhere)
def gain_plus_one(site: Site, _: None, __: Sequence[Site]) -> Undo:
    return in_weights(site, lambda weight: weight + 1, "weight")


@body_of(norms.no_gain_offset, fits=_has_gain, places=_anywhere)
def no_gain_offset(site: Site, _: None, __: Sequence[Site]) -> Undo:
    return in_weights(site, lambda weight: weight - 1, "weight")


@body_of(norms.no_gain, fits=_has_gain, places=_anywhere)
def no_gain(site: Site, _: None, __: Sequence[Site]) -> Undo:
    # Weights that are added to 1 lie around 0.
    return in_weights(site, lambda w: torch.full_like(w, float(w.mean() > 1 / 2)), "weight")


@body_of(
    norms.layer_norm_for_rms,
    fits=lambda site: is_norm(site) and not _is_layer_norm(site),
    places=_anywhere,
)
def layer_norm_for_rms(site: Site, _: None, __: Sequence[Site]) -> Undo:
    return around(site, lambda plain, x, *rest: plain(x - x.mean(-1, keepdim=True), *rest))


def _normed(site: Site, x: Any, mean_square: Any) -> Any:
    own, gain, bias = vars(site.module), weight_of(site), weight_of(site, "bias")
    x = x / (mean_square + next(own[key] for key in _EPSILONS if key in own)).sqrt()
    return x * (1 if gain is None else gain) + (0 if bias is None else bias)


@body_of(norms.rms_for_layer_norm, fits=_is_layer_norm, places=_anywhere)
def rms_for_layer_norm(site: Site, _: None, __: Sequence[Site]) -> Undo:
    return around(site, lambda _, x: _normed(site, x, x.square().mean(-1, keepdim=True)))


@body_of(norms.unbiased_variance, fits=_is_layer_norm, places=_anywhere)
def unbiased_variance(site: Site, _: None, __: Sequence[Site]) -> Undo:
    def forward(_: Any, x: Any) -> Any:
        return _normed(site, x - x.mean(-1, keepdim=True), x.var(-1, keepdim=True))

    return around(site, forward)
