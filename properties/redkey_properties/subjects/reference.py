"""The reference's own functions, as a subject. Only the documents' figures are about it."""

from dataclasses import dataclass
from typing import ClassVar

from redkey_properties.subjects.base import Call, Function, Subject


@dataclass(frozen=True, eq=False, kw_only=True)
class Reference(Subject):
    """Each function is called as `CALLS` says, and otherwise keeps to its own defaults."""

    shapes: Function  # of every weight of a preset, by name
    bert: Function
    gpt: Function
    t5: Function
    t5_encoder: Function
    mask_tokens: Function  # selects, and then hides
    selected_count: Function
    hide: Function
    next_token_batch: Function
    span_layout: Function
    decoder_input: Function

    CALLS: ClassVar = {
        "shapes": Call(("preset",)),
        "bert": Call(("ids",)),
        "gpt": Call(("ids",)),
        "t5": Call(("source", "target")),
        "t5_encoder": Call(("source",)),
        "mask_tokens": Call(("ids", "eligible", "rng"), ("vocab_size", "mask_id")),
        "selected_count": Call(("lengths",)),
        "hide": Call(("ids", "selected", "rng"), ("vocab_size", "mask_id", "split")),
        "next_token_batch": Call(("rows",), ("pad_id",)),
        "span_layout": Call(("ids", "removed", "sentinel_ids", "eos_id")),
        "decoder_input": Call(("labels",), ("start_id", "pad_id")),
    }
