"""Judges `Unmoved`: outputs must not depend on a change.

At one shape most models are exact, so any movement at all is suspect. But a faint leak and a
change of rounding can be equally small. They differ in kind: a leak pushes an output the same way
whatever surrounds the changed tokens, and rounding pushes it anywhere.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Caller
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.judges.judge import Again, Judge, Runs, worst
from redkey_properties.engine.noise import MARGIN
from redkey_spec.inputs import Floats
from redkey_spec.relations import Unmoved

_MOST_REPLAYS = 120
_FEWEST_REPLAYS = 16  # fewer tell nothing; a longer input will give more
_GIVE_UP = 19  # replays, after which pushes that hardly agree will not reach _SURE
_OFTEN = 3  # large moves: one alone may be a near tie in a router, tipped by rounding
_COARSE_TRIES = 5  # movements that are replayed before coarse rounding, which blurs them, is blamed
_LAST_BITS = 32  # roundings: what a few layers make of one last bit
_SURE = 6.0  # pushes of random sign reach this z-score with a probability of about 1e-8


class UnmovedJudge(Judge[Unmoved]):
    def __init__(self, caller: Caller[Any]) -> None:
        super().__init__(caller)
        self._replays = 0  # how many movements were replayed without proving a leak

    def __call__(self, case: Any, unmoved: Unmoved, again: Again[Unmoved]) -> Finding | None:
        model: Runs = self.caller
        if not (moved := self._moved(unmoved)).any():
            return None
        is_leak, largest = self._is_leak(unmoved, moved), float(moved.max())
        if is_leak is None:
            return inconclusive(
                f"An output that should not move did, by {largest:.1e}, but not consistently: "
                f"in {model.precision.name} that may be rounding."
            )
        if not is_leak:
            return None
        if (drift := model.drift(unmoved.before)) <= largest / 2:
            return self._leak(case, unmoved, moved)
        message = f"Outputs that must not move did, by {drift:.1e}, on the same input twice."
        if drift <= model.precision.ceiling:
            return inconclusive(message)
        return self.failure(case, unmoved._replace(after=unmoved.before), (), message)

    def at_first_sight(self, case: Any, unmoved: Unmoved, known: Finding) -> Finding | None:
        moved = self._moved(unmoved)
        is_alike = known.size and moved.max() > max(known.size / 10, MARGIN * self.rounding)
        return self._leak(case, unmoved, moved) if is_alike else None

    def _moved(self, unmoved: Unmoved) -> Floats:
        """[B,T]"""
        model: Runs = self.caller
        if not unmoved.watched.any():
            return np.zeros(unmoved.watched.shape)
        return model.gap(*model.run_both(unmoved.before, unmoved.after)) * unmoved.watched

    def _leak(self, case: Any, unmoved: Unmoved, moved: Floats) -> Finding:
        at = worst(moved)
        slots = np.flatnonzero(unmoved.before.ids[at[0]] != unmoved.after.ids[at[0]]).tolist()
        tokens = f"tokens {slots[0]} to {slots[-1]}" if slots else "another row"
        change = unmoved.change or (f"token {slots[0]}" if len(slots) == 1 else tokens)
        message = (
            f"Changing {change} moved {self.caller.place(case, unmoved, at)} by {moved[at]:.1e} "
            f"(noise: {self.caller.stillness():.0g})."
        )
        return replace(self.failure(case, unmoved, [at], message), size=float(moved[at]))

    def _is_leak(self, unmoved: Unmoved, moved: Floats) -> bool | None:
        """False for rounding, and None if it can't be told."""
        model: Runs = self.caller
        precision, largest, usual = model.precision, float(moved.max()), model.stillness()
        known = max(usual, self.rounding)
        last_bits = max(MARGIN * known, _LAST_BITS * precision.rounding)
        if known and largest <= min(last_bits, precision.floor):
            self.rounding = self.rounding or largest
            return False
        large = largest > precision.ceiling
        if large and not known and moved[moved > 0].min() > precision.floor:
            return True
        consistent, sizes, counted = _replay(model, unmoved, moved)
        near_ties = precision.coarse and known
        often_large = (sizes > precision.ceiling).sum() >= _OFTEN and not near_ties
        # Near ties are rare, so a move beyond rounding in most replays is a leak in any direction.
        usually_beyond = np.quantile(sizes, 0.25) > precision.floor and precision.coarse
        if consistent or often_large or usually_beyond:
            return True
        if counted < _FEWEST_REPLAYS and not large:
            return False
        self._replays += 1
        if not large and (not precision.coarse or self._replays > _COARSE_TRIES):
            self.rounding = largest
        unexplained = (large or not usual) if precision.coarse else (large and not known)
        return None if unexplained else False


def _replay(model: Runs, unmoved: Unmoved, moved: Floats) -> tuple[bool, Floats, int]:
    """Make the same change among other tokens, and watch the outputs that moved most.

    Returns whether they are pushed one way, how far one moved each time, and how many counted.
    """
    largest = np.argsort(-moved, axis=None)[: min(np.count_nonzero(moved), 32)]
    rows, slots = np.unravel_index(largest, moved.shape)
    seen: set[tuple[int, ...]] = set()
    direction = np.zeros((len(rows), 1))
    agreements: list[float] = []
    sizes: list[float] = []
    for turn in range(_MOST_REPLAYS):
        before, after = model.among_other_tokens(unmoved, turn)
        one, other = (both[rows, slots] for both in model.run_both(before, after))  # [cells,D]
        sizes.append(float(model.gap(one[0], other[0])))
        # Among the same tokens an output rounds the same way again, which is no new evidence.
        pasts = [
            (r, s, *before.ids[r, max(s - 3, 0) : s + 1]) for r, s in zip(rows, slots, strict=True)
        ]
        push = _unit((other - one) * np.array([[past not in seen] for past in pasts], np.float64))
        seen.update(pasts)
        if push.any():
            agreements.append(float((push * _unit(direction)).sum()))
            direction = direction + push
        score = sum(agreements) / (np.linalg.norm(agreements) or 1)
        if score >= _SURE:
            return True, np.array(sizes), len(agreements)
        hopeless = turn >= _GIVE_UP and score < 0.3 * turn**0.5
        large = sum(size > model.precision.ceiling for size in sizes)
        if hopeless or (large >= _OFTEN and not model.precision.coarse):
            break
    return False, np.array(sizes), len(agreements)


def _unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths, lengths, 1))
