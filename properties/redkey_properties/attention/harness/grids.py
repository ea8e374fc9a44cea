"""Which keys each query reads. That is measured exactly, in any precision."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from redkey_properties.attention.harness.caller import AttentionCaller
from redkey_properties.attention.harness.case import AttentionCase, Widths
from redkey_properties.attention.harness.cases import AttentionCases
from redkey_properties.engine.cases import Index
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, visible
from redkey_spec.evidence import Evidence, Grid
from redkey_spec.inputs import Mask
from redkey_spec.relations import Relation

_NOTHING = 1e-30  # a fast exponential may stop at the smallest normal number, and not at 0
_MOST_CALLS = 3  # for one grid
_SHOWN = 12, 24  # queries and keys


class GridCaller(AttentionCaller):
    def __init__(self, trial: Trial[Attention]) -> None:
        super().__init__(trial)
        self.widest: Widths = max(self.limits.widths, key=lambda widths: widths.value)
        self.measure = lru_cache(1)(self._measure)  # which a failure shows

    def _measure(self, case: AttentionCase) -> tuple[Mask, Mask]:
        """[T,S]: which keys are read; and [S]: which were measured.

        All scores are 0, and V keys at a time have a one-hot value: the outputs are the weights.
        """
        subject, width = self.subject, self.widest.value
        query, key = (np.zeros((1, 1, n, self.widest.key)) for n in (case.queries, case.keys))
        read, measured = visible(subject, case.queries, case.keys), np.zeros(case.keys, bool)
        starts = list(range(0, case.keys, width))
        if len(starts) > _MOST_CALLS:  # the planned cases have their edges near both ends
            starts = [0, starts[1 + case.seed % (len(starts) - 2)], case.keys - width]
        for start in starts:
            keys = np.arange(start, min(start + width, case.keys))
            value = np.zeros((1, 1, case.keys, width))
            value[0, 0, keys, keys - start] = 1
            weights = self.attend(AttentionInputs(query, key, value))[0, 0, :, : len(keys)]
            # NaN says nothing of who is read, and is for the later claims.
            read[:, keys] = np.where(np.isnan(weights), read[:, keys], abs(weights) > _NOTHING)
            measured[keys] = np.isfinite(weights).any(axis=0)
        return read, measured

    def grid(self, case: AttentionCase) -> Grid:
        """Around the first pair that is wrong, if there is one."""
        read, measured = self.measure(case)
        expected = visible(self.subject, case.queries, case.keys)
        near = np.unravel_index((read != expected).argmax(), read.shape)
        return _grid(expected, read, measured, (int(near[0]), int(near[1])))

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        return [self.grid(case)] if self.measure(case)[1].any() else []

    def with_worked_example(self, held: Finding, *shapes: tuple[int, int]) -> Finding:
        """The grid of the first of these that it takes."""
        cases = (AttentionCase(*shape, self.widest) for shape in shapes)
        return held.plus(*[self.grid(case) for case in cases if self.limits.allow(case)][:1])


def one_head(kernel: GridCaller, shape: AttentionCase) -> list[AttentionCase]:
    return [replace(shape, rows=1, heads=1, widths=kernel.widest)]


class WindowCases(AttentionCases):
    def __init__(self, trial: Trial[Attention]) -> None:
        super().__init__(trial, one_head, large=True, through=GridCaller)

    def summary(self, tried: Sequence[AttentionCase], drawn: int) -> Finding:
        at_the_end = self.subject.align == "end"
        reach = max((max(case.queries, case.keys * at_the_end) for case in tried), default=0)
        if reach <= (self.subject.window or 0):
            return inconclusive("An input beyond the window would be too large. Try a shorter one.")
        return super().summary(tried, drawn)


def _grid(expected: Mask, read: Mask, measured: Mask, near: tuple[int, int]) -> Grid:
    queries, keys = (
        range(size)[max(min(middle - most // 2, size - most), 0) :][:most]
        for size, middle, most in zip(read.shape, near, _SHOWN, strict=True)
    )

    def lines(cells: np.ndarray) -> list[str]:
        return ["".join(row) for row in cells[np.ix_(queries, keys)]]

    part = f"queries {queries[0]} to {queries[-1]}, keys {keys[0]} to {keys[-1]}"
    return Grid(
        lines(np.where(expected, "#", ".")),
        lines(np.where(measured, np.where(read, "#", "."), "?")),
        part if (len(queries), len(keys)) != read.shape else "",
    )
