"""The form of a recorded batch, whatever its objective. Ragged rows are filled up with zeros."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from redkey_spec.inputs import Ids
from redkey_spec.relations import Exact
from redkey_spec.tokens import in_vocabulary, one_shape, whole_numbers

# Without labels, these say which of the inputs are scored.
SCORING_MASKS: tuple[str, ...] = ("loss_mask", "completion_mask", "assistant_masks")
PER_TOKEN = "attention_mask", "position_ids", "seq_idx", "document_ids"
PER_DOCUMENT = "cu_seq_lens", "cu_seq_lens_k", "seq_lengths"
_WHOLE = "inputs", "labels", "decoder_inputs", "masked_lm_positions", *PER_DOCUMENT


def offsets(name: str, values: Ids) -> Ids:
    """Where the documents begin, and the last one ends, by a column of PER_DOCUMENT."""
    if name != "seq_lengths":
        return values
    return np.pad(values.clip(0).cumsum(axis=1), ((0, 0), (1, 0)))


def well_formed(
    columns: Mapping[str, Any], lengths: Ids, vocab_size: int | None, ignore_label: int
) -> Iterator[Exact]:
    """Ids are of the vocabulary, and each further column fits the one that it describes.

    `lengths` [B] counts the inputs.
    """
    for name, column in columns.items():
        yield Exact(isinstance(column, np.ndarray), f"The {name} should be rows of numbers")
        if name in _WHOLE:
            yield whole_numbers(column, name, 2)
    inputs = labels = columns["inputs"]
    yield in_vocabulary(inputs, "inputs", vocab_size)
    if "labels" in columns:
        labels = columns["labels"]
        yield in_vocabulary(labels, "labels", vocab_size, ignore_label)
        rows = f"There are {len(inputs)} rows of inputs, and {len(labels)} of labels"
        yield Exact(len(inputs) == len(labels), rows)
    if "masked_lm_positions" in columns:  # BERT's released code lists the selected positions
        at = columns["masked_lm_positions"]
        yield one_shape(positions=at, labels=labels, weights=columns.get("masked_lm_weights", at))
        beyond = f"the position {{positions}} is not among the inputs' {inputs.shape[1]}"
        yield Exact((at >= 0) & (at < inputs.shape[1]), beyond, {"positions": at})
        labels = inputs
    for name, column in columns.items():
        if name in (*SCORING_MASKS, "decoder_inputs"):
            yield one_shape(labels=labels, **{name: column})
        if name == "decoder_inputs":
            yield in_vocabulary(column, name, vocab_size)
        if name in PER_TOKEN:
            yield one_shape(inputs=inputs, **{name: column})
        if name in PER_DOCUMENT and column.size:
            yield from _rising(name, offsets(name, column), lengths)


def _rising(name: str, offsets: Ids, lengths: Ids) -> Iterator[Exact]:
    """`offsets` is [B,N] with a line for each row, or [1,N] for the flattened batch."""
    rows = f"There are {len(offsets)} rows of {name}, and {len(lengths)} of inputs"
    yield Exact(len(offsets) in (1, len(lengths)), rows)
    for line, tokens in zip(offsets, lengths.reshape(len(offsets), -1).sum(axis=1), strict=True):
        line = line[: line.argmax() + 1]  # the rest is filling
        shown = f"{line[:9].tolist()}{' and so on' if len(line) > 9 else ''}, up to {line[-1]}"
        rises = line[0] == 0 and line[-1] <= tokens and (np.diff(line) >= 0).all()
        yield Exact(rises, f"The {name} should rise from 0 to {tokens} tokens, but are {shown}")
