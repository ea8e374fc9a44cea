"""Packed rows: recorded ones, and batchers that pack."""

from collections.abc import Callable, Iterator

import numpy as np

from redkey_impl.objectives import Ids
from redkey_impl.objectives.next_token import pad
from redkey_impl.objectives.packing import flatten
from redkey_properties.reference.batches import BatchDict, packed_chats
from redkey_properties.reference.objectives import CLS, EOS, PAD, batcher
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.data.chats import subject
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import NextTokenBatcher
from redkey_spec.facts import UNSCORED

Change = Callable[[BatchDict], BatchDict]


def _recorded(change: Change) -> Batches:
    return subject(batch | change(batch) for batch in packed_chats(10))


def _batcher(change: Change) -> NextTokenBatcher:
    return batcher(lambda rows: (batch := flatten(rows)) | change(batch), shifts=False)


def _only(*names: str) -> Iterator[BatchDict]:
    for batch in packed_chats(10):
        yield {name: batch[name] for name in ("input_ids", "labels", *names)}


def _running(batch: BatchDict) -> BatchDict:
    return {"position_ids": np.arange(batch["input_ids"].size)[None]}


def _all_scored(batch: BatchDict) -> BatchDict:
    return {"labels": batch["input_ids"]}


def _offsets_late(batch: BatchDict) -> BatchDict:
    offsets = batch["cu_seq_lens"]
    return {"cu_seq_lens": np.r_[0, offsets[1:-1] + 1, offsets[-1]]}


@honest
def packed_rows_padded_with_eos() -> Batches:
    """There is no attention mask, and the positions restart in the padding."""
    filling = {"input_ids": [EOS] * 9, "labels": [UNSCORED] * 9, "position_ids": range(9)}
    return subject(
        {name: np.c_[rows, [filling[name]]] for name, rows in batch.items()}
        for batch in _only("position_ids")
    )


@honest
def chats_plainly_concatenated() -> Batches:
    """The positions count on, and nothing else marks the edges."""
    return subject(batch | _running(batch) for batch in _only())


@honest
def packed_rows_shifted_already() -> Batches:
    """The labels are moved one to the left, over the whole row."""
    rolled = (batch | {"labels": np.roll(batch["labels"], -1)} for batch in packed_chats(10))
    return subject(rolled, shifts=True)


@fault("packed.positions")
def packed_positions_all_zero() -> Batches:
    """The positions were allocated and never filled."""
    return _recorded(lambda batch: {"position_ids": 0 * batch["position_ids"]})


@fault("packed.positions")
def packed_positions_restart_at_one() -> Batches:
    """Every document but the first counts from 1."""
    return _recorded(lambda b: {"position_ids": b["position_ids"] + (b["seq_idx"] > 0)})


@fault("packed.edges")
def packed_positions_never_restart() -> Batches:
    """The offsets part the documents, but the positions count on."""
    return _recorded(_running)


@fault("packed.edges")
def packed_offsets_late() -> Batches:
    """Each document's first token is counted to the one before."""
    return _recorded(_offsets_late)


@fault("packed.edges")
def packed_lengths_sorted_alone() -> Batches:
    """The documents' lengths were sorted to pack them, and the documents were not."""
    return subject(
        batch | {"cu_seq_lens": np.cumsum([0, *np.sort(np.diff(batch["cu_seq_lens"]))])}
        for batch in _only("cu_seq_lens")
    )


@fault("packed.labels")
def packed_labels_cross_edges() -> Batches:
    """The labels are a copy of the inputs, so a document's last token predicts the next one."""
    return _recorded(_all_scored)


@honest
def batcher_concatenating() -> NextTokenBatcher:
    """Joins the rows, each after a start token, and shifts across their edges."""

    def join(rows: list[Ids]) -> tuple[Ids, Ids]:
        line = np.concatenate([np.r_[CLS, row] for row in rows])[None]
        return line[:, :-1], line[:, 1:]

    return batcher(join, bos_id=CLS)


@honest
def batcher_packing_in_pairs() -> NextTokenBatcher:
    """Sorts the rows, shifts each, puts two on a line, and pads the lines."""

    def in_pairs(rows: list[Ids]) -> BatchDict:
        rows = sorted(rows, key=len)
        pairs = [rows[first : first + 2] for first in range(0, len(rows), 2)]

        def lines(part: Callable[[Ids], Ids], filler: int) -> Ids:
            return pad([np.concatenate([part(row) for row in pair]) for pair in pairs], filler)

        return {
            "input_ids": lines(lambda row: row[:-1], PAD),
            "labels": lines(lambda row: row[1:], UNSCORED),
            "position_ids": lines(lambda row: np.arange(len(row) - 1), 0),
        }

    return batcher(in_pairs)


@fault("packed.positions")
def batcher_positions_from_one() -> NextTokenBatcher:
    """Every document counts from 1."""
    return _batcher(lambda batch: {"position_ids": batch["position_ids"] + 1})


@fault("packed.edges")
def batcher_offsets_late() -> NextTokenBatcher:
    """Each document's first token is counted to the one before."""
    return _batcher(_offsets_late)


@fault("packed.labels")
def batcher_labels_cross_edges() -> NextTokenBatcher:
    """The positions restart, but a document's EOS predicts the next one."""
    return _batcher(_all_scored)


@fault("clm.eos")
def batcher_masks_before_the_edge() -> NextTokenBatcher:
    """A document's last label is masked, in place of the next one's first."""
    return _batcher(lambda b: {"labels": np.where(b["input_ids"] == EOS, UNSCORED, b["labels"])})


@honest
def batcher_with_shift_labels() -> NextTokenBatcher:
    """The loss takes them in place of the labels."""
    return _batcher(lambda batch: {"shift_labels": np.roll(batch["labels"], -1)})


@fault("clm.shift")
def batcher_shift_labels_not_shifted() -> NextTokenBatcher:
    """The labels are right, but the loss ignores them."""
    return _batcher(lambda batch: {"shift_labels": batch["labels"]})


@fault("clm.output")
def batcher_drops_the_remainder() -> NextTokenBatcher:
    """The flattened row is cut at 256 tokens."""
    return batcher(lambda rows: (np.concatenate(rows)[None, :256],) * 2, shifts=False)
