"""Which known causes, alone or in pairs, make the oracle compute what the subject computes.

A cause is named only if it brings every comparison down to noise. The search itself looks at
single rows, which is what makes some thousand passes affordable.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from redkey_properties.ports.diagnosis.fitting import FaultFitter, amended, fitted
from redkey_properties.ports.faults import LATER_LAYERS, LAYERS, Fault, FaultSet
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.oracles.oracle import size as rms
from redkey_properties.reference.rounding import has_few_bits
from redkey_spec.precision import ALLOWANCE, PRECISIONS

SHORTLIST = 6  # faults that are placed and fitted, of the hundred or so that are screened
BEAM = 3  # single causes that are tried as half of a pair
MARGIN = 0.02  # a smaller gain in a score is chance
CLOSE = np.log(10 * ALLOWANCE)  # a misfit at which a fit is worth holding against everything
CLEAR_GAIN = 5 * MARGIN  # what a cause must gain to be worth placing exactly
# A faint departure is easily brought within the allowance, so a cause must shrink the worst one
# this many times, or else down to the ratio that two sound roundings reach.
SHRINKAGE_OF_WORST, SOUND_RATIO = 32, 1.6
# The rounding of few bits varies little, and 1.6 times it would leave room for another fault.
SOUND_RATIO_OF_FEW_BITS = 1.25
FAINTEST = 1e-3  # of the worst departure: a fit on a fainter one would miss the main cause
LEAST_SIZE = 1e-3  # of the oracle's outputs: all smaller ones count as 0
MUCH_WORSE = 4  # a departure this many times the first one's shows something that it does not


@dataclass(frozen=True)
class Diagnosis:
    fault_sets: list[FaultSet]  # the best first; the comparisons can't tell them apart
    search: "_Search"

    def residual(self, comparison: Comparison) -> float:
        return comparison.distance(self.search.output(comparison, self.fault_sets[0]))

    def explains(self, comparison: Comparison) -> bool:
        return self.search.ratio(comparison, self.fault_sets[0]) <= self.search.limit

    @property
    def cause(self) -> str:
        config = self.search.oracle.config
        best, *equals = (
            ". Also, ".join(fault.words(config) for fault in faults) for faults in self.fault_sets
        )
        others = "".join(f" Or, which these checkpoints can't tell from it: {x}." for x in equals)
        return f"{best[0].upper()}{best[1:]}.{others}"

    @property
    def words(self) -> str:
        """The cause, and its proof."""
        worst = max(self.search.comparisons, key=lambda comparison: comparison.ratio)
        few_bits = self.search.few_bits
        doubt = " So few bits may leave room for a fault of like effect." if few_bits else ""
        return (
            f"{self.cause} With that in {worst.oracle.NAME} too, the residual falls from "
            f"{worst.residual:.1e} to {self.residual(worst):.1e} "
            f"({worst.precision} noise: {worst.rounding:.1e}).{doubt}"
        )


def diagnose(comparisons: Sequence[Comparison], only: FaultSet = ()) -> Diagnosis | None:
    """`only` is one guess to try, in place of a search."""
    if not all(np.isfinite(comparison.residual) for comparison in comparisons):
        return None
    search = _Search(comparisons)
    singles = [only] if only else search.extend((), SHORTLIST)
    found = search.proven(singles)
    if not found and not only:
        found = search.proven(search.refitted_in_each_part(singles[0]))
        found = found or search.proven(search.in_later_layers())
    for single in () if only else singles[: 1 if search.oracle.outline.large else BEAM]:
        found = found or search.proven(search.extend(single, SHORTLIST // 2))
    return Diagnosis(found, search) if found else None


class _Search:
    def __init__(self, comparisons: Sequence[Comparison]) -> None:
        self.comparisons = sorted(comparisons, key=lambda comparison: not comparison.departs)
        self.oracle = self.comparisons[0].oracle
        self.config, self.stacks = self.oracle.config, self.oracle.outline.stacks
        precision = PRECISIONS[comparisons[0].precision]
        self.coarse, self.few_bits = precision.lossy, has_few_bits(precision.name)
        self.allowance = precision.allowance
        worst = max(comparison.ratio for comparison in comparisons)
        sound = SOUND_RATIO_OF_FEW_BITS if self.few_bits else SOUND_RATIO
        self.limit = float(np.clip(worst / SHRINKAGE_OF_WORST, sound, self.allowance))
        self.output = cache(lambda comparison, faults: comparison.expected.with_faults(faults))
        self.noise: Callable[[Comparison, FaultSet], float] = cache(self._noise)

    def _noise(self, comparison: Comparison, faults: FaultSet) -> float:
        expected, precision = comparison.expected, comparison.precision
        moved = expected.rounded(precision, faults) - self.output(comparison, faults)
        noise = comparison.checkpoint.noise(precision, rms(moved) / expected.size)
        return noise.bound / self.allowance

    def ratio(self, comparison: Comparison, faults: FaultSet) -> float:
        """The noise rule once more. A fault can change how much a model rounds."""
        distance = comparison.distance(self.output(comparison, faults))
        # Or else any two faults that leave almost no output would pass for each other.
        size = rms(comparison.outputs) / comparison.expected.size
        usual = comparison.rounding * float(np.clip(size, LEAST_SIZE, 1))
        if self.few_bits and faults and distance < comparison.noise.bound:
            return distance / self.noise(comparison, faults)  # even if less than usual
        if not self.limit * usual < distance < comparison.residual / 2:
            return distance / usual
        return distance / max(self.noise(comparison, faults), usual)

    def holds(self, faults: FaultSet) -> bool:
        return all(self.ratio(comparison, faults) <= self.limit for comparison in self.comparisons)

    def proven(self, candidates: Sequence[FaultSet]) -> list[FaultSet]:
        """Those that hold, with their values rounded: one for each wording, the plainest first."""
        proven = [self._rounded(self._pruned(each)) for each in candidates if self.holds(each)]
        proven.sort(key=lambda faults: (len(faults), len(fitted(faults))))
        proven = [faults for faults in proven if not self._restates(faults, proven[0])]
        return list({tuple(f.words(self.config) for f in each): each for each in proven}.values())

    def _restates(self, faults: FaultSet, plainest: FaultSet) -> bool:
        """Whether a fitted value lands just on a rule. In a coarse format it may be a rival."""
        if len(fitted(faults)) <= len(fitted(plainest)):
            return False
        outputs = (self.output(self.comparisons[0], each) for each in (faults, plainest))
        return not self.coarse or bool(np.allclose(*outputs))

    def _pruned(self, faults: FaultSet) -> FaultSet:
        """Without a cause that adds nothing."""
        return next(filter(self.holds, zip(faults)), faults)

    def _rounded(self, faults: FaultSet) -> FaultSet:
        """The fewest digits that serve as well."""
        for index in fitted(faults):
            values = [0, *(float(f"{faults[index].value:.{n}e}") for n in range(5))]
            simpler = (amended(faults, index, value=value) for value in values)
            faults = next(filter(self.holds, simpler), faults)
        return faults

    def extend(self, base: FaultSet, count: int) -> list[FaultSet]:
        """The most promising candidates that add one cause to `base`, the best first."""
        singles = self.oracle.candidates()
        return self._best_of(singles if base else singles + self._narrower(singles), base, count)

    def in_later_layers(self) -> list[FaultSet]:
        """With no checkpoint of one layer, nothing has told whether the first layer is right."""
        depths = {comparison.checkpoint.outline.depth for comparison in self.comparisons}
        if 1 in depths or self.oracle.outline.large:
            return []
        singles = (fault for fault in self.oracle.candidates() if not fault.cause.whole_model)
        later = [replace(fault, layer=LATER_LAYERS) for fault in singles]
        return self._best_of(later, (), SHORTLIST)

    def _best_of(self, singles: list[Fault], base: FaultSet, count: int) -> list[FaultSet]:
        fitter = self._fitter(base)
        first = FaultFitter(fitter.comparisons[:1], self.output)
        shortlist: dict[object, Fault] = {}
        for fault in sorted(singles, key=lambda f: first.direction_misfit(base, (*base, f))):
            kind = fault.cause, None if fault.cause.fit_range else fault.value
            shortlist.setdefault(kind, fault)
        candidates = [self._refined(fitter, base, f) for f in list(shortlist.values())[:count]]
        return sorted(candidates, key=fitter.misfit)

    def refitted_in_each_part(self, single: FaultSet) -> list[FaultSet]:
        """A larger value in a narrower part can fit so well that neither alone is worth moving."""
        fitter, cause = self._fitter(()), single[0].cause
        parts = cause.parts_among(self.oracle.part_names) if cause.fit_range else []
        moved = [fitter.tuned(amended(single, 0, part=part)) for part in parts]
        return [self._polished(fitter, min(moved, key=fitter.misfit))] if moved else []

    def _narrower(self, faults: list[Fault]) -> list[Fault]:
        """The places in which a cause looks little like the same cause everywhere."""
        faults = [fault for fault in faults if not fault.cause.whole_model]
        if any(c.checkpoint.outline.depth == 1 and not c.departs for c in self.comparisons):
            return [replace(fault, layer=LATER_LAYERS) for fault in faults]
        if len(self.stacks) == 2:
            return [replace(fault, stack="encoder") for fault in faults]
        return []

    def _fitter(self, faults: FaultSet) -> FaultFitter:
        """The simplest comparison that still departs, and one that shows more of why."""
        ratios = {comparison: self.ratio(comparison, faults) for comparison in self.comparisons}
        worst = max(ratios, key=ratios.__getitem__)
        least = max(self.allowance, FAINTEST * ratios[worst])
        first = next((c for c in ratios if ratios[c] > least), worst)
        # One layer can't show in which of several a cause sits.
        deep = (c for c in (first, *ratios) if c.checkpoint.outline.depth > 1)
        second = worst if ratios[worst] > MUCH_WORSE * ratios[first] else next(deep, first)
        chosen = list(dict.fromkeys([first, second]))
        # In a coarse format one row is too noisy to tell similar causes apart. But the few bits
        # that hide all except gross faults also need wide models, on which more rows are dear.
        if not self.coarse or self.few_bits:
            chosen = [c.worst_row(self.output(c, faults)) for c in chosen]
        return FaultFitter(chosen, self.output)

    def _refined(self, fitter: FaultFitter, base: FaultSet, fault: Fault) -> FaultSet:
        added = len(base)
        starts = [
            self._placed((*base, fault), added, partial(fitter.direction_misfit, base)),
            (*base, fault.cause(fault.value)),  # a wrong value can mislead as to the place
        ]
        faults = min((fitter.tuned_from_grid(start, added) for start in starts), key=fitter.misfit)
        if fitter.misfit(faults) > fitter.misfit(base) - CLEAR_GAIN:
            return faults
        faults = self._polished(fitter, faults)
        if fitter.misfit(faults) < CLOSE and not self.holds(faults):
            # It is right on these rows; another comparison may show its place or value better.
            wider = FaultFitter(fitter.comparisons + self._fitter(faults).comparisons, self.output)
            return self._polished(wider, faults)
        return faults

    def _polished(self, fitter: FaultFitter, faults: FaultSet) -> FaultSet:
        for index in range(len(faults)):
            faults = fitter.tuned(self._placed(faults, index, fitter.misfit))
        return faults

    def _placed(self, faults: FaultSet, index: int, score: Callable[[FaultSet], float]) -> FaultSet:
        """Move one cause to the widest stack, layer and part among those that score best."""
        stacks = self.stacks
        if faults[index].cause.whole_model:
            return faults
        for axis, options in (
            ("stack", ["", *stacks] if len(stacks) > 1 else [""]),
            ("layer", ["", *LAYERS]),
            ("part", faults[index].cause.parts_among(self.oracle.part_names)),
        ):
            moves = [amended(faults, index, **{axis: option}) for option in options]
            best = min(map(score, moves))
            faults = next(move for move in moves if score(move) <= best + MARGIN)
        return faults
