"""The shapes that are tried, and the inputs that are made for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from redkey_properties.engine.trial import Trial
from redkey_properties.floats.rounding import ROUNDINGS
from redkey_properties.subjects.attention import Attention
from redkey_properties.subjects.base import compiles_each_shape
from redkey_spec.attention_equation import AttentionInputs, visible
from redkey_spec.inputs import Floats, Mask

FAR = 1000.0  # a score whose exponential overflows even float64
TIED_BEYOND = 1e5  # larger scores tie exactly or lie far apart, so their last bits change nothing
IDLE_SINK = -1e4  # for a function that must have one. Minus infinity is no fair input
# The largest score is anywhere, in the last tile or in the first.
SLOPES = "level", "rising", "falling"
EXTREMES = "above", "below", "leap up", "leap down"
PADDINGS = "left", "right", "middle", "holes"
TILES = 16, 32, 64, 128, 256, 512, 1024, 2048

_LONGEST, _LONGEST_CACHE = 2048, 2**17  # unless a max_length is declared, and even then
_SMALL, _LARGEST = 2**15, 2**25  # pairs of a query and a key
_TALLEST = 257  # the square that every claim gets
_SPREAD, _SLOPE = 1.5, 6.0  # of ordinary scores: their deviation, and how far the ends are from 0
_APART = 8.0  # two scores, of which the lower has too little weight for its rounding to show
_HIDDEN_SHARES = 0.8, 0.4, 0.0  # by row
_TAIL = 3.5  # a peak outweighs all other keys together by this exponent, so they get 3%
_TAIL_SPREAD, _TAIL_VALUE = 0.5, 8.0  # the deviation of their scores, and the mean of their values
_LOUD = 4  # times as large are the keys and values that `keep` hides


class Widths(NamedTuple):
    key: int  # and the query's
    value: int

    def __str__(self) -> str:
        return str(self.key) if self.key == self.value else f"{self.key}/{self.value}"


@dataclass(frozen=True)
class AttentionCase:
    queries: int
    keys: int
    widths: Widths
    rows: int = 1
    heads: int = 1
    group: int = 1  # query heads that share a key head
    scores: str = "level"  # one of SLOPES or of EXTREMES, or "tied" or "peak"
    size: float = _SPREAD  # of the scores
    padding: str = ""
    bias: bool = False
    scale: float | None = None  # in units of 1 / sqrt(W)
    sinks: bool = False
    seed: int = 0

    def __str__(self) -> str:
        query = [self.rows, self.heads, self.queries, self.widths.key]
        key = [self.rows, self.heads // self.group, self.keys, self.widths.key]
        parts = [f"query{query}", f"key{key}"]
        if self.widths.value != self.widths.key:
            parts.append(f"value{[*key[:3], self.widths.value]}")
        if self.sinks:
            parts.append("sinks")
        if self.padding:
            parts.append(f"keep ({self.padding} hidden)")
        if self.bias:
            parts.append("a bias")
        if self.scale:
            parts.append(f"scale={self.scale / math.sqrt(self.widths.key):.4g}")
        scores = {
            "above": f"scores near {self.size:,.6g}",
            "below": f"scores near -{self.size:,.6g}",
            "leap up": f"scores that leap from -{self.size:,.6g} to {self.size:,.6g}",
            "leap down": f"scores that leap from {self.size:,.6g} to -{self.size:,.6g}",
            "tied": f"scores of {self.size:,g}",
            "peak": "one score far above all others",
        }
        return ", ".join(parts + ([scores[self.scores]] if self.scores in scores else []))

    @property
    def extra_queries(self) -> int:
        return max(self.queries - self.keys, 0)

    @property
    def pairs(self) -> int:
        """Of a query and a key, in all rows and heads."""
        return self.rows * self.heads * self.queries * self.keys

    def suits(self, subject: Attention) -> bool:
        """Whether the subject is declared to take it, and every query has a key to read."""
        queries, keys = self.queries, self.keys
        if max(queries, keys) > longest(subject) or queries * keys > _LARGEST:
            return False
        if queries <= keys:
            return queries == keys or not subject.equal_lengths
        return not subject.equal_lengths and bool(visible(subject, queries, keys).any(axis=1).all())


def longest(subject: Attention) -> int:
    return subject.max_length or max(_LONGEST, 2 * (subject.window or 0))


def declared_widths(subject: Attention) -> list[Widths]:
    """The narrowest come first."""
    values = subject.value_widths
    pairs = ((w, v) for w in subject.head_widths for v in ([w] if values is None else values))
    return sorted({Widths(int(key), int(value)) for key, value in pairs})


def planned_shapes(
    trial: Trial[Attention], subject: Attention, widths: Sequence[Widths], large: bool
) -> list[AttentionCase]:
    """The smallest come first. Without `large`, only those that cost little."""
    most = min(longest(subject), _LONGEST_CACHE)
    *tiles, beyond = TILES[: trial.effort(5, 7, 8)]
    lengths = [(1, 1), (1, 2), (2, 2), (3, 3), (4, 4), (5, 2), (2, 5), (9, 9), (1, most), (7, most)]
    few_shapes = compiles_each_shape(subject)
    for tile in tiles:
        lengths += [(tile + 1, tile + 1), (tile, tile), (1, tile + 1), (tile + 1, 2 * tile + 3)]
        if not few_shapes:
            lengths += [(tile - 1, tile - 1), (1, tile), (3, 3 * tile - 1), (tile + 3, tile - 5)]
    lengths.append((min(most, beyond + 1),) * 2)
    if window := subject.window:
        lengths += [(1, window), (3, window + 4), (1, min(2 * window + 1, most))]
        needs_square = subject.equal_lengths or subject.align == "start"
        lengths += [(min(window + 2, most),) * 2] * (needs_square or window <= beyond)

    cases = []
    for index, (queries, keys) in enumerate(sorted(set(lengths), key=lambda n: (n[0] * n[1], n))):
        case = AttentionCase(queries, keys, widths[0], seed=index)
        if queries * keys <= _SMALL and keys <= _LONGEST:
            width, (rows, heads) = widths[index % len(widths)], [(2, 3), (3, 2), (1, 2)][index % 3]
            case = replace(case, widths=width, rows=rows, heads=heads)
            is_costly = keys * (queries + sum(width)) > _SMALL // 2
            cases.append(replace(case, rows=1, heads=2) if is_costly else case)
        elif large or queries < TILES[0] or queries == keys == _TALLEST:
            cases.append(case)
    cases += [AttentionCase(2, 2, width, 2, 2, seed=width.key) for width in widths]
    cases.append(AttentionCase(2, 2, widths[0], rows=17, heads=33))
    return [case for case in cases if case.suits(subject)]


def build_inputs(subject: Attention, case: AttentionCase, seed: int) -> AttentionInputs:
    """In float64, with values that the subject's precision holds exactly."""
    rng = np.random.default_rng([seed, case.seed])
    query = rng.standard_normal((case.rows, case.heads, case.queries, case.widths.key))
    shape = case.rows, case.heads // case.group, case.keys
    key, value = (rng.standard_normal((*shape, width)) for width in case.widths)
    # The first feature alone sets a score of 1 where the query's and the key's are both `unit`.
    unit = case.widths.key**0.25
    if case.scores == "peak":
        _add_peak(subject, query, key, value)
    elif case.scores in (*EXTREMES, "tied"):
        root = unit * math.sqrt(case.size)
        if case.size > TIED_BEYOND:  # a power of two is scaled exactly, in any order
            root = 2.0 ** round(math.log2(root))
        query[...] = 0
        query[..., 0], key[..., 0] = root, root * _levels(case, rng)
    else:
        query *= case.size
        if case.scores != "level":
            query[..., 0] = unit if case.scores == "rising" else -unit
            key[..., 0] = unit * np.linspace(-_SLOPE, _SLOPE, case.keys)
    keep = _keep(subject, case, rng) if case.padding else None
    if keep is not None and case.scores not in EXTREMES:
        key, value = (np.where(keep[:, None, :, None], x, _LOUD * x) for x in (key, value))
    rounded = ROUNDINGS[subject.precision]
    bias = rounded(rng.normal(0, _SPREAD, (*query.shape[:3], case.keys))) if case.bias else None
    scale = case.scale and case.scale / math.sqrt(case.widths.key)
    sinks = rounded(_sinks(subject, case, rng)) if case.sinks else None
    if sinks is None and subject.extras["attend"].get("sinks"):
        sinks = rounded(np.full(case.heads, IDLE_SINK))  # which the farthest scores do feel
    return AttentionInputs(rounded(query), rounded(key), rounded(value), keep, bias, scale, sinks)


