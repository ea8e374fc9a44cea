"""The usual slips in a model's adapter, each with a wrapper that may mend it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.engine import frameworks
from redkey_properties.engine.findings import Finding, Stop, failed, passed
from redkey_properties.engine.slips import Mend, call_of, in_each_framework, lambda_for
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.generation import generation_checker
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.outputs import read_outputs
from redkey_spec.inputs import Floats, Mask, ModelInputs
from redkey_spec.subjects.models import EncoderDecoder, Model, Writer
from redkey_spec.subjects.modules import torch_modules
from redkey_spec.subjects.signatures import signature_of

_TARGETS = ("targets", "target", "labels", "y")  # without which a model may score one position


def forward_mends(trial: Trial[Model]) -> Iterator[Mend]:
    """None calls the model on each prefix for its last output: no leak could show through that."""
    runner, model = ModelCaller(trial), trial.subject
    inputs = runner.build_inputs(runner.small_case(5, rows=3))
    with suppress(Stop):
        runner.raw(inputs)
        return
    for plain in in_each_framework(model, "forward"):
        for call, habits, wrapped in _calls(model):
            mend = plain._replace(wrapper=lambda_for(model, "forward", call), wrapped=wrapped)
            fits = []
            returned = _returned(mend, trial, inputs)
            for suffix, further, width in _to_outputs(returned, inputs.ids.shape):
                wrapper = mend.wrapper + suffix if habits or suffix else ""
                fit = mend._replace(habits=(*plain.habits, *habits, *further), wrapper=wrapper)
                fits.append((fit, width))
            yield from _final_outputs(fits, model.vocab_size)
        by_row = _final_outputs(list(_row_by_row(trial, plain, inputs)), model.vocab_size)
        yield from (mend for mend in by_row if not _has_batches(trial, plain, mend))
    if runner.has_source:  # whose length is then taken for another batch size than the target's
        yield time_first_mend(model)


def time_first_mend(model: Model) -> Mend:
    call = call_of(model, "forward", *(f"{name}.T" for name in model.CALLS["forward"].given))
    wrapper = lambda_for(model, "forward", f"{call}.swapaxes(0, 1)")
    return Mend("forward", ("takes and returns time before the batch",), wrapper)


def has_time_first(runner: ModelCaller) -> bool:
    """Whether it reads down each column, and treats the columns as rows of a batch.

    A model that only attends along the wrong axis still tells its columns apart, by position.
    """
    inputs = runner.build_inputs(runner.small_case(4, rows=4))
    limit, outputs = runner.precision.ceiling, runner.raw(inputs)

    def moved(ids: Mask) -> Floats:
        return runner.gap(outputs, runner.raw(runner.vary(inputs, runner.trial.rng, ids=ids)))

    if moved(np.arange(4)[:, None] < 3)[3].max() <= limit:
        return False
    mirrored = runner.raw(replace(inputs, ids=inputs.ids[:, ::-1]))[:, ::-1]
    return bool(
        max(runner.gap(outputs, mirrored).max(), moved(inputs.slots > 0)[:, 0].max()) < limit
    )


def _final_outputs(fits: list[tuple[Mend, int]], vocab_size: int) -> list[Mend]:
    """Of mends and their outputs' widths: no guess, as hidden states may pass where logits fail."""
    logits = [mend for mend, width in fits if width == vocab_size]
    mends = logits if len(logits) == 1 else [mend for mend, _ in fits]
    choices = tuple(mend.wrapper for mend in mends) if len(mends) > 1 else ()
    return [mend._replace(choices=choices) for mend in mends]


def _returned(mend: Mend, trial: Trial[Model], inputs: ModelInputs) -> Any:
    with suppress(Stop):
        return ModelCaller(mend.applied(trial)).returned(inputs)
    return None


