"""Rows that repeat, and faults that depend on where in the data a row stands."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from redkey_impl.objectives import Ids
from redkey_properties.reference.batches import BatchDict, masked_batches, texts, windows
from redkey_properties.reference.objectives import CLS, EOS, STOP, VOCAB_SIZE, generator, mask
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.subjects.batches import Batches
from redkey_spec.facts import UNSCORED


def _shifted(batches: Iterable[BatchDict]) -> Batches:
    return Batches(batches, shifts=True)


def _texts(batches: int) -> list[Ids]:
    return [np.r_[CLS, row, EOS] for row in chain(*texts(batches))]


def _rows(rows: Iterable[Ids], labelled: Callable[[int, Ids], Any] = lambda *_: True) -> Batches:
    """`labelled` is given a row's number and its ids."""
    return Batches([(ids, np.where(labelled(n, ids), ids, UNSCORED)) for n, ids in enumerate(rows)])


@honest
def several_epochs() -> Batches:
    """Five batches, ten times over."""
    return _shifted(list(windows(5)) * 10)


@fault("stream.advances")
def loader_restarts_each_step() -> Batches:
    """`next(iter(loader))` gives the first batch every time."""
    return _shifted(list(windows(1)) * 50)


@fault("stream.advances")
def each_worker_yields_everything() -> Batches:
    """An iterable data set is not shared out between two workers."""
    return _shifted(batch for batch in windows(20) for _ in range(2))


@fault("stream.advances")
def masked_loader_sticks() -> Batches:
    """One batch of texts is masked anew for ever."""
    [first] = masked_batches(1)
    ids = np.where(first["labels"] == UNSCORED, first["input_ids"], first["labels"])
    return Batches(mask(ids) for _ in range(40))


@fault("stream.advances")
def few_batches_for_ever() -> Batches:
    """The loader starts again after three."""
    return _shifted(list(windows(3)) * 60)


@fault("stream.advances")
def few_rows_drawn_for_ever() -> Batches:
    """The indices are drawn below the batch size, not below the size of the data set."""
    [first] = windows(1)
    draws = generator().integers(16, size=(100, 8))
    return _shifted({name: rows[draw] for name, rows in first.items()} for draw in draws)


@fault("stream.advances")
def one_row_fills_each_batch() -> Batches:
    """One offset is drawn for the whole batch."""
    return _shifted({name: rows[[0] * 16] for name, rows in b.items()} for b in windows(20))


@fault("stream.advances")
def each_worker_yields_every_row() -> Batches:
    """Two workers take turns, row by row."""
    return _rows(row for row in _texts(16) for _ in range(2))


@fault("stream.advances")
def loader_sticks_midway() -> Batches:
    """For a fifth of the stream, it gives the same batch."""
    return _shifted([*windows(20), *list(windows(1)) * 10, *windows(20)])


@honest
def epochs_of_a_tiny_set() -> Batches:
    """Twenty single rows, twenty times over."""
    return _rows(_texts(1)[:20] * 20)


@honest
def rows_drawn_with_replacement() -> Batches:
    """From a set of 64, so that a batch often has one twice."""
    rows = _texts(2)
    return _rows(rows[index] for index in generator().integers(64, size=640))


@honest
def rows_that_recur_by_nature() -> Batches:
    """Half of them are one of three notices."""
    rows, rng = _texts(20), generator()
    return _rows(rows[rng.integers(3)] if rng.random() < 0.5 else row for row in rows)


@honest
def sorted_with_empty_rows() -> Batches:
    """A third of the texts are blank lines, which sorting by length brings together."""
    rows = sorted([*_texts(24), *[np.array([EOS])] * 400], key=len)
    return _rows(rows)


@honest
def sorted_with_the_longest_cut_short() -> Batches:
    """A fifth reach the length limit before their reply. They come last, and have no label."""
    rows = sorted((row[:104] for row in _texts(20)), key=len)
    return _rows(rows, lambda _, ids: len(ids) < 104)


@fault("stream.scored")
def one_shard_without_labels() -> Batches:
    """It is a tenth of the rows, and stands in the middle."""
    return _rows(_texts(50), lambda number, _: not 800 <= number < 960)


class _Large(Sequence[BatchDict]):
    """A billion tokens, made on demand. The last 70% have no label."""

    def __len__(self) -> int:
        return 2**16

    def __getitem__(self, index: Any) -> Any:
        ids = generator().integers(STOP, VOCAB_SIZE, (2, 2**13))
        return {"input_ids": ids, "labels": np.where(index < 0.3 * len(self), ids, UNSCORED)}


@fault("stream.scored")
def very_large_set_runs_out_of_labels() -> Batches:
    """They end far beyond what is read of a stream."""
    return Batches(_Large())
