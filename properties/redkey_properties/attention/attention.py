"""An attention function: who reads whom, and then its equation, on inputs that hide its faults.

Each claim gets the same shapes, and names the ways in which it tries them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from redkey_properties.attention.harness.backward import BackwardCaller
from redkey_properties.attention.harness.caller import AttentionCaller, CommonValueCaller
from redkey_properties.attention.harness.case import (
    EXTREMES,
    FAR,
    PADDINGS,
    SLOPES,
    AttentionCase,
    longest,
)
from redkey_properties.attention.harness.cases import (
    AttentionCases,
    attention_cases,
    grouped,
    with_features,
    with_some_sinks,
)
from redkey_properties.attention.harness.explain import if_random, of_the_outputs, of_the_sum
from redkey_properties.attention.harness.grids import GridCaller, WindowCases, one_head
from redkey_properties.engine.findings import Finding, Inapplicable, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds, named
from redkey_properties.engine.search import Search
from redkey_properties.floats.caller import may_not_overwrite
from redkey_properties.subjects.attention import Attention
from redkey_spec.claims import attention
from redkey_spec.relations import Exact, Same
from redkey_spec.results import Verdict

_LOUD = 200  # times as large are the other heads' queries, which would win a shared maximum
_NEARER = 16.0, 128.0  # scores whose exponentials just overflow float16, and float32
# Scores that outweigh the usual finite masks in turn. The last of each format leaves room for a
# product that is not yet scaled, and for the difference of two.
_FARTHER_IN_FLOAT16 = 20_000.0, 60_000.0
_FARTHER = 20_000.0, 2e5, 2e7, 2e10, 2e20, 2e31, 1e36
_BEYOND = 100  # times the cap, where a tanh that is made of exponentials overflows float32
_FEW_PAIRS = 300  # of a query and a key
_MANY = 256  # keys, whose weights may each be tiny and yet add up


@holds(attention.output, Attention)
@given(AttentionCases)
def output(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Exact]:
    inputs = kernel.inputs(case)
    yield attention.output(kernel.returned(inputs), inputs)


def with_every_array(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    """Whatever writes to an input does so on the small shapes too."""
    case = with_some_sinks(kernel.subject, shape)
    has_a_bias = kernel.subject.accepts("attend", "bias") and shape.seed % 3 > 0
    return [replace(case, bias=has_a_bias)] if shape.queries * shape.keys <= _FEW_PAIRS else []


@holds(attention.untouched, Attention, needs=may_not_overwrite)
@given(attention_cases(with_every_array))
def untouched(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Exact]:
    kernel.attend(kernel.inputs(case))
    yield attention.untouched(kernel.overwritten(), str(case))


def several_heads(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    return [shape] if shape.rows * shape.heads > 1 else []


@holds(attention.alone, Attention, if_broken=if_random)
@given(attention_cases(several_heads))
def alone(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    others = kernel.inputs(replace(case, size=_LOUD, seed=case.seed + 1))
    for axis, index in zip(("rows", "heads"), np.indices((case.rows, case.heads)), strict=True):
        if index.any():
            own = (index + case.seed) % 2 == 0
            yield attention.alone(kernel.attend, kernel.inputs(case), others, own, axis)


def inside_the_window(kernel: GridCaller, shape: AttentionCase) -> list[AttentionCase]:
    is_inside = max(shape.queries, shape.keys) < (kernel.subject.window or np.inf)
    return one_head(kernel, shape) if is_inside else []


def _show_a_grid(kernel: GridCaller, held: Finding) -> Finding:
    shapes = [(4, 4), (5, 2)] if kernel.subject.causal else [(5, 2), (4, 4)]
    inside = (shape for shape in shapes if max(shape) < (kernel.subject.window or np.inf))
    return kernel.with_worked_example(held, *inside)


@holds(attention.reads, Attention, if_broken=of_the_outputs, if_held=_show_a_grid)
@given(attention_cases(inside_the_window, large=True, through=GridCaller))
def reads(kernel: GridCaller, case: AttentionCase) -> Iterator[Exact]:
    yield from attention.reads(kernel.subject, *kernel.measure(case))


def _has_a_window(subject: Attention) -> str:
    if subject.window and subject.window >= longest(subject):
        return Inapplicable("The window is no shorter than max_length, so it hides nothing.")
    return declared("window")(subject)


@holds(
    attention.window,
    Attention,
    needs=_has_a_window,
    if_broken=of_the_outputs,
    if_held=lambda kernel, held: kernel.with_worked_example(held, (9, 9)),
)
@given(WindowCases)
def window(kernel: GridCaller, case: AttentionCase) -> Iterator[Exact]:
    yield from attention.window(kernel.subject, *kernel.measure(case))


def one_slope(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    return [replace(shape, scores=SLOPES[shape.seed % 3])]


@holds(attention.normalised, Attention, if_broken=of_the_sum)
@given(attention_cases(one_slope, through=CommonValueCaller))
def normalised(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.normalised(kernel.attend, kernel.inputs(case))


def every_slope(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    is_cheap = shape.heads > 1 or shape.queries == 1
    return [replace(shape, scores=slope) for slope in (SLOPES if is_cheap else ["level"])]


def _say_what_was_allowed(kernel: AttentionCaller, held: Finding) -> Finding:
    is_finer = kernel.subject.precision == "float64"
    return held.adding("It was allowed float32's rounding.") if is_finer else held


@holds(attention.values, Attention, if_broken=of_the_outputs, if_held=_say_what_was_allowed)
@given(attention_cases(every_slope, large=True))
def values(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.values(kernel.attend, kernel.subject, kernel.inputs(case))


def beyond_and_near_the_cap(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    cap = kernel.subject.softcap or 0
    beyond = replace(shape, scores=EXTREMES[shape.seed % 4], size=max(FAR, _BEYOND * cap))
    return [beyond, replace(shape, size=cap / 2)]


@holds(attention.softcap, Attention, needs=declared("softcap"), if_broken=of_the_outputs)
@given(attention_cases(beyond_and_near_the_cap))
def softcap(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.softcap(kernel.attend, kernel.subject, kernel.inputs(case))


def _is_grouped(subject: Attention) -> str:
    return "" if subject.grouped else "Declare grouped=True, if it takes fewer key heads."


@holds(attention.groups, Attention, needs=_is_grouped, if_broken=of_the_outputs)
@given(attention_cases(lambda kernel, shape: [grouped(shape)]))
def groups(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.groups(kernel.attend, kernel.subject, kernel.inputs(case))


def two_paddings(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    case = with_features(kernel.subject, shape)
    return [replace(case, padding=side) for side in ("left", PADDINGS[1 + shape.seed % 3])]


@holds(attention.padding, Attention, needs=named("attend", "keep"), if_broken=of_the_outputs)
@given(attention_cases(two_paddings))
def padding(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.padding(kernel.attend, kernel.subject, kernel.inputs(case))


def with_sinks(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    case = replace(with_features(kernel.subject, shape), sinks=True)
    cases = [replace(case, scores=SLOPES[shape.seed // 3 % 3])]
    if (cap := kernel.subject.softcap) and shape.seed % 5 == 0:  # which would show on such a sink
        cases.append(replace(case, scores="tied", size=cap))
    return cases


@holds(attention.sinks, Attention, needs=named("attend", "sinks"), if_broken=of_the_outputs)
@given(attention_cases(with_sinks))
def sinks(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.sinks(kernel.attend, kernel.subject, kernel.inputs(case))


def with_a_bias(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    return [replace(with_some_sinks(kernel.subject, shape), bias=True)]


@given(attention_cases(with_a_bias))
def bias_under_the_cap(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.bias_under_the_cap(kernel.attend, kernel.subject, kernel.inputs(case))


def _unless_under_the_cap(
    kernel: AttentionCaller, case: AttentionCase, failure: Finding
) -> Finding:
    other = Search(bias_under_the_cap, kernel.trial).run() if kernel.subject.softcap else failure
    if other.verdict.held:
        return variant("capped", other.message)
    return of_the_outputs(kernel, case, failure)


@holds(attention.bias, Attention, needs=named("attend", "bias"), if_broken=_unless_under_the_cap)
@given(attention_cases(with_a_bias))
def bias(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.bias(kernel.attend, kernel.subject, kernel.inputs(case))


def with_a_scale(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    return [replace(with_some_sinks(kernel.subject, shape), scale=0.37 if shape.seed % 4 else 1.7)]


@holds(attention.scale, Attention, needs=named("attend", "scale"), if_broken=of_the_outputs)
@given(attention_cases(with_a_scale))
def scale(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.scale(kernel.attend, kernel.subject, kernel.inputs(case))


def _of_size(
    subject: Attention, shape: AttentionCase, size: float, count: int
) -> list[AttentionCase]:
    kinds = (EXTREMES * 2)[shape.seed % 4 :][:count]
    return [replace(with_features(subject, shape), scores=kind, size=size) for kind in kinds]


def far_scores(kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    subject, nearer = kernel.subject, _NEARER[shape.seed // 4 % 2]
    cases = _of_size(subject, shape, FAR, 4) + _of_size(subject, shape, nearer, 1)
    if subject.accepts("attend", "sinks"):
        cases += [replace(case, sinks=True) for case in (cases[0], cases[-1])]
    return cases + [replace(shape, scores="peak")] * (shape.keys >= min(_MANY, longest(subject)))


def farther(size: float, kernel: AttentionCaller, shape: AttentionCase) -> list[AttentionCase]:
    """A size matters on any shape, so beyond the first the small shapes are enough."""
    count = 2 if shape.queries * shape.keys <= _FEW_PAIRS else int(size == _FARTHER[0])
    return _of_size(kernel.subject, shape, size, count)


def _as_far_as_it_holds(kernel: AttentionCaller, held: Finding) -> Finding:
    reached = FAR
    for size in _FARTHER_IN_FLOAT16 if kernel.subject.precision == "float16" else _FARTHER:
        cases = attention_cases(partial(farther, size))
        found = Search(replace(extremes, cases=cases), kernel.trial).run()
        if found.verdict is Verdict.FAIL:
            so_far = f"{held.message} Scores were up to {reached:,.6g}."
            return variant("limited_range", f"{so_far} {found.message}")
        if not found.verdict.held:
            return found
        reached = size
    return held.adding(f"Scores were up to {reached:,.6g}, near the limit of the format.")


@holds(attention.extremes, Attention, if_broken=of_the_outputs, if_held=_as_far_as_it_holds)
@given(attention_cases(far_scores))
def extremes(kernel: AttentionCaller, case: AttentionCase) -> Iterator[Same]:
    yield attention.extremes(kernel.attend, kernel.subject, kernel.inputs(case))


def _has_gradients(subject: Attention) -> str:
    advice = "Declare gradients=True for a torch or JAX function, or give `backward=`."
    return "" if subject.gradients or subject.backward else advice


def with_everything(kernel: BackwardCaller, shape: AttentionCase) -> list[AttentionCase]:
    subject, takes = kernel.subject, kernel.subject.extras["backward"]
    # The derivatives are those of a bias that is added after the cap.
    takes_bias = "bias" in takes and kernel.trial.verdict(attention.bias) is not Verdict.VARIANT
    case = with_some_sinks(subject, shape, "backward")
    scale = 0.7 if "scale" in takes and shape.seed % 4 == 1 else None
    slope, bias = SLOPES[shape.seed // 3 % 3], takes_bias and shape.seed % 5 < 2
    cases = [replace(case, scores=slope, bias=bias, scale=scale)]
    if subject.softcap and shape.seed % 5 == 0:  # on ordinary scores the cap's slope is near 1
        cases.append(replace(case, scores="tied", size=subject.softcap))
    return cases


def _say_if_sinks_were_left_out(kernel: BackwardCaller, held: Finding) -> Finding:
    if kernel.gives_sinks or not kernel.subject.accepts("attend", "sinks"):
        return held
    return replace(held, coverage="`backward` gives no gradient for the sinks.")


@holds(
    attention.gradients,
    Attention,
    needs=_has_gradients,
    if_broken=if_random,
    if_held=_say_if_sinks_were_left_out,
)
@given(attention_cases(with_everything, through=BackwardCaller))
def gradients(kernel: BackwardCaller, case: AttentionCase) -> Iterator[Exact | Same]:
    inputs, of_output = kernel.inputs(case), kernel.of_output(case)
    has_sinks = kernel.subject.accepts("backward", "sinks")
    yield from attention.gradients(kernel.backward, kernel.subject, inputs, of_output, has_sinks)
