"""Which known causes, alone or in pairs, make the reference compute what the port computes.

A cause is named only if it brings every reading down to noise. The search itself looks at one row
of at most two readings, which is what makes some thousand passes affordable.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.ports.causes import CAUSES, Suspect, altered
from redkey_properties.ports.causes.cause import LAYERS
from redkey_properties.ports.readings import ALLOWANCE, Reading, rms
from redkey_spec.precision import PRECISIONS

Theory = tuple[Suspect, ...]

SHORTLIST = 8  # suspects that are placed and fitted, of the hundred or two that are screened
BEAM = 4  # single causes that are tried as half of a pair
MARGIN = 0.03  # a gain in the logarithm of the residual that is less than this is chance


@dataclass(frozen=True)
class Diagnosis:
    theories: list[Theory]  # the best first; the readings can't tell them apart
    residuals: list[float]  # of each reading, under the best


def diagnose(readings: Sequence[Reading]) -> Diagnosis | None:
    if not all(np.isfinite(reading.residual) for reading in readings):
        return None
    search = _Search(readings)
    singles = search.extend(())
    found = search.proven(singles)
    for single in singles[: 1 if search.large else BEAM]:
        found = found or search.proven(search.extend(single))
    if not found:
        return None
    return Diagnosis(found, [r.distance(search.answer(r, found[0])) for r in readings])


class _Search:
    def __init__(self, readings: Sequence[Reading]) -> None:
        self.readings = sorted(readings, key=lambda reading: not reading.departs)
        self.config = self.readings[0].exhibit.config
        self.large = self.readings[0].exhibit.large
        self.coarse = PRECISIONS[readings[0].precision].coarse
        # A faint departure is easily brought within the allowance, so that alone proves little.
        self.limit = float(np.clip(max(r.ratio for r in readings) / 16, 1.5, ALLOWANCE))
        self.answer = cache(_answer)

    def ratio(self, reading: Reading, theory: Theory) -> float:
        return reading.distance(self.answer(reading, theory)) / reading.noise

    def holds(self, theory: Theory) -> bool:
        return all(self.ratio(reading, theory) <= self.limit for reading in self.readings)

    def proven(self, theories: Sequence[Theory]) -> list[Theory]:
        """Those that hold, with their values rounded, and one for each wording."""
        proven = [self._rounded(theory) for theory in theories if self.holds(theory)]
        proven.sort(key=lambda theory: sum(s.cause.dial is not None for s in theory))
        by_words = {tuple(s.words(self.config) for s in theory): theory for theory in proven}
        return list(by_words.values())

    def _rounded(self, theory: Theory) -> Theory:
        """The fewest digits that serve as well."""
        for index in _dials(theory):
            values = [0, *(float(f"{theory[index].value:.{n}e}") for n in range(5))]
            simpler = (_with(theory, index, value=value) for value in values)
            theory = next(filter(self.holds, simpler), theory)
        return theory

    def extend(self, base: Theory) -> list[Theory]:
        """The most promising theories that add one cause to `base`, the best first."""
        lens = self._lens(base)
        suspects = [suspect for cause in CAUSES for suspect in cause.suspects(self.config)]
        likeness = {s: lens.likeness(base, (*base, s)) for s in suspects}
        shortlist: dict[object, Suspect] = {}
        for suspect in sorted(suspects, key=likeness.__getitem__):
            kind = suspect.cause, None if suspect.cause.dial else suspect.value
            shortlist.setdefault(kind, suspect)
        theories = [
            self._refined(lens, base, suspect)
            for suspect in list(shortlist.values())[: 3 if self.large else SHORTLIST]
        ]
        return sorted(theories, key=lens.misfit)

    def _lens(self, theory: Theory) -> "_Lens":
        """The simplest reading that still departs, and the one that departs most."""
        ratios = {reading: self.ratio(reading, theory) for reading in self.readings}
        worst = max(ratios, key=ratios.__getitem__)
        first = next((r for r in ratios if ratios[r] > max(ALLOWANCE, ratios[worst] / 1e3)), worst)
        if ratios[worst] < 4 * ratios[first]:
            worst = first
        # One layer can't show in which of several a cause sits.
        deep = next((r for r in ratios if r.exhibit.config.layers > 1), first)
        chosen = dict.fromkeys([first, worst if worst is not first else deep])
        if self.coarse:  # one row is too noisy to tell similar causes apart
            return _Lens(list(chosen), self.answer)
        return _Lens([r.worst_row(self.answer(r, theory)) for r in chosen], self.answer)

    def _refined(self, lens: "_Lens", base: Theory, suspect: Suspect) -> Theory:
        theory = (*base, suspect)
        theory = self._placed(theory, len(base), lambda other: lens.likeness(base, other))
        theory = lens.fitted(theory, len(base))
        for index in range(len(theory)):
            if (moved := self._placed(theory, index, lens.misfit)) != theory:
                theory = lens.fitted(moved, index)
        if lens.settled(theory) and not self.holds(theory):
            # It is right on these rows; another reading knows the place or the value better.
            lens = _Lens(lens.readings + self._lens(theory).readings, self.answer)
            for index in range(len(theory)):
                theory = lens.fitted(self._placed(theory, index, lens.misfit), index)
        return theory

    def _placed(self, theory: Theory, index: int, score: Callable[[Theory], float]) -> Theory:
        """Move one cause to the stack, the layer and the part where it scores best."""
        stacks = self.config.stacks
        for axis, options in (
            ("stack", ["", *stacks] if len(stacks) > 1 else []),
            ("layer", ["", *LAYERS]),
            ("part", theory[index].cause.parts),
        ):
            moves = [_with(theory, index, **{axis: option}) for option in options]
            best = min(map(score, moves), default=0)
            theory = next((move for move in moves if score(move) <= best + MARGIN), theory)
        return theory


@dataclass(frozen=True)
class _Lens:
    """A few rows on which theories are compared. Scores are logarithms, and lower is better."""

    readings: list[Reading]
    answer: Callable[[Reading, Theory], Array]

    def misfit(self, theory: Theory) -> float:
        return sum(_log(r, r.distance(self.answer(r, theory))) for r in self.readings)

    def settled(self, theory: Theory) -> bool:
        return all(
            r.distance(self.answer(r, theory)) < 2 * ALLOWANCE * r.noise for r in self.readings
        )

    def likeness(self, base: Theory, theory: Theory) -> float:
        """The misfit if the new cause could be turned up or down: does it point the right way?"""
        score = 0.0
        for reading in self.readings:
            before = self.answer(reading, base).ravel()
            step = self.answer(reading, theory).ravel() - before
            if not np.isfinite(step).all():
                return np.inf
            gap = reading.outputs.ravel() - before
            # Any two gross faults are alike in that they undo the right answer. Discount that.
            for rest in (
                _without(gap, step),
                _without(_without(gap, before), _without(step, before)),
            ):
                score += _log(reading, rms(rest) / reading.question.size)
        return score

    def fitted(self, theory: Theory, index: int) -> Theory:
        """Set one cause's dial from its grid, then tune all dials together by Gauss-Newton."""
        if dial := theory[index].cause.dial:
            settings = (_with(theory, index, value=float(value)) for value in dial.grid)
            theory = min([theory, *settings], key=self.misfit)
        for _ in range(8 if _dials(theory) else 0):
            misfit = self.misfit(theory)
            theory = next((t for t in self._steps(theory) if self.misfit(t) < misfit), theory)
            if self.misfit(theory) > misfit - 1e-3:
                break
        return theory

    def _steps(self, theory: Theory) -> Iterator[Theory]:
        """Theories along the Gauss-Newton direction, from a full step down."""
        weights = [1 / max(rms(r.outputs - self.answer(r, theory)), 1e-30) for r in self.readings]

        def gaps(theory: Theory) -> Array:
            pairs = zip(self.readings, weights, strict=True)
            return np.concatenate(
                [(r.outputs - self.answer(r, theory)).ravel() * w for r, w in pairs]
            )

        dials = _dials(theory)
        nudges = [1e-4 * abs(theory[index].value) or 1e-11 for index in dials]
        slopes = np.transpose(
            [
                gaps(theory) - gaps(_with(theory, index, value=theory[index].value + nudge))
                for index, nudge in zip(dials, nudges, strict=True)
            ]
        )
        if not np.isfinite(slopes).all():
            return
        changes = np.linalg.lstsq(slopes, gaps(theory))[0] * nudges
        for share in (1, 1 / 2, 1 / 8):
            moved = theory
            for index, change in zip(dials, changes, strict=True):
                moved = _with(moved, index, value=float(theory[index].value + share * change))
            yield moved


def _answer(reading: Reading, theory: Theory) -> Array:
    return reading.question.answer(altered(reading.question.reference, theory))


def _with(theory: Theory, index: int, **changes: object) -> Theory:
    return (*theory[:index], replace(theory[index], **changes), *theory[index + 1 :])  # type: ignore[arg-type]


def _dials(theory: Theory) -> list[int]:
    return [index for index, suspect in enumerate(theory) if suspect.cause.dial]


def _log(reading: Reading, residual: float) -> float:
    return float(np.log(max(residual / reading.noise, 0.1)))


def _without(x: Array, direction: Array) -> Array:
    length = direction @ direction
    return x - direction * (x @ direction / length) if length else x
