"""What a departure from the original amounts to, where it starts, and what causes it."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.noise import Gap, rms
from redkey_properties.models.harness.budget import size_of
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.original.pair import Pair, inside_of
from redkey_properties.original.quality import quality_of
from redkey_properties.original.tally import Sample
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint, InputShape
from redkey_properties.ports.diagnosis.at_a_module import searched_inside
from redkey_properties.ports.diagnosis.batching import SHRINKAGE, condition
from redkey_properties.ports.diagnosis.departure import Departure
from redkey_properties.ports.harness.comparison import Comparison, compared
from redkey_properties.ports.oracles.behind import oracle_behind
from redkey_properties.ports.oracles.oracle import Oracle
from redkey_properties.texts.answer_causes import OF_AN_ANSWER, Answers
from redkey_spec.evidence import Gaps
from redkey_spec.inputs import Floats

_MOST_TOKENS = 64  # on which the form of the outputs is tried
_RUN = 4  # outputs in a row, most of which must depart in a lossy format: single ones do by chance
# The most parameters for which a cause is searched in the whole model, by profile.
_SEARCHABLE = (20_000_000, 20_000_000, 2_000_000_000)
_TELLING_LENGTH = 40  # of the row on which a departure is described, at least
_TELLING_ROWS = 6  # and their length, for a pooled model
_ROUNDING_AT_MOST = 0.3  # a larger departure is not likely to be an undeclared format's
_NO_ORACLE = "This is unexplained. A cause is searched for if the original is hf: or ref:."


class Forms:
    """Outputs [N,D] that may be the original's on another scale, which needs no look inside it."""

    def __init__(self, sample: Sample, bound: float) -> None:
        real = tuple(index[-_MOST_TOKENS:] for index in np.nonzero(sample.inputs.keep))
        self.ours, self.theirs = sample.outputs[real], sample.originals[real]
        self.limit = min(bound, self._gap(self.theirs) / SHRINKAGE)

    def factor(self) -> list[float]:
        return [float(np.vdot(self.ours, self.theirs) / (np.vdot(self.theirs, self.theirs) or 1))]

    def are(self, outputs: Floats) -> bool:
        return self._gap(outputs) <= self.limit

    def _gap(self, outputs: Floats) -> float:
        return float(Gap()(outputs.ravel(), self.ours.ravel()))


FORMS = (
    Cause(
        "outputs.factor",
        "the outputs are {value:.4g} times the original's",
        lambda forms, factor: forms.are(factor * forms.theirs),
        Forms.factor,
    ),
    Cause(
        "outputs.constant",
        "each output differs by one constant, as log-probabilities do from logits",
        lambda forms, _: forms.are(
            forms.theirs + (forms.ours - forms.theirs).mean(1, keepdims=True)
        ),
    ),
)


def of_a_departure(pair: Pair, case: ModelCase, failure: Finding) -> Finding:
    case = replace(case.redrawn(0), alphabet=0) if failure.smallest else case
    if pair.subject.IS_POOLED:
        return _of_an_answer(pair, case, failure)
    telling, sample = _telling_sample(pair, case)
    start, table = _along_the_row(pair, sample)
    failure = _with_quality_if_lossy(pair, failure.plus(table, note=start))
    if pair.writer:
        return failure.plus(note=_about_the_steps(pair, sample))
    if (named := diagnose(failure, FORMS, Forms(sample, pair.bound(sample.inputs)))).causes:
        return named
    if pair.accepted_gap:  # any module would depart, by the loss that is accepted
        return failure
    if case.rows == 1 and case.padding == "none":
        failure = pair.outer.cached(inside_of).placed(failure, telling)
    if (failure := _searched(pair, case, telling, failure)).causes:
        return failure
    # Rounding departs on any input, and so on the shortest.
    like_rounding = max(case.length, case.source) == 1 and sample.gaps.max() < _ROUNDING_AT_MOST
    if like_rounding and not pair.subject.precision:
        advice = "If it computes in half precision or is quantised, declare `precision=`."
        return failure.plus(note=advice)
    return failure


def _with_quality_if_lossy(pair: Pair, failure: Finding) -> Finding:
    is_lossy = pair.yardstick.noise.precision.lossy
    return failure.plus(note=str(pair.outer.cached(quality_of))) if is_lossy else failure


def _of_an_answer(pair: Pair, case: ModelCase, failure: Finding) -> Finding:
    failure = _with_quality_if_lossy(pair, failure)
    sizes = max(case.length, _TELLING_ROWS), max(case.rows, _TELLING_ROWS)
    inputs = pair.understood_alike(
        pair.inputs(replace(pair.small_case(*sizes), padding=case.padding))
    )
    sample, pipeline = pair.sample(inputs), vars(pair.original.subject)["pipeline"]
    rows, first = np.arange(len(inputs.ids)), inputs.keep.argmax(axis=1)

    def mistaken(**changes: Any) -> Floats | None:
        return replace(pipeline, **changes).of_ids(inputs) if pipeline else None

    ours, theirs = sample.outputs[rows, first], sample.originals[rows, first]
    answers = Answers(ours, theirs, pair.bound(inputs), mistaken)
    if (named := diagnose(failure, OF_AN_ANSWER, answers, answers.fit)).causes or pair.accepted_gap:
        return named
    return pair.outer.cached(inside_of).placed(failure, case)


