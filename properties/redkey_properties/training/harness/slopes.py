"""The loss's slope along a direction, by its gradient and by its own differences.

A direction moves each weight along its own gradient and at random, and just so far that the noise
of its gradient changes the loss as much as the loss's own rounding does. So many weights can be
tried at once, and a faint one counts as much as any other.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import size
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.modules import device_type
from redkey_properties.training.harness.of_a_trainer import training_of
from redkey_properties.training.harness.training import Batch, Training, passes_with_a_loss
from redkey_spec.claims import gradients
from redkey_spec.inputs import Floats
from redkey_spec.precision import ALLOWANCE, Precision


class Arithmetic(NamedTuple):
    """In which a loss is evaluated. The figures are relative."""

    in_float64: bool
    resolution: float  # of the loss
    farthest: float  # that a weight is moved, so that curvature and a ReLU's kinks stay small
    floor: float  # of a gradient's noise: it keeps most steps far shorter than that
    passes: int = 0  # of the backward pass, until the usual batch's loss is whole


_FLOAT64 = Arithmetic(True, resolution=1e-13, farthest=1e-5, floor=1e-4)


def norm(values: Floats) -> float:
    return float(size(values) * values.size**0.5)


class Gradient:
    """One route's, on one batch."""

    def __init__(self, training: Training, route: str, batch: Batch) -> None:
        self.training, self.route, self.batch = training, route, batch
        backward = training.backward(route, batch)
        self.by_weight, self.precision = backward.by_weight, backward.precision
        self.passes = passes_with_a_loss(backward)
        self.size_of_loss = sum(abs(loss) for loss in backward.losses if loss)
        require(gradients.of_a_batch(self.size_of_loss, self.by_weight))
        self.norms = {name: norm(each) for name, each in self.by_weight.items()}

    def jitter(self, precision: Precision) -> dict[str, float]:
        """How far each weight's gradient moves when the weights change in their last bit.

        That rounds every step anew, but leaves a fault as it is. It stays under the format's
        ceiling, so that a fault that comes and goes can't excuse itself.
        """
        rng, weights = np.random.default_rng(0), self.training.weights
        changes = {
            name: weights.values(name) * _uniform(rng, each.shape) * np.float32(precision.rounding)
            for name, each in self.by_weight.items()
        }
        again = self.training.backward(self.route, self.batch, changes).by_weight
        # Some gradients are nothing but rounding, such as that of the keys' bias.
        typical = np.median([size(each) for each in self.by_weight.values() if each.any()])
        jitter = {}
        for name, each in self.by_weight.items():
            usual = typical * each.size**0.5
            moved = np.nan_to_num(norm(again[name] - each), nan=np.inf)
            most = precision.ceiling * max(self.norms[name], usual)
            least = precision.rounding * max(self.norms[name], usual / 4)
            jitter[name] = float(np.clip(moved, least, most))
        return jitter

    @cached_property
    def noise(self) -> dict[str, float]:
        return self.jitter(self.precision)

    def loss(self, arithmetic: Arithmetic, changes: Mapping[str, Floats] = {}) -> float:
        """Within `leaving_no_trace`."""
        with self.training.computing(arithmetic.in_float64, changes):
            return self.training.loss(self.route, self.batch, self.passes)


def arithmetic_of(training: Training, route: str) -> Arithmetic:
    return training.trial.cached(_arithmetic, route)


