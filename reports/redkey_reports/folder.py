"""Every output of a run, side by side in one folder."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from redkey_reports import stored, wording
from redkey_reports.exports import to_csv, to_junit
from redkey_reports.files import require_writable, write_whole
from redkey_reports.markdown import to_markdown
from redkey_reports.page import to_html
from redkey_reports.tables import every_table
from redkey_spec.errors import UsageError
from redkey_spec.results import Run


def write_folder(run: Run, folder: Path) -> Path:
    require_writable(folder, folder=True)
    files = {
        "run.json": stored.dumps(run),
        "index.html": to_html(run),
        "summary.md": to_markdown(run),
    }
    files |= {name: export() for name, export in _exports(run).items()}
    stale = _earlier_exports(folder) - set(files)
    write_whole({folder / name: text for name, text in files.items()})
    for name in stale:  # left there, they would pass for this run's
        with suppress(OSError):
            (folder / name).unlink()
    return folder / "index.html"


def _exports(run: Run) -> dict[str, Callable[[], str]]:
    """The files that only some runs have, and what makes each."""
    exports: dict[str, Callable[[], str]] = {}
    if wording.is_judged(run):
        exports["junit.xml"] = partial(to_junit, run)
    for name, table in every_table(run).items():
        # A name that stays inside the folder, and is its own even where case is ignored.
        stem = re.sub(r"[^a-z0-9_-]+", "_", name.lower())[:60] or "table"
        while f"{stem}.csv" in exports:
            stem += "_"
        if table.rows:
            exports[f"{stem}.csv"] = partial(to_csv, table)
    return exports


def _earlier_exports(folder: Path) -> set[str]:
    """What an earlier report left in the folder. A run file without its page is not one."""
    with suppress(UsageError):
        if (folder / "index.html").is_file():
            return set(_exports(stored.load(folder / "run.json")))
    return set()
