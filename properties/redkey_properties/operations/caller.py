"""An operation as its properties and their judges see it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Index
from redkey_properties.engine.findings import OutOfMemory, Stop, errored, inconclusive
from redkey_properties.engine.judges import require
from redkey_properties.engine.judges.judge import worst
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.responses import Response, response_to
from redkey_properties.floats.strides import CONTIGUOUS
from redkey_properties.operations.calls import Calls
from redkey_properties.operations.case import Contents, OperationCase
from redkey_properties.operations.expected import Expected
from redkey_properties.operations.plain import Plain
from redkey_properties.subjects.operation import Operation
from redkey_spec.claims.operation import Pair, Results, output
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.inputs import Floats
from redkey_spec.relations import Relation, Same

_SHOWN = 6  # values of a row
_DRAWS = 4  # of the usual shape, of which the plain function must get through one
_KEPT = 8  # cases whose expected results are kept: one, and its redraws
# Why a case is left out.
INVALID = "the plain function refuses them, or is itself not finite or far off"
REFUSED, TOO_LARGE = "it refused them", "memory or time ran out"


class OperationCaller(Calls):
    """A relation is `at` its case, which may be a redraw, and the part that it compares."""

    def __init__(self, trial: Trial[Operation]) -> None:
        super().__init__(trial)
        self.plain = trial.cached(Plain)
        self.subject = replace(self.subject, precision=self.plain.precision)
        self.shapes = self.plain.shapes
        self.expected = lru_cache(_KEPT)(lambda case: Expected(self.plain, case))
        self.left_out: dict[OperationCase, str] = {}

    def require_a_plain_answer(self, backward: bool) -> None:
        """On the usual shape nothing is excused."""
        usual = self.expected(replace(self.shapes.usual, backward=backward))
        on, precision = usual.case.described(self.subject), self.subject.precision
        if not usual.is_repeatable():
            raise Stop(errored(f"On {on}, two calls of the plain function differ."))
        if not any(self.expected(replace(usual.case, seed=n)).is_valid for n in range(_DRAWS)):
            fault = f"is not finite, or in {precision} is far from its own results in float64"
            raise Stop(inconclusive(f"On {on}, the plain function {fault}."))

    def takes(self, case: OperationCase) -> bool:
        """Whether the plain function has an answer, and the subject has not refused the case."""
        if case not in self.left_out:
            if any(n > self.plain.longest.get(axis, n) for axis, n in case.shape):
                self.left_out[case] = TOO_LARGE
                return False
            try:
                if not self.expected(case).is_valid:
                    self.left_out[case] = INVALID
            except Stop as stop:
                self.left_out[case] = TOO_LARGE if isinstance(stop, OutOfMemory) else INVALID
        return case not in self.left_out

    def answer(self, case: OperationCase) -> list[Any]:
        try:
            return self._returned(case)
        except Stop as stop:
            if why := self._excuse(case):
                self.left_out[case] = why
                raise Stop(inconclusive(f"It was not tried on some inputs, as {why}.")) from None
            if case.of and stop.finding.verdict.broken:  # it is not the shape that is at fault
                notes = (f"It was given {case.described(self.subject)}.",)
                raise Stop(replace(stop.finding, notes=notes)) from None
            raise

    def results(self, case: OperationCase, meanwhile: OperationCase | None = None) -> Results:
        due, inputs = self.expected(case).exact, self.expected(case).inputs
        if meanwhile:
            returned = self.interrupted(inputs, self.expected(meanwhile).inputs)
        else:
            returned = self.answer(case)
        require(output(due, returned, case.described(self.subject)))
        return {name: each.astype(float) for name, each in zip(due, returned, strict=True)}

    def pair(self, case: OperationCase) -> Pair:
        return Pair(case, self.expected(case).exact, self.results(case))

    def _returned(self, case: OperationCase) -> list[Any]:
        return self.returned(self.expected(case).inputs, dict.fromkeys(case.of, case.layout))

    def _excuse(self, case: OperationCase) -> str:
        """It may refuse a shape other than the usual one, or strides, but never values."""
        case = case if case.contents is Contents.ORDINARY else case.ordinary
        if case.shape == self.shapes.usual.shape and case.layout is CONTIGUOUS:
            return ""
        excuses = {Response.REFUSED: REFUSED, Response.OUT_OF_MEMORY: TOO_LARGE}
        return excuses.get(response_to(self._returned, case), "")

    # For the judges.

    def gaps(self, case: Any, relation: Any) -> Floats:
        """The largest in each row, so that a fault at a label returns to its place."""
        return np.asarray(self._of_values(relation).max(axis=-1, keepdims=True))

    def noise(self, case: Any, relation: Any) -> Noise:
        return self.expected(case).noise(relation.at[1])

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        on = case.described(self.subject)
        if not isinstance(relation, Same):
            return f"index {list(at)} on {on}"
        index = f" at {list(self._worst(relation, at))}" if relation.one.size > 1 else ""
        return f"on {on}, {relation.at[1]}{index}"

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        if not isinstance(relation, Same):
            return ()
        *row, column = self._worst(relation, at)
        start = max(min(column - _SHOWN // 2, relation.one.shape[-1] - _SHOWN), 0)
        sides = {"expected": relation.one, "measured": relation.other}
        rows = {name: side[tuple(row)][start : start + _SHOWN] for name, side in sides.items()}
        return [Rows({name: [f"{x:.6g}" for x in rows[name]] for name in rows}, (column - start,))]

    def _of_values(self, same: Same) -> Floats:
        case, part = same.at
        return self.expected(case).gaps(part, same.one, same.other)

    def _worst(self, same: Same, at: Index) -> Index:
        return *at[:-1], *worst(self._of_values(same)[at[:-1]])
