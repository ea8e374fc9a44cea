"""Attention sees a set. Positions are what make it a text."""

from dataclasses import replace

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import ModelInputs
from redkey_spec.relations import Moved

_PAPER = "Transformer, section 3.5"
_READING = ["bidirectional.both_sides", "causal.reads_past", "cross.whole_source"]


@claim(
    "positions.order",
    source=_PAPER,
    rests_on=["batch.independent", *_READING],
    despite=["batch.independent"],
)
def order(inputs: ModelInputs, slot: int, causal: bool, in_source: bool) -> Moved:
    """Swapping two tokens does more than swap their outputs.

    One output that moves is enough. In a decoder it must come after the two, which its mask
    alone already tells apart.
    """
    swap = np.arange((inputs.source if in_source else inputs.ids).shape[1])
    swap[[slot, slot + 1]] = slot + 1, slot
    if in_source:
        return Moved(inputs, replace(inputs, source=inputs.source[:, swap]), inputs.keep)
    watched = inputs.keep & (inputs.slots > slot + 1) if causal else inputs.keep
    return Moved(inputs, replace(inputs, ids=inputs.ids[:, swap]), watched, order=swap)


@claim(
    "positions.given",
    source=_PAPER,
    rests_on=["positions.order"],
    despite=["batch.independent", *_READING, "causal.no_future"],
    variants={
        "distance_by_slot": "`positions` is ignored, but the model knows only distances between "
        "slots, which padding and packing do not change."
    },
)
def given(inputs: ModelInputs, row: int, slot: int, gap: int) -> Moved:
    """The positions that a model is given are the ones that it uses.

    A gap before one slot moves some output of that row. A shift need not: rotary positions and
    ALiBi know only distances.
    """
    this = np.arange(len(inputs.ids))[:, None] == row
    gapped = inputs.positions + gap * (this & (inputs.slots >= slot))
    return Moved(inputs, replace(inputs, positions=gapped), this & inputs.keep)
