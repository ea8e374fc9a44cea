"""Probes for the signals that attention lacks by itself: order, positions and segments."""

from dataclasses import replace

import numpy as np

from redkey_properties.findings import Finding, failed, inconclusive, passed, variant
from redkey_properties.registry import named, probe
from redkey_properties.rig import noise
from redkey_properties.rig.hunt import every_path, hunt, one_row_if_rows_mix
from redkey_properties.rig.plans import Plan, aimed_slots
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Ids, Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.model_subjects import Decoder, Encoder, Model
from redkey_spec.order import ORDER_MATTERS, POSITIONS_USED, SEGMENTS_MATTER

_SHORT = 8


def _swap(rig: Rig, scene: Scene, field: str, slot: int) -> tuple[Inputs, Inputs, Ids]:
    """Inputs whose tokens at `slot` and after it differ, the same swapped, and the new order."""
    inputs = rig.stage(scene)
    tokens = getattr(inputs, field)
    order = np.arange(tokens.shape[1])
    second = order == slot + 1
    order[[slot, slot + 1]] = slot + 1, slot
    alike = {field: np.where(second, tokens[:, [slot]], tokens), "segments": inputs.segments * 0}
    before = rig.vary(replace(inputs, **alike), rig.generator(7), **{field: second})
    return before, replace(before, **{field: getattr(before, field)[:, order]}), order


def _rounding(rig: Rig) -> float:
    """How far a swap may move outputs only by changing the order of sums."""
    if rig.precision.coarse:
        return 2 * rig.precision.rounding
    return max(16 * rig.precision.rounding, 4 * noise.wobble(rig))


def _effect(rig: Rig, scene: Scene, field: str, slot: int, draws: int) -> float:
    """How far outputs are from just being swapped too, in the first draw that shows anything."""
    for draw in range(draws):
        before, after, order = _swap(rig, scene.redrawn(draw), field, slot)
        one, other = rig.run_both(before, after)
        if field == "ids":  # a causal mask alone already tells the swapped pair apart
            judged = slice(slot + 2 if rig.causal else 0, None)
            one, other = one[:, judged], other[:, order][:, judged]
        effect = float(rig.gap(one, other).max())
        if effect > 4 * rig.precision.ceiling or effect > _rounding(rig):  # the first costs no call
            return effect
    return 0.0


def _twins(rig: Rig, scene: Scene) -> list[int]:
    """Slots whose output equals the next one's if their tokens do: they may share a position."""
    inputs, slots = rig.stage(scene), np.arange(scene.length)
    twins = []
    for first in (0, 1):
        doubled = inputs.ids[:, (slots + first) // 2]
        outputs = rig.run(replace(inputs, ids=doubled, segments=inputs.segments * 0))
        apart = rig.gap(outputs[:, :-1], outputs[:, 1:]).max(axis=0)  # [T-1]
        twins += [slot for slot in range(first, len(apart), 2) if apart[slot] <= _rounding(rig)]
    return twins


def _ignores_order(rig: Rig, scene: Scene, field: str) -> Finding | None:
    length = scene.source if field == "source" else scene.length
    # Far away, a decoder's outputs show too little of one swap.
    if length < 3 or (length > _SHORT and rig.causal):
        return None
    last = length - (3 if rig.causal and field == "ids" else 2)
    slots = aimed_slots(rig, scene, 0, last)[: max(rig.rounds(scene) // 4, 2)]
    if length > _SHORT and field == "ids":
        slots += _twins(rig, scene)[:1]
    effects = {slot: _effect(rig, scene, field, slot, draws=2) for slot in slots}
    slot = min(effects, key=effects.__getitem__)
    faint_everywhere = length > _SHORT and max(effects.values()) < 1000 * _rounding(rig)
    if effects[slot] or faint_everywhere or _effect(rig, scene, field, slot, rig.patience // 2):
        return None

    swap = f"Swapping {'source ' * (field == 'source')}tokens {slot} and {slot + 1}"
    if rig.precision.coarse:
        return inconclusive(f"{swap} had no effect beyond {rig.precision.name} rounding.")
    before, after, _ = _swap(rig, scene, field, slot)
    outcome = "moved no later output" if rig.causal else "only swapped their outputs"
    cause = "Likely cause: positions are missing, constant, or added along the wrong axis."
    return failed(f"{swap} {outcome}.", before.show(after), notes=[cause])


@probe(ORDER_MATTERS, Model)
def order_matters(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    if rig.model.window in (1, 2):
        return inconclusive("A window this narrow leaves no order to find.")

    def test(scene: Scene) -> Finding | None:
        return _ignores_order(rig, scene, "ids") or _ignores_order(rig, scene, "source")

    plan = Plan(shortest=4, up_to=_SHORT if rig.causal else None, longest=not rig.causal)
    return hunt(rig, one_row_if_rows_mix(rig, plan), test)


@probe(POSITIONS_USED, Model, needs=named("forward", "positions"))
def positions_used(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    scene = replace(rig.small_scene(min(4, rig.model.max_length - 1), 2), optional=("positions",))
    inputs = rig.stage(scene)
    # A gap, not a shift: rotary positions and ALiBi know only distances.
    gapped = inputs.positions + (inputs.positions >= scene.length // 2)
    felt = []
    for row in (0, 1):  # one row's positions must not serve both
        positions = np.where(np.arange(2)[:, None] == row, gapped, inputs.positions)
        moved = rig.gap(*rig.run_both(inputs, replace(inputs, positions=positions)))
        felt.append(not noise.unmoved(rig, moved[row].max()))
    if all(felt):
        return passed("Outputs moved when a gap was put into the positions of either row.")
    same = rig.run(replace(inputs, ids=inputs.ids[:, [0] * scene.length]))
    if not any(felt) and noise.tolerated(rig, rig.gap(same[:, 1:], same[:, :1]).max()):
        return variant("distance_by_slot", "A gap in the positions moved no output.")
    message = f"Changing the positions of a row to {gapped[0].tolist()} moved no output."
    return failed(message, inputs.show())


@probe(SEGMENTS_MATTER, Encoder, Decoder, needs=named("forward", "segments"))
def segments_matter(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)

    def test(scene: Scene) -> Finding | None:
        inputs = rig.stage(replace(scene, optional=(*scene.optional, "segments")))
        for slot in aimed_slots(rig, scene, 1, scene.length - 1)[: max(rig.rounds(scene) // 2, 1)]:
            # Move the boundary between the segments by one token.
            slots = np.broadcast_to(np.arange(scene.length), inputs.ids.shape)
            early, late = (
                replace(inputs, segments=((slots >= start) & inputs.keep).astype(np.int64))
                for start in (slot, slot + 1)
            )
            moved = rig.gap(*rig.run_both(early, late))[:, slot]
            silent = noise.unmoved(rig, moved, inputs.keep[:, slot])
            if silent.any():
                message = (
                    f"Token {slot} of row {silent.argmax()} gives one output in either segment."
                )
                return failed(message, inputs.show(marked=(slot,)))
        return None

    return hunt(rig, every_path(rig, Plan(shortest=2, shares=0.5)), test)
