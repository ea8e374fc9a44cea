"""What the commands share: their consoles, their output options, and progress."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

    from redkey_reports.report import Report

JsonOption = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Save the run as JSON.")
]
ReportOption = Annotated[
    Path | None,
    typer.Option("--report", metavar="FOLDER", help="Write index.html and the tables beside it."),
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The seed of all draws.")]
ProfileOption = Annotated[
    str, typer.Option(metavar="quick|default|thorough", help="How hard to try.")
]


def console(stderr: bool = False) -> "Console":
    """A console on which users' text stays text."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(message: str) -> None:
    from redkey_reports.wording import printable

    print("\n".join(map(printable, f"redkey: {message}".splitlines())), file=sys.stderr)


def progress() -> "Progress":
    """A bar on standard error that leaves no trace, and none at all in a log."""
    from rich import progress as bars

    errors = console(stderr=True)
    return bars.Progress(
        bars.SpinnerColumn(),
        bars.BarColumn(20),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )


@dataclass(frozen=True)
class Outputs:
    """Where a run is saved. Make it before the work: it refuses a place that can't be written."""

    json: Path | None
    folder: Path | None

    def __post_init__(self) -> None:
        from redkey_reports.files import require_writable

        if self.json:
            require_writable(self.json)
        if self.folder:
            require_writable(self.folder, folder=True)

    def save(self, report: "Report") -> None:
        if self.json:
            report.save(self.json)
        if self.folder:
            console().print(f"Report: {report.write(self.folder)}")
