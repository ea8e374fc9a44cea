"""Texts for a span corrupter, and the measures of what it removed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from redkey_properties.batches.records import between, with_unscored
from redkey_properties.data.harness.collator import (
    Collator,
    DataCase,
    Exchange,
    advice_on_error,
    in_arrays,
)
from redkey_properties.data.harness.counts import first_that_fits
from redkey_properties.data.harness.repeats import Repeats
from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.judges import judged, require
from redkey_properties.subjects.data import SpanCorrupter
from redkey_spec.claims import span
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import all_hold
from redkey_spec.results import Verdict
from redkey_spec.row_counts import Count, Histogram, candidates

TOO_FEW_SENTINELS = "With so few sentinels, no length is sure to have enough."
REPEATED = "The spans repeat from call to call, so a deviation may be one unlucky draw."
_SHORTEST_QUARTERED = 16  # tokens
_REPEATED_TEXT, _GROUP = 256, 8  # its tokens; and calls on it that are compared as one batch
_ROUNDING = 1.5  # tokens, by which a count that is not drawn may miss its share


@dataclass(frozen=True, eq=False, kw_only=True)
class Corrupted(span.SpanExample):
    """Several claims ask which others it breaks, so that is kept."""

    text: Ids

    @cached_property
    def ends_well(self) -> bool:
        return all_hold(span.eos(self, self.source_ends))

    @cached_property
    def has_right_sentinels(self) -> bool:
        return all_hold(span.sentinels(self))

    @cached_property
    def is_traceable(self) -> bool:
        return all_hold(span.rebuilds(self, self.text))

    @property
    def removed(self) -> Mask:
        return self.rebuilt[1]


class CorrupterCaller(Collator[SpanCorrupter]):
    def planned_shapes(self) -> list[int]:
        subject, lengths = self.subject, self.lengths
        calls, usual = self.trial.effort(150, 600, 4000), lengths.nearest(640)
        # Sentinels run out first for the closing one, within a span or so of this length.
        per_span = (subject.mean_span or 1) / subject.density
        last = (len(subject.sentinel_ids) + np.arange(-2, 3, 0.5)) * per_span
        return [
            *lengths.edges(),
            *lengths.spread(calls, longest=usual),
            *lengths.spread(calls, usual // 2 + 1, usual),
            *lengths.spread(calls // 20, shortest=usual),
            *(int(length) for length in last if lengths.shortest <= length <= lengths.longest),
        ]

    def conditions(self, view: Corrupted) -> set[str]:
        return {"every sentinel in use"} if view.exhausted else set()

    def send(self, case: DataCase) -> Exchange:
        return self.corrupt(self.text(case.shape, case.tokens))

    def corrupt(self, text: Ids) -> Exchange:
        with advice_on_error(len(text)):
            return Exchange(text, in_arrays(self.trial.call("corrupt", text), parts=3))

    def view(self, given: Ids, returned: Any) -> Corrupted:
        subject = self.subject
        require(span.output(returned, subject.vocab_size, subject.ignore_label))
        source, target = returned[:2]
        decoder_input = returned[2] if len(returned) > 2 else None
        source, target = map(self._unpadded, (source, with_unscored(target, subject.ignore_label)))
        return Corrupted(source, target, self._sentinels, subject.eos_id, decoder_input, text=given)

    @cached_property
    def _sentinels(self) -> Ids:
        return np.array([int(token) for token in self.subject.sentinel_ids])

    def _unpadded(self, row: Ids) -> Ids:
        padding = row == UNSCORED
        if self.subject.pad_id not in (None, self.subject.eos_id):
            padding |= row == self.subject.pad_id
        return row[: np.flatnonzero(~padding).max(initial=-1) + 1] if padding[-1:].any() else row

    @cached_property
    def traceable(self) -> list[Corrupted]:
        """Beside a known failure, the texts shorter than any whose spans can't be traced."""
        if not self.trial.known_to_fail(span.eos, span.no_leak, span.sentinels, span.rebuilds):
            return self.sample
        limit = min((len(e.text) for e in self.sample if not e.is_traceable), default=np.inf)
        if not (examples := [e for e in self.sample if len(e.text) < limit]):
            raise Stop(inconclusive("A known failure hides which tokens were removed."))
        return examples

    @cached_property
    def by_sentinels(self) -> tuple[list[Corrupted], list[Corrupted]]:
        """The examples with sentinels to spare, and those whose sentinels may have run out."""
        subject, texts = self.subject, removals(self.traceable)
        spans = subject.density * texts.lengths / (subject.mean_span or 1)
        margin = 2 if texts.follow_the_length else 3 * np.sqrt(spans)
        free = spans + margin <= len(subject.sentinel_ids)
        return list(compress(self.traceable, free)), list(compress(self.traceable, ~free))

    @cached_property
    def sources_end(self) -> bool:
        """Whether they usually end in EOS."""
        return 2 * sum(example.source_ends for example in self.sample) > len(self.sample)

    @cached_property
    def some_end_well(self) -> bool:
        return any(example.ends_well for example in self.sample)

    @cached_property
    def loses_tokens(self) -> bool:
        return any(e.size < len(e.text) and not e.has_right_sentinels for e in self.sample)

    def repeats_its_draws(self, counts: Ids, lengths: Ids) -> bool:
        """Whether the counts come from draws that repeat, and not from rounding a share."""
        off = abs(counts - lengths * counts.sum() / lengths.sum())
        return self.trial.known_to_fail(span.random) and bool(off.max() > _ROUNDING)


