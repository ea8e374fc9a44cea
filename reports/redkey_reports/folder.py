"""Every output of a run, side by side in one folder."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from redkey_reports import ownership, stored, wording
from redkey_reports.exports import to_csv, to_junit
from redkey_reports.files import require_writable, write_whole
from redkey_reports.markdown import to_markdown
from redkey_reports.page import to_html
from redkey_reports.tables import Table, every_table
from redkey_spec.errors import UsageError
from redkey_spec.results import Run

_ALWAYS = ("run.json", "index.html", "summary.md")


def file_names(tables: Iterable[str]) -> list[str]:
    """The files that a run with these tables may be written to."""
    names = [*_ALWAYS, *_csv_names(tables)]
    return [*names, "junit.xml"] if "results.csv" in names else names


def require_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which one of these files is somebody else's."""
    require_writable(folder, folder=True)
    openings = _openings(_earlier_run(folder))
    for name in names:
        ownership.require_replaceable(folder / name, openings.get(name))


def write_folder(run: Run, folder: Path) -> Path:
    require_free(folder, [*_ALWAYS, *_exports(run)])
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
    for name, table in _csv_tables(run).items():
        if table.rows:
            exports[name] = partial(to_csv, table)
    return exports


def _csv_tables(run: Run) -> dict[str, Table]:
    tables = every_table(run)
    return dict(zip(_csv_names(tables), tables.values(), strict=True))


def _csv_names(tables: Iterable[str]) -> list[str]:
    """Names that stay inside the folder, and differ even where case is ignored."""
    names: list[str] = []
    for table in tables:
        stem = re.sub(r"[^a-z0-9_-]+", "_", table.lower())[:60] or "table"
        while f"{stem}.csv" in names:
            stem += "_"
        names.append(f"{stem}.csv")
    return names


def _earlier_run(folder: Path) -> Run | None:
    with suppress(UsageError):
        if (folder / "run.json").is_file():
            return stored.load(folder / "run.json")
    return None


def _openings(earlier: Run | None) -> dict[str, str]:
    """How our files in a folder open. A table is known by its header."""
    return ownership.OPENINGS | {
        name: re.escape(to_csv(Table(table.columns, [])).rstrip()) + r"\r?\n"
        for name, table in _csv_tables(earlier or Run()).items()
        if table.columns
    }


def _earlier_exports(folder: Path) -> set[str]:
    """What an earlier report left in the folder. A run file without its page is not one."""
    earlier = _earlier_run(folder)
    if earlier is None or not (folder / "index.html").is_file():
        return set()
    openings = _openings(earlier)
    return {n for n in _exports(earlier) if ownership.is_ours(folder / n, openings.get(n))}
