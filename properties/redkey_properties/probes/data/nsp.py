"""Sentence pairs. Every token of the corpus is unique, so each half can be traced to its place."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, inconclusive, variant
from redkey_properties.engine.registry import probe
from redkey_properties.engine.statistics import Share, judge
from redkey_properties.probes.data.exact import Experiment
from redkey_properties.probes.data.returned import (
    brief,
    excerpt,
    first_difference,
    malformed,
    parts,
    whole_numbers,
)
from redkey_spec.claims import nsp
from redkey_spec.subjects.data import PairSampler

_SMALLEST_VOCABULARY = 200
Places = dict[int, tuple[int, int, int]]  # each token's document, offset, and sentences left


class Corpus(NamedTuple):
    sentence: int  # the most tokens in one
    document: int  # the most tokens in one
    documents: int = 16  # the released code tries 10 times for another: with few, it would miss


class Half(NamedTuple):
    document: int
    start: int
    stop: int
    sentences: int
    sentences_left: int  # in its document, after its own last


class Pair(NamedTuple):
    ids: list[int]
    segments: list[int]
    label: int
    halves: tuple[Half, ...]  # none, if the layout is broken

    def breach(self, message: str, column: int | None = None, note: str = "") -> Finding:
        shown = excerpt({"ids": self.ids, "segments": self.segments}, column)
        traced = " ".join(
            f"Half {name} is tokens {half.start} to {half.stop - 1} of document {half.document}."
            for name, half in zip("ab", self.halves, strict=False)
        )
        return failed(message, shown, notes=[traced, note])


@dataclass(frozen=True)
class Sampled:
    corpus: Corpus
    pairs: list[Pair]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.pairs), max((len(pair.ids) for pair in self.pairs), default=0)

    @property
    def traits(self) -> set[str]:
        return set()


def _sample(context: ProbeContext[PairSampler], corpus: Corpus) -> Sampled:
    rng, vocabulary = context.rng, context.ordinary_ids
    size = min(corpus.document, len(vocabulary) // corpus.documents)
    documents = []
    places: Places = {}
    for index, tokens in enumerate(rng.choice(vocabulary, (corpus.documents, size), replace=False)):
        words = tokens[: rng.integers(size // 2, size) + 1].tolist()
        ends = rng.integers(1, corpus.sentence + 1, size).cumsum()
        cuts = [0, *ends[ends < len(words)].tolist(), len(words)]
        documents.append([words[start:stop] for start, stop in itertools.pairwise(cuts)])
        left = len(cuts) - 1 - np.searchsorted(cuts, np.arange(len(words)), side="right")
        places |= {word: (index, at, left[at]) for at, word in enumerate(words)}
    returned = context.call("pairs", documents)
    if not isinstance(returned, Sequence):
        malformed(f"It should give (ids, segments, label) for each pair, not {brief(returned)}.")
    pairs = [_trace(context.subject, item, places) for item in returned]
    return Sampled(corpus._replace(document=size), pairs)


def _trace(subject: PairSampler, item: Any, places: Places) -> Pair:
    ids, segments, label = parts(item, "ids", "segments", "label")
    ids, segments = whole_numbers(ids, "ids", 1), whole_numbers(segments, "segments", 1)
    label = int(whole_numbers(int(label) if isinstance(label, bool) else label, "label", 0))
    if label not in (0, 1):
        malformed(f"The label should be 0 or 1, not {label}.")
    tokens = ids.tolist()
    while tokens and tokens[-1] == subject.pad_id != subject.sep_id:
        tokens.pop()
    pair = Pair(
        tokens, segments[: len(tokens) + max(len(segments) - len(ids), 0)].tolist(), label, ()
    )
    if tokens[:1] + tokens[-1:] != [subject.cls_id, subject.sep_id]:
        return pair
    inner = tokens[1:-1]
    middle = inner.index(subject.sep_id) if subject.sep_id in inner else 0
    halves = []
    for words in inner[:middle], inner[middle + 1 :]:
        traced = [places.get(word, (-1, -1, 0)) for word in words] or [(-1, -1, 0)]
        document, start, _ = traced[0]
        run = [(document, at) for at in range(start, start + len(traced))]
        if document < 0 or [place[:2] for place in traced] != run:
            return pair
        left = traced[-1][2]
        halves.append(Half(document, start, start + len(words), traced[0][2] - left + 1, left))
    return pair._replace(halves=tuple(halves))


def _survey(context: ProbeContext[PairSampler]) -> list[Corpus]:
    limit = min(context.subject.max_length, 512)
    sizes = (2, 4), (4, 4 * limit), (limit // 2, 3 * limit), (2 * limit, 4 * limit)
    mixed = [Corpus(*size) for size in sizes] * context.effort(1, 4, 20)
    return mixed + [Corpus(1, min(3 * limit, 100))] * context.effort(15, 50, 400)


def _corpora(_: PairSampler, longest: int) -> st.SearchStrategy[Corpus]:
    sizes = st.tuples(st.integers(1, longest + 1), st.integers(2, longest + 2))
    return sizes.map(lambda drawn: Corpus(*drawn))


SAMPLING = Experiment[Corpus, Sampled](_sample, _survey, _corpora)


def _traceable(subject: PairSampler) -> str:
    enough = subject.vocab_size - len(subject.reserved_ids) >= _SMALLEST_VOCABULARY
    return "" if enough else f"Tracing needs {_SMALLEST_VOCABULARY} ordinary ids: raise vocab_size."


def _pairs(context: ProbeContext[PairSampler]) -> list[Pair]:
    return [pair for sampled in SAMPLING.sample(context) for pair in sampled.pairs]


def _hold(context: ProbeContext[PairSampler], rule: Callable[[Pair], Finding | None]) -> Finding:
    def shortest_breach(sampled: Sampled) -> Finding | None:
        pairs = sorted(sampled.pairs, key=lambda pair: len(pair.ids))
        return next(filter(None, map(rule, pairs)), None)

    if not any(sampled.pairs for sampled in SAMPLING.sample(context)):
        return failed("It made no pair at all.")
    if context.known_to_fail(nsp.layout) and not any(pair.halves for pair in _pairs(context)):
        return inconclusive("No pair can be traced to the text.")
    return SAMPLING.hold(context, shortest_breach)


@probe(nsp.layout, PairSampler, needs=_traceable)
def layout(context: ProbeContext[PairSampler]) -> Finding:
    subject = context.subject

    def rule(pair: Pair) -> Finding | None:
        if len(pair.ids) > subject.max_length:
            return pair.breach(f"A pair has {len(pair.ids)} tokens, more than max_length.")
        if pair.halves:
            return None
        wanted = f"{subject.cls_id}, a run of text, {subject.sep_id}, another, {subject.sep_id}"
        return pair.breach(f"This pair is not {wanted}.", max(len(pair.ids) - 1, 0))

    return _hold(context, rule)


@probe(nsp.segments, PairSampler, needs=_traceable)
def segments(context: ProbeContext[PairSampler]) -> Finding:
    def rule(pair: Pair) -> Finding | None:
        if not pair.halves:  # a broken layout is another claim's to find
            return None
        first = pair.ids.index(context.subject.sep_id, 1) + 1
        column = first_difference(pair.segments, [0] * first + [1] * (len(pair.ids) - first))
        if column is None:
            return None
        return pair.breach(f"The segments should be {first} zeros, and then ones.", column)

    return _hold(context, rule)


def _follows(first: Half, second: Half, subject: PairSampler) -> bool:
    """Text may be missing between them only if the pair, or a half, had to be truncated."""
    gap, room = second.start - first.stop, subject.max_length - 3
    lengths = first.stop - first.start, second.stop - second.start
    truncated = sum(lengths) >= room or max(lengths) >= room // 2
    return first.document == second.document and (gap == 0 or (gap > 0 and truncated))


def _is_next(context: ProbeContext[PairSampler]) -> int:
    """The declared label of a true continuation, unless every one of them has the other."""
    subject = context.subject
    traced = [pair for pair in _pairs(context) if pair.halves]
    labels = {pair.label for pair in traced if _follows(pair.halves[0], pair.halves[1], subject)}
    return 1 - subject.is_next if labels == {1 - subject.is_next} else subject.is_next


@probe(nsp.positives, PairSampler, needs=_traceable)
def positives(context: ProbeContext[PairSampler]) -> Finding:
    subject, found = context.subject, _is_next(context)
    advice = f"True continuations have the other label. Meant? Declare is_next={found}."
    note = advice if found != subject.is_next else ""

    def rule(pair: Pair) -> Finding | None:
        if pair.label != subject.is_next or not pair.halves:
            return None
        if _follows(pair.halves[0], pair.halves[1], subject):
            return None
        return pair.breach(f"The label is {pair.label}, but b does not follow a.", None, note)

    return _hold(context, rule)


@probe(nsp.negatives, PairSampler, needs=_traceable)
def negatives(context: ProbeContext[PairSampler]) -> Finding:
    subject = context.subject
    is_next = _is_next(context) if context.known_to_fail(nsp.positives) else subject.is_next

    def rule(pair: Pair) -> Finding | None:
        if pair.label == is_next or not pair.halves:
            return None
        first, second = pair.halves
        if subject.negatives == "swapped" and not _follows(second, first, subject):
            return pair.breach("The label says that the halves are swapped, but they are not.")
        if subject.negatives == "random" and first.document == second.document:
            return pair.breach("The label says random, but both halves are from one document.")
        return None

    finding = _hold(context, rule)
    if not finding.verdict.held or not subject.lone_document:
        return finding
    lone = _sample(context, Corpus(2, 4 * subject.max_length, documents=1))
    return next(filter(None, map(rule, lone.pairs)), finding)


@probe(nsp.balance, PairSampler, needs=_traceable)
def balance(context: ProbeContext[PairSampler]) -> Finding:
    is_next = _is_next(context) if context.known_to_fail(nsp.positives) else context.subject.is_next

    def negatives(name: str, pairs: list[Pair], least: float, most: float) -> Share:
        return Share(name, sum(pair.label != is_next for pair in pairs), len(pairs), least, most)

    def at_end(pair: Pair) -> bool:
        """Nothing can follow a document's last sentence."""
        return context.subject.negatives == "random" and not pair.halves[0].sentences_left

    # A sentence of one token never fills a chunk alone, which would force a negative.
    plain = [sampled for sampled in SAMPLING.sample(context) if sampled.corpus.sentence == 1]
    pairs = [pair for sampled in plain for pair in sampled.pairs]
    if not all(pair.halves for pair in _pairs(context)):
        # The forced ones can't be told from the rest, but they are never the greater part.
        return judge([negatives("negatives", pairs, 0.5, 0.75)], needed=0.2)
    free, forced = [p for p in pairs if not at_end(p)], sum(map(at_end, pairs))

    # A pass over a document ends once, and a document has over half of the most tokens. The rest
    # of the factor 3 is for the tokens that truncation drops.
    used = sum(h.stop - h.start for p in free for h in p.halves[: 1 + (p.label == is_next)])
    most_ends = min(3 / plain[0].corpus.document, 1)
    others = [p for s in SAMPLING.sample(context) if s.corpus.sentence > 1 for p in s.pairs]
    others = [pair for pair in others if not at_end(pair)]
    unforced = [pair for pair in others if pair.halves[0].sentences > 1]
    details = [
        Share("tokens used that force a negative", forced, forced + used, 0, most_ends),
        # Truncation depends on the label, so these two show only a gross imbalance.
        negatives("negatives after several sentences", unforced, 0.3, 0.7),
        negatives("negatives among longer sentences", others, 0.3, 0.95),
    ]
    finding = judge([negatives("negatives", free, 0.5, 0.5)], details, needed=0.2)
    if finding.verdict.held and forced:
        overall = sum(pair.label != is_next for pair in pairs) / len(pairs)
        message = f"{finding.message} With the forced ones it was {overall:.0%}."
        return variant("forced_negatives", message, *finding.evidence)
    return finding
