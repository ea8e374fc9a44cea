"""One run of real steps, and all that was seen of it. The claims about the step share it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.backward import (
    after_each_step,
    around_backward,
    before_each_step,
    held_by,
    on_each_gradient,
)
from redkey_properties.training.harness.of_a_learner import LearnerTraining
from redkey_properties.training.harness.of_a_trainer import training_of
from redkey_properties.training.harness.slopes import arithmetic_of, norm
from redkey_properties.training.harness.training import Steps, Training
from redkey_spec.inputs import Floats, Ids

_SAMPLED = 257  # entries of each weight. It is prime, so that they are in many columns.
_STEPS = 4  # momentum and a schedule act only from the second on, also after resuming
_MOST_CALLS = 64  # a rate may warm up, and gradients accumulate

Samples = dict[str, Floats]


def _places(entries: int) -> Ids:
    return np.linspace(0, entries - 1, _SAMPLED).astype(int)


def distinct(array: Any) -> Ids:
    """Which of its samples to count, since a small array's repeat."""
    return np.unique(_places(int(np.prod(array.shape))), return_index=True)[1]


def sampled(array: Any) -> Floats:
    flat = array.reshape(-1)
    places = _places(len(flat))
    return frameworks.to_numpy(flat[frameworks.beside(places, flat)]).astype(float)


@dataclass
class Step:
    """From one batch's backward pass, or several micro-batches', to the optimiser."""

    passes: list[Samples] = field(default_factory=list)  # the gradients, as they were computed
    given: Samples = field(default_factory=dict)  # and as the optimiser found them
    norms: dict[str, float] = field(default_factory=dict)  # of all whole gradients then
    tokens: int = 0  # that were scored, if that is known
    used: set[str] = field(default_factory=set)  # the weights that an optimiser has stepped
    repeated: list[str] = field(default_factory=list)  # those stepped again, on the same gradient

    def fresh(self, name: str) -> Floats:
        return sum((each[name] for each in self.passes if name in each), np.zeros(_SAMPLED))

    def hand(self, name: str, gradient: Any, is_held: bool = True) -> None:
        if is_held:
            self.given[name] = sampled(gradient)
        self.norms[name] = float((frameworks.widened(gradient) ** 2).sum()) ** 0.5


class Onlooker:
    """Sees the gradients of each step. A step ends with the first backward pass after it."""

    def __init__(self, training: Training) -> None:
        self._weights = training.weights.trainable
        self.steps = [Step()]
        self.held: set[str] = set()  # by any of torch's optimisers
        self._left = Step()  # in the weights' `grad`, by the last backward pass

    @property
    def open_step(self) -> Step:
        if self.steps[-1].given:
            self.steps.append(Step())
        return self.steps[-1]

    @contextmanager
    def watching_torch(self) -> Iterator[None]:
        def backward(loss: float | None, run: Callable[[], Any]) -> Any:
            self.open_step.passes.append({})
            returned = run()
            self._left = Step()
            for name, weight in self._weights.items() if not self.held else ():
                if weight.grad is not None:
                    self._left.hand(name, weight.grad.to_dense())
            return returned

        def add(name: str, gradient: Any) -> None:
            latest = self.steps[-1].passes[-1]
            latest[name] = latest.get(name, 0) + sampled(gradient)

        def step(optimiser: Any) -> None:
            own, latest = set(map(id, held_by(optimiser))), self.steps[-1]
            for name, weight in self._weights.items():
                if id(weight) in own:
                    self.held.add(name)
                if weight.grad is not None and latest.passes and name not in latest.given:
                    latest.hand(name, weight.grad.to_dense(), is_held=id(weight) in own)
                elif id(weight) in own and name in latest.used and weight.grad is not None:
                    again = sampled(weight.grad.to_dense())
                    if again.any() and np.array_equal(again, latest.given[name]):
                        latest.repeated.append(name)

        def stepped(optimiser: Any) -> None:
            """Only now, since a wrapper's step begins before that of the optimiser in it."""
            own, latest = set(map(id, held_by(optimiser))), self.steps[-1]
            latest.used |= {name for name in latest.given if id(self._weights[name]) in own}

        with (
            around_backward(backward),
            on_each_gradient(self._weights, add),
            before_each_step(step),
            after_each_step(stepped),
        ):
            yield

    def weights_moved(self) -> None:
        """Without an optimiser of torch's, that is how a step shows."""
        if not self.held and not self.steps[-1].given:
            self.steps[-1].given, self.steps[-1].norms = self._left.given, self._left.norms


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    held: set[str] = field(default_factory=set)
    calls: int = 0
    moves: dict[str, float] = field(default_factory=dict)  # how far each weight went
    frozen_but_moved: list[str] = field(default_factory=list)
    # The weights at first and after each step that moved them, and the gradients of those steps.
    path: list[Samples] = field(default_factory=list)
    gradients: list[Samples] = field(default_factory=list)
    # The weights when they were saved, and just before and after they were loaded.
    checkpoint: list[Samples] = field(default_factory=list)
    # Before and after. The plain loss comes with its name.
    losses: list[float] = field(default_factory=list)
    plain_losses: list[tuple[str, float] | None] = field(default_factory=list)
    # When it began, was saved and ended; and when it was loaded and ended once more.
    outputs: list[Floats] = field(default_factory=list)
    resuming: Stop | None = None  # what ended that early


