"""Experiments: scores with their intervals, and training curves with their bands."""

from collections.abc import Iterator
from math import nan
from typing import TYPE_CHECKING

from redkey_reports.panels import Chart, Panel, Point, Span, intervals
from redkey_reports.tables import Record, Table, by, measured
from redkey_reports.terminal import show_table
from redkey_reports.wording import cell, interval

if TYPE_CHECKING:  # a report is written without Rich
    from rich.console import Console

# Scores can be compared, and so drawn on one scale, only if they agree in all of these.
_TERMS = ("task", "evidence", "tokeniser", "denominator")
_OF_A_SCORE = ("run", "experiment", "metric", "mean", "low", "high", *_TERMS)


def scores(records: list[Record]) -> Iterator[Panel]:
    """For each experiment: the terms that its scores share, a table a metric, and its designs."""
    for experiment, alike in by(records, "experiment").items():
        shared = [term for term in _TERMS if len(by(alike, term)) == 1 and alike[0].get(term)]
        said = " ".join(f"{term.title()}: {cell(alike[0][term])}." for term in shared)
        yield Panel(experiment, [said] if said else [])
        for metric, same in by(alike, "metric").items():
            yield Panel(table=_metric_table(metric, same))
        designs = [same[0] for same in by(alike, "design").values()]
        columns = tuple(key for key in Table.of(designs).columns if key not in _OF_A_SCORE)
        if len(columns) > 1:
            yield Panel("The designs", table=Table.of(designs, columns), folded=True)


def show(tables: dict[str, list[Record]], console: "Console") -> None:
    """Each experiment's scores and conclusion, and then the note that is about them all."""
    notes = {n.get("experiment"): n["text"] for n in tables["notes"] if n["table"] == "lab"}
    for name, alike in by(tables["lab"], "experiment").items():
        show_table(list(map(_brief, alike)), console, f"{name}: {alike[0]['task']}")
        console.print(f"{notes[name]}\n", soft_wrap=False)
    if tables["lab"]:
        console.print(notes[None], soft_wrap=False)


def _brief(record: Record) -> Record:
    ends = [f"{record[end]:.3f}" for end in ("low", "high") if record[end] is not None]
    score = {"mean": f"{record['mean']:.3f}", "interval": " to ".join(ends)}
    return {"design": record["design"], "metric": record["metric"]} | score


def _metric_table(metric: str, records: list[Record]) -> Table:
    varying = [term for term in _TERMS if len(by(records, term)) > 1]
    rows = [
        (r.get("design"), r.get("mean"), span, _interval(r), *map(r.get, varying))
        for comparable in by(records, *varying).values()
        for r, span in zip(comparable, _spans(comparable), strict=True)
    ]
    return Table(("design", metric, "", "interval", *varying), rows)


def curves(records: list[Record]) -> Iterator[Panel]:
    for experiment, alike in by(measured(records, "step", "mean"), "experiment").items():
        lines = {
            series: [_point(record["step"], record) for record in rows]
            for series, rows in by(alike, "series").items()
        }
        yield Panel(experiment, charts=[Chart("", "step", "training loss", lines)])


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
