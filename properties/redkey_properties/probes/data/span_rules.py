"""What must hold of every span-corrupted text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from hypothesis import strategies as st

from redkey_impl.objectives import Flags, Ids
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, skipped, variant
from redkey_properties.engine.registry import probe
from redkey_properties.probes.data.drawing import edge_lengths, spread_lengths, text
from redkey_properties.probes.data.exact import Experiment
from redkey_properties.probes.data.returned import excerpt, first_difference, parts, token_ids
from redkey_properties.probes.data.span_layout import (
    Layout,
    decoder_input_rule,
    eos_rule,
    sentinel_rule,
)
from redkey_spec.claim import Claim
from redkey_spec.claims import span
from redkey_spec.subjects.data import UNSCORED, SpanCorrupter


@dataclass(frozen=True)
class Corrupted(Layout):
    ids: Ids

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.ids)

    @property
    def traits(self) -> set[str]:
        return {"every sentinel in use"} if self.exhausted else set()

    @property
    def shown(self) -> dict[str, Ids]:
        return {"text": self.ids} | super().shown

    @property
    def exhausted(self) -> bool:
        return self.spans >= len(self.sentinels)

    @property
    def surplus(self) -> int:
        """How many more tokens of text source and target hold than there were."""
        return sum(int(words.sum()) for words in self.words) - len(self.ids)

    @cached_property
    def words(self) -> tuple[Flags, Flags]:
        """Where source and target hold text."""
        in_source, in_target = self.marks
        return ~in_source & (self.source != self.eos_id), ~in_target & (self.target != self.eos_id)

    @cached_property
    def rebuilt(self) -> tuple[Ids, Flags]:
        """The text that source and target spell, and which of its tokens come from the target."""
        in_source, in_target = self.words
        # Kept run i comes before span i, so their turns are 2i and 2i + 1.
        kept_turn = 2 * self.marks[0].cumsum()[in_source]
        span_turn = 2 * (self.marks[1].cumsum()[in_target] - self.opens) + 1
        order = np.concatenate([kept_turn, span_turn]).argsort(kind="stable")
        tokens = np.concatenate([self.source[in_source], self.target[in_target]])
        return tokens[order], order >= len(kept_turn)


def corrupt(context: ProbeContext[SpanCorrupter], ids: Ids) -> Corrupted:
    subject = context.subject
    names = "source", "target", "decoder input"
    source, target, *rest = parts(context.call("corrupt", ids), *names, optional=1)
    source = token_ids(source, names[0], 1, subject.vocab_size)
    target = token_ids(target, names[1], 1, subject.vocab_size, subject.ignore_label)
    given = token_ids(rest[0], names[2], 1, subject.vocab_size) if rest else None
    source, target = (_without_padding(row, subject) for row in (source, target))
    return Corrupted(source, target, given, context.cached(_sentinels), subject.eos_id, ids)


def _sentinels(context: ProbeContext[SpanCorrupter]) -> Ids:
    return np.array([int(token) for token in context.subject.sentinel_ids])


def _without_padding(row: Ids, subject: SpanCorrupter) -> Ids:
    padding = row == UNSCORED
    if subject.pad_id != subject.eos_id:
        padding |= row == subject.pad_id
    return row[: np.flatnonzero(~padding).max(initial=-1) + 1]


def _survey(context: ProbeContext[SpanCorrupter]) -> list[int]:
    subject, limit = context.subject, context.subject.max_length
    calls, usual = context.effort(150, 600, 4000), min(limit, 640)
    # Sentinels run out first for the closing one, within a span or so of this length.
    per_span = (subject.mean_span or 1) / subject.density
    last = (len(subject.sentinel_ids) + np.arange(-2, 3, 0.5)) * per_span
    return [
        *edge_lengths(context, 2, limit),
        *spread_lengths(context, 2, usual, calls),
        *spread_lengths(context, usual // 2 + 1, usual, calls),
        *spread_lengths(context, usual, limit, calls // 20),
        *(int(length) for length in last if 2 <= length <= limit),
    ]


CORRUPTING = Experiment[int, Corrupted](
    lambda context, length: corrupt(context, text(context, length)),
    _survey,
    lambda subject, longest: st.integers(2, min(longest, subject.max_length)),
)


@probe(span.output, SpanCorrupter)
def output(context: ProbeContext[SpanCorrupter]) -> Finding:
    return CORRUPTING.coverage(context)


@probe(span.eos, SpanCorrupter)
def eos(context: ProbeContext[SpanCorrupter]) -> Finding:
    usually = np.mean([example.source_ends for example in CORRUPTING.sample(context)]) > 0.5

    def rule(example: Corrupted) -> Finding | None:
        if example.source_ends == usually:
            return eos_rule(example)
        message = "Some sources end in EOS, and others do not. This one is of the rarer kind."
        return eos_rule(example) or example.breach(message, len(example.source) - 1)

    finding = CORRUPTING.hold(context, rule)
    if finding.verdict.held and not usually:
        return variant("target_only", finding.message, excerpt(CORRUPTING.sample(context)[0].shown))
    return finding


def _leak_rule(example: Corrupted) -> Finding | None:
    kept, removed = example.source[example.words[0]], example.target[example.words[1]]
    # A sentinel that is not reserved stands on both sides too, but is another claim's fault.
    unmarked = example.sentinels[0] not in np.append(example.source, example.target)
    if len(kept) + len(removed) <= len(example.ids) or example.exhausted or unmarked:
        return None
    tokens, counts = np.unique(example.ids, return_counts=True)
    for token in np.intersect1d(kept, removed):
        if 0 < counts[tokens == token].sum() < (kept == token).sum() + (removed == token).sum():
            message = f"The target holds {token}, which the source still shows."
            return example.breach(message, int((example.source == token).argmax()))
    return None


def _sentinels_rule(example: Corrupted) -> Finding | None:
    if example.exhausted and example.surplus > 0:
        return example.breach(
            f"All {len(example.sentinels)} sentinels are in use, and source and target hold more "
            "other ids than the text. Limit the number of spans, or lower max_length.",
            int(np.flatnonzero(example.marks[0])[-1]),
        )
    if not example.spans and example.words[1].any():
        return example.breach("The target has text, but the source has no declared sentinel.")
    return sentinel_rule(example)


def rebuild_rule(example: Corrupted) -> Finding | None:
    rebuilt, removed = example.rebuilt
    if (column := first_difference(rebuilt, example.ids)) is not None:
        return failed(
            f"Source and target spell {len(rebuilt)} tokens, which differ from the text's "
            f"{len(example.ids)} at position {column}.",
            excerpt(example.shown | {"rebuilt": rebuilt}, column),
        )
    runs = (np.diff(removed, prepend=False) & removed).sum()
    if runs != example.spans:
        return example.breach(f"{example.spans} sentinels stand for {runs} removed spans.")
    return None


def _beneath(context: ProbeContext[SpanCorrupter]) -> dict[Claim, Callable[[Corrupted], object]]:
    # A target without EOS was cut short, unless none has one.
    sample = CORRUPTING.sample(context)
    some_end = not all(map(eos_rule, sample))
    # Tokens that get lost leave some spans empty, and others only short.
    loses = any(example.surplus < 0 and _sentinels_rule(example) for example in sample)
    return {
        span.eos: lambda example: some_end and eos_rule(example),
        span.no_leak: lambda example: example.surplus > 0,
        span.sentinels: lambda example: _sentinels_rule(example) or (loses and example.surplus < 0),
    }


@probe(span.no_leak, SpanCorrupter)
def no_leak(context: ProbeContext[SpanCorrupter]) -> Finding:
    return CORRUPTING.hold(context, _leak_rule)


@probe(span.sentinels, SpanCorrupter)
def sentinels(context: ProbeContext[SpanCorrupter]) -> Finding:
    finding = CORRUPTING.hold(context, _sentinels_rule, _beneath(context))
    if not finding.verdict.held:
        return finding
    examples = [e for e in CORRUPTING.sample(context) if e.spans and not _sentinels_rule(e)]
    if mixed := _mixed_layouts(examples):
        return mixed
    for name, departures in {
        "no_opening_sentinel": [example for example in examples if not example.opens],
        "no_closing_sentinel": [example for example in examples if not example.closes],
    }.items():
        if departures:
            return variant(name, finding.message, excerpt(departures[0].shown))
    return finding


def _mixed_layouts(examples: list[Corrupted]) -> Finding | None:
    """A layout leaves out a sentinel by rule: always, or if that end of the text is removed."""
    seen: dict[tuple[str, bool], bool] = {}
    for example in examples:
        if example.exhausted or eos_rule(example) or rebuild_rule(example):
            continue
        first, last = example.rebuilt[1][[0, -1]]
        for end, present in (
            (("opening", first), example.opens),
            (("closing", last), example.closes),
        ):
            if seen.setdefault(end, present) != present:
                return example.breach(
                    f"Of texts that are alike at that end, some targets have the {end[0]} "
                    "sentinel, and others do not."
                )
    return None


@probe(span.rebuilds, SpanCorrupter)
def rebuilds(context: ProbeContext[SpanCorrupter]) -> Finding:
    return CORRUPTING.hold(context, rebuild_rule, _beneath(context))


@probe(span.decoder_input, SpanCorrupter)
def decoder_input(context: ProbeContext[SpanCorrupter]) -> Finding:
    if all(example.decoder_input is None for example in CORRUPTING.sample(context)):
        return skipped("Let `corrupt` return the decoder's input as a third item.")

    def rule(example: Corrupted) -> Finding | None:
        if example.decoder_input is None:
            return example.breach("Other calls return the decoder's input, but this one does not.")
        return decoder_input_rule(example, context.subject.start_id)

    return CORRUPTING.hold(context, rule)
