"""The usual names of a batch's columns, and single rows gathered into batches."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

from redkey_properties.probes.data.returned import brief
from redkey_spec.errors import UsageError

GROUP = 32  # single rows are checked in batches of this many

# Each part's own name is among its names, so that what `columns` returns is a batch too.
_NAMES = {
    "inputs": "input_ids inputs input ids tokens source source_ids src_tokens src x",
    "labels": "labels label label_ids masked_lm_labels mlm_labels lm_labels masked_lm_ids "
    "target_ids targets target tgt y",
    "keep": "attention_mask input_mask keep",
    "decoder_inputs": "decoder_input_ids decoder_inputs prev_output_tokens",
    "masked_lm_positions": "masked_lm_positions",
    "masked_lm_weights": "masked_lm_weights",
    "loss_mask": "loss_mask loss_masks",
    "completion_mask": "completion_mask",
    "assistant_masks": "assistant_masks assistant_mask",
    "position_ids": "position_ids input_pos",
    "cu_seq_lens": "cu_seq_lens cu_seq_lens_q cu_seqlens cu_seqlens_q",
    "cu_seq_lens_k": "cu_seq_lens_k cu_seqlens_k",
    "seq_lengths": "seq_lengths seq_lens",
    "seq_idx": "seq_idx",
    "document_ids": "document_ids doc_ids documents sequence_id",
}
# Without labels, these say which of the inputs are scored.
SCORING_MASKS: tuple[str, ...] = ("loss_mask", "completion_mask", "assistant_masks")


def columns(batch: Any) -> dict[str, Any]:
    """The parts of a batch that matter, by the names in `_NAMES`."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return {"inputs": batch[0], "labels": batch[1]}
    if not isinstance(batch, Mapping):
        raise UsageError(f"A batch is a dict or (inputs, labels), not {brief(batch)}.")
    keys = {str(key).strip().lower(): key for key in batch if batch[key] is not None}
    found = {
        part: batch[keys[name]]
        for part, names in _NAMES.items()
        for name in reversed(names.split())  # so that the first name wins
        if name in keys
    }
    only = f"only {', '.join(keys) or 'nothing':.200}"
    if "inputs" not in found:
        names = ", ".join(_NAMES["inputs"].split())
        raise UsageError(f"A batch has no inputs, {only}. Tokenise it, and name the ids: {names}.")
    if not found.keys() & {"labels", *SCORING_MASKS}:
        raise UsageError(
            f"A batch has no labels, {only}. If a collator adds them, check what it yields: "
            "`redkey.Batches(trainer.get_train_dataloader())`. Or else name them one of: "
            f"{', '.join(_NAMES['labels'].split())}."
        )
    return found


def grouped(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The columns of each batch. Single rows that follow each other are gathered into one."""
    rows: list[dict[str, Any]] = []
    for batch in map(columns, batches):
        single = _is_one_row(batch["inputs"])
        if rows and (not single or len(rows) == GROUP or batch.keys() != rows[0].keys()):
            yield _gathered(rows)
            rows = []
        if single:
            rows.append(batch)
        else:
            yield batch
    if rows:
        yield _gathered(rows)


def _is_one_row(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return not inputs or isinstance(inputs[0], Number)
    return getattr(inputs, "ndim", None) == 1


def _gathered(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {part: [row[part] for row in rows] for part in rows[0]}
