"""The public strategies draw only valid input, and reach its corners."""

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import redkey
from redkey.strategies import chunks, ids, padded_batches

FEW = settings(max_examples=15)
FACTS = {"vocab_size": 9, "max_length": 6, "pad_id": 0, "special_ids": [4]}


def decoder(**keywords):
    return redkey.Decoder(lambda ids, keep: None, **FACTS | keywords)


def some(strategy, condition):
    return find(strategy, condition, settings=settings(phases=[Phase.generate]))


@pytest.mark.parametrize(
    "subject",
    [
        decoder(),
        redkey.Learner(decoder(), shifts=True, train=lambda ids, labels: None),
        redkey.PairSampler(lambda _: [], cls_id=0, sep_id=4, vocab_size=9, max_length=8),
        redkey.Batches([], vocab_size=9, mask_id=0, sentinel_ids=[4]),
        redkey.Loss(lambda logits, labels: 0, shifts=True, vocab_size=9, special_ids=[0, 4]),
    ],
)
@FEW
@given(data=st.data())
def test_ids_are_ordinary_and_within_the_limits(subject, data):
    drawn = data.draw(ids(subject, rows=2, min_length=3, max_length=6))
    assert (drawn.dtype, len(drawn)) == (np.int64, 2)
    assert 3 <= drawn.shape[1] <= 6
    assert set(drawn.flat) <= {1, 2, 3, 5, 6, 7, 8}


def test_the_subject_s_limit_is_reached_and_never_passed():
    assert some(ids(decoder(), max_length=99), lambda drawn: drawn.shape[1] >= 6).shape[1] == 6
    long = ids(decoder(max_length=4096), min_length=4096)
    assert len(set(some(long, lambda _: True)[0, -500:])) == 7


@pytest.mark.parametrize("side", ["right", "left", "both"])
def test_padding_is_on_the_declared_sides(side):
    seen = set()

    @settings(max_examples=30)
    @given(padded_batches(decoder(padding=side)))
    def record(batch):
        assert ((batch.ids != 0) == batch.keep).all()
        seen.update((row[0], row[-1]) for row in batch.keep.tolist())

    record()
    right, left = {(True, False)}, {(False, True)}
    assert seen - {(True, True)} == {"right": right, "left": left, "both": right | left}[side]


@FEW
@given(padded_batches(redkey.Decoder(lambda ids: None, **FACTS)))
def test_no_padding_for_a_subject_that_cannot_be_told_of_it(batch):
    assert batch.keep.all()


PAIRED = redkey.EncoderDecoder(lambda s, t, source_keep, keep: None, padding="left", **FACTS)


@FEW
@given(padded_batches(PAIRED))
def test_a_source_is_padded_on_the_declared_side_and_a_target_on_the_right(batch):
    assert len(batch.source) == len(batch.ids)
    assert batch.source_keep[:, -1].all()
    assert batch.keep[:, 0].all()


@FEW
@given(data=st.data())
def test_rows_end_as_data_subjects_expect(data):
    masker = redkey.Masker(lambda ids: None, mask_id=3, cls_id=1, sep_id=2, **FACTS)
    batch = data.draw(padded_batches(masker))
    for row, keep in zip(batch.ids, batch.keep, strict=True):
        first, *words, last = row[keep]
        assert (first, last, min(words) > 4) == (1, 2, True)
    denoiser = redkey.Denoiser(lambda ids: None, vocab_size=9, max_length=8, mask_id=3, eos_id=2)
    assert data.draw(ids(denoiser))[-1].tolist() == 2


@FEW
@given(chunks(decoder(), min_length=6))
def test_chunks_join_into_one_batch(drawn):
    assert np.hstack(drawn).shape[1] == 6
    assert all(chunk.size for chunk in drawn)


def test_chunks_may_be_one_or_many():
    for count in (1, 3):
        assert some(chunks(decoder(), min_length=4), lambda drawn, n=count: len(drawn) == n)


@pytest.mark.parametrize(
    ("subject", "limits", "words"),
    [
        (redkey.Batches([]), {}, "vocab_size"),
        (decoder(), {"min_length": 7}, "at least 7 and at most 6"),
        (decoder(), {"rows": 0}, "rows"),
    ],
)
def test_what_cannot_be_drawn_is_refused(subject, limits, words):
    with pytest.raises(redkey.UsageError, match=words):
        ids(subject, **limits)


def test_a_padded_batch_shrinks_to_one_row():
    smallest = find(padded_batches(decoder()), lambda batch: not batch.keep.all())
    assert smallest.ids.shape == (1, 2)
