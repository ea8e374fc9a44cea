"""Calling a port's functions on a checkpoint's inputs, and reading what they return."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties import frameworks
from redkey_properties.engine.findings import Stop, failed
from redkey_properties.engine.judges import require
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.outputs import read_outputs
from redkey_properties.models.harness.stepping import takes_whole_keep
from redkey_properties.ports.oracles.oracle import Arguments, Outline, real_tokens
from redkey_properties.subjects.models import Model
from redkey_spec.claims import cache


def call_forward(trial: Trial[Model], inputs: Arguments, bare: bool = False) -> Any:
    """Offer `forward` the inputs, and a neutral value for whatever else it names."""
    named, completed = trial.subject.extras["forward"], _completed(inputs)
    offers = {name: completed[name] for name in named if named[name] or not bare}
    given = (inputs[name] for name in trial.subject.CALLS["forward"].given)
    return trial.call("forward", *given, **offers)


def takes_padding(model: Model) -> bool:
    """Whether `forward` is told where each of its inputs is padded."""
    needed = {"keep", "source_keep"} if "source" in model.CALLS["forward"].given else {"keep"}
    return needed <= model.extras["forward"].keys()


def _completed(inputs: Arguments) -> dict[str, Any]:
    keep = real_tokens(inputs)
    zeros = np.zeros(keep.shape, np.int64)
    neutral = {"keep": keep, "segments": zeros, "documents": zeros, "prefix": 0}
    neutral["positions"] = zeros + np.arange(keep.shape[1])
    if "source" in inputs:
        neutral["source_keep"] = np.ones(inputs["source"].shape, bool)
    return neutral | inputs


def stepped_outputs(trial: Trial[Model], inputs: Arguments, chunk: int = 0) -> Array | None:
    """[real tokens, D] from `step`: half of each row, two single tokens, and then the rest.

    With `chunk`, so many tokens at a time. None if no `step` can be told all of the inputs.
    """
    named, length = trial.subject.extras.get("step"), real_tokens(inputs).shape[1]
    if named is None or not inputs.keys() & {"source_keep", "segments"} <= named.keys():
        return None
    half = max(length // 2, 1)
    singles = range(half, length)
    whole_keep = not named.get("keep") or trial.cached(takes_whole_keep)
    if chunk:
        return _stepped(trial, inputs, range(chunk, length, chunk), whole_keep)
    with suppress(Stop):  # a step may take only one new token, which `cache.chunks` judges
        return _stepped(trial, inputs, singles[:3], whole_keep)
    return _stepped(trial, inputs, singles, whole_keep)


def _stepped(
    trial: Trial[Model], inputs: Arguments, starts: Sequence[int], whole_keep: bool
) -> Array:
    """Padding is fed as ordinary tokens: it is on the right, where no real token reads it."""
    keep, named = real_tokens(inputs), trial.subject.extras["step"]
    completed = _completed(inputs) | {"keep": np.ones_like(keep)}
    wanted = [name for name in named if named[name] or (name in inputs and name != "keep")]
    *source, ids = (inputs[name] for name in trial.subject.CALLS["forward"].given)
    state, pieces = None, []
    for start, end in pairwise([0, *starts, keep.shape[1]]):
        slots = dict.fromkeys(("positions", "segments", "documents"), slice(start, end))
        slots["keep"] = slice(0 if whole_keep else start, end)
        offers = {n: completed[n][:, slots[n]] if n in slots else completed[n] for n in wanted}
        returned = trial.call("step", *source, ids[:, start:end], state, **offers)
        require(cache.with_a_state(returned))
        pieces.append(read_outputs(returned[0], "step", len(ids), end - start))
        state = returned[1]
    return np.asarray(np.concatenate(pieces, axis=1)[keep], np.float64)


def outputs_of(returned: Any, inputs: Arguments, outline: Outline) -> Array:
    """[real tokens, D], or [rows, labels] from a pooled head."""
    keep, returned = real_tokens(inputs), frameworks.unwrap(returned)
    shape = tuple(getattr(returned, "shape", ()))
    if outline.pooled and (*shape, 1)[: max(len(shape), 2)] == (len(keep), outline.head_width):
        return frameworks.to_numpy(returned).astype(np.float64).reshape(len(keep), -1)
    return read_outputs(returned, "forward", *keep.shape)[keep].astype(np.float64)


def are_logits(outputs: Array, inputs: Arguments, outline: Outline) -> bool:
    expected = len(real_tokens(inputs)) if outline.pooled else real_tokens(inputs).sum()
    if outputs.shape == (expected, outline.head_width):
        return True
    if (width := outputs.shape[1]) != outline.width:
        logits = f"logits ({outline.head_width}) or " if outline.head_width else ""
        message = f"Outputs are {width} wide; expected {logits}hidden states ({outline.width})."
        advice = 'A port that labels each token needs `task="tag"`, or `task="answer"` for spans.'
        raise Stop(failed(message, notes=[advice]))
    return False


def hidden_states(returned: Any, outline: Outline) -> dict[str, list[Array]]:
    """Under transformers' names. They only help to locate a fault, so odd ones are ignored."""
    found = {}
    for stack in outline.stacks:
        name = f"{stack}_hidden_states" if len(outline.stacks) == 2 else "hidden_states"
        states = returned.get(name) if isinstance(returned, dict) else getattr(returned, name, None)
        if isinstance(states, list | tuple) and all(hasattr(state, "shape") for state in states):
            found[stack] = [frameworks.to_numpy(state) for state in states]
    return found
