"""What real steps of training do to the weights, and whether a checkpoint keeps that."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Caller, Index, through
from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed, skipped, variant
from redkey_properties.engine.noise import Gap, Noise, rms, size
from redkey_properties.engine.properties import Property, given, one_case
from redkey_properties.engine.registry import declared, holds
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.learner import Learner, Trainer
from redkey_properties.subjects.zeros import Zeros
from redkey_properties.training.derivative import has_a_gradient
from redkey_properties.training.harness.handing import CAUSES, Handed, sides
from redkey_properties.training.harness.of_a_learner import has_weights
from redkey_properties.training.harness.of_a_trainer import training_of
from redkey_properties.training.harness.pairs import PairsCaller
from redkey_properties.training.harness.steps_taken import Run, Step, distinct, run_of, sampled
from redkey_spec.claim import Claim
from redkey_spec.claims import step
from redkey_spec.inputs import Floats, Ids
from redkey_spec.precision import Precision
from redkey_spec.relations import Exact, Relation, Same
from redkey_spec.results import few

NOT_HELD = Cause("step.not_held", "no optimiser was given that", None)
NO_GRADIENT = Cause("step.cleared_early", "the gradients are cleared before the step", None)
# Kernels that add in any order change a step by less. A lost state changes it by far more.
_OF_A_STEP = 1e-2
_MANY_ENTRIES = 16  # fewer may all go one way by chance


class RunCaller(Caller[Any]):
    def __init__(self, trial: Trial[Any]) -> None:
        super().__init__(trial)
        self.training = training_of(trial)

    @property
    def run(self) -> Run:
        return run_of(self.training)

    @cached_property
    def precision(self) -> Precision:
        """In which gradients and weights are stored."""
        stored = map(self.training.weights.precision, self.training.weights.trainable)
        return max([self.training.declared_precision, *stored], key=lambda each: each.rounding)

    def noise(self, case: Any, relation: Relation) -> Noise:
        return Noise.stated(self.precision, max(self.precision.ceiling, _OF_A_STEP))


def _in_a_run(
    claim: Claim, needs: Callable[[Learner], str], **hooks: Any
) -> Callable[[Property], Property]:
    """Weights that start at zero stay so, since that is where real training starts."""

    def reason(subject: Any) -> str:
        return "" if isinstance(subject, Trainer) else declared("train")(subject) or needs(subject)

    return holds(claim, Learner, Trainer, needs=reason, zeros=lambda _: Zeros({}), **hooks)


class HandingCaller(RunCaller):
    @cached_property
    def steps(self) -> list[Step]:
        return [each for each in self.run.steps if each.given]

    def gap(self, one: Floats, other: Floats) -> Floats:
        return Gap(size=float(np.median(rms(one))))(one, other)

    def noise(self, case: Any, relation: Relation | None = None) -> Noise:
        return Noise.stated(self.precision, self.precision.floor)

    def place(self, case: int, relation: Relation, at: Index) -> str:
        return list(self.steps[case].given)[at[0]]


def each_step(caller: HandingCaller) -> range:
    if caller.steps:
        return range(len(caller.steps))
    if not caller.training.in_torch:
        raise Stop(skipped("Let `train` return the gradients that it gave the optimiser."))
    raise Stop(inconclusive(f"No optimiser was seen to be given a gradient: see {step.moves.id}."))


def _of_another_gradient(caller: HandingCaller, case: int, failure: Finding) -> Finding:
    handed = Handed(caller.steps, caller.noise(case).bound)
    if found := handed.variant():
        return variant(found[0], f"In {len(caller.steps)} steps it was their own, {found[1]}.")
    return diagnose(failure, CAUSES, handed)


@_in_a_run(
    step.gradient,
    has_a_gradient,
    if_broken=_of_another_gradient,
    if_held=lambda caller, _: passed(f"Held in {len(caller.steps)} steps on two batches."),
)
@given(through(HandingCaller), examples=[each_step])
def gradient(caller: HandingCaller, case: int) -> Iterator[Same]:
    yield step.gradient(*sides(caller.steps[case]), case + 1)


class MovesCaller(RunCaller):
    @cached_property
    def pulls(self) -> dict[str, Floats]:
        """Some entries of each weight's largest gradient, if it had one."""
        passes = [each for taken in self.run.steps for each in taken.passes]
        names = {name for each in passes for name in each}
        pulls = {n: np.max([abs(p[n]) for p in passes if n in p], axis=0) for n in names}
        return {name: pulls[name] for name in self.run.moves if pulls.get(name, np.zeros(1)).any()}

    @cached_property
    def moved(self) -> list[str]:
        return [name for name, distance in self.run.moves.items() if distance]

    @cached_property
    def unmoved(self) -> list[str]:
        return [name for name in self.pulls if name not in self.moved]

    @cached_property
    def stuck(self) -> list[str]:
        """Those that would have moved by more than rounding, at the others' slowest rate."""
        weights, run = self.training.weights, self.run
        rates = [
            run.moves[name] / np.prod(weights.all[name].shape) ** 0.5 / size(self.pulls[name])
            for name in self.moved
            if name in self.pulls
        ]
        rate = min(rates, default=np.inf) / max(len(run.steps), 1)

        def would_move(name: str) -> bool:
            lost = 8 * weights.precision(name).rounding * abs(sampled(weights.all[name]))
            is_left_out = bool(run.held) and name not in run.held
            return is_left_out or bool((rate * self.pulls[name] > lost).any())

        return list(filter(would_move, self.unmoved))

    @property
    def frozen_but_moved(self) -> list[str]:
        """Of NumPy's weights, those are frozen for which `accumulate` returns nothing."""
        trained = {name for taken in self.run.steps for each in taken.passes for name in each}
        if self.training.in_torch:
            return self.run.frozen_but_moved
        return [name for name in self.moved if name not in trained]


