"""Timings: each side beside the others, and against the length of the input."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from redkey_reports.panels import Chart, Panel, Point
from redkey_reports.tables import Record, Table, by, measured
from redkey_reports.terminal import show_table
from redkey_reports.wording import cell

if TYPE_CHECKING:  # a report is written without Rich
    from rich.console import Console

_CASE = ("work", "model", "batch", "length")


def panels(records: list[Record]) -> Iterator[Panel]:
    if timed := _in_milliseconds(records):
        yield Panel(charts=list(_charts(timed)))
        yield Panel("Milliseconds, by side", table=Table.of(_by_side(timed, "ms")))


def show(tables: dict[str, list[Record]], console: "Console") -> None:
    timed = _in_milliseconds(tables["benchmarks"])
    show_table(_by_side(timed, "ms"), console, "Milliseconds, the median of all rounds")
    if peaks := measured(tables["benchmarks"], "peak_mb"):
        console.print()
        show_table(_by_side(peaks, "peak_mb"), console, "Peak memory, in MB")
    if "ratios" in tables:
        console.print()
        show_table(tables["ratios"], console, "The reference over each other side, turn by turn")


def _in_milliseconds(records: list[Record]) -> list[Record]:
    timed = measured(records, "seconds")
    return [record | {"ms": 1000 * record["seconds"]} for record in timed if record["seconds"] > 0]


def _by_side(records: list[Record], value: str) -> list[Record]:
    """One record for each case, with a column for each side."""
    return [
        {key: alike[0].get(key) for key in _CASE} | {cell(r.get("side")): r[value] for r in alike}
        for alike in by(records, *_CASE).values()
    ]


def _charts(timed: list[Record]) -> Iterator[Chart]:
    """A chart for each piece of work that was timed at several lengths."""
    sized = [record for record in measured(timed, "length") if record["length"] > 0]
    for work, alike in by(sized, "work", "model").items():
        for batch, same in by(alike, "batch").items():
            if len(by(same, "length")) > 1:
                lines = {
                    side: [Point(r["length"], r["ms"], r["ms"], r["ms"]) for r in rows]
                    for side, rows in by(same, "side").items()
                }
                title = f"{work}, batch {batch}" if batch else work
                yield Chart(title, "tokens", "milliseconds", lines, logarithmic=True)
