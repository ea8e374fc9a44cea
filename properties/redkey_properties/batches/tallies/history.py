"""Sums of counts over any stretch of a stream, in constant memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_BLOCKS = 256  # of rows, each twice as long when they run out


class Stretch(NamedTuple):
    start: float  # as a share of the rows
    end: float
    sums: dict[str, int]


class History:
    def __init__(self, *names: str) -> None:
        self.names, self.rows, self._block = ("rows", *names), 0, 1
        self._sums = np.zeros((_BLOCKS, len(self.names)), np.int64)

    def add(self, *counts: ArrayLike) -> None:
        """For each name, a count for each row."""
        added = np.column_stack(np.broadcast_arrays(1, *counts))
        while self.rows + len(added) > _BLOCKS * self._block:
            halved = self._sums.reshape(_BLOCKS // 2, 2, -1).sum(axis=1)
            self._sums, self._block = np.r_[halved, 0 * halved], 2 * self._block
        np.add.at(self._sums, (self.rows + np.arange(len(added))) // self._block, added)
        self.rows += len(added)

    def forget(self, name: str) -> None:
        self._sums[:, self.names.index(name)] = 0

    @property
    def whole(self) -> dict[str, int]:
        return dict(zip(self.names, self._sums.sum(axis=0).tolist(), strict=True))

    def stretches(self, share: float) -> Iterator[Stretch]:
        """Every stretch that has about this share of the rows, from the first to the last."""
        used = self._sums[self._sums[:, 0] > 0]
        length = max(int(len(used) * share), 1)
        for start in range(len(used) - length + 1):
            sums = used[start : start + length].sum(axis=0).tolist()
            ends = start / len(used), (start + length) / len(used)
            yield Stretch(*ends, dict(zip(self.names, sums, strict=True)))
