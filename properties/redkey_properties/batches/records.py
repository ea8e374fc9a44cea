"""One batch, in any of the usual shapes, as padded arrays."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from redkey_properties.batches.columns import SIDES, Columns
from redkey_properties.batches.edges import edges_of
from redkey_properties.batches.sides import stacked
from redkey_properties.engine.cases import Describer, Index
from redkey_properties.engine.judges import require
from redkey_properties.frameworks import as_numbers
from redkey_spec.claims import seq2seq
from redkey_spec.columns import PER_TOKEN, SCORING_MASKS
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Relation

ABSENT = -1  # fills the inputs beyond the end of a ragged row


@dataclass(frozen=True)
class Whereabouts(Describer):
    """Where a batch stands among the items of its source, which are rows or batches."""

    first: int = 0  # the index of its item, or of the first of them
    gathered: bool = False  # from single rows
    follows: bool = False  # the batch that was read before it, with nothing skipped
    files: Sequence[tuple[int, str]] = ()  # the index of each one's first item, and its name
    pairs: int = 0  # if it had columns for each side, which are now its two halves

    def items(self, rows: int) -> int:
        return (self.pairs or rows) if self.gathered else 1

    def file(self, row: int) -> tuple[int, str]:
        """The number of a row's item within its file, from 1, and the file's name."""
        index = self.first + (row % self.pairs if self.pairs else row) * self.gathered
        begun = bisect(self.files, index, key=itemgetter(0))
        start, name = self.files[begun - 1] if begun else (0, "")
        return index - start + 1, name

    def name(self, row: int | None = None) -> str:
        """Of a row or of the batch, counted from 1."""
        number, file = self.file(row or 0)
        item = f"{number:,}" + (f" of {file}" if file else "")
        if self.pairs and row is not None:
            side, pair = divmod(row, self.pairs)
            whole = f"row {item}" if self.gathered else f"pair {pair + 1:,} of batch {item}"
            return f"the {SIDES[side]} side of {whole}"
        if self.gathered:
            return f"the rows from {item}" if row is None else f"row {item}"
        return f"batch {item}" if row is None else f"row {row + 1:,} of batch {item}"

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        return f"position {at[1]} of {self.name(at[0])}"


@dataclass(frozen=True, eq=False)
class Record:
    inputs: Ids  # [B,T]
    labels: Ids  # [B,T], or [B,U] for an encoder-decoder
    lengths: Ids  # [2,B]: of each row's inputs and labels, as they were given
    keep: Mask | None = None
    decoder_inputs: Ids | None = None
    positions: Ids | None = None
    edges: Mapping[str, Mask] = field(default_factory=dict)  # by column: where documents begin
    names: Mapping[str, str] = field(default_factory=dict)  # by part: what the batch called it
    whereabouts: Whereabouts = field(default_factory=Whereabouts)
    has_labels: bool = True  # or a mask in their place; if not, every input stands for one
    marked: Mask | None = None  # by that mask, in the padding too

    @classmethod
    def of(cls, inputs: Ids, labels: Ids) -> "Record":
        """Two arrays of one shape."""
        return cls(inputs, labels, np.full((2, len(inputs)), inputs.shape[1]))

    @property
    def token_count(self) -> int:
        """Of its inputs as they were given, without the padding that gathering rows adds."""
        return int(self.lengths[0].sum())

    @cached_property
    def aligned(self) -> bool:
        return bool((self.lengths[0] == self.lengths[1]).all())

    @cached_property
    def scored(self) -> Mask:
        return np.asarray(self.labels != UNSCORED)

    def as_marked(self) -> "Record":
        """For a loss that goes by the mask alone, whatever the attention mask hides."""
        if self.marked is None:
            return self
        return replace(self, labels=np.where(self.marked, self.inputs, UNSCORED))

    @property
    def originals(self) -> Ids:
        """The text before it was masked."""
        return np.where(self.scored, self.labels, self.inputs)

    def unpadded(self, tokens: Ids, pad_id: int | None) -> list[Ids]:
        """The rows of its inputs, or of its originals."""
        real = real_tokens(tokens, self.keep, pad_id)
        return [row[kept] for row, kept in zip(tokens, real, strict=True)]


def between(flags: Mask) -> Mask:
    """In each row, all from the first true flag to the last."""
    begun = np.logical_or.accumulate(flags, axis=1)
    return begun & np.logical_or.accumulate(flags[:, ::-1], axis=1)[:, ::-1]


def real_tokens(tokens: Ids, keep: Mask | None, pad_id: int | None) -> Mask:
    """By the attention mask; without one, all but a run of `pad_id` at either end."""
    return between((tokens != ABSENT) & (tokens != pad_id)) if keep is None else keep


def with_unscored(labels: Ids, ignore_label: int) -> Ids:
    """The subject's unscored label becomes ours."""
    same = ignore_label == UNSCORED
    return labels if same else np.where(labels == ignore_label, UNSCORED, labels)


