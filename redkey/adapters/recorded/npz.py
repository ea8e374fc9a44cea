"""NumPy's .npz, read a few rows at a time."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from redkey.adapters.recorded.values import Columns, require_same_rows, whole
from redkey_properties.probes.data.batches.columns import GROUP, columns

LARGEST_BATCH = 2**26  # tokens


def read(path: Path) -> Iterator[Columns]:
    """Each array is [rows, length] or [batches, rows, length]."""
    with zipfile.ZipFile(path) as archive, ExitStack() as files:
        members = columns({name.removesuffix(".npy"): name for name in archive.namelist()})
        streams = {
            part: _slices(part, files.enter_context(archive.open(name)))
            for part, name in members.items()
        }
        while True:
            batch = {part: next(stream, None) for part, stream in streams.items()}
            require_same_rows(batch, lambda rows: rows is not None and len(rows))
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
    rows, step = prod(shape[:-1]), shape[1] if len(shape) == 3 else GROUP
    if (rows if by_column else min(step, rows)) * shape[-1] * dtype.itemsize > 8 * LARGEST_BATCH:
        raise ValueError(f"a batch of the {part} has more than {LARGEST_BATCH:,} tokens.")

    def take(size: int) -> NDArray[Any]:
        data = file.read(size * dtype.itemsize)
        if len(data) < size * dtype.itemsize:
            raise ValueError(f"the {part} end too early.")
        return whole(part, np.frombuffer(data, dtype))

    if by_column:  # its rows are not side by side in the file
        array = take(prod(shape)).reshape(shape, order="F").reshape(rows, -1)
        yield from np.split(array, range(step, rows, step))
        return
    for start in range(0, rows, step):
        yield take(min(step, rows - start) * shape[-1]).reshape(-1, shape[-1])
