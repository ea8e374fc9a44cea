"""Probes for what an output must read: its past, both its sides, or the whole source."""

from dataclasses import replace
from functools import partial

import numpy as np

from redkey_properties.findings import Finding, failed, inconclusive
from redkey_properties.registry import declared, named, probe
from redkey_properties.rig import noise, pictures
from redkey_properties.rig.hunt import every_path, hunt
from redkey_properties.rig.influence import Listener, Silence
from redkey_properties.rig.plans import Plan
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec import visibility
from redkey_spec.model_subjects import Decoder, Encoder, EncoderDecoder, Model

_NO_REACH = "With a window of 1, no position reads another."


def _unmoved(listener: Listener, silence: Silence) -> Finding:
    row = f" of row {silence.row}" if silence.scene.rows > 1 else ""
    changed = "every other token" if silence.key is None else listener.name(silence.key)
    message = f"Changing {changed} never moved output {silence.slot}{row}."
    notes = []
    if silence.beside is not None:
        notes.append(f"It always feels {listener.name(silence.beside)}: its reading is cut there.")
    in_long_row = silence.beside is not None or silence.key is None
    if in_long_row and listener.field == "ids" and not listener.rig.model.window:
        notes.append("If that is meant, declare a sliding `window=`, or blocks as `chunk=`.")
    return failed(message, silence.before.show(silence.after, about=silence.row), notes=notes)


def _with_two_tokens(rig: Rig, plan: Plan) -> Plan:
    """A row of two tokens is the one in which silence is telling in any precision."""
    prefix = 0 if False in plan.prefixes else 2
    return replace(plan, first=(replace(rig.small_scene(2), prefix=prefix),))


def _reads_own_row(rig: Rig, plan: Plan) -> Finding:
    listener = Listener(rig)

    def test(scene: Scene) -> Finding | None:
        return listener.test(scene, partial(_unmoved, listener))

    plan = _with_two_tokens(rig, every_path(rig, plan))
    finding = hunt(rig, plan, test, pictures.explain_silence)
    return inconclusive(_NO_REACH) if finding.verdict.held and rig.model.window == 1 else finding


@probe(visibility.READS_PAST, Decoder, EncoderDecoder)
@probe(visibility.BOTH_SIDES, Encoder)
def reads_row(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    shares = 2 if rig.causal else 5
    packings = (False, rig.names("documents"))
    finding = _reads_own_row(rig, Plan(packings=packings, shares=shares, longest=True))
    return finding.unless(lambda: _window_one_short(rig))


def _window_one_short(rig: Rig) -> Finding | None:
    """Within a window, other layers make up for a lost edge. It shows in how far they reach."""
    window, layers = rig.model.window, rig.model.layers
    if rig.model.chunk:  # which cuts the reach short too
        return None
    # Where the shortfall is a whole window's, a layer without attention would explain it too.
    if rig.has_source or not window or not layers or window == 1 or layers % (window - 1) == 0:
        return None
    reach, listener = visibility.reach(window, layers), Listener(rig)
    ends = [(reach, 0)] if rig.causal else [(reach, 0), (0, reach)]
    for slot, key in ends if reach < rig.budget.longest else ():
        silence = listener.edge(rig.small_scene(reach + 1), slot, key)
        if silence and abs(slot - (silence.beside or 0)) == visibility.reach(window - 1, layers):
            return _unmoved(listener, silence).plus(
                note=f"Likely cause: the window is one too narrow. With window={window} and "
                f"layers={layers}, the reach is {reach}, not {reach - layers}."
            )
    return None


@probe(visibility.BOTH_SIDES, EncoderDecoder, needs=declared("encode"))
def encoder_reads_source(trial: Trial[Model]) -> Finding:
    return _reads_own_row(Rig(trial, "encode"), Plan(shares=2, longest=True))


@probe(visibility.TWO_WAY_PREFIX, Decoder, needs=named("forward", "prefix"))
def reads_prefix(trial: Trial[Model]) -> Finding:
    return _reads_own_row(Rig(trial), Plan(shortest=2, prefixes=(True,), shares=1.5, longest=True))


@probe(visibility.WHOLE_SOURCE, EncoderDecoder)
def whole_source(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    listener = Listener(rig, "source")

    def test(scene: Scene) -> Finding | None:
        return listener.test(scene, partial(_unmoved, listener))

    def explain(rig: Rig, scene: Scene, finding: Finding) -> Finding:
        return finding.plus(*pictures.grid(rig, scene, "source"))

    plan = every_path(rig, Plan(shares=2, longest=True))
    return hunt(rig, _with_two_tokens(rig, plan), test, explain)


@probe(visibility.MASK_TOKEN, Encoder, needs=declared("mask_id"))
def mask_token(trial: Trial[Encoder]) -> Finding:
    rig = Rig(trial)
    if rig.model.window == 1:
        return inconclusive(_NO_REACH)

    def felt(inputs: Inputs) -> tuple[float, float]:
        """How far the last token moves the others, and they it."""
        outputs = rig.run(inputs)
        # Replacing a hidden token would unhide it; so compare with a row that ends before it.
        without = rig.run(inputs.part(slots=slice(-1)))
        others = np.arange(inputs.ids.shape[1]) < inputs.ids.shape[1] - 1
        changed = rig.run(rig.vary(inputs, trial.rng, ids=others))
        moved = rig.gap(outputs[:, :-1], without), rig.gap(outputs[:, -1], changed[:, -1])
        return float(moved[0].max()), float(moved[1].max())

    def test(scene: Scene) -> Finding | None:
        loudest, ordinary = np.zeros(2), np.zeros(2)
        for draw in range(rig.patience // 4):
            inputs = rig.stage(scene.redrawn(draw))
            masked = replace(
                inputs, ids=np.c_[inputs.ids[:, :-1], [rig.model.mask_id] * scene.rows]
            )
            loudest = np.maximum(loudest, felt(masked))
            if loudest.min() > noise.tolerance(rig) / 4:
                return None
            ordinary = np.maximum(ordinary, felt(inputs))
        quiet = int(loudest.argmin())
        # With two tokens there is nothing else to attend to, so exact silence is never faintness.
        exact = scene.length == 2 and not loudest[quiet] and ordinary[quiet]
        if not exact and ordinary[quiet] < 10 * max(loudest[quiet], rig.precision.rounding):
            alike = 4 * noise.wobble(rig) < loudest[quiet] > ordinary[quiet] / 2
            return None if alike else inconclusive("Even ordinary tokens are barely felt.")
        shown = masked.show(marked=(scene.length - 1,))
        if quiet:
            return failed("The mask token feels no other.", shown)
        cause = "Likely cause: the attention mask hides masked tokens, as if they were padding."
        return failed("The others do not feel the mask token.", shown, notes=[cause])

    plan = Plan(shortest=2, up_to=min(6, rig.model.chunk or 6), shares=0.5)
    return hunt(rig, _with_two_tokens(rig, plan), test)