def as_ids(value: Any) -> Any:
    """An array, in 64 bits if it is of whole numbers. Anything else stays as it is."""
    if (array := as_numbers(value)) is None:
        return value
    whole = array.dtype.kind in "iu" or not array.size
    return array.astype(np.int64, copy=False) if whole else array


def read(
    found: Columns, vocab_size: int | None, ignore_label: int, at: Whereabouts | None = None
) -> Record:
    if found.has_sides:
        found = stacked(found, *_rectangles(found), ignore_label)
        at = replace(at or Whereabouts(), pairs=len(found.ids) // 2)
    arrays, widths = _rectangles(found)
    require(seq2seq.output(arrays, widths["inputs"], vocab_size, ignore_label), at)

    def filled(part: str, values: Ids, filler: int) -> Ids:
        ragged = widths[part].min(initial=values.shape[1]) < values.shape[1]
        beyond = ragged and np.arange(values.shape[1]) >= widths[part][:, None]
        return np.where(beyond, filler, values) if ragged else values

    inputs, attention = filled("inputs", arrays["inputs"], ABSENT), arrays.get("attention_mask")
    keep = None if attention is None else attention != 0
    if "labels" in arrays:
        labels = filled("labels", with_unscored(arrays["labels"], ignore_label), UNSCORED)
    else:
        labels = np.where(inputs != ABSENT if keep is None else keep, inputs, UNSCORED)
    if "masked_lm_positions" in arrays:
        labels = _scattered(arrays, labels)
    masks = [arrays[name] != 0 for name in arrays.keys() & SCORING_MASKS]
    for mask in masks:
        labels = np.where(mask, labels, UNSCORED)
    given, positions = arrays.get("decoder_inputs"), arrays.get("position_ids")
    listed = "labels" in arrays and "masked_lm_positions" not in arrays
    return Record(
        inputs,
        labels,
        np.array([widths["inputs"], widths["labels" if listed else "inputs"]]),
        keep,
        decoder_inputs=None if given is None else filled("decoder_inputs", given, ABSENT),
        positions=None if positions is None else positions.astype(np.int64),
        edges=edges_of(arrays, inputs != ABSENT, keep),
        names=found.names,
        whereabouts=at or Whereabouts(),
        has_labels="labels" in arrays or bool(masks),
        marked=np.logical_and.reduce(masks) if masks and "labels" not in arrays else None,
    )


def _scattered(arrays: Mapping[str, Any], listed: Ids) -> Ids:
    """BERT's released code lists the labels of the selected positions alone."""
    positions = arrays["masked_lm_positions"]
    used = arrays.get("masked_lm_weights", positions) != 0
    labels = np.full(arrays["inputs"].shape, UNSCORED)
    labels[np.nonzero(used)[0], positions[used]] = listed[used]
    return labels


def _rectangles(found: Columns) -> tuple[dict[str, Any], dict[str, Ids]]:
    """The columns that count, and the length of each of their rows."""
    unused = {*SCORING_MASKS[1:]} if "labels" in found else set()
    unused |= set() if "masked_lm_positions" in found else {"masked_lm_weights"}
    arrays, widths = {}, {}
    for part, value in found.items():
        if part in unused:
            continue
        values, widths[part] = _rectangle(value)
        if part in PER_TOKEN and not (len(widths[part]) and values.ndim == 2):
            continue  # such as a mask of pairs, the positions of images, or documents' names
        arrays[part] = values
    positions = arrays.get("position_ids")
    if isinstance(positions, np.ndarray) and len(positions) == 1:  # one row serves all
        arrays["position_ids"] = positions.repeat(len(widths["inputs"]), axis=0)
    return arrays, widths


def _rectangle(value: Any) -> tuple[Any, Ids]:
    """Rows of any lengths, or one row, filled up with zeros; and their lengths."""
    if isinstance(value, tuple | list) and value and all(map(np.iterable, value)):
        rows = [row if isinstance(row, np.ndarray) else as_ids(row) for row in value]
        if all(isinstance(r, np.ndarray) and r.ndim == 1 and r.dtype.kind in "biuf" for r in rows):
            lengths = np.array([len(row) for row in rows])
            kinds = {row.dtype.kind for row in rows if row.size}
            values = np.zeros((len(rows), lengths.max()), float if "f" in kinds else np.int64)
            values[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
            return values, lengths
    if not isinstance(values := as_ids(value), np.ndarray):
        return value, np.zeros(0, np.int64)
    values = np.atleast_2d(values)
    return values, np.full(len(values), values.shape[1])
