"""Tests that a model does not answer from a memo whose key is only a part of its input."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from redkey_properties.findings import Finding, failed
from redkey_properties.rig import noise
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs
from redkey_spec.isolation import PADDING_FINITE

Run = Callable[[Inputs], Floats]

_DRAWS = 4  # padding that is read may look like a memo once, but not time after time


def keyed_on_ids(rig: Rig, run: Run, sides: Sequence[str]) -> Finding | None:
    """Whether padded ids get another answer for having been met before, as all real tokens.

    A memo can't be wiped, so the answer that is due comes from other ids in the padding.
    """
    told = sides and (rig.names("keep") or rig.names("source_keep"))
    if not told or rig.trial.verdict(PADDING_FINITE).broken:
        return None
    scene = replace(rig.small_scene(5, rows=3), padding=sides[0])
    if 3 * rig.cost(scene) > rig.budget.share:
        return None
    field = "source" if rig.has_source and rig.names("source_keep") else "ids"
    for draw in range(_DRAWS):
        inputs = rig.stage(scene.redrawn(draw))
        pads = {field: ~(inputs.source_keep if field == "source" else inputs.keep)}
        met, new = (rig.vary(inputs, rig.trial.rng, **pads) for _ in range(2))
        unpadded = rig.stage(replace(scene, padding="none", optional=inputs.optional))
        run(replace(unpadded, **{field: getattr(met, field)}))
        due, given = run(new), run(met)
        if (moved := rig.gap(due, given).max()) <= rig.precision.floor:
            return None
        if rig.gap(due, run(rig.vary(new, rig.trial.rng, **pads))).max() > moved / 100:
            return None
    message = f"Outputs moved by {moved:.1e} once the same ids had been passed without padding."
    cause = "Likely cause: a memo whose key has the ids but not the mask."
    return failed(message, met.show(), notes=[cause])


def keyed_on_start(rig: Rig, run: Run) -> Finding | None:
    """Whether a batch gets the answer of the one before, which differed in its very last token."""
    scene = rig.small_scene(min(35, rig.budget.longest), rows=2)
    scene = replace(scene, source=scene.length * rig.has_source)
    if 2 * rig.cost(scene) > rig.budget.share:
        return None
    inputs, last = rig.stage(scene), np.zeros((scene.rows, scene.length), bool)
    last[-1, -1] = True
    sibling = rig.vary(inputs, rig.trial.rng, **{"source" if rig.has_source else "ids": last})
    if rig.gap(run(inputs), run(sibling)).any():
        return None
    if rig.gap(rig.run(inputs), rig.run(sibling)).max() <= 4 * noise.tolerance(rig):
        return None  # `forward` does not feel it either, which is for other claims to judge
    message = "Two batches that differ in their last token, one after the other, got one answer."
    cause = "Likely cause: a memo whose key has only the first row or the first tokens."
    return failed(message, inputs.show(sibling), notes=[cause])
