"""For `given`: each batch in turn, totals over all of them, or a measure of a collator's sample.

A pipeline can be read only once. So that one pass serves every property: it adds up their totals,
and keeps for each the first batch on which a relation does not hold. That is then its one case.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.batcher import BatcherCaller
from redkey_properties.data.harness.collator import Collator, DataCase
from redkey_properties.data.harness.corrupter import CorrupterCaller
from redkey_properties.data.harness.denoiser import DenoiserCaller
from redkey_properties.data.harness.lengths import compiles
from redkey_properties.data.harness.masker import MaskerCaller
from redkey_properties.data.harness.pair_sampler import PairSamplerCaller
from redkey_properties.data.harness.pipeline import Pipeline, is_about_form
from redkey_properties.data.harness.source import BatchSource
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed, skipped
from redkey_properties.engine.registry import properties_of
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import (
    Denoiser,
    Masker,
    NextTokenBatcher,
    PairSampler,
    SpanCorrupter,
)
from redkey_spec.claim import Claim
from redkey_spec.relations import all_hold
from redkey_spec.results import Verdict

Test = Callable[[Any, Any], object]  # of a source, and of one of its batches

_COLLATORS: dict[type, Callable[[Trial[Any]], Collator[Any]]] = {
    Masker: MaskerCaller,
    PairSampler: PairSamplerCaller,
    NextTokenBatcher: BatcherCaller,
    SpanCorrupter: CorrupterCaller,
    Denoiser: DenoiserCaller,
}
# A random subject may need several calls to fail on a smaller shape: about so many tokens' worth.
_SHRINKING_TOKENS, _FEWEST_CHANCES, _MOST_CHANCES = 1024, 4, 40
_FEWEST_ALIKE = 9  # failures, for what they have in common to be no coincidence


def collator_of(trial: Trial[Any]) -> Collator[Any]:
    return next(of(trial) for kind, of in _COLLATORS.items() if isinstance(trial.subject, kind))


def source_of(trial: Trial[Any]) -> BatchSource[Any]:
    if isinstance(trial.subject, Batches):
        return trial.cached(_read_once).for_trial(trial)
    collator = collator_of(trial)
    collator.require_a_usable_sample()
    return collator


@dataclass(frozen=True, eq=False)
class EachBatch:
    """A pipeline's batches; or a collator's planned calls, and then those that Hypothesis draws."""

    # What a batch needs, to try the claim. A pipeline's other batches are left out. A collator is
    # held to the claim in every call, if any planned one has it.
    where: Test | None = None
    otherwise: str | Callable[[Any], Finding] = ""  # if none has it: what to add
    by_row: bool = False  # whether a pipeline's batches are cut into examples of corrupted spans

    def __call__(self, trial: Trial[Any]) -> Cases[Any]:
        source = source_of(trial)
        if isinstance(source, Pipeline):
            sieve: _Sieve = source.measured[self]
            sieve.trial, sieve.caller = trial, source
            return sieve
        if self.where and not any(self.where(source, batch) for batch in source.sample):
            raise Stop(self.untried(source))
        return CollatorCases(source)

    def untried(self, source: BatchSource[Any]) -> Finding:
        reason = self.otherwise
        return skipped(reason) if isinstance(reason, str) else reason(source)


@dataclass(frozen=True, eq=False)
class AllBatches:
    """One case: these totals, over a pipeline's batches or a collator's sample."""

    kind: type[Totals]
    of: Callable[[Any], Iterable[Batch]] = lambda collator: collator.sample

    def __call__(self, trial: Trial[Any]) -> Cases[Any]:
        source = source_of(trial)
        totals = source.once(self.kind)
        for batch in () if source.recorded else self.of(source):
            totals.add(batch)
        return _OneCase(source, totals)


def measured(measure: Callable[[Any], Any]) -> Callable[[Trial[Any]], Cases[Any]]:
    """One case: `measure(source)`. The hooks of the property get it by `source.once`."""

    def cases(trial: Trial[Any]) -> Cases[Any]:
        source = source_of(trial)
        return _OneCase(source, source.once(measure))

    return cases


whole_sample = measured(lambda _: None)  # for a property that looks at the sample of its source


def spoilt_by(tests: Mapping[Claim, Test]) -> Callable[[Any, Any, Finding], Finding | None]:
    """For `unless`: a known failure of one of these claims excuses the calls that it spoils."""

    def unless(source: Any, case: Any, failure: Finding) -> Finding | None:
        known = (test for claim, test in tests.items() if source.trial.known_to_fail(claim))
        if source.recorded or not any(test(source, source.call(case)) for test in known):
            return failure
        source.spoilt.add(case)
        return None

    return unless


class _OneCase(Cases[Any]):
    def __init__(self, source: BatchSource[Any], case: Any) -> None:
        self.trial, self.caller, self.case = source.trial, source, case

    def planned(self, examples: Sequence[Any]) -> list[Any]:
        return [self.case]

    def summary(self, tried: Sequence[Any], drawn: int) -> Finding:
        return self.case.summary() if isinstance(self.case, Totals) else passed("")

    def last_word(self, finding: Finding, fails: Callable[[Any], object]) -> Finding:
        if finding.verdict is Verdict.FAIL and isinstance(self.case, Totals):
            finding = self.case.explained(finding)
        said: Finding = self.caller.last_word(finding)
        return said


class CollatorCases(Cases[DataCase]):
    shrinks = 400
    caller: Collator[Any]

    def __init__(self, collator: Any) -> None:
        self.trial, self.caller = collator.trial, collator

    def planned(self, examples: Sequence[DataCase]) -> list[DataCase]:
        return [*self.caller.planned, *examples]

    def strategy(self) -> st.SearchStrategy[DataCase]:
        shapes = self.caller.drawn_shapes()
        if compiles(self.trial):  # only those that are compiled already
            shapes = st.sampled_from([case.shape for case in self.caller.planned])
        tokens = st.sampled_from(self.caller.DRAWN_TOKENS)
        return st.builds(DataCase, shapes, turn=st.integers(0, 2**16), tokens=tokens)

    def draws(self) -> int:
        return self.trial.effort(5, 20, 200)

    def smaller(self, case: DataCase) -> Iterator[DataCase]:
        for shape in () if compiles(self.trial) else self.caller.smaller_shapes(case.shape):
            yield from self._chances(case._replace(shape=shape))

    def simpler(self, case: DataCase) -> Iterable[DataCase]:
        return self._chances(case._replace(tokens="counting")) if case.tokens == "any" else ()

    def _chances(self, case: DataCase) -> Iterator[DataCase]:
        chances = _SHRINKING_TOKENS // self.caller.tokens_in(case.shape)
        turns = range(min(max(chances, _FEWEST_CHANCES), _MOST_CHANCES))
        return (case._replace(turn=turn) for turn in turns)

    def summary(self, tried: Sequence[DataCase], drawn: int) -> Finding:
        collator = self.caller
        views = [collator.call(case) for case in collator.planned if case not in collator.spoilt]
        if not views:
            return inconclusive("Every example is spoilt by a known failure.")
        rows, lengths = np.transpose([*map(collator.size, views)])
        return passed(
            f"Held on {rows.sum():,} rows in {len(rows):,} calls, at lengths {lengths.min()} to "
            f"{lengths.max():,}. Hypothesis drew {drawn} more."
        )

    def last_word(self, finding: Finding, fails: Callable[[DataCase], object]) -> Finding:
        """How widely it fails, and what sets the failures apart."""
        collator, planned = self.caller, self.caller.planned
        if finding.verdict is not Verdict.FAIL or any(e.view is None for e in planned.values()):
            return finding
        if not (broken := [collator.call(case) for case in planned if fails(case)]):
            return finding
        always, common = (
            set.intersection(*map(collator.conditions, views))
            for views in (collator.sample, broken)
        )
        telling = len(broken) >= _FEWEST_ALIKE and sorted(common - always)
        conditions = f", always with {' and '.join(telling)}" if telling else ""
        lengths = [collator.size(view)[1] for view in broken]
        return finding.plus(
            note=f"Broke in {len(broken):,} of {len(planned):,} calls, at lengths {min(lengths):,} "
            f"to {max(lengths):,}{conditions}."
        )


class _Sieve(Cases[Any]):
    """One property's part in the pass over a pipeline. Its one case is what it caught there."""

    caller: Pipeline

    def __init__(self, pipeline: Pipeline, claim: Claim, each: EachBatch, body: Any) -> None:
        self.caller, self.claim, self._each, self._body = pipeline, claim, each, body
        self._is_tried = False
        self.caught: Any = None

    def add(self, batch: Batch) -> None:
        pipeline, where = self.caller, self._each.where
        for case in batch.examples if self._each.by_row else [batch]:
            if self.caught is None and (not where or where(pipeline, case)):
                self._is_tried = True
                if not all_hold(self._body(pipeline, case)):
                    self.caught = case
                    pipeline.broken_by_a_batch.add(self.claim)

    def planned(self, examples: Sequence[Any]) -> list[Any]:
        return [] if self.caught is None else [self.caught]

    def summary(self, tried: Sequence[Any], drawn: int) -> Finding:
        return passed(self.caller.held_on) if self._is_tried else self._each.untried(self.caller)

    def last_word(self, finding: Finding, fails: Callable[[Any], object]) -> Finding:
        if self._each.by_row and self.caught:
            finding = finding.plus(note=f"In {self.caught.whereabouts.name(self.caught.row)}.")
        return self.caller.last_word(finding)


def _read_once(trial: Trial[Batches]) -> Pipeline:
    pipeline, sieves, totals = Pipeline(trial), list[_Sieve](), dict[object, Totals]()
    for claim, property in properties_of(trial.subject):
        cases = None if pipeline.why_skipped(claim) else property.cases
        if isinstance(cases, EachBatch):
            sieves.append(_Sieve(pipeline, claim, cases, property.body))
            pipeline.measured[cases] = sieves[-1]
        elif isinstance(cases, AllBatches):
            totals[cases.kind] = pipeline.once(cases.kind)
    sieves.sort(key=lambda sieve: not is_about_form(sieve.claim))
    for batch in pipeline.batches():
        for sieve in sieves:
            sieve.add(batch)
            if sieve.caught and is_about_form(sieve.claim):  # no other claim can be tried on it
                return pipeline
        for each in totals.values():
            each.add(batch)
    return pipeline
