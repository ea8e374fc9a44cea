"""Weights to start from, Adam, and the training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from redkey_impl.arrays import Array
from redkey_impl.training.gradients import B, M, flatten, loss_and_gradient, unflatten
from redkey_impl.weights import designed_weights
from redkey_spec.configs.config import Config

_FIRST_DECAY, _SECOND_DECAY, _EPSILON = 0.9, 0.98, 1e-8
_WARM_UP = 0.1  # of the steps


def initial_weights(config: Config, seed: int) -> dict[str, Array]:
    """Gains of 1, biases of 0, and a token table whose tied logits start at about unit size."""
    embeddings = 1.0 if config.scale_output else config.width**-0.5
    return designed_weights(
        config, seed, embeddings=embeddings, queries_and_keys=1, biases=0, gains=0, relative_bias=1
    )


@dataclass
class Adam:
    """Kingma and Ba's optimiser, on gradients clipped to a norm of 1."""

    steps: int = 0
    mean: Array = 0.0
    square: Array = 0.0

    def direction(self, gradient: Array) -> Array:
        gradient = gradient / max(1.0, float(np.linalg.norm(gradient)))
        self.steps += 1
        self.mean += (1 - _FIRST_DECAY) * (gradient - self.mean)
        self.square += (1 - _SECOND_DECAY) * (gradient * gradient - self.square)
        mean = self.mean / (1 - _FIRST_DECAY**self.steps)
        square = self.square / (1 - _SECOND_DECAY**self.steps)
        return -mean / (np.sqrt(square) + _EPSILON)


def train(
    model: M, loss: Callable[[M, B], Array], batches: Sequence[B], rate: float
) -> tuple[M, list[float]]:
    """The model after one step on each batch, and the loss before each step.

    The learning rate rises to `rate` and falls to 0, in straight lines.
    """
    adam, losses, vector = Adam(), [], flatten(model.weights)
    for step, batch in enumerate(batches):
        value, gradient = loss_and_gradient(model, loss, batch)
        share = np.interp((step + 0.5) / len(batches), (0, _WARM_UP, 1), (0, 1, 0))
        vector = vector + float(rate * share) * adam.direction(gradient)
        model = replace(model, weights=unflatten(vector, model.weights))
        losses.append(value)
    return model, losses
