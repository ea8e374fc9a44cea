"""Experiments: scores with their intervals, and training curves with their bands."""

from collections.abc import Iterator
from math import nan

from redkey_reports.panels import Chart, Panel, Point, Span, intervals
from redkey_reports.tables import Record, Table, by, measured
from redkey_reports.wording import cell, interval

_PLACED = ("run", "experiment", "mean", "low", "high")  # every other column describes a row
_TERMS = ("task", "metric", "evidence", "tokeniser", "denominator")  # scores on one scale share all


def scores(records: list[Record]) -> Iterator[Panel]:
    """A table for each experiment. What all its rows share is said once, above it."""
    for experiment, alike in by(records, "experiment").items():
        keys = [key for key in Table.of(alike).columns if key not in _PLACED]
        shared = [key for key in keys if len(by(alike, key)) == 1]
        names = [key for key in keys if key not in shared and not measured(alike, key)]
        numbers = [key for key in keys if key not in shared + names]
        rows = [
            (*map(r.get, names), r.get("mean"), span, _interval(r), *map(r.get, numbers))
            for comparable in by(alike, *_TERMS).values()
            for r, span in zip(comparable, _spans(comparable), strict=True)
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


def _spans(records: list[Record]) -> list[Span | None]:
    if len(records) == 1:  # there is nothing to place it against
        return [None]
    points = (_point(0, r if measured([r], "mean") else {"mean": nan}) for r in records)
    return intervals((point.low, point.y, point.high) for point in points)


def _interval(record: Record) -> str:
    known = measured([record], "low", "high")
    return interval(record["low"], record["high"]) if known else ""


def _point(x: float, record: Record) -> Point:
    ends = ("low", "high") if measured([record], "low", "high") else ("mean", "mean")
    return Point(x, record["mean"], record[ends[0]], record[ends[1]])
