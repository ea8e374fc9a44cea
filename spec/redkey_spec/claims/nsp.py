"""BERT's next-sentence prediction: two pieces of text, and whether the second follows.

The released code gathers a document's sentences until they fill a pair, and cuts them at a random
sentence into a and b. Half of the time, and always if there is only one sentence, b is replaced by
text from another document. The longer half then loses tokens at either end until the pair fits.

The rules take a corpus in which every token is unique, so that each half can be traced.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from redkey_spec.claim import claim
from redkey_spec.errors import brief
from redkey_spec.relations import Exact, Share
from redkey_spec.tokens import matches, parts

_PAPER = "BERT, section 3.1"
_CODE = "BERT's create_pretraining_data.py"


class Half(NamedTuple):
    """An unbroken run of a document's tokens."""

    document: int
    start: int
    stop: int


class SentencePair(NamedTuple):
    """Without its padding, and traced to the corpus."""

    ids: list[int]
    segments: list[int]
    label: int
    halves: list[Half]  # none, if the layout is broken
    sentences: int = 0  # in the first half
    ends_document: bool = False  # whether the first half does

    def must(self, holds: Any, complaint: str) -> Exact:
        """The relation, with this pair to show."""
        if holds is True:  # as it does of thousands, so the words are not put together
            return Exact(True)
        for name, (document, start, stop) in zip("ab", self.halves, strict=False):
            complaint += f". Half {name} is tokens {start} to {stop - 1} of document {document}"
        return Exact(holds, complaint, {"ids": self.ids, "segments": self.segments})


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
        if [*map(places.get, words)] != [(document, start + at) for at in range(len(words))]:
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
def layout(pair: SentencePair, cls_id: int, sep_id: int, max_length: int) -> Iterator[Exact]:
    """A pair is [CLS] a [SEP] b [SEP], each half an unbroken run of text, also after truncation."""
    size, due = len(pair.ids), f"{cls_id}, a run of text, {sep_id}, another, {sep_id}"
    yield pair.must(
        size <= max_length, f"A pair must fit in max_length, and this has {size} tokens"
    )
    yield pair.must(len(pair.halves) == 2, f"A pair must be {due}")


@layout.clause
def output(returned: Any) -> Iterator[Exact]:
    """Each pair is two rows of whole numbers, and a label."""
    complaint = f"It should give (ids, segments, label) for each pair, not {brief(returned)}"
    yield Exact(isinstance(returned, list), complaint)
    for pair in returned:
        yield from parts(pair, {"ids": 1, "segments": 1, "label": 0})
        label = int(pair[2])
        yield Exact(label in (0, 1), f"The label should be 0 or 1, not {label}")


@layout.clause
def some_pair(pairs: Sequence[SentencePair]) -> Exact:
    """One corpus may be too small for a pair, but not all."""
    return Exact(len(pairs) > 0, "It made no pair at all")


@claim("nsp.segments", source=_CODE, rests_on=["nsp.layout"], despite=["nsp.layout"])
def segments(pair: SentencePair, sep_id: int) -> Exact:
    """Segment 0 runs through the first SEP, and segment 1 through the second."""
    first = pair.ids.index(sep_id, 1) + 1
    due = [0] * first + [1] * (len(pair.ids) - first)
    right = pair.segments == due or matches(pair.segments, due)
    return pair.must(right, f"the segments must be {first} zeros, and then ones")


@claim("nsp.positives", source=_PAPER, rests_on=["nsp.layout"], despite=["nsp.layout"])
def positives(pair: SentencePair, max_length: int) -> Exact:
    """Where the label says so, the second half really follows the first."""
    a, b = pair.halves
    complaint = "With the label of a true continuation, b must follow a"
    return pair.must(follows(a, b, max_length), complaint)


@claim(
    "nsp.negatives",
    source=f"{_PAPER}; ALBERT, section 3.1",
    rests_on=["nsp.positives"],
    despite=["nsp.layout", "nsp.positives"],
)
def negatives(pair: SentencePair, max_length: int, swapped: bool) -> Exact:
    """Otherwise it comes from another document, or, for sentence order, precedes the first."""
    a, b = pair.halves
    if swapped:
        complaint = "With the label of swapped halves, a must follow b"
        return pair.must(follows(b, a, max_length), complaint)
    complaint = "With the label of a random b, the documents must differ"
    return pair.must(a.document != b.document, complaint)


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
def balance(
    plain: Sequence[SentencePair],
    others: Sequence[SentencePair],
    is_next: int,
    swapped: bool,
    document: int,
) -> Iterator[Share]:
    """Half of the pairs are true continuations.

    That is, of the pairs whose a does not end its document: nothing could follow it there. The
    `plain` ones are of sentences of one token, which never fill a chunk alone and so force no
    negative. Their documents have over half of `document` tokens.
    """

    def negatives(pairs: Sequence[SentencePair], least: float, most: float, of: str = "") -> Share:
        hits = [pair.label != is_next for pair in pairs]
        return Share(f"negatives {of}".strip(), hits, least, most, needed=None if of else 0.2)

    if not all(pair.halves for pair in (*plain, *others)):
        # The forced ones can't be told from the rest, but they are never the greater part.
        yield negatives(plain, 0.5, 0.75)
        return
    free, others = ([p for p in ps if swapped or not p.ends_document] for ps in (plain, others))
    yield negatives(free, 0.5, 0.5)
    # A pass over a document ends once. The rest of the factor 3 is for what truncation drops.
    forced = len(plain) - len(free)
    used = sum(h.stop - h.start for p in free for h in p.halves[: 1 + (p.label == is_next)])
    yield Share("tokens used that force a negative", forced, 0, min(3 / document, 1), forced + used)
    # Truncation depends on the label, so these two show only a gross imbalance.
    yield negatives([p for p in others if p.sentences > 1], 0.3, 0.7, "after several sentences")
    yield negatives(others, 0.3, 0.95, "among longer sentences")
