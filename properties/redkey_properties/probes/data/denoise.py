"""BART's noise. Every word of the text is unique, so the source can be traced to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from hypothesis import strategies as st

from redkey_impl.objectives import Ids
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, variant
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.statistics import Share, clumped, judge
from redkey_properties.probes.data.drawing import edge_lengths, spread_lengths
from redkey_properties.probes.data.exact import Experiment
from redkey_properties.probes.data.returned import excerpt, first_difference, parts, token_ids
from redkey_spec.claims import denoise
from redkey_spec.subjects.data import Denoiser

_SHORTEST, _USUAL = 4, 512  # tokens; longer texts are sent only at a few lengths
_START, _END = -1, -2  # stand for the two ends of a row


@dataclass(frozen=True)
class Noised:
    subject: Denoiser
    ids: Ids
    sentences: list[list[int]]  # each with its stop
    source: Ids
    target: Ids

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.ids)

    @property
    def traits(self) -> set[str]:
        return {"several sentences"} if len(self.sentences) > 1 else set()

    @property
    def masks(self) -> int:
        return int((self.source == self.subject.mask_id).sum())

    @cached_property
    def removed(self) -> int:
        return max(len(self.ids) - int(np.isin(self.source, self.ids).sum()), 0)

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """Each word's sentence, and its place there."""
        return {
            word: (index, at)
            for index, sentence in enumerate(self.sentences)
            for at, word in enumerate(sentence)
            if word != self.subject.stop_id
        }

    @cached_property
    def order(self) -> list[int]:
        """The sentences of which a word is left, as the source has them."""
        words = filter(None, map(self.places.get, self.source.tolist()))
        return list(dict.fromkeys(sentence for sentence, _ in words))

    def breach(self, message: str, column: int | None = None) -> Finding:
        return failed(message, excerpt({"text": self.ids, "source": self.source}, column))


def _ends(subject: Denoiser) -> list[list[int]]:
    return [[] if token is None else [token] for token in (subject.bos_id, subject.eos_id)]


