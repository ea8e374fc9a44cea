"""`redkey power`."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from redkey.cli import _shared

if TYPE_CHECKING:
    from redkey_properties.selftest.power import Judgement


def command(
    seeds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Judge each specimen under seeds 0 to N - 1.")
    ] = 3,
    profile: _shared.ProfileOption = "default",
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Only this specimen, claim or topic. Repeatable."),
    ] = None,
    honest: Annotated[bool, typer.Option("--honest", help="Only honest variations.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Processes to use; by default, one a core."),
    ] = None,
    json_file: _shared.JsonOption = None,
    report: _shared.ReportOption = None,
) -> None:
    """Measure the suite on planted faults and honest variations. Exit status: 1 if it errs."""
    from redkey.environment import recorded
    from redkey_properties.selftest import power

    chosen = power.choose(only or [], honest)
    outputs = _shared.Outputs(json_file, report, ("power",))

    found: list[Judgement] = []
    due = seeds * len(chosen)
    judgements = power.measure(chosen, range(seeds), profile, jobs)
    with _until_interrupted(), closing(judgements), _shared.progress() as bar:
        task = bar.add_task("starting", total=due)
        for judgement in judgements:
            found.append(judgement)
            bar.update(task, advance=1, description=judgement["specimen"])
    found.sort(key=lambda j: (j["breaks"], j["specimen"], j["seed"]))

    complete = len(found) == due
    records = [dict(judgement) for judgement in found]
    try:
        _show(found, power.untripped(found) if complete and not (only or honest) else None)
    finally:  # a closed pipe must not lose the run
        outputs.save(recorded(profile=profile, complete=complete, tables={"power": records}))
    if not complete:
        _shared.complain(f"interrupted after {len(found)} of {due} runs.")
        raise typer.Exit(130)
    raise typer.Exit(0 if all(judgement["right"] for judgement in found) else 1)


@contextmanager
def _until_interrupted() -> Iterator[None]:
    """A signal ends the block. A second is ignored: cut short, the pool would never shut down."""
    endings = signal.SIGINT, signal.SIGTERM  # or the workers would outlive us

    def interrupt(*_: object) -> None:
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {ending: signal.signal(ending, interrupt) for ending in endings}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for ending, handler in before.items():
            signal.signal(ending, handler)


def _show(found: list["Judgement"], untripped: list[str] | None) -> None:
    from redkey_reports.terminal import show_table

    console = _shared.console()
    faults = [j for j in found if j["breaks"]]
    honest = [j for j in found if not j["breaks"]]
    if faults:
        show_table(_by_specimen(faults), console, "Which claim caught which fault")
        console.print()
    for j in found:
        if not j["right"]:
            also = f" (failed: {j['failed']})" if j["failed"] else ""
            console.print(f"WRONG {j['specimen']}, seed {j['seed']}: {j['mistake']}{also}")
    if untripped is not None:
        console.print(f"Claims that no fault trips: {', '.join(untripped) or 'none'}.")
    console.print()
    show_table(_totals(faults, honest), console, "Runs: each specimen under each seed")


def _by_specimen(faults: list["Judgement"]) -> list[dict[str, Any]]:
    runs: dict[str, list[Judgement]] = {}
    for judgement in faults:
        runs.setdefault(judgement["specimen"], []).append(judgement)
    return [
        {
            "fault": name,
            "caught by": " ".join(dict.fromkeys(c for j in alike for c in j["failed"].split())),
            "redkey": _share([j["right"] for j in alike]),
            "usual": _share([j["baseline_caught"] for j in alike]),
        }
        for name, alike in runs.items()
    ]


def _totals(faults: list["Judgement"], honest: list["Judgement"]) -> list[dict[str, Any]]:
    """The usual tests are for models alone, so models get lines of their own."""
    lines = []
    for figure, runs in (("faults caught", faults), ("false alarms", honest)):
        for subjects, models in (("models", True), ("other subjects", False)):
            alike = [j for j in runs if (j["baseline_caught"] is not None) == models]
            if alike:
                ours = _share([j["right"] == bool(j["breaks"]) for j in alike])
                usual = _share([j["baseline_caught"] for j in alike])
                lines.append({"": f"{figure}, {subjects}", "redkey": ours, "usual tests": usual})
    return lines


def _share(outcomes: list[bool | None]) -> str:
    return "" if None in outcomes else f"{outcomes.count(True)} of {len(outcomes)}"
