"""Feeding a text to `step`, one chunk after another."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import ModelCase, Stream
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.outputs import join_steps, read_step
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.subjects.models import Model


def stepped(
    runner: ModelCaller, inputs: ModelInputs, starts: list[int], whole_keep: bool = True
) -> Floats:
    """The outputs [B,T,D] of feeding `step` one chunk after another."""
    state, pieces = None, []
    for start, end in pairwise([0, *starts, inputs.ids.shape[1]]):
        chunk = inputs.part(slots=slice(start, end))
        given = (inputs.source, chunk.ids, state) if runner.has_source else (chunk.ids, state)
        keep = inputs.keep[:, :end] if whole_keep else chunk.keep
        returned = runner.call("step", chunk, *given, keep=keep)
        piece, state = read_step(returned, *chunk.ids.shape)
        pieces.append(piece)
    return runner.cleaned(join_steps(pieces), inputs)


def build_text(runner: ModelCaller, case: ModelCase) -> ModelInputs:
    return being_written(runner, runner.build_inputs(case))


def being_written(runner: ModelCaller, inputs: ModelInputs) -> ModelInputs:
    if runner.has_source:  # the target is being written, so it has no padding
        keep, slots = np.ones_like(inputs.keep), np.indices(inputs.ids.shape)[1]
        ids = runner.vary(inputs, runner.generator(Stream.TARGET), ids=~inputs.keep).ids
        inputs = replace(inputs, ids=ids, keep=keep, positions=slots)
    return (
        inputs
        if runner.model.accepts("step", "segments")
        else replace(inputs, segments=inputs.ids * 0)
    )


def feed(runner: ModelCaller, inputs: ModelInputs, starts: list[int]) -> Floats:
    """`stepped`, with `keep` in the form that this model takes."""
    return stepped(runner, inputs, starts, runner.trial.cached(takes_whole_keep))


def shortest_prompt(inputs: ModelInputs) -> int:
    """The first chunk holds a real token of every row, and all of a two-way prefix."""
    return max(int(inputs.keep.argmax(axis=1).max()) + 1, inputs.prefix)


def takes_whole_keep(trial: Trial[Model]) -> bool:
    """`keep` covers all tokens so far, unless `step` is shown to take that of its new tokens.

    An exception alone does not show it: the fault may be that very exception.
    """
    if not trial.subject.accepts("step", "keep"):
        return True
    runner = ModelCaller(trial)
    case = replace(runner.small_case(5), optional=("keep",))
    with suppress(Stop):
        stepped(runner, build_text(runner, case), [case.length // 2])
        return True
    padded = (replace(case, rows=2, padding=side) for side in stepping_sides(runner))
    with suppress(Stop):  # the claims will meet the first exception again, and show it
        return not all(_right_with_new_keep(runner, each) for each in (case, *padded))
    return True


def _right_with_new_keep(runner: ModelCaller, case: ModelCase) -> bool:
    """Whether `step` gives the outputs of `forward` when `keep` covers only its new tokens."""
    inputs = build_text(runner, case)
    starts = list(range(shortest_prompt(inputs), case.length))
    cached = stepped(runner, inputs, starts, whole_keep=False)
    return noise.tolerated(runner, runner.gap(runner.run(inputs), cached).max())


def stepping_sides(runner: ModelCaller) -> list[str]:
    """The kinds of padding that `step` can be told about."""
    told = runner.model.accepts("step", "source_keep" if runner.has_source else "keep")
    return runner.writing_sides if told else []
