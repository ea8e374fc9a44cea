"""Searching among many causes of wrong numbers: with fitted values, in places, and in pairs.

Guesses are compared on a few outputs, which is what makes some thousand runs affordable. One is
named only if it reproduces them all. Scores are logarithms, and lower is better.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.engine.diagnose import Cause, Guess, Inquiry
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.noise import size
from redkey_spec.inputs import Floats
from redkey_spec.precision import ALLOWANCE

Guesses = tuple[Any, ...]  # one `Guess`, or a pair

_SHORTLIST = 6  # guesses that are placed and fitted, of the hundred or so that are screened
_MARGIN = 0.02  # a smaller gain in a score is chance
_CLEAR_GAIN = 5 * _MARGIN  # what a cause must gain to be worth placing exactly
_CLOSE = np.log(10 * ALLOWANCE)  # a misfit at which a fit is worth holding against more outputs
_LEAST_RATIO = 0.1  # of the rounding: a closer fit is luck, and must not outweigh other excerpts
_MOST_STEPS, _LEAST_GAIN = 10, 0.02  # of a fit, which converges in a few if the cause is right
_REACH = 4  # times its size, by which a value may move in the first step
_NUDGE = 1e-4  # of its size, to take a slope
_SIZE_OF_ZERO = 1e-7  # that of a small epsilon


class Excerpt(NamedTuple):
    """A few of the subject's outputs, and the oracle that should give them."""

    outputs: Floats
    rounding: float  # the RMS by which that alone moves them
    oracle: Callable[[Guesses], Floats]  # with these mistakes built in


