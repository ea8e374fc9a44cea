"""Packing puts several documents into one row. It must change nothing else."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Forward, ModelInputs
from redkey_spec.relations import Same, Unmoved

_CODE = "T5's released code (mesh, transformer.py)"


@claim("packing.isolated", source=_CODE, rests_on=["output.varies"], consults=["batch.independent"])
def isolated(
    inputs: ModelInputs, others: ModelInputs, numbers: Sequence[int], causal: bool
) -> Unmoved:
    """Documents packed into one row do not read each other.

    What a decoder reads of later documents is for the causal claims to find.
    """
    chosen = np.isin(inputs.documents, numbers)
    watched = ~chosen & (chosen.cumsum(axis=1) > 0) if causal else ~chosen
    return Unmoved(inputs, inputs.changed(others, chosen & inputs.keep), watched & inputs.keep)


@claim(
    "packing.alone",
    source=_CODE,
    rests_on=["packing.isolated", "causal.reads_past", "bidirectional.both_sides", "padding.alone"],
    variants={
        "running_positions": "Positions run on from one document to the next; `forward` does not "
        "take `positions`, so it was not told to restart them."
    },
)
def alone(forward: Forward, inputs: ModelInputs, numbers: Iterable[int]) -> Iterator[Same]:
    """A packed document gives the same outputs as it does alone."""
    packed = forward(inputs)
    for number in numbers:
        slots = inputs.documents[0] == number
        document = inputs.part([0], slots)
        by_itself = forward(replace(document, documents=document.documents * 0))
        yield Same(packed[0, slots], by_itself[0], at=(0, slots))
