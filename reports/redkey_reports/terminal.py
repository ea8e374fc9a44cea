"""Runs and tables in a terminal. Rich is handed `Text`, so nobody's words are read as markup."""

from typing import TYPE_CHECKING

from redkey_reports.merging import CHANGE, UNCHANGED
from redkey_reports.summary import summarise
from redkey_reports.tables import Record, Table
from redkey_reports.text import WIDTH
from redkey_reports.wording import cell, printable
from redkey_spec.results import Run

if TYPE_CHECKING:  # a report is written without a console
    from rich.console import Console

# Colour only repeats what the words say.
_STYLES = {
    r"^\S.*(?=\n  \S)": "bold",  # a subject, above its block
    r"^(  pass|PASS) ": "green",
    r"^(  variant|VARIANT) ": "cyan",
    r"^(  inconclusive|INCONCLUSIVE|  known \w+|KNOWN \w+|UNEXPECTED PASS) ": "yellow",
    r"^(  skipped|SKIPPED) ": "dim",
    r"^(FAIL|ERROR) \S+|^NOT OK\b|^  (fail|error) ": "bold red",
    r"(?<=[#.?Xd ] )[X^](?= |$)": "bold red",  # a wrong cell, or a marked column
    r"⟦[^⟧]*⟧": "bold blue",  # scored text
    r"^OK\b": "bold green",
    r"(?<=  )OK(?=  )": "green",  # in a target's row
    r"(?<=  )NOT OK(?=  )": "bold red",
    r"^ +Again:": "dim",
}


def show(report: Run, console: "Console", verbose: bool = False) -> None:
    """Print the summary; if `verbose`, every result in full."""
    from rich.text import Text

    width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    text = Text(summarise(report, width, verbose))
    for pattern, style in _STYLES.items():
        text.highlight_regex(f"(?m){pattern}", style)
    console.print(text, soft_wrap=True)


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
