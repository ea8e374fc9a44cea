"""BERT's masked language modelling: select some positions, then hide most of them."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from redkey_impl.objectives import Flags, Ids
from redkey_spec.facts import UNSCORED

# The spec has these figures too. It judges this code by them, so they are not taken from there.
RATE = 0.15
SPLIT = (0.8, 0.1, 0.1)  # the mask token, a random token, unchanged


def mask_tokens(
    ids: Ids,
    eligible: Flags,
    rng: Generator,
    *,
    vocab_size: int,
    mask_id: int,
    rate: float = RATE,
    split: Sequence[float] = SPLIT,
) -> tuple[Ids, Ids]:
    """Inputs and labels, with each eligible token selected by a draw of its own."""
    selected = select_each(eligible, rng, rate)
    return hide(ids, selected, rng, vocab_size=vocab_size, mask_id=mask_id, split=split)


def select_each(eligible: Flags, rng: Generator, rate: float = RATE) -> Flags:
    return eligible & (rng.random(eligible.shape, np.float32) < rate)


def select_count(eligible: Flags, counts: Ids, rng: Generator) -> Flags:
    """`counts[b]` of the eligible tokens in row b, or all of them if there are fewer."""
    order = np.where(eligible, rng.random(eligible.shape), np.inf).argsort(axis=1)  # [B,T]
    selected = np.empty_like(eligible)
    np.put_along_axis(selected, order, np.arange(order.shape[1]) < counts[:, None], axis=1)
    return selected & eligible


def bert_count(lengths: Ids, rate: float = RATE, cap: int | None = None) -> Ids:
    """The released count: rounded, at least 1, at most `cap`. Its lengths include CLS and SEP."""
    return np.asarray(np.rint(rate * lengths).clip(1, cap), np.int64)


def roberta_count(lengths: Ids, rng: Generator, rate: float = RATE) -> Ids:
    """Rounded up or down at random, so that the mean is exact at every length."""
    return (rate * lengths + rng.random(lengths.shape)).astype(np.int64)


def select_words(words: Ids, rng: Generator, rate: float = RATE) -> Flags:
    """Each word, with all its pieces, by a draw of its own. Word -1 is never selected."""
    drawn = rng.random((len(words), words.max() + 2)) < rate  # [B,words]
    return np.take_along_axis(drawn, words + 1, axis=1) & (words >= 0)


def hide(
    ids: Ids,
    selected: Flags,
    rng: Generator,
    *,
    vocab_size: int,
    mask_id: int,
    split: Sequence[float] = SPLIT,
) -> tuple[Ids, Ids]:
    """Label the selected tokens, and make each the mask token, a random one, or leave it."""
    places = np.flatnonzero(selected)
    # One allocation for both: the allocator keeps it between calls, which halves the time.
    inputs, labels = np.empty((2, ids.size), np.int64)
    inputs[:], labels[:] = ids.ravel(), UNSCORED
    labels[places] = originals = inputs[places]
    branch, random_ids = rng.random(len(places)), rng.integers(vocab_size, size=len(places))
    unmasked = np.where(branch < split[0] + split[1], random_ids, originals)
    inputs[places] = np.where(branch < split[0], mask_id, unmasked)
    return inputs.reshape(ids.shape), labels.reshape(ids.shape)
