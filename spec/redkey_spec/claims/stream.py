"""A stream of batches gives a model something to learn, whatever its objective.

Where rows are packed and their edges are recorded, each document counts as a row.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.claims.packed import WELL_FORMED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact
from redkey_spec.tokens import FEWEST_ROWS

_LIKELIHOOD = "GPT, section 3.1 (the objective sums over scored tokens)"

_NEARLY_ALL = 0.99
_FEW = 4  # rows may lack a label, however few there are
_UNEXPLAINED, _CUT_SHORT = 1 / 8, 1 / 4  # of the rows may lack one: for no reason, and in all
_DESERTED = 64  # rows: a longer lead than chance would give to those without a label
_STALLED = 0.4  # of the tokens: two workers that each yield the whole data set repeat half of them
_FEWEST_REPEATS = 8  # batches: a few may come from a data set of one batch
SEVERAL_EPOCHS, _MOST_EPOCHS = 10, 32  # over any rows, and over a handful of them
_HANDFUL_OF_ROWS, _HANDFUL_OF_BATCHES = 128, 16  # a handful is less than either
_MOST_WEIGHT = 1 / 20  # of the rows: weighting a source gives no more to one row of it
_WASTED = 0.1  # of the labels may be in rows that come too often
_PHRASE = 8  # labels: so short a row may recur by nature, as "Thanks!" does
_BY_CHANCE = 5  # times what chance would give is no coincidence
_REMAINDERS = 0.05  # of the windows may be short: the last of each text that was cut up


class Stretch(NamedTuple):
    """Rows that follow each other, and some sums over them."""

    start: float  # as a share of all rows
    end: float
    sums: dict[str, int]


Stretches = Callable[[float], Sequence[Stretch]]  # every one that has about this share of the rows


class Lead(NamedTuple):
    """By how many the rows without a label outnumber the others, in the stretch where most do."""

    rows: int = 0
    last_row: str = ""  # of that stretch, in words


class Unlabelled(NamedTuple):
    """Where the rows without a label stand."""

    # Of "tokens", of those "scored", and of "unlabelled" rows. Some of these are too "short" to
    # have a label, and some as "long" as any, so that a length limit may have cut it off.
    stretches: Stretches
    lead: Lead  # the short rows count for neither side
    lead_of_uncut: Lead  # and here the long ones don't either
    files: Mapping[str, int]  # those that have no label, and their rows but for the short ones
    limit_is_rare: bool  # whether the rows with a label are mostly shorter than the long ones
    long_prompts: bool  # whether one with a label has half as many tokens without
    by_chance: float  # the share of the rows that a masker may leave without one
    rows: str  # or "documents", if they are packed


@claim("stream.scored", source=_LIKELIHOOD, rests_on=["packed.positions"])
def scored(found: Unlabelled) -> Iterator[Exact]:
    """Few rows are without a label, and no file or long stretch of them is.

    Some have none as they are empty, or were cut short before their reply, and sorting by length
    gathers those. That they are long shows a cut only if the other rows suggest one too.
    """
    [whole] = found.stretches(1)

    def at_most(rows: float, stretch: Stretch, *excused: str) -> Exact:
        start, end, sums = stretch
        complaint = f"{sums['unlabelled']:,} of {sums['rows']:,} {found.rows} have no label"
        if stretch != whole:
            complaint += f", from {start:.0%} to {end:.0%} of the way through those read"
        return Exact(
            sums["unlabelled"] - sum(sums[name] for name in excused) <= rows,
            f"{complaint}. Are they cut short before the text that is scored?",
        )

    yield Exact(whole.sums["scored"] > 0, f"None of {whole.sums['tokens']:,} tokens is scored")
    yield at_most(whole.sums["rows"] / 2, whole)
    cut = ["long"] if found.limit_is_rare or found.long_prompts else []
    for share, excused in (_CUT_SHORT, ["short"]), (_UNEXPLAINED, ["short", *cut]):
        yield at_most(max((share + found.by_chance) * whole.sums["rows"], _FEW), whole, *excused)
    for name, rows in found.files.items():
        complaint = f"None of the {rows:,} {found.rows} that were read of {name} has a label"
        yield Exact(rows < FEWEST_ROWS // 2, complaint)
    lead, gathered = found.lead, ["short"]
    if found.limit_is_rare:
        lead, gathered = found.lead_of_uncut, ["short", "long"]
    yield Exact(
        lead.rows < _DESERTED,
        f"In a stretch that ends at {lead.last_row}, the {found.rows} without a label outnumber "
        f"the others by {lead.rows:,}",
    )
    for quarter in found.stretches(1 / 4):
        if quarter.sums["rows"] >= FEWEST_ROWS:
            yield at_most(quarter.sums["rows"] / 2, quarter, *gathered)


class Recurring(NamedTuple):
    """Some distinct rows. Each array has a number for each."""

    copies: Ids  # in all that was read
    here: Ids  # the copies in the stretch that is meant
    size: Ids  # the labels of one copy; of a masked row, its tokens


def _most_epochs(distinct: int) -> int:
    """Over a handful of rows: the fewer they are, the sooner they are learnt by heart."""
    return min(max(distinct, SEVERAL_EPOCHS), _MOST_EPOCHS)


@dataclass
class Repetition:
    """How the rows of a stream recur."""

    stretches: Stretches  # of the tokens "compared" with the batch before, and "repeated" from it
    commonest: Recurring
    cycle: Recurring  # the largest stretch in which a handful of rows that came often come again
    rows: int = 0
    distinct: int = 0  # rows
    batches: int = 0
    items: int = 0  # the batches or single rows, as the stream yields them
    repeats: int = 0  # the batches that have only rows of the batch before
    new_tokens: int = 0  # in the distinct rows
    echoed_tokens: int = 0  # in the copies that follow a row's first sight within a batch or two
    size: int = 0  # of all rows, as `Recurring` has it
    new_size: int = 0  # of the distinct ones
    found: str = ""  # the count of distinct rows, in words

    @property
    def handful(self) -> float:
        """Fewer distinct rows than this are a handful."""
        return max(_HANDFUL_OF_ROWS, _HANDFUL_OF_BATCHES * self.rows / self.items)

    def share_of(self, rows: Recurring, copies: Any) -> float:
        """What the model learns from so many copies of each. Those of a phrase don't count."""
        is_phrase = (rows.size <= _PHRASE) & (rows.size < self.new_size / self.distinct / 2)
        return float(np.sum(copies * rows.size * ~is_phrase) / max(self.size, 1))

    @property
    def stalls(self) -> bool:
        """Short rows repeat by nature, and sorting gathers them. So no quarter counts as small."""
        parts = [stretch.sums for share in (1, 1 / 4) for stretch in self.stretches(share)]
        least = parts[0]["compared"] / 4
        return any(part["repeated"] > _STALLED * max(part["compared"], least) for part in parts)


