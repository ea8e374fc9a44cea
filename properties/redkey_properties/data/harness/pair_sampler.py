"""Corpora for a sampler of sentence pairs. Every token is unique, so each half can be traced."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, pairwise, repeat
from typing import Any, NamedTuple

from hypothesis import strategies as st

from redkey_properties.data.harness.collator import Collator, DataCase, Exchange, in_arrays
from redkey_properties.data.harness.lengths import LONGEST_DRAWN
from redkey_properties.engine.cases import towards_one
from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.judges import require
from redkey_properties.subjects.data import PairSampler
from redkey_spec.claims import nsp
from redkey_spec.claims.nsp import SentencePair


class CorpusShape(NamedTuple):
    sentence: int  # the most tokens in one
    document: int  # the most tokens in one
    documents: int = 16  # the released code tries 10 times for another: with few, it would miss


class Corpus(NamedTuple):
    shape: CorpusShape
    places: dict[int, tuple[int, int]]  # each token's document, and its offset there
    cuts: list[list[int]]  # for each document: where its sentences start, and its end


class Sampled(NamedTuple):
    shape: CorpusShape
    pairs: list[SentencePair]  # the shortest first

    @property
    def traced(self) -> list[SentencePair]:
        """A broken layout is for its own claim to find."""
        return [pair for pair in self.pairs if pair.halves]


class PairSamplerCaller(Collator[PairSampler]):
    DRAWN_TOKENS = ("any",)

    def planned_shapes(self) -> list[CorpusShape]:
        limit, effort = min(self.subject.max_length, 512), self.trial.effort
        sizes = (2, 4), (4, 4 * limit), (limit // 2, 3 * limit), (2 * limit, 4 * limit)
        mixed = [CorpusShape(*size) for size in sizes] * effort(1, 4, 20)
        return mixed + [CorpusShape(1, min(3 * limit, 100))] * effort(15, 50, 400)

    def drawn_shapes(self) -> st.SearchStrategy[CorpusShape]:
        sizes = st.tuples(st.integers(1, LONGEST_DRAWN + 1), st.integers(2, LONGEST_DRAWN + 2))
        return sizes.map(lambda drawn: CorpusShape(*drawn))

    def smaller_shapes(self, shape: CorpusShape) -> Iterator[CorpusShape]:
        yield from (shape._replace(document=size) for size in towards_one(shape.document)[1:])
        yield from (shape._replace(sentence=size) for size in towards_one(shape.sentence))

    def tokens_in(self, shape: CorpusShape) -> int:
        return shape.documents * shape.document * shape.documents  # each pair is traced in Python

    def size(self, view: Sampled) -> tuple[int, int]:
        return len(view.pairs), len(view.pairs[-1].ids) if view.pairs else 0

    def send(self, case: DataCase) -> Exchange:
        rng, shape = self.trial.rng, case.shape
        size = min(shape.document, len(self.trial.ordinary_ids) // shape.documents)
        corpus, documents = Corpus(shape._replace(document=size), {}, []), []
        texts = self.unique_text(shape.documents * size, case.tokens).reshape(-1, size)
        for index, tokens in enumerate(texts):
            words = tokens[: rng.integers(size // 2, size) + 1].tolist()
            ends = rng.integers(1, shape.sentence + 1, size).cumsum()
            cuts = [0, *ends[ends < len(words)].tolist(), len(words)]
            documents.append([words[start:stop] for start, stop in pairwise(cuts)])
            corpus.cuts.append(cuts)
            corpus.places.update(zip(words, zip(repeat(index), count()), strict=False))
        returned = self.trial.call("pairs", documents)
        if isinstance(returned, Sequence) and not isinstance(returned, str):
            returned = [in_arrays(_with_a_whole_label(pair), parts=3) for pair in returned]
        return Exchange(corpus, returned)

    def view(self, given: Corpus, returned: Any) -> Sampled:
        require(nsp.output(returned))
        pairs = (self._traced(given, *pair) for pair in returned)
        return Sampled(given.shape, sorted(pairs, key=lambda pair: len(pair.ids)))

    def _traced(self, corpus: Corpus, ids: Any, segments: Any, label: Any) -> SentencePair:
        subject, tokens = self.subject, ids.tolist()
        while tokens and tokens[-1] == subject.pad_id != subject.sep_id:
            tokens.pop()
        segments = segments[: len(tokens) + max(len(segments) - len(ids), 0)].tolist()
        if not (halves := nsp.halves(tokens, corpus.places, subject.cls_id, subject.sep_id)):
            return SentencePair(tokens, segments, int(label), [])
        cuts = corpus.cuts[halves[0].document]
        first, last = bisect(cuts, halves[0].start), bisect(cuts, halves[0].stop - 1)
        sentences, ends = last - first + 1, last == len(cuts) - 1
        return SentencePair(tokens, segments, int(label), halves, sentences, ends)

    @property
    def pairs(self) -> list[SentencePair]:
        return [pair for sampled in self.sample for pair in sampled.pairs]

    @property
    def by_sentences(self) -> tuple[list[SentencePair], list[SentencePair]]:
        """The pairs of corpora whose sentences have one token, and the others."""
        plain = [pair for each in self.sample if each.shape.sentence == 1 for pair in each.pairs]
        others = [pair for each in self.sample if each.shape.sentence > 1 for pair in each.pairs]
        return plain, others

    @cached_property
    def is_next(self) -> int:
        """The label of a true continuation, even if it is known not to be the declared one."""
        is_known = self.trial.known_to_fail(nsp.positives)
        return label_of_continuations(self) if is_known else self.subject.is_next

    def require_a_usable_sample(self) -> None:
        if self.trial.known_to_fail(nsp.layout) and not any(pair.halves for pair in self.pairs):
            raise Stop(inconclusive("No pair can be traced to the text."))


def _with_a_whole_label(pair: Any) -> Any:
    is_flag = isinstance(pair, tuple | list) and len(pair) == 3 and isinstance(pair[2], bool)
    return (*pair[:2], int(pair[2])) if is_flag else pair


def label_of_continuations(sampler: PairSamplerCaller) -> int:
    """The declared one, unless every true continuation has the other."""
    subject = sampler.subject
    traced = (pair for pair in sampler.pairs if pair.halves)
    labels = {p.label for p in traced if nsp.follows(p.halves[0], p.halves[1], subject.max_length)}
    return 1 - subject.is_next if labels == {1 - subject.is_next} else subject.is_next
