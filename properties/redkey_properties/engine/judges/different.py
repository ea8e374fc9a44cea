"""Judges `Different`. One draw that shows a difference is enough."""

from typing import Any

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.judges.judge import Again, Judge
from redkey_spec.relations import Different


class DifferentJudge(Judge[Different]):
    def __call__(self, case: Any, different: Different, again: Again[Different]) -> Finding | None:
        caller = self.caller
        for turn in range(caller.patience(case, different)):
            drawn = again(turn) if turn else different
            if not drawn or not caller.noise(case, drawn).explains(caller.gaps(case, drawn).max()):
                return None
        return self.failure(case, different, (), different.complaint)
