"""GPT's next-token prediction: each position is scored against the token that follows it."""

from redkey_spec.claims import Claim
from redkey_spec.contracts import NEXT_TOKEN

_PAPER = "GPT, section 3.1"

OUTPUT = Claim(
    "clm.output",
    "Inputs and labels are ids of the vocabulary, in two arrays of one shape.",
    _PAPER,
)
INPUTS = Claim(
    "clm.inputs",
    "Each row of the inputs is its text, whole and in order, and then only padding.",
    _PAPER,
    rests_on=(OUTPUT,),
)
SHIFT = Claim(
    "clm.shift",
    "Every position is scored against the next token: the labels are shifted exactly once.",
    _PAPER,
    rests_on=(INPUTS,),
    despite=(INPUTS,),
    figures=NEXT_TOKEN.figures,
)
END = Claim(
    "clm.eos",
    "A real EOS keeps its label, also when the same id pads.",
    f"{_PAPER} (every token is predicted)",
    rests_on=(SHIFT,),
    despite=(INPUTS, SHIFT),
)
PADDING = Claim(
    "clm.padding",
    "Padding is not scored.",
    "GPT's train.py",
    rests_on=(SHIFT,),
    despite=(INPUTS, SHIFT),
    variants={
        "first_token": "After left padding, the last pad is scored against the first token, "
        "as happens inside transformers' models."
    },
)
WITH_LOSS = Claim(
    "clm.with_loss",
    "Batcher and loss together shift exactly once, and agree on what is scored.",
    _PAPER,
    rests_on=(END, PADDING),
    despite=(INPUTS, END, PADDING),
)
