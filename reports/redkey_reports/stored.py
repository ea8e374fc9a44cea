"""A run as JSON. The dataclasses are the schema; docs/reports.md describes the format."""

import json
import math
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from redkey_reports import ownership
from redkey_reports.files import write_whole
from redkey_reports.migration import migrated
from redkey_reports.wording import is_judged
from redkey_spec.errors import UsageError, suggest
from redkey_spec.evidence import Evidence, Text
from redkey_spec.results import Run, Verdict

FORMAT = 1
MAX_BYTES = 256 * 2**20
MAX_DEPTH = 16  # of the lists and objects in one cell of a table

_KINDS = {kind.__name__.lower(): kind for kind in get_args(Evidence)}
# JSON has no such numbers, so they are stored as {"$float": "nan"}.
_NOT_FINITE = [{"$float": name} for name in ("nan", "inf", "-inf")]
_NAMES: dict[type, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def dumps(run: Run) -> str:
    document = {"format": FORMAT, "ok": run.ok if is_judged(run) else None, **_plain(run)}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def save(run: Run, path: Path) -> None:
    """A file that is in the way stays, and the run goes beside it."""
    text = ownership.sealed_json(dumps(run))
    ownership.set_aside_unsealed(path, ownership.RUN)
    write_whole({ownership.free_place(path): text})


def loads(text: str | bytes, name: str = "The text") -> Run:
    """The run that `text` stores. Keys that this version does not know are ignored."""
    try:
        document = json.loads(text)
        stored = _expect(dict, document, "the top level").get("format")
        if _expect(int, stored, "format") == FORMAT:
            _expect(list, document.get("results"), "results")
            return migrated(_read(Run, document, ""), document)
        if stored < FORMAT:
            raise ValueError(f"there is no format {stored}")
    except (ValueError, OverflowError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(
            f"{name} is damaged, or is not a saved run: {cause}. Save the run again with --json."
        ) from None
    raise UsageError(
        f"{name} has format {stored}, and this redkey reads format {FORMAT}. Upgrade redkey."
    )


def load(path: Path) -> Run:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise OSError(f"it is larger than {MAX_BYTES // 2**20} MB")
        with path.open("rb") as file:
            return loads(file.read(MAX_BYTES), str(path))  # a pipe has no size to check
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Can't read {path}: {cause}. Name a file that --json wrote.") from None


def _plain(value: Any) -> Any:
    """`value` in JSON's own types."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else {"$float": str(value)}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if is_dataclass(value):
        kind = {"kind": type(value).__name__.lower()} if isinstance(value, Evidence) else {}
        return kind | {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return str(value)


def _read(hint: Any, value: Any, where: str) -> Any:
    """`value` as the type that `hint` names, or a ValueError that says where it is not."""
    origin, inner = get_origin(hint), get_args(hint)
    if hint is Any:
        return _read_cell(value, where)
    if hint is Verdict:
        if _expect(str, value, where) not in list(Verdict):
            raise ValueError(f"{where} is not a verdict ({suggest(value[:40], Verdict)})")
        return Verdict(value)
    if hint == Evidence:
        kind = _expect(str, _expect(dict, value, where).get("kind"), f"{where}.kind")
        # A kind from a later version is still worth showing.
        return _read(_KINDS[kind], value, where) if kind in _KINDS else Text(json.dumps(value))
    if origin is UnionType:
        if type(value) in inner and not isinstance(value, dict):
            return value
        return _read(float if float in inner else inner[0], value, where)
    if origin in (list, tuple):
        items = enumerate(_expect(list, value, where))
        return origin(_read(inner[0], item, f"{where}[{index}]") for index, item in items)
    if origin is dict:
        pairs = _expect(dict, value, where).items()
        return {key: _read(inner[1], item, f"{where}[{key[:40]!r}]") for key, item in pairs}
    if hint is float and (value in _NOT_FINITE or isinstance(value, int)):
        return float(value["$float"] if isinstance(value, dict) else value)
    if hint in _NAMES:
        return _expect(hint, value, where)
    given = _expect(dict, value, where)
    return hint(
        **{
            name: _read(inner_hint, given.get(name), f"{where}.{name}".lstrip("."))
            for name, inner_hint, required in _schema(hint)
            if required or given.get(name) is not None
        }
    )


def _read_cell(value: Any, where: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{where} is nested too deeply")
    if isinstance(value, list):
        return [_read_cell(item, where, depth + 1) for item in value]
    if value in _NOT_FINITE:
        return float(value["$float"])
    if isinstance(value, dict):
        return {key: _read_cell(item, where, depth + 1) for key, item in value.items()}
    return value


@cache
def _schema(kind: Any) -> list[tuple[str, Any, bool]]:
    """Each field's name and type, and whether it is required."""
    hints = get_type_hints(kind)
    return [
        (f.name, hints[f.name], f.default is f.default_factory is MISSING) for f in fields(kind)
    ]


def _expect(kind: type, value: Any, where: str) -> Any:
    if type(value) is not kind:
        raise ValueError(
            f"{where} " + ("is missing" if value is None else f"is not {_NAMES[kind]}")
        )
    return value
