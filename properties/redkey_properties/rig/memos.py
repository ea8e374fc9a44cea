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
        due = run(new)
        run(replace(unpadded, **{field: getattr(met, field)}))
        if (moved := rig.gap(due, run(met)).max()) <= rig.precision.floor:
            return None
        if rig.gap(due, run(rig.vary(new, rig.trial.rng, **pads))).max() > moved / 100:
            return None
    message = f"Outputs moved by {moved:.1e} once the same ids had been passed without padding."
    cause = "Likely cause: a memo whose key has the ids but not the mask."
    return failed(message, met.show(), notes=[cause])


def keyed_on_start(rig: Rig, run: Run) -> Finding | None:
    """Whether a prompt is continued as the one before was, which only began alike."""
    scene = rig.small_scene(min(35, rig.budget.longest), rows=2)
    scene = replace(scene, source=scene.length * rig.has_source)
    if scene.length < 4 or 2 * rig.cost(scene) > rig.budget.share:
        return None
    inputs, ending = rig.stage(scene), np.zeros((scene.rows, scene.length), bool)
    ending[-1, scene.length // 2 : -1] = True
    twin = rig.vary(inputs, rig.trial.rng, **{"source" if rig.has_source else "ids": ending})
    first, second = run(inputs)[-1, -1], run(twin)[-1, -1]
    if rig.gap(first, second):
        return None
    # A cache that is simply wrong is so the first time too, and is for another claim to find.
    off = [rig.gap(rig.run(prompts)[-1, -1], first) for prompts in (inputs, twin)]
    if off[0] > noise.tolerance(rig) or off[1] <= 4 * noise.tolerance(rig):
        return None
    message = "Two prompts that end differently, one after the other, were continued alike."
    cause = "Likely cause: a memo whose key has only the first row or the first tokens."
    return failed(message, inputs.show(twin), notes=[cause])
