"""Tells redkey's own outputs from the user's files, which are never replaced."""

import re
from pathlib import Path

from redkey_reports.files import require_writable
from redkey_spec.errors import UsageError

_HEAD = 2**14  # bytes: more than any opening below, or a table's header

# How every release opens each kind of file.
RUN = r'\{\s*"format":\s*\d+,\s*"ok":\s*(true|false|null),\s*"results":'
OPENINGS = {
    "run.json": RUN,
    "index.html": r"(?s)\s*<!doctype html>.*?Content-Security-Policy.*? · redkey</title>",
    "summary.md": r"## redkey: ",
    "junit.xml": r'<\?xml [^>]*>\s*<testsuites name="redkey" ',
}


def is_ours(path: Path, opening: str | None) -> bool:
    """Whether the file opens with this pattern. With no pattern, it is somebody else's."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD).decode(errors="replace")
    except OSError:
        return False
    return bool(opening and re.match(opening, head))


def require_replaceable(path: Path, opening: str | None) -> None:
    """Refuse an output that could not be written, or whose writing would lose something."""
    require_writable(path)
    if path.is_file() and path.stat().st_size and not is_ours(path, opening):
        raise UsageError(
            f"{path} has contents that redkey did not write, so it is left as it is. "
            "Choose another place, or remove it first."
        )
