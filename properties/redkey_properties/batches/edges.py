"""Where each column that describes packing says that documents begin."""

from collections.abc import Mapping

import numpy as np

from redkey_spec.columns import PER_DOCUMENT, PER_TOKEN, offsets
from redkey_spec.inputs import Ids, Mask


def edges_of(arrays: Mapping[str, Ids], present: Mask, keep: Mask | None) -> dict[str, Mask]:
    """Each is [B,T]. An attention mask is such a column if it numbers the documents."""
    starts = {}
    for name in filter(arrays.__contains__, (*PER_TOKEN, *PER_DOCUMENT)):
        values = arrays[name]
        if name in PER_DOCUMENT and values.size:
            starts[name] = _from_offsets(offsets(name, values), present, keep)
        elif name in PER_TOKEN and (name != "attention_mask" or values.max(initial=0) > 1):
            steps = np.diff(values, prepend=values[:, :1])
            starts[name] = steps <= 0 if name == "position_ids" else steps != 0
    return starts


def _from_offsets(offsets: Ids, present: Mask, keep: Mask | None) -> Mask:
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
