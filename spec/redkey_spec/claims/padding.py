"""Padding lets rows of different lengths share a batch. It must change nothing else."""

from collections.abc import Iterable, Iterator

from redkey_spec.claim import claim
from redkey_spec.claims import output
from redkey_spec.inputs import Floats, Forward, Mask, ModelInputs
from redkey_spec.relations import Exact, Same, Unmoved

_CODE = "BERT's released code, modeling.py"
_ROUTES = "the padded batch and that row alone"


@claim("padding.finite", source=_CODE, rests_on=["output.varies"])
def finite(outputs: Floats, banned: Mask, keep: Mask) -> Exact:
    """Outputs at real tokens stay finite under any padding."""
    return Exact(output.all_finite(outputs, banned) | ~keep, "there is NaN or infinity")


@claim("padding.unread", source=_CODE, rests_on=["padding.finite"], consults=["batch.independent"])
def unread(inputs: ModelInputs, others: ModelInputs) -> Unmoved:
    """What the padding holds changes no output at a real token."""
    changed = inputs.changed(others, ~inputs.keep, ~inputs.source_keep)
    whose = "the source's padding" if inputs.keep.all() else "the padding"
    return Unmoved(inputs, changed, inputs.keep, f"what {whose} holds")


@claim(
    "padding.alone",
    source=_CODE,
    rests_on=["padding.unread", "batch.alone", "cross.any_length"],
    consults=["bidirectional.both_sides", "causal.reads_past", "cross.whole_source"],
)
def alone(forward: Forward, inputs: ModelInputs, rows: Iterable[int]) -> Iterator[Same]:
    """A row gives the same outputs in a padded batch as it does alone."""
    padded = forward(inputs)
    for row in rows:
        real = row, inputs.keep[row]
        yield Same(padded[real], forward(inputs.alone(row))[0], _ROUTES, at=real)
