"""Rows that hold several documents, with columns that say where each begins.

Such a column is `position_ids`, `cu_seq_lens`, `seq_lengths`, `seq_idx` or a document id. Rows
without one are plain concatenation, as in GPT-2, of which nothing is claimed here. Each array has
the real tokens of all rows in a line, and `firsts` marks where each row begins.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact

_SOURCE = "transformers' DataCollatorWithFlattening"
WELL_FORMED = ["mlm.output", "clm.output", "span.output", "seq2seq.output", "preference.output"]
_FEWEST_EDGES = 8  # for most of them to miss an EOS by no chance


@claim("packed.positions", source=_SOURCE, rests_on=WELL_FORMED)
def positions(positions: Ids, firsts: Mask, origin: int, known: Mask | bool) -> Exact:
    """Positions count by one, or restart where a document does.

    One document may have a single token, but not two in a row, unless they are `known` to begin.
    """
    counts, restarts = positions == np.roll(positions, 1) + 1, positions == origin
    stuck = restarts & np.roll(restarts, 1) & np.roll(restarts, 2) & ~np.roll(firsts, 1)
    complaint = f"the position neither counts on by one nor restarts at {origin}"
    return Exact(firsts | counts | (restarts & (~stuck | known)), complaint)


@claim("packed.edges", source=_SOURCE, rests_on=["packed.positions"])
def edges(starts: Mapping[str, Mask], firsts: Mask) -> Exact:
    """Positions, offsets and document ids agree with each other, and with the documents' edges.

    `starts` has, for each of those, where it begins a document.
    """
    marks = np.array([*starts.values()])
    agree = firsts | (marks == marks[0]).all(axis=0)
    saying = dict(zip(starts, marks[:, agree.argmin()], strict=True))
    yes, no = (" and ".join(name for name in saying if saying[name] == s) for s in (True, False))
    return Exact(agree, f"a document begins by {yes}, but not by {no}")


class Joins(NamedTuple):
    """Of recorded rows, where only EOS shows the documents' true edges."""

    text: Ids
    judged: Mask  # the edges after a document that is too short to have been cut
    eos_id: int
    bos_id: int | None
    newline: int | None  # a chat has one after its EOS

    @property
    def astray(self) -> Mask:
        """The edges that follow no EOS."""
        ends = np.roll(self.text, 1) == self.eos_id
        ends |= np.roll(ends, 1) & (np.roll(self.text, 1) == self.newline)
        if self.bos_id == self.eos_id:
            ends |= self.text == self.eos_id
        return np.asarray(self.judged & ~ends)


@edges.clause
def beside_eos(joins: Joins) -> Iterator[Exact]:
    """No edge misses an EOS by one token."""
    astray, is_eos = joins.astray, joins.text == joins.eos_id
    advice = ". If that is the start token too, declare bos_id" if joins.bos_id is None else ""
    early = f"a document begins at the last one's EOS ({joins.eos_id}){advice}"
    yield Exact(~(astray & is_eos), early)
    yield Exact(~(astray & np.roll(is_eos, 2)), "a document begins one token too late")


@edges.clause
def mostly_after_eos(judged: int, astray: int, eoses: int, eos_id: int | None) -> Exact:
    """Where most documents have an EOS, most edges follow one."""
    return Exact(
        eoses < judged / 2 or astray < _FEWEST_EDGES or astray <= judged / 2,
        f"At {astray:,} of {judged:,} edges a document begins, but the last one has no EOS "
        f"({eos_id})",
    )


_CROSSING = "a document begins, and its first token is predicted from the last one"


@claim("packed.labels", source=_SOURCE, rests_on=["packed.edges", "clm.shift"])
def labels(predicted: Mask, edges: Mask) -> Exact:
    """No label crosses an edge: a document's first token is not predicted from the last one."""
    return Exact(~(predicted & edges), _CROSSING)


@labels.clause
def by_chance_at_most(crossing: int, scored: int) -> Exact:
    """A recorded document's own last label may happen to be the next one's first token.

    So they may cross at up to half of the edges that have a label.
    """
    return Exact(crossing <= scored / 2, f"At {crossing:,} edges {_CROSSING}")
