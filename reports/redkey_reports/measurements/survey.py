"""A survey in the terminal: hundreds of subjects, so only what needs attention."""

from rich.console import Console

from redkey_reports import terminal, wording
from redkey_reports.tables import grouped
from redkey_reports.text import WIDTH, describe, wrap
from redkey_spec.results import Result, Run


def show(run: Run, console: Console) -> None:
    unreached = run.tables["unreached"]
    if unreached:
        terminal.show_table(unreached, console, "Not reached")
        console.print()
    known = [result for result in run.results if result.expected]
    for reason, alike in grouped(known, lambda result: result.expected).items():
        names = ", ".join(grouped(alike, _architecture))
        console.print("\n".join([*wrap(reason, WIDTH, "known  "), *wrap(names, WIDTH, " " * 9)]))
    for result in run.results:
        if result.alarming:
            console.print(f"\n{wording.printable(result.subject)}\n{describe(result)}")
    reached = len(grouped(run.results, _architecture))
    console.print(f"\nReached {reached} of {reached + len(unreached)} architectures.")
    console.print(wording.closing_line(run))


def _architecture(result: Result) -> str:
    return "/".join(result.subject.split("/")[:2])
