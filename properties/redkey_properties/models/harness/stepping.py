"""Feeding a text to `step`, one chunk after another."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.judges import require
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_properties.models.harness.noise import across_shapes
from redkey_properties.subjects.models import Model
from redkey_spec.claims import cache
from redkey_spec.inputs import Floats, ModelInputs


def stepped(
    model: ModelCalls, inputs: ModelInputs, starts: list[int], whole_keep: bool | None = None
) -> Floats:
    """The narrow outputs [B,T,K] of `step`, with a new chunk at each of these slots."""
    whole_keep = model.trial.cached(takes_whole_keep) if whole_keep is None else whole_keep
    state, pieces = None, list[Floats]()
    for start, end in pairwise([0, *starts, len(inputs.slots)]):
        chunk = inputs.part(slots=slice(start, end))
        given = (inputs.source, chunk.ids, state) if model.has_source else (chunk.ids, state)
        keep = inputs.keep[:, :end] if whole_keep else chunk.keep
        returned = model.call("step", chunk, *given, keep=keep)
        require(cache.with_a_state(returned))
        pieces.append(model.narrow(returned[0], "step", chunk))
        state = returned[1]
    return np.concatenate(pieces, axis=1)


def being_written(model: ModelCalls, inputs: ModelInputs) -> ModelInputs:
    if model.has_source:  # the target is being written, so it has no padding
        keep, slots = np.ones_like(inputs.keep), np.indices(inputs.ids.shape)[1]
        ids = model.vary(inputs, model.generator(Stream.TARGET), ids=~inputs.keep).ids
        inputs = replace(inputs, ids=ids, keep=keep, positions=slots)
    return inputs if model.subject.accepts("step", "segments") else inputs.in_one_segment()


def shortest_prompt(inputs: ModelInputs) -> int:
    """The first chunk holds a real token of every row, and all of a two-way prefix."""
    return max(int(inputs.keep.argmax(axis=1).max()) + 1, inputs.prefix)


def writing_sides(model: ModelCalls, function: str) -> tuple[str, ...]:
    """Text is written after left padding, or from a source with any, if the function is told."""
    of_source = {"source_keep", "keep"} if function == "generate" else {"source_keep"}
    told = (of_source if model.has_source else {"keep"}) & {*model.subject.extras[function]}
    return tuple(side for side in model.sides if told and (model.has_source or side == "left"))


def takes_whole_keep(trial: Trial[Model]) -> bool:
    """`keep` covers all tokens so far, unless `step` is shown to take that of its new tokens."""
    if not trial.subject.accepts("step", "keep"):
        return True
    model = ModelCalls(trial)
    case = replace(model.small_case(5), optional=("keep",))
    with suppress(Stop):
        stepped(model, being_written(model, model.inputs(case)), [case.length // 2], True)
        return True
    padded = (replace(case, rows=2, padding=side) for side in writing_sides(model, "step"))
    with suppress(Stop):  # the claims will meet the first exception again, and show it
        return not all(_right_with_new_keep(model, each) for each in (case, *padded))
    return True


def _right_with_new_keep(model: ModelCalls, case: ModelCase) -> bool:
    """Whether `step` gives the outputs of `forward` when `keep` covers only its new tokens."""
    inputs = being_written(model, model.inputs(case))
    starts = list(range(shortest_prompt(inputs), case.length))
    cached = model.cleaned(stepped(model, inputs, starts, whole_keep=False), inputs)
    return across_shapes(model).explains(model.gap(model.run(inputs), cached).max())
