"""Planted faults caught and false alarms, beside the usual hand-written tests."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from redkey_reports.panels import Panel, bar
from redkey_reports.tables import Record, Table, by, grouped
from redkey_reports.terminal import show_table
from redkey_reports.wording import cell

if TYPE_CHECKING:  # a report is written without Rich
    from rich.console import Console


def panels(records: list[Record]) -> Iterator[Panel]:
    if not all(isinstance(record.get("right"), bool) for record in records):
        return
    faults, honest = _faults_and_honest(records)
    figures = {
        "faults caught": _share(faults, "right"),
        "caught by the usual tests": _share(faults, "baseline_caught"),
        "false alarms on honest subjects": _share(honest, "right", counted=False),
    }
    yield Panel(
        notes=["A subject counts once for each seed that it was tried with."],
        figures={name: share for name, share in figures.items() if share},
    )
    if wrong := [record for record in records if not record["right"]]:
        columns = ("specimen", "description", "breaks", "seed", "failed")
        yield Panel("Missed or misjudged", table=Table.of(wrong, columns))
    if faults:
        yield Panel("Faults caught, by topic", table=_by_topic(faults))
        yield Panel(
            "Which claim caught which fault", table=Table.of(_by_fault(faults)), folded=True
        )


def show(records: list[Record], console: "Console", untripped: list[str] | None) -> None:
    """`untripped` are the claims that no fault trips, if the whole catalogue was judged."""
    faults, honest = _faults_and_honest(records)
    if faults:
        brief = [{k: v for k, v in row.items() if k != "description"} for row in _by_fault(faults)]
        show_table(brief, console, "Which claim caught which fault")
        console.print()
    for r in records:
        if not r["right"]:
            also = f" (failed: {r['failed']})" if r["failed"] else ""
            console.print(f"WRONG {r['specimen']}, seed {r['seed']}: {r['mistake']}{also}")
    if untripped is not None:
        console.print(f"Claims that no fault trips: {', '.join(untripped) or 'none'}.")
    console.print()
    totals = [*_totals("faults caught", faults, True), *_totals("false alarms", honest, False)]
    show_table(totals, console, "Runs: each specimen under each seed")


def _faults_and_honest(records: list[Record]) -> tuple[list[Record], list[Record]]:
    return [r for r in records if r.get("breaks")], [r for r in records if not r.get("breaks")]


def _totals(figure: str, records: list[Record], right: bool) -> Iterator[Record]:
    """The usual tests are for models alone, so models get a line of their own."""
    for subjects, models in (("models", True), ("other subjects", False)):
        if alike := [r for r in records if (r["baseline_caught"] is not None) == models]:
            yield {"": f"{figure}, {subjects}"} | _shares(alike, right)


def _by_topic(faults: list[Record]) -> Table:
    topics = grouped(faults, lambda record: cell(record["breaks"]).partition(".")[0])
    rows = [
        (topic, *_share_drawn(alike, "right"), *_share_drawn(alike, "baseline_caught"))
        for topic, alike in topics.items()
    ]
    return Table(("topic", "redkey", "", "usual tests", ""), rows)


def _by_fault(faults: list[Record]) -> list[Record]:
    rows = []
    for specimen, runs in by(faults, "specimen").items():
        claims = dict.fromkeys(claim for run in runs for claim in cell(run.get("failed")).split())
        fault = {"fault": specimen, "description": runs[0].get("description")}
        rows.append(fault | {"caught by": ", ".join(claims)} | _shares(runs))
    return rows


def _shares(runs: list[Record], right: bool = True) -> Record:
    return {"redkey": _share(runs, "right", right), "usual tests": _share(runs, "baseline_caught")}


def _tried(records: list[Record], key: str) -> list[bool]:
    return [bool(record[key]) for record in records if record.get(key) is not None]


def _share(records: list[Record], key: str, counted: bool = True) -> str:
    tried = _tried(records, key)
    return f"{tried.count(counted):,} of {len(tried):,}" if tried else ""


def _share_drawn(records: list[Record], key: str) -> tuple[Any, ...]:
    tried = _tried(records, key)
    return _share(records, key), bar(sum(tried), len(tried)) if tried else None
