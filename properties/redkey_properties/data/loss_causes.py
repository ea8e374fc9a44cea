"""What is wrong with a loss that is taken in parts: a mean of means, or a constant factor."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from redkey_properties.data.loss_sample import SCORING, Scored
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Loss
from redkey_spec.claims import loss
from redkey_spec.inputs import Floats, Ids
from redkey_spec.relations import Same

_MOST_STEPS = 64  # into which a batch of any size may be cut
_BLOCKS = [2**power for power in range(4, 15)]  # positions that are scored at once, to save memory
_NEAR = 0.01  # relative; a factor is named after a round number that is this near

Cut = Callable[[Ids, Ids], Ids]  # from each position's row and column [B,T], its part [B,T]
Way = Callable[[Floats, Ids, Ids], float]  # from each part's mean, scored tokens and size, one loss

_WAYS: dict[str, Way] = {
    "a mean of means, over {}": lambda means, tokens, sizes: means.mean(),
    "a mean of means, over {}, each weighted by its size and not by its scored tokens": (
        lambda means, tokens, sizes: means @ sizes / sizes.sum()
    ),
    "a sum of means, over {}, which weighs tokens as a mean of means does": (
        lambda means, tokens, sizes: means.sum()
    ),
    "a mean of means, over {}, that is divided by their number twice": (
        lambda means, tokens, sizes: means.mean() / len(means)
    ),
    "off by a constant factor at each batch size: it is added up rightly over {}, and then "
    "divided by their number": (
        lambda means, tokens, sizes: means @ tokens / tokens.sum() / len(means)
    ),
}


@dataclass(frozen=True)
class Cause:
    """A formula that gives a wrong loss's values, on batches with a label in every row."""

    parts: str  # how it is made of parts, in words; empty if only the factor is wrong
    formula: Callable[[Scored], float]
    factor: float

    def explains(self, batch: Scored) -> bool:
        return batch.agree(Same(np.array(batch.value) / self.factor, np.array(self.formula(batch))))

    @property
    def note(self) -> str:
        if not self.parts:
            return f"It is off by {constant_factor(self.factor)}."
        return f"It is {self.parts}{'' if self.factor == 1 else f', times {self.factor:.3g}'}."


class Fit(NamedTuple):
    misfit: float
    factor: float  # exactly 1, if rounding allows that


def fit_factor(batches: Iterable[Scored], due: Iterable[float]) -> Fit | None:
    """The one number by which each batch's value differs from what is `due`, if there is one."""
    low, high, ratios = -np.inf, np.inf, []
    for batch, value in zip(batches, due, strict=True):
        ratios.append(ratio := np.divide(batch.value, value))
        slack = abs(ratio * batch.tolerance(value) / value)
        low, high = max(low, ratio - slack), min(high, ratio + slack)
        if not np.isfinite(ratio) or low > high:
            return None
    factor = 1.0 if low <= 1 <= high else float(np.median(ratios))
    # Rounded, so that of two formulas with the same values the earlier is named.
    return Fit(round(abs(np.divide(ratios, factor) - 1).mean(), 5), factor) if factor else None


def constant_factor(factor: float) -> str:
    """It in words, with its likely reason."""

    def near(value: float) -> bool:
        return abs(factor - value) <= _NEAR * abs(factor)

    if (steps := round(1 / factor)) > 1 and near(1 / steps):
        return f"a constant factor of 1/{steps}, as from a needless division by accumulation steps"
    if (steps := round(factor)) > 1 and near(steps):
        return f"a constant factor of {steps}, as from multiplying by the steps or the devices"
    if near(1 / np.log(2)):
        return "a constant factor of 1 / ln 2: it is in bits, not in nats"
    return f"a constant factor of {factor:.3g}"


def find_cause(trial: Trial[Loss]) -> Cause | None:
    """What gives the values of the whole sample. None if they are right, or if nothing does."""
    sample = [
        batch
        for batch in SCORING.sample(trial)
        if np.isfinite(batch.value) and batch.scored.any(axis=1).all()
    ]
    # Those that are wrong tell formulas apart, so they come first and end most attempts at once.
    sample.sort(key=_is_right)
    if not sample or _is_right(sample[0]):
        return None
    if fit := fit_factor(sample, map(_right_value, sample)):
        return Cause("", _right_value, fit.factor) if fit.factor != 1 else None
    single = [batch for batch in sample if batch.labels.size == 1 + batch.shifts]
    if not single or not fit_factor(single, map(_right_value, single)):
        return None  # the terms themselves are wrong

    fits = []
    for parts, cut in _cuts(max(len(batch.labels) for batch in sample), trial.subject.shifts):
        for words, way in _WAYS.items():
            formula = partial(_in_parts, cut=cut, way=way)
            if fit := fit_factor(sample, map(formula, sample)):
                fits.append((fit.misfit, Cause(words.format(parts), formula, fit.factor)))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None


def _right_value(batch: Scored) -> float:
    return float(loss.cross_entropy(batch).other)


def _is_right(batch: Scored) -> bool:
    return batch.agree(loss.cross_entropy(batch))


def _cuts(most_rows: int, shifts: bool) -> Iterator[tuple[str, Cut]]:
    """The usual ways to cut a batch, each with its parts in words."""

    def by_rows(size: int, row: Ids, _: Ids) -> Ids:
        return row // size

    def evenly(steps: int, row: Ids, _: Ids) -> Ids:  # as numpy.array_split does
        return np.sort(row % steps, axis=0)

    def rounding_up(steps: int, row: Ids, _: Ids) -> Ids:  # as torch.chunk does
        return row // -(-len(row) // steps)

    def in_turns(steps: int, row: Ids, _: Ids) -> Ids:  # as a distributed sampler does
        return row % steps

    def by_columns(size: int, _: Ids, column: Ids) -> Ids:
        return column // size

    def flattened(size: int, dropped: int, row: Ids, column: Ids) -> Ids:
        return np.asarray((row * (row.shape[1] - dropped) + column) // size)

    yield "the rows", partial(by_rows, 1)
    for size in range(2, most_rows):
        yield f"micro-batches of {size} rows", partial(by_rows, size)
    for steps in range(2, min(most_rows, _MOST_STEPS + 1)):
        yield f"{steps} micro-batches", partial(evenly, steps)
        yield f"{steps} micro-batches", partial(rounding_up, steps)
        yield f"{steps} micro-batches that take the rows in turns", partial(in_turns, steps)
    for size in _BLOCKS:
        yield f"blocks of {size:,} columns", partial(by_columns, size)
        for dropped in range(1 + shifts):  # a shift may cut off the last column, or only ignore it
            yield f"chunks of {size:,} positions", partial(flattened, size, dropped)


def _in_parts(batch: Scored, cut: Cut, way: Way) -> float:
    row, column = np.indices(batch.shape)
    part = cut(row, column).ravel()
    sums, tokens = (np.bincount(part, values.ravel()) for values in (batch.terms, batch.scored))
    used = tokens > 0
    return float(way(sums[used] / tokens[used], tokens[used], np.bincount(part)[used]))
