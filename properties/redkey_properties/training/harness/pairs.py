"""Whether a preference loss holds each chosen reply against its own rejected one."""

from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Caller
from redkey_properties.engine.noise import FLOAT32, Noise, size
from redkey_properties.subjects.learner import Trainer
from redkey_properties.training.harness.of_a_trainer import training_of
from redkey_properties.training.harness.slopes import arithmetic_of
from redkey_spec.relations import Relation

_MOVED = 16  # weights, since a policy that equals its reference gives every pair the same loss
_BOUND = 0.25  # a wrong pairing is off by 1 or 2


class PairsCaller(Caller[Trainer]):
    @cached_property
    def changes(self) -> tuple[float, float] | None:
        """Of the loss, when two rejected replies change places: pair by pair, and in one batch.

        Terms that involve one reply alone cancel. It is None if nothing else is left.
        """
        training = training_of(self.trial)
        route, weights, batch = training.routes[0], training.weights, training.batch(0)
        if len(training.inputs(batch)) != 4:
            return None
        arithmetic, names = arithmetic_of(training, route), list(weights.trainable)
        moves = {
            name: size(values) / 2 * self.trial.rng.standard_normal(values.shape, np.float32)
            for name in names[:: max(len(names) // _MOVED, 1)]
            for values in [weights.values(name)]
        }

        def losses(batch: Any) -> tuple[float, float]:
            whole, pairs = self.subject.halves(batch)
            *apart, together = (training.loss(route, b, dropout=False) for b in (*pairs, whole))
            return float(np.mean(apart)), together

        with training.leaving_no_trace(), training.computing(arithmetic.in_float64, moves):
            own, crossed = losses(batch), losses(self.subject.crossed(batch))
        apart, together = np.subtract(crossed, own)
        is_seen = _BOUND * abs(apart) > 16 * arithmetic.resolution * abs(own[0])
        return (apart, together) if is_seen else None

    def noise(self, case: None, relation: Relation) -> Noise:
        return Noise.stated(FLOAT32, _BOUND)
