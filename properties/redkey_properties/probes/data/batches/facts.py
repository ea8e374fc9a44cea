"""What the first batches tell of the facts that were not declared. Each guess errs towards None."""

from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.probes.data.batches.records import ABSENT, Record
from redkey_properties.probes.data.returned import between
from redkey_spec.inputs import Ids, Mask
from redkey_spec.subjects.batches import Batches
from redkey_spec.subjects.data import UNSCORED

_NEARLY_ALWAYS = 0.8  # leaves room for rows that were cut short, or that are faulty
_DENSE = 0.75  # of scored tokens have a scored successor: far more than any masker selects
_FEWEST_SELECTED, _CLUMPING = 200, 0.05  # for so many more neighbours to be no coincidence


def real_tokens(tokens: Ids, keep: Mask | None, pad_id: int | None) -> Mask:
    """By the attention mask; without one, all but a run of `pad_id` at either end."""
    return between((tokens != ABSENT) & (tokens != pad_id)) if keep is None else keep


def inferred(subject: Batches, head: list[Record]) -> Batches:
    """The subject with the gaps in its facts filled."""
    aligned = [record for record in head if record.aligned]
    mask_id = _either(subject.mask_id, _mask_id(aligned))
    objective = subject.objective or _objective(subject, head, mask_id)
    masks = objective == "mlm"
    texts = [record.originals if masks and record.aligned else record.inputs for record in head]
    pad_id = _either(subject.pad_id, _pad_id(head, texts))
    guesses: dict[str, Any] = {"objective": objective, "pad_id": pad_id}
    if masks and len(aligned) == len(head):
        cls_id, sep_id = _boundaries(head, pad_id)
        guesses |= {"mask_id": mask_id, "cls_id": cls_id, "sep_id": sep_id}
        subject = replace(subject, whole_words=subject.whole_words or _clumps(head))
    elif objective == "span":
        last = [row[row != UNSCORED][-1:] for record in head for row in record.labels]
        guesses["eos_id"] = _usual(last, _NEARLY_ALWAYS)
    gaps = {key: guess for key, guess in guesses.items() if getattr(subject, key) is None}
    return replace(subject, **gaps)


def _either(first: int | None, second: int | None) -> int | None:
    return second if first is None else first


def _usual(groups: list[Ids], share: float, least: int = 8) -> int | None:
    """The token that makes up this share of them all, if there are enough to tell."""
    tokens, counts = np.unique(np.concatenate([np.zeros(0, np.int64), *groups]), return_counts=True)
    if counts.sum() < least or counts.max() < share * counts.sum():
        return None
    return int(tokens[counts.argmax()])


def _mask_id(head: list[Record]) -> int | None:
    """The usual input where the label differs from it; else the usual scored input."""
    changed, scored = [], []
    for record in head:
        # A run of one label is padding that was scored.
        at = record.scored & (record.labels != np.roll(record.labels, 1, axis=1))
        scored.append(record.inputs[at])
        changed.append(record.inputs[at & (record.inputs != record.labels)])
    return _either(_usual(changed, 0.4), _usual(scored, 0.6))


def _objective(subject: Batches, head: list[Record], mask_id: int | None) -> str:
    two_sided = (not record.aligned or record.decoder_inputs is not None for record in head)
    if len(subject.sentinel_ids) or (head and all(two_sided) and subject.mask_id is None):
        return "span"
    if subject.shifts is not None:
        return "clm"
    return "clm" if mask_id is None and _next_is_scored(head) > _DENSE else "mlm"


def _next_is_scored(head: list[Record]) -> float:
    both = sum((record.scored[:, 1:] & record.scored[:, :-1]).sum() for record in head)
    return float(both / max(sum(record.scored[:, :-1].sum() for record in head), 1))


def _clumps(head: list[Record]) -> bool:
    """Whether selected tokens stand together more than chance has them, as pieces of words do."""
    selected = sum(record.scored.sum() for record in head)
    # The rate near a selected token, wherever the padding is.
    near = sum((record.scored[:, 4:] & record.scored[:, :-4]).sum() for record in head)
    return bool(selected > _FEWEST_SELECTED and _next_is_scored(head) > near / selected + _CLUMPING)


def _pad_id(head: list[Record], texts: list[Ids]) -> int | None:
    """What the attention mask hides; else the token of which many rows end or start in a run."""
    pairs = list(zip(head, texts, strict=True))
    hidden = [
        text[~record.keep & (text != ABSENT)] for record, text in pairs if record.keep is not None
    ]
    if hidden:
        return _usual(hidden, _NEARLY_ALWAYS, least=1)
    rows = [row[row != ABSENT] for text in texts for row in text]
    ends = [end for row in rows for end in (row[:3], row[-3:]) if len(end) == 3 and not np.ptp(end)]
    return _usual([end[:1] for end in ends], _NEARLY_ALWAYS, least=max(len(rows) // 20, 1))


def _boundaries(head: list[Record], pad_id: int | None) -> tuple[int | None, int | None]:
    """CLS and SEP. A full stop may end every row too, so a token alone must never be selected."""
    rows = [
        row[real]
        for record in head
        for row, real in zip(
            record.originals, real_tokens(record.originals, record.keep, pad_id), strict=True
        )
    ]
    first, last = _usual([row[:1] for row in rows], 0.9), _usual([row[-1:] for row in rows], 0.5)
    if first is not None and last is not None and len({row[:2].tobytes() for row in rows}) > 1:
        return first, last
    labels = {int(label) for record in head for label in np.unique(record.labels)}
    return None if first in labels else first, None if last in labels else last
