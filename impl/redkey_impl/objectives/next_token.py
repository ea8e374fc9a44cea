"""GPT's next-token prediction: padded rows, each position labelled with what follows it."""

from collections.abc import Sequence

import numpy as np

from redkey_impl.objectives import Ids
from redkey_spec.facts import UNSCORED


def next_token_batch(
    rows: Sequence[Ids], *, pad_id: int, shift: bool = True, left: bool = False
) -> tuple[Ids, Ids]:
    """Inputs and labels. Without `shift` the labels equal the inputs, for a loss that shifts.

    Padding is told by length and never by id, so an EOS keeps its label when it is also the pad.
    """
    inputs = [row[:-1] for row in rows] if shift else rows
    labels = [row[1:] for row in rows] if shift else rows
    return pad(inputs, pad_id, left), pad(labels, UNSCORED, left)


def pad(rows: Sequence[Ids], filler: int, left: bool = False) -> Ids:
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]  # [B,T]
    batch = np.full(real.shape, filler)
    batch[real[:, ::-1] if left else real] = np.concatenate(rows)
    return batch


def decoder_input(labels: Ids, *, start_id: int, pad_id: int) -> Ids:
    """Teacher forcing: the start token, then all labels but the last."""
    shifted = np.insert(labels[..., :-1], 0, start_id, axis=-1)
    return np.where(shifted == UNSCORED, pad_id, shifted)
