"""Experiments: scores with their intervals, and training curves with their bands."""

from collections.abc import Iterator

from redkey_reports.panels import Chart, Panel, Point, Span, intervals
from redkey_reports.tables import Record, Table, by, measured
from redkey_reports.wording import cell, interval


def scores(records: list[Record]) -> Iterator[Panel]:
    """A table for each experiment. What all its rows share is said once, above it."""
    for experiment, alike in by(records, "experiment").items():
        if measured(alike, "mean") != alike:
            continue
        spans: dict[int, Span | None] = {}
        for same in by(alike, "metric").values():
            points = [_point(0, record) for record in same]
            spans |= dict(
                zip(map(id, same), intervals((p.low, p.y, p.high) for p in points), strict=True)
            )
        keys = [
            k
            for k in Table.of(alike).columns
            if k not in ("run", "experiment", "mean", "low", "high")
        ]
        shared = [key for key in keys if len(by(alike, key)) == 1]
        names = [key for key in keys if key not in shared and not measured(alike, key)]
        numbers = [key for key in keys if key not in shared + names]
        rows = [
            (*map(r.get, names), r["mean"], spans[id(r)], _interval(r), *map(r.get, numbers))
            for r in alike
        ]
        said = "; ".join(f"{key}: {value}" for key in shared if (value := cell(alike[0].get(key))))
        table = Table((*names, "mean", "", "interval", *numbers), rows)
        yield Panel(experiment, [said] if said else [], table=table)


def curves(records: list[Record]) -> Iterator[Panel]:
    for experiment, alike in by(measured(records, "step", "mean"), "experiment").items():
        lines = {
            series: [_point(record["step"], record) for record in rows]
            for series, rows in by(alike, "series").items()
        }
        yield Panel(experiment, charts=[Chart("", "step", "mean", lines)])


def _interval(record: Record) -> str:
    known = measured([record], "low", "high")
    return interval(record["low"], record["high"]) if known else ""


def _point(x: float, record: Record) -> Point:
    ends = ("low", "high") if measured([record], "low", "high") else ("mean", "mean")
    return Point(x, record["mean"], record[ends[0]], record[ends[1]])
