"""Weights that put a chosen scale where a fault needs it. Powers of two keep them exact."""

import re
from collections.abc import Callable

import numpy as np

from redkey_impl.arrays import Weights
from redkey_impl.weights import round_to_bfloat16
from redkey_spec.configs.config import Config

_EMBEDDINGS = r"^(tokens|segments|\w+\.positions)$"
_BELOW_ONE = 2**-8  # bfloat16's step there, and so the least gain that 1 + weight can be

Scale = Callable[[Config, Weights], Weights]


def scaled(weights: Weights, factors: dict[str, float]) -> Weights:
    """Multiply each weight by the factor of every pattern that its name matches."""
    result = dict(weights)
    for pattern, factor in factors.items():
        for name in filter(re.compile(pattern).search, weights):
            result[name] = result[name] * np.float32(factor)
    return result


def unchanged(config: Config, weights: Weights) -> Weights:
    return weights


def faint_embeddings(config: Config, weights: Weights) -> Weights:
    return scaled(weights, {_EMBEDDINGS: 2**-7, r"^lm\.bias": 2**-7})


def tiny_activations(config: Config, weights: Weights) -> Weights:
    """Every norm gets an input so small that its epsilon matters."""
    return _norm_inputs_times(2**-9, config, weights)


def small_activations(config: Config, weights: Weights) -> Weights:
    """An epsilon of 0.001 outweighs their variance, so that even a coarse format shows it."""
    return _norm_inputs_times(2**-7, config, weights)


def large_biases(config: Config, weights: Weights) -> Weights:
    """As large as what they are added to, so that even a coarse format shows them."""
    return scaled(weights, {r"\.bias$": 2**2})


def even_shares(config: Config, weights: Weights) -> Weights:
    """Of the chosen experts, so that the last counts about as much as the first."""
    return scaled(weights, {r"\.router\.": 2**-2})


def huge_activations(config: Config, weights: Weights) -> Weights:
    """Hundreds in the residual stream, and far out on both tails of the activation."""
    activated = "gate" if config.gated else "up"
    factors = {rf"\.{activated}\.": 2**4, r"\.down\.weight": 2**-4}
    return scaled(_stream_times(2**6, config, weights), factors)


def sharp_attention(config: Config, weights: Weights) -> Weights:
    """Scores of up to about 100, as trained models have."""
    return scaled(weights, {r"\.(query|key)\.": 2**2})


def dominant_attention(config: Config, weights: Weights) -> Weights:
    """It outweighs the rest of its layer, with scores too mild to magnify rounding."""
    return _branches_times(2**4, config, scaled(weights, {r"\.query\.": 2**-1}), "attention")


def dominant_feed_forward(config: Config, weights: Weights) -> Weights:
    return _branches_times(2**4, config, weights, "feed_forward")


def every_bit(config: Config, weights: Weights) -> Weights:
    """Designed weights are exact in bfloat16, which would hide that a port rounds them."""
    return scaled(weights, {"": 0.9})


def without_near_ties(config: Config, weights: Weights) -> Weights:
    """Let the token alone decide the order of its experts, so that rounding can't change it.

    The stream's first features hold an evenly spaced score for each expert. Sub-layers hardly
    write to them, and routers read little else. The shares still vary with the context.
    """
    experts, faint = config.experts, 2**-7
    if not 0 < 2 * experts <= config.width:
        return weights
    result = {name: weight.copy() for name, weight in weights.items()}
    ranks = weights["tokens"][:, :experts].argsort(axis=1)  # [V, E]
    result["tokens"][:, :experts] = round_to_bfloat16(np.linspace(-1, 1, experts)[ranks])
    for name, weight in result.items():
        if re.search(r"\.(output|down)\.", name):
            weight[..., :experts] *= faint
        elif name.endswith("router.weight"):  # [D, E]; each layer has its own order
            gain = weights[name.replace("router.weight", "norm.gain")][:experts]
            order = weight[0].argsort()
            weight *= faint
            weight[np.arange(experts), order] = round_to_bfloat16(1 / gain)
    return result


def _norm_inputs_times(factor: float, config: Config, weights: Weights) -> Weights:
    factors = {r"^lm\.transform": factor}
    if config.layout.query_key_norms:
        factors[r"\.(query|key)\.(weight|bias)"] = factor
    return scaled(_stream_times(factor, config, weights), factors)


def _branches_times(factor: float, config: Config, weights: Weights, sublayer: str) -> Weights:
    """Scale what these sub-layers add to the stream. A norm that closes one decides that."""
    if not config.layout.branch_norms:
        return scaled(weights, {rf"\.{sublayer}\.(.*\.)?(output|down)\.": factor})
    return {**weights, **_gains_times(factor, config, weights, f".{sublayer}.branch_norm")}


def _gains_times(factor: float, config: Config, weights: Weights, norms: str) -> Weights:
    """The norms with this in their name. A family may add an offset to each stored gain."""
    offset = config.layout.gain_offset
    return {
        name: round_to_bfloat16(factor * (weight + offset) - offset)
        for name, weight in weights.items()
        if norms in name
    }


def _stream_times(factor: float, config: Config, weights: Weights) -> Weights:
    """Scale the residual stream, and leave what happens inside each sub-layer as it was."""
    factors = {_EMBEDDINGS: factor, r"\.(output|down)\.": factor, r"^lm\.bias": factor}
    if config.layout.pre_norm:
        # Where there are branch norms, they write the stream.
        gains = _gains_times(max(factor, _BELOW_ONE), config, weights, "branch_norm")
        return {**scaled(weights, factors), **gains}
    # Here the norms write the stream. The very last one stays, so that the outputs are ordinary.
    stack, depth = list(config.stacks.items())[-1]
    return scaled(
        weights,
        factors
        | {r"^(en|de)coder\..*norm\.": factor, r"\.(query|key|value|up)\.weight": 1 / factor}
        | {rf"^{stack}\.{depth - 1}\.feed_forward\.norm\.": 1 / factor},
    )
