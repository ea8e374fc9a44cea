"""Where each column that describes packing says that documents begin. Each result is [B,T]."""

import numpy as np

from redkey_spec.inputs import Ids, Mask


def from_positions(positions: Ids) -> Mask:
    return np.asarray(np.diff(positions, prepend=positions[:, :1]) <= 0)


def from_numbers(documents: Ids) -> Mask:
    return np.asarray(np.diff(documents, prepend=documents[:, :1]) != 0)


def from_offsets(offsets: Ids, present: Mask, keep: Mask | None) -> Mask:
    """`offsets` is [B,N] with a line for each row, or [1,N] for the flattened batch.

    They count all tokens or, if they end at the number of real ones, only those.
    """
    starts = np.zeros(present.shape, bool)
    spans = [slice(None)] if len(offsets) == 1 else [slice(b, b + 1) for b in range(len(offsets))]
    for rows, line in zip(spans, offsets, strict=True):
        counted = (
            keep[rows] if keep is not None and line.max() == keep[rows].sum() else present[rows]
        )
        slots, line = np.flatnonzero(counted), line[: line.argmax() + 1]  # the rest is filling
        # A token beyond the last offset is in no document, which is right only for padding.
        starts[rows].flat[np.r_[slots[line[line < len(slots)]], slots[line[-1] :]]] = True
    return starts
