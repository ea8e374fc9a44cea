"""Attention sees a set. Positions are what make it a text."""

from dataclasses import replace

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Forward, ModelInputs
from redkey_spec.relations import Different, Moved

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
    change = f"Swapping {'source tokens' if in_source else 'tokens'} {slot} and {slot + 1}"
    if in_source:
        swapped = replace(inputs, source=inputs.source[:, swap])
        return Moved(inputs, swapped, inputs.keep, change, each=False, order=slice(None))
    watched = inputs.keep & (inputs.slots > slot + 1) if causal else inputs.keep
    return Moved(
        inputs, replace(inputs, ids=inputs.ids[:, swap]), watched, change, each=False, order=swap
    )


@order.clause
def tells_copies_apart(forward: Forward, inputs: ModelInputs, tipped: float) -> Different:
    """An encoder without positions gives two copies of a token one output, in any precision.

    Rounding may part them in the share of the rows that is `tipped`, so those do not count.
    """
    outputs = forward(inputs.holding(inputs.ids[:, 0], -1))  # [B,T,D]
    apart = abs(outputs[:, 0] - outputs[:, -1]).sum(axis=1)
    row = outputs[np.argsort(-apart)[int(tipped * len(apart))]]
    complaint = "The encoder gives one output for a token at the start of a row and at its end."
    return Different(row[0], row[-1], complaint)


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
    change = f"A gap in the positions of row {row}, before token {slot},"
    return Moved(inputs, replace(inputs, positions=gapped), this & inputs.keep, change, each=False)
