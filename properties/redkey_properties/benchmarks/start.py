"""From the start of a process to its first output, and the memory that this takes."""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from redkey_properties.benchmarks.cases import LENGTH, Case
from redkey_properties.engine import frameworks
from redkey_spec.subjects.models import EncoderDecoder


def start_cases(loader: str, source: str, model: str, side: str) -> Iterator[Case]:
    yield Case("start to first output", model, side, partial(_start, loader, source), warm=False)


def _start(loader: str, source: str) -> dict[str, float]:
    command = [sys.executable, "-P", "-m", __name__, loader, source]
    peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1]
    return {"peak_mb": int(peak) / 1024} if peak.isdigit() else {}


def _first_output(loader: str, source: str) -> None:
    (subject,) = pkgutil.resolve_name(loader)(source)
    ids = np.arange(min(LENGTH, subject.max_length))[None] % subject.vocab_size
    ids = frameworks.hand_over(ids, subject.arrays)
    with frameworks.no_gradients():
        subject.forward(*[ids] * (1 + isinstance(subject, EncoderDecoder)))
    # Only Linux tells a process's own peak: getrusage counts its parent's too.
    status = Path("/proc/self/status")
    print(status.read_text().split("VmHWM:")[1].split()[0] if status.exists() else "?", flush=True)


if __name__ == "__main__":
    _first_output(*sys.argv[1:])
    os._exit(0)  # a library's slow farewell is no part of its start
