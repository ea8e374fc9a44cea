"""Naming what is wrong with an accumulated loss: a mean of means, or a constant factor."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from redkey_properties.engine.context import ProbeContext
from redkey_properties.probes.data.loss_sample import SCORING, Scored
from redkey_spec.claims import loss
from redkey_spec.inputs import Floats, Ids
from redkey_spec.relations import Same
from redkey_spec.subjects.data import Loss

_MOST_STEPS = 64  # into which a batch of any size may be cut
_NEAR = 0.01  # relative; a factor is named after a round number that is this near

# Ways to make one loss of micro-batches, given the mean, the scored tokens and the rows of each.
_WAYS: dict[str, Callable[[Floats, Floats, Ids], float]] = {
    "a mean of means, over {}": lambda means, tokens, rows: means.mean(),
    "a mean of means, over {}, each weighted by its rows and not by its scored tokens": (
        lambda means, tokens, rows: means @ rows / rows.sum()
    ),
    "a sum of means, over {}, which weighs tokens as a mean of means does": (
        lambda means, tokens, rows: means.sum()
    ),
    "a mean of means, over {}, that is divided by their number twice": (
        lambda means, tokens, rows: means.mean() / len(means)
    ),
    "off by a constant factor at each batch size: it is added up rightly over {}, and then "
    "divided by their number": lambda means, tokens, rows: means @ tokens / tokens.sum() / len(means),
}


@dataclass(frozen=True)
class Cause:
    """A formula that gives a wrong loss's values, on batches with a label in every row."""

    accumulation: str  # in words; empty if only the factor is wrong
    formula: Callable[[Scored], float]
    factor: float

    def explains(self, batch: Scored) -> bool:
        return batch.agree(Same(batch.value / self.factor, np.asarray(self.formula(batch))))


class Fit(NamedTuple):
    misfit: float
    factor: float  # exactly 1, if rounding allows that


def fit_factor(batches: Iterable[Scored], due: Iterable[float]) -> Fit | None:
    """The one number by which each batch's value differs from what is `due`, if there is one."""
    low, high, ratios = -np.inf, np.inf, []
    for batch, value in zip(batches, due, strict=True):
        ratios.append(ratio := batch.value / value)
        slack = abs(ratio * batch.tolerance(value) / value)
        low, high = max(low, ratio - slack), min(high, ratio + slack)
        if not np.isfinite(ratio) or low > high:
            return None
    factor = 1.0 if low <= 1 <= high else float(np.median(ratios))
    # Rounded, so that of two formulas with the same values the earlier is named.
    return Fit(round(abs(np.divide(ratios, factor) - 1).mean(), 9), factor) if factor else None


def constant_factor(factor: float) -> str:
    """It in words, with its likely reason."""

    def near(value: float) -> bool:
        return abs(factor - value) <= _NEAR * abs(factor)

    if (steps := round(1 / factor)) > 1 and near(1 / steps):
        return f"a constant factor of 1/{steps}, as from dividing by the accumulation steps twice"
    if (steps := round(factor)) > 1 and near(steps):
        return f"a constant factor of {steps}, as from multiplying by the steps or the devices"
    if near(1 / np.log(2)):
        return "a constant factor of 1 / ln 2: it is in bits, not in nats"
    return f"a constant factor of {factor:.3g}"


def find_cause(context: ProbeContext[Loss]) -> Cause | None:
    """What gives the values of the whole sample. None if they are right, or if nothing does."""
    sample = [
        batch
        for batch in SCORING.sample(context)
        if np.isfinite(batch.value) and batch.scored.any(axis=1).all()
    ]
    if all(batch.agree(loss.cross_entropy(batch)) for batch in sample):
        return None
    if fit := fit_factor(sample, map(_right_value, sample)):
        return Cause("", _right_value, fit.factor)
    single_rows = [batch for batch in sample if len(batch.labels) == 1]
    if not single_rows or not fit_factor(single_rows, map(_right_value, single_rows)):
        return None  # the terms themselves are wrong

    # Tall batches tell formulas apart, so they come first and end most attempts at once.
    sample.sort(key=lambda batch: -len(batch.labels))
    fits = []
    for micro_batches, cut in _cuts(len(sample[0].labels)):
        for words, way in _WAYS.items():
            formula = partial(_accumulated, cut=cut, way=way)
            if fit := fit_factor(sample, map(formula, sample)):
                fits.append((fit.misfit, Cause(words.format(micro_batches), formula, fit.factor)))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None


def _right_value(batch: Scored) -> float:
    return float(loss.cross_entropy(batch).other)


def _cuts(most_rows: int) -> Iterator[tuple[str, Callable[[int], Ids]]]:
    """Ways to cut a batch: in words, and as the number of each row's micro-batch."""

    def by_size(size: int, rows: int) -> Ids:
        return np.arange(rows) // size

    def evenly(steps: int, rows: int) -> Ids:  # as numpy.array_split does
        return np.sort(np.arange(rows) % steps)

    def in_chunks(steps: int, rows: int) -> Ids:  # as torch.chunk does
        return by_size(-(-rows // steps), rows)

    def in_turns(steps: int, rows: int) -> Ids:  # as a distributed sampler does
        return np.arange(rows) % steps

    yield "the rows", partial(by_size, 1)
    for size in range(2, most_rows):
        yield f"micro-batches of {size} rows", partial(by_size, size)
    for steps in range(2, min(most_rows, _MOST_STEPS + 1)):
        yield f"{steps} micro-batches", partial(evenly, steps)
        yield f"{steps} micro-batches", partial(in_chunks, steps)
        yield f"{steps} micro-batches that take the rows in turns", partial(in_turns, steps)


def _accumulated(
    batch: Scored, cut: Callable[[int], Ids], way: Callable[[Floats, Floats, Ids], float]
) -> float:
    sums, counts = batch.by_row
    part = cut(len(sums))  # [B]
    tokens = np.bincount(part, counts)
    return float(way(np.bincount(part, sums) / tokens, tokens, np.bincount(part)))
