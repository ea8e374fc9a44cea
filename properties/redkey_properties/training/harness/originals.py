"""A learner's weights beside its original's."""

from functools import cached_property

import numpy as np

from redkey_properties.engine.findings import Stop, blaming_the_original, inconclusive
from redkey_properties.engine.noise import size
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.learner import Learner
from redkey_properties.training.harness.of_a_learner import LearnerTraining
from redkey_properties.training.harness.slopes import Gradient
from redkey_properties.training.harness.weight_cases import WeightCaller, WeightCase
from redkey_spec.inputs import Floats

_COMPARED = 4096  # entries, by which a weight is recognised
# The jitter is the gap between two roundings, so honest gradients stay at about 1.
_ALLOWANCE = 2.5


class PairCaller(WeightCaller):
    def __init__(self, trial: Trial[Learner]) -> None:
        super().__init__(trial)
        self.original = LearnerTraining(trial.for_subject(self.subject.against))
        self._theirs: dict[tuple[object, ...], tuple[Gradient, dict[str, float]]] = {}

    @cached_property
    def counterparts(self) -> dict[str, tuple[str, bool]]:
        """For each weight, the original's with the same values, and whether it is transposed."""
        ours, theirs = self.training.weights, self.original.weights
        starts = {
            (name, flip): (values.T if flip else values).flat[:_COMPARED]
            for name in theirs.trainable
            for values in [theirs.values(name)]
            for flip in (False, True)[: 1 + (values.ndim == 2)]
        }
        found: dict[str, tuple[str, bool]] = {}
        for name, weight in ours.trainable.items():
            start = ours.values(name).flat[:_COMPARED]
            near = 4 * max(ours.precision(name).rounding, 2**-9) * size(start)
            alike = [
                (other, flip)
                for other, flip in starts
                if tuple(theirs.all[other].shape)[:: -1 if flip else 1] == tuple(weight.shape)
                and size(starts[other, flip] - start) <= near
            ]
            # New gains are all alike, so there the name decides, or else the order.
            free = [each for each in alike if each[0] not in {n for n, _ in found.values()}]
            if free:
                found[name] = min(free, key=lambda each: not _ends_alike(each[0], name))
        return found

    def names(self, route: str) -> tuple[str, ...]:
        if not (names := tuple(n for n in super().names(route) if n in self.counterparts)):
            raise Stop(inconclusive("No weight has the values of one that the original trains."))
        return names

    def groups(self) -> int:
        return 8 * len(self.counterparts)

    def allowance(self, case: WeightCase) -> float:
        return _ALLOWANCE

    def both(self, case: WeightCase) -> tuple[Floats, Floats, float]:
        """The original's gradient, ours, and their rounding: as shares of the larger's size."""
        ours, (name,) = self.gradient(case), case.names
        theirs, noise = self._of_the_original(case)
        other, flip = self.counterparts[name]
        given = ours.by_weight[name]
        right = theirs.by_weight.get(other, np.zeros(given.shape[:: -1 if flip else 1]))
        floor = ours.precision.floor * ours.norms[name] * (not ours.precision.coarse)
        rounding = max(ours.noise[name], noise.get(other, 0), floor) / given.size**0.5
        scale = max(size(right), rounding)
        return (right.T if flip else right).ravel() / scale, given.ravel() / scale, rounding / scale

    def _of_the_original(self, case: WeightCase) -> tuple[Gradient, dict[str, float]]:
        if (key := (case.draw, case.shape)) not in self._theirs:
            if not self.training.small:
                self._theirs.clear()
            ours = self.gradient(case)
            with blaming_the_original():
                theirs = Gradient(self.original, self.original.routes[0], self._batch(ours))
                coarser = max(ours.precision, theirs.precision, key=lambda each: each.rounding)
                self._theirs[key] = theirs, theirs.jitter(coarser)
        return self._theirs[key]

    def _batch(self, ours: Gradient) -> object:
        """With the labels where the original expects them."""
        steps = int(self.original.subject.shifts) - self.subject.shifts
        return ours.batch._replace(labels=np.roll(ours.batch.labels, steps, axis=1))


def _ends_alike(one: str, other: str) -> bool:
    return one.endswith(other) or other.endswith(one)
