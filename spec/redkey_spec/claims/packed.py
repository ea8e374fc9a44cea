"""Rows that hold several documents, with columns that say where each begins.

Such a column is `position_ids`, `cu_seq_lens`, `seq_lengths`, `seq_idx` or a document id. Rows
without one are plain concatenation, as in GPT-2, of which nothing is claimed here. Each array has
the real tokens of all rows in a line, and `firsts` marks where each row begins.
"""

from collections.abc import Sequence

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids, Mask

_SOURCE = "transformers' DataCollatorWithFlattening"
_WELL_FORMED = ["mlm.output", "clm.output", "span.output", "seq2seq.output"]


@claim("packed.positions", source=_SOURCE, rests_on=_WELL_FORMED)
def positions(positions: Ids, firsts: Mask, origin: int = 0) -> Mask:
    """Positions count by one, or restart where a document does."""
    counts, restarts = positions == np.roll(positions, 1) + 1, positions == origin
    # One document may have a single token, but not two in a row.
    stuck = restarts & np.roll(restarts, 1) & np.roll(restarts, 2) & ~np.roll(firsts, 1)
    return np.asarray(firsts | counts | (restarts & ~stuck))


@claim("packed.edges", source=_SOURCE, rests_on=["packed.positions"])
def edges(starts: Sequence[Mask], firsts: Mask) -> Mask:
    """Positions, offsets and document ids agree with each other, and with the documents' edges.

    `starts` has, for each of those, where it begins a document. See also `after_eos`.
    """
    return np.asarray(firsts | (np.array(starts) == starts[0]).all(axis=0))


def after_eos(text: Ids, eos_id: int, newline: int | None) -> Mask:
    """Where a document may begin, if the last was not cut short. A chat has a newline after EOS."""
    ends = np.roll(text, 1) == eos_id
    return np.asarray(ends | (np.roll(ends, 1) & (np.roll(text, 1) == newline)))


@claim("packed.labels", source=_SOURCE, rests_on=["packed.edges", "clm.shift"])
def labels(predicted: Mask, starts: Mask) -> Mask:
    """No label crosses an edge: a document's first token is not predicted from the last one."""
    return ~(predicted & starts)
