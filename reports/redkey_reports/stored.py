"""A run as JSON. The dataclasses are the schema; docs/reports.md describes the format."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from redkey_reports import ownership
from redkey_reports.files import write_whole
from redkey_reports.wording import is_judged
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Evidence
from redkey_spec.results import Run

FORMAT = 1
MAX_BYTES = 256 * 2**20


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
    from redkey_reports.reading import format_of, parse, run_of  # a check only writes

    try:
        if (stored := format_of(document := parse(text))) == FORMAT:
            return run_of(document)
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