def _noise(context: ProbeContext[Denoiser], length: int) -> Noised:
    subject, rng = context.subject, context.rng
    opening, closing = _ends(subject)
    size = min(length - len(opening + closing), len(context.ordinary_ids))
    body, cuts = rng.choice(context.ordinary_ids, size, replace=False), [0, size]
    if subject.stop_id is not None:
        ends = rng.integers(2, np.clip(size // 2, 3, 16), size).cumsum()  # several, if they fit
        cuts = [0, *ends[ends < size - 1].tolist(), size]
        body[np.array(cuts[1:]) - 1] = subject.stop_id
    ids = np.array([*opening, *body, *closing])
    source, target = parts(context.call("denoise", ids), "source", "target")
    source = token_ids(source, "source", 1, subject.vocab_size)
    target = token_ids(target, "target", 1, subject.vocab_size)
    sentences = [body[start:stop].tolist() for start, stop in pairwise(cuts)]
    return Noised(subject, ids, sentences, source, target)


def _survey(context: ProbeContext[Denoiser]) -> list[int]:
    limit = context.subject.max_length
    usual = min(limit, _USUAL)
    long = spread_lengths(context, usual // 2, usual, context.effort(200, 400, 3000))
    return edge_lengths(context, _SHORTEST, limit) * 2 + long


NOISING = Experiment[int, Noised](
    _noise,
    _survey,
    lambda subject, longest: st.integers(_SHORTEST, min(longest, subject.max_length)),
)


@probe(denoise.output, Denoiser)
def output(context: ProbeContext[Denoiser]) -> Finding:
    return NOISING.coverage(context)


@probe(denoise.target, Denoiser)
def target(context: ProbeContext[Denoiser]) -> Finding:
    def rule(example: Noised) -> Finding | None:
        if (column := first_difference(example.target, example.ids)) is None:
            return None
        shown = excerpt({"text": example.ids, "target": example.target}, column)
        return failed(f"The target differs from the text at position {column}.", shown)

    return NOISING.hold(context, rule)


def _source_rule(example: Noised) -> Finding | None:
    subject = example.subject
    opening, closing = _ends(subject)
    tokens = example.source.tolist()
    body = tokens[len(opening) : len(tokens) - len(closing)]
    if opening + body + closing != tokens:
        return example.breach("The source has lost the text's first or last special token.")
    # Which tokens may touch, whatever the order of the sentences.
    allowed: set[tuple[int | None, int]]
    allowed = {pair for sentence in example.sentences for pair in pairwise(sentence)}
    for sentence in example.sentences:
        allowed |= {(_START, sentence[0]), (subject.stop_id, sentence[0]), (sentence[-1], _END)}
    for column, pair in enumerate(pairwise([_START, *body, _END]), len(opening)):
        if pair not in allowed and subject.mask_id not in pair:
            message = f"At position {column}, text is missing or foreign, with no mask token."
            return example.breach(message, column)
    rank = {sentence: turn for turn, sentence in enumerate(example.order)}
    words = [word for word in body if word not in (subject.mask_id, subject.stop_id)]
    if not all(word in example.places for word in words):
        return example.breach("The source holds a token that the text does not.")
    turns = [(rank[sentence], at) for sentence, at in map(example.places.__getitem__, words)]
    if any(before >= after for before, after in pairwise(turns)):
        return example.breach("The words of a sentence are repeated, apart or out of order.")
    if example.removed and not example.masks:
        return example.breach("A whole sentence is missing, with no mask token.")
    return None


@probe(denoise.source, Denoiser)
def source(context: ProbeContext[Denoiser]) -> Finding:
    return NOISING.hold(context, _source_rule)


@probe(denoise.permutation, Denoiser, needs=declared("stop_id"))
def permutation(context: ProbeContext[Denoiser]) -> Finding:
    def in_order(example: Noised) -> Finding | None:
        if example.order == sorted(example.order):
            return None
        return example.breach("The sentences are shuffled. Is that meant? Declare shuffles=True.")

    if not context.subject.shuffles:
        return NOISING.hold(context, in_order, {denoise.source: _source_rule})
    orders = [example.order for example in NOISING.sample(context) if len(example.order) > 1]
    ascending = [a < b for order in orders for a, b in zip(order[::2], order[1::2], strict=False)]
    chance = sum(1 / len(order) for order in orders) / max(len(orders), 1)
    stays = {
        "first": sum(order[0] == min(order) for order in orders),
        "last": sum(order[-1] == max(order) for order in orders),
    }
    return judge(
        [
            Share(
                "neighbouring sentences in their own order",
                sum(ascending),
                len(ascending),
                0.5,
                0.5,
            )
        ],
        [
            Share(f"texts whose {end} sentence stays {end}", hits, len(orders), chance, chance)
            for end, hits in stays.items()
        ],
        needed=0.3,
    )


def _totals(context: ProbeContext[Denoiser]) -> tuple[int, int, int, int]:
    """Of the longer texts: their number, and their tokens, removed tokens and mask tokens."""
    sample = NOISING.sample(context)
    usual = np.median([len(example.ids) for example in sample])
    long = [example for example in sample if len(example.ids) > usual / 2]
    tokens = sum(len(sentence) for example in long for sentence in example.sentences)
    removed, masks = np.sum([(example.removed, example.masks) for example in long], axis=0)
    return len(long), tokens, removed, masks


@probe(denoise.density, Denoiser)
def density(context: ProbeContext[Denoiser]) -> Finding:
    rate, size = context.subject.density, context.subject.mean_span
    texts, tokens, removed, _ = _totals(context)
    slack = size * texts / tokens  # a text may miss its budget by a span, but not by half
    overlapping = 1 - np.exp(-rate)  # what spans cover when they fall anywhere, independently
    least = max(overlapping - slack, overlapping / 2)
    share = clumped("removed tokens", removed, tokens, least, min(rate + slack, 1), size)
    finding = judge([share], needed=rate / 2)
    if not finding.verdict.held or removed / tokens >= (rate + overlapping) / 2:
        return finding

    # Spans overlap by chance, so what that costs must vary among texts of one length.
    again = [_noise(context, min(context.subject.max_length, _USUAL)) for _ in range(200)]
    counts, words = np.array([e.removed for e in again]), sum(map(len, again[0].sentences))
    cost = (rate - overlapping) * words
    # Its variance is about its mean where spans are sparse, and a quarter of that at a rate of 1.
    if counts.var() >= cost * np.exp(-2 * rate) / 2:
        return variant("overlapping_spans", finding.message, *finding.evidence)
    if counts.mean() >= rate * words - size - 1:
        return finding
    return failed(
        f"Texts of {words} tokens lose {counts.mean():.1f}, but should lose {rate * words:.1f}.",
        notes=[f"The count is too steady for overlapping spans: {counts.min()} to {counts.max()}."],
    )


@probe(denoise.infilling, Denoiser)
def infilling(context: ProbeContext[Denoiser]) -> Finding:
    size = context.subject.mean_span
    texts, _, removed, masks = _totals(context)
    # Spans that touch may share a mask token, overlapping ones remove less, and the last is cut.
    least, most = 0.6 / size, 1.2 / size + texts / max(removed, 1)
    share = Share("removed tokens that leave a mask", min(masks, removed), removed, least, most)
    finding = judge([share], needed=1 / size)
    mean = f"A mask token stands for {removed / max(masks, 1):.2f} tokens on average."
    return replace(finding, message=f"{mean} {finding.message}")
