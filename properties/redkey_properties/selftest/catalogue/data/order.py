"""Rows that repeat, and faults that depend on where in the data a row stands."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from redkey_impl.objectives import Ids
from redkey_properties.reference.batches import (
    BatchDict,
    chats,
    masked_batches,
    packed,
    texts,
    windows,
)
from redkey_properties.reference.objectives import CLS, EOS, STOP, VOCAB_SIZE, generator, mask
from redkey_properties.selftest.catalogue import fault, faults, honest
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


def _mixed(share: float, others: list[Ids]) -> list[Ids]:
    """That share of the rows is drawn from the others."""
    rng = generator()
    return [others[rng.integers(len(others))] if rng.random() < share else r for r in _texts(40)]


def _of_usual_length(count: int) -> list[Ids]:
    return [row[:70] for row in _texts(8) if len(row) > 60][:count]


@honest
def rows_that_recur_by_nature() -> Batches:
    """A fifth of them are one of three notices."""
    return _rows(_mixed(0.2, _of_usual_length(3)))


@honest
def short_rows_that_recur() -> Batches:
    """Two thirds of them say "Thanks!"."""
    return _rows(_mixed(2 / 3, [np.array([CLS, STOP + 1, STOP + 2, STOP + 3, STOP, EOS])]))


@honest
def small_source_with_a_high_weight() -> Batches:
    """Its 30 rows are drawn 70% of the time, between new rows of the other."""
    return _rows(_mixed(0.7, _of_usual_length(30)))


@honest
def small_source_upsampled() -> Batches:
    """Its 40 rows are added twenty times over, after the others."""
    return _rows(_texts(10) + _of_usual_length(40) * 20)


faults(
    "stream.advances",
    three_rows_for_a_while=(
        "They come twenty times each.",
        lambda: _rows(_of_usual_length(3) * 20),
    ),
    one_row_stands_in=(
        "A quarter of the rows fail to load, and the first is used in their place.",
        lambda: _rows(_mixed(0.25, _of_usual_length(1))),
    ),
    few_rows_take_half=(
        "One source's indices are drawn below 4, the number of sources.",
        lambda: _rows(_mixed(0.5, _of_usual_length(4))),
    ),
    loader_ends_in_a_cycle=(
        "After new rows, it goes round the last 40.",
        lambda: _rows(_texts(20) + _of_usual_length(40) * 40),
    ),
    loader_cycles_midway=(
        "For a third of the stream, it goes round six batches.",
        lambda: _shifted([*windows(240), *list(windows(6)) * 40, *windows(240)]),
    ),
)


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


def _with_prompts(longest: int) -> Batches:
    """Each text is as long as the limit, and has a prompt of up to `longest` tokens."""
    rng, limit = generator(), 64
    rows = rng.integers(STOP, VOCAB_SIZE, (1000, limit))
    return _rows(rows, lambda *_: np.arange(limit) >= rng.integers(longest))


@honest
def every_row_cut_short() -> Batches:
    """The limit cuts each, and a sixth of them before their reply."""
    return _with_prompts(77)


@honest
def packed_documents_split_between_rows() -> Batches:
    """A row's last document goes on in the next, and often has only its prompt so far."""
    batch = packed([*chain(*chats(20))])
    line = {name: batch[name][0] for name in ("input_ids", "labels", "position_ids")}
    starts = range(0, len(line["labels"]), 80)
    return Batches({name: values[at:][:80] for name, values in line.items()} for at in starts)


@honest
def a_few_rows_without_labels() -> Batches:
    """One in twenty has no reply."""
    return _rows(_texts(20), lambda number, _: number % 20 > 0)


faults(
    "stream.scored",
    one_shard_without_labels=(
        "It is a tenth of the rows, and stands in the middle.",
        lambda: _rows(_texts(50), lambda number, _: not 800 <= number < 960),
    ),
    small_shard_without_labels=(
        "It is a hundredth of the rows.",
        lambda: _rows(_texts(250), lambda number, _: not 5000 <= number < 5080),
    ),
    small_shard_with_hardly_any_label=(
        "Nine in ten of its rows have none.",
        lambda: _rows(_texts(100), lambda n, _: n % 10 == 0 or not 2000 <= n < 2100),
    ),
    one_source_without_labels=(
        "Every fifth row is of it.",
        lambda: _rows(_texts(20), lambda number, _: number % 5 > 0),
    ),
    windows_without_labels=(
        "Every fifth has none, and the others have no prompt that a limit could cut.",
        lambda: _rows(generator().integers(STOP, VOCAB_SIZE, (500, 64)), lambda n, _: n % 5 > 0),
    ),
    many_rows_cut_short=(
        "The limit comes before the reply in 40% of them.",
        lambda: _with_prompts(107),
    ),
)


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