@claim("stream.advances", source="Any training loop", rests_on=["stream.scored"])
def advances(seen: Repetition) -> Iterator[Exact]:
    """New rows keep coming: not a handful of them over and over, and not each in several copies.

    Further epochs are fine, and so are sources with weights, and short rows that recur by nature.
    """
    yield Exact(
        seen.repeats < _FEWEST_REPEATS or not seen.stalls,
        f"{seen.found} Of {seen.batches:,} batches, {seen.repeats:,} only repeat rows of the one "
        "before. Is the loader's iterator made anew at each step, or does each worker yield it "
        "all?",
    )
    epochs, cycle = _most_epochs(seen.distinct), seen.cycle
    yield Exact(
        seen.distinct >= seen.handful or seen.rows <= epochs * seen.distinct,
        f"{seen.found} Each comes {seen.rows / seen.distinct:,.0f} times. Does the loader start "
        "again after a few batches?",
    )
    if distinct := len(cycle.copies):
        yield Exact(
            cycle.copies.mean() <= _most_epochs(distinct)
            or seen.share_of(cycle, cycle.here) <= _WASTED,
            f"{seen.found} A stretch of {cycle.here.sum():,} rows has only {distinct:,} distinct "
            "ones. Does the loader get stuck on a few batches?",
        )
    copies = seen.commonest.copies
    too_many = (copies - max(epochs, _MOST_WEIGHT * seen.rows)).clip(0)
    yield Exact(
        seen.share_of(seen.commonest, too_many) <= _WASTED,
        f"{seen.found} The commonest comes {copies.max():,} times. Does one row stand in for those "
        "that fail to load?",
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


@claim("stream.mask", source="Transformer, section 3.2.3; BERT's modeling.py", rests_on=WELL_FORMED)
def mask(ids: Ids, keep: Mask, pads: Mask) -> Exact:
    """The attention mask hides the padding that a token could read.

    A lone pad may be text, as when the unknown token pads. A mask that hides text too is wrong in
    another way, which the objective's own claims find.
    """
    read = pads & keep
    is_clear = (read.sum(axis=1) > 1) & (keep | pads).all(axis=1)  # [B]
    complaint = "the attention mask does not hide the padding"
    return Exact(~(read & is_clear[:, None]), complaint, {"ids": ids, "mask": keep.astype(int)})


@claim(
    "stream.start",
    source="The tokenizers of RoBERTa, BART and Llama",
    rests_on=[
        "stream.mask",
        "packed.edges",
        "span.decoder_input",
        "seq2seq.padding",
        "seq2seq.decoder_input",
    ],
    variants={
        "concatenated": "Documents are joined and cut into windows, so a row may begin in the "
        "middle of one."
    },
)
def start(
    text: Ids, firsts: Mask, edges: Mask, bos_id: int | None, eos_id: int | None, padded: bool
) -> Iterator[Exact]:
    """The start token opens a row, and opens no row or target twice.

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


@dataclass
class Doubling:
    """Of the token that usually opens some texts. "Later" is after the run of it that does."""

    token: int | None
    texts: str  # "rows", "targets" or "decoder inputs"
    total: int = 0
    doubled: int = 0
    later: int = 0  # tokens
    later_hits: int = 0
    later_pairs: int = 0


@start.clause
def not_doubled(found: Doubling) -> Exact:
    """A target's start token is the one that usually opens it, as is any that is not declared.

    An ordinary token may be doubled by chance, at its frequency among the later tokens. Or it is
    by habit, as in a blank line, and then it stands in pairs further on too.
    """
    by_chance = found.total * found.later_hits / max(found.later, 1)
    return Exact(
        found.doubled <= 2 + _BY_CHANCE * by_chance or found.later_pairs >= found.doubled / 2,
        f"{found.doubled:,} of {found.total:,} {found.texts} open with the start token "
        f"({found.token}) twice. Is it added to a text that has it already?",
    )
