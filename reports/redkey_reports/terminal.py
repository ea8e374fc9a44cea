"""Runs and tables in a terminal. Rich is handed `Text`, so nobody's words are read as markup."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from redkey_reports.merging import CHANGE, UNCHANGED
from redkey_reports.roster import MOST_IN_FULL, in_short
from redkey_reports.summary import summarise
from redkey_reports.tables import Record, Table
from redkey_reports.text import WIDTH, describe
from redkey_reports.wording import cell, printable
from redkey_spec.results import Result, Run

if TYPE_CHECKING:  # a report is written without a console
    from rich.console import Console

# Colour only repeats what the words say.
_STYLES = {
    r"^\S.*(?=\n(  \S|FAIL |ERROR ))": "bold",  # a subject, above its block or its failure
    r"^(  pass|PASS) ": "green",
    r"^(  variant|VARIANT) ": "cyan",
    r"^(  inconclusive|INCONCLUSIVE|  known \w+|KNOWN \w+|UNEXPECTED PASS) ": "yellow",
    r"^(  skipped|SKIPPED|NOT APPLICABLE) ": "dim",
    r"^(FAIL|ERROR) \S+|^NOT OK\b|^  (fail|error) ": "bold red",
    r"(?<=[#.?Xd ] )[X^](?= |$)": "bold red",  # a wrong cell, or a marked column
    r"⟦[^⟧]*⟧": "bold blue",  # scored text
    r"^OK\b": "bold green",
    r"(?<=  )OK(?=  )": "green",  # in a target's row
    r"(?<=  )NOT OK(?=  )": "bold red",
    r"^ +Again:": "dim",
}


@dataclass
class Display:
    """A run as it goes on: each failure as soon as it is found, and at the end all else."""

    console: "Console"
    verbose: bool = False  # whether every result is given in full
    targets: int = 1
    _shown: list[Result] = field(default_factory=list)

    def add(self, failure: Result) -> None:
        """Of many targets, each gets only its first failure, in short."""
        if self.verbose or self.targets <= MOST_IN_FULL:
            described = describe(failure, self._width, self.verbose)
            text = f"{printable(failure.subject)}\n{described}\n"
        elif all(shown.target != failure.target for shown in self._shown):
            text = in_short(failure, self._width) + "\n"
        else:
            return
        with suppress(SystemExit):  # Rich's answer to a closed pipe, which must not end the run
            self._print(text)
        self._shown.append(failure)

    def finish(self, run: Run) -> None:
        # A subject may have been renamed since, to tell it from one that loaded later.
        shown = {(each.claim, each.again, each.message) for each in self._shown}

        def is_above(result: Result) -> bool:
            return result.alarming and (result.claim, result.again, result.message) in shown

        self._print(summarise(run, self._width, self.verbose, is_above))

    @property
    def _width(self) -> int:
        return min(self.console.width, WIDTH) if self.console.is_terminal else WIDTH

    def _print(self, plain: str) -> None:
        from rich.text import Text

        text = Text(plain)
        for pattern, style in _STYLES.items():
            text.highlight_regex(f"(?m){pattern}", style)
        self.console.print(text, soft_wrap=True)


def show_changes(report: Run, console: "Console") -> None:
    """Print what changed, if the report merges runs that can be compared."""
    if changes := report.tables.get("changes"):
        show_table([{key: change.get(key) for key in CHANGE} for change in changes], console)
    elif changes is not None:
        console.print(UNCHANGED)


def show_table(records: list[Record], console: "Console", title: str = "") -> None:
    """Print tidy records, such as one of `Run.tables`."""
    from rich import box
    from rich.table import Table as RichTable
    from rich.text import Text

    table = Table.of(records)
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, numeric in zip(table.columns, table.numeric, strict=True):
        shown.add_column(
            Text(printable(column)), justify="right" if numeric else "left", overflow="fold"
        )
    for row in table.rows:
        shown.add_row(*(Text(cell(value)) for value in row))
    if title:
        console.print(Text(printable(title), "bold"))
    console.print(shown, soft_wrap=False)
