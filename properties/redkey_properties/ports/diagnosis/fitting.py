"""Comparing and tuning sets of faults on a few rows. Scores are logarithms, and lower is better."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.ports.faults import FaultSet
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.oracles.oracle import size as rms

_MOST_STEPS = 10  # Gauss-Newton converges in a few if the cause is the right one
_LEAST_GAIN = 0.01  # in the misfit, for one more step: a residual that falls by 1%
_NUDGE, _NUDGE_OF_ZERO = 1e-4, 1e-11  # to take a slope: relative, and below any real epsilon
_LEAST_RATIO = 0.1  # of the noise: a closer fit is luck, and must not outweigh the other rows


def amended(faults: FaultSet, index: int, **changes: Any) -> FaultSet:
    return (*faults[:index], replace(faults[index], **changes), *faults[index + 1 :])


def fitted(faults: FaultSet) -> list[int]:
    """The indices of the faults whose value is fitted."""
    return [index for index, fault in enumerate(faults) if fault.cause.fit_range]


@dataclass(frozen=True)
class FaultFitter:
    comparisons: list[Comparison]
    output: Callable[[Comparison, FaultSet], Array]  # of the oracle, with these faults

    def misfit(self, faults: FaultSet) -> float:
        """The mean logarithm of the residual, in units of noise."""
        return _mean_log(
            [c.distance(self.output(c, faults)) / c.rounding for c in self.comparisons]
        )

    def direction_misfit(self, base: FaultSet, faults: FaultSet) -> float:
        """The misfit if the added cause could be turned up or down: does it point the right way?"""
        ratios = []
        for comparison in self.comparisons:
            before = self.output(comparison, base).ravel()
            step = self.output(comparison, faults).ravel() - before
            if not np.isfinite(step).all():
                return np.inf
            gap = comparison.outputs.ravel() - before
            # Any two gross faults are alike in that they undo the right output. Discount that.
            aside = _without(_without(gap, before), _without(step, before))
            unit = comparison.expected.size * comparison.rounding
            ratios += [rms(_without(gap, step)) / unit, rms(aside) / unit]
        return _mean_log(ratios)

    def tuned_from_grid(self, faults: FaultSet, index: int) -> FaultSet:
        """The best setting on one cause's grid, tuned."""
        if fit_range := faults[index].cause.fit_range:
            settings = (amended(faults, index, value=float(value)) for value in fit_range.grid)
            faults = min([faults, *settings], key=self.misfit)
        return self.tuned(faults)

    def tuned(self, faults: FaultSet) -> FaultSet:
        """Fit all values together, by Gauss-Newton."""
        for _ in range(_MOST_STEPS if fitted(faults) else 0):
            misfit = self.misfit(faults)
            faults = next((t for t in self._steps(faults) if self.misfit(t) < misfit), faults)
            if not self.misfit(faults) < misfit - _LEAST_GAIN:
                break
        return faults

    def _steps(self, faults: FaultSet) -> Iterator[FaultSet]:
        """A full step first, then shorter ones."""

        def gaps(faults: FaultSet) -> list[Array]:
            return [(c.outputs - self.output(c, faults)).ravel() for c in self.comparisons]

        # Weighted so, least squares descends the mean logarithm.
        weights = np.concatenate([np.full(gap.size, 1 / (rms(gap) or 1)) for gap in gaps(faults)])
        gap = np.concatenate(gaps(faults))
        nudges = {i: _NUDGE * abs(faults[i].value) or _NUDGE_OF_ZERO for i in fitted(faults)}
        nudged = (amended(faults, i, value=faults[i].value + nudge) for i, nudge in nudges.items())
        slopes = np.array([(gap - np.concatenate(gaps(other))) * weights for other in nudged])
        if not np.isfinite(slopes).all():
            return
        steps = np.linalg.lstsq(slopes.T, gap * weights)[0].tolist()
        for share in (1, 1 / 4):
            moved = faults
            for (index, nudge), step in zip(nudges.items(), steps, strict=True):
                moved = amended(moved, index, value=faults[index].value + share * step * nudge)
            yield moved


def _mean_log(ratios: list[float]) -> float:
    return float(np.log(np.maximum(ratios, _LEAST_RATIO)).mean())


def _without(x: Array, direction: Array) -> Array:
    length = direction @ direction
    return x - direction * (x @ direction / length) if length else x
