"""Tests of the two explanations that excuse what a model does with positions."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.agreement import TwoRoutes, check_agreement
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import SearchSpace
from redkey_spec.inputs import Floats, Ids, ModelInputs
from redkey_spec.precision import PRECISIONS
from redkey_spec.subjects.models import Model

_LONG = 32  # tokens: enough that any one of them is a small part of what an output reads


def against_running_positions(trial: Trial[Model]) -> str:
    """Why packed documents do not differ from themselves alone by their slots and nothing else."""
    runner = ModelCaller(trial)

    def repacked(case: ModelCase) -> TwoRoutes:
        """The first document as it is alone, and the last as it is after just one other."""
        inputs, gaps = runner.build_inputs(case), np.zeros((case.rows, case.length))
        packed = runner.run(inputs)
        first, last = inputs.documents[0] == 0, inputs.documents == inputs.documents[:, -1:]
        gaps[0, first] = runner.gap(packed[0, first], runner.run(inputs.part([0], first))[0])
        merged = runner.run(replace(inputs, documents=last.astype(np.int64)))
        gaps = np.maximum(gaps, runner.gap(packed, merged) * last)
        return TwoRoutes(inputs, gaps, "two packings")

    space = SearchSpace(shortest=2, packings=(True,), try_longest=runner.small)
    if check_agreement(runner, space, repacked).verdict.broken:
        return "a document's outputs change while it stays in the same slots."

    row = runner.build_inputs(replace(runner.small_case(_LONG, rows=2), optional=("documents",)))
    slots, whole = np.indices(row.ids.shape)[1], runner.run(row)
    with suppress(Stop):  # a model may insist that documents count from 0
        if _differ(runner, whole, runner.run(replace(row, documents=row.documents + 1))):
            return "a document's outputs depend on its number."

    def split_at(start: int, ids: Ids) -> Floats:
        documents = (slots >= start).astype(np.int64)
        return runner.run(replace(row, ids=ids, documents=documents))

    length = slots.shape[1]
    if length > 2:  # one token as a document of its own, in the second slot and in the last
        early = runner.run(replace(row, documents=slots.clip(0, 2)))[:, 1]
        late = split_at(length - 1, row.ids[:, [0] * (length - 1) + [1]])[:, -1]
        same = np.median(runner.gap(early, late)) <= PRECISIONS["float32"].floor
        if same or not _differ(runner, early, late):  # products may round by slot
            return "a later document gives the same outputs in any slot."

    # With only its first token split off, a row keeps its positions and nearly all its trial.
    def effect(other: Floats) -> float:
        return float(np.median(runner.gap(whole, other)[:, length // 2 :]))

    of_one, of_all = (
        effect(runner.run(runner.vary(row, trial.rng, ids=changed)))
        for changed in (slots == 0, row.keep)
    )
    if effect(split_at(1, row.ids)) > max(8 * of_one, of_all / 2):
        return "a document is far from what the same tokens give in the same slots, unpacked."
    return ""


def _differ(runner: ModelCaller, one: Floats, other: Floats) -> bool:
    return not noise.unmoved(runner, np.asarray(np.median(runner.gap(one, other))))


def order_at_distance(runner: ModelCaller) -> float | None:
    """The effect of a swap in a long row, over what a causal mask alone would leave of it.

    A mask tells order only by the share of the past that each token had, so beside the effect of
    a change, that of a swap falls as 1 / length. None if it is out of reach.
    """
    short, long = 5, min(2 * _LONG, runner.budget.longest, runner.model.chunk or 2 * _LONG)
    if long < 3 * short or not (near := _swap_over_change(runner, short)):
        return None
    return _swap_over_change(runner, long) / near * long / short


def _swap_over_change(runner: ModelCaller, length: int) -> float:
    """On the last output: the effect of swapping the two tokens before it, over changing them."""
    ratios = []
    rows = max(min(16, runner.budget.tokens // length), 1)
    for draw in range(runner.patience // 12):
        inputs = runner.build_inputs(runner.small_case(length, rows, draw))
        pair = np.isin(np.arange(length), (length - 3, length - 2))
        swapped = inputs.ids.copy()
        swapped[:, pair] = swapped[:, pair][:, ::-1]
        changed = runner.vary(inputs, runner.trial.rng, ids=pair)
        swap = _on_last(runner, inputs, replace(inputs, ids=swapped))
        change = _on_last(runner, inputs, changed)
        # Coarse rounding has its own size, which would pass for an effect that does not fall.
        ratios += list(np.maximum(swap - runner.precision.rounding, 0) / np.maximum(change, 1e-30))
    return float(np.median(ratios))


def _on_last(runner: ModelCaller, one: ModelInputs, other: ModelInputs) -> Floats:
    return runner.gap(*runner.run_both(one, other))[:, -1]
