"""Sums of counts over any stretch of a stream, in constant memory."""

import numpy as np
from numpy.typing import ArrayLike

from redkey_spec.claims.stream import Stretch

_BLOCKS = 256  # of rows, each twice as long when they run out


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

    def stretches(self, share: float) -> list[Stretch]:
        """Every stretch that has about this share of the rows, from the first to the last."""
        so_far = np.pad(self._sums[self._sums[:, 0] > 0].cumsum(axis=0), ((1, 0), (0, 0)))
        blocks = len(so_far) - 1
        length = max(int(blocks * share), 1)
        return [
            Stretch(at / blocks, (at + length) / blocks, dict(zip(self.names, sums, strict=True)))
            for at, sums in enumerate((so_far[length:] - so_far[:-length]).tolist())
        ]
