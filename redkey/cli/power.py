"""`redkey power`."""

from contextlib import closing
from typing import Annotated

import typer

from redkey.cli import _shared


def command(
    seeds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Try each under seeds 0 to N - 1.")
    ] = 3,
    profile: _shared.ProfileOption = "default",
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Only this fault, variation, claim or topic. Repeatable."
        ),
    ] = None,
    honest: Annotated[
        bool, typer.Option("--honest", help="Only the correct variations, which must pass.")
    ] = False,
    jobs: _shared.JobsOption = None,
    json_file: _shared.JsonOption = None,
    report: _shared.ReportOption = None,
) -> None:
    """Test redkey itself on planted faults and correct variations. Exit status 1: it erred."""
    from redkey.api.environment import recorded
    from redkey_properties.selftest import power
    from redkey_reports.destination import Destination
    from redkey_reports.measurements.power import show

    chosen = power.choose(only or [], honest)
    destination = Destination(json_file, report, ("power",))
    _shared.begin(destination, recorded(profile=profile))

    found: list[power.Judgement] = []
    due = seeds * len(chosen)
    judgements = power.measure(chosen, range(seeds), profile, jobs)
    with _shared.until_interrupted(), closing(judgements), _shared.progress() as bar:
        task = bar.add_task("starting", total=due)
        for judgement in judgements:
            found.append(judgement)
            bar.update(task, advance=1, description=judgement["specimen"])
    found.sort(key=lambda j: (j["breaks"], j["specimen"], j["seed"]))

    complete = len(found) == due
    records = [dict(judgement) for judgement in found]
    untripped = power.untripped(found) if complete and not (only or honest) else None
    try:
        show(records, _shared.console(), untripped)
    finally:  # a closed pipe must not lose the run
        run = recorded(profile=profile, complete=complete, tables={"power": records})
        _shared.save(destination, run)
    if not complete:
        _shared.complain(f"interrupted after {len(found)} of {due} runs.")
        raise typer.Exit(130)
    raise typer.Exit(0 if all(judgement["right"] for judgement in found) else 1)
