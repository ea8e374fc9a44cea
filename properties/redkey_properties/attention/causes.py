"""Known mistakes, each as the equation with one thing changed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, attention, scores
from redkey_spec.inputs import Floats
from redkey_spec.softmax import softmax

Equation = Callable[[Attention, AttentionInputs], Floats]
Causes = Iterator[tuple[str, Equation]]  # each with what to say of it


def _declared(**facts: Any) -> Equation:
    return lambda subject, inputs: attention(replace(subject, **facts), inputs)


def _given(change: Callable[[AttentionInputs], dict[str, Any]]) -> Equation:
    return lambda subject, inputs: attention(subject, replace(inputs, **change(inputs)))


def _weighted(weights: Callable[[Floats], Floats]) -> Equation:
    """`weights` takes the place of the softmax."""
    return lambda subject, x: weights(scores(subject, x)) @ x.by_query_head(x.value)


def _unmasked(subject: Attention, inputs: AttentionInputs) -> Floats:
    return scores(replace(subject, causal=False, window=None), replace(inputs, keep=None))


def with_scale(scale: Callable[[AttentionInputs], float]) -> Equation:
    return _given(lambda inputs: {"scale": scale(inputs)})


def with_cap(cap: float) -> Equation:
    return _declared(softcap=cap)


def with_bias_times(factor: float) -> Equation:
    return _given(lambda x: {} if x.bias is None else {"bias": factor * x.bias})


def with_capped_bias(subject: Attention, inputs: AttentionInputs) -> Floats:
    uncapped, cap = scores(replace(subject, softcap=None), inputs), subject.softcap or math.inf
    capped = np.where(np.isinf(uncapped), -np.inf, cap * np.tanh(uncapped / cap))
    return softmax(capped) @ inputs.by_query_head(inputs.value)


def of_the_mask(subject: Attention, lengths: list[int]) -> Causes:
    """`lengths` are guesses at an undeclared window."""
    other = "start" if subject.align == "end" else "end"
    aligned = (
        f'the queries are aligned to the {other} of the keys. If so meant, declare align="{other}"'
    )
    yield aligned, _declared(align=other)
    if subject.causal:
        yield "no causal mask is applied", _declared(causal=False)
        yield "the diagonal is one key too far ahead", partial(_with_diagonal, 1)
        yield "the diagonal is one key short", partial(_with_diagonal, -1)
    else:
        yield "it is causal. Declare causal=True", _declared(causal=True)
        start = 'it is causal, from the first key. Declare causal=True and align="start"'
        yield start, _declared(causal=True, align="start")
    if subject.window:
        yield "the window is ignored", _declared(window=None)
    for window in lengths:
        if window > 1:
            yield f"the window is {window}, in |query - key| < window", _declared(window=window)


def _with_diagonal(offset: int, subject: Attention, inputs: AttentionInputs) -> Floats:
    found = scores(replace(subject, causal=False), inputs)
    queries, keys = found.shape[2:]
    first = keys - queries if subject.align == "end" else 0
    readable = np.tri(queries, keys, first + offset, dtype=bool)
    return softmax(np.where(readable, found, -np.inf)) @ inputs.by_query_head(inputs.value)


def of_the_arguments(subject: Attention) -> Causes:
    def tiled(x: AttentionInputs) -> dict[str, Floats]:
        heads = np.arange(x.query.shape[1]) % x.key.shape[1]
        return {"key": x.key[:, heads], "value": x.value[:, heads]}

    def bias(change: Callable[[Floats, AttentionInputs], Floats]) -> Equation:
        return _given(lambda x: {} if x.bias is None else {"bias": change(x.bias, x)})

    yield "query head h reads key head h % G, as when the keys are tiled", _given(tiled)
    yield "`keep` is ignored", _given(lambda _: {"keep": None})
    yield "`bias` is ignored", _given(lambda _: {"bias": None})
    yield "`scale` is ignored", _given(lambda _: {"scale": None})
    yield (
        "the first row's `keep` is used for every row",
        _given(lambda x: {"keep": None if x.keep is None else x.keep[:1]}),
    )
    yield "the bias is scaled with the scores", bias(lambda bias, x: bias * x.scale_in_force)
    yield "exp2 is used, and the bias lacks the factor log2(e)", with_bias_times(math.log(2))
    yield "the first row's bias is used for every row", bias(lambda bias, _: bias[:1])
    yield "the first head's bias is used for every head", bias(lambda bias, _: bias[:, :1])
    if subject.causal:
        yield "the causal mask is dropped when `keep` is given", _not_causal_with_keep


def _not_causal_with_keep(subject: Attention, inputs: AttentionInputs) -> Floats:
    return attention(replace(subject, causal=inputs.keep is None), inputs)


def of_the_scale(subject: Attention) -> Causes:
    yield "the scores are not scaled", with_scale(lambda _: 1)
    yield "the scale is applied twice, or is 1 / W", with_scale(lambda x: x.scale_in_force**2)
    yield (
        "the scale is 1 / sqrt(H * W), from the width of all heads",
        with_scale(lambda x: x.scale_in_force / math.sqrt(x.query.shape[1])),
    )
    yield (
        "exp2 is used without the factor log2(e)",
        with_scale(lambda x: x.scale_in_force * math.log(2)),
    )
    if subject.softcap:
        yield "the cap is ignored", _declared(softcap=None)
        yield "the scores are clipped at the cap, without tanh", _clipped
        yield "the cap is applied before the scale", _capped_before_the_scale
        yield "the cap is applied after the mask, which it undoes", _capped_after_the_mask


def _clipped(subject: Attention, inputs: AttentionInputs) -> Floats:
    found, cap = scores(replace(subject, softcap=None), inputs), subject.softcap or math.inf
    clipped = np.where(np.isinf(found), found, found.clip(-cap, cap))
    return softmax(clipped) @ inputs.by_query_head(inputs.value)


def _capped_before_the_scale(subject: Attention, inputs: AttentionInputs) -> Floats:
    cap = subject.softcap and subject.softcap * inputs.scale_in_force
    return attention(replace(subject, softcap=cap), inputs)


def _capped_after_the_mask(subject: Attention, inputs: AttentionInputs) -> Floats:
    found = np.maximum(scores(subject, inputs), -(subject.softcap or math.inf))
    return softmax(found) @ inputs.by_query_head(inputs.value)


def of_the_softmax() -> Causes:
    def shifted_by(shift: Callable[[Floats], Any]) -> Equation:
        def weights(scores: Floats) -> Floats:
            powers = np.exp(scores - shift(scores))
            return np.asarray(powers / powers.sum(axis=-1, keepdims=True))

        return _weighted(weights)

    def with_hidden_maximum(subject: Attention, inputs: AttentionInputs) -> Floats:
        highest = _unmasked(subject, inputs).max(axis=-1, keepdims=True)
        return shifted_by(lambda _: highest)(subject, inputs)

    def hidden_after(subject: Attention, inputs: AttentionInputs) -> Floats:
        weights = softmax(_unmasked(subject, inputs)) * np.isfinite(scores(subject, inputs))
        return weights @ inputs.by_query_head(inputs.value)

    yield "the maximum is never subtracted from the scores", shifted_by(lambda _: 0)
    yield (
        "the running maximum starts at 0, not at minus infinity",
        shifted_by(lambda scores: scores.max(axis=-1, keepdims=True).clip(0)),
    )
    yield "the maximum is taken over the hidden keys too", with_hidden_maximum
    yield "keys are hidden after the softmax, which is not normalised again", hidden_after
    yield "the softmax runs over the queries", _weighted(lambda scores: softmax(scores.mT).mT)


def of_the_tiles(tiles: list[int]) -> Causes:
    for tile in tiles:
        where = f"in tiles of {tile} keys,"
        for lost in ("sum",), ("output",), ("sum", "output"):
            said = f"{where} the running {' and '.join(lost)} {'are' if len(lost) > 1 else 'is'}"
            yield f"{said} not rescaled when the maximum grows", partial(_online, tile, lost)
        dropped = f"{where} a last one that is not full is dropped"
        yield dropped, _first(partial(_in_whole_tiles, tile, 0))
        yield dropped, _first(partial(_in_whole_tiles, tile, 1))
        yield f"{where} the zeros that fill the last one are read", partial(_filled, tile)
        yield f"only the first {tile} keys are read", _first(partial(min, tile))
        yield (
            f"in tiles of {tile} queries, a last one that is not full is left at 0",
            partial(_whole_queries, tile),
        )
    for tile in tiles:
        hidden = "a first tile that is wholly hidden gives minus infinity less minus infinity"
        yield hidden, partial(_online, tile, ())


def _online(
    tile: int, lost: tuple[str, ...], subject: Attention, inputs: AttentionInputs
) -> Floats:
    """The softmax in one pass over the tiles. Unless a rescale is lost, none is guarded."""
    found, value = scores(subject, inputs), inputs.by_query_head(inputs.value)
    highest = np.full((*found.shape[:3], 1), -1e30 if lost else -np.inf)
    total, output = np.zeros_like(highest), np.zeros_like(inputs.query)
    for start in range(0, found.shape[-1], tile):
        part = found[..., start : start + tile]
        before, highest = highest, np.maximum(highest, part.max(axis=-1, keepdims=True))
        powers, rescale = np.exp(part - highest), np.exp(before - highest)
        total = total * (1 if "sum" in lost else rescale) + powers.sum(axis=-1, keepdims=True)
        output = output * (1 if "output" in lost else rescale)
        output += powers @ value[:, :, start : start + tile]
    return output / total


def _first(count: Callable[[int], int]) -> Equation:
    """Of S keys, only the first `count(S)` are read."""

    def weights(scores: Floats) -> Floats:
        keys = scores.shape[-1]
        return softmax(np.where(np.arange(keys) < count(keys), scores, -np.inf))

    return _weighted(weights)


def _in_whole_tiles(tile: int, at_least: int, keys: int) -> int:
    return max(keys // tile, at_least) * tile


def _whole_queries(tile: int, subject: Attention, inputs: AttentionInputs) -> Floats:
    outputs = attention(subject, inputs)
    outputs[:, :, outputs.shape[2] // tile * tile :] = 0
    return outputs


def _filled(tile: int, subject: Attention, inputs: AttentionInputs) -> Floats:
    found, keys = scores(subject, inputs), inputs.key.shape[2]
    weights = softmax(np.pad(found, [(0, 0)] * 3 + [(0, -keys % tile)]))
    return weights[..., :keys] @ inputs.by_query_head(inputs.value)
