"""A port computes what its checkpoint says, up to the rounding of its number format."""

from redkey_spec.claims import Claim
from redkey_spec.outputs import REPEATS

VALUES = Claim(
    "numerics.values",
    "A port's outputs are the reference's, up to rounding, at every size and scale of weights.",
    "The released code of BERT, RoBERTa, GPT, GPT-2, T5 and BART",
    rests_on=(REPEATS,),
)
OPTIONS = Claim(
    "numerics.options",
    "A port takes its options from the checkpoint's config.json.",
    "transformers' configuration classes",
    rests_on=(VALUES,),
)
EXTREMES = Claim(
    "numerics.extremes",
    "Extreme attention scores give the reference's outputs, and do not get past the mask.",
    "Transformer, section 3.2.3",
    rests_on=(VALUES,),
    despite=(VALUES,),  # a small known departure counts as rounding
    variants={
        "finite_mask": "The mask is a finite constant, which only extreme scores overcome, as in "
        "the released code of BERT and GPT-1."
    },
)
