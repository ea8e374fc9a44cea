"""Which weights' gradients are tried, on which batches, and why one departs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.engine.cases import Caller, Cases, Index
from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.noise import Noise, of_a_network, size
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.causes import constant_factor
from redkey_properties.training.harness.of_a_trainer import training_of
from redkey_properties.training.harness.slopes import Gradient, gradients_of
from redkey_spec.inputs import Floats
from redkey_spec.precision import ALLOWANCE
from redkey_spec.relations import Relation
from redkey_spec.results import few

_TELLING = 0.5  # a bound beyond this would let a gradient of half the size pass


class WeightCase(NamedTuple):
    route: str
    shape: tuple[int, int]
    names: tuple[str, ...]
    draw: int = 0


class WeightCaller(Caller[Any]):
    def __init__(self, trial: Trial[Any]) -> None:
        super().__init__(trial)
        self.training = training_of(trial)
        self._gradients = gradients_of(self.training)
        self.bounds: dict[str, float] = {}  # the closest at which each weight was held

    def gradient(self, case: WeightCase) -> Gradient:
        gradient: Gradient = self._gradients(case.route, case.draw, case.shape)
        return gradient

    def names(self, route: str) -> tuple[str, ...]:
        """From the loss backwards."""
        return tuple(self.gradient(WeightCase(route, self.training.shapes[0], ())).by_weight)

    def groups(self) -> int:
        """Into which the weights are split, on the usual batch."""
        return self.trial.effort(*((8, 32, 512) if self.training.small else (2, 4, 64)))

    def allowance(self, case: WeightCase) -> float:
        return ALLOWANCE

    # For the judges. Each relation brings its own rounding, as each batch has another.

    def noise(self, case: WeightCase, same: Any) -> Noise:
        bound = self.allowance(case) * size(same.rounded - same.one)
        for name in case.names:
            self.bounds[name] = min(bound, self.bounds.get(name, bound))
        return Noise.stated(self.gradient(case).precision, bound, **of_a_network(0))

    def gaps(self, case: WeightCase, same: Any) -> Floats:
        gap = np.nan_to_num(size(same.other - same.one), nan=np.inf)
        return np.asarray(gap * (gap > self.allowance(case) * size(same.rounded - same.one)))

    def place(self, case: WeightCase, relation: Relation, at: Index) -> str:
        by = f", in `{case.route}`," if len(self.training.routes) > 1 else ""
        return f"the gradient of {few(case.names, 2)}{by}"


class WeightCases(Cases[WeightCase]):
    def __init__(self, trial: Trial[Any], caller: type[WeightCaller] = WeightCaller) -> None:
        self.trial, self.caller = trial, caller(trial)

    def planned(self, examples: Sequence[WeightCase]) -> Iterator[WeightCase]:
        usual, *others = self.caller.training.shapes
        for route in self.caller.training.routes:
            names, most = self.caller.names(route), self.caller.groups()
            for shape, groups in (usual, most), *((other, max(most // 8, 1)) for other in others):
                for group in np.array_split(names, min(groups, len(names))):
                    yield WeightCase(route, shape, tuple(group.tolist()))

    def redrawn(self, case: WeightCase, turn: int) -> WeightCase:
        return case._replace(draw=turn)

    def simpler(self, case: WeightCase) -> Iterator[WeightCase]:
        """The half that is nearer the loss first."""
        if half := len(case.names) // 2:
            yield from (case._replace(names=n) for n in (case.names[:half], case.names[half:]))

    def summary(self, tried: Sequence[WeightCase], drawn: int) -> Finding:
        if not tried:
            return inconclusive("No weight is trainable.")
        gradient = self.caller.gradient(tried[0])
        names = [name for name in self.caller.bounds if gradient.norms.get(name)]
        typical = float(np.median([self.caller.bounds[name] for name in names] or [np.inf]))
        if typical > _TELLING:
            advice = (
                "Check a float32 copy."
                if gradient.precision.coarse
                else "Turn off any noise that it adds, such as NEFTune's or a router's jitter."
            )
            return inconclusive(
                f"In {gradient.precision.name} a gradient could be {min(typical, 9.99):.0%} off "
                f"and pass. {advice}"
            )
        held = passed(f"Held for {len(names):,} weights, half of them to within {typical:.0e}.")
        unused = [name for name in self.caller.bounds if name not in names]
        return held.adding(f"The loss has no use for {few(unused)}.") if unused else held


def _factor(right: Floats, given: Floats) -> float:
    return float(np.vdot(given, right) / np.vdot(right, right))


def _is_a_multiple(right: Floats, given: Floats) -> bool:
    return size(given - _factor(right, given) * right) < size(given - right) / 5


CAUSES = (
    Cause(
        "gradients.missing",
        "it gets no gradient, though the loss depends on it. Look for a `detach`, a `no_grad` or a "
        "new tensor on the way to the loss",
        lambda sides, _: not sides[1].any(),
    ),
    Cause(
        "gradients.constant_factor",
        "it is off by {value}",
        lambda sides, _: True,
        lambda sides: [constant_factor(_factor(*sides))] if _is_a_multiple(*sides) else [],
    ),
)


def explained(failure: Finding, case: WeightCase, right: Floats, given: Floats) -> Finding:
    note = (
        "Of the weights that depart it is nearest the loss, so look at it and at what follows it."
    )
    nearest = failure.plus(note=note)
    located = replace(nearest, module=case.names[0])
    return diagnose(located, CAUSES, (right, given)) if right.any() else located
