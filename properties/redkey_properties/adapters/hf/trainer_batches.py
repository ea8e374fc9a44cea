"""A trainer's own batches: all of them as they come, and a few small ones to take steps on."""

from collections.abc import Mapping
from copy import copy
from itertools import islice
from typing import Any

import torch

from redkey_properties.adapters.hf.trainer_loop import Batch, kept
from redkey_spec.facts import UNSCORED

_LOOKED_AT = 64  # batches, among which those with labels are sought
_OF_PACKED_ROWS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
_OF_PAIRS = "DPOTrainer", "RewardTrainer"


def has_pairs(trainer: Any) -> bool:
    return any(kind.__name__ in _OF_PAIRS for kind in type(trainer).__mro__)


def own_loader(trainer: Any, examples: int = 0) -> Any:
    """It is not handed to accelerate, which would keep count of it. `examples` are for a batch."""
    with kept(trainer):
        trainer.accelerator.prepare = lambda loader: loader
        trainer.data_collator = copy(trainer.data_collator)  # which may start a generator
        trainer.args.dataloader_pin_memory = False
        if examples:
            trainer._train_batch_size = examples
            vars(trainer.args).update(
                dataloader_num_workers=0,
                dataloader_prefetch_factor=None,
                dataloader_persistent_workers=False,
                dataloader_multiprocessing_context=None,
            )
        return trainer.get_train_dataloader()


def pairs_of_examples(trainer: Any, longest: int, count: int) -> list[Batch]:
    """Each is cut down to the `longest` tokens around a row's first label."""
    drawn = []
    for batch in islice(own_loader(trainer, examples=2), _LOOKED_AT):
        if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("input_ids")):
            raise ValueError(
                "The trainer's batches have no input_ids. One that writes its own, as GRPO's does, "
                "can't be checked."
            )
        drawn.append(_cropped(dict(batch), longest, has_pairs(trainer)))
        if sum(map(_is_labelled, drawn)) == count:
            break
    return list(filter(_is_labelled, drawn)) or drawn[:count]


def _scored(batch: Batch) -> Any:
    """[B,T] or [B]; None for a batch that does not say."""
    return batch["labels"] != UNSCORED if "labels" in batch else batch.get("completion_mask")


def _is_labelled(batch: Batch) -> bool:
    """In each row."""
    scored = _scored(batch)
    return scored is None or scored.ndim != 2 or bool(scored[:, 1:].any(dim=1).all())


def _cropped(batch: Batch, longest: int, is_paired: bool) -> Batch:
    ids, scored = batch["input_ids"], _scored(batch)
    if is_paired and scored is None:  # cut down to their prompt, two rows would be the same
        scored = ids != ids.roll(len(ids) // 2, dims=0)
    is_aligned = scored is not None and scored.shape == ids.shape
    if not is_aligned:  # an encoder-decoder's target, or a label for each row
        scored = batch.get("attention_mask", torch.ones_like(ids))
    if "decoder_input_ids" in batch:
        scored = torch.ones_like(ids)
    first = scored.int().argmax(dim=1, keepdim=True) - is_aligned * longest // 3  # [B,1]
    slots = first.clamp(0, max(ids.shape[1] - longest, 0)) + torch.arange(longest)  # [B,longest]

    def cut(item: Any) -> Any:
        if not torch.is_tensor(item) or item.ndim != 2 or item.shape[1] <= longest:
            return item
        return item.gather(1, slots) if item.shape == ids.shape else item[:, :longest]

    is_cut = ids.shape[1] > longest
    return {k: cut(item) for k, item in batch.items() if not (is_cut and k in _OF_PACKED_ROWS)}


def halves(batch: Batch) -> tuple[Batch, list[Batch]]:
    """The batch with uneven labels, and the same as two micro-batches."""
    rows, labels = len(batch["input_ids"]), batch.get("labels", torch.zeros(0))
    has_tokens = labels.ndim == 2 and not labels.is_floating_point()
    if has_tokens:
        rank = (labels != UNSCORED).cumsum(dim=1)  # [B,T]
        is_early = rank <= (rank[:, -1:] // 4).clamp(min=2)
    if rows == 1:  # as when documents are flattened into one row
        parts = (
            [labels.where(part, UNSCORED) for part in (is_early, ~is_early)] if has_tokens else []
        )
        return batch, [batch | {"labels": part} for part in parts] or [batch, batch]
    if has_tokens:
        is_kept = is_early | (torch.arange(rows) != rank[:, -1].argmin())[:, None]
        batch = batch | {"labels": labels.where(is_kept, UNSCORED)}
    # Every other row, so that a chosen reply stays with its rejected one.
    return batch, [
        {k: v[first::2] if torch.is_tensor(v) and v.ndim else v for k, v in batch.items()}
        for first in range(2)
    ]


def crossed(batch: Batch) -> Batch:
    """Its rows are two chosen replies and then two rejected ones."""

    def exchanged(key: str, item: Any) -> Any:
        if key == "ref_rejected_logps":
            return item.flip(0)
        return item[[0, 1, 3, 2]] if torch.is_tensor(item) and item.shape[:1] == (4,) else item

    return {key: exchanged(key, item) for key, item in batch.items()}
