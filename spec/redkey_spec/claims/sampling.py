"""Sampling: the logits are scaled and filtered, and one token is drawn from their softmax.

Each setting is a step from logits [V] to logits [V], with minus infinity for a token that it drops.
So each step sees what the last one left, renormalised. Where tokens are tied at the edge of a
filter, a sampler may keep any of them; the steps here keep the first.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.errors import brief
from redkey_spec.facts import SamplerFacts
from redkey_spec.inputs import Floats, Ids
from redkey_spec.relations import BANDS, Exact, Share
from redkey_spec.row_counts import percent
from redkey_spec.softmax import softmax

_SOFTMAX = "Transformer, section 3.4"
_FILTERS = "transformers' logits_process.py"
_OTHER_ORDER = {
    "other_order": "The temperature, top-p and min-p apply in another order, as in llama.cpp, "
    "where the temperature comes last."
}
_DISTANCES = *range(1, 17), 32, 64, 128  # between neighbours
_COPIED = 0.499  # how far their share moves if they always match; a pass must rule that out
_MISSED_BY_CHANCE = 1e-11  # for one look at one design: a claim has at most 32, and three looks
_ID_BANDS = 32


def temperature(logits: Floats, value: float) -> Floats:
    return logits / value


def top_k(logits: Floats, k: float) -> Floats:
    """Keep the k likeliest tokens."""
    ranks = np.argsort(np.argsort(-logits, kind="stable"), kind="stable")
    return np.where(ranks < k, logits, -np.inf)


def top_p(logits: Floats, p: float) -> Floats:
    """Keep the likeliest tokens until they hold p, with the one that crosses it."""
    held = np.cumsum(np.sort(softmax(logits))[::-1])
    return top_k(logits, int(np.sum(held < p)) + 1)


def min_p(logits: Floats, p: float) -> Floats:
    """Keep the tokens that are at least p times as likely as the likeliest."""
    return np.where(np.exp(logits - logits.max()) >= p, logits, -np.inf)


class Step(NamedTuple):
    keyword: str
    apply: Callable[[Floats, float], Floats]
    value: float


def declared_steps(sampler: SamplerFacts) -> tuple[Step, ...]:
    """In the order in which they apply, without those that change nothing."""
    if sampler.greedy:
        return (Step("top_k", top_k, 1),)
    idle = {temperature: 1, top_k: None, top_p: 1, min_p: 0}
    settings = ((step, getattr(sampler, step.__name__)) for step in idle)
    return tuple(
        Step(step.__name__, step, float(value))
        for step, value in settings
        if value not in (None, idle[step])
    )


def chances(logits: Floats, steps: Sequence[Step]) -> Floats:
    """Of each token being drawn. [V] -> [V]"""
    logits = logits.astype(np.float64)
    for step in steps:
        logits = step.apply(logits, step.value)
    return softmax(logits)


def _worked_example() -> list[str]:
    before = np.array([0.5, 0.25, 0.15, 0.1])
    lines = [f"{'chances':16} {' '.join(f'{chance:.2f}' for chance in before)}"]
    for apply, value in (temperature, 0.5), (top_k, 2), (top_p, 0.8), (min_p, 0.4):
        after = softmax(apply(np.log(before), value))
        setting = f"{apply.__name__}={value}"
        lines.append(f"{setting:16} {' '.join(f'{chance:.2f}' for chance in after)}")
    return lines


class Counts(NamedTuple):
    """How often each token was drawn from one design of logits, and how likely it should be.

    The arrays are [V], the likeliest token first. Only `by_id` has them otherwise.
    """

    design: str
    drawn: Ids
    least: Floats  # a token's chance is a range, where some are tied at the edge of a filter
    most: Floats
    rounding: float  # in float32 the chance of any group of tokens may be so far off

    @property
    def strays(self) -> int:
        return int(self.drawn[self.most == 0].sum())

    @property
    def too_many_to_miss(self) -> float:
        """What is due so often is not missed by chance, among so many tokens and tails."""
        return float(np.log(2 * (np.count_nonzero(self.least) or 1) / _MISSED_BY_CHANCE))

    @property
    def missed(self) -> range:
        """Ranks that were never drawn, beyond all chance: all from some rank on, or one alone."""
        too_likely = self.too_many_to_miss / self.drawn.sum() + self.rounding
        after = np.flatnonzero(self.drawn)[-1] + 1
        if self.least[after:].sum() >= too_likely:
            return range(after, np.count_nonzero(self.least))
        alone = np.flatnonzero((self.drawn == 0) & (self.least >= too_likely))
        return range(alone[-1], alone[-1] + 1) if len(alone) else range(0)


@claim("sampling.output", source=_SOFTMAX)
def output(ids: Any, rows: int, vocab_size: int) -> Iterator[Exact]:
    """A sampler returns one id of the vocabulary for each row of logits."""
    is_array, given = isinstance(ids, np.ndarray), f"for logits[{rows}, {vocab_size}]"
    are_whole = is_array and ids.dtype.kind in "iu"
    what = f"{ids.dtype} numbers" if is_array else brief(ids)
    yield Exact(are_whole, f"`sample` should return whole numbers [B], not {what}")
    if are_whole:
        wanted = f"The ids must have the shape [{rows}]"
        yield Exact(ids.shape == (rows,), f"{wanted}, not {list(ids.shape)}, {given}")
        for stray in ids[(ids < 0) | (ids >= vocab_size)][:1]:
            yield Exact(False, f"An id must be from 0 to {vocab_size - 1}, not {stray}, {given}")


@claim("sampling.independent", source=_SOFTMAX, rests_on=["sampling.output"])
def independent(ids: Ids) -> Iterator[Share]:
    """Each row of a batch, and each call, is a draw of its own.

    `ids` [calls, rows] are all drawn from the same logits. A neighbour shares a draw's call or its
    row, and a stranger shares neither. Whatever the chances are, the draw is as likely to equal one
    as the other. No draw is used twice in a share, so its test is exact.
    """
    for by, lines in ("rows apart", ids), ("calls apart", ids.T[::-1]):
        own, other = lines[0 : len(lines) - 1 : 2], lines[1::2]
        places = np.arange(length := lines.shape[1])
        for distance in (distance for distance in _DISTANCES if 2 * distance <= length):
            first = places[(places // distance % 2 == 0) & (places + distance < length)]
            neighbour, stranger = (own[:, first] == x[:, first + distance] for x in (own, other))
            yield Share(
                "matches with a neighbour",
                neighbour[neighbour != stranger],
                least=0.5,
                most=0.5,
                needed=_COPIED if distance == 1 else None,
                by=by,
                groups=[str(distance)],
            )


def _never(name: str, hits: int, counts: Counts) -> Share:
    """In float32, chances sum to a little under 1, and a draw may fall into that gap."""
    draws, design = counts.drawn.sum(), [counts.design]
    return Share(name, hits, 0, counts.rounding, draws, by="design", groups=design)


@claim(
    "sampling.allowed",
    source=_FILTERS,
    rests_on=["sampling.independent"],
    variants=_OTHER_ORDER,
    figures=_worked_example,
)
def allowed(counts: Counts) -> Share:
    """No token is drawn that top-k, top-p or min-p drops; a greedy sampler takes the likeliest."""
    return _never("tokens that should never be drawn", counts.strays, counts)


@claim("sampling.reachable", source=_FILTERS, rests_on=["sampling.allowed"], variants=_OTHER_ORDER)
def reachable(counts: Counts) -> Exact:
    """Every token that the filters keep is drawn, given enough draws."""
    ranks = counts.missed
    first, last = f"{ranks.start + 1:,}", f"{ranks.stop:,}"
    which = f"tokens of rank {first} to {last} were" if ranks[1:] else f"token of rank {first} was"
    return Exact(
        not ranks,
        f"With {counts.design}, the {which} never drawn in {counts.drawn.sum():,} draws, despite a "
        f"chance of {percent(counts.least[ranks.start : ranks.stop].sum())}",
    )


def _in_groups(counts: Counts, by: str, names: Sequence[str], starts: Sequence[int]) -> Share:
    """A new group of tokens starts at each of these."""
    arrays = counts.drawn, counts.least, counts.most
    hits, least, most = (np.add.reduceat(each, starts, axis=-1) for each in arrays)
    least, most = (least - counts.rounding).clip(0, 1), (most + counts.rounding).clip(0, 1)
    fields = hits, least, most, hits.sum(axis=-1, keepdims=True), np.arange(len(starts))
    hits, least, most, draws, group = (each.ravel() for each in np.broadcast_arrays(*fields))
    return Share("draws", hits, least, most, draws).grouped(by, names, group)


@claim(
    "sampling.frequencies", source=_FILTERS, rests_on=["sampling.reachable"], variants=_OTHER_ORDER
)
def frequencies(counts: Counts) -> Share:
    """Tokens are drawn as often as the softmax of the scaled and filtered logits says.

    So is any group of them: here the likeliest one by one, and the others in doubling bands.
    """
    starts = [
        n for n in (0, 1, 2, 3, *(2**power for power in range(2, 21))) if n < len(counts.drawn)
    ]
    names = [f"{band} with {counts.design}" for band in BANDS[: len(starts)]]
    return _in_groups(counts, "rank", names, starts)


@frequencies.clause
def of_the_leader(counts: Counts, needed: float) -> Share:
    """The main share, which must be able to show a deviation of `needed`."""
    _, hits, least, most, draws, *_ = _in_groups(counts, "", [], [0, 1])
    return Share("draws of a leading token", hits[0], least[0], most[0], draws[0], needed)


@frequencies.clause
def by_id(counts: Counts) -> Share:
    """The first id, the last, and bands between. The arrays are [layouts,V], in the ids' order."""
    width = counts.drawn.shape[1]
    edges = np.unique([0, *np.linspace(1, width - 1, _ID_BANDS + 1).astype(int), width]).tolist()
    names = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise(edges)]
    return _in_groups(counts, "id", names, edges[:-1])


@claim(
    "sampling.banned",
    source=_FILTERS,
    rests_on=["sampling.allowed"],
    consults=["sampling.frequencies"],
)
def banned(counts: Counts, logits: Floats) -> Share:
    """A token whose logit is minus infinity is never drawn."""
    return _never("banned tokens", counts.drawn[np.isneginf(logits)].sum(), counts)


@claim("sampling.shift", source=_SOFTMAX, rests_on=["sampling.frequencies"])
def shift(counts: Counts) -> Iterator[Share]:
    """Adding a constant to a row of logits changes nothing.

    `counts` has the draws with the constant, and the chances without it.
    """
    yield from (allowed(counts), frequencies(counts))
