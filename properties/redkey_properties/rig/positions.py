"""Tests of the two explanations that excuse what a model does with positions."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from redkey_properties.findings import Stop
from redkey_properties.rig import noise
from redkey_properties.rig.agreement import Comparison, agree
from redkey_properties.rig.plans import Plan
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Ids, Inputs, Scene
from redkey_properties.trial import Trial
from redkey_spec.model_subjects import Model

_LONG = 32  # tokens: enough that any one of them is a small part of what an output reads


def against_running_positions(trial: Trial[Model]) -> str:
    """Why packed documents do not differ from themselves alone by their slots and nothing else."""
    rig = Rig(trial)

    def repacked(scene: Scene) -> Comparison:
        """The first document as it is alone, and the last as it is after just one other."""
        inputs, gaps = rig.stage(scene), np.zeros((scene.rows, scene.length))
        packed = rig.run(inputs)
        first, last = inputs.documents[0] == 0, inputs.documents == inputs.documents[:, -1:]
        gaps[0, first] = rig.gap(packed[0, first], rig.run(inputs.part([0], first))[0])
        merged = rig.run(replace(inputs, documents=last.astype(np.int64)))
        return Comparison(inputs, np.maximum(gaps, rig.gap(packed, merged) * last), "two packings")

    if agree(rig, Plan(shortest=2, packings=(True,), longest=rig.small), repacked).verdict.broken:
        return "a document's outputs change while it stays in the same slots."

    row = rig.stage(replace(rig.small_scene(_LONG, rows=2), optional=("documents",)))
    slots, whole = np.indices(row.ids.shape)[1], rig.run(row)
    with suppress(Stop):  # a model may insist that documents count from 0
        if _differ(rig, whole, rig.run(replace(row, documents=row.documents + 1))):
            return "a document's outputs depend on its number."

    def split_at(start: int, ids: Ids) -> Floats:
        documents = (slots >= start).astype(np.int64)
        return rig.run(replace(row, ids=ids, documents=documents))

    length = slots.shape[1]
    if length > 2:  # one token as a document of its own, in the second slot and in the last
        early = rig.run(replace(row, documents=slots.clip(0, 2)))[:, 1]
        late = split_at(length - 1, row.ids[:, [0] * (length - 1) + [1]])[:, -1]
        if not _differ(rig, early, late):
            return "a later document gives the same outputs in any slot."

    # With only its first token split off, a row keeps its positions and nearly all its context.
    def effect(other: Floats) -> float:
        return float(np.median(rig.gap(whole, other)[:, length // 2 :]))

    of_one, of_all = (
        effect(rig.run(rig.vary(row, trial.rng, ids=changed))) for changed in (slots == 0, row.keep)
    )
    if effect(split_at(1, row.ids)) > max(8 * of_one, of_all / 2):
        return "a document is far from what the same tokens give in the same slots, unpacked."
    return ""


def _differ(rig: Rig, one: Floats, other: Floats) -> bool:
    return not noise.unmoved(rig, np.asarray(np.median(rig.gap(one, other))))


def order_at_distance(rig: Rig) -> float | None:
    """The effect of a swap in a long row, over what a causal mask alone would leave of it.

    A mask tells order only by the share of the past that each token had, so beside the effect of
    a change, that of a swap falls as 1 / length. None if it is out of reach.
    """
    short, long = 5, min(2 * _LONG, rig.budget.longest, rig.model.chunk or 2 * _LONG)
    if long < 3 * short or not (near := _swap_over_change(rig, short)):
        return None
    return _swap_over_change(rig, long) / near * long / short


def _swap_over_change(rig: Rig, length: int) -> float:
    """On the last output: the effect of swapping the two tokens before it, over changing them."""
    ratios = []
    rows = max(min(16, rig.budget.tokens // length), 1)
    for draw in range(rig.patience // 12):
        inputs = rig.stage(rig.small_scene(length, rows, draw))
        pair = np.isin(np.arange(length), (length - 3, length - 2))
        swapped = inputs.ids.copy()
        swapped[:, pair] = swapped[:, pair][:, ::-1]
        changed = rig.vary(inputs, rig.trial.rng, ids=pair)
        swap, change = (_on_last(rig, inputs, x) for x in (replace(inputs, ids=swapped), changed))
        # Coarse rounding has its own size, which would pass for an effect that does not fall.
        ratios += list(np.maximum(swap - rig.precision.rounding, 0) / np.maximum(change, 1e-30))
    return float(np.median(ratios))


def _on_last(rig: Rig, one: Inputs, other: Inputs) -> Floats:
    return rig.gap(*rig.run_both(one, other))[:, -1]
