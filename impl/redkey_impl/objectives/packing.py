"""Padding-free batches: all documents in one row, with columns that say where each begins."""

from collections.abc import Sequence

import numpy as np

from redkey_impl.objectives import Ids
from redkey_spec.facts import UNSCORED


def flatten(documents: Sequence[Ids], labels: Sequence[Ids] | None = None) -> dict[str, Ids]:
    """For a loss that shifts. Without `labels`, all is scored that its own document can predict."""
    lengths = [len(document) for document in documents]
    positions = np.concatenate([np.arange(length) for length in lengths])
    targets = np.concatenate(documents if labels is None else labels)
    return {
        "input_ids": np.concatenate(documents)[None],  # [1,T]
        "labels": np.where(positions == 0, UNSCORED, targets)[None],
        "position_ids": positions[None],
        "seq_idx": np.repeat(np.arange(len(lengths)), lengths)[None],
        "cu_seq_lens": np.cumsum([0, *lengths]),  # [documents + 1]
    }
