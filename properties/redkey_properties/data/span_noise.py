"""Where a corrupter's spans fall, how much they remove, and how long they are."""

from dataclasses import replace
from itertools import compress

import numpy as np

from redkey_properties.data.counts import Histogram, is_fixed, recognise
from redkey_properties.data.drawing import nearest_length, text
from redkey_properties.data.repeats import Repeats
from redkey_properties.data.returned import between
from redkey_properties.data.span_exact import CORRUPTING, Corrupted, corrupt
from redkey_properties.engine.findings import Finding, Stop, inconclusive, variant
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.statistics import (
    ALPHA,
    BinomialTest,
    bands,
    clumped,
    judge,
    pooled,
    series,
)
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import SpanCorrupter
from redkey_spec.claims import span
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Share
from redkey_spec.row_counts import unrounded

_TOO_FEW_SENTINELS = "With so few sentinels, no length is sure to have enough."
_REPEATED = "The spans repeat from call to call, so a deviation may be one unlucky draw."
_REMOVED = "removed tokens"
_USUAL_SPAN = 3  # tokens, where no length is promised
_SHORTEST_QUARTERED = 16  # tokens
_REPEATED_TEXT, _GROUP = 256, 8  # its tokens; and calls on it that are compared as one batch
_ROUNDING = 1.5  # tokens, by which a count that is not drawn may miss its share


def _sample(trial: Trial[SpanCorrupter]) -> list[Corrupted]:
    """Beside a known failure, the texts that are shorter than any whose spans can't be traced."""
    examples = CORRUPTING.sample(trial)
    if not trial.known_to_fail(span.eos, span.no_leak, span.sentinels, span.rebuilds):
        return examples
    limit = min(
        (len(example.ids) for example in examples if example.rebuild_failure), default=np.inf
    )
    if not (traceable := [example for example in examples if len(example.ids) < limit]):
        raise Stop(inconclusive("A known failure hides which tokens were removed."))
    return traceable


@probe(span.random, SpanCorrupter)
def random(trial: Trial[SpanCorrupter]) -> Finding:
    examples = _sample(trial)
    longest = max(len(example.ids) for example in examples)
    ids = text(trial, nearest_length(trial.subject, min(longest, _REPEATED_TEXT)))
    again = [corrupt(trial, ids) for _ in range(_GROUP * trial.effort(12, 24, 100))]
    again = [example for example in again if not example.rebuild_failure]
    if not again:
        return inconclusive("The spans of a repeated text could not be traced.")
    removed = np.array([example.rebuilt[1] for example in again])  # [calls,T]
    new = (span.random(mask.tobytes(), [removed[0].tobytes()]) for mask in removed)
    if not any(new) and _had_a_choice(trial.subject, removed[0]):
        return again[0].failure(f"{len(again)} calls on one text all removed the same tokens.")
    repeats = Repeats(span.random)
    for call in range(0, len(removed), _GROUP):
        # A span at either end may be there by design, so it is no free choice.
        group = removed[call : call + _GROUP]
        inner = between(~group)
        repeats.add(inner, group & inner, f"calls {call} to {call + _GROUP - 1}")
    fresh = repeats.finding(ALPHA / 2)

    masks = [example.rebuilt[1] for example in examples]
    ends_removed = all(mask[-1] and not mask[0] for mask in masks)
    details = [_long_tails(masks)] if ends_removed else []
    quarters = _quarters(trial, [*masks, *removed])
    # A pass needs texts enough for an empty quarter to show.
    spread = judge(quarters, details, needed=0.999 * span.LEAST_IN_A_QUARTER, alpha=ALPHA / 2)
    if not spread.verdict.held and not fresh.verdict.broken:
        return spread
    if fresh.verdict.held and ends_removed:
        found = f"Every text started kept, and ended removed. {fresh.message}"
        return variant("ends_removed", found, *fresh.evidence)
    return fresh


