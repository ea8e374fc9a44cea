"""Planted faults caught and false alarms, beside the usual hand-written tests."""

from collections.abc import Iterator
from typing import Any

from redkey_reports.panels import Panel, bar
from redkey_reports.tables import Record, Table, by, grouped
from redkey_reports.wording import cell


def panels(records: list[Record]) -> Iterator[Panel]:
    if not all(isinstance(record.get("right"), bool) for record in records):
        return
    faults = [record for record in records if record.get("breaks")]
    honest = [record for record in records if not record.get("breaks")]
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
        yield Panel("Which claim caught which fault", table=_by_fault(faults), folded=True)


def _by_topic(faults: list[Record]) -> Table:
    topics = grouped(faults, lambda record: cell(record["breaks"]).partition(".")[0])
    rows = [
        (topic, *_share_drawn(alike, "right"), *_share_drawn(alike, "baseline_caught"))
        for topic, alike in topics.items()
    ]
    return Table(("topic", "redkey", "", "usual tests", ""), rows)


def _by_fault(faults: list[Record]) -> Table:
    rows = []
    for specimen, runs in by(faults, "specimen").items():
        claims = dict.fromkeys(claim for run in runs for claim in cell(run.get("failed")).split())
        shares = _share(runs, "right"), _share(runs, "baseline_caught")
        rows.append((specimen, runs[0].get("description"), ", ".join(claims), *shares))
    return Table(("fault", "description", "caught by", "redkey", "usual tests"), rows)


def _tried(records: list[Record], key: str) -> list[bool]:
    return [bool(record[key]) for record in records if record.get(key) is not None]


def _share(records: list[Record], key: str, counted: bool = True) -> str:
    tried = _tried(records, key)
    return f"{tried.count(counted):,} of {len(tried):,}" if tried else ""


def _share_drawn(records: list[Record], key: str) -> tuple[Any, ...]:
    tried = _tried(records, key)
    return _share(records, key), bar(sum(tried), len(tried)) if tried else None
