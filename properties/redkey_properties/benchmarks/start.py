"""From the start of a process to its first output, and the memory that this takes."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.benchmarks.work import LENGTH, Benchmark, Side, peak_memory
from redkey_properties.processes.worker import Worker


def start(side: Side) -> Iterator[Benchmark]:
    run = partial(_start, side)
    yield Benchmark("start to first output", side.model, side.name, run, warm=False)


def _start(side: Side) -> Any:
    with closing(Worker(_first_output)) as worker:  # killed: a slow exit is no part of a start
        return worker.call(side)


def _first_output(side: Side, channel: object) -> dict[str, float]:
    subject: Any = side.load()
    ids = np.arange(min(LENGTH, subject.max_length))[None] % subject.vocab_size
    ids = frameworks.hand_over(ids, subject.arrays)
    with frameworks.no_gradients():
        subject.forward(*[ids] * len(subject.CALLS["forward"].given))
    return peak_memory()
