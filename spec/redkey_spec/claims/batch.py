"""A batch saves time. It must change nothing else."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Forward, ModelInputs
from redkey_spec.relations import Same, Unmoved

_PAPER = "Transformer, section 3 (attention stays within a sequence)"


@claim(
    "batch.independent",
    source=_PAPER,
    rests_on=["output.varies"],
    consults=["determinism.no_trace"],
)
def independent(inputs: ModelInputs, others: ModelInputs, rows: Sequence[int]) -> Unmoved:
    """A row's outputs do not depend on the tokens of other rows."""
    rest = ~np.isin(np.arange(len(inputs.ids)), rows)[:, None]
    changed = inputs.changed(others, rest & inputs.keep, rest & inputs.source_keep)
    return Unmoved(inputs, changed, ~rest & inputs.keep, "other rows")


@independent.clause
def among_other_rows(forward: Forward, inputs: ModelInputs, others: ModelInputs) -> Same:
    """Where rows share the scales of their quantisation, that holds only up to rounding."""
    changed = inputs.part([0]).above(others.part(slice(1, None)))
    return Same(forward(inputs)[0], forward(changed)[0], "two batches that hold that row", at=0)


@claim(
    "batch.alone",
    source=_PAPER,
    rests_on=["determinism.no_trace", "batch.independent", "causal.no_future"],
)
def alone(forward: Forward, inputs: ModelInputs, rows: Iterable[int]) -> Iterator[Same]:
    """A row gives the same outputs anywhere in a batch as it does alone."""
    together = forward(inputs)
    for row in rows:
        yield Same(
            together[row], forward(inputs.part([row]))[0], "the batch and that row alone", at=row
        )
