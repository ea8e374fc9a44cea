"""What may lie between a gradient and the optimiser: clipping, a divisor, or a mistake."""

from collections.abc import Iterator, Sequence

import numpy as np

from redkey_properties.engine.diagnose import Cause
from redkey_properties.engine.noise import size
from redkey_properties.losses.harness.causes import constant_factor
from redkey_properties.training.harness.steps_taken import Step
from redkey_spec.inputs import Floats

_LOSS_SCALES = [2**power for power in range(7, 25)]


def sides(step: Step) -> tuple[Floats, Floats]:
    """[W,S]: the gradient as it was computed, and as the optimiser was given it."""
    return np.array(list(map(step.fresh, step.given))), np.array(list(step.given.values()))


class Handed:
    """The gradients of a run's steps."""

    def __init__(self, steps: Sequence[Step], bound: float) -> None:
        self.steps, self.bound = steps, bound

    def agree(self, one: Floats, other: Floats) -> bool:
        return size(one - other) <= self.bound * size(other)

    def factor(self, of: Floats, given: Floats) -> float:
        """That makes one of the other, or NaN."""
        factor = float(np.vdot(given, of) / np.vdot(of, of))
        return factor if self.agree(factor * of, given) else np.nan

    def factors(self) -> Floats:
        return np.array([self.factor(*sides(step)) for step in self.steps])

    def variant(self) -> tuple[str, str] | None:
        """Its name, and what it does."""
        factors = self.factors()
        # Clipping is by the norm of all gradients, or of those that the optimiser holds.
        of_all = np.array([np.hypot.reduce([*step.norms.values()]) for step in self.steps])
        of_held = np.array([np.hypot.reduce([s.norms[n] for n in s.given]) for s in self.steps])
        for words, divisors in self._divisors():
            if np.allclose(factors * divisors, 1, rtol=self.bound):
                return "divided", f"divided by {words}"
            for norms in [of_all, of_held]:
                if self._is_clipping(factors * divisors, norms):
                    return "clipped", f"clipped to a norm of {norms.max():.3g}"
        most = max(abs(sides(step)[1]).max() for step in self.steps)
        if all(self.agree(own.clip(-most, most), given) for own, given in map(sides, self.steps)):
            return "clipped", f"clipped to values of {most:.3g}"
        rows = [pair for step in self.steps for pair in zip(*sides(step), strict=True)]
        by_weight = np.array([self.factor(*pair) if pair[0].any() else 1 for pair in rows])
        norms = np.array([step.norms[name] for step in self.steps for name in step.given])
        if self._is_clipping(by_weight, norms):
            return "clipped", f"clipped to a norm of {norms.max():.3g} for each weight"
        return None

    def _divisors(self) -> Iterator[tuple[str, Floats]]:
        yield "nothing", np.ones(1)
        yield "the micro-batches", np.array([len(step.passes) for step in self.steps])
        yield "the scored tokens", np.array([step.tokens for step in self.steps])
        yield from ((f"a loss scale of {n:,}", np.array([n])) for n in _LOSS_SCALES)

    def _is_clipping(self, factors: Floats, norms: Floats) -> bool:
        """All that were scaled down end at one norm, which no other exceeds."""
        are_cut, slack = factors < 1 - self.bound, max(self.bound, 1e-3)
        return bool(
            ((factors > 0) & (factors < 1 + self.bound)).all()
            and are_cut.any()
            and np.allclose(norms[are_cut], norms.max(), rtol=slack, atol=0)
        )

    def is_stale(self, _: None) -> bool:
        """The second step's is its own plus the first's. Clipping may scale either."""
        first, (own, given) = sides(self.steps[0])[1], sides(self.steps[1])
        return first.shape == own.shape and self.factor(first + own, given) > 0

    def is_late(self, _: None) -> bool:
        first, given = sides(self.steps[0])[0], sides(self.steps[1])[1]
        return first.shape == given.shape and self.factor(first, given) > 0

    def is_of_the_last(self, _: None) -> bool:
        step = self.steps[0]
        last = Step(step.passes[-1:], step.given)
        return len(step.passes) > 1 and self.factor(*sides(last)) > 0

    def constant_factors(self) -> list[str]:
        factors = self.factors()
        return [constant_factor(factors[0])] * np.allclose(factors, factors[0], rtol=self.bound)


CAUSES = (
    Cause(
        "step.only_last",
        "only the last micro-batch counts, as the gradients are cleared before each",
        Handed.is_of_the_last,
    ),
    Cause("step.constant_factor", "it is off by {value}", lambda *_: True, Handed.constant_factors),
    Cause(
        "step.stale",
        "the gradients of earlier steps are still in it. Call `zero_grad()` in each step",
        Handed.is_stale,
        lambda handed: [None] * (len(handed.steps) > 1),
    ),
    Cause(
        "step.late",
        "it is the gradient of the step before",
        Handed.is_late,
        lambda handed: [None] * (len(handed.steps) > 1),
    ),
)
