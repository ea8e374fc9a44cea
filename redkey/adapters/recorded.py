"""Files of recorded batches, read a little at a time: JSON Lines, or NumPy's .npz."""

import gzip
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from redkey_properties.probes.data.batches.records import columns
from redkey_spec.errors import UsageError
from redkey_spec.subjects.batches import Batches

SUFFIXES = (".npz", *(f".{kind}{gz}" for kind in ("jsonl", "ndjson", "json") for gz in ("", ".gz")))
LONGEST_LINE = 2**26  # characters
LARGEST_BATCH = 2**26  # tokens
_GROUP = 32  # single rows are checked in batches of this many

Batch = dict[str, Any]


def recorded_batches(path: str | PathLike[str], **facts: Any) -> Batches:
    """A file as a subject. `facts` are keywords of `Batches`, for what the file can't tell."""
    recording = _Recording(Path(path))
    if next(iter(recording), None) is None:
        raise UsageError(f"{path} holds no batch.")
    facts.setdefault("name", Path(path).name)
    return Batches(recording, **facts)


@dataclass(frozen=True)
class _Recording:
    path: Path

    def __iter__(self) -> Iterator[Batch]:
        read = _read_npz if self.path.suffix.lower() == ".npz" else _read_lines
        try:
            yield from read(self.path)
        except UnicodeError:
            raise UsageError(f"{self.path} is not UTF-8 text. Save it as that.") from None
        except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"Can't read {self.path}: {cause}") from None


def _read_lines(path: Path) -> Iterator[Batch]:
    """Each line is one row, or one batch of rows."""
    group: list[Batch] = []
    for batch in _parsed_lines(path):
        single = not isinstance(batch["inputs"], list)
        if group and (not single or len(group) == _GROUP or batch.keys() != group[0].keys()):
            yield {part: [row[part] for row in group] for part in group[0]}
            group = []
        if single:
            group.append(batch)
        else:
            yield batch
    if group:
        yield {part: [row[part] for row in group] for part in group[0]}


def _parsed_lines(path: Path) -> Iterator[Batch]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            try:
                if len(line) == LONGEST_LINE:
                    raise ValueError(f"it is longer than {LONGEST_LINE:,} characters.")
                if line.strip():
                    found = columns(json.loads(line))
                    batch = {part: _numbers(part, values) for part, values in found.items()}
                    _require_same_rows(batch, lambda rows: isinstance(rows, list) and len(rows))
                    yield batch
            except json.JSONDecodeError as error:
                cause = f"{error.msg} at column {error.colno}. Each line must be one JSON object."
                raise ValueError(f"line {number}: {cause}") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number}: {error}") from None


def _require_same_rows(batch: Batch, count: Callable[[Any], int]) -> None:
    if len(set(map(count, batch.values()))) > 1:
        raise ValueError(f"the {' and '.join(batch)} differ in their number of rows.")


def _numbers(part: str, values: Any) -> Any:
    """A row as an array, or several as a list of arrays."""
    if isinstance(values, list) and values and all(isinstance(row, list) for row in values):
        return [_row(part, row) for row in values]
    return _row(part, values)


def _row(part: str, values: Any) -> NDArray[np.int64]:
    flat = isinstance(values, list) and set(map(type, values)) <= {int, float, bool}
    if not flat:
        raise ValueError(f"the {part} should be a list of numbers, not {values!r:.60}.")
    return _whole(part, np.array(values))


def _whole(part: str, array: NDArray[Any]) -> NDArray[np.int64]:
    """pandas and spreadsheets write 101 as 101.0."""
    if array.dtype.kind not in "biu" and not (
        array.dtype.kind == "f" and (np.abs(array) < 2**53).all() and (array % 1 == 0).all()
    ):
        raise ValueError(f"the {part} should be whole numbers.")
    return array.astype(np.int64, copy=False)


def _read_npz(path: Path) -> Iterator[Batch]:
    """Each array is [rows, length] or [batches, rows, length]."""
    with zipfile.ZipFile(path) as archive, ExitStack() as files:
        members = columns({name.removesuffix(".npy"): name for name in archive.namelist()})
        streams = {
            part: _slices(part, files.enter_context(archive.open(name)))
            for part, name in members.items()
        }
        while True:
            batch = {part: next(stream, None) for part, stream in streams.items()}
            _require_same_rows(batch, lambda rows: rows is not None and len(rows))
            if batch["inputs"] is None:
                return
            yield batch


def _slices(part: str, file: IO[bytes]) -> Iterator[NDArray[np.int64]]:
    """`np.load` would hold the whole array."""
    version = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(f"the {part} are pickled. Pad the rows, or save them as JSON Lines.")
    if len(shape) not in (2, 3) or not prod(shape):
        raise ValueError(f"the {part} are {list(shape)}, and should be [rows, length].")
    rows, step = prod(shape[:-1]), shape[1] if len(shape) == 3 else _GROUP
    if (rows if by_column else min(step, rows)) * shape[-1] * dtype.itemsize > 8 * LARGEST_BATCH:
        raise ValueError(f"a batch of the {part} has more than {LARGEST_BATCH:,} tokens.")

    def take(size: int) -> NDArray[Any]:
        data = file.read(size * dtype.itemsize)
        if len(data) < size * dtype.itemsize:
            raise ValueError(f"the {part} end too early.")
        return _whole(part, np.frombuffer(data, dtype))

    if by_column:  # its rows are not side by side in the file
        whole = take(prod(shape)).reshape(shape, order="F").reshape(rows, -1)
        yield from np.split(whole, range(step, rows, step))
        return
    for start in range(0, rows, step):
        yield take(min(step, rows - start) * shape[-1]).reshape(-1, shape[-1])
