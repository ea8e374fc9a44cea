"""`redkey survey`."""

from contextlib import closing
from typing import Annotated

import typer

from redkey.cli import _shared
from redkey_spec.errors import UsageError


def command(
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Only these, such as llama, masked or 'causal/qwen*'. Repeatable.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-n", metavar="N", min=0, help="Processes to use; by default, one a core."
        ),
    ] = None,
    tx: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SPEC", help="Workers elsewhere, in xdist's form: 8*ssh=HOST. Repeatable."
        ),
    ] = None,
    json_file: _shared.JsonOption = None,
    report: _shared.ReportOption = None,
    seed: _shared.SeedOption = 0,
    profile: _shared.ProfileOption = "quick",
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest that one architecture may take.")
    ] = 300,
    as_ports: Annotated[
        bool, typer.Option("--as-ports", help="Check each one's numbers, as a port of itself.")
    ] = False,
) -> None:
    """Check a tiny model of every text architecture in transformers. Exit status 1: a new alarm."""
    from redkey.api.environment import recorded
    from redkey.workers.gateways import one_by_one
    from redkey.workers.survey import Survey
    from redkey_properties.engine.options import Options
    from redkey_properties.frameworks import import_optional
    from redkey_properties.processes.pool import cores
    from redkey_properties.survey.architectures import architectures
    from redkey_reports.destination import Destination
    from redkey_reports.measurements.survey import show

    _shared.require_timeout(timeout)
    gateways = one_by_one(tx or [])
    if jobs == 0 and not gateways:
        raise UsageError("There is no worker. Raise --jobs, or add --tx.")
    options = Options(seed, profile)
    destination = Destination(json_file, report, ("results", "statistics", "unreached"))
    import_optional("torch", "hf")
    names = architectures(only or [])
    if jobs is None:
        jobs = 0 if gateways else cores()

    _shared.begin(destination, recorded(seed=seed, profile=profile))
    survey = Survey(names, options, timeout, as_ports)
    try:
        done = survey.run(jobs, gateways)
        with _shared.until_interrupted(), closing(done), _shared.progress() as bar:
            task = bar.add_task("starting", total=len(names))
            for name in done:
                bar.update(task, advance=1, description=name)
        show(survey.report(), _shared.console())
    finally:  # neither a closed pipe nor a host that is gone must lose the run
        _shared.save(destination, run := survey.report())
    raise typer.Exit(130 if not run.complete else 0 if run.ok else 1)
