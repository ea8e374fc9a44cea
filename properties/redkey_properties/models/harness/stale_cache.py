"""Tests that a model does not answer from a memo whose key is only a part of its input."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Finding, failed
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_spec.claims import padding
from redkey_spec.inputs import Forward, ModelInputs

_DRAWS = 4  # padding that is read may look like a memo once, but not time after time


def keyed_on_ids(runner: ModelCaller, run: Forward, sides: Sequence[str]) -> Finding | None:
    """Whether padded ids get another answer for having been met before, as all real tokens.

    A memo can't be wiped, so the answer that is due comes from other ids in the padding.
    """
    told = sides and (runner.accepts("keep") or runner.accepts("source_keep"))
    if not told or runner.trial.verdict(padding.finite).broken:
        return None
    case = replace(runner.small_case(5, rows=3), padding=sides[0])
    if 3 * runner.cost(case) > runner.budget.share:
        return None
    in_source = runner.has_source and runner.accepts("source_keep")

    def repadded(inputs: ModelInputs) -> ModelInputs:
        pads = False if in_source else ~inputs.keep
        return runner.vary(inputs, runner.trial.rng, pads, ~inputs.source_keep)

    for draw in range(_DRAWS):
        inputs = runner.build_inputs(case.redrawn(draw))
        met, new = repadded(inputs), repadded(inputs)
        unpadded = runner.build_inputs(replace(case, padding="none", optional=inputs.optional))
        due = run(new)
        run(unpadded.changed(met, ids=not in_source, source=in_source))
        if (moved := runner.gap(due, run(met)).max()) <= runner.precision.floor:
            return None
        if runner.gap(due, run(repadded(new))).max() > moved / 100:
            return None
    message = f"Outputs moved by {moved:.1e} once the same ids had been passed without padding."
    cause = "Likely cause: a memo whose key has the ids but not the mask."
    return failed(message, show(met), notes=[cause])


def keyed_on_start(runner: ModelCaller, run: Forward) -> Finding | None:
    """Whether a prompt is continued as the one before was, which only began alike."""
    case = runner.small_case(min(35, runner.budget.longest), rows=2)
    case = replace(case, source=case.length * runner.has_source)
    if case.length < 4 or 2 * runner.cost(case) > runner.budget.share:
        return None
    inputs, ending = runner.build_inputs(case), np.zeros((case.rows, case.length), bool)
    ending[-1, case.length // 2 : -1] = True
    others = runner.others(inputs, runner.trial.rng)
    twin = (
        inputs.changed(others, source=ending)
        if runner.has_source
        else inputs.changed(others, ending)
    )
    first, second = run(inputs)[-1, -1], run(twin)[-1, -1]
    if runner.gap(first, second):
        return None
    # A cache that is simply wrong is so the first time too, and is for another claim to find.
    off = [runner.gap(runner.run(prompts)[-1, -1], first) for prompts in (inputs, twin)]
    if off[0] > noise.tolerance(runner) or off[1] <= 4 * noise.tolerance(runner):
        return None
    message = "Two prompts that end differently, one after the other, were continued alike."
    cause = "Likely cause: a memo whose key has only the first row or the first tokens."
    return failed(message, show(inputs, twin), notes=[cause])
