"""Calling a port's `forward` on a checkpoint's inputs, and reading what it returns."""

from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine import frameworks
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Stop, failed
from redkey_properties.probes.models.harness.outputs import read_outputs
from redkey_properties.probes.numerics.oracles.oracle import Arguments, Outline, real_tokens
from redkey_spec.subjects.models import Model


def call_forward(context: ProbeContext[Model], inputs: Arguments, bare: bool = False) -> Any:
    """Offer `forward` the inputs, and a neutral value for whatever else it names."""
    keep = real_tokens(inputs)
    zeros = np.zeros(keep.shape, np.int64)
    neutral = {"keep": keep, "segments": zeros, "documents": zeros, "prefix": 0}
    neutral["positions"] = zeros + np.arange(keep.shape[1])
    if "source" in inputs:
        neutral["source_keep"] = np.ones(inputs["source"].shape, bool)
    named = context.subject.extras["forward"]
    offers = {name: (neutral | inputs)[name] for name in named if named[name] or not bare}
    given = (inputs[name] for name in context.subject.CALLS["forward"].given)
    return context.call("forward", *given, **offers)


def outputs_of(returned: Any, inputs: Arguments, outline: Outline) -> Array:
    """[real tokens, D], or [rows, labels] from a pooled head."""
    keep, returned = real_tokens(inputs), frameworks.unwrap(returned)
    if outline.pooled and tuple(getattr(returned, "shape", ())) == (len(keep), outline.head_width):
        return frameworks.to_numpy(returned).astype(np.float64)
    return read_outputs(returned, "forward", *keep.shape)[keep].astype(np.float64)


def are_logits(outputs: Array, inputs: Arguments, outline: Outline) -> bool:
    expected = len(real_tokens(inputs)) if outline.pooled else real_tokens(inputs).sum()
    if outputs.shape == (expected, outline.head_width):
        return True
    if (width := outputs.shape[1]) != outline.width:
        logits = f"logits ({outline.head_width}) or " if outline.head_width else ""
        message = f"Outputs are {width} wide; expected {logits}hidden states ({outline.width})."
        raise Stop(failed(message, notes=['A port that labels each token needs `task="tag"`.']))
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
