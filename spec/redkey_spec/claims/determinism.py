"""A model is a function of its input alone."""

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats, Forward, ModelInputs
from redkey_spec.relations import Same


@claim(
    "determinism.repeats",
    source="Transformer, section 5.4 (dropout belongs to training)",
    rests_on=["output.varies"],
    consults=["padding.finite"],
    variants={"rounding": "Calls differ by rounding alone, as with unordered sums on a GPU."},
)
def repeats(forward: Forward, inputs: ModelInputs) -> Same:
    """The same input gives the same output twice."""
    return Same(forward(inputs), forward(inputs), "one call and the next")


@repeats.clause
def as_in_training(in_inference: Floats, in_training: Floats) -> Same:
    """A framework may have other code for inference. Without dropout, both must agree."""
    return Same(in_inference, in_training, "the code for inference and the code that trains")


@claim(
    "determinism.no_trace",
    source="Transformer, section 3 (a function of its input alone)",
    rests_on=["determinism.repeats"],
)
def no_trace(forward: Forward, inputs: ModelInputs, before: Floats, since: str) -> Same:
    """Earlier calls, of whatever shape, leave no trace in later ones.

    `before` are the outputs for these inputs, and `since` is what has been called after them.
    """
    return Same(before, forward(inputs), f"the calls before and after {since}")
