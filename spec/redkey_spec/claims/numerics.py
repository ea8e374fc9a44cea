"""A port computes what its checkpoint says, up to the rounding of its number format."""

from redkey_spec.claim import claim


@claim(
    "numerics.values",
    source="The released code of BERT, RoBERTa, GPT, GPT-2, T5 and BART",
    rests_on=["determinism.repeats"],
)
def values() -> None:
    """A port's outputs are the reference's, up to rounding, at every size and scale of weights."""


@claim(
    "numerics.options", source="transformers' configuration classes", rests_on=["numerics.values"]
)
def options() -> None:
    """A port takes its options from the checkpoint's config.json."""


@claim(
    "numerics.extremes",
    source="Transformer, section 3.2.3",
    rests_on=["numerics.values"],
    despite=["numerics.values"],
    variants={
        "finite_mask": "The mask is a finite constant, which only extreme scores overcome, as in "
        "the released code of BERT and GPT-1."
    },
)
def extremes() -> None:
    """Extreme attention scores give the reference's outputs, and do not get past the mask."""
