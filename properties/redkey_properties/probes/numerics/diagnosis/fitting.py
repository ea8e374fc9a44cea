"""Comparing and tuning theories on a few rows. Scores are logarithms, and lower is better."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.probes.numerics.comparison import Reading, rms
from redkey_properties.probes.numerics.diagnosis.causes import Suspect

Theory = tuple[Suspect, ...]


def amended(theory: Theory, index: int, **changes: Any) -> Theory:
    return (*theory[:index], replace(theory[index], **changes), *theory[index + 1 :])


def dials(theory: Theory) -> list[int]:
    return [index for index, suspect in enumerate(theory) if suspect.cause.dial]


@dataclass(frozen=True)
class Lens:
    readings: list[Reading]
    answer: Callable[[Reading, Theory], Array]  # of the reference, altered by a theory

    def misfit(self, theory: Theory) -> float:
        """The mean logarithm of the residual, in units of noise."""
        return _mean_log([r.distance(self.answer(r, theory)) / r.noise for r in self.readings])

    def likeness(self, base: Theory, theory: Theory) -> float:
        """The misfit if the added cause could be turned up or down: does it point the right way?"""
        ratios = []
        for reading in self.readings:
            before = self.answer(reading, base).ravel()
            step = self.answer(reading, theory).ravel() - before
            if not np.isfinite(step).all():
                return np.inf
            gap = reading.outputs.ravel() - before
            # Any two gross faults are alike in that they undo the right answer. Discount that.
            aside = _without(_without(gap, before), _without(step, before))
            unit = reading.question.size * reading.noise
            ratios += [rms(_without(gap, step)) / unit, rms(aside) / unit]
        return _mean_log(ratios)

    def dialled(self, theory: Theory, index: int) -> Theory:
        """The best setting on one cause's grid, tuned."""
        if dial := theory[index].cause.dial:
            settings = (amended(theory, index, value=float(value)) for value in dial.grid)
            theory = min([theory, *settings], key=self.misfit)
        return self.tuned(theory)

    def tuned(self, theory: Theory) -> Theory:
        """Fit all dials together, by Gauss-Newton."""
        for _ in range(10 if dials(theory) else 0):
            misfit = self.misfit(theory)
            theory = next((t for t in self._steps(theory) if self.misfit(t) < misfit), theory)
            if not self.misfit(theory) < misfit - 0.01:
                break
        return theory

    def _steps(self, theory: Theory) -> Iterator[Theory]:
        """A full step first, then shorter ones."""

        def gaps(theory: Theory) -> list[Array]:
            return [(r.outputs - self.answer(r, theory)).ravel() for r in self.readings]

        # Weighted so, least squares descends the mean logarithm.
        weights = np.concatenate([np.full(gap.size, 1 / (rms(gap) or 1)) for gap in gaps(theory)])
        gap = np.concatenate(gaps(theory))
        nudges = {index: 1e-4 * abs(theory[index].value) or 1e-11 for index in dials(theory)}
        nudged = (amended(theory, i, value=theory[i].value + nudge) for i, nudge in nudges.items())
        slopes = np.array([(gap - np.concatenate(gaps(other))) * weights for other in nudged])
        if not np.isfinite(slopes).all():
            return
        steps = np.linalg.lstsq(slopes.T, gap * weights)[0].tolist()
        for share in (1, 1 / 4):
            moved = theory
            for (index, nudge), step in zip(nudges.items(), steps, strict=True):
                moved = amended(moved, index, value=theory[index].value + share * step * nudge)
            yield moved


def _mean_log(ratios: list[float]) -> float:
    return float(np.log(np.maximum(ratios, 0.1)).mean())


def _without(x: Array, direction: Array) -> Array:
    length = direction @ direction
    return x - direction * (x @ direction / length) if length else x
