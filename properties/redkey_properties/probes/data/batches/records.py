"""One batch, under any of the usual names and shapes, as padded arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from redkey_impl.objectives.next_token import pad
from redkey_properties.engine.frameworks import to_numpy
from redkey_properties.probes.data.returned import (
    brief,
    malformed,
    require_ids,
    same_shape,
    whole_numbers,
    with_unscored,
)
from redkey_spec.errors import UsageError
from redkey_spec.inputs import Ids, Mask
from redkey_spec.subjects.batches import Batches
from redkey_spec.subjects.data import UNSCORED

ABSENT = -1  # fills the inputs beyond the end of a ragged row

_NAMES = {
    "inputs": "input_ids inputs input ids tokens source source_ids src_tokens src x",
    "labels": "labels label label_ids masked_lm_labels mlm_labels lm_labels masked_lm_ids "
    "target_ids targets target tgt y",
    "keep": "attention_mask input_mask keep",
    "decoder_inputs": "decoder_input_ids decoder_inputs prev_output_tokens",
    "masked_lm_positions": "masked_lm_positions",
    "masked_lm_weights": "masked_lm_weights",
}


class Record(NamedTuple):
    inputs: Ids  # [B,T]
    labels: Ids  # [B,T], or [B,U] for an encoder-decoder
    keep: Mask | None
    decoder_inputs: Ids | None

    @property
    def aligned(self) -> bool:
        return self.inputs.shape == self.labels.shape

    @property
    def scored(self) -> Mask:
        return np.asarray(self.labels != UNSCORED)

    @property
    def originals(self) -> Ids:
        """The text before it was masked."""
        return np.where(self.scored, self.labels, self.inputs)


def columns(batch: Any) -> dict[str, Any]:
    """The parts of a batch that matter, by the names in `_NAMES`."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return {"inputs": batch[0], "labels": batch[1]}
    if not isinstance(batch, Mapping):
        raise UsageError(f"A batch is a dict or (inputs, labels), not {brief(batch)}.")
    keys = {str(key).strip().lower(): key for key in batch}
    found = {
        part: batch[keys[name]]
        for part, names in _NAMES.items()
        for name in reversed(names.split())  # so that the first name wins
        if name in keys
    }
    for part in {"inputs", "labels"} - found.keys():
        raise UsageError(
            f"A batch has no {part}, only {', '.join(keys) or 'nothing':.200}. "
            f"Name them one of: {', '.join(_NAMES[part].split())}."
        )
    return found


def read(batch: Any, subject: Batches) -> Record:
    found = columns(batch)

    def ids(part: str, filler: int, ignore_label: int | None = None) -> Ids:
        values, present = _rectangle(found[part])
        name = part.replace("_", " ")
        values = whole_numbers(values, name, 2)
        require_ids(values, name, subject.vocab_size, ignore_label)
        ours = values if ignore_label is None else with_unscored(values, ignore_label)
        return np.where(present, ours, filler)

    inputs, labels = ids("inputs", ABSENT), ids("labels", UNSCORED, subject.ignore_label)
    if len(inputs) != len(labels):
        same_shape(inputs=inputs, labels=labels)
    if "masked_lm_positions" in found:
        positions = ids("masked_lm_positions", 0)
        used = (
            _rectangle(found["masked_lm_weights"])[0] != 0
            if "masked_lm_weights" in found
            else positions > 0
        )
        same_shape(positions=positions, labels=labels, weights=used)
        if positions.max(initial=0) >= inputs.shape[1]:
            malformed(f"Position {positions.max()} is beyond the inputs' {inputs.shape[1]}.")
        listed, labels = labels, np.full(inputs.shape, UNSCORED)
        labels[np.nonzero(used)[0], positions[used]] = listed[used]
    keep = None
    if "keep" in found:
        keep = _rectangle(found["keep"])[0] != 0
        same_shape(inputs=inputs, attention_mask=keep)
    decoder_inputs = ids("decoder_inputs", ABSENT) if "decoder_inputs" in found else None
    if decoder_inputs is not None:
        same_shape(labels=labels, decoder_inputs=decoder_inputs)
    return Record(inputs, labels, keep, decoder_inputs)


def _rectangle(value: Any) -> tuple[Any, Any]:
    """Rows of any lengths, or one row, filled up with zeros; and which cells were there."""
    if isinstance(value, tuple | list) and value and all(map(np.iterable, value)):
        rows = [to_numpy(row) for row in value]
        if all(row.ndim == 1 and (row.dtype.kind in "biu" or not row.size) for row in rows):
            return pad(rows, 0), pad([np.ones(len(row), np.int64) for row in rows], 0) > 0
    try:
        return np.atleast_2d(to_numpy(value)), True
    except ValueError:
        malformed("The rows of a batch should be lists of whole numbers.")
