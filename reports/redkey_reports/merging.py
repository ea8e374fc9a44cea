"""Several runs as one, with what changed from each to the next."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile

from redkey_reports import wording
from redkey_reports.earlier import as_earlier
from redkey_reports.matching import loaded_targets, overlapping, respelt
from redkey_reports.tables import Record, grouped
from redkey_reports.targets import ok_or_not
from redkey_spec.results import NOT_RUN, UNFINISHED, Result, Run, Verdict

CHANGE = ("subject", "claim", "change", "before", "after")  # the columns that tell one
UNCHANGED = "No verdict changed."
_DERIVED = ("changes", "runs")
_NOT_LOADED, _UNFINISHED = "not loaded", "unfinished"  # a target that has no verdict
_ByClaim = dict[tuple[str, str], list[Result]]  # by subject and claim


def merge(runs: Mapping[str, Run]) -> Run:
    """The named runs, oldest first. What a later one says of a target or a claim stands."""
    *earlier, last = runs.values()
    if not earlier:
        return last
    standing = Run()
    compared: list[Record | None] = []
    for name, run in runs.items():
        run = _with_unfinished(run)
        standing = respelt(standing, run)
        changes = list(_target_changes(standing, run))
        standing = _without_outdated(standing, run)
        before, after = _by_claim(standing), _by_claim(run)
        after = {k: new for k, new in after.items() if k not in before or new[0].message != NOT_RUN}
        changes += (_change(before[key][0], after[key][0]) for key in after if key in before)
        if changes or {subject for subject, _ in before} & {r.subject for r in run.results}:
            before = _as_earlier(before, run)  # it is a recheck, and not other subjects
        compared += (change and change | {"run": name} for change in changes)
        standing = replace(
            standing,
            results=tuple(result for alike in (before | after).values() for result in alike),
            unloaded=standing.unloaded | run.unloaded,
            untried=(*standing.untried, *run.untried),
        )
    tables = {"changes": list(filter(None, compared))} if compared else {}
    tables |= _joined_tables(runs)
    tables["runs"] = [{"run": name, **wording.circumstances(run)} for name, run in runs.items()]
    tried = {r.subject for r in standing.results if r.verdict is not Verdict.SKIPPED}
    cut_short = [run for run in runs.values() if not _is_made_up_for(run, runs.values(), standing)]
    return replace(
        standing,
        untried=tuple(name for name in dict.fromkeys(standing.untried) if name not in tried),
        seed=last.seed,
        profile=last.profile,
        made=last.made,
        strict=any(run.strict for run in runs.values()),
        complete=not cut_short,
        stopped="\n".join(dict.fromkeys(run.stopped for run in cut_short if run.stopped)),
        versions=_joined_facts(run.versions for run in runs.values()),
        hardware=_joined_facts(run.hardware for run in runs.values()),
        tables=tables,
    )


def _by_claim(run: Run) -> _ByClaim:
    return grouped(run.results, lambda result: (result.subject, result.claim))


def _as_earlier(kept: _ByClaim, later: Run) -> _ByClaim:
    holding = {(result.subject, result.claim) for result in later.results if result.verdict.held}
    return {key: [as_earlier(result, holding) for result in alike] for key, alike in kept.items()}


def _with_unfinished(run: Run) -> Run:
    """A run that ended early may not say which of its targets it left unfinished."""
    if run.complete or UNFINISHED in run.unloaded.values():
        return run
    return replace(run, unloaded=dict.fromkeys(loaded_targets(run), UNFINISHED) | run.unloaded)


def _is_made_up_for(run: Run, runs: Iterable[Run], merged: Run) -> bool:
    """Whether nothing is missing for this run's having ended early."""
    if run.complete:
        return True
    if unfinished := [t for t, why in _with_unfinished(run).unloaded.items() if why == UNFINISHED]:
        still = [target for target, why in merged.unloaded.items() if why == UNFINISHED]
        return not any(overlapping(target, still) for target in unfinished)
    subjects = {result.subject for result in run.results}
    later = takewhile(lambda other: other is not run, reversed(list(runs)))
    return not run.tables and any(
        other.complete and subjects <= {result.subject for result in other.results}
        for other in later
    )


def _without_outdated(earlier: Run, later: Run) -> Run:
    """Less what held of a target that now has no verdict, and why one had none before."""
    lost = {target for target in loaded_targets(earlier) if overlapping(target, later.unloaded)}
    lost -= {t for t in lost if t in loaded_targets(later) and t not in later.unloaded}
    again = [*loaded_targets(later), *later.unloaded]
    return replace(
        earlier,
        results=tuple(result for result in earlier.results if result.target not in lost),
        unloaded={t: why for t, why in earlier.unloaded.items() if not overlapping(t, again)},
    )


def _target_changes(earlier: Run, later: Run) -> Iterator[Record | None]:
    """For each target that both runs have, and that one of them has no verdict on."""
    known = dict.fromkeys([*earlier.unloaded, *loaded_targets(earlier)])
    for target in dict.fromkeys([*loaded_targets(later), *later.unloaded]):
        if not (same := overlapping(target, known)):
            continue
        then = target if target in same else same[0]
        if then not in earlier.unloaded and target not in later.unloaded:
            continue
        before, after = _target_state(earlier, then), _target_state(later, target)
        change = {_NOT_LOADED: "stopped loading", _UNFINISHED: "interrupted"}.get(
            after, "now loads" if before == _NOT_LOADED else "now finished"
        )
        why = earlier.unloaded.get(then, ""), later.unloaded.get(target, "")
        yield None if before == after else _record(target, "", change, before, after, *why)


def _target_state(run: Run, target: str) -> str:
    if target in run.unloaded:
        return _UNFINISHED if run.unloaded[target] == UNFINISHED else _NOT_LOADED
    own = tuple(result for result in run.results if result.target == target)
    return ok_or_not(replace(run, results=own, unloaded={}, complete=True))


def _record(*values: str) -> Record:
    return dict(zip((*CHANGE, "message_before", "message_after"), values, strict=True))


def _change(before: Result, after: Result) -> Record | None:
    if _state(before) == _state(after):
        return None
    if after.verdict.broken and not before.verdict.broken:
        change = "now broken"
    elif after.verdict.held and not before.verdict.held:
        change = "now held"
    elif after.verdict in (Verdict.INCONCLUSIVE, Verdict.SKIPPED):
        change = "not checked now"
    else:
        change = "differs"
    states, messages = (_state(before), _state(after)), (before.message, after.message)
    return _record(after.subject, after.claim, change, *states, *messages)


def _state(result: Result) -> str:
    return wording.label(result) + (f" ({result.variant})" if result.variant else "")


def _joined_tables(runs: Mapping[str, Run]) -> dict[str, list[Record]]:
    """Tables of one name, end to end. Where several runs have one, each record names its run."""
    holders = Counter(table for run in runs.values() for table in run.tables)
    joined: dict[str, list[Record]] = {}
    for name, run in runs.items():
        for table, records in run.tables.items():
            origin = {"run": name} if holders[table] > 1 else {}
            joined.setdefault(table, []).extend(origin | record for record in records)
    return {table: records for table, records in joined.items() if table not in _DERIVED}


def _joined_facts(facts: Iterable[dict[str, str]]) -> dict[str, str]:
    pairs = dict.fromkeys(pair for each in facts for pair in each.items())
    by_key = grouped(pairs, lambda pair: pair[0])
    return {key: " / ".join(value for _, value in alike) for key, alike in by_key.items()}
