"""BART's noise. The target is always the whole original, so only the source is made here."""

import numpy as np
from numpy.random import Generator

from redkey_impl.objectives import Ids


def permute_sentences(ids: Ids, rng: Generator, *, stop_id: int) -> Ids:
    sentences = np.split(ids, np.flatnonzero(ids[:-1] == stop_id) + 1)
    return np.concatenate([sentences[index] for index in rng.permutation(len(sentences))])


def infill(
    ids: Ids, rng: Generator, *, mask_id: int, density: float = 0.3, mean_span: float = 3.0
) -> Ids:
    """Replace spans of Poisson length with one mask token each. An empty span inserts one."""
    budget = int(np.ceil(density * len(ids)))
    lengths: list[int] = []
    while budget > 0:
        lengths.append(min(int(rng.poisson(mean_span)), budget))
        budget -= lengths[-1]

    # Lay out the source's slots, and let each take its share of the text: spans never overlap.
    slots = len(ids) - sum(lengths) + len(lengths)
    masks = rng.choice(slots, len(lengths), replace=False)
    taken = np.ones(slots, np.int64)
    taken[masks] = lengths
    source: Ids = ids.take(taken.cumsum() - taken, mode="clip")
    source[masks] = mask_id
    return source
