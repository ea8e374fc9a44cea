"""Which objective some batches are for. It is named only on a sign of it, never by default."""

import numpy as np

from redkey_properties.batches import guesses
from redkey_properties.batches.guesses import NEARLY_ALWAYS, usual
from redkey_properties.batches.records import Record, real_tokens
from redkey_properties.subjects.batches import Batches
from redkey_spec.facts import UNSCORED

_RELATED = 0.5  # of the labels are inputs, at one shift: far more than two texts share by chance
_COPIED = 0.98  # more than even a corrected text shares with its source
_DENSE = 0.75  # of scored tokens have a scored successor: far more than any masker selects


def objective_of(subject: Batches, head: list[Record]) -> str | None:
    if declared := _declared(subject):
        return declared
    if not any(record.scored.any() for record in head):
        return None
    pad_id = guesses.pad_id(head) if subject.pad_id is None else subject.pad_id
    agreement = {steps: guesses.agreement(head, steps) for steps in (0, 1, 2, -1)}
    steps = max(agreement, key=agreement.__getitem__)
    decoded = any(record.decoder_inputs is not None for record in head)
    aligned = all(record.aligned for record in head)
    if not decoded and not aligned and (agreement[steps] > _COPIED or _end_the_inputs(head)):
        return "clm"
    if decoded or not aligned or (agreement[steps] < _RELATED and _own_lengths(head, pad_id)):
        ends = guesses.target_ends(head, pad_id)[1] is not None or subject.eos_id is not None
        return ("span" if _has_sentinels(head) else "seq2seq") if ends or decoded else None
    # In text that repeats its tokens most shifts agree, so one must stand out.
    if steps and agreement[steps] - np.median([*agreement.values()]) > _RELATED:
        return "clm"
    if guesses.mask_id(head, changed_only=True) is not None or _scattered(head, pad_id):
        return "mlm"
    return "clm" if agreement[steps] > _RELATED else None


def _declared(subject: Batches) -> str | None:
    """Outright, or by a fact that only one objective has."""
    signs = {
        "span": len(subject.sentinel_ids) > 0,
        "clm": subject.shifts is not None or bool(subject.scored) or subject.reply is not None,
        "mlm": subject.mask_id is not None,
    }
    return subject.objective or next((name for name in signs if signs[name]), None)


def _own_lengths(head: list[Record], pad_id: int | None) -> bool:
    """Whether the labels are texts of their own: one run from the start, to another length."""
    scored = [row for record in head for row in record.scored]
    sources = [row for record in head for row in record.unpadded(record.inputs, pad_id)]
    opening = np.array([row[0] and (row[1:] <= row[:-1]).all() for row in scored])
    apart = abs(np.array([row.sum() for row in scored]) - [len(row) for row in sources])
    return bool(opening.mean() > NEARLY_ALWAYS and (apart > 1).mean() > 1 - NEARLY_ALWAYS)


def _end_the_inputs(head: list[Record]) -> bool:
    """Whether each row's labels are its last inputs: a reply's, without any for its prompt."""
    inputs = (row for record in head for row in record.unpadded(record.inputs, None))
    labels = (row[row != UNSCORED] for record in head for row in record.labels)
    ends = [np.array_equal(ids[-len(end) :], end) for ids, end in zip(inputs, labels, strict=True)]
    return bool(np.mean(ends) > NEARLY_ALWAYS)


def _has_sentinels(head: list[Record]) -> bool:
    """Whether the targets open with one token, which stands once within each source."""
    first = usual([row[:1] for row in guesses.targets(head)])
    within = [(record.inputs[:, 1:] == first).sum(axis=1) == 1 for record in head]
    return first is not None and bool(np.concatenate(within).mean() > NEARLY_ALWAYS)


def _scattered(head: list[Record], pad_id: int | None) -> bool:
    """Short replies are few tokens too, but they end a row, or all end in one token."""
    if guesses.next_is_scored(head) > _DENSE:
        return False
    lasts, final = [], []
    for record in head:
        ends = record.scored & ~np.pad(record.scored[:, 1:], ((0, 0), (0, 1)))
        real = real_tokens(record.originals, record.keep, pad_id)
        lasts.append(record.labels[ends])
        final.append(np.cumsum(real[:, ::-1], axis=1)[:, ::-1][ends] <= 2)
    # Labels that were taken after masking end in one token too, but are mostly that token.
    closing = usual(lasts) is not None and guesses.mask_id(head) is None
    return bool(np.concatenate(final).mean() < 1 / 2 and not closing)
