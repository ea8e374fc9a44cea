"""Judges `Exact`, which has no allowance."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from redkey_properties.engine.cases import Describer
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.judges.judge import Again, Judge, sentence
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.relations import Exact, all_hold

_SHOWN = 14  # columns of a counterexample


class ExactJudge(Judge[Exact]):
    def __init__(self, caller: Describer) -> None:
        super().__init__(caller)
        self._figures: list[Evidence] = []

    def __call__(
        self, case: Any, exact: Exact, again: Again[Exact] | None = None
    ) -> Finding | None:
        if all_hold(exact):
            self._figures += exact.figure
            return None
        at = tuple(np.argwhere(~np.asarray(exact.holds))[0].tolist())
        rows = {name: np.asarray(row) for name, row in exact.rows.items()}
        rows = {name: row[at[:-1]] if row.ndim > 1 else row for name, row in rows.items()}
        message = sentence(exact.complaint)
        if at:
            values = {name: row[at[-1]] for name, row in rows.items() if at[-1] < len(row)}
            complaint = exact.complaint.format_map(values) if rows else exact.complaint
            message = f"At {self.caller.place(case, exact, at)}, {complaint}"
        shown = [excerpt(rows, at[-1] if at else None)] if rows else []
        stop = "" if message.endswith((".", "?")) else "."
        return self.failure(case, exact, [at], message + stop, *shown, *exact.figure)

    def at_first_sight(self, case: Any, relation: Exact, known: Finding) -> Finding | None:
        return self(case, relation)

    def conclude(self, held: Finding) -> Finding:
        return held.plus(*self._figures)


def require(
    relations: Exact | Iterable[Exact], caller: Describer | None = None, case: Any = None
) -> None:
    """For a caller: end the case unless what came back is fit to judge, by a rule of its form."""
    each: Iterable[Any] = [relations] if isinstance(relations, Exact) else relations
    for exact in each:
        if not all_hold(exact) and (finding := ExactJudge(caller or Describer())(case, exact)):
            raise Stop(finding)


def excerpt(
    rows: Mapping[str, ArrayLike], column: int | np.integer[Any] | None = None, offset: int = 0
) -> Rows:
    """The rows, one above the other, around the column to look at. They begin at `offset`."""
    arrays = {name: np.asarray(row) for name, row in rows.items()}
    width = max(map(len, arrays.values()))
    start = max(0, min(int(column or 0) - _SHOWN // 2, width - _SHOWN))
    if width > _SHOWN:
        arrays = {"position": offset + np.arange(width)} | arrays
    shown = {name: row[start : start + _SHOWN].tolist() for name, row in arrays.items()}
    return Rows(shown, () if column is None else (int(column) - start,))
