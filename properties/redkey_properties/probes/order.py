"""Probes for the signals that attention lacks by itself: order, positions and segments."""

from dataclasses import replace

import numpy as np

from redkey_properties.findings import Finding, failed, inconclusive, passed, variant
from redkey_properties.registry import named, probe
from redkey_properties.rig import noise
from redkey_properties.rig.hunt import every_path, hunt, one_row_if_rows_mix
from redkey_properties.rig.plans import Plan, aimed_slots
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.model_subjects import Decoder, Encoder, Model
from redkey_spec.order import ORDER_MATTERS, POSITIONS_USED, SEGMENTS_MATTER

_SHORT = 8


def _swap(rig: Rig, scene: Scene, field: str, slot: int) -> tuple[float, Inputs, Inputs]:
    """Swap two unlike neighbours. How far are the outputs from just being swapped too?"""
    inputs = rig.stage(scene)
    tokens = getattr(inputs, field)
    second = np.arange(tokens.shape[1]) == slot + 1
    twin = replace(inputs, **{field: np.where(second, tokens[:, [slot]], tokens)})
    before = rig.vary(
        replace(twin, segments=twin.segments * 0), rig.generator(7), **{field: second}
    )
    order = np.arange(tokens.shape[1])
    order[[slot, slot + 1]] = slot + 1, slot
    after = replace(before, **{field: getattr(before, field)[:, order]})
    one, other = rig.run_both(before, after)
    if field == "ids":  # a causal mask alone already tells the swapped pair apart
        judged = slice(slot + 2, None) if rig.causal else slice(None)
        one, other = one[:, judged], other[:, order][:, judged]
    return float(rig.gap(one, other).max()), before, after


@probe(ORDER_MATTERS, Model)
def order_matters(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    if (rig.model.window or 3) < 3:
        return inconclusive("A window this narrow leaves no order to find.")
    rounding = rig.precision.rounding * (2 if rig.precision.coarse else 16)

    def effect(scene: Scene, field: str, slot: int) -> float:
        """The largest over several draws, or the first that is clearly more than rounding."""
        largest = 0.0
        for draw in range(rig.patience // 2 if max(scene.length, scene.source) <= _SHORT else 3):
            largest = max(largest, _swap(rig, scene.redrawn(draw), field, slot)[0])
            if largest > max(rounding, noise.wobble(rig) * 8) * 2:
                break
        return largest

    def test_field(scene: Scene, field: str) -> Finding | None:
        length = scene.source if field == "source" else scene.length
        one_way = rig.causal and field == "ids"
        if length < 3 or (length > _SHORT and rig.causal):
            return None  # far away, a decoder's outputs show too little of one swap
        slots = aimed_slots(rig, scene, 0, length - (3 if one_way else 2))
        effects = {
            slot: effect(scene, field, slot) for slot in slots[: max(rig.rounds(scene) // 4, 2)]
        }
        slot = min(effects, key=effects.__getitem__)
        if effects[slot] > rounding:
            return None
        if length > _SHORT and max(effects.values()) < 1000 * rounding:
            return None  # faint everywhere in this long row; the short ones decide
        _, before, after = _swap(rig, scene, field, slot)
        what = f"Swapping {'source ' * (field == 'source')}tokens {slot} and {slot + 1}"
        if rig.precision.coarse:
            return inconclusive(f"{what} had no effect beyond {rig.precision.name} rounding.")
        effect_seen = "only swapped their outputs" if not rig.causal else "moved no later output"
        cause = "Likely cause: positions are missing, constant, or added along the wrong axis."
        return failed(f"{what} {effect_seen}.", before.show(after), notes=[cause])

    def test(scene: Scene) -> Finding | None:
        return test_field(scene, "ids") or (test_field(scene, "source") if scene.source else None)

    plan = Plan(shortest=4, up_to=_SHORT if rig.causal else None, longest=not rig.causal)
    return hunt(rig, one_row_if_rows_mix(rig, plan), test)


@probe(POSITIONS_USED, Model, needs=named("forward", "positions"))
def positions_used(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    scene = replace(rig.small_scene(min(4, rig.model.max_length - 1), 2), optional=("positions",))
    inputs = rig.stage(scene)
    # A gap, not a shift: rotary positions and ALiBi know only distances.
    gapped = replace(inputs, positions=inputs.positions + (inputs.positions >= scene.length // 2))
    for rows in (slice(None), [0], [1]):  # one table of positions must not serve every row
        other = replace(inputs, positions=inputs.positions.copy())
        other.positions[rows] = gapped.positions[rows]
        if not rig.gap(*rig.run_both(inputs, other))[rows].any():
            break
    else:
        return passed("Outputs moved when a gap was put into the positions of either row.")
    same = rig.run(replace(inputs, ids=inputs.ids[:, [0] * scene.length]))
    if rows == slice(None) and rig.gap(same[:, 1:], same[:, :1]).max() <= noise.tolerance(rig):
        return variant("distance_by_slot", "A gap in the positions moved no output.")
    message = f"Changing the positions of a row to {gapped.positions[0].tolist()} moved no output."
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
            silent = (rig.gap(*rig.run_both(early, late))[:, slot] == 0) & inputs.keep[:, slot]
            if silent.any():
                message = (
                    f"Token {slot} of row {silent.argmax()} gives one output in either segment."
                )
                return failed(message, inputs.show(marked=(slot,)))
        return None

    return hunt(rig, every_path(rig, Plan(shortest=2, shares=0.5)), test)
