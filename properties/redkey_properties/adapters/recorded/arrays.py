"""NumPy's .npz and .npy. `np.load` would hold a whole array of an archive."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from redkey_properties.adapters.recorded.values import Naming, Reader, require_same_rows, whole
from redkey_properties.batches.columns import CHECK_THE_WINDOWS, Columns
from redkey_properties.batches.indexed import Runs

LARGEST_BATCH = 2**26  # tokens
WINDOW = 1024  # tokens: a row, where an array has only one axis


class Arrays(Reader):
    """Each is [rows, length], [batches, rows, length], or all its tokens in a line."""

    def __init__(self, path: Path, naming: Naming, files: Mapping[str, Path] | None = None) -> None:
        """An archive, or else `files` has one for each column."""
        super().__init__(path, naming)
        self._files = files

    def count(self) -> int:
        with self._open() as arrays:
            return len(arrays.ids)

    def take(self, runs: Runs) -> Iterator[Columns]:
        with self._open() as arrays:
            for index in chain(*runs):
                parts = {part: array.item(index) for part, array in arrays.items()}
                yield Columns(parts, arrays.names)

    @contextmanager
    def _open(self) -> Iterator[Columns]:
        with ExitStack() as files:
            places: Mapping[str, Path | zipfile.Path] | None = self._files
            if places is None:
                archive = files.enter_context(zipfile.ZipFile(self._path))
                names = archive.namelist()
                places = {name.removesuffix(".npy"): zipfile.Path(archive, name) for name in names}
            arrays = self._naming(places).converted(
                lambda part, place: _Array(part, files.enter_context(place.open("rb")))
            )
            if len(arrays.ids.shape) == 1 and arrays.names:  # only bare ids have no names
                shape = list(arrays.ids.shape)
                raise ValueError(f"the inputs are {shape}, and should be [rows, length].")
            require_same_rows(arrays, lambda array: prod(array.shape[:-1]))
            if any(len(array) != len(arrays.ids) for array in arrays.values()):
                raise ValueError(f"the {' and '.join(arrays)} differ in their number of rows.")
            yield arrays


class _Array:
    def __init__(self, part: str, file: IO[bytes]) -> None:
        self._part, self._file = part, file
        if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            raise ValueError(
                "it does not begin as NumPy's files do. If it holds bare token ids, check the "
                f"loader that cuts them into batches: {CHECK_THE_WINDOWS}."
            )
        file.seek(0)
        old = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        self.shape, by_column, self._dtype = read_header(file)
        self._start, shape = file.tell(), self.shape
        if self._dtype.hasobject:
            raise ValueError(f"the {part} are pickled. Pad the rows, or save them as JSON Lines.")
        if len(shape) not in (1, 2, 3) or not prod(shape):
            raise ValueError(f"the {part} are {list(shape)}, and should be [rows, length].")
        self._size = prod(shape[1:]) if len(shape) > 1 else WINDOW
        if (prod(shape) if by_column else self._size) * self._dtype.itemsize > 8 * LARGEST_BATCH:
            raise ValueError(f"a batch of the {part} has more than {LARGEST_BATCH:,} tokens.")
        # Stored by column, a row's tokens are not side by side in the file.
        self._held = self._read(0, prod(shape)).reshape(shape, order="F") if by_column else None

    def __len__(self) -> int:
        return -(-prod(self.shape) // self._size)

    def item(self, index: int) -> NDArray[Any]:
        if self._held is not None:
            return np.asarray(self._held[index])
        start = index * self._size
        values = self._read(start, min(self._size, prod(self.shape) - start))
        return values.reshape(self.shape[1:] or -1)

    def _read(self, start: int, size: int) -> NDArray[Any]:
        width = self._dtype.itemsize
        self._file.seek(self._start + start * width)
        data = self._file.read(size * width)
        if len(data) < size * width:
            raise ValueError(f"the {self._part} end too early.")
        return whole(self._part, np.frombuffer(data, self._dtype))
