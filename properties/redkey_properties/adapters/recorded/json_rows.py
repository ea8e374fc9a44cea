"""JSON Lines, and JSON arrays. Each line or item is one row, or one batch of rows."""

import gzip
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from redkey_properties.adapters.recorded.values import Naming, Reader, require_same_rows, whole
from redkey_properties.batches.columns import Columns
from redkey_properties.batches.indexed import Runs, skipping

LONGEST_LINE = 2**26  # characters
LARGEST_ARRAY = 2**27  # characters; it is held whole, in about ten times as many bytes
_MARKED = 1024  # one line in so many can be gone to


def _open(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[str] = opener(path, "rt", encoding="utf-8-sig")
    return file


class Lines(Reader):
    """They have no index, so `count` passes over them and notes where some begin."""

    def __init__(self, path: Path, naming: Naming) -> None:
        super().__init__(path, naming)
        # For each of those: the items before it, the lines before it, and its place in the file.
        self._marks = [(0, 0, 0)]

    def count(self) -> int:
        items = 0
        with _open(self._path) as file:
            for items, (number, _) in enumerate(_lines(file), 1):
                if items == len(self._marks) * _MARKED:
                    self._marks.append((items, number, file.tell()))
        return items

    def take(self, runs: Runs) -> Iterator[Columns]:
        with _open(self._path) as file:

            def read_from(mark: int) -> Iterator[tuple[int, str]]:
                _, lines_before, place = self._marks[mark]
                file.seek(place)
                return _lines(file, lines_before)

            for number, line in skipping(runs, read_from, [mark[0] for mark in self._marks]):
                try:
                    yield _batch(self._naming(json.loads(line)))
                except json.JSONDecodeError as error:
                    cause = f"{error.msg} at column {error.colno}"
                    raise ValueError(
                        f"line {number}: {cause}. Each line must be one JSON object."
                    ) from None
                except (ValueError, RecursionError) as error:
                    raise ValueError(f"line {number}: {error}") from None


def _lines(file: IO[str], before: int = 0) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), before + 1):
        if len(line) == LONGEST_LINE:
            raise ValueError(f"line {number}: it is longer than {LONGEST_LINE:,} characters.")
        if not line.isspace():
            yield number, line


class Array(Reader):
    """It is held whole while it is read."""

    def count(self) -> int:
        return len(self._items())

    def take(self, runs: Runs) -> Iterator[Columns]:
        items = self._items()
        for number, item in skipping(runs, lambda _: enumerate(items, 1)):
            try:
                yield _batch(self._naming(item))
            except ValueError as error:
                raise ValueError(f"item {number}: {error}") from None

    def _items(self) -> list[Any]:
        with _open(self._path) as file:
            text = file.read(LARGEST_ARRAY + 1)
        if len(text) > LARGEST_ARRAY:
            limit = f"a JSON array may have {LARGEST_ARRAY:,} characters."
            raise ValueError(f"{limit} Save it as JSON Lines or Parquet, which may be of any size.")
        try:
            items = json.loads(text)
        except RecursionError as error:
            raise ValueError(str(error)) from None
        return items if isinstance(items, list) else [items]


def lines_or_array(path: Path, naming: Naming) -> Reader:
    """Both are saved as .json."""
    with _open(path) as file:
        lines = iter(lambda: file.readline(LONGEST_LINE), "")
        first = next((line for line in lines if line.strip()), "")
    return Lines(path, naming) if not first or _is_a_batch(first) else Array(path, naming)


def _is_a_batch(line: str) -> bool:
    """An object, or a pair of inputs and labels."""
    if line.lstrip().startswith("{"):
        return line.strip() != "{"
    with suppress(ValueError, RecursionError):
        if line.lstrip()[1:].lstrip().startswith("["):
            return len(json.loads(line)) == 2
    return False


def _batch(found: Columns) -> Columns:
    batch = found.converted(_numbers)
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