def _arithmetic(trial: Trial[Any], route: str) -> Arithmetic:
    """float64, if its code can be made to compute in that throughout; or else its own."""
    training = training_of(trial)
    batch = training.batch(0)
    backward = training.backward(route, batch) if training.in_torch else None
    passes = passes_with_a_loss(backward) if backward else 0
    rng, weights = np.random.default_rng(0), training.weights
    some = list(weights.trainable)[:: max(len(weights.trainable) // 16, 1)]
    nudges = {name: 1e-9 * _uniform(rng, weights.all[name].shape).astype(float) for name in some}

    def loss(sign: int) -> float:
        with training.computing(True, {name: sign * each for name, each in nudges.items()}):
            return training.loss(route, batch, passes)

    def draws_alike() -> bool:
        """Noise that is drawn in float64 is other noise, and so gives another loss."""
        first, seed = partial(training.first_loss, route, batch), trial.common_seed
        with training.computing(True):
            in_float64, state = first(seed)
            if device_type(training.subject.model.forward) != "cpu":
                # A GPU's dropout draws as much in float64, but drops other values.
                return in_float64 == first(seed + 1)[0]
        return state == first(seed)[1]

    with suppress(Stop), training.leaving_no_trace():
        below, at, above = map(loss, (-1, 0, 1))
        is_fine = abs(below + above - 2 * at) < abs(above - below) / 100 < 1e-7 * max(abs(at), 1)
        if is_fine and (not passes or draws_alike()):
            return _FLOAT64._replace(passes=passes)
    precision = backward.precision if backward else training.declared_precision
    return Arithmetic(False, precision.rounding, farthest=3e-3, floor=1e-3, passes=passes)


class Slopes(NamedTuple):
    """Along several directions [K], as shares of what the gradient's size leads one to expect."""

    by_differences: Floats
    by_gradient: Floats
    rounding: float


def slopes(gradient: Gradient, names: Sequence[str], directions: int, seed: int) -> Slopes:
    training = gradient.training
    arithmetic = arithmetic_of(training, gradient.route)
    if training.in_torch and not gradient.passes and not training.subject.loss:
        raise Stop(inconclusive("No loss was seen to be differentiated. Give it as `loss=`."))
    unit = arithmetic.resolution * max(gradient.size_of_loss, 4)
    steps = {name: _step(gradient, name, arithmetic, unit) for name in names}
    expected = np.hypot.reduce([steps[name] * gradient.norms[name] for name in names])
    loss = partial(gradient.loss, arithmetic)

    def along(direction: Mapping[str, Floats], share: float = 1) -> float:
        ahead, behind = ({n: s * d for n, d in direction.items()} for s in (share, -share))
        return (loss(ahead) - loss(behind)) / 2 / share

    rounding, measured, predicted, doubts = unit * (len(names) + 1) ** 0.5, [], [], [0.0]
    with training.leaving_no_trace():
        for turn in range(directions):
            direction = dict(_direction(gradient, steps, np.random.default_rng([seed, turn])))
            predicted.append(sum(np.vdot(gradient.by_weight[n], d) for n, d in direction.items()))
            measured.append(along(direction))
            if abs(measured[-1] - predicted[-1]) > ALLOWANCE * rounding:
                # A kink, curvature or a coarse loss would make a shorter step differ.
                doubts.append(abs(along(direction, 1 / 4) - measured[-1]))
    rounding = max(rounding, *doubts)
    scale = max(expected, size(np.array(measured)), rounding)
    return Slopes(np.array(measured) / scale, np.array(predicted) / scale, rounding / scale)


def _step(gradient: Gradient, name: str, arithmetic: Arithmetic, unit: float) -> float:
    noise = max(gradient.noise[name], arithmetic.floor * gradient.norms[name])
    usual = max(size(gradient.training.weights.values(name)), 0.02)  # a bias may be all zeros
    return min(unit / noise, arithmetic.farthest * usual)


def _direction(
    gradient: Gradient, steps: Mapping[str, float], rng: np.random.Generator
) -> Iterator[tuple[str, Floats]]:
    for name, step in steps.items():
        own = gradient.by_weight[name] / (gradient.norms[name] or 1)
        direction = np.asarray(rng.choice([-1, 1]) * own + 3**0.5 * _uniform(rng, own.shape), float)
        if (row := gradient.training.weights.idle_row(name)) is not None:
            direction[row] = 0
        yield name, step * direction


def _uniform(rng: np.random.Generator, shape: Sequence[int]) -> Floats:
    """From -1 to 1."""
    return np.asarray(2 * rng.random(tuple(shape), np.float32) - 1)


def gradients_of(training: Training) -> Any:
    """A function of a route, a draw and a shape, which keeps as many as fit in memory."""

    @lru_cache(32 if training.small else 2)
    def gradient(route: str, draw: int, shape: tuple[int, int]) -> Gradient:
        return Gradient(training, route, training.batch(draw, shape))

    return gradient
