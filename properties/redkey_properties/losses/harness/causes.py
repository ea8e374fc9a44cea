"""Why a loss has other values: another denominator, a constant factor, or a mean of means."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.caller import LossCaller
from redkey_properties.losses.harness.case import LossCase
from redkey_properties.subjects.data import Loss
from redkey_spec.claims.loss import LossInputs
from redkey_spec.inputs import Ids

_MOST_STEPS = 64  # into which a batch of any size may be cut
_BLOCKS = [2**power for power in range(4, 15)]  # positions that are scored at once, to save memory
_NEAR = 0.01  # relative; a factor is named after a round number that is this near

Formula = Callable[[LossInputs], float]
Cut = Callable[[Ids, Ids], Ids]  # from each position's row and column [B,T], its part [B,T]
Scores = Sequence[tuple[LossInputs, float]]  # what a loss was given, and what it returned


def _over(count: Callable[[LossInputs], float]) -> Formula:
    return lambda inputs: float(inputs.terms.sum() / count(inputs))


def _row_mean(inputs: LossInputs) -> float:
    counts = inputs.scored.sum(axis=1)
    return float(np.mean(inputs.terms.sum(axis=1)[counts > 0] / counts[counts > 0]))


# Each body is a formula.
DENOMINATORS = (
    Cause(
        "loss.mean",
        'it is the mean over scored tokens (reduction="mean")',
        _over(lambda x: x.scored.sum()),
    ),
    Cause("loss.sum", 'it is the sum (reduction="sum")', _over(lambda x: 1)),
    Cause("loss.row_mean", 'it is the mean of the row means (reduction="row_mean")', _row_mean),
    Cause(
        "loss.over_rows", "it is the sum over the number of rows", _over(lambda x: len(x.labels))
    ),
    Cause(
        "loss.over_positions",
        "it is the sum over all positions, scored or not",
        _over(lambda x: x.labels.size),
    ),
    Cause(
        "loss.over_shifted_positions",
        "it is the sum over all shifted positions, scored or not",
        _over(lambda x: max(x.labels[:, 1:].size, 1)),
    ),
    Cause(
        "loss.over_unshifted_labels",
        "it is the sum over the labels as counted before the shift",
        _over(lambda x: (x.labels >= 0).sum()),
    ),
    Cause(
        "loss.over_one_more",
        "it is the sum over one more than the scored tokens",
        _over(lambda x: x.scored.sum() + 1),
    ),
)
# Each body makes one loss from each part's mean, scored tokens and size.
IN_PARTS = (
    Cause(
        "loss.mean_of_means",
        "it is a mean of means, over {value.parts}{value.times}",
        lambda means, tokens, sizes: means.mean(),
    ),
    Cause(
        "loss.weighted_by_size",
        "it is a mean of means, over {value.parts}, each weighted by its size and not by its "
        "scored tokens{value.times}",
        lambda means, tokens, sizes: means @ sizes / sizes.sum(),
    ),
    Cause(
        "loss.sum_of_means",
        "it is a sum of means, over {value.parts}, which weighs tokens as a mean of means "
        "does{value.times}",
        lambda means, tokens, sizes: means.sum(),
    ),
    Cause(
        "loss.divided_twice",
        "it is a mean of means, over {value.parts}, that is divided by their number "
        "twice{value.times}",
        lambda means, tokens, sizes: means.mean() / len(means),
    ),
    Cause(
        "loss.divided_by_parts",
        "it is off by a constant factor at each batch size: it is added up rightly over "
        "{value.parts}, and then divided by their number{value.times}",
        lambda means, tokens, sizes: means @ tokens / tokens.sum() / len(means),
    ),
)
FACTOR = Cause("loss.constant_factor", "it is off by {value}", None)
OWN_COUNT = Cause(
    "loss.own_count",
    "each micro-batch is divided by its own count, which makes a mean of means",
    None,
)
EMPTY_MEAN = Cause(
    "loss.empty_mean",
    "a mean is taken over no label, which is 0 / 0",
    None,
)


class Fit(NamedTuple):
    """A formula, and the one number by which it gives a loss's values."""

    misfit: float
    factor: float  # exactly 1, if rounding allows that
    formula: Formula
    parts: str = ""  # in words, if the loss is taken in parts

    @property
    def times(self) -> str:
        return "" if self.factor == 1 else f", times {self.factor:.3g}"

    def explains(self, scorer: LossCaller, inputs: LossInputs) -> bool:
        return scorer.agree(inputs, self.formula(inputs), scorer.score(inputs) / self.factor)


def has_a_usual_denominator(scorer: LossCaller, inputs: LossInputs) -> bool:
    value = scorer.score(inputs)
    return any(scorer.agree(inputs, cause.body(inputs), value) for cause in DENOMINATORS)


