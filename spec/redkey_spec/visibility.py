"""Who may read whom: the rule that tells BERT, GPT and T5 apart.

BERT's queries read every key. GPT's read their own and earlier ones. T5 has a stack of each
kind, and every query of the second reads every output of the first.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from redkey_spec.inputs import Mask, ModelInputs
from redkey_spec.relations import Moved, Unmoved


def reads(
    query: ArrayLike, key: ArrayLike, *, causal: bool, prefix: int = 0, window: int | None = None
) -> Mask:
    """Whether the query at one position may read the key at another. Positions broadcast."""
    query, key = np.broadcast_arrays(query, key)
    in_order = (key <= query) | (key < prefix) | (not causal)
    return in_order if window is None else in_order & (abs(query - key) < window)


def same_chunk(query: ArrayLike, key: ArrayLike, chunk: int | None) -> Mask:
    """Chunked attention stays within blocks of `chunk` positions. None is one block for all."""
    query, key = np.broadcast_arrays(query, key)
    return np.asarray(query // chunk == key // chunk) if chunk else np.ones(query.shape, bool)


def same_text(inputs: ModelInputs, key: int, chunk: int | None) -> Mask:
    """[B,T]: the real tokens in the document and the chunk of a real token in slot `key`."""
    real = inputs.keep & inputs.keep[:, [key]]
    document = inputs.documents == inputs.documents[:, [key]]
    return np.asarray(
        real & document & same_chunk(inputs.positions, inputs.positions[:, [key]], chunk)
    )


def grid(queries: int, keys: int, *, causal: bool) -> Mask:
    return reads(np.arange(queries)[:, None], np.arange(keys), causal=causal)  # [queries, keys]


def reach(window: int, layers: int) -> int:
    """The farthest token that an output depends on: each layer adds `window - 1`."""
    return layers * (window - 1)


def through_layers(inputs: ModelInputs, others: ModelInputs, key: int, slot: int) -> Moved:
    """An output depends on a token that is as far away as its layers' windows reach together."""
    changed = inputs.changed(others, inputs.slots == key)
    return Moved(inputs, changed, inputs.keep & (inputs.slots == slot), f"Changing token {key}")


def across_chunks(inputs: ModelInputs, others: ModelInputs, chunk: int | None) -> Iterator[Unmoved]:
    """Changing the even chunks moves no output in the odd ones, and the other way round."""
    if not chunk:
        return
    for parity in (0, 1):
        chosen = inputs.positions // chunk % 2 == parity
        yield Unmoved(inputs, inputs.changed(others, chosen & inputs.keep), ~chosen & inputs.keep)


def pairs(what: str, queries: str, keys: str, *, causal: bool) -> str:
    """The grid of these words, with its shape and its count, on one line."""
    allowed = grid(len(queries.split()), len(keys.split()), causal=causal)
    picture = " ".join("".join(".#"[cell] for cell in row) for row in allowed.tolist())
    shape = ",".join(map(str, allowed.shape))
    return f"{what} on `{queries}`: [{shape}], {allowed.sum()} pairs ({picture})"
