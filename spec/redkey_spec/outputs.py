"""What must hold of any model before its outputs can be evidence for anything else."""

from redkey_spec.claims import Claim

SHAPE = Claim(
    "output.shape",
    "There is one output vector for each input position, at every length up to the limit.",
    "BERT, section 3; GPT, section 3.1; T5, section 2.1",
)
FINITE = Claim(
    "output.finite",
    "Outputs are finite numbers.",
    "Transformer, section 3.2.1",
    rests_on=(SHAPE,),
    variants={"banned_tokens": "Some logits are minus infinity whatever the input."},
)
VARIES = Claim(
    "output.varies",
    "Outputs depend on the tokens.",
    "Transformer, section 3.4",
    rests_on=(FINITE,),
)
REPEATS = Claim(
    "determinism.repeats",
    "The same input gives the same output twice.",
    "Transformer, section 5.4 (dropout belongs to training)",
    rests_on=(VARIES,),
    variants={"rounding": "Calls differ by rounding alone, as with unordered sums on a GPU."},
)
NO_TRACE = Claim(
    "determinism.no_trace",
    "Earlier calls, of whatever shape, leave no trace in later ones.",
    "Transformer, section 3 (a function of its input alone)",
    rests_on=(REPEATS,),
)
