"""Workers side by side."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from math import inf
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from redkey_properties.frameworks import one_thread
from redkey_properties.processes.worker import TUNED, Lost, Worker

T = TypeVar("T")


def cores() -> int:
    """Those that this process may use, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def side_by_side(
    workers: Sequence[Worker], job: Callable[[Worker], Iterable[T]]
) -> Generator[T, None, None]:
    """What the job yields for each worker, as it comes. No worker outlives that."""
    events: SimpleQueue[T | Exception | None] = SimpleQueue()

    def relay(worker: Worker) -> None:
        try:
            for event in job(worker):
                events.put(event)
        except Exception as error:
            events.put(error)
        events.put(None)

    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
            Thread(target=relay, args=[worker], daemon=True).start()
        for _ in workers:
            while (event := events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event


def as_completed(
    workers: Sequence[Worker], orders: Iterable[Any], timeout: float = inf
) -> Generator[tuple[int, Any], None, None]:
    """Each order's index, with what its handler returned or else with its worker's `Lost`."""
    waiting = deque(enumerate(orders))

    def job(worker: Worker) -> Iterator[tuple[int, Any]]:
        while True:
            try:
                index, order = waiting.popleft()
            except IndexError:
                return
            try:
                yield index, worker.call(order, timeout)
            except Lost as lost:
                yield index, lost

    return side_by_side(workers, job)


def in_parallel(tasks: Sequence[Callable[[], T]], jobs: int | None) -> Generator[T, None, None]:
    """The tasks' results, in order. One job is this process, and None is a process a core."""
    if jobs == 1:
        yield from map(_on_one_thread, tasks)
        return
    workers = [Worker(_on_one_thread, TUNED | os.environ) for _ in range(jobs or cores())]
    early: dict[int, T | Lost] = {}
    with closing(as_completed(workers, tasks)) as results:
        for index in range(len(tasks)):
            while index not in early:
                early.update([next(results)])
            if isinstance(result := early.pop(index), Lost):
                raise result
            yield result


def _on_one_thread(task: Callable[[], T], channel: object = None) -> T:
    with one_thread():
        return task()