def _sinks(subject: Attention, case: AttentionCase, rng: np.random.Generator) -> Floats:
    """[H]. From one that a single key outweighs, to one that outweighs all that a query reads."""
    read, cap = min(case.keys, subject.window or case.keys), subject.softcap
    level = cap * math.tanh(case.size / cap) if cap and case.scores == "tied" else 0
    return level + rng.uniform(-_SPREAD, math.log(read) + 2 * _SPREAD, case.heads)


def _add_peak(subject: Attention, query: Floats, key: Floats, value: Floats) -> None:
    """One key has nearly all weight and a value of 0, so that the many small weights show."""
    read = np.flatnonzero(visible(subject, query.shape[2], key.shape[2])[-1])
    unit = query.shape[-1] ** 0.25
    query *= _TAIL_SPREAD
    query[..., 0], key[..., 0] = unit, -unit * (math.log(len(read)) + _TAIL)
    value += _TAIL_VALUE
    key[:, :, read[0]] = value[:, :, read[0]] = 0


def _levels(case: AttentionCase, rng: np.random.Generator) -> Floats:
    """[S]. Two scores tie exactly or are far apart, so that no precision blurs the answer."""
    if case.scores == "tied":
        return np.ones(case.keys)
    later = np.arange(case.keys) >= case.keys * 3 // 4
    signs = {"above": 1, "below": -1, "leap up": 2 * later - 1, "leap down": 1 - 2 * later}
    if case.size < 16 * _APART:  # where a sixteenth would not be far
        return np.asarray(signs[case.scores] - rng.choice([0, _APART / case.size], case.keys))
    sizes = [1, 2 if case.size > TIED_BEYOND else 1.0625]
    return np.asarray(signs[case.scores] * rng.choice(sizes, case.keys))


def _keep(subject: Attention, case: AttentionCase, rng: np.random.Generator) -> Mask:
    """[B,S]"""
    place = (np.arange(case.keys) + 0.5) / case.keys
    order = {
        "left": place,
        "right": 1 - place,
        "middle": abs(2 * place - 1),
        "holes": rng.permutation(place),
    }
    keep = order[case.padding] >= np.resize(_HIDDEN_SHARES, case.rows)[:, None]
    readable = visible(subject, case.queries, case.keys)  # [T,S]
    for kept in keep:
        has_a_key = (readable & kept).any(axis=1)
        while not has_a_key.all():
            last = np.flatnonzero(readable[has_a_key.argmin()])[-1]
            kept[last] = True
            has_a_key |= readable[:, last]
    return np.asarray(keep)
