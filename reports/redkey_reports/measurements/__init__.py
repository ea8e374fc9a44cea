"""What to show of each of `Run.tables`. A table that is not in its usual shape is just listed."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from redkey_reports.measurements import lab, power, speed
from redkey_reports.merging import CHANGE, UNCHANGED
from redkey_reports.panels import Panel
from redkey_reports.tables import Record, Table, by
from redkey_reports.wording import cell, count
from redkey_spec.results import Run

_WORSE = ("now broken", "stopped loading")  # the changes that are listed first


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
        for run, alike in by(records, "run").items():
            summary = list(_SUMMARIES[name](alike))
            panels += [Panel(run), *summary] if run and summary else summary
    elif name == "changes":
        panels = [_changes(records)]
    if records:
        title = f"All {count(len(records), 'row')}" if panels else ""
        panels.append(Panel(title, table=Table.of(records), folded=bool(panels)))
    captions = by(notes, "experiment")
    panels = [
        replace(p, notes=[*_texts(captions.pop(p.title, [])), *p.notes]) if p.title else p
        for p in panels
    ]
    general = _texts([note for alike in captions.values() for note in alike])
    return [Panel(notes=general), *panels] if general else panels


def _changes(records: list[Record]) -> Panel:
    if not records:
        return Panel(notes=[UNCHANGED])
    ordered = sorted(records, key=lambda record: record.get("change") not in _WORSE)
    totals = Counter(cell(record.get("change")) for record in ordered)
    return Panel(
        figures={change: cell(number) for change, number in totals.items()},
        table=Table.of(ordered, CHANGE),
    )


def _unreached(records: list[Record]) -> Iterator[Panel]:
    reasons = sorted(by(records, "reason").items(), key=lambda pair: -len(pair[1]))
    rows = [
        (reason, len(alike), ", ".join(cell(record.get("architecture")) for record in alike))
        for reason, alike in reasons
    ]
    yield Panel(table=Table(("reason", "count", "architectures"), rows))


def _texts(notes: list[Record]) -> list[str]:
    return list(dict.fromkeys(cell(note.get("text")) for note in notes))


_SUMMARIES: dict[str, Callable[[list[Record]], Iterator[Panel]]] = {
    "benchmarks": speed.panels,
    "power": power.panels,
    "lab": lab.scores,
    "curves": lab.curves,
    "unreached": _unreached,
}
