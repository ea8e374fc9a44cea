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

_PAGES = ("index.html", "summary.md")
_ALWAYS = ("run.json", *_PAGES)


def file_names(tables: Iterable[str]) -> list[str]:
    """The files that a run with these tables may be written to."""
    names = [*_ALWAYS, *_csv_names(tables)]
    return [*names, "junit.xml"] if "results.csv" in names else names


def require_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which one of these files is somebody else's."""
    require_writable(folder, folder=True)
    known = _written_before(folder)
    for name in names:
        ownership.require_ours(folder / name, ownership.OPENINGS.get(name), known)


def names_for(run: Run) -> list[str]:
    return [*_ALWAYS, *_exports(run)]


def holds_report(folder: Path) -> bool:
    return any(ownership.has_contents(folder / name) for name in ownership.OPENINGS)


def write_folder(run: Run, folder: Path) -> Path:
    """Returns the page's path. A file that is in the way stays, and the new one goes beside it."""
    texts = {
        "run.json": ownership.sealed_json(stored.dumps(run)),
        "index.html": to_html(run),
        "summary.md": to_markdown(run),
    }
    texts |= {name: export() for name, export in _exports(run).items()}
    known = _written_before(folder)
    for name, opening in ownership.OPENINGS.items():
        ownership.set_aside_unsealed(folder / name, opening, known)
    places = {name: ownership.free_place(folder / name, known) for name in texts}

    left = {name for name, _ in known if (folder / name).is_file()}
    left -= {place.name for place in places.values()}
    stale = {name for name in left if ownership.is_unedited(folder / name, known)}
    seal = {(places[name].name, ownership.digest(text)) for name, text in texts.items()}
    seal |= {(name, digest) for name, digest in known if name in left - stale}
    texts |= {name: ownership.sealed_page(texts[name], seal) for name in _PAGES}
    write_whole({places[name]: text for name, text in texts.items()})
    for name in stale:  # left there, they would pass for this run's
        with suppress(OSError):
            (folder / name).unlink()
    return places["index.html"]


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


def _written_before(folder: Path) -> ownership.Seal:
    """What the pages' seals list. Without any, the tables that the folder's run would give."""
    pages = (page for name in _PAGES for page in folder.glob(name.replace(".", ".*")))
    if sealed := {listed for page in pages for listed in ownership.seal_of(page)}:
        return sealed
    with suppress(UsageError):
        if (folder / "run.json").is_file():
            tables = _csv_tables(stored.load(folder / "run.json"))
            return {(name, ownership.digest(to_csv(t))) for name, t in tables.items() if t.rows}
    return set()