def _of_stuck_weights(caller: MovesCaller, case: None, failure: Finding) -> Finding:
    run = caller.run
    if run.held and caller.stuck and run.held.isdisjoint(caller.stuck):
        return because(failure, NOT_HELD)
    is_cleared = run.held and caller.pulls and not any(each.given for each in run.steps)
    return because(failure, NO_GRADIENT) if is_cleared else failure


def _say_what_stayed(caller: MovesCaller, held: Finding) -> Finding:
    frozen = len(caller.training.weights.all) - len(caller.run.moves)
    message = f"{len(caller.moved):,} weights moved, and none of {frozen:,} frozen ones."
    weights = caller.training.weights
    if lost := [name for name in caller.unmoved if weights.precision(name).coarse]:
        return variant("lost_in_rounding", f"{message} Rounding undid the steps of {few(lost)}.")
    idle = [name for name in caller.run.moves if name not in (*caller.pulls, *caller.moved)]
    return passed(f"{message} No gradient reached {few(idle)}." if idle else message)


@_in_a_run(step.moves, has_a_gradient, if_broken=_of_stuck_weights, if_held=_say_what_stayed)
@given(through(MovesCaller), examples=[one_case])
def moves(caller: MovesCaller, case: None) -> Iterator[Exact]:
    yield from step.moves(caller.moved, caller.stuck, caller.frozen_but_moved, caller.run.calls)
    yield step.once([*dict.fromkeys(name for each in caller.run.steps for name in each.repeated)])


def _say_how_far(caller: RunCaller, held: Finding) -> Finding:
    before, after = caller.run.losses
    return passed(f"It went from {before:.7g} to {after:.7g} in {caller.run.calls} steps.")


def _has_weights(learner: Learner) -> str:
    return "" if has_weights(learner) else has_a_gradient(learner)


