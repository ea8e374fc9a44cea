"""Sentence pairs. Every token of the corpus is unique, so each half can be traced to its place."""

import itertools
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hypothesis import strategies as st

from redkey_properties.data.returned import (
    brief,
    first_broken,
    malformed,
    parts,
    whole_numbers,
)
from redkey_properties.data.runner import DataRunner
from redkey_properties.engine.findings import Finding, failed, inconclusive, variant
from redkey_properties.engine.registry import probe
from redkey_properties.engine.statistics import BinomialTest, judge, pooled
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import PairSampler
from redkey_spec.claims import nsp
from redkey_spec.relations import Clauses

_SMALLEST_VOCABULARY = 200  # so that each document has a dozen tokens of its own


class Corpus(NamedTuple):
    sentence: int  # the most tokens in one
    document: int  # the most tokens in one
    documents: int = 16  # the released code tries 10 times for another: with few, it would miss


class Pair(NamedTuple):
    ids: list[int]
    segments: list[int]
    label: int
    halves: list[nsp.Half]  # none, if the layout is broken
    sentences: int  # in the first half
    ends_document: bool  # whether the first half does

    def failure(self, clauses: Clauses, note: str = "") -> Finding | None:
        if not (finding := first_broken(clauses, {"ids": self.ids, "segments": self.segments})):
            return None
        traced = " ".join(
            f"Half {name} is tokens {half.start} to {half.stop - 1} of document {half.document}."
            for name, half in zip("ab", self.halves, strict=False)
        )
        return finding.plus(note=traced).plus(note=note)


@dataclass(frozen=True)
class Sampled:
    corpus: Corpus
    pairs: list[Pair]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.pairs), max((len(pair.ids) for pair in self.pairs), default=0)

    @property
    def conditions(self) -> set[str]:
        return set()


