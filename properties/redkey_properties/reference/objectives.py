"""The reference objectives as subjects, on a toy vocabulary.

Each builder takes the function to check, so that the catalogue can wrap or replace the
reference's own, and keywords that override the declared facts.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from redkey_impl.objectives import Flags, Ids, denoising, masking, pairs, spans
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.objectives.next_token import decoder_input, next_token_batch
from redkey_impl.objectives.packing import flatten
from redkey_properties.subjects.base import Function, Subject
from redkey_properties.subjects.data import (
    Denoiser,
    Loss,
    Masker,
    NextTokenBatcher,
    PairSampler,
    SpanCorrupter,
)

VOCAB_SIZE = 2000
PAD, CLS, SEP, MASK, EOS, STOP = range(6)
SENTINELS = range(VOCAB_SIZE - 1, VOCAB_SIZE - 101, -1)
PAIR_LENGTH = 32

Facts = dict[str, Any]
_VOCABULARY: Facts = {"vocab_size": VOCAB_SIZE}


def reference_objectives() -> list[Subject]:
    return [
        masker(name="reference masking"),
        pair_sampler(name="reference sentence pairs"),
        batcher(flatten, name="reference padding-free batches", shifts=False),
        batcher(name="reference next-token batches", loss=loss()),
        corrupter(name="reference span corruption"),
        denoiser(name="reference denoising"),
        loss(name="reference cross-entropy"),
    ]


def generator() -> Generator:
    """Seeded from the global generator, which the runner seeds: so a run's seed repeats."""
    return np.random.default_rng(np.random.randint(2**62))


def ordinary(ids: Ids) -> Flags:
    return ids > MASK


def mask(ids: Ids, **options: Any) -> tuple[Ids, Ids]:
    options = {"vocab_size": VOCAB_SIZE, "mask_id": MASK} | options
    return masking.mask_tokens(ids, ordinary(ids), generator(), **options)


def mask_words(ids: Ids, words: Ids) -> tuple[Ids, Ids]:
    selected = masking.select_words(words, generator())
    return masking.hide(ids, selected, generator(), vocab_size=VOCAB_SIZE, mask_id=MASK)


def masker(function: Function = mask, **facts: Any) -> Masker:
    ids: Facts = {"mask_id": MASK, "cls_id": CLS, "sep_id": SEP, "pad_id": PAD}
    return Masker(function, **_VOCABULARY | ids | facts)


def sample(documents: list[pairs.Document]) -> Iterator[pairs.Pair]:
    rng = generator()
    return pairs.sentence_pairs(documents, rng, cls_id=CLS, sep_id=SEP, max_length=PAIR_LENGTH)


def pair_sampler(function: Function = sample, **facts: Any) -> PairSampler:
    declared: Facts = {"cls_id": CLS, "sep_id": SEP, "max_length": PAIR_LENGTH}
    return PairSampler(function, **_VOCABULARY | declared | facts)


collate = partial(next_token_batch, pad_id=PAD)


def batcher(function: Function = collate, **facts: Any) -> NextTokenBatcher:
    declared: Facts = {"eos_id": EOS, "pad_id": PAD, "shifts": True}
    return NextTokenBatcher(function, **_VOCABULARY | declared | facts)


def corrupt(ids: Ids, **options: Any) -> tuple[Ids, Ids]:
    removed = spans.random_spans(len(ids), generator(), **options)
    return spans.paper_layout(ids, removed, SENTINELS, EOS)


def corrupt_for_decoder(ids: Ids) -> tuple[Ids, Ids, Ids]:
    source, target = corrupt(ids)
    return source, target, decoder_input(target, start_id=PAD, pad_id=PAD)


def corrupter(function: Function = corrupt_for_decoder, **facts: Any) -> SpanCorrupter:
    declared: Facts = {"sentinel_ids": SENTINELS, "eos_id": EOS, "start_id": PAD, "max_length": 512}
    return SpanCorrupter(function, **_VOCABULARY | declared | facts)


def denoise(ids: Ids, **options: Any) -> tuple[Ids, Ids]:
    rng = generator()
    shuffled = denoising.permute_sentences(ids[:-1], rng, stop_id=STOP)
    return np.append(denoising.infill(shuffled, rng, mask_id=MASK, **options), EOS), ids


def denoiser(function: Function = denoise, **facts: Any) -> Denoiser:
    ids: Facts = {"mask_id": MASK, "eos_id": EOS, "stop_id": STOP}
    declared: Facts = {"max_length": 256, "shuffles": True}
    return Denoiser(function, **_VOCABULARY | ids | declared | facts)


def loss(function: Function = cross_entropy, shifts: bool = False, **facts: Any) -> Loss:
    return Loss(function, shifts=shifts, **facts)
