"""Known failures: a file with a claim and a reason on each line.

# Applies to every subject.
padding.alone: positions count the left padding; see our tracker
[one subject's name]
cache.*        the cache is being rewritten
"""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

from redkey_spec.claims import select
from redkey_spec.errors import UsageError
from redkey_spec.results import Result

# Reasons by (subject, claim id); the empty name stands for every subject.
Expectations = dict[tuple[str, str], str]
Source = str | PathLike[str] | Mapping[str, str] | None

_LARGEST = 2**20
_LINE = re.compile(r"""(?:[-*]\s+)?["']?(?P<claim>[\w.*?]+)["']?[\s:=,;#-]*(?P<reason>.*)""")


def read(source: Source) -> Expectations:
    """From a file, or from a mapping of claims to reasons."""
    if source is None:
        return {}
    if isinstance(source, Mapping):
        return dict(entry for item in source.items() for entry in _entries("", *item))
    try:
        with Path(source).open("rb") as file:
            content = file.read(_LARGEST + 1)
        if len(content) > _LARGEST:
            raise UsageError(f"{source} is over {_LARGEST:,} bytes: is it the right file?")
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell saves
        return parse(content.decode("utf-16" if wide else "utf-8-sig"), str(source))
    except OSError as error:
        raise UsageError(f"Can't read the known failures in {source}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, name: str) -> Expectations:
    expected: Expectations = {}
    subject = ""
    for number, line in enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), start=1):
        if line.startswith("[") and line.endswith("]"):
            subject = line[1:-1].strip()
        elif match := _LINE.fullmatch(line):
            try:
                expected.update(_entries(subject, match["claim"].lower(), match["reason"]))
            except UsageError as error:
                raise UsageError(f"{name}, line {number}: {error}") from None
        elif line and not line.startswith("#"):
            raise UsageError(f"{name}, line {number}: write a claim id and then a reason.")
    return expected


def _entries(subject: str, pattern: str, reason: str) -> Iterator[tuple[tuple[str, str], str]]:
    return (((subject, claim.id), reason or "no reason given") for claim in select([pattern]))


def mark(result: Result, expected: Expectations) -> Result:
    reason = expected.get((result.subject, result.claim)) or expected.get(("", result.claim), "")
    return replace(result, expected=reason)
