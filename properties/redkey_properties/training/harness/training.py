"""A `Learner` and a `Trainer` as their properties see them: one way to ask either."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.cases import Caller
from redkey_properties.engine.findings import Enough, Stop, inconclusive
from redkey_properties.engine.noise import FLOAT32
from redkey_properties.frameworks.backward import (
    around_backward,
    before_each_step,
    on_each_gradient,
)
from redkey_properties.frameworks.products import formats_in_use
from redkey_properties.models.harness.budget import SMALL, size_with_logits
from redkey_properties.training.harness.backup import Backup
from redkey_properties.training.harness.weights import TorchWeights, Weights
from redkey_spec.claims.loss import LossInputs
from redkey_spec.inputs import Floats, Ids
from redkey_spec.precision import PRECISIONS, Precision

Batch = Any  # as its kind of subject has them


class Backward(NamedTuple):
    """One batch's backward pass."""

    by_weight: dict[str, Floats]  # the gradients, those nearest the loss first
    losses: list[float | None]  # that torch was asked to differentiate
    precision: Precision  # the coarsest that it computed in


class Steps(NamedTuple):
    """A run of real steps to take."""

    batches: Sequence[Batch]  # in turn, again and again
    # Called before the first and after each, with the number that are taken. True ends the run.
    after: Callable[[int], bool]
    folder: str = ""
    saves: Callable[[int], bool] = lambda taken: False  # asked after `after`
    resume_from: int = 0  # the number that were taken when it was saved


class Training(Caller[Any], ABC):
    """A route is one of the subject's ways to a gradient, by the name of its function."""

    routes: Sequence[str]
    shapes: Sequence[tuple[int, int]]  # of batches, from the usual one on: rows and length
    weights: Weights
    can_save: bool

    @abstractmethod
    def batch(self, draw: int, shape: tuple[int, int] | None = None) -> Batch:
        """With uneven labels."""

    @abstractmethod
    def attempt(self, route: str, batch: Batch, dropout: bool = True) -> Any:
        """Whatever that function returns."""

    @abstractmethod
    def take(self, steps: Steps) -> None: ...

    @abstractmethod
    def outputs(self, batch: Batch) -> Floats: ...

    @abstractmethod
    def scores(self, batch: Batch) -> LossInputs | None:
        """Its logits beside its labels, if it has both."""

    @abstractmethod
    def relabelled(self, batch: Batch, labels: Ids) -> Batch: ...

    @abstractmethod
    def inputs(self, batch: Batch) -> Ids: ...

    def plain_loss(self, batch: Batch) -> tuple[str, float] | None:
        """What any sound loss for such a batch should lower, with its name."""
        scores = self.scores(batch)
        return ("the cross-entropy of its labels", scores.cross_entropy) if scores else None

    def misread(self, batch: Batch, cause: str) -> Batch | None:
        """As a step with that mistake would give it to the model, if it can make that mistake."""
        return None

    def kept(self) -> AbstractContextManager[Any]:
        """Puts back what a backup of the weights does not."""
        return nullcontext()

    @property
    def declared_precision(self) -> Precision:
        return PRECISIONS[self.subject.model.precision or "float32"]

    @property
    def in_torch(self) -> bool:
        return isinstance(self.weights, TorchWeights)

    @cached_property
    def small(self) -> bool:
        return size_with_logits(self.subject.model) < SMALL

    @contextmanager
    def leaving_no_trace(self) -> Iterator[Backup]:
        with self.kept(), self.weights.backup().restoring() as backup:
            yield backup

    def backward(self, route: str, batch: Batch, changes: Mapping[str, Floats] = {}) -> Backward:
        """With the weights moved by `changes`. No step is taken."""
        seen: dict[str, Floats] = {}
        losses: list[float | None] = []
        formats: set[str] = set()
        returned = None

        def add(name: str, gradient: Any) -> None:
            seen[name] = seen.get(name, 0) + frameworks.to_numpy(frameworks.widened(gradient))

        def record(loss: float | None, backward: Callable[[], Any]) -> Any:
            losses.append(loss)
            return backward()

        def stop_at_the_step(optimiser: Any) -> None:
            if losses:  # or else the optimiser will ask for the gradient itself
                raise Enough

        with ExitStack() as stack:
            stack.enter_context(self.leaving_no_trace())
            stack.enter_context(self.weights.moved(changes))
            stack.enter_context(frameworks.seeded(self.trial.common_seed))
            if self.in_torch:
                formats = stack.enter_context(formats_in_use())
                stack.enter_context(on_each_gradient(self.weights.trainable, add))
                stack.enter_context(around_backward(record))
                stack.enter_context(before_each_step(stop_at_the_step))
            with suppress(Enough):
                returned = self.attempt(route, batch)
            given = self.weights.named_in(returned) if route == "accumulate" else {}
        used = (PRECISIONS[name] for name in formats if name in PRECISIONS)
        precision = max(FLOAT32, self.declared_precision, *used, key=lambda each: each.rounding)
        return Backward(self._nearest_first(seen, given), losses, precision)

    def _nearest_first(
        self, seen: dict[str, Floats], given: dict[str, Floats]
    ) -> dict[str, Floats]:
        if not self.in_torch:
            if not given:
                raise Stop(
                    inconclusive(
                        "What `accumulate` returns can't be matched to the model's `parameters`. "
                        "Return a dict with their names."
                    )
                )
            return {name: given[name] for name in reversed(self.weights.all) if name in given}
        # Whatever lies below a weight without a gradient departs too, so those come first.
        weights = reversed(self.weights.trainable.items())
        missing = {n: np.zeros(w.shape, np.float32) for n, w in weights if n not in seen}
        return {name: given.get(name, each) for name, each in (missing | seen).items()}

    def loss(self, route: str, batch: Batch, passes: int = 1, dropout: bool = True) -> float:
        """The sum of what its first `passes` backward passes are asked to differentiate."""
        losses: list[float | None] = []

        def record(loss: float | None, backward: Callable[[], Any]) -> Any:
            losses.append(loss)
            if len(losses) == passes:
                raise Enough
            return backward() if sys.modules["torch"].is_grad_enabled() else None

        with frameworks.seeded(self.trial.common_seed), around_backward(record), suppress(Enough):
            self.attempt(route, batch, dropout)
        return sum(filter(None, losses))

    def first_loss(self, route: str, batch: Batch, seed: int) -> tuple[float | None, bytes]:
        """With the state of torch's generator on the CPU when that loss is there."""
        losses: list[float | None] = []

        def stop(loss: float | None, _: Callable[[], Any]) -> None:
            losses.append(loss)
            raise Enough

        with frameworks.seeded(seed), around_backward(stop):
            with suppress(Enough):
                self.attempt(route, batch)
            return next(iter(losses), None), sys.modules["torch"].get_rng_state().numpy().tobytes()

    @contextmanager
    def computing(self, in_float64: bool, changes: Mapping[str, Floats] = {}) -> Iterator[None]:
        """With the weights moved by `changes`."""
        with ExitStack() as stack:
            stack.enter_context(self.weights.moved(changes, in_float64))
            if in_float64 and self.in_torch:
                from redkey_properties.ports.oracles.hf.arithmetic import computing_in

                stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
                stack.enter_context(computing_in(""))
            yield


def passes_with_a_loss(backward: Backward) -> int:
    """How many must be waited for, to have the whole loss."""
    return max((n for n, loss in enumerate(backward.losses, 1) if loss is not None), default=0)