def _sample(trial: Trial[PairSampler], corpus: Corpus) -> Sampled:
    rng, vocabulary = trial.rng, trial.ordinary_ids
    size = min(corpus.document, len(vocabulary) // corpus.documents)
    documents, all_cuts = [], []
    places: dict[int, tuple[int, int]] = {}
    for index, tokens in enumerate(rng.choice(vocabulary, (corpus.documents, size), replace=False)):
        words = tokens[: rng.integers(size // 2, size) + 1].tolist()
        ends = rng.integers(1, corpus.sentence + 1, size).cumsum()
        cuts = [0, *ends[ends < len(words)].tolist(), len(words)]
        documents.append([words[start:stop] for start, stop in itertools.pairwise(cuts)])
        all_cuts.append(cuts)
        places |= {word: (index, at) for at, word in enumerate(words)}
    returned = trial.call("pairs", documents)
    if not isinstance(returned, Sequence):
        malformed(f"It should give (ids, segments, label) for each pair, not {brief(returned)}.")
    pairs = [_trace(trial.subject, item, places, all_cuts) for item in returned]
    return Sampled(corpus._replace(document=size), pairs)


def _trace(
    subject: PairSampler, item: Any, places: dict[int, tuple[int, int]], cuts: list[list[int]]
) -> Pair:
    """`cuts` are the offsets at which each document's sentences start, and its end."""
    ids, segments, label = parts(item, "ids", "segments", "label")
    ids, segments = whole_numbers(ids, "ids", 1), whole_numbers(segments, "segments", 1)
    label = int(whole_numbers(int(label) if isinstance(label, bool) else label, "label", 0))
    if label not in (0, 1):
        malformed(f"The label should be 0 or 1, not {label}.")
    tokens = ids.tolist()
    while tokens and tokens[-1] == subject.pad_id != subject.sep_id:
        tokens.pop()
    segments = segments[: len(tokens) + max(len(segments) - len(ids), 0)].tolist()
    if not (halves := nsp.halves(tokens, places, subject.cls_id, subject.sep_id)):
        return Pair(tokens, segments, label, [], 0, False)
    document, start, stop = halves[0]
    first, last = bisect(cuts[document], start), bisect(cuts[document], stop - 1)
    return Pair(tokens, segments, label, halves, last - first + 1, last == len(cuts[document]) - 1)


def _planned(trial: Trial[PairSampler]) -> list[Corpus]:
    limit = min(trial.subject.max_length, 512)
    sizes = (2, 4), (4, 4 * limit), (limit // 2, 3 * limit), (2 * limit, 4 * limit)
    mixed = [Corpus(*size) for size in sizes] * trial.effort(1, 4, 20)
    return mixed + [Corpus(1, min(3 * limit, 100))] * trial.effort(15, 50, 400)


def _corpora(_: PairSampler, longest: int) -> st.SearchStrategy[Corpus]:
    sizes = st.tuples(st.integers(1, longest + 1), st.integers(2, longest + 2))
    return sizes.map(lambda drawn: Corpus(*drawn))


SAMPLING = DataRunner[Corpus, Sampled](_sample, _planned, _corpora)


def _traceable(subject: PairSampler) -> str:
    enough = subject.vocab_size - len(subject.reserved_ids) >= _SMALLEST_VOCABULARY
    return "" if enough else f"Tracing needs {_SMALLEST_VOCABULARY} ordinary ids: raise vocab_size."


def _pairs(trial: Trial[PairSampler]) -> list[Pair]:
    return [pair for sampled in SAMPLING.sample(trial) for pair in sampled.pairs]


def _check(trial: Trial[PairSampler], test: Callable[[Pair], Finding | None]) -> Finding:
    def shortest_failure(sampled: Sampled) -> Finding | None:
        pairs = sorted(sampled.pairs, key=lambda pair: len(pair.ids))
        return next(filter(None, map(test, pairs)), None)

    if not any(sampled.pairs for sampled in SAMPLING.sample(trial)):
        return failed("It made no pair at all.")
    if trial.known_to_fail(nsp.layout) and not any(pair.halves for pair in _pairs(trial)):
        return inconclusive("No pair can be traced to the text.")
    return SAMPLING.check(trial, shortest_failure)


@probe(nsp.layout, PairSampler, needs=_traceable)
def layout(trial: Trial[PairSampler]) -> Finding:
    facts = trial.subject.cls_id, trial.subject.sep_id, trial.subject.max_length
    return _check(trial, lambda pair: pair.failure(nsp.layout(pair.ids, pair.halves, *facts)))


@probe(nsp.segments, PairSampler, needs=_traceable)
def segments(trial: Trial[PairSampler]) -> Finding:
    def test(pair: Pair) -> Finding | None:
        if not pair.halves:  # a broken layout is another claim's to find
            return None
        return pair.failure(nsp.segments(pair.ids, pair.segments, trial.subject.sep_id))

    return _check(trial, test)


def _is_next(trial: Trial[PairSampler]) -> int:
    """The declared label of a true continuation, unless every one of them has the other."""
    subject = trial.subject
    traced = [pair for pair in _pairs(trial) if pair.halves]
    labels = {p.label for p in traced if nsp.follows(p.halves[0], p.halves[1], subject.max_length)}
    return 1 - subject.is_next if labels == {1 - subject.is_next} else subject.is_next


@probe(nsp.positives, PairSampler, needs=_traceable)
def positives(trial: Trial[PairSampler]) -> Finding:
    subject, found = trial.subject, _is_next(trial)
    advice = f"True continuations have the other label. Meant? Declare is_next={found}."
    note = advice if found != subject.is_next else ""

    def test(pair: Pair) -> Finding | None:
        if pair.label != subject.is_next or not pair.halves:
            return None
        a, b = pair.halves
        return pair.failure(nsp.positives(a, b, subject.max_length), note)

    return _check(trial, test)


@probe(nsp.negatives, PairSampler, needs=_traceable)
def negatives(trial: Trial[PairSampler]) -> Finding:
    subject = trial.subject
    is_next = _is_next(trial) if trial.known_to_fail(nsp.positives) else subject.is_next

    def test(pair: Pair) -> Finding | None:
        if pair.label == is_next or not pair.halves:
            return None
        a, b = pair.halves
        return pair.failure(nsp.negatives(a, b, subject.max_length, subject.negatives == "swapped"))

    finding = _check(trial, test)
    if not finding.verdict.held or not subject.lone_document:
        return finding
    lone = _sample(trial, Corpus(2, 4 * subject.max_length, documents=1))
    return next(filter(None, map(test, lone.pairs)), finding)


@probe(nsp.balance, PairSampler, needs=_traceable)
def balance(trial: Trial[PairSampler]) -> Finding:
    is_next = _is_next(trial) if trial.known_to_fail(nsp.positives) else trial.subject.is_next

    def negatives(pairs: list[Pair], **changes: Any) -> BinomialTest:
        return pooled(nsp.balance([pair.label for pair in pairs], is_next)._replace(**changes))

    def at_end(pair: Pair) -> bool:
        """Nothing can follow a document's last sentence."""
        return trial.subject.negatives == "random" and pair.ends_document

    # A sentence of one token never fills a chunk alone, which would force a negative.
    plain = [sampled for sampled in SAMPLING.sample(trial) if sampled.corpus.sentence == 1]
    pairs = [pair for sampled in plain for pair in sampled.pairs]
    if not all(pair.halves for pair in _pairs(trial)):
        # The forced ones can't be told from the rest, but they are never the greater part.
        return judge([negatives(pairs, most=0.75)], needed=0.2)
    free, forced = [p for p in pairs if not at_end(p)], sum(map(at_end, pairs))

    # A pass over a document ends once, and a document has over half of the most tokens. The rest
    # of the factor 3 is for the tokens that truncation drops.
    used = sum(h.stop - h.start for p in free for h in p.halves[: 1 + (p.label == is_next)])
    most_ends = min(3 / plain[0].corpus.document, 1)
    others = [p for s in SAMPLING.sample(trial) if s.corpus.sentence > 1 for p in s.pairs]
    others = [pair for pair in others if not at_end(pair)]
    unforced = [pair for pair in others if pair.sentences > 1]
    details = [
        BinomialTest("tokens used that force a negative", forced, forced + used, 0, most_ends),
        # Truncation depends on the label, so these two show only a gross imbalance.
        negatives(unforced, name="negatives after several sentences", least=0.3, most=0.7),
        negatives(others, name="negatives among longer sentences", least=0.3, most=0.95),
    ]
    finding = judge([negatives(free)], details, needed=0.2)
    if finding.verdict.held and forced:
        overall = sum(pair.label != is_next for pair in pairs) / len(pairs)
        message = f"{finding.message} With the forced ones it was {overall:.0%}."
        return variant("forced_negatives", message, *finding.evidence)
    return finding
