"""Every output of a run, side by side in one folder."""

import re
from pathlib import Path

from redkey_reports import stored, wording
from redkey_reports.exports import to_csv, to_junit
from redkey_reports.files import write_whole
from redkey_reports.markdown import to_markdown
from redkey_reports.page import to_html
from redkey_reports.tables import every_table
from redkey_spec.results import Run


def write_folder(run: Run, folder: Path) -> Path:

    files = {
        "run.json": stored.dumps(run),
        "index.html": to_html(run),
        "summary.md": to_markdown(run),
    }
    if wording.is_judged(run):
        files["junit.xml"] = to_junit(run)
    for name, table in every_table(run).items():
        if table.rows:
            files[_csv_name(name, files)] = to_csv(table)
    write_whole({folder / name: text for name, text in files.items()})
    return folder / "index.html"


def _csv_name(table: str, taken: dict[str, str]) -> str:
    """A name that stays inside the folder, and is not taken even where case is ignored."""
    stem = re.sub(r"[^a-z0-9_-]+", "_", table.lower())[:60] or "table"
    while f"{stem}.csv" in taken:
        stem += "_"
    return f"{stem}.csv"
