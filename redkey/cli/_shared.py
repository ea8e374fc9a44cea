"""What the commands share: their consoles, their output options, progress and interruption."""

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from redkey_spec.errors import Caution, UsageError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

    from redkey_reports.destination import Destination
    from redkey_spec.results import Run

JsonOption = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Save the run as JSON.")
]
ReportOption = Annotated[
    Path | None,
    typer.Option("--report", metavar="FOLDER", help="Write a page, CSV tables and JUnit XML."),
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE_OR_MODULE", help="Load claims of your own from it. Repeatable."),
]
JobsOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Processes to use; by default, one a core.")
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The seed of every random choice.")]
ProfileOption = Annotated[
    str, typer.Option(metavar="NAME", help="How hard to try: quick, default or thorough.")
]


def console(stderr: bool = False) -> "Console":
    """A console on which users' text stays text."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(message: str) -> None:
    from redkey_reports.wording import printable

    print("\n".join(map(printable, f"redkey: {message}".splitlines())), file=sys.stderr)


@contextmanager
def cautions_shown() -> Iterator[None]:
    """Warnings as plain lines, without the place in our code that gave them."""
    with warnings.catch_warnings(record=True, action="always", category=Caution) as caught:
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        complain(f"warning: {message}")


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


@contextmanager
def hidden(bar: "Progress") -> Iterator[None]:
    """For writing to standard output, which may be the bar's terminal."""
    bar.live.stop()
    yield
    if not bar.disable:
        bar.live.start(refresh=True)


def require_timeout(seconds: float) -> None:
    if not seconds > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, not {seconds:g}.")


def interrupt_when_cancelled() -> None:
    """SIGTERM acts as Ctrl-C does, so that a cancelled job keeps its results."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def until_interrupted() -> Iterator[None]:
    """A signal ends the block. A second is ignored: it would cut short the end of the workers."""
    endings = signal.SIGINT, signal.SIGTERM  # a cancelled job keeps its results too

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


def begin(destination: "Destination", run: "Run") -> None:
    with cautions_shown():
        destination.begin(run)


def save(destination: "Destination", run: "Run") -> None:
    from redkey_reports.wording import printable

    with cautions_shown():
        page = destination.save(run)
    if page:
        print(printable(f"Report: {page}"))
