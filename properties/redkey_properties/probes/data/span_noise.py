"""Where a corrupter's spans fall, how much they remove, and how long they are."""

from dataclasses import replace

import numpy as np

from redkey_impl.objectives import Ids
from redkey_properties.findings import Finding, inconclusive, variant
from redkey_properties.probes.data.counts import Counts, is_fixed, recognise
from redkey_properties.probes.data.drawing import text
from redkey_properties.probes.data.repeats import Repeats
from redkey_properties.probes.data.returned import between
from redkey_properties.probes.data.span_rules import CORRUPTING, Corrupted, corrupt
from redkey_properties.registry import declared, probe
from redkey_properties.statistics import Share, bands, clumped, judge, series
from redkey_properties.trial import ALPHA, Trial
from redkey_spec import span
from redkey_spec.data_subjects import SpanCorrupter

_TOO_FEW_SENTINELS = "With so few sentinels, no length is sure to have enough."


@probe(span.ANYWHERE, SpanCorrupter)
def anywhere(trial: Trial[SpanCorrupter]) -> Finding:
    ids, repeats = text(trial, min(trial.subject.max_length, 256)), Repeats()
    for group in range(trial.effort(12, 24, 100)):
        removed = np.array([corrupt(trial, ids).rebuilt[1][: len(ids)] for _ in range(8)])
        # A span at either end may be there by design, so it is no free choice.
        inner = between(~removed)
        repeats.add(inner, removed & inner, f"calls {8 * group} to {8 * group + 7}")
    fresh = repeats.finding(ALPHA / 2)

    # The released sampler favours the end, so this asks only that no quarter is left out. One
    # token from each text makes the draws independent.
    masks = [example.rebuilt[1] for example in CORRUPTING.sample(trial) if example.spans >= 4]
    quarters = np.array([4 * trial.rng.choice(np.flatnonzero(mask)) // len(mask) for mask in masks])
    shares = [
        Share("removed tokens", (quarters == at).sum(), len(masks), 0.08, 1, "quarter", str(at + 1))
        for at in range(4)
    ]
    spread = judge(shares, needed=1, alpha=ALPHA / 2)
    if not spread.verdict.held and not fresh.verdict.broken:
        return spread
    ends = {tuple(example.rebuilt[1][[0, -1]]) for example in CORRUPTING.sample(trial)}
    if fresh.verdict.held and ends == {(False, True)}:
        found = f"Every text started kept, and ended removed. {fresh.message}"
        return variant("ends_removed", found, *fresh.evidence)
    return fresh


def _spans_follow_length(examples: list[Corrupted]) -> bool:
    """Whether the number of spans is a function of the length, and not drawn."""
    kinds = {(len(example.ids), example.spans) for example in examples}
    return len(kinds) == len({length for length, _ in kinds})


def _unhampered(trial: Trial[SpanCorrupter]) -> tuple[list[Corrupted], Ids, Ids]:
    """The examples with sentinels to spare, their lengths, and how many tokens each lost."""
    subject, examples = trial.subject, CORRUPTING.sample(trial)
    lengths = np.array([len(example.ids) for example in examples])
    spans = subject.density * lengths / (subject.mean_span or 1)
    margin = 2 if _spans_follow_length(examples) else 3 * np.sqrt(spans)
    free = np.flatnonzero(spans + margin <= len(subject.sentinel_ids))
    removed = np.array([examples[index].words[1].sum() for index in free], np.int64)
    return [examples[index] for index in free], lengths[free], removed


@probe(span.DENSITY, SpanCorrupter)
def density(trial: Trial[SpanCorrupter]) -> Finding:
    rate, size, what = trial.subject.density, trial.subject.mean_span or 3, "removed tokens"
    examples, lengths, removed = _unhampered(trial)
    if not examples:
        return inconclusive(_TOO_FEW_SENTINELS)
    counts = Counts.of(lengths, 1, 0, removed)  # the special token is the EOS to come
    finding = recognise(counts, rate, [counts.eligible - 1, counts.eligible], what)
    if not finding.verdict.broken or is_fixed(counts, rate, counts.eligible):
        return finding
    # No rule counts the tokens: whole spans are drawn, and the last may miss the budget.
    long = lengths > lengths.max() / 2
    slack = (size - 1) / lengths[long].mean()
    share = clumped(
        what, removed[long].sum(), lengths[long].sum(), rate - slack, rate + slack, size
    )
    return judge([share], needed=rate / 3)


@probe(span.LENGTH, SpanCorrupter, needs=declared("mean_span"))
def length(trial: Trial[SpanCorrupter]) -> Finding:
    subject, what = trial.subject, "removed tokens that start a span"
    assert subject.mean_span
    examples, lengths, removed = _unhampered(trial)
    if not removed.any():
        return inconclusive(_TOO_FEW_SENTINELS)
    spans = np.array([example.spans for example in examples])
    # Tokens that are removed one by one still touch, by chance.
    touching = 1 / max(1 - subject.density, 0.01)
    fewest = np.minimum(removed / max(subject.mean_span, touching), lengths - removed)
    most = removed / subject.mean_span

    if _spans_follow_length(examples):  # then only rounding may move their number
        due = subject.density * lengths / subject.mean_span
        low, high = np.min([most, due, lengths - removed], axis=0), np.maximum(most, due)
        if (wrong := (spans < low - 1) | (spans > high + 1)).any():
            index = int(wrong.argmax())
            return examples[index].breach(
                f"{removed[index]} removed tokens make {spans[index]} spans, but a mean length "
                f"of {subject.mean_span:g} makes {most[index]:.1f}."
            )

    # On average, rounding moves the number by less than one, and a roll may split a span.
    fewest, most = (fewest - 0.7).clip(removed > 0), (most + 0.9).clip(None, removed)
    total = removed.sum()
    overall = Share(what, spans.sum(), total, fewest.sum() / total, most.sum() / total)
    details = series(what, "length", *bands(lengths), spans, fewest, most, removed)
    finding = judge([overall], details, needed=0.5 / subject.mean_span)
    mean = f"A span has {total / spans.sum():.2f} tokens on average. {finding.message}"
    if finding.verdict.held and subject.mean_span < touching < 1.05 * total / spans.sum():
        return variant("single_tokens", mean, *finding.evidence)
    if finding.verdict.broken and np.isclose(total / spans.sum(), touching, rtol=0.05):
        finding = finding.plus(note="If each token has a draw of its own, declare mean_span=1.")
    return replace(finding, message=mean)
