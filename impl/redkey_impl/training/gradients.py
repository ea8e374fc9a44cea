"""A loss that autograd can trace, and its gradient with respect to a model's weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import autograd
import numpy as np
from autograd.extend import SparseObject, defvjp, primitive, vspace

from redkey_impl.arrays import Array, Ids, Weights
from redkey_impl.models import Transformer
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.ops import Ops
from redkey_impl.training.traced_ops import one_step
from redkey_spec.facts import UNSCORED

M = TypeVar("M", bound=Transformer)
B = TypeVar("B")


def _cross_entropy(loss: float, g: float, logits: Array, labels: Ids) -> list[Array]:
    scored = labels != UNSCORED
    right = labels[scored, None] == np.arange(logits.shape[-1])  # [N,V]
    errors = np.zeros_like(logits)
    errors[scored] = (Ops().softmax("loss", logits[scored]) - right) * (g / len(right))
    return [errors]


traced_loss = one_step(cross_entropy, _cross_entropy)  # of logits[B,T,V] and labels[B,T] alone


def flatten(weights: Weights) -> Array:
    """All weights as one vector, on which autograd and an optimiser are several times faster."""
    return np.concatenate([weight.ravel() for weight in weights.values()])


def unflatten(vector: Array, like: Weights) -> dict[str, Array]:
    weights, start = {}, 0
    for name, weight in like.items():
        weights[name] = _part(vector, slice(start, start := start + weight.size), weight.shape)
    return weights


def _cut(vector: Array, where: slice, shape: tuple[int, ...]) -> Array:
    return vector[where].reshape(shape)


def _part_backward(_: Array, vector: Array, where: slice, __: object) -> Callable[[Array], Array]:
    """Added in place: autograd's own rule for a slice is far slower."""

    def add(g: Array, total: Array) -> Array:
        total[where] += g.ravel()
        return total

    return lambda g: SparseObject(vspace(vector), lambda total: add(g, total))


_part = primitive(_cut)
defvjp(_part, _part_backward)


def loss_and_gradient(model: M, loss: Callable[[M, B], Array], batch: B) -> tuple[float, Array]:
    """`loss(model, batch)`, and its gradient as one vector. The model needs `TracedOps`."""

    def of(vector: Array) -> Array:
        return loss(replace(model, weights=unflatten(vector, model.weights)), batch)

    value, gradient = autograd.value_and_grad(of)(flatten(model.weights))
    return float(value), gradient
