"""Judges `Moved`. A dependence can be faint, so its absence must last over many draws."""

from typing import Any

import numpy as np

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.judges.judge import Again, Judge, Runs
from redkey_spec.inputs import Floats
from redkey_spec.relations import Moved


class MovedJudge(Judge[Moved]):
    def __call__(self, case: Any, moved: Moved, again: Again[Moved]) -> Finding | None:
        still = moved.watched
        for turn in range(self.caller.patience(case, moved)):
            if not still.any() or not (drawn := again(turn) if turn else moved):
                return None
            faint = self.caller.is_faint(movement(self.caller, drawn), moved.order is not None)
            still = still & (faint if moved.each else faint.all())
        if not still.any():
            return None
        # A token's reach ends with the outputs that are farthest from it.
        changed = np.flatnonzero((moved.before.ids != moved.after.ids).any(axis=0))
        start = changed[0] if len(changed) else 0
        cells = sorted(map(tuple, np.argwhere(still).tolist()), key=lambda at: -abs(at[1] - start))
        outputs = self.caller.place(case, moved, cells[0]) if moved.each else "an output"
        beyond = " other than along with its token" if moved.order is not None else ""
        return self.failure(case, moved, cells, f"{moved.change} never moved {outputs}{beyond}.")


def movement(model: Runs, moved: Moved) -> Floats:
    """How far each watched output moves, [B,T]; 0 for the others."""
    before, after = model.run_both(moved.before, moved.after)
    after = after if moved.order is None else after[:, moved.order]
    return model.gap(before, after) * moved.watched
