"""Which known causes, alone or in pairs, make the oracle compute what the subject computes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.diagnose import diagnose
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.fitting import Excerpt, Fitting
from redkey_properties.engine.noise import size
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.budget import TWO_CORES
from redkey_properties.ports.causes.table import LATER_LAYERS, LAYERS, Fault, FaultSet
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.oracles.oracle import real_tokens
from redkey_properties.reference.rounding import has_few_bits

_COST = 30_000, 30_000, 1_000_000  # of one search, in nominal milliseconds, by profile
_MOST_RUNS = 10_000  # of the oracle
_KEPT = 128  # of their outputs
# A faint departure is easily brought within the allowance, so a cause must shrink the worst one
# this many times, or else down to the ratio that two sound roundings reach.
SHRINKAGE_OF_WORST, SOUND_RATIO = 32, 1.6
# The rounding of few bits varies little, and 1.6 times it would leave room for another fault.
_SOUND_RATIO_OF_FEW_BITS = 1.25
_FAINTEST = 1e-3  # of the worst departure: a fit on a fainter one would miss the main cause
_LEAST_SIZE = 1e-3  # of the oracle's outputs: all smaller ones count as 0
_MUCH_WORSE = 4  # a departure this many times the first one's shows something that it does not


class Departure(Fitting):
    """Comparisons of which some depart. A cause must bring each of them down to rounding."""

    def __init__(self, comparisons: Sequence[Comparison]) -> None:
        super().__init__()
        self.comparisons = sorted(comparisons, key=lambda comparison: not comparison.departs)
        self.oracle, precision = self.comparisons[0].oracle, comparisons[0].noise.precision
        self.lossy, self.few_bits = precision.lossy, has_few_bits(precision.name)
        self.beam = 1 if self.oracle.outline.large else self.beam
        self.allowance = precision.allowance
        self.worst = max(comparisons, key=lambda comparison: comparison.ratio)
        sound = _SOUND_RATIO_OF_FEW_BITS if self.few_bits else SOUND_RATIO
        self.limit = float(np.clip(self.worst.ratio / SHRINKAGE_OF_WORST, sound, self.allowance))
        self._output, self._ratio = lru_cache(_KEPT)(self._run), cache(self._left)
        self._excerpts = cache(self._chosen)

    def searched(
        self, failure: Finding, runs: int = _MOST_RUNS, parts: Collection[str] = ()
    ) -> Finding:
        """The failure, with the ids of what is `found`."""
        if not np.isfinite(self.worst.residual):
            return failure
        return diagnose(failure, self.oracle.causes, self, budget=runs, parts=parts)

    def affordable_runs(self, trial: Trial[Any]) -> int:
        length = real_tokens(self.comparisons[0].expected.inputs).shape[1]
        run = TWO_CORES.cost(self.oracle.outline.parameters, 1, length)
        return min(int(trial.effort(*_COST) / run), _MOST_RUNS)

    def is_due_to(self, faults: FaultSet) -> bool:
        """One guess, in place of a search."""
        if faults and np.isfinite(self.worst.residual):
            self.consider(faults)
        return bool(self.found)

    # What was found.

    def residual(self, comparison: Comparison) -> float:
        return comparison.distance(self._output(comparison, self.found[0]))

    def explains(self, comparison: Comparison) -> bool:
        return self._ratio(comparison, self.found[0]) <= self.limit

    @property
    def cause(self) -> str:
        best, *equals = map(self.said, self.found)
        others = "".join(f" Or, which these checkpoints can't tell from it: {x}." for x in equals)
        return f"{best[0].upper()}{best[1:]}.{others}"

    @property
    def words(self) -> str:
        """The cause, and its proof; or that there is none."""
        if not self.found:
            if self.cut_short:
                return f"This is unexplained: {self.runs:,} runs of the oracle found no cause."
            return f"This is unexplained{': no known cause or pair fits' * bool(self.runs)}."
        worst = self.worst
        doubt = " So few bits may leave room for a fault of like effect." if self.few_bits else ""
        return (
            f"{self.cause} With that in {worst.oracle.NAME} too, the residual falls from "
            f"{worst.residual:.1e} to {self.residual(worst):.1e} "
            f"({worst.precision} noise: {worst.rounding:.1e}).{doubt}"
        )

    # For the search.

    def said(self, guesses: FaultSet) -> str:
        return ". Also, ".join(fault.words(self.oracle.config) for fault in guesses)

    def guesses(self, causes: Sequence[Any], second: bool) -> list[Fault]:
        config, names = self.oracle.config, self.oracle.names
        faults = [fault for cause in causes for fault in cause.faults(config, names)]
        # These are the places in which a cause looks little like the same cause everywhere.
        movable = [] if second else [fault for fault in faults if not fault.cause.whole_model]
        if any(c.checkpoint.outline.depth == 1 and not c.departs for c in self.comparisons):
            return faults + [replace(fault, layer=LATER_LAYERS) for fault in movable]
        if len(self.oracle.outline.stacks) == 2:
            return faults + [replace(fault, stack="encoder") for fault in movable]
        return faults

    def unlikely_guesses(self, causes: Sequence[Any]) -> list[Fault]:
        """With no checkpoint of one layer, nothing has told whether the first layer is right."""
        depths = {comparison.checkpoint.outline.depth for comparison in self.comparisons}
        if 1 in depths or self.oracle.outline.large:
            return []
        faults = self.guesses([cause for cause in causes if not cause.whole_model], second=True)
        return [replace(fault, layer=LATER_LAYERS) for fault in faults]

    def places(self, guess: Fault) -> Mapping[str, Sequence[str]]:
        if guess.cause.whole_model:
            return {}
        stacks = self.oracle.outline.stacks
        return {
            "stack": ["", *stacks] if len(stacks) > 1 else [""],
            "layer": ["", *LAYERS],
            "place": guess.cause.places_among(self.oracle.names),
        }

    def excerpts(self, guesses: FaultSet) -> list[Excerpt]:
        return self._excerpts(guesses)

    def reproduces(self, guesses: FaultSet) -> bool:
        return all(self._ratio(each, guesses) <= self.limit for each in self.comparisons)

    def _chosen(self, faults: FaultSet) -> list[Excerpt]:
        """The simplest comparison that still departs, and one that shows more of why."""
        ratios = {comparison: self._ratio(comparison, faults) for comparison in self.comparisons}
        worst = max(ratios, key=ratios.__getitem__)
        least = max(self.allowance, _FAINTEST * ratios[worst])
        first = next((c for c in ratios if ratios[c] > least), worst)
        # One layer can't show in which of several a cause sits.
        deep = (c for c in (first, *ratios) if c.checkpoint.outline.depth > 1)
        second = worst if ratios[worst] > _MUCH_WORSE * ratios[first] else next(deep, first)
        chosen = list(dict.fromkeys([first, second]))
        # In a coarse format one row is too noisy to tell similar causes apart. But the few bits
        # that hide all except gross faults also need wide models, on which more rows are costly.
        if not self.lossy or self.few_bits:
            chosen = [c.worst_row(self._output(c, faults)) for c in chosen]
        return [
            Excerpt(c.outputs, c.rounding * c.expected.size, partial(self._output, c))
            for c in chosen
        ]

    def _run(self, comparison: Comparison, faults: FaultSet) -> Array:
        if faults:
            self.spend()
        return comparison.expected.with_faults(faults)

    def _left(self, comparison: Comparison, faults: FaultSet) -> float:
        """What these faults leave, in units of rounding. A fault can change how much that is."""
        expected, output = comparison.expected, self._output(comparison, faults)

        def rounding() -> float:
            self.spend()
            moved = size(expected.rounded(comparison.precision, faults) - output) / expected.size
            return comparison.checkpoint.noise(comparison.precision, moved).bound / self.allowance

        distance = comparison.distance(output)
        # Or else any two faults that leave almost no output would pass for each other.
        share = np.clip(size(comparison.outputs) / expected.size, _LEAST_SIZE, 1)
        usual = comparison.rounding * float(share)
        if self.few_bits and faults and distance < comparison.noise.bound:
            return distance / rounding()  # even if less than usual
        if not self.limit * usual < distance < comparison.residual / 2:
            return distance / usual
        return distance / max(rounding(), usual)
