"""One pass over the batches, in constant memory, for all claims."""

from collections.abc import Iterator
from itertools import chain

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, Stop, passed, skipped
from redkey_properties.engine.registry import probe
from redkey_properties.probes.data.batches.facts import inferred
from redkey_properties.probes.data.batches.records import Record, read
from redkey_properties.probes.data.batches.tallies import TALLIES, Tally
from redkey_spec.errors import UsageError
from redkey_spec.subjects.batches import Batches

_HEAD = 50_000  # tokens from which undeclared facts are inferred
_FACTS = "objective", "mask_id", "cls_id", "sep_id", "pad_id", "eos_id", "whole_words"


def _records(context: ProbeContext[Batches]) -> Iterator[Record]:
    """Up to a limit: a pipeline may never end."""
    stream, allowance = context.call("start"), context.effort(10**6, 2 * 10**7, 10**9)
    while allowance > 0:
        try:
            drawn = context.call("draw", stream)
        except Stop as stop:
            if isinstance(stop.__context__, UsageError):  # a damaged file is no verdict
                raise stop.__context__ from None
            raise
        if not drawn:
            return
        record = read(drawn[0], context.subject)
        allowance -= max(record.inputs.size, 64)
        if record.inputs.size and record.labels.size:
            yield record


def _tally(context: ProbeContext[Batches]) -> Tally:
    records, head, stop = _records(context), list[Record](), None
    try:
        tokens = 0
        while tokens < _HEAD and (record := next(records, None)):
            head.append(record)
            tokens += record.inputs.size
    except Stop as early:
        stop = early
    if not head and not stop:
        raise UsageError("Batches: there is no batch. An iterator can be read only once.")
    facts = inferred(context.subject, head)
    tally = TALLIES[facts.objective](facts)
    try:
        for record in chain(head, records):
            tally.add(record)
    except Stop as late:
        stop = late
    if stop:
        where = f"In batch {tally.batches + 1:,}."
        tally.failures |= dict.fromkeys(tally.CLAIMS[:1], stop.finding.plus(note=where))
    return tally


def decide(context: ProbeContext[Batches]) -> Finding:
    tally, subject = context.cached(_tally), context.subject
    if context.claim not in tally.CLAIMS:
        other = f'These batches are for objective="{tally.facts.objective}".'
        return skipped(other if tally.batches else "No batch could be read.")
    if broken := tally.failures.get(tally.CLAIMS[0]):
        return broken
    finding = tally.finding(context.claim)
    guessed = ", ".join(
        f"{name}={getattr(tally.facts, name)}"
        for name in _FACTS
        if getattr(tally.facts, name) != getattr(subject, name)
    )
    if guessed and context.claim is tally.CLAIMS[0]:
        return passed(f"{finding.message} Inferred: {guessed}.")
    if guessed and finding.verdict.broken:
        return finding.plus(note=f"Inferred: {guessed}. If one is wrong, declare it.")
    return finding


for _kind in TALLIES.values():
    for _claim in _kind.CLAIMS:
        probe(_claim, Batches)(decide)