def _had_a_choice(subject: SpanCorrupter, mask: Mask) -> bool:
    """The released sampler has none where one span is due, or runs of single tokens alternate."""
    removed, kept = int(mask.sum()), int((~mask).sum())
    if not removed or not kept:
        return False
    due = round(removed / (subject.mean_span or _USUAL_SPAN))
    spans = min(due, kept, len(subject.sentinel_ids) - 1)
    return bool(mask[0] or not mask[-1] or 1 < spans < max(removed, kept))


def _span_lengths(mask: Mask) -> Ids:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[1::2] - edges[::2]


def _quarters(trial: Trial[SpanCorrupter], masks: list[Mask]) -> list[BinomialTest]:
    """Where the noise falls, unless it is only a tail. One token a text keeps the draws apart."""
    free = [m for m in masks if len(m) >= _SHORTEST_QUARTERED and (m[:-1] & ~m[1:]).any()]
    places = np.array([trial.rng.choice(np.flatnonzero(mask)) / len(mask) for mask in free])
    return [pooled(share, "quarter", str(at)) for at, share in enumerate(span.quarters(places), 1)]


def _long_tails(masks: list[Mask]) -> BinomialTest:
    """In the released sampler the last span is like any other: at most half are the longer one."""
    longer = [spans[-1] > spans[0] for spans in map(_span_lengths, masks) if len(spans) > 1]
    return pooled(Share("texts whose last span is longer than the first", longer, 0, 0.6))


def _spans_follow_length(examples: list[Corrupted]) -> bool:
    """Whether the number of spans is a function of the length, and not drawn."""
    kinds = {(len(example.ids), example.spans) for example in examples}
    return len(kinds) == len({length for length, _ in kinds})


def _by_sentinels(trial: Trial[SpanCorrupter]) -> tuple[list[Corrupted], list[Corrupted]]:
    """The examples with sentinels to spare, and those whose sentinels may have run out."""
    subject, examples = trial.subject, _sample(trial)
    spans = subject.density * _sizes(examples)[0] / (subject.mean_span or 1)
    margin = 2 if _spans_follow_length(examples) else 3 * np.sqrt(spans)
    free = spans + margin <= len(subject.sentinel_ids)
    return list(compress(examples, free)), list(compress(examples, ~free))


def _sizes(examples: list[Corrupted]) -> tuple[Ids, Ids]:
    """Their lengths, and how many tokens each lost."""
    lengths = np.array([len(example.ids) for example in examples], np.int64)
    return lengths, np.array([example.words[1].sum() for example in examples], np.int64)


def _repeated_draws(trial: Trial[SpanCorrupter], counts: Ids, lengths: Ids) -> bool:
    """Whether the counts come from draws that repeat, and not from rounding a share of the text."""
    off = abs(counts - lengths * counts.sum() / lengths.sum())
    return trial.known_to_fail(span.random) and bool(off.max() > _ROUNDING)


@probe(span.density, SpanCorrupter)
def density(trial: Trial[SpanCorrupter]) -> Finding:
    free, scarce = _by_sentinels(trial)
    finding = _exact_density(trial.subject, free) if free else inconclusive(_TOO_FEW_SENTINELS)
    if scarce and not finding.verdict.broken:
        rough = _scarce_density(trial.subject, scarce)
        finding = rough if rough.verdict.broken else finding
    lengths, removed = _sizes(free or scarce)
    if finding.verdict.broken and _repeated_draws(trial, removed, lengths):
        return inconclusive(_REPEATED)
    return finding


def _exact_density(subject: SpanCorrupter, examples: list[Corrupted]) -> Finding:
    rate, size = subject.density, subject.mean_span or _USUAL_SPAN
    lengths, removed = _sizes(examples)
    seen = Histogram.of(lengths, 0, 0, removed)
    finding = recognise(seen, span.density(seen.eligible, rate), rate, _REMOVED, alpha=ALPHA / 2)
    if not finding.verdict.broken or not removed.any() or is_fixed(seen, rate, seen.eligible):
        return finding
    # The tokens are not counted: whole spans are drawn, and the last may miss the budget.
    long = lengths > lengths.max() / 2
    slack = (size - 1) / lengths[long].mean()
    bounds = max(rate - slack, rate / 2), rate + slack
    share = clumped(Share(_REMOVED, removed[long], *bounds, lengths[long]), size)
    return judge([share], needed=rate / 3, alpha=ALPHA / 2)


