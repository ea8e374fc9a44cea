"""The usual names of a batch's columns, and single rows gathered into batches."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

from redkey_spec.columns import SCORING_MASKS
from redkey_spec.errors import UsageError, brief

GROUP = 32  # single rows are checked in batches of this many

CHECK_THE_LOADER = "`redkey.Batches(trainer.get_train_dataloader(), tokenizer=tokenizer)`"
CHECK_THE_WINDOWS = '`redkey.Batches(lambda: get_batch("train"))`'

# Where a batch has several of them, the first counts: transformers trains on `shift_labels`.
_NAMES = {
    "inputs": "input_ids inputs input ids tokens source source_ids src_tokens src x",
    "labels": "shift_labels labels label label_ids masked_lm_labels mlm_labels lm_labels "
    "masked_lm_ids target_ids targets target tgt y",
    "attention_mask": "attention_mask input_mask keep",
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


SIDES = "chosen", "rejected"
# Of pairs that have columns for each side, and perhaps for their prompt.
_OF_A_SIDE = {
    "inputs": "{0}_input_ids {0}_ids input_ids_{0} {0}_tokens",
    "mask": "{0}_attention_mask attention_mask_{0}",
    "labels": "{0}_labels labels_{0}",
}
_PAIR_NAMES = {
    f"{side}_{part}": names.format(side)
    for side in ("prompt", *SIDES)
    for part, names in _OF_A_SIDE.items()
    if (side, part) != ("prompt", "labels")
}


class NoLabels(UsageError):
    """Only a reward model's pairs need none."""


class Columns(dict[str, Any]):
    """The parts of a batch that matter, by the keys of `_NAMES` or of `_PAIR_NAMES`."""

    def __init__(self, parts: Mapping[str, Any], names: Mapping[str, str]) -> None:
        super().__init__(parts)
        self.names = names  # what the batch called each

    def converted(self, convert: Callable[[str, Any], Any]) -> "Columns":
        return Columns({part: convert(part, value) for part, value in self.items()}, self.names)

    @property
    def has_sides(self) -> bool:
        return "inputs" not in self

    @property
    def ids(self) -> Any:
        """The inputs, or some of them."""
        return next(self[p] for p in ("inputs", "chosen_inputs", "prompt_inputs") if p in self)

    @property
    def single(self) -> bool:
        """Whether it is one row."""
        if isinstance(inputs := self.ids, list | tuple):
            return not inputs or isinstance(inputs[0], Number)
        return getattr(inputs, "ndim", None) == 1


def column_names() -> list[str]:
    return " ".join((_NAMES | _PAIR_NAMES).values()).split()


def has_sides(keys: Collection[str]) -> bool:
    """Each side has its ids, or its labels after a prompt's ids."""
    parts = _named(_PAIR_NAMES, keys).keys()
    return all(
        f"{side}_inputs" in parts or {"prompt_inputs", f"{side}_labels"} <= parts for side in SIDES
    )


def columns(batch: Any) -> Columns:
    found = with_inputs(batch)
    if not (found.has_sides or found.keys() & {"labels", *SCORING_MASKS}):
        raise NoLabels(
            f"A batch has no labels, {_only(batch)}. If a collator adds them, check what it "
            f"yields: {CHECK_THE_LOADER}. Or else name them one of: {_listed('labels')}. "
            'Batches of pairs for a reward model need none: declare objective="preference".'
        )
    return found


def only_ids(batch: Any) -> Columns:
    """Where there are no labels, the inputs stand in for them."""
    inputs = with_inputs(batch).ids
    return Columns({"inputs": inputs, "labels": inputs}, {})


def with_inputs(batch: Any) -> Columns:
    if isinstance(batch, Columns):
        return batch
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return Columns({"inputs": batch[0], "labels": batch[1]}, {})
    if not isinstance(batch, Mapping):
        raise UsageError(f"A batch is a dict or (inputs, labels), not {brief(batch)}.")
    keys = _keys(batch)
    names = _named(_NAMES, keys)
    if has_sides(keys):
        names = _named(_PAIR_NAMES, keys)
    elif "inputs" not in names:
        raise UsageError(
            f"A batch has no inputs, {_only(batch)}. If this is raw text, check the loader that "
            f"tokenises it: {CHECK_THE_LOADER}. Or else name the ids one of: {_listed('inputs')}. "
            "Pairs have chosen_input_ids and rejected_input_ids."
        )
    return Columns({part: batch[keys[name]] for part, name in names.items()}, names)


def _named(table: Mapping[str, str], keys: Collection[str]) -> dict[str, str]:
    return {
        part: name
        for part, names in table.items()
        for name in reversed(names.split())  # so that the first name wins
        if name in keys
    }


def _keys(batch: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): key for key in batch if batch[key] is not None}


def _only(batch: Mapping[Any, Any]) -> str:
    return f"only {', '.join(_keys(batch)) or 'nothing':.200}"


def _listed(part: str) -> str:
    return ", ".join(_NAMES[part].split())


def grouped(
    items: Iterable[tuple[int, Any]], naming: Callable[[Any], Columns] = columns
) -> Iterator[tuple[int, bool, Columns]]:
    """Takes numbered rows or batches, and gathers single rows that follow each other.

    Yields each batch's first number, whether it was gathered, and its columns.
    """
    rows: list[Columns] = []
    first = 0
    for index, item in items:
        batch = naming(item)
        if rows and not (
            batch.single and index == first + len(rows) and batch.keys() == rows[0].keys()
        ):
            yield first, True, _gathered(rows)
            rows = []
        if not batch.single:
            yield index, False, batch
            continue
        first = first if rows else index
        rows.append(batch)
        if len(rows) == GROUP:
            yield first, True, _gathered(rows)
            rows = []
    if rows:
        yield first, True, _gathered(rows)


def _gathered(rows: list[Columns]) -> Columns:
    return rows[0].converted(lambda part, _: [row[part] for row in rows])
