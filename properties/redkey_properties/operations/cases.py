"""Which cases an operation gets: planned shapes and drawn ones, each in a few ways."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases, towards_one
from redkey_properties.engine.findings import Finding, inconclusive, variant
from redkey_properties.engine.trial import Trial
from redkey_properties.operations.caller import INVALID, REFUSED, TOO_LARGE, OperationCaller
from redkey_properties.operations.calls import gradient_of
from redkey_properties.operations.case import Contents, OperationCase
from redkey_properties.operations.shapes import BLOCKS
from redkey_properties.subjects.operation import UPSTREAM, Operation
from redkey_spec.results import few

Ways = Callable[[OperationCaller, OperationCase], Sequence[OperationCase]]  # of a shape

_DRAWN_ROWS, _DRAWN_WIDTH = 8, 600  # at most
_FEWEST_TAKEN = 1 / 8  # of the cases. One that takes only powers of two refuses three quarters
_SEEDS = 4  # among which a redraw is sought that the plain function takes
_COMPILED_SHRINKS = 12


@dataclass
class OperationCases(Cases[OperationCase]):
    trial: Trial[Operation]
    ways: Ways = lambda kernel, shape: [shape]
    every_shape: bool = False
    passes: Sequence[bool] = (False, True)  # without gradients, and with them if it has any

    def __post_init__(self) -> None:
        self.subject, self.caller = self.trial.subject, OperationCaller(self.trial)
        self.shapes = self.caller.shapes
        self.passes = [each for each in self.passes if self.subject.learned or not each]
        for backward in self.passes:
            self.caller.require_a_plain_answer(backward)
        if self.shapes.are_few:
            self.shrinks = _COMPILED_SHRINKS

    def planned(self, examples: Sequence[OperationCase]) -> list[OperationCase]:
        shapes = self.shapes.every() if self.every_shape else self.shapes.few()
        return [*examples, *(case for shape in shapes for case in self._of(shape))]

    def _of(self, shape: OperationCase) -> list[OperationCase]:
        shapes = (replace(shape, backward=backward) for backward in self.passes)
        return [case for each in shapes for case in self.ways(self.caller, each)]

    def strategy(self) -> st.SearchStrategy[Any] | None:
        def build(drawn: tuple[dict[str, int], int, int]) -> OperationCase | None:
            sizes, seed, way = drawn
            cases = self._of(replace(self.shapes.fitted(sizes), seed=seed))
            return cases[way % len(cases)] if cases else None

        def sizes_of(axis: str) -> st.SearchStrategy[int]:
            if axis in self.subject.sizes:
                return st.sampled_from(sorted(self.subject.sizes[axis]))
            is_wide = axis in self.shapes.widths
            return st.integers(8, _DRAWN_WIDTH) if is_wide else st.integers(1, _DRAWN_ROWS)

        if self.shapes.are_few:
            return None
        sizes = st.tuples(*map(sizes_of, axes := self.subject.axes))
        named = sizes.map(lambda drawn: dict(zip(axes, drawn, strict=True)))
        return st.tuples(named, st.integers(0, 999), st.integers(0, 999)).map(build)

    def allows(self, case: OperationCase | None) -> bool:
        return case is not None and self.caller.takes(case)

    def redrawn(self, case: OperationCase, turn: int) -> OperationCase:
        seeds = (case.seed + 1000 * (turn * _SEEDS + index) for index in range(_SEEDS))
        return next(filter(self.allows, (replace(case, seed=seed) for seed in seeds)), case)

    def smaller(self, case: OperationCase) -> Iterator[OperationCase]:
        if len(case.of) > 1 and case.contents not in (Contents.TIED, Contents.PEAKED):
            yield from (replace(case, of=(name,)) for name in case.of)
        if UPSTREAM not in case.of:
            yield replace(case, backward=False)
        for axis in *self.shapes.rows, *self.shapes.widths:
            size = case.sizes[axis]
            steps = {*towards_one(size), *(block + 1 for block in BLOCKS)}
            sizes = sorted(self.subject.sizes.get(axis, steps))
            yield from (case.resized({axis: int(n)}) for n in sizes if n < size)

    def summary(self, tried: Sequence[OperationCase], drawn: int) -> Finding:
        if len(tried) <= _FEWEST_TAKEN * (len(tried) + len(self.caller.left_out)):
            advice = "If it takes only some shapes, declare sizes=."
            return inconclusive(f"Only {len(tried)} of the cases could be tried. {advice}")
        usual = self.caller.expected(replace(self.shapes.usual, backward=self.passes[-1]))
        if self.every_shape and (blurred := list(filter(usual.hides_a_gross_fault, usual.exact))):
            return inconclusive(
                f"In {self.caller.subject.precision}, rounding could hide any fault in "
                f"{few(blurred)}. Check the same code in a finer precision."
            )
        gradients = [usual.exact.get(gradient_of(name), 0) for name in self.subject.learned]
        if self.every_shape and usual.case.backward and not any(map(np.any, gradients)):
            return inconclusive("Every gradient of the plain function is 0, so none was compared.")
        reached = (f"{x} up to {max(case.sizes[x] for case in tried):,}" for x in self.subject.axes)
        held = super().summary(tried, drawn)
        held = held.adding(f"They had {', '.join(reached)}.") if self.subject.axes else held
        invalid = list(self.caller.left_out.values()).count(INVALID)
        return held.adding(f"{invalid} more were left out, as {INVALID}.") if invalid else held

    def last_word(self, finding: Finding, fails: Callable[[OperationCase], object]) -> Finding:
        """Inputs that the plain function does not take are not the operation's, so are no gap."""
        for why in () if finding.verdict.broken else (REFUSED, TOO_LARGE):
            if cases := [case for case, reason in self.caller.left_out.items() if reason == why]:
                first, others = cases[0].described(self.subject), len(cases) - 1
                finding = finding.adding(f"Not tried: {first}{f'; {others} more' * bool(others)}.")
                coverage = f"{finding.coverage} Some inputs were not tried, as {why}."
                finding = replace(finding, coverage=coverage.lstrip())
        return finding


class StridedCases(OperationCases):
    def summary(self, tried: Sequence[OperationCase], drawn: int) -> Finding:
        left_out = self.caller.left_out.items()
        if not any(why == REFUSED and x.shape == self.shapes.usual.shape for x, why in left_out):
            return super().summary(tried, drawn)
        return variant("refuses_strides", f"Held on the {len(tried):,} strided cases that it took.")


def operation_cases(*given: Any, **options: Any) -> Callable[[Trial[Operation]], OperationCases]:
    """For `given`. The arguments are the fields of `OperationCases`."""
    return lambda trial: OperationCases(trial, *given, **options)
