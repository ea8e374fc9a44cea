"""Sources that can be skipped through, and which of their items are read."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar, cast

import numpy as np

from redkey_properties.batches.columns import columns
from redkey_properties.subjects.batches import has_index

T = TypeVar("T")
Runs = Sequence[range]  # of items that follow each other; in order, and without overlap

_FEWEST_RUNS, _MOST_RUNS, _USUAL_RUN = 16, 128, 8
_LONGEST_SAMPLER = 10**8  # rows: skipping through more takes too long, and some never end


class Indexed(ABC):
    """Its items are rows or batches."""

    only_ids = False  # whether it holds no labels, so that its inputs stand in for them

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, runs: Runs) -> Iterator[Any]: ...

    def files(self) -> list[tuple[int, str]]:
        """If it has several: the index of each one's first item, and its name."""
        return []

    def spread(self, count: int) -> list[range]:
        """Single items, from the first to the last."""
        return _evenly(len(self), count, 1)

    def sample(self, count: int) -> list[range]:
        """About so many items, from the first to the last, and some of each file."""
        runs = min(max(count // _USUAL_RUN, _FEWEST_RUNS), _MOST_RUNS)
        # An odd number has as many neighbours within pairs as between them, wherever it begins.
        length = max(count // runs, 3) | 1
        if max(count, runs * length) >= len(self):
            return [range(len(self))]
        files = self.files()
        each = count // (len(files) or 1)
        least = max(each // 8, min(each, _USUAL_RUN), 1)
        starts = [range(start, min(start + least, len(self))) for start, _ in files]
        return _merged([*_evenly(len(self), runs, length), *starts])


def _evenly(size: int, runs: int, length: int) -> list[range]:
    starts = np.linspace(0, size - length, runs).astype(int).tolist() if size else []
    return _merged(range(start, start + length) for start in starts)


def _merged(runs: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return merged


def skipping(
    runs: Runs, read_from: Callable[[int], Iterator[T]], starts: Sequence[int] = (0,)
) -> Iterator[T]:
    """The runs, of items that can be read only from `starts` on. `read_from` is told which."""
    items: Iterator[T] = iter(())
    at = -1
    for run in runs:
        nearest = int(np.searchsorted(starts, run.start, side="right")) - 1
        if starts[nearest] > at:
            items, at = read_from(nearest), starts[nearest]
        yield from islice(items, run.start - at, run.stop - at)
        at = run.stop


class _DataSet(Indexed):
    def __init__(self, items: Any) -> None:
        self._items, self._size = items, len(items)

    def __len__(self) -> int:
        return self._size

    def take(self, runs: Runs) -> Iterator[Any]:
        return (self._items[index] for index in chain(*runs))


class _Loader(_DataSet):
    """torch's. A copy of it loads the chosen batches, with the same workers and collator."""

    def take(self, runs: Runs) -> Iterator[Any]:
        name = "sampler" if self._items.batch_sampler is None else "batch_sampler"
        chosen = list(skipping(runs, lambda _: iter(getattr(self._items, name))))
        loader = copy.copy(self._items)
        vars(loader).update({name: chosen, "persistent_workers": False})  # past its __setattr__
        yield from loader


def indexed(source: Any) -> Indexed | None:
    """None if it can be read only from its start."""
    if isinstance(source, Indexed):
        return source
    torch = sys.modules.get("torch.utils.data")
    if torch and isinstance(source, torch.DataLoader):
        loader = getattr(source, "base_dataloader", source)  # accelerate wraps it
        return _Loader(loader) if _follows_a_sampler(loader, torch) else None
    return _DataSet(source) if has_index(source) and _yields_its_items(source) else None


def _follows_a_sampler(loader: Any, torch: Any) -> bool:
    own_loop = type(loader).__iter__ is not torch.DataLoader.__iter__
    if own_loop or isinstance(loader.dataset, torch.IterableDataset):
        return False
    try:
        return 0 < len(loader) * (loader.batch_size or 1) <= _LONGEST_SAMPLER
    except (TypeError, OverflowError, NotImplementedError):  # its sampler has no length
        return False


def _yields_its_items(source: Any) -> bool:
    """An iterable's index may be unusable, or give the rows of which it yields batches."""
    if isinstance(source, Sequence) or not isinstance(source, Iterable):
        return True
    if isinstance(source, Iterator):  # a look at it would use up a batch
        return False
    try:
        item = columns(cast(Any, source)[0])
        first = columns(next(iter(source)))
    except Exception:  # if iterating raises, it will again
        return False
    return first.keys() == item.keys() and first.single == item.single
