"""A port as its properties and their judges see it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.cases import Caller, Index
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.harness import calls, loading
from redkey_properties.ports.harness.comparison import (
    Comparison,
    in_cached_steps,
    in_one_pass,
    without_near_ties,
)
from redkey_properties.ports.oracles.oracle import gap
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_spec.claims import numerics
from redkey_spec.relations import Relation
from redkey_spec.results import Verdict

_FIRST_LOOK = 8  # tokens in a row


class PortCase(NamedTuple):
    checkpoint: DesignedCheckpoint
    stepped: bool = False  # in cached steps, and not in one pass
    draw: int = 0  # of its tokens


class Refusal(NamedTuple):
    """A checkpoint on which there was nothing to compare, most often as the port raised."""

    checkpoint: DesignedCheckpoint
    finding: Finding

    @property
    def is_excused(self) -> bool:
        return self.checkpoint.may_refuse and self.finding.verdict is Verdict.ERROR


class _Loads:
    """What a port's claims share, as a load may take seconds. Only the latest stays open."""

    def __init__(self, trial: Trial[Port]) -> None:
        suite = loading.suite_for(trial)
        self.ordinary, self.usual = suite.ordinary(), suite.values()
        self.outcomes: dict[PortCase, Comparison | Finding] = {}
        self.stepping: set[DesignedCheckpoint] = set()  # those whose model can take steps
        self._latest: tuple[DesignedCheckpoint, Model] | None = None
        self._open = ExitStack()
        trial.cleanup.callback(self.outcomes.clear)
        trial.cleanup.callback(self.close)

    def model(self, trial: Trial[Port], checkpoint: DesignedCheckpoint) -> Model:
        if self._latest is None or not self._latest[0].has_the_files_of(checkpoint):
            self.close()
            self._latest = checkpoint, self._open.enter_context(loading.loaded(trial, checkpoint))
        return self._latest[1]

    def close(self) -> None:
        self._latest = None
        self._open.close()


class PortCaller(Caller[Port]):
    def __init__(self, trial: Trial[Port]) -> None:
        super().__init__(trial)
        self.suite, self._loads = loading.suite_for(trial), trial.cached(_Loads)
        self.ordinary = self._loads.ordinary
        self.usual = self._loads.usual  # the checkpoints that have the family's usual options
        self.tried: list[PortCase] = []  # all that are planned, and at the end those drawn too

    @cached_property
    def precision(self) -> str:
        return self.subject.precision or self.trial.cached(_evident_precision)

    @property
    def allowed(self) -> str:
        """The precision whose rounding is allowed."""
        return self.precision

    def outputs(self, case: PortCase) -> Array:
        return self.compare(case).outputs

    def due(self, case: PortCase) -> numerics.Due:
        return self.compare(case).expected.due(self.allowed)

    def compare(self, case: PortCase) -> Comparison:
        outcomes = self._loads.outcomes
        if case not in outcomes:
            try:
                outcomes[case] = self._compare(case)
            except Stop as stop:
                outcomes[case] = stop.finding
        if isinstance(outcome := outcomes[case], Finding):
            raise Stop(outcome)
        return outcome

    def _compare(self, case: PortCase) -> Comparison:
        checkpoint, precision = case.checkpoint, self.precision
        whole = self.compare(case._replace(stepped=False)) if case.stepped else None
        with self.loaded(checkpoint) as model:
            if whole:
                return in_cached_steps(model, whole)
            whole = in_one_pass(model, checkpoint, precision, case.draw)
        pooled = checkpoint.outline.pooled
        if calls.takes_steps(model.subject, whole.expected.inputs) and not pooled:
            self._loads.stepping.add(checkpoint)
        return whole

    @contextmanager
    def loaded(self, checkpoint: DesignedCheckpoint) -> Iterator[ModelCalls]:
        try:
            with loading.naming(checkpoint):
                trial = self.trial.for_subject(self._loads.model(self.trial, checkpoint))
                yield ModelCalls(replace(trial, measurements={}))  # which would keep it alive
        except Stop:
            self._loads.close()  # it may have died
            raise

    def each_route(self, checkpoints: Iterable[DesignedCheckpoint]) -> Iterator[PortCase]:
        """One pass; and if that agrees, cached steps. Both are taken now, from one load."""
        for checkpoint in checkpoints:
            yield (case := PortCase(checkpoint))
            if self.agrees(case) and checkpoint in self._loads.stepping:
                self.outcome(case := PortCase(checkpoint, stepped=True))
                yield case

    # For choosing further cases, and for explanations.

    def outcome(self, case: PortCase) -> Comparison | Refusal:
        try:
            return without_near_ties(lambda draw: self.compare(case._replace(draw=draw)))
        except Stop as stop:
            return Refusal(case.checkpoint, stop.finding)

    def agrees(self, case: PortCase) -> bool:
        outcome = self.outcome(case)
        return isinstance(outcome, Comparison) and not outcome.departs

    def comparisons(self, cases: Iterable[PortCase], stepped: bool = False) -> list[Comparison]:
        outcomes = (self.outcome(case) for case in cases if case.stepped == stepped)
        return [each for each in outcomes if isinstance(each, Comparison)]

    def refusal(self, case: PortCase) -> Refusal | None:
        try:
            self.compare(case)
        except Stop as stop:
            return Refusal(case.checkpoint, stop.finding)
        return None

    @property
    def refusals(self) -> list[Refusal]:
        return list(filter(None, map(self.refusal, self.tried)))

    # For the judges.

    def noise(self, case: PortCase, relation: Any) -> Noise:
        return case.checkpoint.noise(self.allowed, gap(relation.one, relation.rounded))

    def place(self, case: PortCase, relation: Relation, at: Index) -> str:
        title = case.checkpoint.title + " in cached steps" * case.stepped
        if not at:
            return title
        rows = self.compare(case).expected.rows
        row = rows[at[0]]
        return f"position {at[0] - np.searchsorted(rows, row)} of row {row} on {title}"


def _evident_precision(trial: Trial[Port]) -> str:
    model, checkpoint = loading.ordinary_model(trial), loading.suite_for(trial).ordinary()
    if model.precision:
        return model.precision
    rows = checkpoint.inputs((), trial.subject.special_ids)
    inputs = {name: array[:, :_FIRST_LOOK] for name, array in rows.items()}
    return calls.evident_precision(ModelCalls(trial.for_subject(model)), inputs, checkpoint.outline)
