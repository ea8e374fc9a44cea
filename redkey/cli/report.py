"""`redkey report`: pages from saved runs."""

from pathlib import Path
from typing import Annotated

import typer

from redkey_spec.errors import UsageError


def command(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN.json...", help="Runs that --json saved, the oldest first."),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the report.")],
) -> None:
    """Rebuild the report of saved runs, with their subjects side by side and what changed."""
    from rich.console import Console

    from redkey_reports import terminal
    from redkey_reports.files import require_writable
    from redkey_reports.merging import merge
    from redkey_reports.report import Report
    from redkey_reports.wording import closing_line, printable

    require_writable(out, folder=True)
    merged = (out / "run.json").resolve()
    if len(runs) > 1 and any(path.resolve() in (merged, merged.parent) for path in runs):
        raise UsageError(f"The merged run would replace {out / 'run.json'}. Choose another --out.")
    stems_differ = len({path.stem for path in runs}) == len(runs)
    loaded = {path.stem if stems_differ else str(path): Report.load(path) for path in runs}
    report = Report(**vars(merge(loaded)))
    page = report.write(out)
    terminal.show_changes(report, Console())
    print(closing_line(report))
    print(printable(f"Wrote {page}"))
