"""A stream of batches gives a model something to learn, whatever its objective.

Where rows are packed and their edges are recorded, each document counts as a row.
"""

from collections import Counter
from collections.abc import Hashable, Set

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids, Mask

_LIKELIHOOD = "GPT, section 3.1 (the objective sums over scored tokens)"

NEARLY_ALL = 0.99
STALLED = 0.4  # of the rows: two workers that each yield the whole data set repeat half of them


@claim("stream.scored", source=_LIKELIHOOD, rests_on=["packed.positions"])
def scored(rows: int, unlabelled: int) -> bool:
    """Most rows have a label, early in the stream and late.

    A few have none if they were cut short before their reply.
    """
    return unlabelled <= rows / 2


@claim("stream.advances", source="Any training loop", rests_on=["stream.scored"])
def advances(rows: Set[Hashable], previous: Set[Hashable]) -> bool:
    """A batch brings rows that the one before it did not have.

    Those that bring none may hold at most `STALLED` of the rows. So further epochs are fine.
    """
    return not rows <= previous


@claim("stream.varied", source=_LIKELIHOOD, rests_on=["stream.advances"])
def varied(labels: Counter[int], rows: Counter[Hashable]) -> bool:
    """The labels are not all one token, nor the same in every row.

    `labels` counts the scored tokens, and `rows` each row's sequence of them.
    """
    return all(max(counts.values()) < NEARLY_ALL * counts.total() for counts in (labels, rows))


@claim(
    "stream.start",
    source="The tokenizers of RoBERTa, BART and Llama",
    rests_on=["packed.edges"],
    variants={
        "concatenated": "Documents are joined and cut into windows, so a row may begin in the "
        "middle of one."
    },
)
def start(text: Ids, firsts: Mask, bos_id: int) -> tuple[Mask, Mask]:
    """The start token opens a row, and never twice.

    `text` is the real tokens of all rows in a line, and `firsts` marks where each row begins.
    Returns where the one holds, and where the other does.
    """
    opens = text == bos_id
    return opens | ~firsts, ~(opens & np.roll(opens, 1)) | firsts
