"""A stored run's JSON as the dataclasses. Each refusal is a ValueError that names the place."""

import json
import shlex
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar, get_args

import msgspec

from redkey_spec.evidence import Evidence, Rows, Text
from redkey_spec.results import Result, Run, Verdict

T = TypeVar("T")

MAX_DEPTH = 16  # of the lists and objects in one cell of a table

_KINDS = {kind.__name__.lower(): kind for kind in get_args(Evidence)}
# JSON has no such numbers, so they are stored as {"$float": "nan"}.
_NOT_FINITE = [{"$float": name} for name in ("nan", "inf", "-inf")]
# How redkey 0.1.0 began the command that repeats a result, and the message of a slip.
_COMMAND = "redkey check "
_SLIP = "A slip in the adapter"

Object = dict[str, Any]


class _Head(msgspec.Struct):
    format: int


class _Body(msgspec.Struct):
    results: list[Object]


class _Tagged(msgspec.Struct):
    kind: str


# msgspec can't choose among dataclasses, so it reads one level at a time.
@dataclass(frozen=True)
class _StoredResult(Result):
    evidence: tuple[Object, ...] = ()  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True)
class _StoredRun(Run):
    results: tuple[Object, ...] = ()  # type: ignore[assignment]


@dataclass(frozen=True)
class _StoredRows(Rows):
    rows: dict[str, list[bool | int | float | str]]  # msgspec takes no bool for an int
    expected: dict[str, list[bool | int | float | str]] = field(default_factory=dict)


def parse(text: str | bytes) -> Any:
    return json.loads(text, object_hook=lambda o: float(o["$float"]) if o in _NOT_FINITE else o)


def format_of(document: Any) -> int:
    return _typed(document, _Head, "$").format


def run_of(document: Object) -> Run:
    """With the keys that format 1 has gained worked out, if it was saved without them."""
    run = _typed(document, _StoredRun, "$")
    for name, records in run.tables.items():
        if any(_is_too_deep(cell) for record in records for cell in record.values()):
            raise ValueError(f"the table {name[:40]!r} is nested too deeply")
    listed = _typed(document, _Body, "$").results
    results = tuple(_result(each, f"$.results[{n}]") for n, each in enumerate(listed))
    untried = run.untried if "untried" in document else _with_only_skips(results)
    return replace(Run(**vars(run)), results=results, untried=untried)


def _result(stored: Object, place: str) -> Result:
    result = _typed(stored, _StoredResult, place)
    evidence = (_evidence(each, f"{place}.evidence[{n}]") for n, each in enumerate(result.evidence))
    return _migrated(replace(Result(**vars(result)), evidence=tuple(evidence)), stored)


def _evidence(stored: Object, place: str) -> Any:
    kind = _KINDS.get(_typed(stored, _Tagged, place).kind)
    if kind is None:  # a kind from a later version is still worth showing
        return Text(json.dumps(stored))
    return kind(**vars(_typed(stored, _StoredRows if kind is Rows else kind, place)))


def _typed(stored: Any, kind: type[T], place: str) -> T:
    """A key that is null counts as left out."""
    if isinstance(stored, dict):
        stored = {key: value for key, value in stored.items() if value is not None}
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        cause, _, within = str(error).partition(" - at `$")
        raise ValueError(f"{cause:.200} at `{place}{within or '`'}") from None


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in inner)


def _with_only_skips(results: tuple[Result, ...]) -> tuple[str, ...]:
    tried = {result.subject for result in results if result.verdict is not Verdict.SKIPPED}
    return tuple(dict.fromkeys(r.subject for r in results if r.subject not in tried))


def _migrated(result: Result, stored: Object) -> Result:
    if "is_slip" not in stored and result.verdict.broken and result.message.startswith(_SLIP):
        result = replace(result, is_slip=True)
    command = result.again.partition(f" --claim {result.claim} ")[0]
    if "target" not in stored and (named := _targets(command)):
        # There are several if a known failure refers to another target. Its row had this name.
        result = replace(result, target=named[0] if len(named) == 1 else result.subject)
    return result


@lru_cache(maxsize=64)  # a subject's results come together, and shlex is slow
def _targets(command: str) -> list[str]:
    try:
        return shlex.split(command.removeprefix(_COMMAND)) if command.startswith(_COMMAND) else []
    except ValueError:  # a saved run may hold anything
        return []
