"""Running a model on a checkpoint's inputs, and reading what it returns."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties import frameworks
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.judges import require
from redkey_properties.floats.formats import precision_of
from redkey_properties.frameworks.products import coarsest, products_during
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.outputs import read_outputs
from redkey_properties.models.harness.stepping import stepped
from redkey_properties.ports.oracles.oracle import Arguments, Outline, real_tokens
from redkey_properties.subjects.models import Model
from redkey_spec.claims import numerics
from redkey_spec.inputs import ModelInputs

_SINGLES = 2  # tokens that are stepped one by one, between two chunks


def forward(model: ModelCalls, inputs: Arguments, bare: bool = False) -> Any:
    """If `bare`, it gets no argument that it can do without."""
    return model.returned(_completed(inputs, () if bare else model.subject.extras["forward"]))


def takes_padding(model: Model) -> bool:
    """Whether `forward` is told where each of its inputs is padded."""
    needed = {"keep", "source_keep"} if "source" in model.CALLS["forward"].given else {"keep"}
    return needed <= model.extras["forward"].keys()


def takes_steps(model: Model, inputs: Arguments) -> bool:
    """Whether it has a `step` that can be told all of these inputs."""
    named = model.extras.get("step")
    return named is not None and inputs.keys() & {"source_keep", "segments"} <= named.keys()


def in_steps(model: ModelCalls, inputs: Arguments, chunk: int) -> Array:
    """[B,T,D] from half of each row, two single tokens and the rest; or `chunk` tokens at a time.

    Padding is fed as ordinary tokens: it is on the right, where no real token reads it.
    """
    unpadded = {name: array for name, array in inputs.items() if name != "keep"}
    text, length = _completed(unpadded, unpadded), real_tokens(inputs).shape[1]
    whole_keep = None if model.subject.extras["step"].get("keep") else True  # it matters if passed
    if chunk:
        return stepped(model, text, list(range(chunk, length, chunk)), whole_keep)
    singles = list(range(max(length // 2, 1), length))
    with suppress(Stop):  # a step may take only one new token, which `cache.chunks` judges
        return stepped(model, text, singles[: _SINGLES + 1], whole_keep)
    return stepped(model, text, singles, whole_keep)


def _completed(inputs: Arguments, optional: Collection[str]) -> ModelInputs:
    """With a neutral value for whatever else a function may name."""
    ids = inputs["target" if "target" in inputs else "ids"]
    source, zeros = inputs.get("source", ids[:, :0]), np.zeros(ids.shape, np.int64)
    return ModelInputs(
        ids=ids,
        keep=real_tokens(inputs),
        segments=inputs.get("segments", zeros),
        documents=zeros,
        positions=zeros + np.arange(ids.shape[1]),
        source=source,
        source_keep=inputs.get("source_keep", np.ones(source.shape, bool)),
        prefix=0,
        optional=tuple(optional),
    )


def outputs_of(returned: Any, inputs: Arguments, outline: Outline) -> Array:
    """[real tokens, D], or [rows, labels] from a pooled head."""
    keep, returned = real_tokens(inputs), frameworks.unwrap(returned)
    shape = tuple(getattr(returned, "shape", ()))
    if outline.pooled and (*shape, 1)[: max(len(shape), 2)] == (len(keep), outline.head_width):
        return frameworks.to_numpy(returned).astype(np.float64).reshape(len(keep), -1)
    return read_outputs(returned, "forward", *keep.shape)[keep].astype(np.float64)


def are_logits(outputs: Array, inputs: Arguments, outline: Outline) -> bool:
    """Or else they must be final hidden states."""
    count = len(real_tokens(inputs)) if outline.pooled else real_tokens(inputs).sum()
    logits: bool = outputs.shape == (count, outline.head_width)
    require(numerics.of_a_known_width(outputs.shape[1], logits, outline.head_width, outline.width))
    return logits


def evident_precision(model: ModelCalls, inputs: Arguments, outline: Outline) -> str:
    """That of its outputs, or of its products if autocast or TF32 makes those coarser."""
    returned = frameworks.unwrap(forward(model, inputs, bare=True))
    outputs = outputs_of(returned, inputs, outline)
    precision = precision_of(frameworks.dtype_name(returned), outputs[np.isfinite(outputs)])
    if precision in ("float32", "float64"):
        with suppress(Stop):  # being watched may be all that it can't stand
            products = products_during(lambda: forward(model, inputs, bare=True))
            return coarsest(precision, products.precision)
    return precision


def hidden_states(returned: Any, outline: Outline) -> dict[str, list[Array]]:
    """Under transformers' names. They only help to locate a fault, so odd ones are ignored."""
    found = {}
    for stack in outline.stacks:
        name = f"{stack}_hidden_states" if len(outline.stacks) == 2 else "hidden_states"
        states = returned.get(name) if isinstance(returned, dict) else getattr(returned, name, None)
        if isinstance(states, list | tuple) and all(hasattr(state, "shape") for state in states):
            found[stack] = [frameworks.to_numpy(state) for state in states]
    return found
