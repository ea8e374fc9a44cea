"""BART's denoising: shuffle the sentences, mask spans, and write the whole text again.

Span lengths are Poisson, and each span becomes one mask token; an empty span inserts one. The rules
take a text in which every word is unique, so that the source can be traced to it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids
from redkey_spec.relations import Exact, Share
from redkey_spec.row_counts import in_tokens, percent
from redkey_spec.tokens import in_vocabulary, matches, parts

_NOISE = "BART, section 2.2"
_RECIPE = "BART, sections 2.2 and 5.1"
_START, _END = -1, -2  # stand for the two ends of a row
# Times the mask tokens that the mean span implies. Spans that touch may share a mask token, and
# overlapping ones remove less.
_FEWEST_MASKS, _MOST_MASKS = 0.6, 1.2


@dataclass(frozen=True, eq=False)
class DenoisingExample:
    text: Ids  # the opening, the sentences and the closing
    opening: list[int]  # BOS, if there is one
    sentences: list[list[int]]  # each with its stop
    closing: list[int]  # EOS, if there is one
    source: Ids
    target: Ids
    mask_id: int
    stop_id: int | None

    @property
    def shown(self) -> dict[str, Ids]:
        return {"text": self.text, "source": self.source}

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


class Infillings(NamedTuple):
    """Sums over some texts."""

    texts: int
    tokens: int  # of their sentences
    removed: int
    masks: int


@claim("denoise.output", source=_NOISE)
def output(returned: Any, vocab_size: int) -> Iterator[Exact]:
    """Source and target are rows of ids of the vocabulary, at every length up to the limit."""
    yield from parts(returned, {"source": 1, "target": 1})
    yield in_vocabulary(returned[0], "source", vocab_size)
    yield in_vocabulary(returned[1], "target", vocab_size)


@claim("denoise.target", source=_NOISE, rests_on=["denoise.output"])
def target(target: Ids, text: Ids) -> Exact:
    """The target is the whole original text."""
    shown = {"text": text, "target": target}
    return Exact(matches(target, text), "the target is not the text", shown)


@claim("denoise.source", source=_NOISE, rests_on=["denoise.output"])
def source(example: DenoisingExample) -> Iterator[Exact]:
    """The source is the text's sentences, with a mask token wherever something is missing."""
    opening, closing, tokens = example.opening, example.closing, example.source.tolist()
    body, shown = tokens[len(opening) : len(tokens) - len(closing)], example.shown
    yield Exact(opening + body + closing == tokens, "The source must keep BOS and EOS", shown)

    may_touch: set[tuple[int | None, int]] = set()  # whatever the order of the sentences
    for sentence in example.sentences:
        may_touch.update(pairwise(sentence))
        may_touch |= {(_START, sentence[0]), (example.stop_id, sentence[0]), (sentence[-1], _END)}
    pairs = pairwise([_START, *body, _END])
    joins = [pair in may_touch or example.mask_id in pair for pair in pairs]
    unbroken = np.array([True] * len(opening) + joins)
    yield Exact(unbroken, "text is missing or foreign, and there is no mask token", shown)

    words = [word for word in body if word not in (example.mask_id, example.stop_id)]
    known = example.places.keys() >= set(words)
    yield Exact(known, "The source must hold only the text's tokens", shown)
    rank = {sentence: turn for turn, sentence in enumerate(example.order)}
    turns = [(rank[sentence], at) for sentence, at in map(example.places.__getitem__, words)]
    in_order = all(before < after for before, after in pairwise(turns))
    yield Exact(in_order, "A sentence's words must come once, together and in order", shown)
    marked = example.masks > 0 or not example.removed
    yield Exact(marked, "A missing sentence must leave a mask token", shown)


@claim(
    "denoise.permutation", source=_NOISE, rests_on=["denoise.source"], despite=["denoise.source"]
)
def permutation(orders: Sequence[list[int]]) -> Iterator[Share]:
    """Sentences are in a random order if that is declared, and in their own order if not."""
    orders = [order for order in orders if len(order) > 1]
    # No sentence is in two of these pairs, so each pair is a fair coin of its own.
    ascending = [a < b for order in orders for a, b in zip(order[::2], order[1::2], strict=False)]
    yield Share("neighbouring sentences in their own order", ascending, 0.5, 0.5, needed=0.3)
    chance = [1 / len(order) for order in orders]
    for end, at, pick in ("first", 0, min), ("last", -1, max):
        stays = [order[at] == pick(order) for order in orders]
        yield Share(f"texts whose {end} sentence stays {end}", stays, chance, chance)


@permutation.clause
def in_order(example: DenoisingExample) -> Exact:
    """Where no shuffle is declared."""
    complaint = "The sentences are shuffled. If that is meant, declare shuffles=True"
    return Exact(example.order == sorted(example.order), complaint, example.shown)


def overlapping(density: float) -> float:
    """The share of a text that spans cover when they fall anywhere, independently."""
    return float(1 - np.exp(-density))


def falls_short(sums: Infillings, density: float) -> bool:
    """Whether what is removed is nearer to that share than to the density."""
    return sums.removed / sums.tokens < (density + overlapping(density)) / 2


def overlaps(removed: Ids, tokens: int, density: float) -> bool:
    """Spans overlap by chance, so what that costs varies among texts of one length.

    Its variance is about its mean where spans are sparse, and a quarter of that at a density of 1.
    """
    cost = (density - overlapping(density)) * tokens
    return bool(removed.var() >= cost * np.exp(-2 * density) / 2)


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
def density(sums: Infillings, density: float, mean_span: float) -> Share:
    """30% of the tokens are removed."""
    slack = mean_span * sums.texts / sums.tokens  # a text may miss its budget by a span
    least = max(overlapping(density) - slack, overlapping(density) / 2)  # but not by half
    share = Share("removed tokens", sums.removed, least, min(density + slack, 1), sums.tokens)
    return share._replace(needed=density / 2).clumped(mean_span)


@density.clause
def only_by_overlap(removed: Ids, tokens: int, density: float, mean_span: float) -> Exact:
    """Texts of one length fall short by more than a span only if their spans overlap."""
    return Exact(
        overlaps(removed, tokens, density) or removed.mean() >= density * tokens - mean_span - 1,
        f"Texts of {tokens} tokens lose {removed.mean():.1f}, but should lose "
        f"{density * tokens:.1f}. The count is too steady for overlapping spans: {removed.min()} "
        f"to {removed.max()}",
    )


@claim(
    "denoise.infilling",
    source=_NOISE,
    rests_on=["denoise.density"],
    despite=["denoise.density"],
    as_declared=lambda subject: {"3 tokens": in_tokens(subject.mean_span)},
)
def infilling(sums: Infillings, mean_span: float) -> Share:
    """A span of 3 tokens on average becomes one mask token, which does not tell its length."""
    cut_short = sums.texts / max(sums.removed, 1)  # each text's last span, to meet the budget
    least, most = _FEWEST_MASKS / mean_span, _MOST_MASKS / mean_span + cut_short
    name, masks = "removed tokens that leave a mask", min(sums.masks, sums.removed)
    return Share(name, masks, least, most, sums.removed, needed=1 / mean_span)
