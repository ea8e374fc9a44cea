"""Timings: each side beside the others, and against the length of the input."""

from collections.abc import Iterator

from redkey_reports.panels import Chart, Panel, Point
from redkey_reports.tables import Record, Table, by, measured
from redkey_reports.wording import cell

_CASE = ("work", "model", "batch", "length")


def panels(records: list[Record]) -> Iterator[Panel]:
    timed = [
        r | {"ms": 1000 * r["seconds"]} for r in measured(records, "seconds") if r["seconds"] > 0
    ]
    if not timed:
        return
    yield Panel(charts=list(_charts(timed)))
    sides = list(by(timed, "side"))
    rows = []
    for alike in by(timed, *_CASE).values():
        times = {cell(record.get("side")): record["ms"] for record in alike}
        rows.append((*map(alike[0].get, _CASE), *map(times.get, sides)))
    yield Panel("Milliseconds, by side", table=Table((*_CASE, *sides), rows))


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
