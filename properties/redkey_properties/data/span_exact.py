"""What must hold of every span-corrupted text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from redkey_properties.data.drawing import (
    advice_on_error,
    drawn_lengths,
    edge_lengths,
    nearest_length,
    spread_lengths,
    text,
)
from redkey_properties.data.mends import naming_slips_of
from redkey_properties.data.returned import (
    excerpt,
    first_broken,
    parts,
    reject,
    whole_numbers,
    with_unscored,
)
from redkey_properties.data.runner import DataRunner
from redkey_properties.engine.findings import Finding, failed, skipped, variant
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import SpanCorrupter
from redkey_spec.claim import Claim
from redkey_spec.claims import span
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids


@dataclass(frozen=True)
class Corrupted(span.Example):
    ids: Ids
    decoder_input: Ids | None

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.ids)

    @property
    def conditions(self) -> set[str]:
        return {"every sentinel in use"} if self.exhausted else set()

    @property
    def shown(self) -> dict[str, Ids]:
        return {"text": self.ids, "source": self.source, "target": self.target}

    def failure(self, message: str) -> Finding:
        return failed(message, excerpt(self.shown))

    # Several claims ask for these, so each is kept.
    @cached_property
    def eos_failure(self) -> Finding | None:
        return first_broken(span.eos(self, self.source_ends), self.shown)

    @cached_property
    def sentinel_failure(self) -> Finding | None:
        return first_broken(span.sentinels(self, self.ids), self.shown)

    @cached_property
    def rebuild_failure(self) -> Finding | None:
        shown = self.shown | {"rebuilt": self.rebuilt[0]}
        return first_broken(span.rebuilds(self, self.ids), shown)


def corrupt(trial: Trial[SpanCorrupter], ids: Ids) -> Corrupted:
    subject = trial.subject
    names = "source", "target", "decoder input"
    with advice_on_error(len(ids)):
        value = trial.call("corrupt", ids)
    returned = zip(names, parts(value, *names, optional=1), strict=False)
    inputs = {name: whole_numbers(row, name, 1) for name, row in returned}
    target, facts = inputs.pop("target"), (subject.vocab_size, subject.ignore_label)
    if not span.output(inputs.values(), target, *facts):
        reject(inputs, {"target": target}, *facts)
    source = _without_padding(inputs["source"], subject)
    target = _without_padding(with_unscored(target, subject.ignore_label), subject)
    sentinels, given = trial.cached(_sentinels), inputs.get("decoder input")
    return Corrupted(source, target, sentinels, subject.eos_id, ids, given)


def _sentinels(trial: Trial[SpanCorrupter]) -> Ids:
    return np.array([int(token) for token in trial.subject.sentinel_ids])


def _without_padding(row: Ids, subject: SpanCorrupter) -> Ids:
    padding = row == UNSCORED
    if subject.pad_id != subject.eos_id:
        padding |= row == subject.pad_id
    return row[: np.flatnonzero(~padding).max(initial=-1) + 1]


def _planned(trial: Trial[SpanCorrupter]) -> list[int]:
    subject = trial.subject
    shortest, limit = subject.shortest, subject.max_length
    calls, usual = trial.effort(150, 600, 4000), nearest_length(subject, 640)
    # Sentinels run out first for the closing one, within a span or so of this length.
    per_span = (subject.mean_span or 1) / subject.density
    last = (len(subject.sentinel_ids) + np.arange(-2, 3, 0.5)) * per_span
    return [
        *edge_lengths(trial, shortest, limit),
        *spread_lengths(trial, shortest, usual, calls),
        *spread_lengths(trial, nearest_length(subject, usual // 2 + 1), usual, calls),
        *spread_lengths(trial, usual, limit, calls // 20),
        *(int(length) for length in last if shortest <= length <= limit),
    ]


CORRUPTING = DataRunner[int, Corrupted](
    lambda trial, length: corrupt(trial, text(trial, length)),
    _planned,
    drawn_lengths,
)


@probe(span.output, SpanCorrupter)
@naming_slips_of("corrupt", CORRUPTING)
def output(trial: Trial[SpanCorrupter]) -> Finding:
    return CORRUPTING.check(trial)


@probe(span.eos, SpanCorrupter)
def eos(trial: Trial[SpanCorrupter]) -> Finding:
    usually = np.mean([example.source_ends for example in CORRUPTING.sample(trial)]) > 0.5

    def test(example: Corrupted) -> Finding | None:
        return first_broken(span.eos(example, bool(usually)), example.shown)

    finding = CORRUPTING.check(trial, test)
    if finding.verdict.held and not usually:
        return variant("target_only", finding.message, excerpt(CORRUPTING.sample(trial)[0].shown))
    return finding


def _leak(example: Corrupted) -> Finding | None:
    finding = first_broken(span.no_leak(example, example.ids), example.shown)
    if not finding or example.exhausted:
        return None
    # A sentinel that is not reserved stands on both sides too, but is another claim's fault.
    return finding if example.sentinel_ids[0] in np.append(example.source, example.target) else None


def _beneath(trial: Trial[SpanCorrupter]) -> dict[Claim, Callable[[Corrupted], object]]:
    # A target without EOS was cut short, unless none has one.
    sample = CORRUPTING.sample(trial)
    some_end = not all(example.eos_failure for example in sample)
    # Tokens that get lost leave some spans empty, and others only short.
    loses = any(e.size < len(e.ids) and e.sentinel_failure for e in sample)
    return {
        span.eos: lambda e: some_end and e.eos_failure,
        span.no_leak: lambda e: e.size > len(e.ids),
        span.sentinels: lambda e: e.sentinel_failure or (loses and e.size < len(e.ids)),
    }


@probe(span.no_leak, SpanCorrupter)
def no_leak(trial: Trial[SpanCorrupter]) -> Finding:
    return CORRUPTING.check(trial, _leak)


@probe(span.sentinels, SpanCorrupter)
def sentinels(trial: Trial[SpanCorrupter]) -> Finding:
    finding = CORRUPTING.check(trial, lambda e: e.sentinel_failure, _beneath(trial))
    if not finding.verdict.held:
        return finding
    examples = [e for e in CORRUPTING.sample(trial) if e.spans and not e.sentinel_failure]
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
        if example.exhausted or example.eos_failure or example.rebuild_failure:
            continue
        first, last = example.rebuilt[1][[0, -1]]
        for end, present in (
            (("opening", first), example.opens),
            (("closing", last), example.closes),
        ):
            if seen.setdefault(end, present) != present:
                return example.failure(
                    f"Of texts that are alike at that end, some targets have the {end[0]} "
                    "sentinel, and others do not."
                )
    return None


@probe(span.rebuilds, SpanCorrupter)
def rebuilds(trial: Trial[SpanCorrupter]) -> Finding:
    return CORRUPTING.check(trial, lambda e: e.rebuild_failure, _beneath(trial))


def decoder_input_failure(given: Ids, target: Ids, start_id: int | None) -> Finding | None:
    shown = {"target": target, "decoder input": given}
    return first_broken(span.decoder_input(given, target, start_id), shown)


@probe(span.decoder_input, SpanCorrupter)
def decoder_input(trial: Trial[SpanCorrupter]) -> Finding:
    if all(example.decoder_input is None for example in CORRUPTING.sample(trial)):
        return skipped("Let `corrupt` return the decoder's input as a third item.")

    def test(example: Corrupted) -> Finding | None:
        if example.decoder_input is None:
            return example.failure("Other calls return the decoder's input, but this one does not.")
        return decoder_input_failure(example.decoder_input, example.target, trial.subject.start_id)

    return CORRUPTING.check(trial, test)
