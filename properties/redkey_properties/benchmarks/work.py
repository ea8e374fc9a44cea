"""What is timed, for any subject."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Model, Writer
from redkey_spec.claims import output

LENGTH, BATCH = 128, 8
PROMPT, WRITTEN = 16, 32  # tokens, in decoding
LONGEST = 2048  # where growth stops, for a model whose own limit is further still

Record = dict[str, Any]


@dataclass(frozen=True)
class Benchmark:
    work: str
    model: str
    side: str
    run: Callable[[], Any]
    batch: int | None = None
    length: int | None = None
    warm: bool = True  # if not, it is run once: the first call is what a user waits for


class Group(NamedTuple):
    """Benchmarks that share a process."""

    title: str
    makers: Sequence[Callable[[], Iterable[Benchmark]]]  # pickled, and called in the process
    seconds: float = 1.0  # to spend on the rounds of one benchmark
    paired: bool = False  # if so, it is taken again in every turn


class Side(NamedTuple):
    """One implementation of a model. `load` runs in the process that times it."""

    name: str
    model: str
    load: Callable[[], Subject | list[Subject]]

    def subjects(self) -> Iterator[tuple[str, Subject]]:
        loaded = self.load()
        subjects = loaded if isinstance(loaded, list) else [loaded]
        for number, subject in enumerate(subjects, 1):
            numbered = f"{self.model} #{number} {subject.name}".rstrip()
            yield numbered if len(subjects) > 1 else self.model, subject


class Sizes(Flag):
    USUAL = auto()  # one row, a batch, and cached decoding
    GROWING = auto()  # lengths and batches in powers of two, and uncached decoding


def verdicts(side: Side, alone: bool = False) -> Iterator[Benchmark]:
    """If a subject is `alone` in its process, the peak memory is its own."""

    def check(subject: Subject) -> dict[str, float]:
        SubjectRun(subject, Options()).run()
        return peak_memory() if alone else {}

    for name, subject in side.subjects():
        yield Benchmark("time to a verdict", name, side.name, partial(check, subject), warm=False)


def peak_memory() -> dict[str, float]:
    """Only Linux tells a process's own peak: getrusage counts its parent's too."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
    return {"peak_mb": int(peak[1]) / 1024} if peak else {}


def calls(side: Side, sizes: Sizes) -> Iterator[Benchmark]:
    for name, subject in side.subjects():
        if isinstance(subject, Model):
            yield from model_calls(subject, name, side.name, sizes)


def _forward_shapes(max_length: int, sizes: Sizes) -> list[tuple[int, int]]:
    """Each is (batch, length)."""
    length, longest = min(LENGTH, max_length), min(LONGEST, max_length)
    shapes = {(1, length), (BATCH, length)} if Sizes.USUAL in sizes else set()
    if Sizes.GROWING in sizes:
        shapes |= {(1, min(2**power, longest)) for power in range(3, longest.bit_length() + 1)}
        shapes |= {(2**power, length) for power in range(5)}
    return sorted(shapes)


def model_calls(subject: Model, name: str, side: str, sizes: Sizes) -> Iterator[Benchmark]:
    runner = ModelCaller(SubjectRun(subject, Options()).trial(output.shape, avoided={}))
    for batch, length in _forward_shapes(subject.max_length, sizes):
        inputs = runner.inputs(ModelCase(length, batch, source=length * runner.has_source))
        forward = partial(_last_output, runner, inputs)
        yield Benchmark("forward", name, side, forward, batch, length)

    if not isinstance(subject, Writer) or subject.generate is None:
        return
    prompt, count = min(PROMPT, subject.max_length // 2), min(WRITTEN, subject.max_length // 2)
    inputs = runner.inputs(ModelCase(prompt, source=prompt * runner.has_source))
    if Sizes.USUAL in sizes:
        given = inputs.source if runner.has_source else inputs.ids
        generate = partial(runner.call, "generate", inputs, given, count)
        yield Benchmark("cached decoding", name, side, generate, 1, count)
    if Sizes.GROWING in sizes:
        start = 1 if runner.has_source else prompt
        whole = runner.inputs(ModelCase(start + count, source=prompt * runner.has_source))
        rerun = partial(_rerun, runner, whole, start)
        yield Benchmark("uncached decoding", name, side, rerun, 1, count)


def _last_output(runner: ModelCaller, inputs: Any) -> Any:
    """Reading a result also waits for a device that works in the background."""
    return frameworks.to_numpy(frameworks.unwrap(runner.returned(inputs))[0][-1])


def _rerun(runner: ModelCaller, inputs: Any, start: int) -> None:
    """Greedy decoding with a full pass for each token."""
    inputs = replace(inputs, ids=inputs.ids.copy())
    for slot in range(start, inputs.ids.shape[1]):
        inputs.ids[0, slot] = np.argmax(_last_output(runner, inputs.part(slots=slice(slot))))
