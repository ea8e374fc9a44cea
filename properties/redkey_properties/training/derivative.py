"""A gradient is the derivative of its loss, and is its original's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.noise import size
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import has_an_original, holds
from redkey_properties.subjects.learner import Learner, Trainer
from redkey_properties.subjects.zeros import Zeros
from redkey_properties.training.harness.of_a_learner import has_weights, routes_of
from redkey_properties.training.harness.originals import PairCaller
from redkey_properties.training.harness.slopes import Slopes, slopes
from redkey_properties.training.harness.weight_cases import (
    WeightCaller,
    WeightCase,
    WeightCases,
    explained,
)
from redkey_spec.claims import gradients
from redkey_spec.relations import Same
from redkey_spec.results import few

_ANOTHER_LOSS = 0.5  # smoothing or a penalty changes a gradient by less than this


def has_a_gradient(subject: Any) -> str:
    if isinstance(subject, Trainer):
        return ""
    if not has_weights(subject):
        return "Its weights were not found. Give the model `parameters=`, as NumPy arrays."
    return "" if routes_of(subject) else "Give the subject `accumulate=`."


def _slopes(caller: WeightCaller, case: WeightCase, directions: int = 0) -> Slopes:
    directions = directions or 1 + caller.training.small
    return slopes(caller.gradient(case), case.names, directions, caller.trial.seed + case.draw)


def _unless_the_loss_is_another(
    caller: WeightCaller, case: WeightCase, failure: Finding
) -> Finding:
    """Where the loss is not known, it was taken to be the cross-entropy."""
    is_known = caller.training.in_torch or caller.subject.loss or not failure.relation.other.any()
    if is_known or not isinstance(failure.relation, Same):
        return failure
    nearest = case._replace(names=caller.names(case.route)[:1])
    right, given, rounding = _slopes(caller, nearest, directions=8)
    if not 4 * rounding < size(given - right) < _ANOTHER_LOSS:
        return failure
    if explained(failure, nearest, right, given).causes:
        return failure
    return inconclusive(
        f"From the loss on, the gradient is {size(given - right):.1%} off that of the "
        "cross-entropy. If your loss is another, give it as `loss=`. If not, this is a fault."
    )


def _of_other_slopes(caller: WeightCaller, case: WeightCase, failure: Finding) -> Finding:
    if not isinstance(failure.relation, Same):
        return failure
    return explained(failure, case, *_slopes(caller, case, directions=4)[:2])


@holds(
    gradients.derivative,
    Learner,
    Trainer,
    needs=has_a_gradient,
    unless=_unless_the_loss_is_another,
    if_broken=_of_other_slopes,
)
@given(WeightCases)
def derivative(caller: WeightCaller, case: WeightCase) -> Iterator[Same]:
    yield gradients.derivative(*_slopes(caller, case))


def _both_have_gradients(learner: Learner) -> str:
    if reason := has_an_original(learner) or has_a_gradient(learner):
        return reason
    return "The original has no gradients." if has_a_gradient(learner.against) else ""


def _zeros_of_both(learner: Learner) -> Zeros:
    ours, theirs = Zeros.of(learner), Zeros.of(learner.against)
    return Zeros({**ours.weights, **{f"{name}'": each for name, each in theirs.weights.items()}})


def _of_another_gradient(pair: PairCaller, case: WeightCase, failure: Finding) -> Finding:
    is_compared = isinstance(failure.relation, Same)
    return explained(failure, case, *pair.both(case)[:2]) if is_compared else failure


def _say_what_is_unmatched(pair: PairCaller, held: Finding) -> Finding:
    if left := [name for name in pair.training.weights.trainable if name not in pair.counterparts]:
        return replace(held, coverage=f"The original has no weight with the values of {few(left)}.")
    return held


@holds(
    gradients.original,
    Learner,
    needs=_both_have_gradients,
    zeros=_zeros_of_both,
    if_broken=_of_another_gradient,
    if_held=_say_what_is_unmatched,
)
@given(partial(WeightCases, caller=PairCaller))
def original(pair: PairCaller, case: WeightCase) -> Iterator[Same]:
    yield gradients.original(*pair.both(case))
