"""Decoding: choose a token, append it, and go on from the cache."""

from collections.abc import Callable

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models.blocks import Cache, Transformer

Choose = Callable[[Array], Ids]  # logits [B, V] -> [B]


def greedy(logits: Array) -> Ids:
    return np.asarray(logits.argmax(axis=-1))


def write(
    model: Transformer,
    choose: Choose,
    ids: Ids,
    count: int,
    keep: Mask | None = None,
    cache: Cache | None = None,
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
        chosen = choose(model.logits(hidden[rows, last]))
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