def removals(examples: Sequence[Corrupted]) -> span.Removals:
    counts = [(len(e.text), np.count_nonzero(e.words[1]), e.spans) for e in examples]
    return span.Removals(*np.array(counts, np.int64).reshape(-1, 3).T)


def one_of_each_layout(corrupter: CorrupterCaller) -> tuple[Corrupted, ...]:
    """Of the examples that are otherwise sound, and have sentinels to spare."""
    found: dict[object, Corrupted] = {}
    for each in corrupter.sample:
        layout = each.opens, each.closes, *each.removed[:1].tolist(), *each.removed[-1:].tolist()
        is_new = each.spans and not each.exhausted and layout not in found
        if is_new and each.has_right_sentinels and each.ends_well and each.is_traceable:
            found[layout] = each
    return tuple(found.values())


class SpanPlaces:
    """Where the spans fell: in the sample, and in many calls on one text."""

    def __init__(self, corrupter: CorrupterCaller) -> None:
        trial, examples = corrupter.trial, corrupter.traceable
        longest = min(max(len(example.text) for example in examples), _REPEATED_TEXT)
        text, calls = corrupter.text(corrupter.lengths.nearest(longest)), trial.effort(12, 24, 100)
        again = (corrupter.viewed(corrupter.corrupt(text)) for _ in range(_GROUP * calls))
        self.again: list[Corrupted] = [example for example in again if example.is_traceable]
        if not self.again:
            raise Stop(inconclusive("The spans of a repeated text could not be traced."))
        self.masks = [example.removed for example in examples]
        removed, self.repeats = np.array([example.removed for example in self.again]), Repeats()
        for call in range(0, len(removed), _GROUP):
            # A span at either end may be there by design, so it is no free choice.
            inner = between(~(group := removed[call : call + _GROUP]))
            self.repeats.add(inner, group & inner, lambda row, call=call: f"call {call + row}")
        # Unless the noise is only a tail. One token of each text keeps the draws apart.
        long = (mask for mask in (*self.masks, *removed) if len(mask) >= _SHORTEST_QUARTERED)
        free = [mask for mask in long if (mask[:-1] & ~mask[1:]).any()]
        picked = [trial.rng.choice(np.flatnonzero(mask)) / len(mask) for mask in free]
        self.places: Floats = np.array(picked)


class Densities:
    """How much was removed of the texts with sentinels to spare, and of the others."""

    def __init__(self, corrupter: CorrupterCaller) -> None:
        self.free, self.scarce = map(removals, corrupter.by_sentinels)
        self.seen = seen = Histogram.of(self.free.lengths, 0, 0, self.free.removed)
        self.count: Count | None = None  # unless whole spans are drawn, and no tokens counted
        if len(seen.rows):
            density = corrupter.subject.density
            ways = candidates(seen, span.ways_to_count(seen.eligible, density), density)
            self.count = first_that_fits(ways, lambda count: span.density(seen, count, density))
            if not seen.selected.any() or seen.is_fixed(density, seen.eligible):
                self.count = self.count or ways[-1]


class SpanLengths:
    """Of the texts with sentinels to spare."""

    def __init__(self, corrupter: CorrupterCaller) -> None:
        subject, (examples, _) = corrupter.subject, corrupter.by_sentinels
        if not examples:
            raise Stop(inconclusive(TOO_FEW_SENTINELS))
        self.density, self.texts = subject.density, removals(examples)
        if corrupter.trial.known_to_fail(span.density):  # then they may run out sooner
            self.density = self.texts.removed.sum() / self.texts.lengths.sum()
            examples = [each for each in examples if each.spans < len(subject.sentinel_ids) - 1]
            self.texts = removals(examples)
        if not self.texts.removed.any():
            raise Stop(inconclusive("No token was removed."))
        if corrupter.repeats_its_draws(self.texts.spans, self.texts.lengths):
            raise Stop(inconclusive(REPEATED))
        self.mean = self.texts.removed.sum() / self.texts.spans.sum()
        # Whether each token has a draw of its own, and the mean length of the runs that makes.
        self.own_draws: Verdict = judged([span.own_draws([e.removed for e in examples])]).verdict
        self.by_chance = 1 if self.own_draws.broken else 1 / max(1 - self.density, 0.01)