def of_the_denominator(scorer: LossCaller, case: LossCase, failure: Finding) -> Finding:
    """It must give this case's value, and each of the sample's wrong ones."""
    inputs = scorer.inputs(case)
    wrong = [(inputs, scorer.score(inputs)), *scorer.trial.cached(_wrong_in_the_sample)]

    def reproduces(cause: Cause, _: None) -> bool:
        return all(scorer.agree(each, cause.body(each), value) for each, value in wrong)

    if (named := diagnose(failure, DENOMINATORS, None, reproduces)).causes:
        return named
    found = scorer.trial.cached(best_fit)
    return because(failure, *found) if found and found[1].parts else failure


def of_the_value(scorer: LossCaller, case: LossCase, failure: Finding) -> Finding:
    inputs = scorer.inputs(case)
    if np.isnan(scorer.score(inputs)) and not inputs.scored.any(axis=1).all():
        return because(failure, EMPTY_MEAN)
    if not (found := scorer.trial.cached(best_fit)):
        return failure
    cause, fit = found
    return because(failure, cause, fit if fit.parts else constant_factor(fit.factor))


def of_micro_batches(scorer: LossCaller, cases: Iterable[LossCase], failure: Finding) -> Finding:
    parts = {scorer.inputs(case): scorer.micro_batches(case) for case in cases}
    added = [(whole, sum(map(scorer.score, parts[whole]))) for whole in parts]
    if (fit := _fit(scorer, added, scorer.whole_loss)) and fit.factor != 1:
        return because(failure, FACTOR, constant_factor(fit.factor))
    means = _fit(scorer, added, lambda whole: sum(part.cross_entropy for part in parts[whole]))
    return because(failure, OWN_COUNT) if means and scorer.subject.reduction != "sum" else failure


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


def _finite_in_the_sample(scorer: LossCaller) -> Scores:
    scores = ((inputs, scorer.score(inputs)) for inputs in scorer.sample.values())
    return [(inputs, value) for inputs, value in scores if np.isfinite(value)]


def _wrong_in_the_sample(trial: Trial[Loss]) -> Scores:
    scorer = LossCaller(trial)
    finite = _finite_in_the_sample(scorer)
    return [(x, value) for x, value in finite if not scorer.agree(x, x.cross_entropy, value)]


def best_fit(trial: Trial[Loss]) -> tuple[Cause, Fit] | None:
    """What gives the values of the sample's batches that have a label in every row.

    None if they are right, or if nothing does.
    """
    scorer, wrong = LossCaller(trial), dict(trial.cached(_wrong_in_the_sample))
    sample = [pair for pair in _finite_in_the_sample(scorer) if pair[0].scored.any(axis=1).all()]
    # Those that are wrong tell formulas apart, so they come first and end most attempts at once.
    sample.sort(key=lambda pair: pair[0] not in wrong)
    if not sample or sample[0][0] not in wrong:
        return None
    if fit := _fit(scorer, sample, _cross_entropy):
        return (FACTOR, fit) if fit.factor != 1 else None
    single = [(x, value) for x, value in sample if x.labels.size == 1 + x.shifts]
    if not single or not _fit(scorer, single, _cross_entropy):
        return None  # the terms themselves are wrong
    fits = (
        (cause, fit._replace(parts=parts))
        for parts, cut in _cuts(max(len(x.labels) for x, _ in sample), trial.subject.shifts)
        for cause in IN_PARTS
        if (fit := _fit(scorer, sample, partial(_in_parts, cut, cause)))
    )
    return min(fits, key=lambda found: found[1].misfit, default=None)


def _cross_entropy(inputs: LossInputs) -> float:
    return inputs.cross_entropy


def _fit(scorer: LossCaller, scores: Scores, formula: Formula) -> Fit | None:
    """Each value allows a range of factors, and all the ranges must overlap."""
    low, high, ratios = -np.inf, np.inf, []
    for inputs, value in scores:
        due = np.float64(formula(inputs))
        ratios.append(ratio := value / due)
        slack = abs(ratio * scorer.rounding(inputs, due).bound / due)
        low, high = max(low, ratio - slack), min(high, ratio + slack)
        if not np.isfinite(ratio) or low > high:
            return None
    factor = 1.0 if low <= 1 <= high else float(np.median(ratios))
    # Rounded, so that of two formulas with the same values the earlier is named.
    misfit = round(abs(np.divide(ratios, factor) - 1).mean(), 5)
    return Fit(misfit, factor, formula) if factor else None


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


def _in_parts(cut: Cut, cause: Cause, inputs: LossInputs) -> float:
    part = cut(*np.indices(inputs.labels.shape)).ravel()
    sums, tokens = (np.bincount(part, values.ravel()) for values in (inputs.terms, inputs.scored))
    used = tokens > 0
    return float(cause.body(sums[used] / tokens[used], tokens[used], np.bincount(part)[used]))
