"""Sentence pairs."""

from collections.abc import Callable, Iterator
from itertools import pairwise, permutations
from typing import Any

from redkey_impl.objectives.pairs import IS_NEXT, NOT_NEXT, Document, Pair
from redkey_properties.reference.objectives import (
    CLS,
    PAIR_LENGTH,
    SEP,
    generator,
    pair_sampler,
    sample,
)
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.subjects.data import PairSampler

Sentence = list[int]
_HALF = (PAIR_LENGTH - 3) // 2


def _then(change: Callable[[list[int], list[int], int], Pair], **facts: Any) -> PairSampler:
    return pair_sampler(lambda documents: [change(*pair) for pair in sample(documents)], **facts)


def _joined(a: Sentence, b: Sentence, label: int) -> Pair:
    a, b = a[:_HALF], b[:_HALF]
    return [CLS, *a, SEP, *b, SEP], [0] * (len(a) + 2) + [1] * (len(b) + 1), label


def _of_sentences(
    negative: Callable[[Sentence, Sentence, list[Document]], tuple[Sentence, Sentence]],
    share: float = 0.5,
    **facts: Any,
) -> PairSampler:
    """Pairs of single sentences. `negative(a, b, other documents)` spoils a share of them."""

    def pairs(documents: list[Document]) -> Iterator[Pair]:
        rng = generator()
        for index, document in enumerate(documents):
            for a, b in pairwise(document):
                label = NOT_NEXT if rng.random() < share else IS_NEXT
                if label == NOT_NEXT:
                    a, b = negative(a, b, documents[:index] + documents[index + 1 :] or documents)
                yield _joined(a, b, label)

    return pair_sampler(pairs, **facts)


def _foreign(a: Sentence, b: Sentence, others: list[Document]) -> tuple[Sentence, Sentence]:
    return a, others[b[0] % len(others)][0]


@honest
def pairs_with_1_for_next() -> PairSampler:
    """The other polarity, declared, and padded rows."""

    def flip(ids: list[int], segments: list[int], label: int) -> Pair:
        padding = [0] * (PAIR_LENGTH - len(ids))
        return ids + padding, segments + padding, 1 - label

    return _then(flip, is_next=1, pad_id=0)


@honest
def pairs_of_single_sentences() -> PairSampler:
    """Each half is one sentence, truncated on its own."""
    return _of_sentences(_foreign)


@honest
def sentence_order_pairs() -> PairSampler:
    """ALBERT's negatives: the same two halves, swapped."""
    return _of_sentences(lambda a, b, others: (b, a), negatives="swapped", lone_document=True)


@fault("nsp.layout")
def pair_truncated_after_joining() -> PairSampler:
    """A full pair loses its last SEP."""
    cut = PAIR_LENGTH - 1
    return _then(lambda ids, segments, label: (ids[:cut], segments[:cut], label))


@fault("nsp.segments")
def first_separator_in_segment_1() -> PairSampler:
    """The second segment starts one token early."""
    return _then(lambda ids, segments, label: (ids, [*segments[1:], 1], label))


@fault("nsp.positives")
def pair_labels_flipped() -> PairSampler:
    """1 marks a continuation, though 0 is declared."""
    return _then(lambda ids, segments, label: (ids, segments, 1 - label))


@fault("nsp.negatives")
def negatives_fall_back_on_own_document() -> PairSampler:
    """With a single document, the random half comes from that document."""
    return _of_sentences(_foreign, lone_document=True)


@fault("nsp.negatives")
def foreign_text_labelled_swapped() -> PairSampler:
    """Sentence-order data whose negatives come from another document."""
    return _of_sentences(_foreign, negatives="swapped")


@fault("nsp.balance")
def two_thirds_negatives() -> PairSampler:
    """The coin is not fair."""
    return _of_sentences(_foreign, share=2 / 3)


@fault("nsp.balance")
def last_sentences_flood_the_pairs() -> PairSampler:
    """Each document's last sentence is paired with a sentence of every other document."""

    def flood(documents: list[Document]) -> Iterator[Pair]:
        yield from sample(documents)
        for one, other in permutations(documents, 2):
            yield _joined(one[-1], other[0], NOT_NEXT)

    return pair_sampler(flood)


@fault("nsp.balance")
def only_negatives_of_long_sentences() -> PairSampler:
    """Pairs of short sentences are dropped, and every other is a negative."""
    return pair_sampler(
        lambda documents: [
            _joined(sentence, other[0], NOT_NEXT)
            for one, other in pairwise(documents)
            for sentence in one[:3]
            if len(sentence) > 1
        ]
    )
