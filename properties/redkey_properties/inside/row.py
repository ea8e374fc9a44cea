"""One row of tokens, through a model and through its original, with their tensors kept.

Rounding adds up along the layers, and at the outputs it hides gross faults. So the original is
*forced*: each of its tensors that has a match in the model is given the model's values. Every
match then shows the error of one module alone, beside that module's own rounding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.noise import FLOAT32, of_rotary_angles
from redkey_properties.frameworks.lookups import uncompiled
from redkey_properties.inside.watching import See, Spot, Trace, kept_slots, watched_modules
from redkey_properties.models.harness.calls import ModelCalls
from redkey_spec.claims import numerics
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.precision import Precision
from redkey_spec.relations import Exact, all_hold

# Runs the original in a precision while it is watched, and returns its outputs [1,T,D].
Original = Callable[[ModelInputs, str, See], Any]

_NEARER = 1.2  # times, for one run of the original to be clearly the nearer to the model


@dataclass(frozen=True, eq=False)
class Match:
    """One tensor of each, and how far apart they are at each kept slot."""

    ours: Spot
    theirs: Spot
    length: int  # of its row
    gaps: Floats
    bounds: Floats
    of_experts: bool  # whether it is made by experts whose choice was forced

    @property
    def relation(self) -> Exact:
        return numerics.each_module(self.gaps, self.bounds, str(self.ours), self.of_experts)

    def is_beside(self, other: "Match") -> bool:
        return not self.ours.is_input and self.ours[:2] == other.ours[:2] and other.departs

    @cached_property
    def departs(self) -> bool:
        return not all_hold(self.relation)


class WatchedRow:
    def __init__(
        self, model: ModelCalls, original: Original, precision: Precision, inputs: ModelInputs
    ) -> None:
        self.model, self._original, self.precision, self.inputs = model, original, precision, inputs
        self.lengths = inputs.ids.shape[1], inputs.source.shape[1]
        with (
            Trace(self.lengths) as self.ours,
            uncompiled(),
            watched_modules(model.subject.forward, self.ours),
        ):
            returned = model.returned(inputs)
        self.outputs = self._kept(returned)

    def original(self, precision: str, forced: Mapping[Spot, Any]) -> tuple[Trace, Floats]:
        with Trace(self.lengths, forced) as trace:
            return trace, self._kept(self._original(self.inputs, precision, trace))

    def forcing(self, matches: list[Match]) -> dict[Spot, Any]:
        return {match.theirs: self.ours.values[match.ours] for match in matches}

    def _kept(self, returned: Any) -> Floats:
        return self.model.narrow(returned, "forward", self.inputs)[0, kept_slots(self.lengths[0])]

    def compared(self, matched: Mapping[Spot, Spot]) -> tuple[list[Match], Trace]:
        values, precision = self.ours.values, self.precision
        forced = {theirs: values[ours] for ours, theirs in matched.items() if ours in values}
        exact = self.original("float32", forced)[0]
        rounded = self.original(precision.name, forced)[0] if precision.lossy else exact
        far = of_rotary_angles(int(self.inputs.positions.max()))
        least = far + max(precision.allowance * precision.rounding / 2, FLOAT32.floor)
        found, choices = [], 0
        for ours, theirs in matched.items():
            if ours in values and theirs in exact.values and theirs in rounded.values:
                noise = gaps_between(exact.values[theirs], rounded.values[theirs])
                bounds = (precision.allowance * np.maximum(noise, np.median(noise))).clip(least)
                gaps = gaps_between(exact.values[theirs], values[ours])
                width, is_choice = values[ours].shape[1], ours in self.ours.choices
                of_experts = 0 < choices < width and not is_choice
                # Near ties change some choices. Wrong ones show in the weights that go with them.
                gaps = np.zeros_like(gaps) if is_choice else gaps
                choices = width if is_choice else choices * (not of_experts)
                found.append(Match(ours, theirs, self.ours.lengths[ours], gaps, bounds, of_experts))
        return found, exact

    def is_real(self, match: Match, found: list[Match]) -> bool:
        """Whether the model's values there lead on to its later ones, and matter to the outputs.

        Two tensors may look alike and differ by design, as where a bias is added a step later.
        """
        index, values = found.index(match), self.ours.values
        # What differs by design does so at every token.
        if not np.isfinite(match.gaps).all() or not replace(match, of_experts=False).departs:
            return True
        before = self.forcing(found[:index])
        plain, without = self.original("float32", before)
        # A module's outputs may make sense only together, as a cosine and its sine do.
        together = [each for each in found[index:] if each is match or match.is_beside(each)]
        patched, with_it = self.original("float32", before | self.forcing(together))
        later = [
            (values[each.ours], plain.values[each.theirs], patched.values[each.theirs])
            for each in found[index + 1 :]
            if each not in together
            and each.theirs in plain.values
            and each.theirs in patched.values
        ]
        for ours, one, other in (*later, (self.outputs, without, with_it)):
            if gaps_between(other, ours).mean() > _NEARER * gaps_between(one, ours).mean():
                return False
        # It must move the outputs further than an error at the level of the noise does.
        exact, allowance = plain.values[match.theirs], self.precision.allowance
        errors = self.model.trial.rng.normal(size=exact.shape) * match.bounds[:, None] / allowance
        noisy = exact + exact.new_tensor(errors) * exact.square().mean(1, keepdim=True).sqrt()
        by_noise = self.original("float32", before | {match.theirs: noisy})[1]
        return bool(
            gaps_between(without, with_it).mean() > 2 * gaps_between(without, by_noise).mean()
        )


def gaps_between(exact: Any, other: Any) -> Floats:
    """[slots,D] -> [slots], as `Gap` has them, on the tensors' own device."""
    other = frameworks.beside(other, exact)
    sizes, gaps = (frameworks.to_numpy((x * x).sum(-1)) ** 0.5 for x in (exact, other - exact))
    gaps = gaps / np.maximum(sizes, np.median(sizes)).clip(1e-30)
    return np.where(np.isnan(gaps), np.inf, gaps)
