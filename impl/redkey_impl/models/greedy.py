"""Greedy decoding: pick the likeliest token, append it, and go on from the cache."""

import numpy as np

from redkey_impl.arrays import Ids, Mask
from redkey_impl.models.blocks import Cache, Transformer


def greedy(
    model: Transformer, ids: Ids, count: int, keep: Mask | None = None, cache: Cache | None = None
) -> Ids:
    """The next `count` ids of each row. After its EOS, a row is filled with pad, or else EOS."""
    eos, pad = model.config.eos_id, model.config.pad_id
    endings = [] if eos is None else [eos, *model.config.other_eos_ids]
    filler = (eos if pad is None else pad) or 0
    written = np.full((len(ids), count), filler)
    rows, finished = np.arange(len(ids)), np.zeros(len(ids), bool)
    last = last_real(keep)
    for index in range(count):
        hidden, cache = model.run("decoder", ids, keep, cache=cache)
        chosen = model.logits(hidden[rows, last]).argmax(axis=-1)
        written[:, index] = np.where(finished, filler, chosen)
        finished |= np.isin(chosen, endings)
        if finished.all():
            break
        ids, last = chosen[:, None], -1
        if keep is not None:
            keep = np.column_stack([keep, np.ones(len(ids), bool)])
    return written


def last_real(keep: Mask | None) -> Ids | int:
    """The slot of each row's last real token."""
    return -1 if keep is None else np.cumsum(keep, axis=1).argmax(axis=1)
