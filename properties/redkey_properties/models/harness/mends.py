"""The usual slips in a model's adapter, each with a wrapper that may mend it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.slips import (
    Expression,
    Mend,
    argument,
    call_of,
    in_each_framework,
    lambda_for,
)
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.frameworks.signatures import signature_of
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.outputs import as_array
from redkey_properties.models.harness.writing import WritingCaller
from redkey_properties.subjects.models import EncoderDecoder, Model
from redkey_spec.inputs import Floats, Mask, ModelInputs

Habits = tuple[str, ...]

_TARGETS = ("targets", "target", "labels", "y")  # without which a model may score one position


def forward_mends(trial: Trial[Model]) -> Iterator[Mend]:
    """None calls the model on each prefix for its last output: no leak could show through that."""
    model, subject = ModelCalls(trial), trial.subject
    inputs = model.inputs(model.small_case(5, rows=3))
    with suppress(Stop):
        model.raw(inputs)
        yield from pad_mends(trial)
        return
    if subject.IS_POOLED:
        yield from in_each_framework(subject, "forward")
        return
    for plain in in_each_framework(subject, "forward"):
        for call, habits, wrapped in _calls(subject):
            mend = plain._replace(wrapper=lambda_for(subject, "forward", call), wrapped=wrapped)
            fits = []
            for body, further, width in _to_outputs(call, _returned(mend, trial, inputs), inputs):
                wrapper = lambda_for(subject, "forward", body) if habits or further else None
                fit = mend._replace(habits=(*plain.habits, *habits, *further), wrapper=wrapper)
                fits.append((fit, width))
            yield from _final_outputs(fits, subject.vocab_size)
        by_row = _final_outputs(list(_row_by_row(trial, plain, inputs)), subject.vocab_size)
        yield from (mend for mend in by_row if not _has_batches(trial, plain, mend))
    if model.has_source:  # whose length is then taken for another batch size than the target's
        yield from time_first_mends(trial)


def time_first_mends(trial: Trial[Model]) -> Iterator[Mend]:
    subject = trial.subject
    given = (argument(name).then("%.T", attrgetter("T")) for name in subject.CALLS["forward"].given)
    wrapper = lambda_for(subject, "forward", _swapped(call_of(subject, "forward", *given), 0))
    yield Mend("forward", ("takes and returns time before the batch",), wrapper)


def has_time_first(model: ModelCalls, case: ModelCase) -> bool:
    """Whether it reads down each column, and treats the columns as rows of a batch.

    A model that only attends along the wrong axis still tells its columns apart, by position.
    """
    inputs = model.inputs(case)
    limit, outputs = model.precision.ceiling, model.raw(inputs)

    def moved(ids: Mask) -> Floats:
        return model.gap(outputs, model.raw(model.vary(inputs, model.trial.rng, ids=ids)))

    if moved(np.arange(case.rows)[:, None] < case.rows - 1)[-1].max() <= limit:
        return False
    mirrored = model.raw(replace(inputs, ids=inputs.ids[:, ::-1]))[:, ::-1]
    along_the_row = moved(inputs.slots > 0)[:, 0].max()
    return bool(max(model.gap(outputs, mirrored).max(), along_the_row) < limit)


def likely_pads(model: ModelCalls) -> list[ModelCase]:
    """Each alone in a row, unless the pad is declared. Drawn tokens meet them only by luck."""
    ordinary = model.trial.ordinary_ids
    likely = [] if model.subject.pad_id is not None else [*ordinary[:4], ordinary[-1]]
    return [replace(model.small_case(1), ends_with=int(token)) for token in dict.fromkeys(likely)]


def pad_mends(trial: Trial[Model]) -> Iterator[Mend]:
    """A pad breaks only a row with no other token to read. A broken embedding breaks any."""
    model = ModelCalls(trial)

    def breaks(*ids: Any) -> bool:
        source = ids * model.has_source
        case = ModelCase(len(ids), source=len(source), tokens=(ids, source))
        with suppress(Stop):
            return bool(np.isnan(model.raw(model.inputs(case))).any())
        return True

    likely = [case.ends_with for case in likely_pads(model)]
    pads = list(filter(breaks, likely))
    if len(pads) == 1 and not breaks(next(t for t in likely if t not in pads), *pads):
        yield Mend("forward", (f"takes the id {pads[0]} for padding",), pad_id=pads[0])


def _final_outputs(fits: list[tuple[Mend, int]], vocab_size: int) -> list[Mend]:
    """Of mends and their outputs' widths: no guess, as hidden states may pass where logits fail."""
    logits = [mend for mend, width in fits if width == vocab_size]
    mends = logits if len(logits) == 1 else [mend for mend, _ in fits]
    return [mend._replace(choices=tuple(mends) if len(mends) > 1 else ()) for mend in mends]


def _returned(mend: Mend, trial: Trial[Model], inputs: ModelInputs) -> Any:
    with suppress(Stop):
        return ModelCalls(mend.applied(trial)).returned(inputs)
    return None


def _calls(subject: Model) -> Iterator[tuple[Expression, Habits, Any]]:
    """Ways to call the model, each with the habit that it suits, and the module if it is bare."""
    yield call_of(subject, "forward"), (), None
    given = subject.CALLS["forward"].given
    # A wrapper hides its module's arguments. It can be replaced if it passes on only the ids.
    modules = [] if subject.extras["forward"] else torch_modules(subject.forward)
    for wrapped in [None, *modules] if len(modules) == 1 else [None]:
        signature = signature_of(subject.forward if wrapped is None else wrapped)
        for name in list(signature.parameters)[len(given) :] if signature else ():
            if name in _TARGETS:
                call = call_of(subject, "forward", **{name: argument(given[-1])})
                yield call, (f"scores every position only when it is given `{name}`",), wrapped


