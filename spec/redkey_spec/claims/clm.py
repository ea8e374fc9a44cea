"""GPT's next-token prediction: each position is scored against the token that follows it."""

from redkey_spec.claim import claim
from redkey_spec.contracts import NEXT_TOKEN

_PAPER = "GPT, section 3.1"


@claim("clm.output", source=_PAPER)
def output() -> None:
    """Inputs and labels are ids of the vocabulary, in two arrays of one shape."""


@claim("clm.inputs", source=_PAPER, rests_on=["clm.output"])
def inputs() -> None:
    """Each row of the inputs is its text, whole and in order, and then only padding."""


@claim(
    "clm.shift",
    source=_PAPER,
    rests_on=["clm.inputs"],
    despite=["clm.inputs"],
    figures=NEXT_TOKEN.figures,
)
def shift() -> None:
    """Every position is scored against the next token: the labels are shifted exactly once."""


@claim(
    "clm.eos",
    source=f"{_PAPER} (every token is predicted)",
    rests_on=["clm.shift"],
    despite=["clm.inputs", "clm.shift"],
)
def eos() -> None:
    """A real EOS keeps its label, also when the same id pads."""


@claim(
    "clm.padding",
    source="GPT's train.py",
    rests_on=["clm.shift"],
    despite=["clm.inputs", "clm.shift"],
    variants={
        "first_token": "After left padding, the last pad is scored against the first token, "
        "as happens inside transformers' models."
    },
)
def padding() -> None:
    """Padding is not scored."""


@claim(
    "clm.with_loss",
    source=_PAPER,
    rests_on=["clm.eos", "clm.padding"],
    despite=["clm.inputs", "clm.eos", "clm.padding"],
)
def with_loss() -> None:
    """Batcher and loss together shift exactly once, and agree on what is scored."""
