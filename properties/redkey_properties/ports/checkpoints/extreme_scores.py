"""Checkpoints with extreme attention scores, designed so that their outputs can be compared.

A softmax ignores what is added to a whole row of scores. So a row can be shifted far from zero and
keep its result, and a row of equal scores keeps it in any precision. Only scores that are spread
far apart leave near-ties for rounding to decide.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Weights
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.noise import size
from redkey_properties.ports.checkpoints.checkpoint import (
    DesignedCheckpoint,
    InputShape,
)
from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.ports.checkpoints.scales import scaled
from redkey_properties.ports.oracles.oracle import Arguments, Oracle
from redkey_spec.configs.config import Config
from redkey_spec.precision import PRECISIONS

PAST_FLOAT32 = 120  # its exponential overflows float32, and that of its negative is 0
PAST_FLOAT64 = 2400  # likewise; float16 still holds it before the attention scale is applied
PAST_THE_MASK = 80_000  # beyond the released code's -10,000 and float16's lowest number

_QUERY_OR_KEY = re.compile(r"\.(query|key)\.(weight|bias)$")
_FAINT = 2**-24  # in place of 0, since a quantiser may divide by a column's largest weight
_FIRST = "decoder.0.attention"
_DOMINANT = 2**7  # a feature so large that a head's norm hardly varies with the others
# Well past a tile of 128 keys, and ending inside any tile.
_ACROSS_TILES = InputShape(203, 197, rows=2)
_ACROSS_LARGE_TILES = InputShape(283, 277, rows=2)  # likewise, past a tile of 256
# How far a finite mask leaks would otherwise depend on which tiles a port skips.
_ONE_TILE = InputShape(16, 16, rows=32)


@dataclass(frozen=True, eq=False)
class ExtremeCheckpoint(DesignedCheckpoint):
    near_ties: bool = False  # whether rounding decides which key some queries read
    one_source_token: bool = False
    tries_the_mask: bool = False  # whether its scores are the furthest apart
    plain: Oracle | None = None  # its model before the scores were changed

    def control(self) -> "ExtremeCheckpoint":
        """The same batch, at ordinary scores."""
        assert self.plain is not None
        about, least_noise = "ordinary scores", DesignedCheckpoint.least_noise
        return replace(
            self, name="control", about=about, oracle=self.plain, least_noise=least_noise
        )

    def inputs(self, named: Collection[str], special_ids: Collection[int] = ()) -> Arguments:
        """Padding holds ordinary tokens. A decoder has none: its causal mask would hide it too."""
        inputs = super().inputs(named, special_ids) | super().inputs((), special_ids)
        if "decoder" in self.outline.stacks and "keep" in inputs:
            inputs["keep"][:] = True
        if self.one_source_token:
            inputs["source"][:] = inputs["source"][:, :1]
        return inputs


def far_below_zero(suite: ReferenceSuite) -> ExtremeCheckpoint:
    """The first checkpoint, which every precision can hold."""
    return _equal(suite, "low", [-PAST_FLOAT32], _ACROSS_LARGE_TILES)


def further(suite: ReferenceSuite, precision: str) -> list[ExtremeCheckpoint]:
    """The others that this precision can hold."""
    config = suite.ordinary().oracle.config
    # Where heads are normalised, their shared gain gives all of them scores of one size.
    highs = [PAST_FLOAT64] if config.layout.query_key_norms else [PAST_FLOAT64, PAST_FLOAT32]
    checkpoints = [
        _equal(suite, "lower", [-PAST_FLOAT64], _ACROSS_TILES),
        _equal(suite, "high", highs, _ACROSS_TILES),
    ]
    if not PRECISIONS[precision].shared_scales:  # one large number would coarsen all the others
        shifts = [-PAST_FLOAT32, PAST_FLOAT32]
        about = f"ordinary scores shifted by {-PAST_FLOAT32} or {PAST_FLOAT32}"
        checkpoints.append(
            _design(suite, "shifted", about, partial(_shifted, shifts), PAST_FLOAT32)
        )
    if len(config.stacks) == 2 and not config.layout.dense_biases:
        # No bias can add to these cross-attention scores, but equal keys make them equal.
        about, spread = "equal cross-attention scores of about 500", partial(_spread, 2**4, "cross")
        checkpoints.append(_design(suite, "cross", about, spread, 500, one_source_token=True))
    about, spread = "scores spread over about 500", partial(_spread, 2**4, "attention|cross")
    checkpoints.append(_design(suite, "spread", about, spread, 500, near_ties=True))
    if precision != "float16":
        about = "scores spread over about 100,000"
        spread = partial(_spread, 2**8, "attention|cross")
        checkpoints += [
            _equal(suite, "lowest", [-PAST_THE_MASK, PAST_THE_MASK], _ONE_TILE),
            _design(suite, "extreme", about, spread, 100_000, _ONE_TILE, near_ties=True),
        ]
    return [*checkpoints[:-1], replace(checkpoints[-1], tries_the_mask=True)]


def _equal(
    suite: ReferenceSuite, name: str, scores: Sequence[int], shape: InputShape
) -> ExtremeCheckpoint:
    def change(config: Config, weights: Weights) -> Weights:
        if config.layout.positions == "rotary":
            return _with_equal_values(_shifted(scores, config, weights))
        # What all tokens share survives a mean over many, so a head that is lost shows.
        tokens = round_to_bfloat16(weights["tokens"] + weights["tokens"][-1])
        level = scaled(weights, {r"\.key\.weight|relative_bias": _FAINT})
        return _shifted(scores, config, {**level, "tokens": tokens})

    nearly = "near" if suite.ordinary().oracle.config.layout.positions == "rotary" else "at"
    about = f"all scores {nearly} {' or '.join(f'{score:,}' for score in scores)}"
    return _design(suite, name, about, change, max(map(abs, scores)), shape)


def _design(
    suite: ReferenceSuite,
    name: str,
    about: str,
    change: Callable[[Config, Weights], Weights],
    score: float,
    shape: InputShape = _ACROSS_TILES,
    **traits: Any,
) -> ExtremeCheckpoint:
    def scale(config: Config, weights: Weights) -> Weights:
        # Ports differ in the positions that they give to padding, which a finite mask would show.
        return change(config, scaled(weights, {r"\.positions$": _FAINT}))

    sizes: dict[str, Any] = {"layers": 1, "heads": 2, "width": 24, "max_length": 300}
    extreme = suite.design(name, about, shape, scale, **sizes)
    # A port may hold a row's log-sum-exp in float32, which rounds even where scores are equal.
    least_noise = score * PRECISIONS["float32"].rounding
    plain = suite.design(name, about, shape, **sizes).oracle
    return ExtremeCheckpoint(
        **vars(replace(extreme, least_noise=least_noise)), plain=plain, **traits
    )


def _shifted(shifts: Sequence[int], config: Config, weights: Weights) -> Weights:
    """Add a number to all the scores of each head. The heads take the numbers in turn."""
    by_head = np.resize(np.array(shifts, np.float32), config.heads)
    if config.layout.positions == "rotary":
        return _shifted_despite_rotation(by_head, config, weights)
    head_width = config.width_per_head
    # The first feature of each head is made constant, in queries and in keys.
    products = by_head * (head_width**0.5 if config.scale_scores else 1)
    key = 2 ** np.round(np.log2(abs(products)) / 2)
    constants = {"query": round_to_bfloat16(products / key), "key": key}
    result = {name: weight.copy() for name, weight in weights.items()}
    for name, weight in result.items():
        if name.endswith("relative_bias"):  # [buckets, heads]
            weight[:] = round_to_bfloat16(weight + by_head)
        elif config.layout.dense_biases and (found := _QUERY_OR_KEY.search(name)):
            first = weight[..., ::head_width]
            first[:] = constants[found[1]] if found[2] == "bias" else first * _FAINT
    return result


def _shifted_despite_rotation(by_head: Array, config: Config, weights: Weights) -> Weights:
    """The same in the first layer of a model that has no biases, and that turns its features.

    All tokens get one length and one last feature, which then serves as a bias after the norm.
    It feeds the feature of each head that turns most slowly, which hardly turns within a row.
    """
    result = {name: weight.copy() for name, weight in weights.items()}
    tokens = result["tokens"][:, config.experts % config.width :]  # but for those that routers read
    tokens[:] = np.copysign(round_to_bfloat16(abs(tokens).mean()), tokens)
    tokens[:, -1] = abs(tokens[:, -1])
    gain = weights[f"{_FIRST}.norm.gain"][-1] + config.layout.gain_offset
    constant = gain * tokens[0, -1] / size(result["tokens"])

    head_width, slowest = config.width_per_head, config.rotary_width // 2 - 1
    products = by_head * (config.score_width or head_width) ** 0.5
    key = np.sqrt(abs(products).max(keepdims=True))
    for role, wanted in (("query", products / key), ("key", key)):
        if config.layout.query_key_norms:  # which leave only the sign, so the gain gives the size
            gains = result[f"{_FIRST}.{role}.norm.gain"]
            gains *= _DOMINANT
            gains[slowest] = abs(wanted).max()
            gains[:] = round_to_bfloat16(gains / head_width**0.5)
            wanted = np.sign(wanted) * _DOMINANT
        columns = result[f"{_FIRST}.{role}.weight"][:, slowest::head_width]  # [D, heads]
        columns *= _FAINT
        columns[-1] = round_to_bfloat16(wanted / constant)
    return result


def _with_equal_values(weights: Weights) -> Weights:
    """Rounding makes turned scores unequal. With equal values, only a lost head shows."""
    value = weights[f"{_FIRST}.value.weight"] * np.float32(_FAINT)  # [D, G * W]
    value[-1] = np.sign(value[-1])
    return {**weights, f"{_FIRST}.value.weight": value}


def _spread(factor: float, attentions: str, config: Config, weights: Weights) -> Weights:
    """Multiply queries and keys, only in last layers: a later one would pass a near-tie around."""
    last = "|".join(rf"{stack}\.{depth - 1}" for stack, depth in config.stacks.items())
    return scaled(weights, {rf"^({last})\.({attentions})\.(query|key)\.": factor})
