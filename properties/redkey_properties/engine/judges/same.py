"""Judges `Same`: two routes must give one answer.

A sharp softmax or a router can magnify rounding a great deal. But that strikes at places that
change with the tokens. A fault returns when they are drawn anew: at the same place, or at many.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Caller, Index
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.judges.judge import Again, Judge, sentence, worst
from redkey_properties.engine.noise import Noise
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS
from redkey_spec.relations import Same

# In a fine format and in a lossy one: the redraws in which a gap must return to its place, and the
# share of the places that are many.
_RETURNS, _MANY = {False: 2, True: 4}, {False: 1 / 20, True: 1 / 4}
_REDRAWS = 6
_SLIGHT = 4  # bounds: such a gap is let go a redraw sooner, if it does not return
_HALF = PRECISIONS["float16"].ceiling  # a gap that not even an undeclared half precision explains
# Near ties that any run may meet, and further ones for each output, router and unit of the bound.
_FREE_TIES, _TIE_RATE = 2, 4


class SameJudge(Judge[Same]):
    def __init__(self, caller: Caller[Any]) -> None:
        super().__init__(caller)
        self._noise: Noise | None = None
        self._typical = 0.0  # the largest mean gap of a relation that held
        self._outputs = self._ties = 0

    def __call__(self, case: Any, same: Same, again: Again[Same]) -> Finding | None:
        noise = self._noise = self.caller.noise(case, same)
        gaps = self.caller.gaps(case, same)
        self._outputs += gaps.size
        if noise.explains(largest := float(gaps.max(initial=0))):
            self._typical = max(self._typical, float(gaps[gaps > 0].mean()) if largest else 0)
        elif largest > noise.stray * noise.bound and not noise.routers:
            return self._departure(case, same, gaps, noise)
        elif finding := self._on_redraws(case, same, gaps, noise, again):
            return finding
        self.rounding = max(self.rounding, largest)
        return None

    def at_first_sight(self, case: Any, same: Same, known: Finding) -> Finding | None:
        noise, gaps = self.caller.noise(case, same), self.caller.gaps(case, same)
        if not isinstance(known.relation, Same):
            return None
        is_alike = gaps.max(initial=0) > max(noise.clear * noise.bound, known.size / 10)
        return self._departure(case, same, gaps, noise) if is_alike else None

    def conclude(self, held: Finding) -> Finding:
        noise = self._noise
        if noise and noise.subtle and self._typical:
            # An effect of a few roundings shows only as last bits that flip, as rounding does.
            hidden = max(2 * self._typical, 4 * noise.precision.rounding)
            if (effect := noise.subtle()) < hidden:
                return inconclusive(
                    f"In {noise.precision.name} the two routes differ by {self._typical:.0e}. That "
                    f"may be rounding, but a token out of place moves outputs by only "
                    f"{effect:.0e}, so a fault could hide in it. Check a float32 copy."
                )
        if self._ties:
            held = held.adding(f"On {self._ties} of the inputs, experts were in a near tie.")
        return super().conclude(held)

    def _on_redraws(
        self, case: Any, same: Same, gaps: Floats, noise: Noise, again: Again[Same]
    ) -> Finding | None:
        at, lossy, limit = worst(gaps), noise.precision.lossy, noise.clear * noise.bound
        there, struck = [], 0
        for turn in range(1, 1 + _REDRAWS):
            drawn = again(turn)
            other = self.caller.gaps(case, drawn) if drawn else np.zeros_like(gaps)
            there.append(float(other[at]) if other.shape == gaps.shape else float(other.max()))
            # A fault that depends on the tokens, such as an expert's capacity, wanders.
            beyond = (other > max(limit, 2 * noise.bound)).sum()
            many = beyond >= max(_MANY[lossy] * np.count_nonzero(gaps), 2)
            struck += bool(many or (not lossy and other.max() > _HALF))
            lasting = sorted(there)[-_RETURNS[lossy]] if turn >= _RETURNS[lossy] else 0
            if struck >= _REDRAWS // 2 or (lasting > limit and lasting > noise.local(same, at)):
                return self._departure(case, same, gaps, noise)
            has_strayed = gaps[at] <= noise.stray * noise.bound and max(there) <= noise.bound
            is_slight = gaps[at] <= _SLIGHT * noise.bound
            if has_strayed and not struck and turn >= _RETURNS[lossy] - is_slight:
                return None
        seen = self._seen(case, same, at, gaps)
        if lasting > noise.bound and noise.clear > 1:
            return inconclusive(f"{seen}: too close to {noise.precision.name} rounding to call.")
        if gaps[at] <= noise.stray * noise.bound:
            return None
        self._ties += 1
        if self._ties > _FREE_TIES + _TIE_RATE * self._outputs * noise.routers * noise.bound:
            note = "Few outputs depart, but too many for near ties between experts."
            return self._departure(case, same, gaps, noise).plus(note=note)
        doubt = f"{seen}, but not with other tokens. A near tie between experts does that"
        return None if noise.certain else inconclusive(f"{doubt}; without experts it is a fault.")

    def _departure(self, case: Any, same: Same, gaps: Floats, noise: Noise) -> Finding:
        at = worst(gaps)
        allowed = f" ({noise})" if np.isfinite(gaps[at]) else ""
        finding = self.failure(case, same, [at], f"{self._seen(case, same, at, gaps)}{allowed}.")
        return replace(finding, size=float(gaps[at]))

    def _seen(self, case: Any, same: Same, at: Index, gaps: Floats) -> str:
        place = self.caller.place(case, same, at) or "the result"
        if same.complaint:
            return sentence(same.complaint.format(place=place, gap=gaps[at]))
        if not np.isfinite(gaps[at]):
            return sentence(f"{place} is not finite in one of {same.between}")
        return sentence(f"{place} differs by {gaps[at]:.1e} between {same.between}")
