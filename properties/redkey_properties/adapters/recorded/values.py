"""What the readers share. A `ValueError` says why a file can't be read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkey_properties.batches.columns import Columns
from redkey_properties.batches.indexed import Runs
from redkey_spec.columns import SCORING_MASKS

Naming = Callable[[Any], Columns]  # finds the parts among a file's columns


class Reader(ABC):
    """Of one file, whose items are rows or batches."""

    def __init__(self, path: Path, naming: Naming) -> None:
        self._path, self._naming = path, naming

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def take(self, runs: Runs) -> Iterator[Columns]: ...


def whole(part: str, array: NDArray[Any]) -> NDArray[np.int64]:
    """pandas and spreadsheets write 101 as 101.0."""
    if part in SCORING_MASKS and array.dtype.kind == "f":  # they may be weights
        array = array != 0
    if array.dtype.kind not in "biu" and not (
        array.dtype.kind == "f" and (np.abs(array) < 2**53).all() and (array % 1 == 0).all()
    ):
        raise ValueError(f"the {part} should be whole numbers.")
    return array.astype(np.int64, copy=False)


def require_same_rows(batch: Columns, count: Callable[[Any], int]) -> None:
    """Offsets and lengths may be one line for the whole batch."""
    by_row = {part: rows for part, rows in batch.items() if not part.startswith(("cu_", "seq_len"))}
    if len(set(map(count, by_row.values()))) > 1:
        raise ValueError(f"the {' and '.join(by_row)} differ in their number of rows.")
