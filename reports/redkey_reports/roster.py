"""Many targets as plain text: the first failure of each, and then a table with a row each."""

from collections.abc import Callable

from redkey_reports.tables import Table
from redkey_reports.targets import broken_claims, cause, ok_or_not
from redkey_reports.text import aligned, wrap
from redkey_reports.wording import cell, printable
from redkey_spec.results import UNFINISHED, Result, Run, few

MOST_IN_FULL = 8  # targets; more than that get the table instead of their results
_COLUMNS = ("target", "verdict", "held", "broken", "not checked", "what to mend")
_MOST_CLAIMS = 2  # that a row names
_LONGEST_CAUSE = 120  # characters


def roster(targets: dict[str, Run]) -> Table:
    """The `verdicts` table, narrowed for reading."""
    return Table(_COLUMNS, [_row(name, run) for name, run in targets.items()])


def roster_as_text(targets: dict[str, Run], width: int, is_above: Callable[[Result], bool]) -> str:
    firsts = (next((r for r in run.results if r.alarming), None) for run in targets.values())
    failures = [in_short(first, width) for first in firsts if first and not is_above(first)]
    table = aligned([_COLUMNS, *(list(map(cell, row)) for row in roster(targets).rows)])
    passing = sum(run.ok for run in targets.values())
    total = f"{passing:,} of {len(targets):,} targets are OK. -v gives every result in full."
    return "\n\n".join(filter(None, ["\n".join(failures), "\n".join(table), total]))


def counts(run: Run) -> dict[str, int]:
    held = sum(result.verdict.held for result in run.results)
    broken = sum(result.verdict.broken for result in run.results)
    unchecked = sum(result.applies for result in run.results) - held - broken
    return {"held": held, "broken": broken, "not checked": unchecked}


def _row(name: str, run: Run) -> tuple[str | int, ...]:
    return name, ok_or_not(run), *counts(run).values(), to_mend(run)


def to_mend(run: Run) -> str:
    if claims := broken_claims(run):
        return few(claims, _MOST_CLAIMS)
    if run.ok:
        stale = [result.claim for result in run.results if result.unexpected_pass]
        return f"unexpected pass: {few(stale, _MOST_CLAIMS)}" if stale else ""
    why = f"not loaded: {cause(run)}" if {*run.unloaded.values()} - {UNFINISHED} else cause(run)
    return why if len(why) <= _LONGEST_CAUSE else f"{why[:_LONGEST_CAUSE]}..."


def in_short(failure: Result, width: int) -> str:
    """Enough for a log to tell what broke, and how to see the rest."""
    said = wrap(
        f"{failure.claim}: {cause(Run(results=(failure,)))}", width, f"  {failure.verdict}  "
    )
    name, again = map(printable, (failure.target or failure.subject, failure.again))
    return "\n".join([name, *said, f"  Again: {again}"])
