"""Weights that put a chosen scale where a fault needs it. Powers of two keep them exact."""

import re

import numpy as np

from redkey_impl.arrays import Weights
from redkey_spec.configs.config import Config

_EMBEDDINGS = r"^(tokens|segments|\w+\.positions)$"


def scaled(weights: Weights, factors: dict[str, float]) -> Weights:
    """Multiply each weight by the factor of every pattern that its name matches."""
    result = dict(weights)
    for pattern, factor in factors.items():
        for name in filter(re.compile(pattern).search, weights):
            result[name] = result[name] * np.float32(factor)
    return result


def faint_embeddings(config: Config, weights: Weights) -> Weights:
    return scaled(weights, {_EMBEDDINGS: 2**-7, r"^lm\.bias": 2**-7})


def tiny_activations(config: Config, weights: Weights) -> Weights:
    """Every norm gets an input so small that its epsilon matters."""
    return scaled(_stream_times(2**-9, config, weights), {r"^lm\.transform": 2**-9})


def huge_activations(config: Config, weights: Weights) -> Weights:
    """Hundreds in the residual stream, and far out on both tails of the activation."""
    activated = "gate" if config.gated else "up"
    factors = {rf"\.{activated}\.": 2**4, r"\.down\.weight": 2**-4}
    return scaled(_stream_times(2**6, config, weights), factors)


def sharp_attention(config: Config, weights: Weights) -> Weights:
    """Scores of up to about 100, as trained models have."""
    return scaled(weights, {r"\.(query|key)\.": 2**2})


def every_bit(config: Config, weights: Weights) -> Weights:
    """Designed weights are exact in bfloat16, which would hide that a port rounds them."""
    return scaled(weights, {"": 0.9})


def _stream_times(factor: float, config: Config, weights: Weights) -> Weights:
    """Scale the residual stream, and leave what happens inside each sub-layer as it was."""
    factors = {_EMBEDDINGS: factor, r"\.(output|down)\.": factor, r"^lm\.bias": factor}
    if config.layout.pre_norm:
        return scaled(weights, factors)
    # Here the norms write the stream. The very last one stays, so that the outputs are ordinary.
    stack, depth = list(config.stacks.items())[-1]
    return scaled(
        weights,
        factors
        | {r"^(en|de)coder\..*norm\.": factor, r"\.(query|key|value|up)\.weight": 1 / factor}
        | {rf"^{stack}\.{depth - 1}\.feed_forward\.norm\.": 1 / factor},
    )
