"""A stream of batches gives a model something to learn, whatever its objective.

Where rows are packed and their edges are recorded, each document counts as a row.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids, Mask

_LIKELIHOOD = "GPT, section 3.1 (the objective sums over scored tokens)"

NEARLY_ALL = 0.99
STALLED = 0.4  # of the tokens: two workers that each yield the whole data set repeat half of them
MOST_EPOCHS = 32  # over a handful of rows
HANDFUL_OF_ROWS, HANDFUL_OF_BATCHES = 128, 16  # a handful is less than either
_BY_CHANCE = 5  # times what chance would give is no coincidence


@claim("stream.scored", source=_LIKELIHOOD, rests_on=["packed.positions"])
def scored(rows: int, unlabelled: int) -> bool:
    """Most rows have a label, in all and in any quarter, and no long stretch is without one.

    A few have none if they were cut short before their reply. Sorting by length gathers those.
    See also `is_deserted`.
    """
    return unlabelled <= rows / 2


def is_deserted(labelled: int, unlabelled: int) -> bool:
    """Whether a stretch has no label, and more rows than chance would leave without one."""
    return not labelled and unlabelled >= 64


class Repetition(NamedTuple):
    rows: int
    distinct: int  # rows
    batch_size: float  # the mean number of rows
    new_tokens: int  # in the distinct rows
    echoed_tokens: int  # in the copies that follow a row's first sight within a batch or two
    reach: float  # the number of rows in which such a copy may stand

    @property
    def echoes(self) -> bool:
        """In a small set the next epoch comes as soon, and so does a draw with replacement."""
        allowed = STALLED / (1 - STALLED) + self.reach / self.distinct
        return self.echoed_tokens > allowed * self.new_tokens

    @property
    def goes_in_circles(self) -> bool:
        handful = self.distinct < max(HANDFUL_OF_ROWS, HANDFUL_OF_BATCHES * self.batch_size)
        return handful and self.rows > MOST_EPOCHS * self.distinct


@claim("stream.advances", source="Any training loop", rests_on=["stream.scored"])
def advances(repetition: Repetition) -> bool:
    """New rows keep coming: not a handful of them over and over, and not each in several copies.

    Further epochs are fine, and so are rows that recur by nature. See also `stalls`.
    """
    return not (repetition.echoes or repetition.goes_in_circles)


def stalls(tokens: float, repeated: int) -> bool:
    """`repeated` of the tokens are in batches that have only rows of the batch before."""
    return repeated > STALLED * tokens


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


class Doubling(NamedTuple):
    """Of the token that usually opens a row, where none is declared as the start token."""

    rows: int
    doubled: int  # the rows that open with it twice
    frequency: float  # its share of the later tokens
    later_pairs: int  # where it stands twice further on

    @property
    def is_of_a_start_token(self) -> bool:
        """An ordinary token may be doubled by chance, or by habit, as in a blank line."""
        by_chance = 2 + _BY_CHANCE * self.rows * self.frequency
        return self.doubled > by_chance and self.later_pairs < self.doubled / 2
