"""Several runs as one, with what changed from each to the next."""

from collections import Counter
from collections.abc import Iterable, Mapping

from redkey_reports import wording
from redkey_reports.tables import Record, grouped
from redkey_spec.results import Result, Run, Verdict

CHANGE = ("subject", "claim", "change", "before", "after")  # the columns that tell one
UNCHANGED = "No verdict changed."
_DERIVED = ("changes", "runs")


def merge(runs: Mapping[str, Run]) -> Run:
    """The named runs, oldest first. Of two results for one subject and claim, the later stands."""
    *earlier, last = runs.values()
    if not earlier:
        return last
    standing: dict[tuple[str, str], list[Result]] = {}
    compared: list[Record | None] = []
    for name, run in runs.items():
        found = grouped(run.results, lambda result: (result.subject, result.claim))
        compared += (
            _change(standing[key][0], found[key][0], name) for key in found if key in standing
        )
        standing |= found
    tables = {"changes": list(filter(None, compared))} if compared else {}
    tables |= _joined_tables(runs)
    tables["runs"] = [{"run": name, **wording.circumstances(run)} for name, run in runs.items()]
    results = tuple(result for alike in standing.values() for result in alike)
    tried = {result.subject for result in results if result.verdict is not Verdict.SKIPPED}
    untried = (name for run in runs.values() for name in run.untried if name not in tried)
    return Run(
        results=results,
        untried=tuple(dict.fromkeys(untried)),
        unloaded={target: why for run in runs.values() for target, why in run.unloaded.items()},
        seed=last.seed,
        profile=last.profile,
        strict=any(run.strict for run in runs.values()),
        complete=all(run.complete for run in runs.values()),
        versions=_joined_facts(run.versions for run in runs.values()),
        hardware=_joined_facts(run.hardware for run in runs.values()),
        tables=tables,
    )


def _change(before: Result, after: Result, run: str) -> Record | None:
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
    return {
        "subject": after.subject,
        "claim": after.claim,
        "change": change,
        "before": _state(before),
        "after": _state(after),
        "message_before": before.message,
        "message_after": after.message,
        "run": run,
    }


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