class Fitting(Inquiry):
    """A kind says how its oracle is run, where a cause may sit, and what counts as reproduced."""

    lossy = False  # whether rounding leaves room for rivals of only like effect
    beam = 3  # single causes that are tried as half of a pair

    def __init__(self) -> None:
        super().__init__()
        self._holding: dict[object, Guesses] = {}  # by the last guess's kind
        self._rivals_in: Collection[str] = ()

    @abstractmethod
    def guesses(self, causes: Sequence[Cause], second: bool) -> Sequence[Guess]:
        """Those worth screening, alone or as the `second` of a pair."""

    def unlikely_guesses(self, causes: Sequence[Cause]) -> Sequence[Guess]:
        """To screen if none of the others will do alone."""
        return []

    @abstractmethod
    def places(self, guess: Any) -> Mapping[str, Sequence[Any]]:
        """For each field that confines a guess, its values from the widest. The finest is last."""

    @abstractmethod
    def excerpts(self, guesses: Guesses) -> list[Excerpt]:
        """Those that tell most about what these leave unexplained, the cheapest first."""

    @abstractmethod
    def reproduces(self, guesses: Guesses) -> bool: ...

    @abstractmethod
    def said(self, guesses: Guesses) -> str: ...

    def search(self, causes: Iterable[Cause]) -> None:
        causes = list(causes)
        singles = self._extended((), self.guesses(causes, second=False), _SHORTLIST)
        if singles and not self.found:
            self.consider(self._refitted_in_each_place(singles[0]))
        if not self.found:
            self._extended((), self.unlikely_guesses(causes), _SHORTLIST)
        for single in singles[: self.beam]:
            if not self.found:
                self._extended(single, self.guesses(causes, second=True), _SHORTLIST // 2)
        self._tidy()

    def consider(self, guesses: Guesses) -> None:
        """Once one reproduces the subject, only its rivals in the same part are still tried."""
        if self.reproduces(guesses):
            self._rivals_in = self._rivals_in if self.found else guesses[-1].cause.parts
            self._holding[_kind(guesses[-1])] = guesses
            self.found = list(self._holding.values())

    def named_in(self, failure: Finding) -> Finding:
        """Only their ids. The kind puts the words where it wants them."""
        ids = (guess.cause.id for guesses in self.found for guess in guesses)
        return replace(failure, causes=tuple(dict.fromkeys([*failure.causes, *ids])))

    def _extended(self, base: Guesses, guesses: Sequence[Guess], count: int) -> list[Guesses]:
        """The most promising ways to add one cause to `base`, the best first."""
        if not guesses:
            return []
        excerpts, candidates = self.excerpts(base), []
        shortlist = self._screened(excerpts[:1], base, guesses)
        if self.found and not self.lossy:
            return []
        for guess in shortlist[:count]:
            if guess.cause.may_be_in(self._rivals_in):
                candidates.append(self._refined(excerpts, base, guess))
                self.consider(candidates[-1])
        return sorted(candidates, key=partial(_misfit, excerpts))

    def _screened(self, few: list[Excerpt], base: Guesses, guesses: Sequence[Guess]) -> list[Guess]:
        """The best of each kind, by one run of each. One may be right just as it is."""
        scores, right = {}, min(np.log(ALLOWANCE), _misfit(few, base) - _CLEAR_GAIN)
        for guess in guesses:
            if guess.cause.may_be_in(self._rivals_in):
                scores[guess] = _direction_misfit(few, base, both := (*base, guess))
                if _kind(guess) not in self._holding and _misfit(few, both) < right:
                    self.consider(both)
        shortlist: dict[object, Guess] = {}
        for guess in sorted(scores, key=scores.__getitem__):
            shortlist.setdefault(_kind(guess), guess)
        return list(shortlist.values())

    def _refined(self, excerpts: list[Excerpt], base: Guesses, guess: Guess) -> Guesses:
        added, misfit = len(base), partial(_misfit, excerpts)
        widest = {field: values[0] for field, values in self.places(guess).items()}
        starts = [
            self._placed((*base, guess), added, partial(_direction_misfit, excerpts, base)),
            (*base, replace(guess, **widest)),  # a wrong value can mislead as to the place
        ]
        fits = (_tuned(excerpts, _from_grid(excerpts, start, added)) for start in starts)
        guesses = min(fits, key=misfit)
        if misfit(guesses) > misfit(base) - _CLEAR_GAIN:
            return guesses
        guesses = self._polished(excerpts, guesses)
        if misfit(guesses) < _CLOSE and not self.reproduces(guesses):
            # It is right on these outputs; others may show its place or value better.
            return self._polished(excerpts + self.excerpts(guesses), guesses)
        return guesses

    def _refitted_in_each_place(self, single: Guesses) -> Guesses:
        """A larger value in a narrower place can fit so well that neither alone is worth moving."""
        if not _fitted(single) or not (places := self.places(single[0])):
            return single
        excerpts, (field, values) = self.excerpts(()), list(places.items())[-1]
        moved = (_tuned(excerpts, _amended(single, 0, **{field: value})) for value in values)
        return self._polished(excerpts, min(moved, key=partial(_misfit, excerpts)))

    def _polished(self, excerpts: list[Excerpt], guesses: Guesses) -> Guesses:
        for index in range(len(guesses)):
            guesses = _tuned(excerpts, self._placed(guesses, index, partial(_misfit, excerpts)))
        return guesses

    def _placed(self, guesses: Guesses, index: int, score: Callable[[Guesses], float]) -> Guesses:
        """Move one cause to the widest place among those that score best."""
        for field, values in self.places(guesses[index]).items():
            moves = [_amended(guesses, index, **{field: value}) for value in values]
            best = min(scores := list(map(score, moves)))
            guesses = moves[int(np.argmax(np.array(scores) <= best + _MARGIN))]
        return guesses

    def _tidy(self) -> None:
        """What was found, with its values rounded: one for each wording, the plainest first."""
        if not self.found:
            return
        excerpts = self.excerpts(())
        if len(self.found) > 1 and self.lossy:
            self.found.sort(key=partial(_misfit, excerpts))
        found = [
            self._rounded(next(filter(self.reproduces, zip(each)), each)) for each in self.found
        ]
        found.sort(key=lambda guesses: (len(guesses), len(_fitted(guesses))))

        def restates(guesses: Guesses) -> bool:
            """Whether a fitted value lands just on a rule. In a lossy format it may be a rival."""
            if len(_fitted(guesses)) <= len(_fitted(found[0])):
                return False
            oracle = excerpts[0].oracle
            return not self.lossy or np.allclose(oracle(guesses), oracle(found[0]))

        self.found = list({self.said(each): each for each in found if not restates(each)}.values())

    def _rounded(self, guesses: Guesses) -> Guesses:
        """The fewest digits that serve as well."""
        for index in _fitted(guesses):
            values = [0, *(float(f"{guesses[index].value:.{n}e}") for n in range(5))]
            simpler = (_amended(guesses, index, value=value) for value in values)
            guesses = next(filter(self.reproduces, simpler), guesses)
        return guesses


def _kind(guess: Guess) -> object:
    return guess.cause, None if guess.cause.fit_range else guess.value


def _amended(guesses: Guesses, index: int, **changes: Any) -> Guesses:
    return (*guesses[:index], replace(guesses[index], **changes), *guesses[index + 1 :])


def _fitted(guesses: Guesses) -> list[int]:
    """The indexes of those whose value is fitted."""
    return [index for index, guess in enumerate(guesses) if guess.cause.fit_range]


def _misfit(excerpts: list[Excerpt], guesses: Guesses) -> float:
    """The mean logarithm of what is left, in units of rounding."""
    return _mean_log([size(e.outputs - e.oracle(guesses)) / e.rounding for e in excerpts])


def _direction_misfit(excerpts: list[Excerpt], base: Guesses, guesses: Guesses) -> float:
    """The misfit if the added cause could be turned up or down: does it point the right way?"""
    ratios = []
    for outputs, rounding, oracle in excerpts:
        before = oracle(base).ravel()
        step, gap = oracle(guesses).ravel() - before, outputs.ravel() - before
        # Any two gross faults are alike in that they undo the right output. Discount that.
        aside = _without(_without(gap, before), _without(step, before))
        ratios += [size(_without(gap, step)) / rounding, size(aside) / rounding]
    return _mean_log(ratios)


def _from_grid(excerpts: list[Excerpt], guesses: Guesses, index: int) -> Guesses:
    grid = fit_range.grid if (fit_range := guesses[index].cause.fit_range) else ()
    settings = (_amended(guesses, index, value=float(value)) for value in grid)
    return min([guesses, *settings], key=partial(_misfit, excerpts))


def _tuned(excerpts: list[Excerpt], guesses: Guesses) -> Guesses:
    """Fit all values together."""
    if not (indexes := _fitted(guesses)):
        return guesses
    from scipy.optimize import least_squares  # slow to import, and only a failure needs it

    def at(point: Floats) -> Guesses:
        moved = guesses
        for index, steps in zip(indexes, (point - _REACH).tolist(), strict=True):
            start = guesses[index].value
            moved = _amended(moved, index, value=start + steps * (abs(start) or _SIZE_OF_ZERO))
        return moved

    # Weighted so, least squares descends the mean logarithm.
    scales = [size(each.outputs - each.oracle(guesses)) or 1 for each in excerpts]

    def gaps(point: Floats) -> Floats:
        left = ((each.outputs - each.oracle(at(point))).ravel() for each in excerpts)
        return np.concatenate([gap / scale for gap, scale in zip(left, scales, strict=True)])

    start = np.full(len(indexes), float(_REACH))  # scipy's first step is at most this long
    try:
        fit = least_squares(
            gaps, start, diff_step=_NUDGE / start, ftol=_LEAST_GAIN, max_nfev=_MOST_STEPS
        )
    except ValueError:  # the oracle gives no numbers near this value
        return guesses
    return min(guesses, at(fit.x), key=partial(_misfit, excerpts))


def _mean_log(ratios: list[float]) -> float:
    score = float(np.log(np.maximum(ratios, _LEAST_RATIO)).mean())
    return score if np.isfinite(score) else np.inf


def _without(x: Floats, direction: Floats) -> Floats:
    length = direction @ direction
    return np.asarray(x - direction * (x @ direction / length)) if length else x