def _climbs(run: Run, name: str, entries: Ids) -> bool:
    """Its entries mostly move uphill, and neither momentum nor decay explains that."""
    path = np.array([each[name] for each in run.path])  # [K+1,S]
    slopes = np.array([each.get(name, 0 * path[0]) for each in run.gradients])  # [K,S]
    path, slopes = path[:, entries], slopes[:, entries]
    moves = np.diff(path, axis=0)  # [K,S]
    rises = slopes * moves
    if rises.any(axis=0).sum() < _MANY_ENTRIES or (rises > 0).sum() <= 2 * (rises < 0).sum():
        return False
    # Where decay and the move before both point downhill, nothing carries an entry uphill.
    is_clear = (slopes[1:] * path[1:-1] > 0) & (slopes[1:] * moves[:-1] <= 0)
    return bool((rises[1:][is_clear] > 0).sum() > is_clear.sum() / 10)


@_in_a_run(step.descends, _has_weights, if_held=_say_how_far)
@given(through(RunCaller), examples=[one_case])
def descends(caller: RunCaller, case: None) -> Iterator[Exact]:
    (before, after), (plain_before, plain_after) = caller.run.losses, caller.run.plain_losses
    if np.isnan(before):
        raise Stop(skipped("Give the subject `loss=`, or let `forward` return logits."))
    yield step.descends(before, after, caller.run.calls)
    if plain_before and plain_after:
        what, rise = plain_before[0], plain_after[1] - plain_before[1]
        yield step.towards_its_labels(before - after, rise, what)
    if len((run := caller.run).gradients) > 1:
        weights = caller.training.weights.trainable
        yield step.downhill([n for n, each in weights.items() if _climbs(run, n, distinct(each))])


def _say_if_pairs_showed(caller: PairsCaller, held: Finding) -> Finding:
    if caller.changes:
        return passed("Each reply is held against its own partner.")
    return passed("Which replies are paired does not show in the loss.")


@holds(
    step.descends,
    Trainer,
    needs=lambda trainer: "" if trainer.has_pairs and not trainer.sorts_pairs else "No pairs.",
    if_held=_say_if_pairs_showed,
)
@given(through(PairsCaller), examples=[one_case])
def own_partners(caller: PairsCaller, case: None) -> Iterator[Same]:
    if caller.changes:
        yield step.own_partners(*caller.changes)


def _outputs(caller: RunCaller, count: int) -> list[Floats]:
    """The first so many of a run's."""
    run = caller.run
    if len(run.outputs) < count:
        raise run.resuming or Stop(inconclusive("Too few steps moved a weight for it to be saved."))
    return run.outputs[:count]


def _saves(learner: Learner) -> str:
    return declared("save", "load")(learner) or _has_weights(learner)


def _not_loaded(run: Run) -> list[str]:
    """If loading wrote to no weight, it may have made new ones, which only the outputs show."""
    initial, (saved, before, loaded) = run.path[0], run.checkpoint
    if all(np.array_equal(before[name], loaded[name]) for name in saved):
        return []
    return [
        name
        for name, due in saved.items()
        if size(loaded[name] - due) > _OF_A_STEP * size(due - initial[name])
    ]


@_in_a_run(step.reloads, _saves, if_held=lambda *_: passed("Held for a checkpoint after 2 steps."))
@given(through(RunCaller), examples=[one_case])
def reloads(caller: RunCaller, case: None) -> Iterator[Relation]:
    initial, saved, _, loaded = _outputs(caller, 4)
    yield step.every_weight(_not_loaded(caller.run))
    yield step.reloads(initial, saved, loaded)


def _of_a_lost_state(caller: RunCaller, case: None, failure: Finding) -> Finding:
    return failure.plus(note="A checkpoint needs the optimiser's state and the schedule's too.")


@_in_a_run(
    step.resumes,
    _saves,
    if_broken=_of_a_lost_state,
    if_held=lambda *_: passed("Held for 2 steps after the checkpoint."),
)
@given(through(RunCaller), examples=[one_case])
def resumes(caller: RunCaller, case: None) -> Iterator[Same]:
    _, saved, unbroken, _, resumed = _outputs(caller, 5)
    yield step.resumes(saved, unbroken, resumed)
