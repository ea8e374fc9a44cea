"""What to show of each of `Run.tables`. A table that is not in its usual shape is just listed."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from redkey_reports.merging import CHANGE, UNCHANGED
from redkey_reports.panels import Chart, Panel, Point, bar, intervals, is_finite
from redkey_reports.tables import Record, Table, grouped
from redkey_reports.wording import cell, count, interval
from redkey_spec.results import Run


def sections(run: Run) -> dict[str, list[Panel]]:
    """The panels for each table, by its name. A note goes with the table that it names."""
    notes = run.tables.get("notes", [])
    homes = [name for name in run.tables if name != "notes"]
    tables = run.tables | {"notes": [note for note in notes if note.get("table") not in homes]}
    return {
        name: _section(name, records, [note for note in notes if note.get("table") == name])
        for name, records in tables.items()
        if records or name == "changes"
    }


def _section(name: str, records: list[Record], notes: list[Record]) -> list[Panel]:
    panels: list[Panel] = []
    if name in _SUMMARIES:
        for run, alike in _by(records, "run").items():
            summary = list(_SUMMARIES[name](alike))
            panels += [Panel(run), *summary] if run and summary else summary
    elif name == "changes":
        panels = [_changes(records)]
    if records:
        title = f"All {count(len(records), 'row')}" if panels else ""
        panels.append(Panel(title, table=Table.of(records), folded=bool(panels)))
    captions = _by(notes, "experiment")
    panels = [
        replace(p, notes=[*_texts(captions.pop(p.title, [])), *p.notes]) if p.title else p
        for p in panels
    ]
    general = _texts([note for alike in captions.values() for note in alike])
    return [Panel(notes=general), *panels] if general else panels


def _changes(records: list[Record]) -> Panel:
    if not records:
        return Panel(notes=[UNCHANGED])
    ordered = sorted(records, key=lambda record: record.get("change") != "now broken")
    totals = Counter(cell(record.get("change")) for record in ordered)
    return Panel(
        figures={change: cell(number) for change, number in totals.items()},
        table=Table.of(ordered, CHANGE),
    )


def _benchmarks(records: list[Record]) -> Iterator[Panel]:
    timed = [
        r for r in _measured(records, "length", "seconds") if min(r["length"], r["seconds"]) > 0
    ]
    charts = []
    for work, alike in _by(timed, "work", "model").items():
        for batch, same in _by(alike, "batch").items():
            lines = {
                side: [Point(r["length"], *[r["seconds"]] * 3) for r in rows]
                for side, rows in _by(same, "side").items()
            }
            if len({record["length"] for record in same}) > 1:
                title = f"{work}, batch {batch}" if batch else work
                charts.append(Chart(title, "tokens", "seconds", lines, logarithmic=True))
    if charts:
        yield Panel(charts=charts)


def _power(records: list[Record]) -> Iterator[Panel]:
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
        for specimen, alike in _by(faults, "specimen").items()
    ]
    names = ("fault", "description", "breaks", "caught by", "redkey", "usual tests")
    yield Panel("Which claim caught which fault", table=Table(names, catches), folded=True)


def _share(records: list[Record], key: str, counted: bool = True) -> str:
    tried = [bool(record[key]) for record in records if record.get(key) is not None]
    return f"{tried.count(counted):,} of {len(tried):,}" if tried else ""


def _share_drawn(records: list[Record], key: str) -> tuple[Any, ...]:
    tried = [bool(record[key]) for record in records if record.get(key) is not None]
    return _share(records, key), bar(sum(tried), len(tried)) if tried else None


def _lab(records: list[Record]) -> Iterator[Panel]:
    """A table for each experiment. What all its rows share is said once, above it."""
    for experiment, alike in _by(records, "experiment").items():
        if _measured(alike, "mean") != alike:
            continue
        spans = {}
        for same in _by(alike, "metric").values():
            points = [_point(0, record) for record in same]
            spans |= dict(
                zip(map(id, same), intervals((p.low, p.y, p.high) for p in points), strict=True)
            )
        keys = [
            k
            for k in Table.of(alike).columns
            if k not in ("run", "experiment", "mean", "low", "high")
        ]
        shared = [key for key in keys if len(_by(alike, key)) == 1]
        names = [key for key in keys if key not in shared and not _measured(alike, key)]
        numbers = [key for key in keys if key not in shared + names]
        rows = [
            (*map(r.get, names), r["mean"], spans[id(r)], _interval(r), *map(r.get, numbers))
            for r in alike
        ]
        said = "; ".join(f"{key}: {value}" for key in shared if (value := cell(alike[0].get(key))))
        table = Table((*names, "mean", "", "interval", *numbers), rows)
        yield Panel(experiment, [said] if said else [], table=table)


def _interval(record: Record) -> str:
    known = _measured([record], "low", "high")
    return interval(record["low"], record["high"]) if known else ""


def _curves(records: list[Record]) -> Iterator[Panel]:
    for experiment, alike in _by(_measured(records, "step", "mean"), "experiment").items():
        lines = {
            series: [_point(record["step"], record) for record in rows]
            for series, rows in _by(alike, "series").items()
        }
        yield Panel(experiment, charts=[Chart("", "step", "mean", lines)])


def _point(x: float, record: Record) -> Point:
    ends = ("low", "high") if _measured([record], "low", "high") else ("mean", "mean")
    return Point(x, record["mean"], record[ends[0]], record[ends[1]])


def _unreached(records: list[Record]) -> Iterator[Panel]:
    reasons = sorted(_by(records, "reason").items(), key=lambda pair: -len(pair[1]))
    rows = [
        (reason, len(alike), ", ".join(cell(record.get("architecture")) for record in alike))
        for reason, alike in reasons
    ]
    yield Panel(table=Table(("reason", "count", "architectures"), rows))


def _by(records: list[Record], *keys: str) -> dict[str, list[Record]]:
    return grouped(records, lambda r: ", ".join(filter(None, (cell(r.get(key)) for key in keys))))


def _measured(records: list[Record], *keys: str) -> list[Record]:
    return [record for record in records if all(is_finite(record.get(key)) for key in keys)]


def _texts(notes: list[Record]) -> list[str]:
    return list(dict.fromkeys(cell(note.get("text")) for note in notes))


_SUMMARIES: dict[str, Callable[[list[Record]], Iterator[Panel]]] = {
    "benchmarks": _benchmarks,
    "power": _power,
    "lab": _lab,
    "curves": _curves,
    "unreached": _unreached,
}
