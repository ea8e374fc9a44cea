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
    changed = inputs.changed(others, chosen & inputs.keep)
    return Unmoved(inputs, changed, watched & inputs.keep, "another document")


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
        yield Same(
            packed[0, slots], by_itself[0], "the packed row and that document alone", at=(0, slots)
        )


@alone.clause
def in_the_same_slots(forward: Forward, inputs: ModelInputs) -> Iterator[Same]:
    """The first document is as it is alone, and the last as it is after just one other."""
    packed, routes = forward(inputs), "two packings"
    first, last = inputs.documents[0] == 0, inputs.documents == inputs.documents[:, -1:]
    yield Same(packed[0, first], forward(inputs.part([0], first))[0], routes, at=(0, first))
    merged = forward(replace(inputs, documents=last.astype(np.int64)))
    yield Same(packed[last], merged[last], routes, at=last)
