"""What the plain function gives on one case, and how far from that a right answer may be.

Each value is judged alone. Its gap is its difference over its size: the largest of itself, its
row's RMS, and a part of what is typical, since a result may be small by cancellation. A difference
does not count if a nudge of the inputs moves the value as far, which allows either side of a kink.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.noise import FLOAT32, Noise, rms, size
from redkey_properties.floats.rounding import MOST_NOISE
from redkey_properties.operations.calls import gradient_of
from redkey_properties.operations.case import TIES, Contents, Inputs, OperationCase
from redkey_properties.operations.plain import Plain, are_finite
from redkey_spec.claims.operation import Part, Results
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS

_TYPICAL = 1 / 4  # of a result's RMS on ordinary values
_SHORTEST = 4  # on shorter axes a result may always cancel, as a norm's gradient does
_NOTHING = 1e-6  # of the largest result: less is the rounding of what is really 0
_NUDGE, _RANDOM_NUDGES = 2, 2  # roundings, and directions
_BESIDE_ZERO = 1e-6  # the size at which a row of zeros is nudged
_REACH = 2  # times a nudge's movement: from the middle of a kink, it shows half of the jump
_CANCELLATION = 16  # times the rounding of an input: a gradient is a difference of larger terms
_RUNNING_SUM = 2  # roundings, times the root of the number of its terms
_GROSS = 100  # bounds, from which a gap in a fine format needs no redraw


class Expected:
    def __init__(self, plain: Plain, case: OperationCase) -> None:
        self.plain, self.case, self.inputs = plain, case, plain.inputs(case)
        self.exact = plain.timed(case, self.inputs)
        self._rounded = plain.rounded(self.inputs)
        self._precision = PRECISIONS[plain.precision]
        self._largest = max(np.abs(self.inputs[name]).max() for name in plain.subject.floats)
        self._own_gaps: dict[Part, float] = {}

    @cached_property
    def is_valid(self) -> bool:
        """Whether the plain function itself gets through, in the declared precision too."""
        if not (are_finite(self.exact) and are_finite(self._rounded)):
            return False
        gaps = (self._own_gap(Part((name,))) for name in self.exact)
        return self._precision.allowance * max(gaps) < MOST_NOISE

    def is_repeatable(self) -> bool:
        """Or else chance would be taken for the effect of a nudge, and excuse anything."""
        again, typical, floor = self.plain.exact(self.inputs), self._typical, FLOAT32.floor
        return all(
            np.allclose(again[name], each, floor, floor * typical[name], equal_nan=True)
            for name, each in self.exact.items()
        )

    def noise(self, part: Part) -> Noise:
        stray = math.inf if self._precision.coarse else _GROSS
        return Noise.emulated(
            self._precision, lambda: self._own_gap(part), self._least(part), stray=stray
        )

    def gaps(self, part: Part, one: Floats, other: Floats, at_most: float = 0) -> Floats:
        """Of each value, and `at_most` where a nudge explains it.

        What takes more calls is measured only if it could matter.
        """
        differences = np.abs(np.subtract(other, one, dtype=float))
        gaps = _over(differences, self._sizes(part, dict.fromkeys(part.names, 0)))
        if gaps.max() <= self._least(part):
            return gaps
        gaps = _over(differences, self._sizes(part, self._typical))
        if gaps.max() <= self._least(part):
            return gaps
        is_explained = differences <= _REACH * self._movements(part)
        return np.where(is_explained, np.minimum(gaps, at_most), gaps)

    def explains(self, part: Part, one: Floats, other: Floats) -> bool:
        return self.noise(part).explains(self.gaps(part, one, other).max())

    def hides_a_gross_fault(self, name: str) -> bool:
        part = Part((name,))
        exact = part.of(self.exact)
        return self.explains(part, exact, exact + self._sizes(part, self._typical))

    def _least(self, part: Part) -> float:
        """What the order of operations may change: a value by its last bits, a long sum by more."""
        subject, precision, rows = self.plain.subject, self._precision, self.plain.shapes.rows
        of = next((x for x in subject.learned if gradient_of(x) == part.names[0]), None)
        last_bits = self._largest * (_CANCELLATION if of else 1)
        roundings = max(last_bits, math.sqrt(self.plain.shapes.values(self.case)))
        # A weight's gradient may be summed over rows in its own format, as torch's layer norm does.
        own = [axis.name for axis in subject.arguments[of].axes] if of else rows
        terms = math.prod(self.case.sizes[axis] for axis in rows if axis not in own)
        summed = min(_RUNNING_SUM * precision.rounding * math.sqrt(terms), MOST_NOISE)
        return float(
            max(precision.floor, precision.allowance * FLOAT32.rounding * roundings, summed)
        )

    def _own_gap(self, part: Part) -> float:
        if part not in self._own_gaps:
            # A jump at a kink must not widen the bound, but more rounding must never narrow it.
            at_most = self._precision.floor * self._precision.coarse
            gaps = self.gaps(part, part.of(self.exact), part.of(self._rounded), at_most)
            self._own_gaps[part] = float(gaps.max())
        return self._own_gaps[part]

    def _sizes(self, part: Part, typical: dict[str, float]) -> Floats:
        """A sum has the rounding of its terms. Integers must be equal."""

        def of(name: str) -> Any:
            if (exact := np.atleast_1d(self.exact[name])).dtype.kind != "f":
                return np.ones(exact.shape)
            return np.maximum(np.abs(exact), np.maximum(rms(exact)[..., None], typical[name]))

        return part.of({name: of(name) for name in part.names})

    @cached_property
    def _typical(self) -> dict[str, float]:
        case = self.case.ordinary
        references = [self._on(case.resized({x: max(n, _SHORTEST) for x, n in case.shape}), case)]
        if self.case.contents is Contents.SCALED and self.case.size > 1:
            # A few large values take all of a softmax's weight, as those of a short row do.
            references.append(self._on(case.resized(dict.fromkeys(case.sizes, _SHORTEST))))
        sizes = {
            name: max(size(np.nan_to_num(each[name], posinf=0, neginf=0)) for each in references)
            for name in self.exact
        }
        most = max(sizes.values())
        return {name: _TYPICAL * (n if n > _NOTHING * most else most) for name, n in sizes.items()}

    def _on(self, *cases: OperationCase) -> Results:
        """The results of the first of these that the plain function takes, or else our own."""
        for case in takewhile(lambda other: other != self.case, cases):
            with suppress(Stop):
                if are_finite(results := self.plain.exact(self.plain.inputs(case))):
                    return results
        return self.exact

    def _movements(self, part: Part) -> Any:
        """How far nudges move each value. Among many ties, a few nudges can't reach each kink."""
        exact = part.of(self.exact).astype(float)
        moved = np.zeros(exact.shape)
        for nudged in self._nudged:
            moved = np.fmax(moved, np.abs(part.of(nudged) - exact))
        moved[np.isinf(moved)] = 0
        if self.case.contents in TIES:
            return moved.max()
        return np.maximum(moved, rms(moved)[..., None])

    @cached_property
    def _nudged(self) -> list[Results]:
        results = []
        for inputs in self._nudges():
            with suppress(Stop):
                found = self.plain.exact(inputs)
                if all(found[name].shape == each.shape for name, each in self.exact.items()):
                    results.append(found)
        return results

    def _nudges(self) -> Iterator[Inputs]:
        """Both ways: all arguments at random, each by whole steps, and at ties each as one."""
        case, floats = self.case, {x: self.inputs[x] for x in self.plain.subject.floats}
        rng = np.random.default_rng([self.plain.seed, case.seed, 2])
        # The roundings of a long sum add up, and most where all its terms are equal.
        terms = max((n for _, n in case.shape), default=1)
        in_a_sum = FLOAT32.rounding * terms ** (1 if case.contents is Contents.LEVEL else 0.5)
        nudge = max(_NUDGE * self._precision.rounding, in_a_sum)
        steps = {name: nudge * _scale(x) for name, x in floats.items()}
        # Logits may be stored as log-probabilities, which lie further from 0 and so round more.
        for name in self.plain.logits if self._precision.coarse else ():
            steps[name] += self._precision.rounding * math.log(floats[name].shape[-1])
        directions = [
            {name: step * rng.standard_normal(step.shape) for name, step in steps.items()}
            for _ in range(_RANDOM_NUDGES)
        ]
        directions += [{x: step * rng.choice([-1, 1], step.shape)} for x, step in steps.items()]
        if case.contents is Contents.TIED and not case.backward:  # rounding parts no equal values
            directions = [x | dict.fromkeys(case.of, x.get(case.of[0], 0)) for x in directions]
        elif case.contents in TIES:
            directions += [{name: step} for name, step in steps.items()]
        for direction in directions:
            for sign in 1, -1:
                moved = {x: np.asarray(floats[x] + sign * step) for x, step in direction.items()}
                yield self.inputs | moved


def _scale(x: Floats) -> Floats:
    """A small value is rounded with the others of its row."""
    rows = rms(np.atleast_1d(x))[..., None]
    return np.maximum(np.abs(x), np.where(rows, rows, _BESIDE_ZERO)).reshape(x.shape)


def _over(differences: Floats, sizes: Floats) -> Floats:
    """Infinite for what is no number."""
    gaps = differences / np.maximum(sizes, np.finfo(float).tiny)
    return np.where(np.isnan(gaps), np.inf, gaps)
