"""Sampling: the logits are scaled and filtered, and one token is drawn from their softmax.

Each setting is a step from logits [V] to logits [V], with minus infinity for a token that it drops.
So each step sees what the last one left, renormalised. Where tokens are tied at the edge of a
filter, a sampler may keep any of them; the steps here keep the first.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.facts import SamplerFacts
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Clauses, Share
from redkey_spec.softmax import softmax

_SOFTMAX = "Transformer, section 3.4"
_FILTERS = "transformers' logits_process.py"
_OTHER_ORDER = {
    "other_order": "The temperature, top-p and min-p apply in another order, as in llama.cpp, "
    "where the temperature comes last."
}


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


@claim("sampling.output", source=_SOFTMAX)
def output(ids: Ids, rows: int, vocab_size: int) -> Clauses:
    """A sampler returns one id of the vocabulary for each row of logits."""
    yield f"The ids must have the shape [{rows}], not {list(ids.shape)}", ids.shape == (rows,)
    yield f"An id must be from 0 to {vocab_size - 1}", (ids >= 0) & (ids < vocab_size)


@claim("sampling.independent", source=_SOFTMAX, rests_on=["sampling.output"])
def independent(drawn: Ids, neighbours: Ids, strangers: Ids) -> Share:
    """Each row of a batch, and each call, is a draw of its own.

    All are drawn from the same logits. A neighbour shares a draw's call or its row, and a stranger
    shares neither. Whatever the chances are, the draw is as likely to equal one as the other.
    """
    one_matches = (drawn == neighbours) != (drawn == strangers)
    return Share("matches with a neighbour", (drawn == neighbours)[one_matches], 0.5, 0.5)


@claim(
    "sampling.allowed",
    source=_FILTERS,
    rests_on=["sampling.independent"],
    variants=_OTHER_ORDER,
    figures=_worked_example,
)
def allowed(counts: Ids, chances: Floats) -> Mask:
    """No token is drawn that top-k, top-p or min-p drops; a greedy sampler takes the likeliest.

    `counts` [V] say how often each token was drawn from the same logits.
    """
    return np.asarray((counts == 0) | (chances > 0))


@claim("sampling.reachable", source=_FILTERS, rests_on=["sampling.allowed"], variants=_OTHER_ORDER)
def reachable(counts: Ids, chances: Floats) -> Mask:
    """Every token that the filters keep is drawn, given enough draws."""
    return np.asarray((counts > 0) | (chances == 0))


@claim(
    "sampling.frequencies", source=_FILTERS, rests_on=["sampling.reachable"], variants=_OTHER_ORDER
)
def frequencies(counts: Ids, chances: Floats, groups: Ids) -> Share:
    """Tokens are drawn as often as the softmax of the scaled and filtered logits says.

    So is any group of them. `groups` [V] numbers each token's group.
    """
    due = np.bincount(groups, chances)
    return Share("draws", np.bincount(groups, counts), due, due, trials=counts.sum())


@claim("sampling.banned", source=_FILTERS, rests_on=["sampling.allowed"])
def banned(counts: Ids, logits: Floats) -> Mask:
    """A token whose logit is minus infinity is never drawn."""
    return np.asarray((counts == 0) | (logits > -np.inf))


@claim("sampling.shift", source=_SOFTMAX, rests_on=["sampling.frequencies"])
def shift(counts_after: Ids, chances_before: Floats, groups: Ids) -> Share:
    """Adding a constant to a row of logits changes nothing."""
    return frequencies(counts_after, chances_before, groups)
