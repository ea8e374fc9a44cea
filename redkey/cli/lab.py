"""`redkey lab`."""

import os
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from redkey.cli import _shared
from redkey_spec.errors import UsageError, suggest

if TYPE_CHECKING:
    from redkey_properties.lab.experiment import Experiment
    from redkey_properties.lab.running import Outcome


def command(
    seed: _shared.SeedOption = 0,
    seeds: Annotated[int, typer.Option(metavar="N", help="How often to train each design.")] = 5,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this experiment, such as leakage. Repeatable."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Processes to use; by default, one a core.")
    ] = None,
    json_file: _shared.JsonOption = None,
    report: _shared.ReportOption = None,
) -> None:
    """Train tiny models of the three families on the same tasks, and compare them fairly."""
    from redkey.environment import recorded
    from redkey_properties.lab.running import outcomes
    from redkey_properties.lab.studies import STUDIES
    from redkey_properties.lab.tables import tabulate

    for name in only or []:
        if name not in STUDIES:
            raise UsageError(f"There is no experiment {name!r}. {suggest(name, STUDIES)}")
    studies = {name: study for name, study in STUDIES.items() if not only or name in only}
    due = list(dict.fromkeys(e for study in studies.values() for e in study.designs.values()))
    outputs = _shared.Outputs(json_file, report, ("lab", "curves", "notes"))

    done: dict[Experiment, Outcome] = {}
    processes = (os.cpu_count() or 1) if jobs is None else jobs
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the workers would outlive us
    with suppress(KeyboardInterrupt), _shared.progress() as bar:
        task = bar.add_task("models trained", total=len(due) * seeds)
        for outcome in outcomes(due, seed, seeds, processes, lambda n: bar.advance(task, n)):
            done[outcome.experiment] = outcome

    tables, complete = tabulate(studies, done), len(done) == len(due)
    try:
        _show(tables)
    finally:  # a closed pipe must not lose the run
        outputs.save(recorded(seed=seed, complete=complete, tables=tables))
    if not complete:
        _shared.complain(f"interrupted after {len(done)} of {len(due)} designs.")
        raise typer.Exit(130)


def _show(tables: dict[str, list[dict[str, Any]]]) -> None:
    from redkey_reports.terminal import show_table

    console = _shared.console()
    notes = {n.get("experiment"): n["text"] for n in tables["notes"] if n["table"] == "lab"}
    scope = notes.pop(None)
    for name, note in notes.items():
        records = [record for record in tables["lab"] if record["experiment"] == name]
        show_table(list(map(_brief, records)), console, f"{name}: {records[0]['task']}")
        console.print(f"{note}\n", soft_wrap=False)
    if notes:
        console.print(scope, soft_wrap=False)


def _brief(record: dict[str, Any]) -> dict[str, Any]:
    ends = [f"{record[end]:.3f}" for end in ("low", "high") if record[end] is not None]
    return {
        "design": record["design"],
        "metric": record["metric"],
        "mean": f"{record['mean']:.3f}",
        "interval": " to ".join(ends),
    }
