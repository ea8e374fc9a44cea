"""Many small tasks, spread over the cores."""

import signal
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypeVar

from redkey_properties.frameworks import one_thread

T = TypeVar("T")


def in_parallel(tasks: Iterable[Callable[[], T]], jobs: int | None) -> Generator[T, None, None]:
    """The tasks' results, in order. One job is this process, and None is a process a core."""
    if jobs == 1:
        yield from map(_on_one_thread, tasks)
        return
    # Ctrl-C ends a worker at once and in silence; it is this process that reports it.
    quiet = signal.SIGINT, signal.SIG_DFL
    pool = ProcessPoolExecutor(jobs, get_context("spawn"), signal.signal, quiet)
    try:
        for future in [pool.submit(_on_one_thread, task) for task in tasks]:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _on_one_thread(task: Callable[[], T]) -> T:
    with one_thread():
        return task()
