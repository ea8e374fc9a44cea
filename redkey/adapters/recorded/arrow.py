"""Parquet and Arrow, through pyarrow. Each of their rows is one row, or one batch of rows."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from redkey.adapters.recorded.values import Columns, whole
from redkey_properties.probes.data.batches.columns import GROUP, columns
from redkey_spec.errors import import_optional

_EXTRA = "arrow"
_BUFFER = 2**20  # bytes of a column that are read at once; unbuffered, a whole row group is
_FILE_FORMAT = b"ARROW1"  # `datasets` writes the streaming format instead


def read_parquet(path: Path) -> Iterator[Columns]:
    parquet = import_optional("pyarrow.parquet", _EXTRA)
    with path.open("rb") as file:
        table = parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        names = columns({name: name for name in table.schema_arrow.names})
        wanted = list(names.values())
        yield from _rows(table.iter_batches(GROUP, columns=wanted, use_threads=False), names)


def read_arrow(path: Path) -> Iterator[Columns]:
    ipc = import_optional("pyarrow.ipc", _EXTRA)
    with path.open("rb") as file:
        if file.peek().startswith(_FILE_FORMAT):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = ipc.open_stream(file)
        yield from _rows(batches, columns({name: name for name in reader.schema.names}))


def _rows(batches: Iterable[Any], names: dict[str, str]) -> Iterator[Columns]:
    number = 0
    for batch in batches:
        for cells in zip(*map(batch.column, names.values()), strict=True):
            number += 1
            try:
                pairs = zip(names, cells, strict=True)
                given = (
                    (p, cell) for p, cell in pairs if cell.is_valid or p in ("inputs", "labels")
                )
                yield columns({part: _numbers(part, cell) for part, cell in given})
            except ValueError as error:
                raise ValueError(f"row {number}: {error}") from None


def _numbers(part: str, cell: Any) -> Any:
    """A row as an array, or several as a list of arrays."""
    values = getattr(cell, "values", None)
    if values is None:
        raise ValueError(f"the {part} should be a list of numbers, not {cell.as_py()!r:.60}.")
    if hasattr(values, "values"):
        return [_numbers(part, row) for row in values]
    return whole(part, values.to_numpy(zero_copy_only=False) if len(values) else np.zeros(0))
