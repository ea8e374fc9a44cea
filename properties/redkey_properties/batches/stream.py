"""One pass over the batches, in constant memory, for all claims."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.columns import CHECK_THE_WINDOWS
from redkey_properties.batches.facts import Facts, facts_of
from redkey_properties.batches.reading import Reading
from redkey_properties.batches.records import Record
from redkey_properties.batches.tallies.chats import ChatTally
from redkey_properties.batches.tallies.learning import LearningTally
from redkey_properties.batches.tallies.masked import MaskedTally
from redkey_properties.batches.tallies.next_token import NextTokenTally
from redkey_properties.batches.tallies.packing import PackingTally
from redkey_properties.batches.tallies.repetition import RepetitionTally
from redkey_properties.batches.tallies.start import StartTally
from redkey_properties.batches.tallies.tally import FEWEST_ROWS, Tally
from redkey_properties.batches.tallies.two_sided import PairsTally, SpanTally
from redkey_properties.batches.tokenizer import Tokenizer
from redkey_properties.engine.findings import Finding, Stop, inconclusive, skipped
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.batches import OBJECTIVES, Batches
from redkey_spec.claim import Claim
from redkey_spec.claims import clm, stream
from redkey_spec.errors import UsageError
from redkey_spec.results import Verdict

# Undeclared facts are inferred from so many tokens, or from more if those hold too few labels.
_HEAD, _LONGEST_HEAD = 50_000, 400_000
_OF_ANY = LearningTally, RepetitionTally, StartTally
# By objective. The first tally's first claim is about the form of the batches.
_TALLIES: dict[str | None, tuple[type[Tally], ...]] = {
    "mlm": (MaskedTally, *_OF_ANY, PackingTally),
    "clm": (NextTokenTally, *_OF_ANY, PackingTally, ChatTally),
    "span": (SpanTally, *_OF_ANY),
    "seq2seq": (PairsTally, *_OF_ANY),
    None: _OF_ANY,
}
_UNTOLD = (
    "The objective can't be told: the labels are neither the inputs, masked or shifted, nor "
    f"targets that end in one token. Declare objective= as one of {', '.join(OBJECTIVES)}."
)
_ONLY_IDS = f"There are only ids, and no labels. Check their loader too, as in {CHECK_THE_WINDOWS}."
_ABOUT_IDS = clm.output, stream.advances, stream.varied, stream.start


@dataclass(frozen=True)
class _Outcome:
    facts: Facts
    tallies: list[Tally]
    broken: Finding | None  # the batch that could not be read
    only_ids: bool
    coverage: str


def _head(records: Iterator[Record]) -> list[Record]:
    head, tokens, labelled = [], 0, 0
    for record in records:
        head.append(record)
        tokens, labelled = tokens + record.inputs.size, labelled + _labelled([record])
        if tokens >= (_HEAD if labelled >= FEWEST_ROWS else _LONGEST_HEAD):
            break
    return head


def _labelled(records: list[Record]) -> int:
    return sum(int(record.scored.any(axis=1).sum()) for record in records)


def _read_all(trial: Trial[Batches]) -> _Outcome:
    subject = trial.subject
    tokenizer = None if subject.tokenizer is None else Tokenizer.of(subject.tokenizer)
    reading = Reading(trial, subject.vocab_size or (tokenizer.size if tokenizer else None))
    records = reading.records()
    head = telling = _head(records)
    if not head and not reading.broken:
        raise UsageError("Batches: there is no batch. An iterator can be read only once.")
    if _labelled(head) < FEWEST_ROWS:  # sorting may put the rows that were cut short first
        telling = head + [record for record in reading.glance if record.scored.any()]
    if reading.only_ids:
        subject = replace(subject, objective="clm", shifts=False)
    facts = facts_of(subject, tokenizer, telling)
    if reading.broken and not facts.objective:  # some claim must carry the failure
        facts = replace(facts, objective=OBJECTIVES[0])
    first = [
        Batch(record, facts)
        for record in telling
        if record.aligned or facts.objective not in ("clm", "mlm")
    ]
    tallies = [kind(facts, first) for kind in _TALLIES[facts.objective]]
    for record in chain(head, records):
        batch = Batch(record, facts)
        try:
            for tally in tallies:
                tally.add(batch)
        except Stop as stop:
            return _Outcome(facts, tallies, stop.finding, reading.only_ids, "")
    for tally in tallies:
        tally.to_the_end = reading.to_the_end
    coverage = f"{reading.coverage} {_ONLY_IDS}".strip() if reading.only_ids else reading.coverage
    return _Outcome(facts, tallies, reading.broken, reading.only_ids, coverage)


def decide(trial: Trial[Batches]) -> Finding:
    outcome = trial.cached(_read_all)
    if outcome.only_ids and trial.claim not in _ABOUT_IDS:
        return skipped(_ONLY_IDS)
    finding = _finding(outcome, trial.claim)
    if finding.verdict is Verdict.SKIPPED or outcome.broken:
        return finding
    return replace(finding, coverage=outcome.coverage)


def _finding(outcome: _Outcome, claim: Claim) -> Finding:
    facts, first = outcome.facts, outcome.tallies[0]
    tally = next((each for each in outcome.tallies if claim in each.CLAIMS), None)
    if tally is None:
        if facts.objective is None:
            return skipped("The objective is not known.")
        other = f'These batches are for objective="{facts.objective}".'
        return skipped(other if first.batches else "No batch could be read.")
    finding = outcome.broken or tally.finding(claim)
    if facts.objective is None:
        return inconclusive(_UNTOLD) if finding.verdict.held else finding
    guessed = ", ".join(f"{name}={value}" for name, value in facts.guessed.items())
    if guessed and finding.verdict.broken:
        return finding.plus(note=f"Inferred: {guessed}. If one is wrong, declare it.")
    if guessed and claim in (first.CLAIMS[0], stream.scored):  # a passing run shows the latter
        duty = " So the loss must not shift the labels." if facts.guessed.get("shifts") else ""
        return finding.adding(f"Inferred: {guessed}.{duty}")
    return finding


for _kind in {kind for kinds in _TALLIES.values() for kind in kinds}:
    for _claim in _kind.CLAIMS:
        probe(_claim, Batches)(decide)
