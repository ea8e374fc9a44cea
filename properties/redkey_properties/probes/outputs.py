"""Probes for the shape, the finiteness and the repeatability of a model's outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from redkey_properties import frameworks
from redkey_properties.findings import Finding, Stop, failed, variant
from redkey_properties.registry import probe
from redkey_properties.rig import noise
from redkey_properties.rig.hunt import hunt, with_padding
from redkey_properties.rig.memos import keyed_on_ids
from redkey_properties.rig.plans import Plan, wide_scenes
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs, Scene
from redkey_properties.rig.stepping import stepped
from redkey_properties.trial import Trial
from redkey_spec.model_subjects import Model
from redkey_spec.outputs import FINITE, NO_TRACE, REPEATS, SHAPE, VARIES
from redkey_spec.results import Verdict
from redkey_spec.subject import Function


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
    banned = np.isinf(rig.gauge.first[1][0, 0]) & rig.gauge.banned

    def test(scene: Scene) -> Finding | None:
        inputs = rig.stage(scene)
        if rig.run(inputs)[..., banned].any():
            message = "A logit is minus infinity on some inputs, but not on this one."
            return failed(message, inputs.show())
        return None

    finding = hunt(rig, Plan(shares=0.5, longest=True, besides=crowds), test)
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
    if moved.max() <= noise.drift_limit(rig):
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

    plan = Plan(
        prefixes=(False, rig.names("prefix")),
        packings=(False, rig.names("documents")),
        shares=0.5,
        longest=rig.small,
        besides=wide_scenes(rig),
    )
    finding = hunt(rig, with_padding(rig, plan), test)
    if finding.verdict is Verdict.FAIL:
        # A drift is no matter of the input alone, so no input is known to be clear of it.
        return replace(finding, smallest=None).plus(note=_cause_of_drift(rig, finding.smallest))
    if finding.verdict is Verdict.PASS and rig.rounding:
        return variant("rounding", f"Calls differ by up to {rig.rounding:.0e}.")
    return finding


def _cause_of_drift(rig: Rig, scene: Scene | None) -> str:
    """What stops the drift, where it shows every time."""
    if scene is None:
        return ""
    inputs = rig.stage(scene)

    def stops() -> bool:
        return not _drift(rig, inputs, rig.run(inputs), rig.run(inputs), "")

    with _in_eval_mode(rig.model.forward):
        if stops():
            return "Likely cause: training mode. The drift stops after model.eval()."
    rig.steadied = True
    if stops():
        return "It draws random numbers: fixing the global generators stops the drift."
    return "Fixing the global random generators does not stop the drift."


@contextmanager
def _in_eval_mode(forward: Function) -> Iterator[None]:
    parts = (part for module in frameworks.torch_modules(forward) for part in module.modules())
    training = [part for part in parts if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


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
    finding = finding.unless(lambda: keyed_on_ids(rig, rig.run, rig.sides))
    finding = finding.unless(lambda: _trace_of_other_functions(rig))
    # A trace is in every later call, so no input is clear of it.
    return replace(finding, smallest=None) if finding.verdict is Verdict.FAIL else finding


def _trace_of_other_functions(rig: Rig) -> Finding | None:
    """Whether `forward` gives another answer once `step` or another function has been called."""
    watched = rig.stage(rig.small_scene(4))
    before = rig.run(watched)
    # Rows of another length or number may be what leaves the trace.
    scenes = [rig.small_scene(3)] + [rig.small_scene(rig.budget.longest - 1, rows=2)] * rig.small
    for scene in scenes:
        for name, call in _other_calls(rig, rig.stage(scene)).items():
            with suppress(Stop):  # what it raises or returns is for its own claims to judge
                call()
            when = f"after a call of `{name}`"
            if finding := _drift(rig, watched, before, rig.run(watched), when):
                return finding
    return None


def _other_calls(rig: Rig, inputs: Inputs) -> dict[str, Callable[[], object]]:
    given = inputs.source if rig.has_source else inputs.ids
    keep = inputs.source_keep if rig.has_source else inputs.keep
    calls = {
        "step": lambda: stepped(rig, inputs, list(range(1, inputs.ids.shape[1]))[-1:]),
        "generate": lambda: rig.call("generate", inputs, given, 1, keep=keep),
        "encode": lambda: rig.call("encode", inputs, given, keep=keep),
        "loss": lambda: rig.call("loss", inputs, given, inputs.ids, keep=keep),
    }
    return {name: call for name, call in calls.items() if name in rig.model.extras}
