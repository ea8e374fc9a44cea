"""One batch, in any of the usual shapes, as padded arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.batches import edges
from redkey_properties.batches.columns import SCORING_MASKS, Columns
from redkey_properties.data.returned import (
    between,
    malformed,
    reject,
    require_ids,
    same_shape,
    whole_numbers,
    with_unscored,
)
from redkey_properties.frameworks import to_numpy
from redkey_spec.claims import seq2seq
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask

ABSENT = -1  # fills the inputs beyond the end of a ragged row


class Origin(NamedTuple):
    """Where a batch stands among the items of its source, which are rows or batches."""

    first: int = 0  # the index of its item, or of the first of them
    gathered: bool = False  # from single rows
    follows: bool = False  # the batch that was read before it, with nothing skipped
    files: Sequence[tuple[int, str]] = ()  # the index of each one's first item, and its name

    def items(self, rows: int) -> int:
        return rows if self.gathered else 1

    def place(self, row: int | None = None) -> str:
        """Of a row or of the batch, counted from 1."""
        index = self.first + (row or 0) * self.gathered
        start, name = max((file for file in self.files if file[0] <= index), default=(0, ""))
        item = f"{index - start + 1:,}" + (f" of {name}" if name else "")
        if self.gathered:
            return f"the rows from {item}" if row is None else f"row {item}"
        return f"batch {item}" if row is None else f"row {row + 1:,} of batch {item}"


class Record(NamedTuple):
    inputs: Ids  # [B,T]
    labels: Ids  # [B,T], or [B,U] for an encoder-decoder
    keep: Mask | None
    decoder_inputs: Ids | None
    positions: Ids | None
    edges: dict[str, Mask]  # by column: where it says that documents begin
    lengths: Ids  # [2,B]: of each row's inputs and labels, as they were given
    names: Mapping[str, str]  # by part: what the batch called it
    origin: Origin = Origin()

    @property
    def aligned(self) -> bool:
        return bool((self.lengths[0] == self.lengths[1]).all())

    @property
    def scored(self) -> Mask:
        return np.asarray(self.labels != UNSCORED)

    @property
    def originals(self) -> Ids:
        """The text before it was masked."""
        return np.where(self.scored, self.labels, self.inputs)


def real_tokens(tokens: Ids, keep: Mask | None, pad_id: int | None) -> Mask:
    """By the attention mask; without one, all but a run of `pad_id` at either end."""
    return between((tokens != ABSENT) & (tokens != pad_id)) if keep is None else keep


def read(found: Columns, vocab_size: int | None, ignore_label: int) -> Record:
    widths: dict[str, Ids] = {}  # by part: the length of each row

    def ids(part: str, filler: int, ignore: int | None = None, limit: int | None = None) -> Ids:
        values, present = _rectangle(found[part])
        name = part.replace("_", " ")
        values = whole_numbers(values, name, 2)
        require_ids(values, name, limit, ignore)
        widths[part] = np.broadcast_to(present, values.shape).sum(axis=1)
        ours = values if ignore is None else with_unscored(values, ignore)
        return np.where(present, ours, filler)

    inputs = ids("inputs", ABSENT)
    attention = _per_token(found, "keep", inputs)
    keep = None if attention is None else attention != 0
    if "labels" in found:
        labels, masks = ids("labels", UNSCORED, ignore_label), SCORING_MASKS[:1]
    else:
        real = inputs != ABSENT if keep is None else keep
        labels, masks = np.where(real, inputs, UNSCORED), SCORING_MASKS
    if not seq2seq.output(inputs.clip(0), labels, vocab_size):  # every objective asks this much
        reject({"inputs": inputs.clip(0)}, {"labels": labels}, vocab_size, UNSCORED)
    if "masked_lm_positions" in found:
        labels = _scattered(found, ids("masked_lm_positions", 0), labels, inputs.shape)
    for name in masks:
        if name in found:
            scored = _rectangle(found[name])[0] != 0
            same_shape(labels=labels, **{name: scored})
            labels = np.where(scored, labels, UNSCORED)
    decoder_inputs = None
    if "decoder_inputs" in found:
        decoder_inputs = ids("decoder_inputs", ABSENT, limit=vocab_size)
        same_shape(labels=labels, decoder_inputs=decoder_inputs)
    positions = _per_token(found, "position_ids", inputs)
    starts = {} if positions is None else {"position_ids": edges.from_positions(positions)}
    if attention is not None and attention.max(initial=0) > 1:  # it numbers the documents
        starts["attention_mask"] = edges.from_numbers(attention)
    starts |= _edges(found, inputs, keep)
    listed = "labels" in found and "masked_lm_positions" not in found
    lengths = np.array([widths["inputs"], widths["labels" if listed else "inputs"]])
    return Record(inputs, labels, keep, decoder_inputs, positions, starts, lengths, found.names)


def _scattered(found: Columns, positions: Ids, listed: Ids, shape: tuple[int, ...]) -> Ids:
    """BERT's released code lists the labels of the selected positions alone."""
    weights = found.get("masked_lm_weights")
    used = positions > 0 if weights is None else _rectangle(weights)[0] != 0
    same_shape(positions=positions, labels=listed, weights=used)
    if positions.max(initial=0) >= shape[1]:
        malformed(f"Position {positions.max()} is beyond the inputs' {shape[1]}.")
    labels = np.full(shape, UNSCORED)
    labels[np.nonzero(used)[0], positions[used]] = listed[used]
    return labels


def _edges(found: Columns, inputs: Ids, keep: Mask | None) -> dict[str, Mask]:
    starts = {}
    for name in ("seq_idx", "document_ids"):
        if (documents := _per_token(found, name, inputs)) is not None:
            starts[name] = edges.from_numbers(documents)
    for name in ("cu_seq_lens", "cu_seq_lens_k", "seq_lengths"):
        if name in found and (values := whole_numbers(_rectangle(found[name])[0], name, 2)).size:
            marked = edges.from_lengths if name == "seq_lengths" else edges.from_offsets
            starts[name] = marked(values, name, inputs != ABSENT, keep)
    return starts


def _per_token(found: Columns, part: str, inputs: Ids) -> Any:
    """[B,T]. None if it has more axes, as a mask of pairs or the positions of images have."""
    values = _rectangle(found[part])[0] if part in found else None
    if values is None or values.ndim > 2 or values.dtype.kind not in "biuf":
        return None
    if values.shape == (1, inputs.shape[1]) and part == "position_ids":  # one row serves all
        values = values.repeat(len(inputs), axis=0)
    same_shape(inputs=inputs, **{"attention_mask" if part == "keep" else part: values})
    return values.astype(np.int64) if part == "position_ids" else values


def _rectangle(value: Any) -> tuple[Any, Any]:
    """Rows of any lengths, or one row, filled up with zeros; and which cells were there."""
    try:
        if isinstance(value, tuple | list) and value and all(map(np.iterable, value)):
            rows = [row if isinstance(row, np.ndarray) else to_numpy(row) for row in value]
            if all(row.ndim == 1 and row.dtype.kind in "biuf" for row in rows):
                lengths = np.array([[len(row)] for row in rows])
                present = np.arange(lengths.max()) < lengths
                kinds = {row.dtype.kind for row in rows if row.size}
                filled = np.zeros(present.shape, float if "f" in kinds else np.int64)
                filled[present] = np.concatenate(rows)
                return filled, present
        return np.atleast_2d(to_numpy(value)), True
    except ValueError:
        malformed("The rows of a batch should be lists of whole numbers.")
