"""Probes for the signals that attention lacks by itself: order, positions and segments."""

from dataclasses import replace

import numpy as np

from redkey_properties.findings import Finding, failed, inconclusive, passed, variant
from redkey_properties.registry import named, probe
from redkey_properties.rig import noise
from redkey_properties.rig.hunt import every_path, hunt, one_row_if_rows_mix
from redkey_properties.rig.plans import Plan, aimed_slots
from redkey_properties.rig.positions import order_at_distance
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Ids, Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.evidence import Rows
from redkey_spec.model_subjects import Decoder, Encoder, Model
from redkey_spec.order import ORDER_MATTERS, POSITIONS_USED, SEGMENTS_MATTER

_SHORT = 8
_ROWS = 8  # in each of the draws that must all show exactly no effect
# `order_at_distance` is at most 1 without positions, and 2 to 20 with relative ones.
_MASK_ALONE, _DISTANCES = 1.2, 1.4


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


def _swap_gaps(rig: Rig, scene: Scene, field: str, slot: int) -> Floats:
    """How far outputs [B,judged] are from just being swapped too."""
    before, after, order = _swap(rig, scene, field, slot)
    one, other = rig.run_both(before, after)
    if field == "ids":  # a causal mask alone already tells the swapped pair apart
        judged = slice(slot + 2 if rig.causal else 0, None)
        one, other = one[:, judged], other[:, order][:, judged]
    return rig.gap(one, other)


def _effect(rig: Rig, scene: Scene, field: str, slot: int, draws: int) -> float:
    """The effect of a swap, in the first draw that shows anything."""
    for draw in range(draws):
        effect = float(_swap_gaps(rig, scene.redrawn(draw), field, slot).max())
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

    swap = f"Swapping {'source tokens' if field == 'source' else 'tokens'} {slot} and {slot + 1}"
    # Even a faint effect tips the rounding of some number, in one row of many.
    draws = (replace(scene, rows=_ROWS).redrawn(draw) for draw in range(rig.patience // 2))
    if rig.precision.coarse and any(_swap_gaps(rig, x, field, slot).any() for x in draws):
        return inconclusive(f"{swap} had no effect beyond {rig.precision.name} rounding.")
    before, after, _ = _swap(rig, scene, field, slot)
    outcome = "moved no later output" if rig.causal else "only swapped their outputs"
    return _order_blind(rig, f"{swap} {outcome}.", before.show(after))


def _order_blind(rig: Rig, message: str, shown: Rows) -> Finding:
    advice = (
        f"An untrained model's positions can be lost in {rig.precision.name} rounding. "
        "If a float32 copy passes, that is what happened."
    )
    return failed(message, shown, notes=[advice] if rig.precision.coarse else [])


def _copies_are_alike(rig: Rig) -> Finding | None:
    """An encoder without positions gives two copies of a token one output, in any precision."""
    # Where each token has few in reach, the ends of a longer row tell if it reads them all alike.
    length = min(2 * _SHORT, rig.full_attention) if rig.full_attention > 2 else 2 * _SHORT
    scene = rig.small_scene(length, rows=_ROWS)
    if scene.length < 4:  # the two ends would be mirror images
        return None

    def with_copy(draw: int) -> Inputs:
        inputs = rig.stage(scene.redrawn(draw))
        inputs.ids[:, -1], inputs.segments[:] = inputs.ids[:, 0], 0
        return inputs

    outputs = (rig.run(with_copy(draw)) for draw in range(rig.patience // 2))
    if any(rig.gap(drawn[:, 0], drawn[:, -1]).any() for drawn in outputs):
        return None
    message = "The encoder gives one output for a token at the start of a row and at its end."
    return _order_blind(rig, message, with_copy(0).part([0]).show(marked=(0, scene.length - 1)))


@probe(ORDER_MATTERS, Model)
def order_matters(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    encoder = Rig(trial, "encode") if "encode" in rig.model.extras else rig
    if rig.full_attention < 3:
        doubt = inconclusive("A swap tells nothing unless three tokens are in reach.")
        return doubt if encoder.causal else _copies_are_alike(encoder) or doubt

    def test(scene: Scene) -> Finding | None:
        return _ignores_order(rig, scene, "ids") or _ignores_order(rig, scene, "source")

    # Outputs beyond the chunk rightly ignore a swap.
    up_to = rig.model.chunk or rig.model.max_length
    up_to = min(up_to, _SHORT) if rig.causal else up_to
    plan = Plan(shortest=min(4, up_to), up_to=up_to, longest=not rig.causal)
    finding = hunt(rig, one_row_if_rows_mix(rig, plan), test)
    if rig.precision.coarse and not encoder.causal and not finding.verdict.broken:
        return _copies_are_alike(encoder) or finding
    return finding


@probe(POSITIONS_USED, Model, needs=named("forward", "positions"))
def positions_used(trial: Trial[Model]) -> Finding:
    rig = Rig(trial)
    length = min(4, max(rig.model.max_length - 1, 2))
    scene = replace(rig.small_scene(length, 2), optional=("positions",))
    inputs = rig.stage(scene)
    # A gap, not a shift: rotary positions and ALiBi know only distances. Without room, it closes.
    gap = 1 if length < rig.model.max_length else -1
    gapped = inputs.positions + gap * (inputs.positions >= length // 2)
    felt = []
    for row in (0, 1):  # one row's positions must not serve both
        positions = np.where(np.arange(2)[:, None] == row, gapped, inputs.positions)
        draws = (rig.stage(scene.redrawn(draw)) for draw in range(rig.patience // 4))
        moves = (rig.gap(*rig.run_both(x, replace(x, positions=positions))) for x in draws)
        felt.append(any(not noise.unmoved(rig, moved[row].max()) for moved in moves))
    if all(felt):
        return passed("Outputs moved when a gap was put into the positions of either row.")
    ignored = f"Changing the positions of a row to {gapped[0].tolist()} moved no output."
    same = rig.run(replace(inputs, ids=inputs.ids[:, [0] * scene.length]))
    if any(felt) or not noise.tolerated(rig, rig.gap(same[:, 1:], same[:, :1]).max()):
        return failed(ignored, inputs.show())
    return _knows_distances(rig, failed(ignored, inputs.show()))


def _knows_distances(rig: Rig, ignored: Finding) -> Finding:
    """It has no absolute positions. It has relative ones if it tells order other than by a mask."""
    if not rig.causal:  # an encoder has no other way to tell order
        left = np.inf if rig.trial.verdict(ORDER_MATTERS).held else None
    else:
        left = order_at_distance(rig)
    if left is not None and left > _DISTANCES:
        return variant("distance_by_slot", "A gap in the positions moved no output.")
    if left is not None and left < _MASK_ALONE:
        return ignored.plus(note="It shows no sign of positions: only its causal mask tells order.")
    return inconclusive(f"{ignored.message} Whether it knows distances by itself can't be told.")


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
