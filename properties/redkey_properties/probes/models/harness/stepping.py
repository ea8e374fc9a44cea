"""Feeding a text to `step`, one chunk after another."""

from itertools import pairwise

import numpy as np

from redkey_properties.engine.findings import Stop, failed
from redkey_properties.probes.models.harness.model_runner import ModelRunner
from redkey_properties.probes.models.harness.outputs import read_outputs
from redkey_spec.inputs import Floats, ModelInputs


def stepped(
    runner: ModelRunner, inputs: ModelInputs, starts: list[int], whole_keep: bool = True
) -> Floats:
    """The outputs [B,T,D] of feeding `step` one chunk after another."""
    state, pieces = None, []
    for start, end in pairwise([0, *starts, inputs.ids.shape[1]]):
        chunk = inputs.part(slots=slice(start, end))
        given = (inputs.source, chunk.ids, state) if runner.has_source else (chunk.ids, state)
        keep = inputs.keep[:, :end] if whole_keep else chunk.keep
        returned = runner.call("step", chunk, *given, keep=keep)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            kind = type(returned).__name__
            raise Stop(failed(f"step returned a {kind}, not the pair (outputs, state)."))
        pieces.append(read_outputs(returned[0], "step", *chunk.ids.shape))
        state = returned[1]
    if len({piece.shape[2] for piece in pieces}) > 1:
        raise Stop(failed("step's outputs change their width from one call to the next."))
    return runner.cleaned(np.concatenate(pieces, axis=1), inputs)
