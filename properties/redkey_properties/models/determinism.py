"""A model is a function of its input alone."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding, Stop, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.frameworks.modules import (
    has_a_fast_path,
    in_eval_mode,
    torch_modules,
    without_the_fast_path,
)
from redkey_properties.models.harness import memos, noise
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import calling, model_cases, only_examples
from redkey_properties.models.harness.examples import wide_batches
from redkey_properties.models.harness.stepping import stepped
from redkey_properties.subjects.models import Model
from redkey_spec.claims import determinism
from redkey_spec.relations import Same
from redkey_spec.results import Verdict

afresh = calling(afresh=True, rounding=noise.between_calls)


def _stops_drifting(model: ModelCalls, case: ModelCase) -> bool:
    inputs = model.inputs(case)
    return noise.between_calls(model).explains(model.gap(*model.run_both(inputs, inputs)).max())


def _stops_in_eval_mode(evidence: tuple[ModelCaller, ModelCase], _: Any) -> bool:
    with in_eval_mode(torch_modules(evidence[0].subject.forward)):
        return _stops_drifting(*evidence)


def _stops_when_seeded(evidence: tuple[ModelCaller, ModelCase], _: Any) -> bool:
    return _stops_drifting(ModelCalls(evidence[0].trial, seeded=True, afresh=True), evidence[1])


DRIFTS = (
    Cause(
        "drift.training", "training mode. The drift stops after model.eval()", _stops_in_eval_mode
    ),
    Cause(
        "drift.random",
        "it draws random numbers: fixing the global generators stops the drift",
        _stops_when_seeded,
    ),
)


def _in_any_input(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    """It is no matter of the input alone, so no input is known to be clear of it."""
    return replace(failure, smallest=None)


def _of_a_drift(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    if failure.smallest:  # it shows every time
        failure = diagnose(failure, DRIFTS, (model, failure.smallest))
    return _in_any_input(model, case, failure)


def _name_rounding(model: ModelCaller, held: Finding) -> Finding:
    return (
        variant("rounding", f"Calls differ by up to {held.rounding:.0e}.")
        if held.rounding
        else held
    )


@holds(determinism.repeats, Model, if_broken=_of_a_drift, if_held=_name_rounding)
@given(
    model_cases(
        through=afresh,
        padded="also",
        prefixed="also",
        packed="also",
        weight=0.5,
        to_the_limit="if small",
    ),
    examples=[wide_batches],
)
def repeats(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    yield determinism.repeats(model.run, model.inputs(case))


FLOAT_MASK = Cause(
    "mask.float",
    "a mask of floats. In training torch adds it to the scores, but its fast path hides every key "
    "where it is not 0. Use a bool mask, or 0 and -inf",
    None,
)


def where_torch_has_two_paths(model: ModelCaller) -> list[ModelCase]:
    if not has_a_fast_path(model.subject.forward):
        return []
    case = model.small_case(6, rows=3)
    return [replace(case, padding=side) for side in ("none", *model.paddings)]


def _of_the_fast_path(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    return because(_in_any_input(model, case, failure), FLOAT_MASK)


@holds(determinism.repeats, Model, if_broken=_of_the_fast_path)
@given(
    only_examples(through=calling(afresh=True), padded="also"), examples=[where_torch_has_two_paths]
)
def on_either_path(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    """Every other claim sees only the fast path, so a leak in training would hide there."""
    inputs = model.inputs(case)
    with without_the_fast_path():
        in_training = model.run(inputs)
    yield determinism.as_in_training(model.run(inputs), in_training)


def _trust_its_answers(model: ModelCaller, held: Finding) -> Finding:
    """The claims that use them rest on this one, and so on its other properties too."""
    exact = model.trial.verdict(determinism.repeats) is Verdict.PASS and not held.rounding
    model.answers.trusted = exact
    return held


def _distrust_its_answers(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    model.answers.trusted = False
    return _in_any_input(model, case, failure)


@holds(determinism.no_trace, Model, if_broken=_in_any_input, if_held=_trust_its_answers)
@given(model_cases(through=afresh, padded="also", weight=0.8))
def no_trace(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    inputs, (first, first_outputs) = model.inputs(case), model.profile.first
    before, since = model.run(inputs), f"one of {case.rows} x {case.length} tokens"
    at_the_start = model.cleaned(model.narrow(first_outputs, "forward", first), first)
    yield determinism.no_trace(model.run, first, at_the_start, since)
    # What is remembered by shape is now replaced by that of other tokens and padding.
    model.run(model.inputs(replace(case, layout=case.layout + 1, tokens=None)))
    yield determinism.no_trace(model.run, inputs, before, "another input of the same shape")


def _of_a_memo(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    return because(_distrust_its_answers(model, case, failure), memos.BY_IDS)


@holds(determinism.no_trace, Model, if_broken=_of_a_memo)
@given(only_examples(through=calling(afresh=True), padded="also"), examples=[memos.a_padded_batch])
def no_memo_by_ids(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    if found := memos.met_unpadded(model, case, model.run):
        yield determinism.no_trace(model.run, *found, "one with the same ids and no padding")


def short_and_long(model: ModelCaller) -> list[ModelCase]:
    """Other shapes may be what leaves the trace. The long row has room for one more token."""
    short, long = model.small_case(3), model.small_case(model.budget.longest - 1, rows=2)
    return [short, long] if model.small and model.budget.affords(2, long.length) else [short]


@holds(determinism.no_trace, Model, if_broken=_distrust_its_answers)
@given(only_examples(through=afresh), examples=[short_and_long])
def no_trace_of_other_functions(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    watched, inputs = model.inputs(model.small_case(4)), model.inputs(case)
    before = model.run(watched)
    ids, keep = (
        (inputs.source, inputs.source_keep) if model.has_source else (inputs.ids, inputs.keep)
    )
    calls: dict[str, Callable[[], object]] = {
        "step": lambda: stepped(model, inputs, inputs.slots[1:][-1:].tolist(), whole_keep=True),
        "generate": lambda: model.call("generate", inputs, ids, 1, keep=keep),
        "encode": lambda: model.call("encode", inputs, ids, keep=keep),
        "loss": lambda: model.call("loss", inputs, ids, inputs.ids, keep=keep),
    }
    for name in filter(model.subject.extras.__contains__, calls):
        with suppress(Stop):  # what it raises or returns is for its own claims to judge
            calls[name]()
        yield determinism.no_trace(model.run, watched, before, f"a call of `{name}`")
