"""BERT's next-sentence prediction: two pieces of text, and whether the second follows."""

from redkey_spec.claims import Claim

_PAPER = "BERT, section 3.1"
_CODE = "BERT's create_pretraining_data.py"

LAYOUT = Claim(
    "nsp.layout",
    "A pair is [CLS] a [SEP] b [SEP], each half an unbroken run of text, also after truncation.",
    "BERT, section 3 and figure 2",
)
SEGMENTS = Claim(
    "nsp.segments",
    "Segment 0 runs through the first SEP, and segment 1 through the second.",
    _CODE,
    rests_on=(LAYOUT,),
    despite=(LAYOUT,),
)
POSITIVES = Claim(
    "nsp.positives",
    "Where the label says so, the second half really follows the first.",
    _PAPER,
    rests_on=(LAYOUT,),
    despite=(LAYOUT,),
)
NEGATIVES = Claim(
    "nsp.negatives",
    "Otherwise it comes from another document, or, for sentence order, precedes the first.",
    f"{_PAPER}; ALBERT, section 3.1",
    rests_on=(POSITIVES,),
    despite=(LAYOUT, POSITIVES),
)
BALANCE = Claim(
    "nsp.balance",
    "Half of the pairs are true continuations.",
    _PAPER,
    rests_on=(NEGATIVES,),
    despite=(LAYOUT, POSITIVES, NEGATIVES),
    variants={
        "forced_negatives": "A chunk of one sentence always makes a negative, as in the released "
        "code, so short documents give more than half."
    },
)
