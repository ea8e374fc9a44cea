"""Which known causes, alone or in pairs, make the reference compute what the port computes.

A cause is named only if it brings every reading down to noise. The search itself looks at single
rows, which is what makes some thousand passes affordable.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.probes.numerics.comparison import ALLOWANCE, Reading
from redkey_properties.probes.numerics.diagnosis.causes import CAUSES, Suspect, altered
from redkey_properties.probes.numerics.diagnosis.causes.cause import LATER_LAYERS, LAYERS
from redkey_properties.probes.numerics.diagnosis.fitting import Lens, Theory, amended, dials
from redkey_spec.precision import PRECISIONS

SHORTLIST = 6  # suspects that are placed and fitted, of the hundred or so that are screened
BEAM = 3  # single causes that are tried as half of a pair
MARGIN = 0.02  # a smaller gain in a score is chance
CLOSE = np.log(10 * ALLOWANCE)  # a misfit at which a theory is worth holding against everything


@dataclass(frozen=True)
class Diagnosis:
    theories: list[Theory]  # the best first; the readings can't tell them apart
    residuals: list[float]  # of each reading, under the best


def diagnose(readings: Sequence[Reading]) -> Diagnosis | None:
    if not all(np.isfinite(reading.residual) for reading in readings):
        return None
    search = _Search(readings)
    singles = search.extend((), SHORTLIST)
    found = search.proven(singles)
    for single in singles[: 1 if search.large else BEAM]:
        found = found or search.proven(search.extend(single, SHORTLIST // 2))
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
        self.limit = float(np.clip(max(r.ratio for r in readings) / 32, 1.6, ALLOWANCE))
        self.answer = cache(_answer)

    def ratio(self, reading: Reading, theory: Theory) -> float:
        """The noise rule once more. A fault can change how much a model rounds."""
        distance = reading.distance(self.answer(reading, theory))
        if not self.limit * reading.noise < distance < reading.residual / 2:
            return distance / reading.noise
        return distance / max(reading.question.noise(reading.precision, theory), reading.noise)

    def holds(self, theory: Theory) -> bool:
        return all(self.ratio(reading, theory) <= self.limit for reading in self.readings)

    def proven(self, theories: Sequence[Theory]) -> list[Theory]:
        """Those that hold, with their values rounded: one for each wording, the plainest first."""
        proven = [self._rounded(self._pruned(t)) for t in theories if self.holds(t)]
        proven.sort(key=lambda theory: (len(theory), len(dials(theory))))
        if proven and not self.coarse:  # a dial that lands just on a rule only restates it
            proven = [theory for theory in proven if len(dials(theory)) <= len(dials(proven[0]))]
        return list({tuple(s.words(self.config) for s in t): t for t in proven}.values())

    def _pruned(self, theory: Theory) -> Theory:
        """Without a cause that adds nothing."""
        return next(filter(self.holds, zip(theory)), theory)

    def _rounded(self, theory: Theory) -> Theory:
        """The fewest digits that serve as well."""
        for index in dials(theory):
            values = [0, *(float(f"{theory[index].value:.{n}e}") for n in range(5))]
            simpler = (amended(theory, index, value=value) for value in values)
            theory = next(filter(self.holds, simpler), theory)
        return theory

    def extend(self, base: Theory, count: int) -> list[Theory]:
        """The most promising theories that add one cause to `base`, the best first."""
        lens = self._lens(base)
        screen = Lens(lens.readings[:1], self.answer)
        suspects = [suspect for cause in CAUSES for suspect in cause.suspects(self.config)]
        suspects += [] if base else self._narrower(suspects)
        shortlist: dict[object, Suspect] = {}
        for suspect in sorted(suspects, key=lambda s: screen.likeness(base, (*base, s))):
            kind = suspect.cause, None if suspect.cause.dial else suspect.value
            shortlist.setdefault(kind, suspect)
        theories = [self._refined(lens, base, s) for s in list(shortlist.values())[:count]]
        return sorted(theories, key=lens.misfit)

    def _narrower(self, suspects: list[Suspect]) -> list[Suspect]:
        """The places in which a cause looks little like the same cause everywhere."""
        if any(r.exhibit.config.layers == 1 and not r.departs for r in self.readings):
            return [replace(suspect, layer=LATER_LAYERS) for suspect in suspects]
        if len(self.config.stacks) == 2:
            return [replace(suspect, stack="encoder") for suspect in suspects]
        return []

    def _lens(self, theory: Theory) -> Lens:
        """The simplest reading that still departs, and one that knows more about why."""
        ratios = {reading: self.ratio(reading, theory) for reading in self.readings}
        worst = max(ratios, key=ratios.__getitem__)
        first = next((r for r in ratios if ratios[r] > max(ALLOWANCE, ratios[worst] / 1e3)), worst)
        # One layer can't show in which of several a cause sits.
        deep = (r for r in (first, *ratios) if r.exhibit.config.layers > 1)
        second = worst if ratios[worst] > 4 * ratios[first] else next(deep, first)
        chosen = list(dict.fromkeys([first, second]))
        if not self.coarse:  # or else one row is too noisy to tell similar causes apart
            chosen = [reading.worst_row(self.answer(reading, theory)) for reading in chosen]
        return Lens(chosen, self.answer)

    def _refined(self, lens: Lens, base: Theory, suspect: Suspect) -> Theory:
        added = len(base)
        starts = [
            self._placed((*base, suspect), added, partial(lens.likeness, base)),
            (*base, suspect.cause(suspect.value)),  # a wrong value can mislead as to the place
        ]
        theory = min((lens.dialled(start, added) for start in starts), key=lens.misfit)
        if lens.misfit(theory) > lens.misfit(base) - 5 * MARGIN:
            return theory
        theory = self._polished(lens, theory)
        if lens.misfit(theory) < CLOSE and not self.holds(theory):
            # It is right on these rows; another reading may know its place or its value better.
            wider = Lens(lens.readings + self._lens(theory).readings, self.answer)
            return self._polished(wider, theory)
        return theory

    def _polished(self, lens: Lens, theory: Theory) -> Theory:
        for index in range(len(theory)):
            theory = lens.tuned(self._placed(theory, index, lens.misfit))
        return theory

    def _placed(self, theory: Theory, index: int, score: Callable[[Theory], float]) -> Theory:
        """Move one cause to the widest stack, layer and part among those that score best."""
        stacks = self.config.stacks
        for axis, options in (
            ("stack", ["", *stacks] if len(stacks) > 1 else [""]),
            ("layer", ["", *LAYERS]),
            ("part", theory[index].cause.parts_of(self.config)),
        ):
            moves = [amended(theory, index, **{axis: option}) for option in options]
            best = min(map(score, moves))
            theory = next(move for move in moves if score(move) <= best + MARGIN)
        return theory


def _answer(reading: Reading, theory: Theory) -> Array:
    return reading.question.answer(altered(reading.question.reference, theory))
