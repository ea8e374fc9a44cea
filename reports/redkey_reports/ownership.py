"""Tells redkey's own outputs from files that the user wrote or edited, which are never replaced.

A run's file or a page ends with a *seal*, which lists names and digests: its own, and in a page
also those of the files beside it, as a table has no room for one.
"""

import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Set
from contextlib import suppress
from itertools import count
from pathlib import Path

from redkey_reports.files import explaining, require_writable
from redkey_spec.errors import Caution, UsageError

Seal = Set[tuple[str, str]]  # names, each with a digest

_HEAD = 2**14  # bytes: more than any opening below
_LISTED = r"((?: ?[\w.-]+:[0-9a-f]{16})+)"
_SEAL = re.compile(rf',?\s*"seal":\s*"{_LISTED}"|<!-- seal: {_LISTED} -->\n?')

# How every release opens each kind of file.
RUN = r'\{\s*"format":\s*\d+,\s*"ok":\s*(true|false|null),\s*"results":'
OPENINGS = {
    "run.json": RUN,
    "index.html": r"(?s)\s*<!doctype html>.*?Content-Security-Policy.*? · redkey</title>",
    "summary.md": r"## redkey: ",
    "junit.xml": r'<\?xml [^>]*>\s*<testsuites name="redkey" ',
}


class Edited(Caution):
    """A file is in the way, and the new one goes beside it."""


def digest(text: str) -> str:
    """Of all but the seal. Line endings don't count, since git may change them."""
    unsealed = _SEAL.sub("", text.replace("\r\n", "\n"))
    return hashlib.sha256(unsealed.encode(errors="surrogateescape")).hexdigest()[:16]


def sealed_json(text: str) -> str:
    return text.removesuffix("\n}\n") + f',\n "seal": "run.json:{digest(text)}"\n}}\n'


def sealed_page(text: str, seal: Seal) -> str:
    """For HTML and Markdown, which show no comment."""
    return f"{text}<!-- seal: {' '.join(map(':'.join, sorted(seal)))} -->\n"


def seal_of(path: Path) -> Seal:
    """Empty if the file has none. Only the last counts: a subject's message may look like one."""
    *_, last = ("",), *_SEAL.findall(_text(path))
    return {(name, own) for name, own in re.findall(r"(\S+):(\w+)", "".join(last))}


def opens_with(path: Path, opening: str | None) -> bool:
    return bool(opening and re.match(opening, _text(path, _HEAD)))


def is_unedited(path: Path, known: Seal) -> bool:
    """Whether the file is as redkey wrote it, by the `known` digests or by its own seal."""
    now = digest(_text(path))
    return (path.name, now) in known or any(now == then for _, then in seal_of(path))


def has_contents(path: Path) -> bool:
    """Our own output, as `--json /dev/stdout > FILE` names it, is not the user's."""
    with suppress(OSError):
        if os.path.samestat(path.stat(), os.fstat(1)):
            return False
    return path.is_file() and path.stat().st_size > 0


def require_ours(path: Path, opening: str | None, known: Seal = frozenset()) -> None:
    """Refuse a place that can't be written, or that holds a file that was never redkey's."""
    require_writable(path)
    if has_contents(path) and not (opens_with(path, opening) or _is_listed(path, known)):
        raise UsageError(
            f"{path} has contents that redkey did not write, so it is left as it is. "
            "Choose another place, or remove it first."
        )


def set_aside_unsealed(path: Path, opening: str | None, known: Seal = frozenset()) -> None:
    """Nothing tells whether an earlier release's file was edited, so it is kept, but not here."""
    if has_contents(path) and opens_with(path, opening) and not _is_listed(path, known):
        old = path.resolve()  # a link keeps pointing at its file
        names = (old.with_name(f"{old.name}.{word}") for word in _numbered("bak"))
        backup = next(name for name in names if not os.path.lexists(name))
        with explaining(backup):
            old.rename(backup)
        message = f"{path} is from an earlier redkey and may hold edits. It is now {backup.name}."
        warnings.warn(Caution(message), stacklevel=2)


def free_place(path: Path, known: Seal = frozenset()) -> Path:
    """`path`, or if writing there would lose something, a place beside it."""

    def is_free(place: Path) -> bool:
        return not has_contents(place) or is_unedited(place, known)

    if is_free(path):
        return path
    beside = next(filter(is_free, (path.with_stem(f"{path.stem}.{w}") for w in _numbered("new"))))
    message = f"{path} was edited, so it is left as it is. The new one is {beside}."
    warnings.warn(Edited(message), stacklevel=2)
    return beside


def _is_listed(path: Path, known: Seal) -> bool:
    return any(name == path.name for name, _ in known) or bool(seal_of(path))


def _numbered(word: str) -> Iterator[str]:
    yield word
    yield from (f"{word}{number}" for number in count(2))


def _text(path: Path, most: int = 2**28) -> str:
    """Empty for what is no file, or can't be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(most).decode(errors="surrogateescape")
    return ""