def _scarce_density(subject: SpanCorrupter, examples: list[Corrupted]) -> Finding:
    """A lack of sentinels never removes more, and leaves at least half of what they can hold."""
    rate, size = subject.density, subject.mean_span or _USUAL_SPAN
    lengths, removed = _sizes(examples)
    room = max(len(subject.sentinel_ids) - 1, 1) * (subject.mean_span or 1)
    due = unrounded(span.density(lengths, rate))
    least = np.minimum(np.floor(due), room).sum() / 2 / lengths.sum()
    most = min((due + size).sum() / lengths.sum(), 1)
    share = Share(f"{_REMOVED} where sentinels are scarce", removed, least, most, lengths)
    return judge([clumped(share, size)], needed=1, alpha=ALPHA / 2)


def _own_draws(examples: list[Corrupted]) -> Finding:
    """If each token has a draw of its own, a span's first token says nothing about the next."""
    starts = goes_on = 0
    due = 0.0
    for mask in (example.rebuilt[1] for example in examples if len(example.ids) > 2):
        first = ~mask[:-2] & mask[1:-1]
        starts += int(first.sum())
        goes_on += int((first & mask[2:]).sum())
        due += first.sum() * (mask.sum() - 1) / (len(mask) - 2)
    chance = due / max(starts, 1)
    # A fifth of slack allows for a floor, and for ends that are always kept or removed.
    bounds = chance - min(chance, 1 - chance) / 5, chance + min(chance, 1 - chance) / 5
    share = BinomialTest("spans with a second token", goes_on, starts, *bounds)
    return judge([share], needed=0.15, alpha=ALPHA / 2)


@probe(span.length, SpanCorrupter, needs=declared("mean_span"))
def length(trial: Trial[SpanCorrupter]) -> Finding:
    subject = trial.subject
    assert subject.mean_span
    examples, _ = _by_sentinels(trial)
    if not examples:
        return inconclusive(_TOO_FEW_SENTINELS)
    rate, (lengths, removed) = subject.density, _sizes(examples)
    if trial.known_to_fail(span.density):  # then sentinels may run out sooner than declared
        rate = removed.sum() / lengths.sum()
        examples = [e for e in examples if e.spans < len(subject.sentinel_ids) - 1]
        lengths, removed = _sizes(examples)
    if not removed.any():
        return inconclusive("No token was removed.")
    spans = np.array([example.spans for example in examples])
    if _repeated_draws(trial, spans, lengths):
        return inconclusive(_REPEATED)
    own_draws = _own_draws(examples).verdict
    touching = 1 if own_draws.broken else 1 / max(1 - rate, 0.01)
    only_rounded, share = span.length(spans, removed, lengths, rate, subject.mean_span, touching)
    if _spans_follow_length(examples) and not only_rounded.all():
        index = int(only_rounded.argmin())
        return examples[index].failure(
            f"{removed[index]} removed tokens make {spans[index]} spans, but a mean length "
            f"of {subject.mean_span:g} makes {removed[index] / subject.mean_span:.1f}."
        )
    total, details = removed.sum(), series(share, "length", *bands(lengths))
    finding = judge([pooled(share)], details, needed=0.5 / subject.mean_span, alpha=ALPHA / 2)
    mean = f"A span has {total / spans.sum():.2f} tokens on average. {finding.message}"
    if finding.verdict.held and subject.mean_span < touching < 1.05 * total / spans.sum():
        if not own_draws.held:
            return inconclusive(f"{mean} There are too few to tell if tokens touch by chance.")
        return variant("single_tokens", mean, *finding.evidence)
    if finding.verdict.broken and own_draws.held and subject.mean_span > 1:
        finding = finding.plus(
            note="Each token seems to have its own draw. Meant? Declare mean_span=1."
        )
    return replace(finding, message=mean)
