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
        "runs on faults caught": _share(faults, "right"),
        "caught by the usual tests": _share(faults, "baseline_caught"),
        "false alarms on honest subjects": _share(honest, "right", counted=False),
    }
    yield Panel(figures={name: share for name, share in figures.items() if share})
    if wrong := [record for record in records if not record["right"]]:
        columns = ("specimen", "description", "breaks", "seed", "failed")
        yield Panel("Missed or misjudged", table=Table.of(wrong, columns))
    if not faults:
        return
    topics = grouped(faults, lambda record: cell(record["breaks"]).partition(".")[0])
    rows = [
        (topic, *_share_drawn(alike, "right"), *_share_drawn(alike, "baseline_caught"))
        for topic, alike in topics.items()
    ]
    yield Panel(
        "Faults caught, by topic", table=Table(("topic", "redkey", "", "usual tests", ""), rows)
    )
    catches = [
        (
            *(specimen, alike[0].get("description"), alike[0]["breaks"]),
            ", ".join(
                dict.fromkeys(claim for r in alike for claim in cell(r.get("failed")).split())
            ),
            *(_share(alike, "right"), _share(alike, "baseline_caught")),
        )
        for specimen, alike in by(faults, "specimen").items()
    ]
    names = ("fault", "description", "breaks", "caught by", "redkey", "usual tests")
    yield Panel("Which claim caught which fault", table=Table(names, catches), folded=True)


def _share(records: list[Record], key: str, counted: bool = True) -> str:
    tried = [bool(record[key]) for record in records if record.get(key) is not None]
    return f"{tried.count(counted):,} of {len(tried):,}" if tried else ""


def _share_drawn(records: list[Record], key: str) -> tuple[Any, ...]:
    tried = [bool(record[key]) for record in records if record.get(key) is not None]
    return _share(records, key), bar(sum(tried), len(tried)) if tried else None