def _calls(model: Model) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Ways to call the model: the source, the habit that it suits, and the module if it is bare."""
    yield call_of(model, "forward"), (), None
    given = model.CALLS["forward"].given
    # A wrapper hides its module's arguments. It can be replaced if it passes on only the ids.
    modules = [] if model.extras["forward"] else torch_modules(model.forward)
    for wrapped in [None, *modules] if len(modules) == 1 else [None]:
        signature = signature_of(model.forward if wrapped is None else wrapped)
        for name in list(signature.parameters)[len(given) :] if signature else ():
            if name in _TARGETS:
                call = call_of(model, "forward", *given, f"{name}={given[-1]}")
                yield call, (f"scores every position only when it is given `{name}`",), wrapped


def _parts(returned: Any) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """The whole and each of its items: the index to write, the habit that calls for it, and it."""
    yield "", (), returned
    held = (f"returns its outputs in a {type(returned).__name__}",)
    if isinstance(returned, tuple | list):
        yield from ((f"[{index}]", held, item) for index, item in enumerate(returned))
    elif isinstance(returned, Mapping):
        yield from (
            (f"[{key!r}]", held, item) for key, item in returned.items() if type(key) is str
        )


def _shape_of(part: Any) -> tuple[int, ...]:
    return tuple(getattr(frameworks.unwrap(part), "shape", ()))


def _to_outputs(
    returned: Any, shape: tuple[int, ...]
) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """What to write after a call to have outputs [B,T,D], the habits that call for it, and D."""
    rows, length = shape
    for pick, held, part in _parts(returned):
        found = _shape_of(part)
        if len(found) == 3 and found[:2] == (rows, length):
            yield pick, held, found[2]
        elif len(found) == 3 and found[:2] == (length, rows):
            yield f"{pick}.swapaxes(0, 1)", (*held, "puts time before the batch"), found[2]
        elif len(found) == 3 and found[::2] == (rows, length):
            yield f"{pick}.swapaxes(1, 2)", (*held, "puts time last"), found[1]


def _row_by_row(
    trial: Trial[Model], plain: Mend, inputs: ModelInputs
) -> Iterator[tuple[Mend, int]]:
    """A mend for each output [T,D] that the model gives for a bare row, and D."""
    model = trial.subject
    given, extras = model.CALLS["forward"].given, model.extras["forward"]
    named = [f"{name}={name}" + ("" if name == "prefix" else "[i]") for name in extras]
    call = f"model({', '.join([*(f'{name}[i]' for name in given), *named])})"
    start = f"lambda {', '.join([*given, *extras])}:"
    stack = "torch.stack" if (plain.arrays or model.arrays) == "torch" else "np.stack"
    first_row = plain._replace(wrapper=f"{start} {call.replace('[i]', '[0]')}")
    for pick, held, part in _parts(_returned(first_row, trial, inputs)):
        found = _shape_of(part)
        if len(found) == 2 and found[0] == inputs.ids.shape[1]:
            wrapper = f"{start} {stack}([{call}{pick} for i in range(len({given[0]}))])"
            habits = (*plain.habits, "has no batch axis", *held)
            yield plain._replace(habits=habits, wrapper=wrapper), found[1]


def _has_batches(trial: Trial[Model], plain: Mend, by_row: Mend) -> bool:
    """Whether a batch of one gives what its row gives. Then more rows are the model's fault."""
    runner = ModelCaller(by_row.applied(trial))
    inputs = runner.build_inputs(runner.small_case(5))
    for _, _, part in _parts(_returned(plain, trial, inputs)):
        with suppress(Stop):
            outputs, row = read_outputs(part, "forward", *inputs.ids.shape), runner.raw(inputs)
            if outputs.shape == row.shape and np.allclose(outputs, row, rtol=1e-3, atol=1e-5):
                return True
    return False


def generate_mends(trial: Trial[Writer]) -> Iterator[Mend]:
    model = trial.subject
    if not _always_repeats_its_prompt(trial):
        return
    has_source, call = isinstance(model, EncoderDecoder), call_of(model, "generate")
    what, start = ("start token", "1") if has_source else ("prompt", "ids.shape[1]")
    for body in (f"{call}[:, {start}:]", f"[row[{start}:] for row in {call}]"):
        habit = f"returns the {what} before the new ids"
        yield Mend("generate", (habit,), lambda_for(model, "generate", body))


def _trials(trial: Trial[Writer]) -> Iterator[tuple[ModelInputs, int]]:
    """Prompts of several lengths, and how many ids to write after each."""
    checker, limit = generation_checker(trial), trial.subject.max_length
    for length, count in ((1, 1), (2, 3), (5, 2)):
        if length + count <= limit:
            yield checker.prompts(checker.runner.small_case(length, draw=length)), count


def _always_repeats_its_prompt(trial: Trial[Writer]) -> bool:
    with suppress(Stop):
        checker, too_long = generation_checker(trial), False
        for prompts, count in _trials(trial):
            prompt, (row,) = prompts.ids[0].tolist(), checker.returned(prompts, count)
            if row[: len(prompt)] != prompt:
                return False
            too_long |= len(row) > count
        return too_long
    return False


def writes_new_ids(trial: Trial[Writer]) -> Finding:
    """The proof of a mend. Whether the ids are the right ones is for the next run to say."""
    checker = generation_checker(trial)
    written = [checker.write(prompts, count)[0] for prompts, count in _trials(trial)]
    return passed("") if any(written) else failed("generate wrote nothing.")
