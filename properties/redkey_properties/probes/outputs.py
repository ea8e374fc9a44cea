"""Probes for the shape, the finiteness and the repeatability of a model's outputs."""

from dataclasses import replace

import numpy as np

from redkey_properties import frameworks
from redkey_properties.findings import Finding, failed, variant
from redkey_properties.registry import probe
from redkey_properties.rig import noise
from redkey_properties.rig.hunt import hunt, with_padding
from redkey_properties.rig.memos import keyed_on_ids
from redkey_properties.rig.plans import Plan
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.model_subjects import Model
from redkey_spec.outputs import FINITE, NO_TRACE, REPEATS, SHAPE, VARIES
from redkey_spec.results import Verdict


@probe(SHAPE, Model)
def shape(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def test(scene: Scene) -> Finding | None:
        if (width := rig.raw(rig.stage(scene)).shape[2]) == rig.gauge.width:
            return None
        return failed(f"Outputs are {width} wide for {scene.length} tokens, not {rig.gauge.width}.")

    _ = rig.gauge  # the first look must be the first call
    return hunt(rig, Plan(shares=0.5, longest=rig.small), test)


@probe(FINITE, Model)
def finite(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    # An overflow may strike one token in a thousand, and must be met here before any other claim.
    crowd = rig.small_scene(8, rows=33)
    crowds = tuple(map(crowd.redrawn, range(int(rig.budget.share / rig.cost(crowd)))))
    finding = hunt(rig, Plan(shares=0.5, longest=True, besides=crowds), rig.exercise)
    banned = np.isinf(rig.gauge.first[1][0, 0]) & rig.gauge.banned
    if finding.verdict is Verdict.PASS and banned.any():
        return variant("banned_tokens", f"{banned.sum():,} logits are always minus infinity.")
    return finding


@probe(VARIES, Model)
def varies(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def test(scene: Scene) -> Finding | None:
        inputs = rig.stage(scene)
        outputs = rig.run(inputs)
        for _ in range(4):
            other = rig.vary(inputs, trial.rng, ids=inputs.keep, source=inputs.source_keep)
            if rig.gap(outputs, rig.run(other)).any():
                return None
        return failed("Changing every token changed no output.", inputs.show(other))

    return hunt(rig, Plan(shortest=2, shares=0.2), test)


def _drift(rig: Rig, inputs: Inputs, one: Floats, other: Floats, when: str) -> Finding | None:
    moved = rig.gap(one, other)
    if moved.max() <= max(2 * rig.precision.rounding, 1e-5):
        rig.rounding = max(rig.rounding, float(moved.max()))
        return None
    row, slot = divmod(int(moved.argmax()), moved.shape[1])
    message = f"Output {slot} of row {row} moved by {moved.max():.1e} {when}."
    return failed(message, inputs.show(marked=(slot,), about=row))


@probe(REPEATS, Model)
def repeats(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def test(scene: Scene) -> Finding | None:
        inputs = rig.stage(scene)
        return _drift(rig, inputs, rig.run(inputs), rig.run(inputs), "from one call to the next")

    finding = hunt(rig, with_padding(rig, Plan(shares=0.5, longest=rig.small)), test)
    if finding.verdict is Verdict.FAIL:
        return finding.plus(note=_cause_of_drift(trial))
    if finding.verdict is Verdict.PASS and rig.rounding:
        return variant("rounding", f"Calls differ by up to {rig.rounding:.0e}.")
    return finding


def _cause_of_drift(trial: Trial[Model]) -> str:
    if frameworks.in_training_mode(trial.subject.forward):
        return "Likely cause: the module is in training mode. Call model.eval() first."
    if trial.shared(noise.seeding_steadies, "forward"):
        return "Likely cause: dropout is on. Fixing the global random generators stops the drift."
    return "Likely cause: state kept between calls, or dropout with a generator of its own."


@probe(NO_TRACE, Model)
def no_trace(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    first_inputs, first_outputs = rig.gauge.first
    first_outputs = rig.cleaned(first_outputs.copy(), first_inputs)

    def test(scene: Scene) -> Finding | None:
        inputs = rig.stage(scene)
        outputs, revisited = rig.run(inputs), rig.run(first_inputs)
        # What is remembered by shape is now replaced by that of other tokens and padding.
        rig.exercise(replace(scene, layout=scene.layout + 1))
        since = (
            f"between the start of the run and a call after {scene.rows} x {scene.length} tokens"
        )
        return _drift(rig, first_inputs, first_outputs, revisited, since) or _drift(
            rig, inputs, outputs, rig.run(inputs), "after another input of the same shape"
        )

    finding = hunt(rig, with_padding(rig, Plan(shares=0.8)), test)
    return finding.unless(lambda: keyed_on_ids(rig, rig.run, rig.sides))
