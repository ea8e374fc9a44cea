"""The draws that the claims share, and the order of the settings that they follow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import permutations
from math import ceil, inf

from redkey_properties.engine.statistics import at_least
from redkey_properties.engine.trial import Trial
from redkey_properties.sampling.harness.counts import LENIENT, explains
from redkey_properties.sampling.harness.designs import MOST_LOGITS, Design, plan
from redkey_properties.sampling.harness.draws import Draws, draw
from redkey_properties.sampling.harness.expected import Steps, expect
from redkey_properties.sampling.harness.rounding import rounds_logits
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claims import sampling
from redkey_spec.claims.sampling import Counts

_SECOND_LOOK = 10  # times a design's draws, after a stray draw that rounding could explain
_MOST_AGAIN = 200_000  # draws, in a second look
_DOUBTFUL = 1e-7  # above the level of any one test of a claim, so no claim fails what passes this


class DesignSample:
    """Draws from each design, beside what these steps make of its logits."""

    def __init__(self, trial: Trial[Sampler], steps: Steps, designs: Sequence[Design]) -> None:
        self.trial, self.steps = trial, steps
        self.draws = dict(zip(designs, draw(trial, designs), strict=True))
        self.expected = {design: expect(design.logits, steps) for design in designs}
        self.finite = [design for design in designs if design.rest > -inf]
        self.second_looks: list[Draws] = []
        self.for_strays, self.for_the_edge = cache(self._for_strays), cache(self._for_the_edge)

    def counts(self, design: Design) -> Counts:
        return self.draws[design].against(self.expected[design])

    @property
    def evidence(self) -> list[Draws]:
        """All so far that an explanation must fit."""
        return [*(self.draws[design] for design in self.finite), *self.second_looks]

    def looked_into(self) -> Iterator[Draws]:
        """The evidence, and then the second looks that the claims will need, if they are wanted."""
        yield from self.evidence
        for design in self.finite:
            taken = len(self.second_looks)
            self.for_strays(design)
            self.for_the_edge(design)
            yield from self.second_looks[taken:]

    def again(self, design: Design, draws: int) -> Draws:
        affordable = int(min(self.trial.effort(*MOST_LOGITS) / design.width, _MOST_AGAIN))
        self.second_looks += draw(self.trial, [replace(design, draws=min(draws, affordable))])
        return self.second_looks[-1]

    def to_judge_for_strays(self, designs: list[Design]) -> list[Design]:
        """One clear case spares the rest a second look. That of fewest tokens reads best."""
        for look in self.counts, self.for_strays:
            for design in sorted(designs, key=lambda design: len(design.logits)):
                if _strays_clearly(look(design)):
                    return [design]
        return designs

    def _for_strays(self, design: Design) -> Counts:
        """Of fresh draws, if there are stray ones that may or may not be rounding."""
        if not self.counts(design).strays or _strays_clearly(self.counts(design)):
            return self.counts(design)
        return self.again(design, _SECOND_LOOK * design.draws).against(self.expected[design])

    def edge_is_unseen(self, design: Design, counts: Counts) -> bool:
        """Whether the last kept token is yet to be drawn. A very rare one would cost too much."""
        last = self.expected[design].sure - 1
        could_show = (counts.least[last] - counts.rounding) * _MOST_AGAIN > 40
        return bool(design.at_edge and could_show and not counts.drawn[last] and not counts.missed)

    def _for_the_edge(self, design: Design) -> Counts:
        """Of fresh draws, if need be: a few, and then enough to settle it."""
        counts, expected = self.counts(design), self.expected[design]
        for due in 4, counts.too_many_to_miss:
            if self.edge_is_unseen(design, counts):
                chance = counts.least[expected.sure - 1] - counts.rounding
                counts = self.again(design, ceil(due / chance)).against(expected)
        return counts


def _strays_clearly(counts: Counts) -> bool:
    return at_least(counts.strays, int(counts.drawn.sum()), counts.rounding) <= LENIENT


def other_orders(steps: Steps) -> list[Steps]:
    """Top-k stays first. Only top-p could tell, and top-p before it is top-p not renormalised."""
    first = [step for step in steps if step.keyword == "top_k"]
    orders = list(permutations(step for step in steps if step.keyword != "top_k"))[1:]
    orders.sort(key=lambda order: order[-1].keyword != "temperature")  # llama.cpp's is the usual
    return [(*first, *order) for order in orders]


def in_its_order(trial: Trial[Sampler]) -> DesignSample:
    """For the declared order, or for another if the draws follow that.

    Designs suit one order. So another must fit these draws, and then those of its own designs.
    """

    def designed_for(steps: Steps) -> DesignSample:
        return DesignSample(trial, steps, plan(trial, steps, trial.cached(rounds_logits)))

    declared = designed_for(sampling.declared_steps(trial.subject))
    others = other_orders(declared.steps)
    if not others or explains(declared.steps, declared.looked_into(), _DOUBTFUL):
        return declared
    for order in others:
        if explains(order, declared.evidence):
            other = designed_for(order)
            if explains(order, other.looked_into()):
                return other
            declared.second_looks += other.evidence
    return declared
