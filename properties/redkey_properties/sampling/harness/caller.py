"""A sampler as its properties and their judges see it. Its cases are designs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Caller, Cases, Index
from redkey_properties.engine.findings import Finding, passed, variant
from redkey_properties.engine.statistics import ALPHA
from redkey_properties.engine.trial import Trial
from redkey_properties.sampling.harness.designs import Design, Designer
from redkey_properties.sampling.harness.draws import call, lay_out, most_rows
from redkey_properties.sampling.harness.expected import finest_unit, in_words
from redkey_properties.sampling.harness.rounding import rounds_logits
from redkey_properties.sampling.harness.sample import DesignSample, in_its_order
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claims import sampling
from redkey_spec.claims.sampling import Counts
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.inputs import Ids
from redkey_spec.relations import Relation
from redkey_spec.results import Verdict

_SHOWN = 8  # ranks of a counterexample
_SHIFT = 800  # beyond the range of exp, even in float64
_SHIFTED_PART = 0.1  # of the sample, for each sign
_ROWS = 16, 256  # in a call of equal rows, at least and at most
_LOGITS = 2**16  # in such a call, beyond which it has the fewest rows
_MORE = "Leave out vocab_size if the sampler takes any V, or use --profile thorough."


class SamplerCaller(Caller[Sampler]):
    alpha = ALPHA / 2  # the rest is for the chance that another order is not recognised

    @cached_property
    def sample(self) -> DesignSample:
        return self.trial.cached(in_its_order)

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        counts = self.sample.for_the_edge(case)
        return [self._around(case, counts, counts.missed[0])]

    def with_stray_draws(self, failure: Finding) -> Finding:
        """A share fails on all the designs together. This shows the one at fault."""
        name, sample = getattr(failure.relation, "at", ""), self.sample
        for design in sample.to_judge_for_strays([x for x in sample.draws if x.name == name]):
            counts, first = sample.for_strays(design), sample.expected[design].possible
            if len(strays := np.flatnonzero(counts.drawn[first:])):
                return replace(failure, evidence=(self._around(design, counts, first + strays[0]),))
        return failure

    def _around(self, design: Design, counts: Counts, rank: int) -> Rows:
        expected, start = self.sample.expected[design], max(int(rank) - _SHOWN + 3, 0)
        near = slice(start, min(start + _SHOWN, design.width))
        ranks = [*range(1, min(len(design.logits), near.stop) + 1), "others"]
        logits = np.append(design.logits, design.rest) + design.constant
        rows = {
            "rank": ranks[near],
            "logit": [f"{logit:.5g}" for logit in logits[near]],
            "chance": [
                "free" if expected.sure <= index < expected.possible else f"{chance:.3g}"
                for index, chance in enumerate(expected.least[near], start)
            ],
            "draws": counts.drawn[near].tolist(),
        }
        return Rows(rows, (int(rank) - start,))


class ShiftingCaller(SamplerCaller):
    """Its sample has the same designs, with a constant added to them and taken away."""

    @cached_property
    def size(self) -> float:
        return _SHIFT * finest_unit(self.trial.cached(in_its_order).steps)

    @cached_property
    def sample(self) -> DesignSample:
        plain = self.trial.cached(in_its_order)
        designs = [design for design in plain.finite if design.width == plain.finite[0].width]
        if self.trial.cached(rounds_logits):  # so far from 0, half precision keeps only ties
            ties = (replace(each, logits=np.zeros_like(each.logits[:3])) for each in designs)
            designs = [replace(each, name="tied tokens") for each in ties]
        shifted = [
            replace(
                design,
                name=f"{design.name} and {constant:+g} added",
                constant=constant,
                draws=max(ceil(_SHIFTED_PART * design.draws), 8),
            )
            for design in designs
            for constant in (self.size, -self.size)
        ]
        return DesignSample(self.trial, plain.steps, shifted)


class RepeatingCaller(Caller[Sampler]):
    """It sends one row of logits again and again, and assumes nothing about the chances."""

    @cached_property
    def design(self) -> Design:
        return Designer(self.trial, sampling.declared_steps(self.subject)).for_independence()

    @cached_property
    def ids(self) -> Ids:
        """[calls, rows]"""
        width = self.design.width
        rows = min(int(np.clip(_LOGITS // width, *_ROWS)), most_rows(width))
        calls = self.trial.effort(32, 32, 128) * max(_ROWS[0] // rows, 1)
        logits = np.repeat(lay_out(self.trial, self.design)[1][-1:], rows, axis=0)
        return np.stack([call(self.trial, logits) for _ in range(calls)])


@dataclass
class Designs(Cases[Design]):
    """Hypothesis draws none: each takes thousands of draws, and a part of the false alarms."""

    trial: Trial[Sampler]
    through: Callable[[Trial[Sampler]], SamplerCaller] = SamplerCaller

    def __post_init__(self) -> None:
        self.caller = self.through(self.trial)

    def summary(self, tried: Sequence[Design], drawn: int) -> Finding:
        draws = sum(design.draws for design in tried)
        held = passed(f"Held on {draws:,} draws from {len(tried)} designs.")
        if strays := sum(self.caller.sample.counts(design).strays for design in tried):
            return held.adding(
                f"{strays} of them strayed, no more than float32's rounding explains."
            )
        return held

    def last_word(self, finding: Finding, fails: Callable[[Design], object]) -> Finding:
        if finding.verdict is Verdict.INCONCLUSIVE:
            finding = finding.adding(_MORE)
        if finding.verdict is Verdict.PASS and self.trial.cached(rounds_logits):
            finding = finding.adding(
                "It rounds its logits to half precision, so they came rounded."
            )
        if (steps := self.caller.sample.steps) == sampling.declared_steps(self.trial.subject):
            return finding
        order = f"Its draws follow the order {in_words(steps)}, and were held to that."
        if finding.verdict is Verdict.PASS and "other_order" in self.trial.claim.variants:
            return variant("other_order", f"{order} {finding.message}", *finding.evidence)
        return finding.plus(note=order)
