"""BART's denoising: shuffle the sentences, mask spans, and write the whole text again.

Span lengths are Poisson, and each span becomes one mask token; an empty span inserts one. The rules
take a text in which every word is unique, so that the source can be traced to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids
from redkey_spec.relations import Clauses, Share
from redkey_spec.row_counts import in_tokens, percent
from redkey_spec.tokens import in_vocabulary, matches

_NOISE = "BART, section 2.2"
_RECIPE = "BART, sections 2.2 and 5.1"
_START, _END = -1, -2  # stand for the two ends of a row
# Times the mask tokens that the mean span implies. Spans that touch may share a mask token, and
# overlapping ones remove less.
_FEWEST_MASKS, _MOST_MASKS = 0.6, 1.2


@dataclass(frozen=True)
class Example:
    text: Ids  # the opening, the sentences and the closing
    opening: list[int]  # BOS, if there is one
    sentences: list[list[int]]  # each with its stop
    closing: list[int]  # EOS, if there is one
    source: Ids
    mask_id: int
    stop_id: int | None

    @property
    def masks(self) -> int:
        return int((self.source == self.mask_id).sum())

    @cached_property
    def removed(self) -> int:
        return max(len(self.text) - int(np.isin(self.source, self.text).sum()), 0)

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """Each word's sentence, and its place there."""
        return {
            word: (index, at)
            for index, sentence in enumerate(self.sentences)
            for at, word in enumerate(sentence)
            if word != self.stop_id
        }

    @cached_property
    def order(self) -> list[int]:
        """The sentences of which a word is left, as the source has them."""
        words = filter(None, map(self.places.get, self.source.tolist()))
        return list(dict.fromkeys(sentence for sentence, _ in words))


@claim("denoise.output", source=_NOISE)
def output(source: Ids, target: Ids, vocab_size: int) -> bool:
    """Source and target are rows of ids of the vocabulary, at every length up to the limit."""
    return all(in_vocabulary(row, vocab_size).all() for row in (source, target))


@claim("denoise.target", source=_NOISE, rests_on=["denoise.output"])
def target(target: Ids, text: Ids) -> Clauses:
    """The target is the whole original text."""
    yield "The target must be the text", matches(target, text)


@claim("denoise.source", source=_NOISE, rests_on=["denoise.output"])
def source(example: Example) -> Clauses:
    """The source is the text's sentences, with a mask token wherever something is missing."""
    opening, closing, tokens = example.opening, example.closing, example.source.tolist()
    body = tokens[len(opening) : len(tokens) - len(closing)]
    yield "The source must keep the text's BOS and EOS", opening + body + closing == tokens

    may_touch: set[tuple[int | None, int]] = set()  # whatever the order of the sentences
    for sentence in example.sentences:
        may_touch.update(pairwise(sentence))
        may_touch |= {(_START, sentence[0]), (example.stop_id, sentence[0]), (sentence[-1], _END)}
    pairs = pairwise([_START, *body, _END])
    joins = [pair in may_touch or example.mask_id in pair for pair in pairs]
    unbroken = np.array([True] * len(opening) + joins)
    yield "Where text is missing or foreign, there must be a mask token", unbroken

    words = [word for word in body if word not in (example.mask_id, example.stop_id)]
    yield "The source must hold only the text's tokens", example.places.keys() >= set(words)
    rank = {sentence: turn for turn, sentence in enumerate(example.order)}
    turns = [(rank[sentence], at) for sentence, at in map(example.places.__getitem__, words)]
    in_order = all(before < after for before, after in pairwise(turns))
    yield "A sentence's words must come once, together and in order", in_order
    yield "A missing sentence must leave a mask token", example.masks > 0 or not example.removed


@claim(
    "denoise.permutation", source=_NOISE, rests_on=["denoise.source"], despite=["denoise.source"]
)
def permutation(orders: Sequence[list[int]], shuffles: bool) -> list[Share]:
    """Sentences are in a random order if that is declared, and in their own order if not."""
    if not shuffles:
        return [Share("texts in their own order", [each == sorted(each) for each in orders], 1, 1)]
    # No sentence is in two of these pairs, so each pair is a fair coin of its own.
    ascending = [a < b for order in orders for a, b in zip(order[::2], order[1::2], strict=False)]
    first_stays = [order[0] == min(order) for order in orders]
    last_stays = [order[-1] == max(order) for order in orders]
    chance = [1 / len(order) for order in orders]
    return [
        Share("neighbouring sentences in their own order", ascending, 0.5, 0.5),
        Share("texts whose first sentence stays first", first_stays, chance, chance),
        Share("texts whose last sentence stays last", last_stays, chance, chance),
    ]


def overlapping(density: float) -> float:
    """The share of a text that spans cover when they fall anywhere, independently."""
    return float(1 - np.exp(-density))


@claim(
    "denoise.density",
    source=_RECIPE,
    rests_on=["denoise.source"],
    despite=["denoise.source"],
    variants={
        "overlapping_spans": "Spans may overlap, so somewhat less is removed, as in fairseq's "
        "denoising_dataset.py."
    },
    as_declared=lambda subject: {"30%": percent(subject.density)},
)
def density(removed: int, tokens: int, texts: int, density: float, mean_span: float) -> Share:
    """30% of the tokens are removed."""
    slack = mean_span * texts / tokens  # a text may miss its budget by a span, but not by half
    least = max(overlapping(density) - slack, overlapping(density) / 2)
    return Share("removed tokens", removed, least, min(density + slack, 1), tokens)


@claim(
    "denoise.infilling",
    source=_NOISE,
    rests_on=["denoise.density"],
    despite=["denoise.density"],
    as_declared=lambda subject: {"3 tokens": in_tokens(subject.mean_span)},
)
def infilling(masks: int, removed: int, texts: int, mean_span: float) -> Share:
    """A span of 3 tokens on average becomes one mask token, which does not tell its length."""
    cut_short = texts / max(removed, 1)  # each text's last span, to meet the budget
    least, most = _FEWEST_MASKS / mean_span, _MOST_MASKS / mean_span + cut_short
    return Share("removed tokens that leave a mask", min(masks, removed), least, most, removed)
