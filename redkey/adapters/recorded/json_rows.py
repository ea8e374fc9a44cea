"""JSON Lines, and JSON arrays. Each line or item is one row, or one batch of rows."""

import gzip
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from redkey.adapters.recorded.values import Columns, require_same_rows, whole
from redkey_properties.probes.data.batches.columns import columns

LONGEST_LINE = 2**26  # characters
LARGEST_ARRAY = 2**27  # characters; it is held whole, in about ten times as many bytes


def _open(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[str] = opener(path, "rt", encoding="utf-8-sig")
    return file


def read_lines(path: Path) -> Iterator[Columns]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            try:
                if len(line) == LONGEST_LINE:
                    raise ValueError(f"it is longer than {LONGEST_LINE:,} characters.")
                if line.strip():
                    yield _batch(json.loads(line))
            except json.JSONDecodeError as error:
                cause = f"{error.msg} at column {error.colno}. Each line must be one JSON object."
                raise ValueError(f"line {number}: {cause}") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number}: {error}") from None


def read_lines_or_array(path: Path) -> Iterator[Columns]:
    """Both are saved as .json."""
    with _open(path) as file:
        first = next(
            (line for line in iter(lambda: file.readline(LONGEST_LINE), "") if line.strip()), ""
        )
    return read_lines(path) if not first or _is_a_batch(first) else _read_array(path)


def _is_a_batch(line: str) -> bool:
    """An object, or a pair of inputs and labels."""
    if line.lstrip().startswith("{"):
        return line.strip() != "{"
    with suppress(ValueError, RecursionError):
        if line.lstrip()[1:].lstrip().startswith("["):
            return len(json.loads(line)) == 2
    return False


def _read_array(path: Path) -> Iterator[Columns]:
    with _open(path) as file:
        text = file.read(LARGEST_ARRAY + 1)
    if len(text) > LARGEST_ARRAY:
        limit = f"a JSON array may have {LARGEST_ARRAY:,} characters."
        raise ValueError(f"{limit} Save it as JSON Lines or Parquet, which may be of any size.")
    try:
        items = json.loads(text)
    except RecursionError as error:
        raise ValueError(str(error)) from None
    for number, item in enumerate(items if isinstance(items, list) else [items], 1):
        try:
            yield _batch(item)
        except ValueError as error:
            raise ValueError(f"item {number}: {error}") from None


def _batch(item: Any) -> Columns:
    batch = {part: _numbers(part, values) for part, values in columns(item).items()}
    require_same_rows(batch, lambda rows: isinstance(rows, list) and len(rows))
    return batch


def _numbers(part: str, values: Any) -> Any:
    """A row as an array, or several as a list of arrays."""
    if isinstance(values, list) and values and all(isinstance(row, list) for row in values):
        return [_row(part, row) for row in values]
    return _row(part, values)


def _row(part: str, values: Any) -> NDArray[np.int64]:
    flat = isinstance(values, list) and set(map(type, values)) <= {int, float, bool}
    if not flat:
        raise ValueError(f"the {part} should be a list of numbers, not {values!r:.60}.")
    return whole(part, np.array(values))
