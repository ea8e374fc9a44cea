"""Parquet and Arrow, through pyarrow. Each of their rows is one row, or one batch of rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

import numpy as np

from redkey_properties.adapters.recorded.values import Reader, whole
from redkey_properties.batches.columns import GROUP, Columns
from redkey_properties.batches.indexed import Runs, skipping
from redkey_properties.frameworks import import_optional

_EXTRA = "arrow"
_BUFFER = 2**20  # bytes of a column that are read at once; unbuffered, a whole row group is
_FILE_FORMAT = b"ARROW1"  # `datasets` writes the streaming format instead


class Parquet(Reader):
    def count(self) -> int:
        with self._open() as table:
            return int(table.metadata.num_rows)

    def take(self, runs: Runs) -> Iterator[Columns]:
        with self._open() as table:
            names = self._naming({name: name for name in table.schema_arrow.names})
            groups = range(table.num_row_groups)

            def read_from(group: int) -> Any:
                wanted = list({*names.values()})
                return table.iter_batches(GROUP, groups[group:], wanted, use_threads=False)

            sizes = (table.metadata.row_group(group).num_rows for group in groups)
            yield from _rows(runs, read_from, sizes, names)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        parquet = import_optional("pyarrow.parquet", _EXTRA)
        with self._path.open("rb") as file:
            yield parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)


class Arrow(Reader):
    _sizes: Sequence[int] = ()  # of its record batches, once they are counted

    def count(self) -> int:
        with self._open() as (_, read_from):
            self._sizes = [batch.num_rows for batch in read_from(0)]
        return sum(self._sizes)

    def take(self, runs: Runs) -> Iterator[Columns]:
        with self._open() as (schema, read_from):
            names = self._naming({name: name for name in schema.names})
            yield from _rows(runs, read_from, self._sizes, names)

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Callable[[int], Iterator[Any]]]]:
        """It is mapped, so that what is skipped is not read."""
        pyarrow = import_optional("pyarrow", _EXTRA)
        with self._path.open("rb") as file:
            has_footer = file.read(len(_FILE_FORMAT)) == _FILE_FORMAT
        with pyarrow.memory_map(str(self._path)) as mapped:
            reader = (pyarrow.ipc.open_file if has_footer else pyarrow.ipc.open_stream)(mapped)
            numbered = enumerate(() if has_footer else reader)

            def read_from(first: int) -> Iterator[Any]:
                if has_footer:
                    return map(reader.get_batch, range(first, reader.num_record_batches))
                return (batch for number, batch in numbered if number >= first)

            yield reader.schema, read_from


def _rows(
    runs: Runs, read_from: Callable[[int], Iterator[Any]], sizes: Iterable[int], names: Columns
) -> Iterator[Columns]:
    """`read_from` gives record batches from one block on, and `sizes` are the blocks' rows."""

    def cells_from(block: int) -> Iterator[tuple[Any, int]]:
        return ((batch, row) for batch in read_from(block) for row in range(batch.num_rows))

    found = skipping(runs, cells_from, list(accumulate(sizes, initial=0)))
    for index, (batch, row) in zip(chain(*runs), found, strict=False):
        cells = {part: batch.column(name)[row] for part, name in names.items()}
        given = {
            p: cell
            for p, cell in cells.items()
            if cell.is_valid or p in ("inputs", "labels") or names.has_sides
        }
        try:
            yield Columns(given, names.names).converted(_numbers)
        except ValueError as error:
            raise ValueError(f"row {index + 1}: {error}") from None


def _numbers(part: str, cell: Any) -> Any:
    """A row as an array, or several as a list of arrays."""
    if cell.is_valid and hasattr(cell.type, "storage_type"):  # an extension type
        is_tensor = hasattr(cell, "to_numpy")  # its storage is flat
        return whole(part, cell.to_numpy()) if is_tensor else _numbers(part, cell.value)
    values = getattr(cell, "values", None)
    if values is None:
        raise ValueError(f"the {part} should be a list of numbers, not {cell.as_py()!r:.60}.")
    if hasattr(values, "values") or hasattr(values, "storage"):
        return [_numbers(part, row) for row in values]
    return whole(part, values.to_numpy(zero_copy_only=False) if len(values) else np.zeros(0))
