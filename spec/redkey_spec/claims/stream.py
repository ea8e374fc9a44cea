"""A stream of batches gives a model something to learn, whatever its objective.

Where rows are packed and their edges are recorded, each document counts as a row.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact
from redkey_spec.tokens import FEWEST_ROWS

_LIKELIHOOD = "GPT, section 3.1 (the objective sums over scored tokens)"

_NEARLY_ALL = 0.99
_DESERTED = 64  # rows: more than chance would leave without a label
_SHORT_STRETCHES = 1 / 8, 1 / 16, 1 / 32, 1 / 64  # of the rows
_STALLED = 0.4  # of the tokens: two workers that each yield the whole data set repeat half of them
_FEWEST_REPEATS = 8  # batches: a few may come from a data set of one batch
_MOST_EPOCHS = 32  # over a handful of rows
_HANDFUL_OF_ROWS, _HANDFUL_OF_BATCHES = 128, 16  # a handful is less than either
_BY_CHANCE = 5  # times what chance would give is no coincidence
_REMAINDERS = 0.05  # of the windows may be short: the last of each text that was cut up


class Stretch(NamedTuple):
    """Rows that follow each other, and some sums over them."""

    start: float  # as a share of all rows
    end: float
    sums: dict[str, int]


Stretches = Callable[[float], Sequence[Stretch]]  # every one that has about this share of the rows


@claim("stream.scored", source=_LIKELIHOOD, rests_on=["packed.positions"])
def scored(stretches: Stretches, labelled_long: int, rows: str) -> Iterator[Exact]:
    """Most rows have a label, in all and in any quarter, and no long stretch is without one.

    A few have none if they are empty, or were cut short before their reply, and sorting by length
    gathers those. So the sums count the unlabelled rows that are "short", and those as "long" as
    any. That shows a cut only if the rows with a label are mostly shorter.
    """
    [(_, _, whole)] = stretches(1)
    cut = labelled_long < (whole["rows"] - whole["unlabelled"]) / 2

    def unexplained(stretch: Stretch) -> int:
        return stretch.sums["unlabelled"] - stretch.sums["short"] - cut * stretch.sums["long"]

    def must(holds: bool, start: float, end: float, sums: dict[str, int]) -> Exact:
        found = f"{sums['unlabelled']:,} of {sums['rows']:,} {rows} have no label"
        if sums != whole:
            found += f", from {start:.0%} to {end:.0%} of the way through those read"
        return Exact(holds, f"{found}. Are they cut short before the text that is scored?")

    yield Exact(whole["scored"] > 0, f"None of {whole['tokens']:,} tokens is scored")
    yield must(whole["unlabelled"] <= whole["rows"] / 2, 0, 1, whole)
    worst = max(stretches(1 / 4), key=unexplained)
    size = worst.sums["rows"]
    yield must(size < FEWEST_ROWS or unexplained(worst) <= size / 2, *worst)
    for share in _SHORT_STRETCHES:
        for each in stretches(share):
            if each.sums["unlabelled"] == each.sums["rows"]:
                yield must(unexplained(each) < _DESERTED, *each)


class Repetition(NamedTuple):
    """How the rows of a stream recur."""

    rows: int
    distinct: int  # rows
    batches: int
    batch_size: float  # the mean number of rows in one of the stream's own
    new_tokens: int  # in the distinct rows
    echoed_tokens: int  # in the copies that follow a row's first sight within a batch or two
    repeats: int  # the batches that have only rows of the batch before
    stretches: Stretches  # of the tokens that were "compared" with that batch, and "repeated"
    found: str  # the count of distinct rows, in words

    @property
    def stalls(self) -> bool:
        """Short rows repeat by nature, and sorting gathers them. So no quarter counts as small."""
        parts = [stretch.sums for share in (1, 1 / 4) for stretch in self.stretches(share)]
        least = parts[0]["compared"] / 4
        return any(part["repeated"] > _STALLED * max(part["compared"], least) for part in parts)


@claim("stream.advances", source="Any training loop", rests_on=["stream.scored"])
def advances(seen: Repetition) -> Iterator[Exact]:
    """New rows keep coming: not a handful of them over and over, and not each in several copies.

    Further epochs are fine, and so are rows that recur by nature.
    """
    yield Exact(
        seen.repeats < _FEWEST_REPEATS or not seen.stalls,
        f"{seen.found} Of {seen.batches:,} batches, {seen.repeats:,} only repeat rows of the one "
        "before. Is the loader's iterator made anew at each step, or does each worker yield it "
        "all?",
    )
    handful = seen.distinct < max(_HANDFUL_OF_ROWS, _HANDFUL_OF_BATCHES * seen.batch_size)
    yield Exact(
        not handful or seen.rows <= _MOST_EPOCHS * seen.distinct,
        f"{seen.found} Each comes {seen.rows / seen.distinct:,.0f} times. Does the loader start "
        "again after a few batches?",
    )
    # In a small set the next epoch comes as soon, and so does a draw with replacement.
    reach = min(2 * seen.rows / seen.batches, seen.rows)
    yield Exact(
        seen.echoed_tokens <= (_STALLED / (1 - _STALLED) + reach / seen.distinct) * seen.new_tokens,
        f"{seen.found} Copies of a row come together. Does one index serve a whole batch, or does "
        "each worker yield it all?",
    )


@claim("stream.varied", source=_LIKELIHOOD, rests_on=["stream.advances"])
def varied(labels: Counter[int], rows: Counter[Hashable]) -> Iterator[Exact]:
    """The labels are not all one token, nor the same in every row.

    `labels` counts the scored tokens, and `rows` each row's sequence of them.
    """
    [(token, count)] = labels.most_common(1)
    for counts, found in (
        (labels, f"The commonest label, {token}, is {count:,} of {labels.total():,}"),
        (rows, f"Nearly all of {rows.total():,} rows have the same labels"),
    ):
        varies = max(counts.values()) < _NEARLY_ALL * counts.total()
        yield Exact(varies, f"{found}. The model learns nothing else")


@claim(
    "stream.start",
    source="The tokenizers of RoBERTa, BART and Llama",
    rests_on=["packed.edges"],
    variants={
        "concatenated": "Documents are joined and cut into windows, so a row may begin in the "
        "middle of one."
    },
)
def start(
    text: Ids, firsts: Mask, edges: Mask, bos_id: int | None, eos_id: int | None, padded: bool
) -> Iterator[Exact]:
    """The start token opens a row, and never twice.

    `text` is the real tokens of all rows in a line. `firsts` marks where each document begins, and
    `edges` where one does within a row.
    """
    opens = text == bos_id
    twice = opens & np.roll(opens, 1) & ~firsts
    if bos_id == eos_id:  # then two may meet where texts were joined
        twice &= np.roll(firsts, 1) & padded
    yield Exact(~twice, f"the start token ({bos_id}) stands twice")
    yield Exact(opens | ~edges, f"a document does not open with the start token ({bos_id})")


@start.clause
def opens_rows(rows: int, unopened: int, short: int, inside: int, bos_id: int | None) -> Exact:
    """Only windows may begin anywhere. Few of those are `short`, and texts open `inside` them."""
    are_windows = inside and short <= 1 + _REMAINDERS * rows
    complaint = f"{unopened:,} of {rows:,} rows do not open with the start token ({bos_id})"
    return Exact(not unopened or are_windows, complaint)


@start.clause
def not_doubled(
    rows: int, doubled: int, frequency: float, later_pairs: int, token: int | None
) -> Exact:
    """Where no start token is declared, it is the `token` that usually opens a row.

    An ordinary token may be doubled by chance, at its `frequency` among the later tokens. Or it is
    by habit, as in a blank line, and then it stands in pairs further on too.
    """
    return Exact(
        doubled <= 2 + _BY_CHANCE * rows * frequency or later_pairs >= doubled / 2,
        f"{doubled:,} of {rows:,} rows open with the start token ({token}) twice. Do the template "
        "and the tokenizer each add it?",
    )
