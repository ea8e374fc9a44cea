"""`redkey lab`."""

from contextlib import closing
from typing import Annotated

import typer

from redkey.cli import _shared
from redkey_spec.errors import UsageError, suggest


def command(
    seed: _shared.SeedOption = 0,
    seeds: Annotated[int, typer.Option(metavar="N", help="How often to train each design.")] = 5,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this experiment, such as leakage. Repeatable."),
    ] = None,
    jobs: _shared.JobsOption = None,
    json_file: _shared.JsonOption = None,
    report: _shared.ReportOption = None,
) -> None:
    """Train tiny models of the three families on the same tasks, and compare them fairly."""
    from redkey.api.environment import recorded
    from redkey_properties.lab.running import outcomes
    from redkey_properties.lab.studies import STUDIES
    from redkey_properties.lab.tables import tabulate
    from redkey_properties.processes.pool import cores
    from redkey_reports.destination import Destination
    from redkey_reports.measurements.lab import show

    for name in only or []:
        if name not in STUDIES:
            raise UsageError(f"There is no experiment {name!r}. {suggest(name, STUDIES)}")
    studies = {name: study for name, study in STUDIES.items() if not only or name in only}
    due = list(dict.fromkeys(e for study in studies.values() for e in study.designs.values()))
    destination = Destination(json_file, report, ("lab", "curves", "notes"))

    done = {}
    jobs = jobs or cores()
    with _shared.until_interrupted(), _shared.progress() as bar:
        task = bar.add_task("models trained", total=len(due) * seeds)
        with closing(outcomes(due, seed, seeds, jobs, lambda n: bar.advance(task, n))) as each:
            for outcome in each:
                done[outcome.experiment] = outcome

    tables, complete = tabulate(studies, done), len(done) == len(due)
    try:
        show(tables, _shared.console())
    finally:  # a closed pipe must not lose the run
        _shared.save(destination, recorded(seed=seed, complete=complete, tables=tables))
    if not complete:
        _shared.complain(f"interrupted after {len(done)} of {len(due)} designs.")
        raise typer.Exit(130)