def _parts(call: Expression, returned: Any) -> Iterator[tuple[Expression, Habits, Any]]:
    """The whole and each of its items: what gives it, the habit that calls for that, and it."""
    yield call, (), returned
    held = (f"returns its outputs in a {type(returned).__name__}",)
    keys = range(len(returned)) if isinstance(returned, tuple | list) else ()
    named = [key for key in returned if type(key) is str] if isinstance(returned, Mapping) else []
    for key in (*keys, *named):
        yield call.then(f"%[{key!r}]", itemgetter(key)), held, returned[key]


def _shape_of(part: Any) -> tuple[int, ...]:
    return tuple(getattr(frameworks.unwrap(part), "shape", ()))


def _swapped(outputs: Expression, axis: int) -> Expression:
    return outputs.then(f"%.swapaxes({axis}, {axis + 1})", methodcaller("swapaxes", axis, axis + 1))


def _to_outputs(
    call: Expression, returned: Any, inputs: ModelInputs
) -> Iterator[tuple[Expression, Habits, int]]:
    """What gives outputs [B,T,D], the habits that call for it, and D."""
    rows, length = inputs.ids.shape
    for picked, held, part in _parts(call, returned):
        found = _shape_of(part)
        if len(found) == 3 and found[:2] == (rows, length):
            yield picked, held, found[2]
        elif len(found) == 3 and found[:2] == (length, rows):
            yield _swapped(picked, 0), (*held, "puts time before the batch"), found[2]
        elif len(found) == 3 and found[::2] == (rows, length):
            yield _swapped(picked, 1), (*held, "puts time last"), found[1]


def _row_by_row(
    trial: Trial[Model], plain: Mend, inputs: ModelInputs
) -> Iterator[tuple[Mend, int]]:
    """A mend for each output [T,D] that the model gives for a bare row, and D."""
    subject = trial.subject
    given, extras = subject.CALLS["forward"].given, subject.extras["forward"].keys() - {"prefix"}

    def row_of(name: str) -> Expression:
        return Expression(f"{name}[i]", lambda names: names[name][names.get("i", 0)])

    def stacked(row: Expression) -> Expression:
        library = "torch" if (plain.arrays or subject.arrays) == "torch" else "numpy"

        def value(names: Mapping[str, Any]) -> Any:
            rows = [row.value({**names, "i": i}) for i in range(len(names[given[0]]))]
            return sys.modules[library].stack(rows)

        stack = f"{library.replace('numpy', 'np')}.stack"
        return Expression(f"{stack}([{row.source} for i in range(len({given[0]}))])", value)

    named = {name: row_of(name) for name in sorted(extras)}
    call = call_of(subject, "forward", *map(row_of, given), **named)
    first_row = plain._replace(wrapper=lambda_for(subject, "forward", call, with_defaults=False))
    for picked, held, part in _parts(call, _returned(first_row, trial, inputs)):
        found = _shape_of(part)
        if len(found) == 2 and found[0] == inputs.ids.shape[1]:
            wrapper = lambda_for(subject, "forward", stacked(picked), with_defaults=False)
            habits = (*plain.habits, "has no batch axis", *held)
            yield plain._replace(habits=habits, wrapper=wrapper), found[1]


def _has_batches(trial: Trial[Model], plain: Mend, by_row: Mend) -> bool:
    """Whether a batch of one gives what its row gives. Then more rows are the model's fault."""
    model = ModelCalls(by_row.applied(trial))
    inputs = model.inputs(model.small_case(5))
    for _, _, part in _parts(argument("returned"), _returned(plain, trial, inputs)):
        with suppress(Stop):
            outputs, row = as_array(part), model.raw(inputs)
            if np.shape(outputs) == row.shape and np.allclose(outputs, row, rtol=1e-3, atol=1e-5):
                return True
    return False


def generate_mends(trial: Trial[Model]) -> Iterator[Mend]:
    subject = trial.subject
    if not _always_repeats_its_prompt(trial):
        return
    has_source, call = isinstance(subject, EncoderDecoder), call_of(subject, "generate")
    what, source = ("start token", "1") if has_source else ("prompt", "ids.shape[1]")

    def new(names: Mapping[str, Any]) -> slice:
        return slice(1 if has_source else names["ids"].shape[1], None)

    for body in (
        Expression(f"{call.source}[:, {source}:]", lambda names: call.value(names)[:, new(names)]),
        Expression(
            f"[row[{source}:] for row in {call.source}]",
            lambda names: [row[new(names)] for row in call.value(names)],
        ),
    ):
        habit = f"returns the {what} before the new ids"
        yield Mend("generate", (habit,), lambda_for(subject, "generate", body))


def some_prompts(model: WritingCaller) -> list[ModelCase]:
    lengths = (length for length in (1, 2, 5) if length + 2 <= model.subject.max_length)
    return [model.small_case(length, draw=length) for length in lengths]


def _always_repeats_its_prompt(trial: Trial[Model]) -> bool:
    with suppress(Stop):
        model, too_long = WritingCaller(trial), False
        for prompts in map(model.prompts, some_prompts(model)):
            prompt, (row,) = prompts.ids[0].tolist(), model.generate(prompts, 2)
            if row[: len(prompt)] != prompt:
                return False
            too_long |= len(row) > max(len(prompt), 2)
        return too_long
    return False
