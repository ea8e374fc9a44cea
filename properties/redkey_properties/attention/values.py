"""The equation, on the inputs that hide each kind of fault."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from redkey_properties.attention.cases import (
    EXTREMES,
    FAR,
    PADDINGS,
    SLOPES,
    AttentionCase,
    longest,
)
from redkey_properties.attention.causes import with_capped_bias
from redkey_properties.attention.noise import (
    Departure,
    departure,
    departure_of_output,
    float32_noise,
)
from redkey_properties.attention.runner import AttentionRunner, attention_probe
from redkey_properties.attention.search import Search, Test, Vary
from redkey_properties.engine.findings import Finding, failed, variant
from redkey_properties.engine.registry import declared, named
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs
from redkey_spec.claims import attention
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats
from redkey_spec.relations import Same
from redkey_spec.results import Verdict

Rule = Callable[[Attention, AttentionInputs, Floats], Same]

_SHOWN = 6  # features of a vector
_NEARER = 16.0, 128.0  # scores whose exponentials just overflow float16, and float32
# Scores that outweigh the usual finite masks in turn. The last of each format leaves room for a
# product that is not yet scaled, and for the difference of two.
_FARTHER_IN_FLOAT16 = 20_000.0, 60_000.0
_FARTHER = 20_000.0, 2e5, 2e7, 2e10, 2e20, 2e31, 1e36
_BEYOND = 100  # times the cap, where a tanh that is made of exponentials overflows float32
_FEW_PAIRS = 300  # of a query and a key
_MANY = 256  # keys, whose weights may each be tiny and yet add up
_GROUPINGS = (4, 2), (6, 3), (3, 3), (6, 2), (8, 4)  # query heads, and how many share a key head


def failure(case: AttentionCase, same: Same, found: Departure, what: str = "") -> Finding:
    row, head, place = found.at
    vectors = {"expected": same.other[found.at], "measured": same.one[found.at]}
    return failed(
        f"On {case}, {what or 'the output of query'} {place} (row {row}, head {head}) {found}.",
        Rows({name: [f"{x:.6g}" for x in vector[:_SHOWN]] for name, vector in vectors.items()}),
    )


def with_features(
    subject: Attention, shape: AttentionCase, function: str = "attend"
) -> AttentionCase:
    """Groups and padding in some of the cases, where the subject takes them."""
    if subject.grouped and shape.seed % 3 == 0:
        shape = _grouped(shape)
    if subject.accepts(function, "keep") and shape.seed % 2:
        shape = replace(shape, padding=PADDINGS[shape.seed // 2 % len(PADDINGS)])
    return shape


def _grouped(shape: AttentionCase) -> AttentionCase:
    heads, group = _GROUPINGS[shape.seed % len(_GROUPINGS)]
    return replace(shape, rows=min(shape.rows, 2), heads=heads, group=group)


def _agrees(runner: AttentionRunner, rule: Rule) -> Test:
    def test(case: AttentionCase) -> Finding | None:
        inputs = runner.inputs(case)
        same = rule(runner.subject, inputs, runner.attend(inputs))
        found = departure_of_output(same, runner.subject, inputs)
        return found and failure(case, same, found)

    return test


def _check(trial: Trial[Attention], rule: Rule, vary: Vary, **options: Any) -> Finding:
    runner = AttentionRunner(trial)
    return Search(runner, _agrees(runner, rule), vary, **options).run()


@attention_probe(attention.normalised)
def normalised(trial: Trial[Attention]) -> Finding:
    runner = AttentionRunner(trial)

    def sums_to_one(case: AttentionCase) -> Finding | None:
        inputs = runner.inputs(case)
        common = inputs.value[:, :, :1]  # [B,H,1,W]
        outputs = runner.attend(replace(inputs, value=common.repeat(case.keys, axis=2)))
        same = attention.normalised(outputs, common)
        least_noise = float32_noise(runner.subject, inputs)
        found = departure(same, runner.subject.precision, least_noise, least_length=1)
        return found and failure(case, same, found).adding("All keys have one value.")

    return Search(runner, sums_to_one, lambda c: [replace(c, scores=SLOPES[c.seed % 3])]).run()


@attention_probe(attention.values)
def values(trial: Trial[Attention]) -> Finding:
    def slopes(shape: AttentionCase) -> list[AttentionCase]:
        is_cheap = shape.heads > 1 or shape.queries == 1
        return [replace(shape, scores=each) for each in (SLOPES if is_cheap else ["level"])]

    finding = _check(trial, attention.values, slopes, large=True)
    if finding.verdict.held and trial.subject.precision == "float64":
        return finding.adding("It was allowed float32's rounding.")
    return finding


@attention_probe(attention.softcap, needs=declared("softcap"))
def softcap(trial: Trial[Attention]) -> Finding:
    cap = trial.subject.softcap or 0

    def near_and_beyond(shape: AttentionCase) -> list[AttentionCase]:
        beyond = replace(shape, scores=EXTREMES[shape.seed % 4], size=max(FAR, _BEYOND * cap))
        return [beyond, replace(shape, size=cap / 2)]

    return _check(trial, attention.softcap, near_and_beyond)


def _is_grouped(subject: Attention) -> str:
    return "" if subject.grouped else "Declare grouped=True, if it takes fewer key heads."


@attention_probe(attention.groups, needs=_is_grouped)
def groups(trial: Trial[Attention]) -> Finding:
    return _check(trial, attention.groups, lambda shape: [_grouped(shape)])


@attention_probe(attention.padding, needs=named("attend", "keep"))
def padding(trial: Trial[Attention]) -> Finding:
    def paddings(shape: AttentionCase) -> list[AttentionCase]:
        shape = with_features(trial.subject, shape)
        other = PADDINGS[1 + shape.seed % 3]
        return [replace(shape, padding=each) for each in ("left", other)]

    return _check(trial, attention.padding, paddings)


@attention_probe(attention.bias, needs=named("attend", "bias"))
def bias(trial: Trial[Attention]) -> Finding:
    subject = trial.subject

    def biased(shape: AttentionCase) -> list[AttentionCase]:
        return [replace(with_features(subject, shape), bias=True)]

    def capped(subject: Attention, inputs: AttentionInputs, outputs: Floats) -> Same:
        return Same(outputs, with_capped_bias(subject, inputs))

    finding = _check(trial, attention.bias, biased)
    if finding.verdict is Verdict.FAIL and subject.softcap:
        other = _check(trial, capped, biased, explains=False)
        return variant("capped", other.message) if other.verdict.held else finding
    return finding


@attention_probe(attention.scale, needs=named("attend", "scale"))
def scale(trial: Trial[Attention]) -> Finding:
    def scaled(shape: AttentionCase) -> list[AttentionCase]:
        shape = with_features(trial.subject, shape)
        return [replace(shape, scale=0.37 if shape.seed % 4 else 1.7)]

    return _check(trial, attention.scale, scaled)


@attention_probe(attention.extremes)
def extremes(trial: Trial[Attention]) -> Finding:
    subject = trial.subject

    def of_size(shape: AttentionCase, size: float, count: int) -> list[AttentionCase]:
        kinds = (EXTREMES * 2)[shape.seed % 4 :][:count]
        return [replace(with_features(subject, shape), scores=k, size=size) for k in kinds]

    def far(shape: AttentionCase) -> list[AttentionCase]:
        sinks = [replace(shape, scores="sink")] * (shape.keys >= min(_MANY, longest(subject)))
        return of_size(shape, FAR, 4) + of_size(shape, _NEARER[shape.seed // 4 % 2], 1) + sinks

    def sparingly(shape: AttentionCase, size: float) -> list[AttentionCase]:
        """A size matters on any shape, so beyond the first the small shapes are enough."""
        if shape.queries * shape.keys <= _FEW_PAIRS:
            return of_size(shape, size, 2)
        return of_size(shape, size, 1) if size == _FARTHER[0] else []

    finding = _check(trial, attention.extremes, far)
    if not finding.verdict.held:
        return finding
    reached = FAR
    for size in _FARTHER_IN_FLOAT16 if subject.precision == "float16" else _FARTHER:
        farther = _check(trial, attention.extremes, partial(sparingly, size=size), explains=False)
        if farther.verdict is Verdict.FAIL:
            held = f"{finding.message} Scores were up to {reached:,.6g}."
            return variant("limited_range", f"{held} {farther.message}")
        if not farther.verdict.held:
            return farther
        reached = size
    return finding.adding(f"Scores were up to {reached:,.6g}, near the limit of the format.")
