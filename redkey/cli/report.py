"""`redkey report`: pages from saved runs."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from redkey.cli import _shared
from redkey_spec.errors import UsageError

if TYPE_CHECKING:
    from redkey_reports.report import Report

_ABOUT_THE_REFERENCE = (("check",), ("power", "--seeds", "1"), ("bench",))
_REFERENCE_TABLES = ("results", "statistics", "power", "benchmarks", "ratios", "notes", "runs")


def command(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the report.")],
    runs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="RUN", help="Files from --json or folders from --report, oldest first."
        ),
    ] = None,
    reference: Annotated[
        bool,
        typer.Option(
            "--reference", help="Run check, power and bench on the reference, and report all three."
        ),
    ] = False,
) -> None:
    """Rebuild the report of saved runs, with their subjects side by side and what changed."""
    from redkey.api.environment import recorded
    from redkey_reports import terminal
    from redkey_reports.destination import Destination
    from redkey_reports.merging import merge
    from redkey_reports.report import Report
    from redkey_reports.wording import closing_line, printable

    runs = runs or []
    if not runs and not reference:
        raise UsageError("Name a run that --json saved, or ask for --reference.")
    destination = Destination(None, out, _REFERENCE_TABLES if reference else ())
    merged = (out / "run.json").resolve()
    if len(runs) + reference > 1 and any(
        path.resolve() in (merged, merged.parent) for path in runs
    ):
        raise UsageError(f"The merged run would replace {out / 'run.json'}. Choose another --out.")
    stems_differ = len({path.stem for path in runs}) == len(runs)
    loaded = {path.stem if stems_differ else str(path): Report.load(path) for path in runs}
    if reference:
        _shared.begin(destination, recorded())
        loaded |= {f"redkey {words[0]}": _run(words) for words in _ABOUT_THE_REFERENCE}
    report = Report(**vars(merge(loaded)))
    with _shared.cautions_shown():
        page = report.write(out)
    terminal.show_changes(report, _shared.console())
    print(closing_line(report))
    print(printable(f"Wrote {page}"))


def _run(words: tuple[str, ...]) -> "Report":
    """What one of our own commands saves. Its progress shows; its tables go to the page."""
    from redkey_reports.report import Report

    print(f"Running redkey {' '.join(words)}", file=sys.stderr)
    with TemporaryDirectory(prefix="redkey-") as folder:
        saved = Path(folder, "run.json")
        command = [sys.executable, "-P", "-m", "redkey", *words, "--json", str(saved)]
        status = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
        if not saved.exists():
            raise UsageError(f"redkey {words[0]} ended with status {status}, and saved nothing.")
        return Report.load(saved)