def run_of(training: Training) -> Run:
    return training.trial.cached(_run)


def _run(trial: Trial[Any]) -> Run:
    with TemporaryDirectory() as folder:
        return _Runner(training_of(trial), folder).run()


class _Runner:
    def __init__(self, training: Training, folder: str) -> None:
        self.training, self.folder, self.record = training, folder, Run()
        self.batches = [training.batch(draw) for draw in range(2)]
        self.route = "train" if isinstance(training, LearnerTraining) else training.routes[0]
        self.arithmetic = arithmetic_of(training, self.route)
        self.onlooker = Onlooker(training)
        self.saved_after = self.moved = 0
        self.record.path.append(self._sampled_weights())

    def run(self) -> Run:
        training, record = self.training, self.record
        with ExitStack() as trained:
            backup = trained.enter_context(training.leaving_no_trace())
            self._measure()
            with self.onlooker.watching_torch() if training.in_torch else ExitStack():
                training.take(Steps(self.batches, self._after, self.folder, self._saves))
            self._measure()
            for name, weight in training.weights.all.items():
                if name in training.weights.trainable:
                    change = frameworks.to_numpy(weight - backup.before(weight))
                    record.moves[name] = norm(change)
                elif backup.has_moved(weight):
                    record.frozen_but_moved.append(name)
            record.steps = [step for step in self.onlooker.steps if step.given or step.passes]
            record.held = self.onlooker.held
            if not isinstance(training, LearnerTraining):  # it resumes as a new process would
                trained.close()
                trained.enter_context(training.leaving_no_trace())
            if self.saved_after:
                self._resume()
        return record

    def _measure(self) -> None:
        training = self.training
        with training.kept(), training.computing(self.arithmetic.in_float64):
            losses = [
                training.loss(self.route, each, self.arithmetic.passes) for each in self.batches
            ]
            plain = [training.plain_loss(each) for each in self.batches]
        self.record.losses.append(float(np.mean(losses)))
        self.record.plain_losses.append(
            plain[0] and (plain[0][0], float(np.mean([each[1] for each in plain if each])))
        )
        self._look()

    def _look(self) -> None:
        if self.training.can_save:
            with self.training.computing(self.arithmetic.in_float64):
                self.record.outputs.append(self.training.outputs(self.batches[0]))

    def _sampled_weights(self) -> Samples:
        return {name: sampled(weight) for name, weight in self.training.weights.trainable.items()}

    def _after(self, taken: int) -> bool:
        training, self.record.calls = self.training, taken
        if taken and isinstance(training, LearnerTraining):
            self._follow(training, self.batches[(taken - 1) % len(self.batches)])
        before, now = self.record.path[-1], self._sampled_weights()
        if not all(np.array_equal(before[name], now[name]) for name in now):
            self.moved += 1
            self.onlooker.weights_moved()
            self.record.path.append(now)
            self.record.gradients.append(self.onlooker.steps[-1].given)
        if not training.in_torch and training.routes:
            self._next = training.backward("accumulate", self.batches[taken % len(self.batches)])
        return self.moved == _STEPS or taken == (_MOST_CALLS if training.small else 4 * _STEPS)

    def _follow(self, training: LearnerTraining, batch: Any) -> None:
        """NumPy's gradients are seen only as its functions return them."""
        if not training.in_torch and training.routes:
            step = self.onlooker.open_step
            step.passes.append({name: sampled(g) for name, g in self._next.by_weight.items()})
            for name, gradient in training.weights.named_in(training.returned).items():
                if name in step.passes[-1]:  # any other is frozen
                    step.hand(name, gradient)
        self.onlooker.steps[-1].tokens += int(batch.scored.sum())

    def _saves(self, taken: int) -> bool:
        if self.training.can_save and self.moved == _STEPS // 2 and not self.saved_after:
            self.saved_after = taken
            self.record.checkpoint.append(self._sampled_weights())
            self._look()
            return True
        return False

    def _resume(self) -> None:
        def after(taken: int) -> bool:
            if taken == self.saved_after:
                self.record.checkpoint.append(self._sampled_weights())
            if taken in (self.saved_after, self.record.calls):
                self._look()
            return taken >= self.record.calls

        self.record.checkpoint.append(self._sampled_weights())
        try:
            self.training.take(
                Steps(self.batches, after, self.folder, resume_from=self.saved_after)
            )
        except Stop as stop:
            self.record.resuming = stop
