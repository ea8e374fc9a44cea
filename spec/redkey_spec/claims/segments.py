"""Segment ids tell the two halves of a pair apart."""

from dataclasses import replace

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import ModelInputs
from redkey_spec.relations import Moved

_READING = ["bidirectional.both_sides", "causal.reads_past"]


@claim(
    "segments.matter",
    source="BERT, section 3",
    rests_on=_READING,
    despite=[*_READING, "causal.no_future"],
)
def matter(inputs: ModelInputs, slot: int) -> Moved:
    """A token's segment id changes its output."""
    in_second, in_first = (
        replace(inputs, segments=((inputs.slots >= start) & inputs.keep).astype(np.int64))
        for start in (slot, slot + 1)
    )
    watched = (inputs.slots == slot) & inputs.keep
    return Moved(in_second, in_first, watched, f"Changing the segment of token {slot}")
