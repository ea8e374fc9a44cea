"""The batches of reference pipelines, on the toy vocabulary, as subjects."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from redkey_impl.objectives import Ids, masking
from redkey_impl.objectives.next_token import decoder_input, pad
from redkey_impl.objectives.packing import flatten
from redkey_properties.reference.objectives import (
    CLS,
    EOS,
    MASK,
    PAD,
    SENTINELS,
    SEP,
    STOP,
    VOCAB_SIZE,
    corrupt,
    generator,
    ordinary,
)
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.batches import Batches
from redkey_spec.facts import UNSCORED

BatchDict = dict[str, Ids]
Chat = tuple[Ids, Ids]  # the tokens, and labels that are not shifted
Preference = tuple[Ids, Ids, Ids]  # a prompt, the chosen reply and the rejected one

# A turn is TURN, its role, NEWLINE, its words, EOS and NEWLINE, as in ChatML.
TURN, NEWLINE, SYSTEM, USER, ASSISTANT, TOOL, _FIRST_WORD = range(STOP + 1, STOP + 8)
REPLY = [TURN, ASSISTANT, NEWLINE], [EOS]
_TURNS = (
    (USER, ASSISTANT),
    (SYSTEM, USER, ASSISTANT),
    (USER, ASSISTANT, USER, ASSISTANT),
    (SYSTEM, USER, ASSISTANT, TOOL, ASSISTANT),
)


def reference_batches() -> list[Subject]:
    chats = partial(packed_chats, 10)
    return [
        Batches(chats, name="reference packed chats", reply=REPLY, bos_id=CLS, eos_id=EOS),
        Batches(partial(windows, 10), name="reference windows", shifts=True, eos_id=EOS),
        Batches(partial(pair_batches, 10), name="reference source and target pairs"),
        Batches(partial(span_batches, 10), name="reference spans", sentinel_ids=SENTINELS),
        Batches(partial(masked_batches, 20), name="reference masked batches"),
        Batches(partial(preference_batches, 10), name="reference preferences", reply=REPLY),
    ]


def texts(batches: int) -> Iterator[list[Ids]]:
    rng = generator()
    for _ in range(batches):
        lengths = rng.integers(8, 127, 32)
        yield [rng.integers(STOP, SENTINELS[-1], length) for length in lengths]


def masked_batches(batches: int, workers: list[Generator] | None = None) -> Iterator[BatchDict]:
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


def windows(batches: int, start: Sequence[int] = ()) -> Iterator[BatchDict]:
    """GPT-2's: documents are joined, and rows are cut from anywhere. Each opens with `start`."""
    rng = generator()
    for rows in texts(batches):
        corpus = np.concatenate([np.array([*start, *row, EOS]) for row in rows])
        cut = corpus[rng.integers(len(corpus) - 64, size=(16, 1)) + np.arange(65)]  # [B,T+1]
        yield {"input_ids": cut[:, :-1], "labels": cut[:, 1:]}


def pair_batches(batches: int) -> Iterator[BatchDict]:
    """T5's: both sides end in EOS, and the pad starts the decoder."""
    for sources, targets in zip(texts(batches), texts(batches), strict=True):
        inputs = pad([np.r_[row, EOS] for row in sources], PAD)
        labels = pad([np.r_[row[: len(row) // 3], EOS] for row in targets], UNSCORED)
        yield {
            "input_ids": inputs,
            "attention_mask": inputs != PAD,
            "labels": labels,
            "decoder_input_ids": decoder_input(labels, start_id=PAD, pad_id=PAD),
        }


def span_batches(batches: int) -> Iterator[BatchDict]:
    for rows in texts(batches):
        sources, targets = zip(*map(corrupt, rows), strict=True)
        labels = pad(targets, UNSCORED)
        given = decoder_input(labels, start_id=PAD, pad_id=PAD)
        yield {"input_ids": pad(sources, PAD), "labels": labels, "decoder_input_ids": given}


def chat(rng: Generator, scored: Sequence[int] = (ASSISTANT,)) -> Chat:
    """The words and the EOS of the `scored` roles have labels."""
    ids, labels = [CLS], [UNSCORED]
    for role in _TURNS[rng.integers(len(_TURNS))]:
        said = [*rng.integers(_FIRST_WORD, VOCAB_SIZE, rng.integers(1, 24)).tolist(), EOS]
        ids += [TURN, role, NEWLINE, *said, NEWLINE]
        labels += [UNSCORED] * 3 + (said if role in scored else [UNSCORED] * len(said)) + [UNSCORED]
    return np.array(ids), np.array(labels)


def chats(batches: int, scored: Sequence[int] = (ASSISTANT,)) -> Iterator[list[Chat]]:
    rng = generator()
    for _ in range(batches):
        yield [chat(rng, scored) for _ in range(16)]


def packed(rows: Sequence[Chat]) -> BatchDict:
    return flatten([ids for ids, _ in rows], [labels for _, labels in rows])


def packed_chats(batches: int) -> Iterator[BatchDict]:
    return map(packed, chats(batches))


def preferences(batches: int, pairs: int = 8) -> Iterator[list[Preference]]:
    """Each prompt is a conversation up to the opening of its last reply."""
    rng = generator()

    def reply() -> Ids:
        return np.append(rng.integers(_FIRST_WORD, VOCAB_SIZE, rng.integers(2, 24)), EOS)

    for _ in range(batches):
        texts = (chat(rng)[0] for _ in range(pairs))
        prompts = (ids[: np.flatnonzero(ids == TURN)[-1] + len(REPLY[0])] for ids in texts)
        yield [(prompt, reply(), reply()) for prompt in prompts]


def stacked(pairs: Sequence[Preference]) -> list[Chat]:
    """The chosen rows, and then the rejected ones."""
    rows = [(prompt, replies[side]) for side in (0, 1) for prompt, *replies in pairs]
    return [(np.r_[ids, reply], np.r_[np.full(len(ids), UNSCORED), reply]) for ids, reply in rows]


def with_completion_mask(rows: Sequence[Chat], left: bool = False, pad_id: int = PAD) -> BatchDict:
    return {
        "input_ids": pad([ids for ids, _ in rows], pad_id, left),
        "attention_mask": pad([np.ones_like(ids) for ids, _ in rows], 0, left),
        "completion_mask": pad([labels != UNSCORED for _, labels in rows], 0, left),
    }


def preference_batches(batches: int) -> Iterator[BatchDict]:
    """As TRL's DPO collator makes them."""
    return (with_completion_mask(stacked(pairs)) for pairs in preferences(batches))
