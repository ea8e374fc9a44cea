"""The cause of a departure, searched for in the first module that departs.

The oracle is given the model's tensors up to that module, and stops after it. So a run costs a
part of a pass, and a fault stands out from that module's rounding alone.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import diagnose
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.fitting import Excerpt, Fitting
from redkey_properties.engine.noise import rms
from redkey_properties.frameworks import to_numpy
from redkey_properties.inside.looking import Inside, Look
from redkey_properties.inside.watching import Spot, Trace
from redkey_properties.models.harness.budget import TWO_CORES
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.ports.causes.table import Fault, FaultSet, Part
from redkey_properties.ports.diagnosis.departure import SHRINKAGE_OF_WORST, SOUND_RATIO
from redkey_properties.ports.oracles.oracle import Oracle
from redkey_spec.claims import numerics
from redkey_spec.inputs import Floats

_COST = 4000, 10_000, 300_000  # of the search, in nominal milliseconds, by profile
_MOST_RUNS = 400
_LEAST_SHARE = 0.03  # of a pass, that a run costs
# By words in the name that the oracle has for a module.
_PARTS = {
    r"norm|ln_": [Part.NORM],
    r"att(n|ention)|cross|rotary": [Part.ATTENTION, Part.POSITION],
    r"mlp|ffn|feed_forward|intermediate|DenseRelu|expert|router": [Part.FEED_FORWARD, Part.ROUTING],
    r"embed|wte|wpe|tokens": [Part.EMBEDDING, Part.POSITION],
}


class _Reached(BaseException):  # not an Exception, which an oracle takes for a fault's own
    pass


class _Module:
    """One of the model's tensors [slots,D] on one row, and what the oracle makes there."""

    def __init__(self, oracle: Oracle, look: Look, spot: Spot) -> None:
        assert look.row
        index = [match.theirs for match in look.matches].index(spot)
        self._oracle, self._row, self._match = oracle, look.row, look.matches[index]
        self._forced = look.row.forcing(look.matches[:index])
        ours = to_numpy(look.row.ours.values[self._match.ours])
        # Each token is divided by its size, so that they weigh alike.
        self._sizes = np.maximum(rms(ours), np.median(rms(ours)))[:, None]
        self.ours, self.theirs = ours / self._sizes, cache(self._run)
        self.rounding = self._match.bounds / look.row.precision.allowance  # [slots]
        self.share = max(index / len(look.matches), _LEAST_SHARE)

    def ratio(self, faults: FaultSet) -> float:
        """What these faults leave, in units of rounding."""
        gaps = rms(self.ours - self.theirs(faults))
        gap, rounding = numerics.telling_gap(gaps, self.rounding, self._match.of_experts)
        return gap / rounding if np.isfinite(gap) else np.inf

    def _run(self, faults: FaultSet) -> Floats:
        def reached() -> Any:
            spot, first = trace.sightings[-1] if trace.sightings else (None, None)
            return trace.values[first] if first and spot == self._match.theirs else None

        def see(*sighting: Any) -> None:
            trace(*sighting)
            if reached() is not None:
                raise _Reached

        with Trace(self._row.lengths, self._forced) as trace, suppress(_Reached):
            self._oracle.on_a_row(self._row.inputs, "float32", see, faults)
        values = to_numpy(np.nan if reached() is None else reached())
        fits = values.shape == self.ours.shape
        return np.asarray((values if fits else self.ours * np.nan) / self._sizes)


class _AtAModule(Fitting):
    beam = 0

    def __init__(self, oracle: Oracle, look: Look, short: Look) -> None:
        """If the same module agrees on the `short` row, a cause must leave it so."""
        super().__init__()
        assert look.first
        assert look.row
        spot, precision = look.first.theirs, look.row.precision
        self.oracle, self.module, self.lossy = oracle, _Module(oracle, look, spot), precision.lossy
        agrees = any(each.theirs == spot and not each.departs for each in short.matches)
        self._agreeing = _Module(oracle, short, spot) if agrees else None
        self._allowance, self._tried = precision.allowance, set[FaultSet]()

    def guesses(self, causes: Sequence[Any], second: bool) -> list[Fault]:
        faults = (
            f for cause in causes for f in cause.faults(self.oracle.config, self.oracle.names)
        )
        # The module is known, so a cause that may be everywhere needs no place.
        faults = (fault for fault in faults if not (fault.place and "" in fault.cause.places))
        return [fault for fault in faults if self._spares_the_short_row((fault,))]

    def places(self, guess: Fault) -> Mapping[str, Sequence[str]]:
        return {}

    def excerpts(self, guesses: FaultSet) -> list[Excerpt]:
        return [Excerpt(self.module.ours, float(rms(self.module.rounding)), self._theirs)]

    def reproduces(self, guesses: FaultSet) -> bool:
        self._theirs(guesses)
        before = self.module.ratio(())
        limit = np.clip(before / SHRINKAGE_OF_WORST, SOUND_RATIO, self._allowance)
        return bool(self.module.ratio(guesses) <= limit) and self._spares_the_short_row(guesses)

    def said(self, guesses: FaultSet) -> str:
        return guesses[0].words(self.oracle.config)

    def _theirs(self, faults: FaultSet) -> Floats:
        if faults not in self._tried:
            self.spend()
            self._tried.add(faults)
        return self.module.theirs(faults)

    def _spares_the_short_row(self, faults: FaultSet) -> bool:
        return not self._agreeing or self._agreeing.ratio(faults) <= self._allowance


def searched_inside(failure: Finding, inside: Inside, case: ModelCase, oracle: Oracle) -> Finding:
    """With the cause that reproduces the first module that departs, or with why there is none."""
    look = inside.look(case)
    search = _AtAModule(oracle, look, inside.look(inside.short_row))
    run = search.module.share * TWO_CORES.cost(
        oracle.outline.parameters, 1, inside.fitted(case).length
    )
    runs = min(int(inside.model.trial.effort(*_COST) / run), _MOST_RUNS)
    parts = [
        part
        for words in _PARTS
        if re.search(words, look.modules[1], re.I)
        for part in _PARTS[words]
    ]
    failure = diagnose(failure, oracle.causes, search, budget=runs, parts=parts)
    if search.found:
        causes = "; or, which it can't be told from there, ".join(map(search.said, search.found))
        return failure.plus(note=f"Likely cause, as it reproduces that module: {causes}.")
    if search.cut_short:
        advice = "`--profile thorough` searches for longer."
        return failure.plus(
            note=f"This is unexplained after {runs:,} runs of that module. {advice}"
        )
    return failure.plus(note="This is unexplained: no known cause fits that module.")