def of_a_module(pair: Pair, case: ModelCase, failure: Finding) -> Finding:
    inside = pair.outer.cached(inside_of)
    failure = inside.of_a_module(failure, case).plus(note=str(pair.outer.cached(quality_of)))
    if pair.subject.IS_POOLED:
        return failure
    oracle = _oracle(pair)
    return (
        searched_inside(failure, inside, case, oracle) if oracle else failure.plus(note=_NO_ORACLE)
    )


def _telling_sample(pair: Pair, case: ModelCase) -> tuple[ModelCase, Sample]:
    """A longer row tells more than the smallest, if it departs too.

    Not in cached steps: only a row's end is stepped, so the departure would seem to start there.
    """
    length = min(max(2 * case.length, _TELLING_LENGTH), pair.budget.longest)
    length = max(length, pair.budget.crossing(case.length - 1) or 0)
    if case.length < length <= pair.subject.max_length - case.start and not pair.writer:
        sample = pair.sample(pair.inputs(longer := replace(case.redrawn(0), length=length)))
        if sample.gaps.max() > pair.bound(sample.inputs):
            return longer, sample
    inputs = pair.inputs(case)
    return case, pair.sample(inputs, pair.starts(inputs) if pair.writer else None)


def _about_the_steps(pair: Pair, sample: Sample) -> str:
    inputs, starts = sample.inputs, pair.starts(sample.inputs)
    singles = inputs.slots[starts[0] :].tolist() if starts else []
    if singles != starts:
        gap = pair.sample(inputs, singles).gaps.max()
        if gap <= min(pair.bound(inputs), sample.gaps.max() / SHRINKAGE):
            return "One pass agrees, and so do steps of one token: look at steps of several."
    return "One pass over the whole row agrees: look at the cache."


def _along_the_row(pair: Pair, sample: Sample) -> tuple[str, Gaps]:
    """Where the departure starts in the row that departs most, and its size from there on."""
    row = int(sample.gaps.sum(axis=1).argmax())
    gaps = sample.gaps[row, sample.inputs.keep[row]]
    noise, bound = pair.yardstick.noise, pair.bound(sample.inputs)
    departs = gaps > bound
    lasting = [departs[t] and departs[t : t + _RUN].mean() > 1 / 2 for t in range(len(gaps))]
    start = int(np.argmax(lasting if noise.precision.lossy and any(lasting) else departs))
    edges = {0, start, len(gaps), *(2**power for power in range((len(gaps) - 1).bit_length()))}
    firsts, spans = sorted(edges)[:-1], [gaps[a:b] for a, b in pairwise(sorted(edges))]
    sizes = [float(rms(span)) for span in spans]
    about = "about " if noise.precision.lossy and start else ""
    words = (
        f"In a row of {len(gaps):,} tokens, the departure starts at {about}position {start:,} "
        f"(from 0), and {departs.sum():,} of its outputs depart."
    )
    return words, Gaps(
        "position", list(map(str, firsts)), sizes, [bound] * len(sizes), firsts.index(start)
    )


def _oracle(pair: Pair) -> Oracle | None:
    return oracle_behind(pair.original.subject) if pair.yardstick.emulation else None


def _searched(pair: Pair, case: ModelCase, telling: ModelCase, failure: Finding) -> Finding:
    """With the cause that brings the departure down to rounding, or with why there is none."""
    if not (oracle := _oracle(pair)):
        return failure.plus(note=_NO_ORACLE)
    is_small = size_of(pair.original.subject) <= pair.trial.effort(*_SEARCHABLE)
    if is_small and pair.cost(case) <= pair.budget.share:
        return _searched_whole(pair, _comparisons(pair, case, oracle), failure)
    if (inside := pair.outer.cached(inside_of)).look(telling).first:
        return searched_inside(failure, inside, telling, oracle)
    advice = "`--profile thorough` does, in minutes."
    return failure.plus(note=f"No cause was searched for at this size. {advice}")


def _searched_whole(pair: Pair, comparisons: list[Comparison], failure: Finding) -> Finding:
    if not (departing := [each for each in comparisons if each.departs]):
        why = "it does not show on the inputs on which causes are searched for"
        return failure.plus(note=f"This is unexplained: {why}.")
    departure = Departure(comparisons)
    failure = departure.searched(failure, departure.affordable_runs(pair.trial))
    only = condition(pair, departing[0]) if departure.found else ""
    return failure.plus(note=f"{only} {departure.words}".lstrip())


def _comparisons(pair: Pair, case: ModelCase, oracle: Oracle) -> list[Comparison]:
    """A plain batch, and a padded one with rows that are longer than the case's."""
    usual = InputShape(bare=True)
    longer = max(usual.length, 2 * case.length), max(usual.source, 2 * case.source)
    length, source = (min(size, pair.subject.max_length) for size in longer)
    own = DesignedCheckpoint("original", "its own weights", oracle, pair.trial.seed, usual)
    try:
        shapes = usual, InputShape(length, source)
        return [compared(pair, replace(own, shape=s), pair.precision.name) for s in shapes]
    except Stop:
        return []
