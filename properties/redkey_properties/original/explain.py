"""What a departure from the original amounts to, where it starts, and what causes it."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.original.departures import DepartureTester
from redkey_properties.original.noise import Noise
from redkey_properties.original.pair import Sample
from redkey_properties.original.tally import MOST_TOKENS, Predictions
from redkey_properties.ports.diagnosis.batching import SHRINKAGE, condition
from redkey_properties.ports.diagnosis.search import diagnose
from redkey_properties.ports.harness.checkpoint import DesignedCheckpoint, InputShape
from redkey_properties.ports.harness.comparison import compare_loaded
from redkey_spec.claims.numerics import distance, rms
from redkey_spec.evidence import Text

_RUN = 4  # outputs in a row, most of which must depart in a lossy format: single ones do by chance
# The most parameters for which a cause is searched, by profile. That takes hundreds of passes.
_SEARCHABLE = (20_000_000, 20_000_000, 2_000_000_000)
_TELLING_LENGTH = 40  # of the row on which a departure is described, at least
_ROUNDING_AT_MOST = 0.3  # a larger departure is not likely to be an undeclared format's


def explained(tester: DepartureTester, case: ModelCase, finding: Finding) -> Finding:
    noise, runner = tester.noise, tester.runner
    sample = _telling_sample(tester, case)
    start, table = _along_the_row(sample, noise)
    finding = finding.plus(table, note=start)
    if noise.pair.are_logits:
        predictions = Predictions(noise.pair.choices)
        predictions.add(sample)
        finding = finding.plus(note=str(predictions))
    if tester.in_steps:
        return finding.plus(note=_about_the_steps(tester, sample))
    if cause := _other_form(sample, noise.bound(case.length)) or _diagnosis(noise, case):
        return finding.plus(note=cause)
    finding = finding.plus(note=_why_unexplained(noise))
    # Rounding departs on any input, and so on the shortest.
    like_rounding = max(case.length, case.source) == 1 and sample.gaps.max() < _ROUNDING_AT_MOST
    if like_rounding and not runner.model.precision:
        advice = "If it computes in half precision or is quantised, declare `precision=`."
        return finding.plus(note=advice)
    return finding


def _telling_sample(tester: DepartureTester, case: ModelCase) -> Sample:
    """A longer row tells more than the smallest, if it departs too.

    Not in cached steps: only a row's end is stepped, so the departure would seem to start there.
    """
    length = min(max(2 * case.length, _TELLING_LENGTH), tester.runner.budget.longest)
    if length > case.length and not tester.in_steps:
        sample = tester.sample(tester.inputs(replace(case, length=length)))
        if sample.gaps.max() > tester.bound(sample.inputs):
            return sample
    return tester.sample(tester.inputs(case))


def _about_the_steps(tester: DepartureTester, sample: Sample) -> str:
    inputs, bound = sample.inputs, tester.bound(sample.inputs)
    starts = tester.starts(inputs)
    singles = list(range(starts[0], inputs.ids.shape[1])) if starts else []
    if singles != starts:
        gap = tester.pair.sample(inputs, singles, tester.noise.gap, bound).gaps.max()
        if gap <= min(bound, sample.gaps.max() / SHRINKAGE):
            return "One pass agrees, and so do steps of one token: look at steps of several."
    return "One pass over the whole row agrees: look at the cache."


def _along_the_row(sample: Sample, noise: Noise) -> tuple[str, Text]:
    """Where the departure starts in the row that departs most, and its size from there on."""
    row = int(sample.gaps.sum(axis=1).argmax())
    gaps = sample.gaps[row, sample.inputs.keep[row]]
    departs = gaps > noise.bound(len(gaps))
    lasting = [departs[t] and departs[t : t + _RUN].mean() > 1 / 2 for t in range(len(gaps))]
    start = int(np.argmax(lasting if noise.precision.lossy and any(lasting) else departs))
    edges = {0, start, len(gaps), *(2**power for power in range((len(gaps) - 1).bit_length()))}
    lines = ["position      gap"]
    for first, end in pairwise(sorted(edges)):
        span = f"{first} to {end - 1}" if end > first + 1 else str(first)
        lines.append(f"{span:12}  {rms(gaps[first:end]):7.1e}")
    about = "about " if noise.precision.lossy and start else ""
    words = (
        f"In a row of {len(gaps):,} tokens, the departure starts at {about}position {start:,} "
        f"(from 0), and {departs.sum():,} of its outputs depart."
    )
    return words, Text("\n".join(lines))


def _searchable(noise: Noise) -> bool:
    most = noise.pair.subject.trial.effort(*_SEARCHABLE)
    return noise.oracle is not None and noise.oracle.outline.parameters <= most


def _why_unexplained(noise: Noise) -> str:
    if noise.oracle is None:
        return "This is unexplained. A cause is searched for if the original is hf: or ref:."
    if not _searchable(noise):
        return "No cause was searched for at this size. `--profile thorough` does, in minutes."
    return "This is unexplained: no known cause or pair fits."


def _diagnosis(noise: Noise, case: ModelCase) -> str:
    """Only what brings the departure down to noise is named."""
    if noise.oracle is None or not _searchable(noise):
        return ""
    trial, precision = noise.pair.subject.trial, noise.pair.subject.precision.name
    usual = InputShape(bare=True)
    longer = max(usual.length, 2 * case.length), max(usual.source, 2 * case.source)
    length, source = (min(size, trial.subject.max_length) for size in longer)
    shapes = usual, InputShape(length, source)
    own = DesignedCheckpoint("original", "its own weights", noise.oracle, trial.seed, usual)
    with suppress(Stop):
        comparisons = [compare_loaded(trial, replace(own, shape=s), precision) for s in shapes]
        if any(each.departs for each in comparisons) and (diagnosis := diagnose(comparisons)):
            departing = next(each for each in comparisons if each.departs)
            return f"{condition(trial, departing)} {diagnosis.words}".lstrip()
    return ""


def _other_form(sample: Sample, bound: float) -> str:
    """The same outputs on another scale, which needs no look inside the original."""
    real = tuple(index[-MOST_TOKENS:] for index in np.nonzero(sample.inputs.keep))
    ours, theirs = sample.outputs[real], sample.originals[real]
    limit = min(bound, distance(ours, theirs) / SHRINKAGE)
    factor = float(np.vdot(ours, theirs) / (np.vdot(theirs, theirs) or 1))
    if distance(ours, factor * theirs) <= limit * abs(factor):
        return f"The outputs are {factor:.4g} times the original's."
    if distance(ours - (ours - theirs).mean(axis=1, keepdims=True), theirs) <= limit:
        return "Each output differs by one constant, as log-probabilities do from logits."
    return ""
