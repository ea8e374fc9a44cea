"""Known mistakes. Each body is the equation with one thing changed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, attention, scores, shares
from redkey_spec.inputs import Floats
from redkey_spec.softmax import softmax

Equation = Callable[[Attention, AttentionInputs, Any], Floats]  # the last is the cause's value
Values = Callable[[Any], list[Any]]  # of the `KernelAnswers` that are to be explained


def _declared(**facts: Any) -> Equation:
    return lambda subject, inputs, _: attention(replace(subject, **facts), inputs)


def _declared_as(fact: str) -> Equation:
    return lambda subject, inputs, value: _declared(**{fact: value})(subject, inputs, None)


def _given(argument: str, changed: Callable[[Any, Any], Any]) -> Equation:
    def equation(subject: Attention, inputs: AttentionInputs, value: Any) -> Floats:
        if argument != "scale" and getattr(inputs, argument) is None:
            return attention(subject, inputs)
        return attention(subject, replace(inputs, **{argument: changed(inputs, value)}))

    return equation


def _weighted(weights: Callable[[Floats, Any], Floats]) -> Equation:
    """`weights` takes the place of the softmax."""
    return lambda subject, x, value: weights(scores(subject, x), value) @ x.by_query_head(x.value)


def _unmasked(subject: Attention, inputs: AttentionInputs) -> Floats:
    return scores(replace(subject, causal=False, window=None), replace(inputs, keep=None))


def _if(fact: str, is_declared: bool = True) -> Values:
    return lambda answers: [None] * (bool(getattr(answers.subject, fact)) == is_declared)


def _tiled_heads(subject: Attention, x: AttentionInputs, _: None) -> Floats:
    heads = np.arange(x.query.shape[1]) % x.key.shape[1]
    return attention(subject, replace(x, key=x.key[:, heads], value=x.value[:, heads]))


_SCALED = _given("scale", lambda x, factor: factor * x.scale_in_force)
_BIAS_TIMES = _given("bias", lambda x, factor: factor * x.bias)

_OF_THE_ARGUMENTS = (
    Cause(
        "attention.heads_tiled",
        "query head h reads key head h % G, as when the keys are tiled",
        _tiled_heads,
    ),
    Cause("attention.keep_ignored", "`keep` is ignored", _given("keep", lambda *_: None)),
    Cause("attention.bias_ignored", "`bias` is ignored", _given("bias", lambda *_: None)),
    Cause("attention.scale_ignored", "`scale` is ignored", _given("scale", lambda *_: None)),
    Cause(
        "attention.keep_of_first_row",
        "the first row's `keep` is used for every row",
        _given("keep", lambda x, _: x.keep[:1]),
    ),
    Cause(
        "attention.bias_scaled",
        "the bias is scaled with the scores",
        _given("bias", lambda x, _: x.bias * x.scale_in_force),
    ),
    Cause(
        "attention.bias_in_base_two",
        "exp2 is used, and the bias lacks the factor log2(e)",
        _BIAS_TIMES,
        lambda _: [math.log(2)],
    ),
    Cause(
        "attention.bias_of_first_row",
        "the first row's bias is used for every row",
        _given("bias", lambda x, _: x.bias[:1]),
    ),
    Cause(
        "attention.bias_of_first_head",
        "the first head's bias is used for every head",
        _given("bias", lambda x, _: x.bias[:, :1]),
    ),
    Cause(
        "attention.keep_replaces_causal",
        "the causal mask is dropped when `keep` is given",
        lambda subject, x, _: attention(replace(subject, causal=x.keep is None), x),
        _if("causal"),
    ),
)


def _sinks_of_key_heads(x: Any, _: None) -> Floats:
    heads = len(x.sinks)
    return np.asarray(x.sinks[np.arange(heads) // (heads // x.key.shape[1])])


def _sinks_over_the_maximum(subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    found = scores(subject, inputs)
    weights = shares(inputs, found - found.max(axis=-1, keepdims=True))
    return weights @ inputs.by_query_head(inputs.value)


def _capped_sinks(subject: Attention, inputs: AttentionInputs, cap: float) -> Floats:
    return _given("sinks", lambda x, _: cap * np.tanh(x.sinks / cap))(subject, inputs, None)


_SINKS_TIMES = _given("sinks", lambda x, factor: factor * x.sinks)

# These come first, as the bodies that replace the softmax know no sinks.
_OF_THE_SINKS = (
    Cause("attention.sinks_ignored", "`sinks` is ignored", _given("sinks", lambda *_: None)),
    Cause(
        "attention.sinks_scaled",
        "the sinks are scaled with the scores",
        _given("sinks", lambda x, _: x.sinks * x.scale_in_force),
    ),
    Cause(
        "attention.sinks_in_base_two",
        "exp2 is used, and the sinks lack the factor log2(e)",
        _SINKS_TIMES,
        lambda _: [math.log(2)],
    ),
    Cause(
        "attention.sink_of_first_head",
        "the first head's sink is used for every head",
        _given("sinks", lambda x, _: x.sinks[:1]),
    ),
    Cause(
        "attention.sinks_of_key_heads",
        "a sink is looked up by the key head, not by the query head",
        _given("sinks", _sinks_of_key_heads),
    ),
    Cause(
        "attention.sinks_over_maximum",
        "the maximum is subtracted from the scores, but not from the sink",
        _sinks_over_the_maximum,
    ),
    Cause(
        "attention.sinks_capped",
        "the sinks are capped with the scores",
        _capped_sinks,
        lambda answers: [cap] if (cap := answers.subject.softcap) else [],
    ),
)


def _own_sinks(answers: Any) -> list[dict[int, Floats]]:
    """For each number of heads, the sinks [H] that would shorten the outputs as they are."""
    if answers.subject.accepts("attend", "sinks"):
        return []
    fits = []
    for inputs, outputs in answers.pairs:
        due = attention(answers.subject, inputs)
        left = (outputs * due).sum(axis=-1) / (due * due).sum(axis=-1)  # [B,H,T]: of the weight
        total = np.exp(scores(answers.subject, inputs)).sum(axis=-1)
        # left = total / (total + exp(sink)), which tells most where it is near a half.
        power = (1 - left).sum(axis=(0, 2)) / (left / total).sum(axis=(0, 2))
        fits.append((np.nan_to_num(np.mean(left * (1 - left))), np.log(power.clip(1e-30))))
    return [{len(sinks): sinks for _, sinks in sorted(fits, key=lambda fit: fit[0])}]


_OWN_SINKS = Cause(
    "attention.own_sinks",
    "each head has a sink in its softmax. If so meant, let `attend` take a `sinks` argument",
    lambda subject, x, sinks: attention(subject, replace(x, sinks=sinks[x.query.shape[1]])),
    _own_sinks,
)


def _with_diagonal(offset: int, subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    found = scores(replace(subject, causal=False), inputs)
    queries, keys = found.shape[2:]
    first = keys - queries if subject.align == "end" else 0
    readable = np.tri(queries, keys, first + offset, dtype=bool)
    return softmax(np.where(readable, found, -np.inf)) @ inputs.by_query_head(inputs.value)


_OF_THE_MASK = (
    Cause(
        "attention.other_alignment",
        'the queries are aligned to the {value} of the keys. If so meant, declare align="{value}"',
        _declared_as("align"),
        lambda answers: ["start" if answers.subject.align == "end" else "end"],
    ),
    Cause(
        "attention.not_causal", "no causal mask is applied", _declared(causal=False), _if("causal")
    ),
    Cause(
        "attention.diagonal_ahead",
        "the diagonal is one key too far ahead",
        partial(_with_diagonal, 1),
        _if("causal"),
    ),
    Cause(
        "attention.diagonal_short",
        "the diagonal is one key short",
        partial(_with_diagonal, -1),
        _if("causal"),
    ),
    Cause(
        "attention.causal",
        "it is causal. Declare causal=True",
        _declared(causal=True),
        _if("causal", False),
    ),
    Cause(
        "attention.causal_from_start",
        'it is causal, from the first key. Declare causal=True and align="start"',
        _declared(causal=True, align="start"),
        _if("causal", False),
    ),
    Cause(
        "attention.window_ignored", "the window is ignored", _declared(window=None), _if("window")
    ),
    Cause(
        "attention.other_window",
        "the window is {value}, in |query - key| < window",
        _declared_as("window"),
        lambda answers: [size for size in answers.sizes if size > 1],
    ),
)


def _clipped(subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    found, cap = scores(replace(subject, softcap=None), inputs), subject.softcap or math.inf
    clipped = np.where(np.isinf(found), found, found.clip(-cap, cap))
    return softmax(clipped) @ inputs.by_query_head(inputs.value)


def _capped_before_the_scale(subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    cap = subject.softcap and subject.softcap * inputs.scale_in_force
    return attention(replace(subject, softcap=cap), inputs)


def _capped_after_the_mask(subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    found = np.maximum(scores(subject, inputs), -(subject.softcap or math.inf))
    return softmax(found) @ inputs.by_query_head(inputs.value)


_OF_THE_SCALE = (
    Cause("attention.unscaled", "the scores are not scaled", _given("scale", lambda *_: 1)),
    Cause(
        "attention.scaled_twice",
        "the scale is applied twice, or is 1 / W",
        _given("scale", lambda x, _: x.scale_in_force**2),
    ),
    Cause(
        "attention.scale_of_all_heads",
        "the scale is 1 / sqrt(H * W), from the width of all heads",
        _given("scale", lambda x, _: x.scale_in_force / math.sqrt(x.query.shape[1])),
    ),
    Cause(
        "attention.scale_of_values",
        "the scale is 1 / sqrt(V), from the width of the values",
        _given("scale", lambda x, _: x.scale or 1 / math.sqrt(x.value.shape[-1])),
    ),
    Cause(
        "attention.keys_cut",
        "only as many features of a key are read as a value has",
        _given("key", lambda x, _: x.key * (np.arange(x.key.shape[-1]) < x.value.shape[-1])),
    ),
    Cause(
        "attention.base_two",
        "exp2 is used without the factor log2(e)",
        _SCALED,
        lambda _: [math.log(2)],
    ),
    Cause("attention.cap_ignored", "the cap is ignored", _declared(softcap=None), _if("softcap")),
    Cause(
        "attention.cap_clips",
        "the scores are clipped at the cap, without tanh",
        _clipped,
        _if("softcap"),
    ),
    Cause(
        "attention.cap_before_scale",
        "the cap is applied before the scale",
        _capped_before_the_scale,
        _if("softcap"),
    ),
    Cause(
        "attention.cap_after_mask",
        "the cap is applied after the mask, which it undoes",
        _capped_after_the_mask,
        _if("softcap"),
    ),
)


def _less(scores: Floats, shift: Any) -> Floats:
    """The softmax, with this subtracted in place of the maximum."""
    powers = np.exp(scores - shift)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _with_hidden_maximum(subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    return _weighted(_less)(subject, inputs, _unmasked(subject, inputs).max(axis=-1, keepdims=True))


def _hidden_afterwards(subject: Attention, inputs: AttentionInputs, _: None) -> Floats:
    weights = softmax(_unmasked(subject, inputs)) * np.isfinite(scores(subject, inputs))
    return weights @ inputs.by_query_head(inputs.value)


_OF_THE_SOFTMAX = (
    Cause(
        "attention.no_maximum",
        "the maximum is never subtracted from the scores",
        _weighted(lambda scores, _: _less(scores, 0)),
    ),
    Cause(
        "attention.maximum_from_zero",
        "the running maximum starts at 0, not at minus infinity",
        _weighted(lambda scores, _: _less(scores, scores.max(axis=-1, keepdims=True).clip(0))),
    ),
    Cause(
        "attention.maximum_of_hidden",
        "the maximum is taken over the hidden keys too",
        _with_hidden_maximum,
    ),
    Cause(
        "attention.hidden_after_softmax",
        "keys are hidden after the softmax, which is not normalised again",
        _hidden_afterwards,
    ),
    Cause(
        "attention.softmax_over_queries",
        "the softmax runs over the queries",
        _weighted(lambda scores, _: softmax(scores.mT).mT),
    ),
)


def _online(
    lost: tuple[str, ...], subject: Attention, inputs: AttentionInputs, tile: int
) -> Floats:
    """The softmax in one pass over the tiles. Unless a rescale is lost, none is guarded."""
    found, value = scores(subject, inputs), inputs.by_query_head(inputs.value)
    highest = np.full((*found.shape[:3], 1), -1e30 if lost else -np.inf)
    total, output = np.zeros_like(highest), np.zeros(inputs.output_shape)
    for start in range(0, found.shape[-1], tile):
        part = found[..., start : start + tile]
        before, highest = highest, np.maximum(highest, part.max(axis=-1, keepdims=True))
        powers, rescale = np.exp(part - highest), np.exp(before - highest)
        total = total * (1 if "sum" in lost else rescale) + powers.sum(axis=-1, keepdims=True)
        output = output * (1 if "output" in lost else rescale)
        output += powers @ value[:, :, start : start + tile]
    return output / total


def _first(count: Callable[[int, int], int]) -> Equation:
    """Of S keys, only the first `count(S, tile)` are read."""

    def weights(scores: Floats, tile: int) -> Floats:
        keys = scores.shape[-1]
        return softmax(np.where(np.arange(keys) < count(keys, tile), scores, -np.inf))

    return _weighted(weights)


def _whole_queries(subject: Attention, inputs: AttentionInputs, tile: int) -> Floats:
    outputs = attention(subject, inputs)
    outputs[:, :, outputs.shape[2] // tile * tile :] = 0
    return outputs


def _filled(subject: Attention, inputs: AttentionInputs, tile: int) -> Floats:
    found, keys = scores(subject, inputs), inputs.key.shape[2]
    weights = softmax(np.pad(found, [(0, 0)] * 3 + [(0, -keys % tile)]))
    return weights[..., :keys] @ inputs.by_query_head(inputs.value)


_IN_TILES = "in tiles of {value} keys,"
_NOT_RESCALED = "not rescaled when the maximum grows"
_DROPPED = f"{_IN_TILES} a last one that is not full is dropped"
_OF_THE_TILES = tuple(
    Cause(f"attention.{name}", words, equation, lambda answers: answers.tiles)
    for name, words, equation in (
        (
            "stale_sum",
            f"{_IN_TILES} the running sum is {_NOT_RESCALED}",
            partial(_online, ("sum",)),
        ),
        (
            "stale_output",
            f"{_IN_TILES} the running output is {_NOT_RESCALED}",
            partial(_online, ("output",)),
        ),
        (
            "nothing_rescaled",
            f"{_IN_TILES} the running sum and output are {_NOT_RESCALED}",
            partial(_online, ("sum", "output")),
        ),
        ("tile_dropped", _DROPPED, _first(lambda keys, tile: keys // tile * tile)),
        ("tile_dropped", _DROPPED, _first(lambda keys, tile: max(keys // tile, 1) * tile)),
        ("filling_read", f"{_IN_TILES} the zeros that fill the last one are read", _filled),
        ("first_tile_only", "only the first {value} keys are read", _first(min)),
        (
            "tile_unwritten",
            "in tiles of {value} queries, a last one that is not full is left at 0",
            _whole_queries,
        ),
        (
            "hidden_tile",
            "a first tile that is wholly hidden gives minus infinity less minus infinity",
            partial(_online, ()),
        ),
    )
)


def _fitted(name: str, words: str, equation: Equation, least: float, most: float) -> Cause:
    return Cause(f"attention.{name}", words, equation, lambda x: [x.fit(equation, least, most)])


_WITH_A_NUMBER = (
    _fitted(
        "bias_factor", "the bias is {value:.3g} times what it should be", _BIAS_TIMES, 1 / 30, 30
    ),
    _fitted(
        "scale_factor", "the scale is {value:.3g} times what it should be", _SCALED, 1 / 30, 30
    ),
    _fitted(
        "fixed_scale",
        "the scale is {value:.3g} whatever the width",
        _given("scale", lambda _, scale: scale),
        1e-3,
        15,
    ),
    _fitted(
        "other_cap", "the scores have a soft cap of {value:.3g}", _declared_as("softcap"), 1, 1000
    ),
)

CAUSES = (
    *_OF_THE_SINKS,
    *_OF_THE_ARGUMENTS,
    *_OF_THE_MASK,
    *_OF_THE_SCALE,
    *_OF_THE_SOFTMAX,
    *_OF_THE_TILES,
    *_WITH_A_NUMBER,
    _OWN_SINKS,
)
