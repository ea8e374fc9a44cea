"""From the start of a process to its first output, and the memory that this takes."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.benchmarks.work import LENGTH, Benchmark, Side, peak_memory


def start(side: Side) -> Iterator[Benchmark]:
    run = partial(_start, side)
    yield Benchmark("start to first output", side.model, side.name, run, warm=False)


def _start(side: Side) -> Any:
    command = [sys.executable, "-P", "-m", __name__]
    printed = subprocess.check_output(command, input=pickle.dumps(side))
    return json.loads(printed.splitlines()[-1])


def _first_output(side: Side) -> None:
    subject: Any = side.load()
    ids = np.arange(min(LENGTH, subject.max_length))[None] % subject.vocab_size
    ids = frameworks.hand_over(ids, subject.arrays)
    with frameworks.no_gradients():
        subject.forward(*[ids] * len(subject.CALLS["forward"].given))
    print(f"\n{json.dumps(peak_memory())}", flush=True)


if __name__ == "__main__":
    _first_output(pickle.load(sys.stdin.buffer))
    os._exit(0)  # a library's slow exit is no part of its start
