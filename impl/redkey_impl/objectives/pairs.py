"""BERT's next-sentence prediction, as in the released `create_pretraining_data.py`."""

from collections.abc import Iterator, Sequence
from itertools import chain

from numpy.random import Generator

Document = Sequence[list[int]]  # sentences
Pair = tuple[list[int], list[int], int]  # ids, segments, label
IS_NEXT, NOT_NEXT = 0, 1
SHORT_SHARE = 0.1  # of the documents, whose pairs aim at a random length below the limit


def sentence_pairs(
    documents: Sequence[Document], rng: Generator, *, cls_id: int, sep_id: int, max_length: int
) -> Iterator[Pair]:
    """Cut each document into chunks, and replace the second part of every other chunk or so.

    A chunk of one sentence has no second part, so short documents give more than half negatives.
    """
    if len(documents) < 2:
        raise ValueError("A negative pair needs a second document.")
    room = max_length - 3
    for index, document in enumerate(documents):
        start, aim = 0, room if rng.random() >= SHORT_SHARE else int(rng.integers(2, room + 1))
        while start < len(document):
            chunk = _fill(document[start:], aim)
            cut = int(rng.integers(1, max(len(chunk), 2)))
            first, rest, label = list(chain(*chunk[:cut])), chunk[cut:], IS_NEXT
            if not rest or rng.random() < 0.5:
                other = documents[(index + int(rng.integers(1, len(documents)))) % len(documents)]
                offset = int(rng.integers(len(other)))
                rest, label = _fill(other[offset:], aim - len(first)), NOT_NEXT
            start += len(chunk) if label == IS_NEXT else cut
            first, second = _truncate(first, list(chain(*rest)), room, rng)
            segments = [0] * (len(first) + 2) + [1] * (len(second) + 1)
            yield [cls_id, *first, sep_id, *second, sep_id], segments, label


def _fill(sentences: Document, room: int) -> Document:
    """The fewest leading sentences that fill the room, and at least one."""
    for count, sentence in enumerate(sentences, 1):
        if (room := room - len(sentence)) <= 0:
            return sentences[:count]
    return sentences


def _truncate(
    first: list[int], second: list[int], room: int, rng: Generator
) -> tuple[list[int], list[int]]:
    """Shorten the longer half, from either end, until both fit."""
    for from_front in rng.random(max(len(first) + len(second) - room, 0)) < 0.5:
        max(second, first, key=len).pop(0 if from_front else -1)
    return first, second
