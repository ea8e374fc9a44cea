"""BERT's next-sentence prediction: two pieces of text, and whether the second follows.

The released code gathers a document's sentences until they fill a pair, and cuts them at a random
sentence into a and b. Half of the time, and always if there is only one sentence, b is replaced by
text from another document. The longer half then loses tokens at either end until the pair fits.

The rules take a corpus in which every token is unique, so that each half can be traced.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.relations import Clauses, Share
from redkey_spec.tokens import matches

_PAPER = "BERT, section 3.1"
_CODE = "BERT's create_pretraining_data.py"


class Half(NamedTuple):
    """An unbroken run of a document's tokens."""

    document: int
    start: int
    stop: int


def halves(
    ids: list[int], places: Mapping[int, tuple[int, int]], cls_id: int, sep_id: int
) -> list[Half]:
    """The a and b of [CLS] a [SEP] b [SEP], or nothing. `places` has each document and offset."""
    inner, found = ids[1:-1], []
    if ids[:1] + ids[-1:] != [cls_id, sep_id] or sep_id not in inner:
        return []
    middle = inner.index(sep_id)
    for words in inner[:middle], inner[middle + 1 :]:
        if not words or words[0] not in places:
            return []
        document, start = places[words[0]]
        if any(places.get(word) != (document, at) for at, word in enumerate(words, start)):
            return []
        found.append(Half(document, start, start + len(words)))
    return found


def follows(first: Half, second: Half, max_length: int) -> bool:
    """Text may be missing between them only if the pair, or a half, had to be truncated."""
    gap, room = second.start - first.stop, max_length - 3  # beside CLS and two SEPs
    lengths = first.stop - first.start, second.stop - second.start
    truncated = sum(lengths) >= room or max(lengths) >= room // 2
    return first.document == second.document and (gap == 0 or (gap > 0 and truncated))


@claim("nsp.layout", source="BERT, section 3 and figure 2")
def layout(
    ids: list[int], halves: Sequence[Half], cls_id: int, sep_id: int, max_length: int
) -> Clauses:
    """A pair is [CLS] a [SEP] b [SEP], each half an unbroken run of text, also after truncation."""
    yield f"A pair must fit in max_length, and this has {len(ids)} tokens", len(ids) <= max_length
    yield f"A pair must be {cls_id}, a run of text, {sep_id}, another, {sep_id}", len(halves) == 2


@claim("nsp.segments", source=_CODE, rests_on=["nsp.layout"], despite=["nsp.layout"])
def segments(ids: list[int], segments: list[int], sep_id: int) -> Clauses:
    """Segment 0 runs through the first SEP, and segment 1 through the second."""
    first = ids.index(sep_id, 1) + 1
    due = [0] * first + [1] * (len(ids) - first)
    yield f"The segments must be {first} zeros, and then ones", matches(segments, due)


@claim("nsp.positives", source=_PAPER, rests_on=["nsp.layout"], despite=["nsp.layout"])
def positives(a: Half, b: Half, max_length: int) -> Clauses:
    """Where the label says so, the second half really follows the first."""
    yield "With the label of a true continuation, b must follow a", follows(a, b, max_length)


@claim(
    "nsp.negatives",
    source=f"{_PAPER}; ALBERT, section 3.1",
    rests_on=["nsp.positives"],
    despite=["nsp.layout", "nsp.positives"],
)
def negatives(a: Half, b: Half, max_length: int, swapped: bool) -> Clauses:
    """Otherwise it comes from another document, or, for sentence order, precedes the first."""
    if swapped:
        yield "With the label of swapped halves, a must follow b", follows(b, a, max_length)
    else:
        yield "With the label of a random b, the documents must differ", a.document != b.document


@claim(
    "nsp.balance",
    source=_PAPER,
    rests_on=["nsp.negatives"],
    despite=["nsp.layout", "nsp.positives", "nsp.negatives"],
    variants={
        "forced_negatives": "A chunk of one sentence always makes a negative, as in the released "
        "code, so short documents give more than half."
    },
)
def balance(labels: Sequence[int], is_next: int) -> Share:
    """Half of the pairs are true continuations.

    That is, of the pairs whose a does not end its document: nothing could follow it there.
    """
    return Share("negatives", np.not_equal(labels, is_next), 0.5, 0.5)
