"""Tests of the two explanations that excuse what a model does with positions."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.noise import FLOAT32
from redkey_properties.models.harness.caller import ModelCaller
from redkey_spec.inputs import Floats, Ids, ModelInputs

_LONG = 32  # tokens: enough that any one of them is a small part of what an output reads
_SHORT = 5
_LEVEL = 1e-4  # at which the effect of a swap is shown to last, or to fade


def against_running_positions(model: ModelCaller) -> str:
    """Why a packed document, which reads no other, does not depend on its slots alone."""
    row = model.inputs(replace(model.small_case(_LONG, rows=2), optional=("documents",)))
    slots, whole = np.indices(row.ids.shape)[1], model.run(row)
    with suppress(Stop):  # a model may insist that documents count from 0
        if _differ(model, whole, model.run(replace(row, documents=row.documents + 1))):
            return "a document's outputs depend on its number."

    def split_at(start: int, ids: Ids) -> Floats:
        documents = (slots >= start).astype(np.int64)
        return model.run(replace(row, ids=ids, documents=documents))

    length = slots.shape[1]
    if length > 2:  # one token as a document of its own, in the second slot and in the last
        early = model.run(replace(row, documents=slots.clip(0, 2)))[:, 1]
        late = split_at(length - 1, row.ids[:, [0] * (length - 1) + [1]])[:, -1]
        same = np.median(model.gap(early, late)) <= FLOAT32.floor
        if same or not _differ(model, early, late):  # products may round by slot
            return "a later document gives the same outputs in any slot."

    # With only its first token split off, a row keeps its positions and nearly all its context.
    def effect(other: Floats) -> float:
        return float(np.median(model.gap(whole, other)[:, length // 2 :]))

    of_one, of_all = (
        effect(model.run(model.vary(row, model.trial.rng, ids=changed)))
        for changed in (slots == 0, row.keep)
    )
    if effect(split_at(1, row.ids)) > max(8 * of_one, of_all / 2):
        return "a document is far from what the same tokens give in the same slots, unpacked."
    return ""


def _differ(model: ModelCaller, one: Floats, other: Floats) -> bool:
    return not model.is_faint(np.asarray(np.median(model.gap(one, other))))


def knows_distances(model: ModelCaller) -> bool | None:
    """Whether a decoder tells order by more than its causal mask. None if that can't be told.

    A mask tells order only by the share of the past that each token had, so beside the effect of a
    change, that of a swap fades at least as 1 / length. With distances it lasts. A rank test holds
    the long rows against the one, and against the least that the other would leave.
    """
    from scipy.stats import mannwhitneyu  # slow to import, and only this variant needs it

    long = min(2 * _LONG, model.budget.longest, model.subject.chunk or 2 * _LONG)
    if long < 3 * _SHORT or not np.median(near := _swap_over_change(model, _SHORT)):
        return None
    far, faded = _swap_over_change(model, long), near * _SHORT / long
    if mannwhitneyu(far, faded, alternative="greater").pvalue < _LEVEL:
        return True
    halfway = np.sqrt(faded * near)
    return False if mannwhitneyu(far, halfway, alternative="less").pvalue < _LEVEL else None


def _swap_over_change(model: ModelCaller, length: int) -> Floats:
    """On last outputs: the effect of swapping the two tokens before one, over changing them."""
    ratios = []
    rows = max(min(16, model.budget.tokens // length), 1)
    for draw in range(max(model.draws // 12, 2)):
        inputs = model.inputs(model.small_case(length, rows, draw))
        pair = np.isin(np.arange(length), (length - 3, length - 2))
        swap = _on_last(model, inputs, inputs.holding(inputs.ids[:, pair][:, ::-1], pair))
        change = _on_last(model, inputs, model.vary(inputs, model.trial.rng, ids=pair))
        # Coarse rounding has its own size, which would pass for an effect that does not fade.
        ratios += list(np.maximum(swap - model.precision.rounding, 0) / np.maximum(change, 1e-30))
    return np.array(ratios)


def _on_last(model: ModelCaller, one: ModelInputs, other: ModelInputs) -> Floats:
    return model.gap(*model.run_both(one, other))[:, -1]
