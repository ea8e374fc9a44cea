"""What is timed, for any subject."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from redkey_properties.engine import frameworks
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.probes.models.harness.cases import InputCase
from redkey_properties.probes.models.harness.model_runner import ModelRunner
from redkey_spec.claims import output
from redkey_spec.subjects.base import Subject
from redkey_spec.subjects.models import Model, Writer

LENGTH, BATCH = 128, 8
PROMPT, WRITTEN = 16, 32  # tokens, in decoding
LONGEST = 2048  # where growth stops, for a model whose own limit is further still


@dataclass(frozen=True)
class Case:
    work: str
    model: str
    side: str
    run: Callable[[], Any]
    batch: int | None = None
    length: int | None = None
    warm: bool = True  # if not, it is run once: the first call is what a user waits for


def subject_cases(
    loader: str, source: str, works: Sequence[str], model: str = "", side: str = ""
) -> Iterator[Case]:
    """The `works` of each subject that the function named `loader` makes of `source`."""
    subjects = pkgutil.resolve_name(loader)(source)
    for number, subject in enumerate(subjects, 1):
        name = model or source + f" #{number} {subject.name}".rstrip() * (len(subjects) > 1)
        if isinstance(subject, Model):
            yield from model_cases(subject, name, side, works)
        if "verdict" in works:
            yield Case("time to a verdict", name, side, partial(_examine, subject), warm=False)


def _examine(subject: Subject) -> None:
    SubjectRun(subject, Options()).run()


def _forward_shapes(max_length: int, works: Sequence[str]) -> list[tuple[int, int]]:
    """(batch, length): one row and a batch; for growth, powers of two in each."""
    length, longest = min(LENGTH, max_length), min(LONGEST, max_length)
    shapes = {(1, length), (BATCH, length)} if "forward" in works else set()
    if "growth" in works:
        shapes |= {(1, min(2**power, longest)) for power in range(3, longest.bit_length() + 1)}
        shapes |= {(2**power, length) for power in range(5)}
    return sorted(shapes)


def model_cases(subject: Model, name: str, side: str, works: Sequence[str]) -> Iterator[Case]:
    runner = ModelRunner(SubjectRun(subject, Options()).context(output.shape, avoided={}))
    for batch, length in _forward_shapes(subject.max_length, works):
        inputs = runner.build_inputs(InputCase(length, batch, source=length * runner.has_source))
        yield Case("forward", name, side, partial(_last_output, runner, inputs), batch, length)

    if not isinstance(subject, Writer) or subject.generate is None:
        return
    prompt, count = min(PROMPT, subject.max_length // 2), min(WRITTEN, subject.max_length // 2)
    inputs = runner.build_inputs(InputCase(prompt, source=prompt * runner.has_source))
    if "decoding" in works:
        given = inputs.source if runner.has_source else inputs.ids
        generate = partial(runner.call, "generate", inputs, given, count)
        yield Case("cached decoding", name, side, generate, 1, count)
    if "growth" in works:
        start = 1 if runner.has_source else prompt
        whole = runner.build_inputs(InputCase(start + count, source=prompt * runner.has_source))
        yield Case("uncached decoding", name, side, partial(_rerun, runner, whole, start), 1, count)


def _last_output(runner: ModelRunner, inputs: Any) -> Any:
    """Reading a result also waits for a device that works in the background."""
    return frameworks.to_numpy(frameworks.unwrap(runner.returned(inputs))[0][-1])


def _rerun(runner: ModelRunner, inputs: Any, start: int) -> None:
    """Greedy decoding with a full pass for each token."""
    inputs = replace(inputs, ids=inputs.ids.copy())
    for slot in range(start, inputs.ids.shape[1]):
        inputs.ids[0, slot] = np.argmax(_last_output(runner, inputs.part(slots=slice(slot))))
