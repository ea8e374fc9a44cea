"""Whole pipelines, seen only through the batches that they yield."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from redkey_impl.objectives import Ids, masking
from redkey_impl.objectives.next_token import decoder_input, pad
from redkey_properties.reference.objectives import (
    CLS,
    EOS,
    MASK,
    PAD,
    SENTINELS,
    SEP,
    STOP,
    VOCAB_SIZE,
    collate,
    corrupt,
    generator,
    ordinary,
)
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.data.next_token import drop_eos, shift_again
from redkey_spec.subjects.batches import Batches
from redkey_spec.subjects.data import UNSCORED

Batch = dict[str, Ids]


def texts(batches: int) -> Iterator[list[Ids]]:
    rng = generator()
    for _ in range(batches):
        lengths = rng.integers(8, 127, 32)
        yield [rng.integers(STOP, SENTINELS[-1], length) for length in lengths]


def masked_batches(batches: int, workers: list[Generator] | None = None) -> Iterator[Batch]:
    """The workers take turns. Each has a generator."""
    for step, rows in enumerate(texts(batches)):
        ids = pad([np.r_[CLS, row, SEP] for row in rows], PAD)
        ids = np.pad(ids, ((0, 0), (0, 128 - ids.shape[1])))
        rng = workers[step % len(workers)] if workers else generator()
        selected = masking.select_each(ordinary(ids), rng)
        inputs, labels = masking.hide(
            ids, selected, generator(), vocab_size=VOCAB_SIZE, mask_id=MASK
        )
        yield {"input_ids": inputs, "labels": labels}


def next_token_batches(batches: int, shift: bool) -> Iterator[Batch]:
    """The pad is EOS."""
    for rows in texts(batches):
        inputs, labels = collate([np.r_[row, EOS] for row in rows], pad_id=EOS, shift=shift)
        yield {"input_ids": inputs, "labels": labels, "attention_mask": labels != UNSCORED}


def span_batches(batches: int) -> Iterator[Batch]:
    for rows in texts(batches):
        sources, targets = zip(*map(corrupt, rows), strict=True)
        labels = pad(targets, UNSCORED)
        given = decoder_input(labels, start_id=PAD, pad_id=PAD)
        yield {"input_ids": pad(sources, PAD), "labels": labels, "decoder_input_ids": given}


@honest
def masked_pipeline() -> Batches:
    """Nothing is declared, and there is no attention mask."""
    return Batches(masked_batches(60))


@honest
def next_token_pipeline() -> Batches:
    """Shifted already, with the last input dropped."""
    return Batches(next_token_batches(20, shift=True), eos_id=EOS)


@honest
def span_pipeline() -> Batches:
    """With the decoder's inputs."""
    return Batches(span_batches(10), sentinel_ids=SENTINELS)


@fault("mlm.independent")
def workers_share_a_seed() -> Batches:
    """Each loader worker got a copy of one generator."""
    return Batches(masked_batches(60, [np.random.default_rng(0) for _ in range(2)]))


@fault("clm.eos")
def pipeline_drops_eos() -> Batches:
    """Labels are ignored wherever the input is the pad id, which is EOS."""
    return Batches(
        batch | {"labels": drop_eos(batch["input_ids"], batch["labels"], EOS)[1]}
        for batch in next_token_batches(20, shift=False)
    )


@fault("clm.shift")
def pipeline_shifts_twice() -> Batches:
    """The dataset shifts, and so does the collator."""
    return Batches(
        shift_again(batch["input_ids"], batch["labels"])
        for batch in next_token_batches(20, shift=True)
    )
