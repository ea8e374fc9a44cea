"""Attention sees a set. Positions and segments are what make it a text."""

from redkey_spec.claims import Claim
from redkey_spec.isolation import ROWS_INDEPENDENT
from redkey_spec.visibility import BOTH_SIDES, NO_FUTURE, READS_PAST, WHOLE_SOURCE

ORDER_MATTERS = Claim(
    "positions.order",
    "Swapping two tokens does more than swap their outputs.",
    "Transformer, section 3.5",
    rests_on=(ROWS_INDEPENDENT, BOTH_SIDES, READS_PAST, WHOLE_SOURCE),
    despite=(ROWS_INDEPENDENT,),
)
POSITIONS_USED = Claim(
    "positions.given",
    "The positions that a model is given are the ones that it uses.",
    "Transformer, section 3.5",
    rests_on=(ORDER_MATTERS,),
    despite=(ROWS_INDEPENDENT, BOTH_SIDES, READS_PAST, WHOLE_SOURCE, NO_FUTURE),
    variants={
        "distance_by_slot": "`positions` is ignored, but the model knows only distances between "
        "slots, which padding and packing do not change."
    },
)
SEGMENTS_MATTER = Claim(
    "segments.matter",
    "A token's segment id changes its output.",
    "BERT, section 3",
    rests_on=(BOTH_SIDES, READS_PAST),
    despite=(BOTH_SIDES, READS_PAST, NO_FUTURE),
)
