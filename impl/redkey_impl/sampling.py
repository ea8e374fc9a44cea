"""Drawing the next token: temperature, top-k, top-p and min-p, in that order."""

import numpy as np
from numpy.random import Generator

from redkey_impl.arrays import Array, Ids


def sample(
    logits: Array,
    rng: Generator,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Ids:
    """One token for each row. [B, V] -> [B]"""
    if temperature == 0:
        return np.asarray(logits.argmax(axis=-1))
    tokens = np.argsort(-logits, axis=-1)[:, :top_k]  # [B, K], the likeliest first
    scores = np.take_along_axis(logits, tokens, axis=-1).astype(np.float64)
    weights = np.exp((scores - scores[:, :1]) / temperature)  # the likeliest weighs 1
    if top_p is not None:
        held = weights.cumsum(axis=-1)
        weights[:, 1:] *= held[:, :-1] < top_p * held[:, -1:]
    if min_p is not None:
        weights *= weights >= min_p
    held = weights.cumsum(axis=-1)
    ranks = (held < rng.random((len(held), 1)) * held[:, -1:]).sum(axis=-1)  # the inverse CDF
    return np.asarray(tokens[np.arange(len(tokens)), ranks])
