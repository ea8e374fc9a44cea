"""BERT's next-sentence prediction: two pieces of text, and whether the second follows."""

from redkey_spec.claim import claim

_PAPER = "BERT, section 3.1"
_CODE = "BERT's create_pretraining_data.py"


@claim("nsp.layout", source="BERT, section 3 and figure 2")
def layout() -> None:
    """A pair is [CLS] a [SEP] b [SEP], each half an unbroken run of text, also after truncation."""


@claim("nsp.segments", source=_CODE, rests_on=["nsp.layout"], despite=["nsp.layout"])
def segments() -> None:
    """Segment 0 runs through the first SEP, and segment 1 through the second."""


@claim("nsp.positives", source=_PAPER, rests_on=["nsp.layout"], despite=["nsp.layout"])
def positives() -> None:
    """Where the label says so, the second half really follows the first."""


@claim(
    "nsp.negatives",
    source=f"{_PAPER}; ALBERT, section 3.1",
    rests_on=["nsp.positives"],
    despite=["nsp.layout", "nsp.positives"],
)
def negatives() -> None:
    """Otherwise it comes from another document, or, for sentence order, precedes the first."""


@claim(
    "nsp.balance",
    source=_PAPER,
    rests_on=["nsp.negatives"],
    despite=["nsp.layout", "nsp.positives", "nsp.negatives"],
    variants={
        "forced_negatives": "A chunk of one sentence always makes a negative, as in the released "
        "code, so short documents give more than half."
    },
)
def balance() -> None:
    """Half of the pairs are true continuations."""
