"""Known failures: a file with a claim and a reason on each line.

# Applies to every subject.
padding.alone: positions count the left padding; see our tracker
[one subject's name]
cache.*        the cache is being rewritten
"""

import codecs
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from os import PathLike
from pathlib import Path

from redkey_reports.wording import count
from redkey_spec.claim import Registry
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import Caution, UsageError

# Reasons by (subject, claim id); the empty name stands for every subject.
Expectations = dict[tuple[str, str], str]
Source = str | PathLike[str] | Mapping[str, str] | None

_LARGEST = 2**20  # bytes: a larger file was named by mistake
_LIKENESS = 0.8  # of a word to a claim's name, above which it is taken for a misspelling
_LINE = re.compile(
    r"""(?:[-*]\s+)?["']?(?P<claim>[\w.*?]+)["']?(?P<separator>[\s:=,;#-]*)(?P<reason>.*)"""
)
# A reason's first word, and what would end a claim's id there.
_FIRST_WORD = re.compile(r"""\W*(?P<word>\w[\w-]*)["']?(?P<end>$|\s*[:=,;#\t]|\s[\s-])?""")


def read(listed: Mapping[str, str] | None, registry: Registry = CLAIMS) -> Expectations:
    """From reasons by claim, which hold for every subject. A file's text goes to `parse`."""
    items = (listed or {}).items()
    return dict(entry for item in items for entry in _entries(registry, "", *item))


def text_of(source: str | PathLike[str]) -> str:
    try:
        with Path(source).open("rb") as file:
            content = file.read(_LARGEST + 1)
        if len(content) > _LARGEST:
            raise UsageError(f"{source} is over {_LARGEST:,} bytes: is it the right file?")
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell saves
        return content.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Can't read the known failures in {source}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, name: str, registry: Registry = CLAIMS) -> Expectations:
    expected: Expectations = {}
    subject = ""
    for number, line in enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), start=1):
        if line.startswith("[") and line.endswith("]"):
            subject = line[1:-1].strip()
        elif match := _LINE.fullmatch(line):
            pattern, where = match["claim"].lower(), f"{name}, line {number}"
            try:
                _refuse_ruler(pattern, match["reason"])
                deliberate = _is_deliberate(registry, pattern, match["separator"], match["reason"])
                entries = dict(_entries(registry, subject, pattern, match["reason"]))
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None
            if not deliberate:
                topic = pattern.strip("*")
                warning = (
                    f"{where}: {line!r} excuses all {count(len(entries), 'claim')} in {topic}. "
                    f"If you mean that, write {topic}.* and a reason; if not, put # before it."
                )
                warnings.warn(Caution(warning), stacklevel=2)
            expected.update(entries)
        elif line and not line.startswith("#"):
            raise UsageError(f"{name}, line {number}: write a claim id and then a reason.")
    return expected


def _refuse_ruler(pattern: str, reason: str) -> None:
    """A row of stars is a pattern too, and would excuse every claim."""
    has_reason = re.search(r"\w", reason) and reason == reason.strip("*")
    if not (pattern in ("*", "*.*") and has_reason) and not re.search(r"\w", pattern):
        raise UsageError("this looks like a ruler, not a claim. Put # before it.")


def _is_deliberate(registry: Registry, pattern: str, separator: str, reason: str) -> bool:
    """False for a topic that may only open a title. Refuses one that opens a mistyped id."""
    if pattern not in registry.topics:
        return not pattern.startswith("**")  # bold, in Markdown
    marked = separator.strip() in (":", "=")
    first = _FIRST_WORD.match(reason.lower())
    names = [claim.id.partition(".")[2] for claim in registry.select([pattern])]
    if not first or not (near := get_close_matches(first["word"], names, n=1, cutoff=_LIKENESS)):
        return marked and bool(first)
    spaced = separator != separator.rstrip()
    if marked and spaced:
        mistyped = ":" in (first["end"] or "")
    else:
        mistyped = first["end"] is not None or "_" in near[0] or not spaced
    if mistyped:
        raise UsageError(f"this is not a claim's id. Did you mean {pattern}.{near[0]}?")
    return False


def _entries(
    registry: Registry, subject: str, pattern: str, reason: str
) -> Iterator[tuple[tuple[str, str], str]]:
    return (
        ((subject, claim.id), reason or "no reason given") for claim in registry.select([pattern])
    )


def reasons(expected: Expectations, headings: Iterable[str]) -> dict[str, str]:
    """By claim id, for the subject that these headings mean. Its own reasons come first."""
    return {
        claim: reason
        for heading in ("", *headings)
        for (whose, claim), reason in expected.items()
        if whose == heading
    }
