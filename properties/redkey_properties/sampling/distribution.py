"""Probes for which tokens are drawn, and how often. One sample serves most of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import ceil, inf

import numpy as np

from redkey_properties.engine.findings import (
    Finding,
    failed,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_properties.engine.registry import probe
from redkey_properties.engine.statistics import BinomialTest, judge
from redkey_properties.engine.trial import Trial
from redkey_properties.sampling import causes, counts
from redkey_properties.sampling.designs import (
    MOST_LOGITS,
    WHOLE_VOCABULARY,
    Design,
    plan,
    sensitivity,
)
from redkey_properties.sampling.draws import Tally, draw
from redkey_properties.sampling.expected import Expected, Steps, expect, finest_unit
from redkey_properties.sampling.independence import NO_CHOICE, has_a_choice
from redkey_properties.sampling.rounding import rounds_logits
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claim import Claim
from redkey_spec.claims import sampling
from redkey_spec.evidence import Rate, Rows
from redkey_spec.results import Verdict
from redkey_spec.row_counts import percent

_SHOWN = 8  # ranks of a counterexample
_SECOND_LOOK = 10  # times a design's draws, after a stray draw that rounding could explain
_MOST_AGAIN = 200_000  # draws, in a second look
_DRAWS_FOR_EDGE = 200  # tell a filter's sharp edge from draws that only thin out with the rank
# For a pass, the sample must show a temperature this far off, or else a share.
_GROSS_TEMPERATURE, _GROSS_SHARE = 0.25, 0.02
_SHIFT = 800  # beyond the range of exp, even in float64
_SHIFTED_PART = 0.1  # of the sample, for each sign
_MORE = "Leave out vocab_size if the sampler takes any V, or use --profile thorough."


class Sample:
    """Draws from logits that were designed for these steps, held against them."""

    def __init__(self, trial: Trial[Sampler], steps: Steps) -> None:
        self.trial, self.steps = trial, steps
        self.tallies = draw(trial, plan(trial, steps, trial.cached(rounds_logits)))
        self.expected = {tally: expect(tally.design.logits, steps) for tally in self.tallies}
        self.finite = [tally for tally in self.tallies if tally.design.rest > -inf]
        self.second_looks: list[Tally] = []
        self.findings: dict[Claim, Finding] = {}
        for claim, test in (
            (sampling.allowed, self._allowed),
            (sampling.reachable, self._reachable),
            (sampling.frequencies, self._frequencies),
        ):
            beneath = inconclusive("It rests on a claim that failed.")
            self.findings[claim] = beneath if self.failed else test()

    @property
    def failed(self) -> bool:
        return any(finding.verdict is Verdict.FAIL for finding in self.findings.values())

    @property
    def evidence(self) -> list[Tally]:
        """All that an explanation must fit."""
        return [*self.finite, *self.second_looks]

    def likely_cause(self) -> str:
        whole = next(it.design for it in self.tallies if it.design.name == WHOLE_VOCABULARY)
        more = cache(lambda: _again(self.trial, whole, _DRAWS_FOR_EDGE))
        return causes.likely_cause(self.steps, self.evidence, more)

    def _allowed(self) -> Finding:
        return no_strays(self.trial, self.finite, self.steps, counts.strays, self.second_looks)

    def _reachable(self) -> Finding:
        doubt = None
        for tally in self.finite:
            expected = self.expected[tally]
            last = expected.sure - 1
            if not counts.missing(tally, expected) and _unseen_edge(tally, expected):
                tally = self._look_for(last, tally, expected)
                if not tally.counts[last]:
                    doubt = doubt or inconclusive(
                        f"With {tally.design.name}, the token of rank {last + 1:,} was not drawn, "
                        f"but {len(tally.ids):,} draws are too few to tell. {_MORE}"
                    )
            if ranks := counts.missing(tally, expected):
                which = f"the tokens of rank {ranks[0] + 1:,} to {ranks[-1] + 1:,} were"
                which = which if len(ranks) > 1 else f"the token of rank {ranks[0] + 1:,} was"
                return failed(
                    f"With {tally.design.name}, {which} never drawn in {len(tally.ids):,} draws, "
                    f"despite a chance of {percent(expected.least[ranks].sum())}.",
                    _shown(tally, expected, ranks[0]),
                )
        seen = sum(np.count_nonzero(tally.counts) for tally in self.finite)
        return doubt or passed(
            f"{seen:,} tokens of {len(self.finite)} designs were drawn, "
            "and none was missed beyond chance."
        )

    def _look_for(self, rank: int, tally: Tally, expected: Expected) -> Tally:
        """Fresh draws: a few, and if the token is not among them, enough to settle it."""
        chance = expected.least[rank] - expected.rounding
        for due in 4, counts.draws_to_miss(expected):
            tally = _again(self.trial, tally.design, ceil(due / chance))
            self.second_looks.append(tally)
            if tally.counts[rank]:
                break
        return tally

    def _frequencies(self) -> Finding:
        expected = [self.expected[tally] for tally in self.finite]
        if not any(due.sure > 1 for due in expected):
            return skipped(NO_CHOICE)
        main, *details = (
            test for tally in self.finite for test in counts.by_rank(tally, self.expected[tally])
        )
        details += counts.by_id(self.finite, expected)
        _, change = sensitivity(self.finite[0].design.logits, self.steps)
        needed = max(_GROSS_TEMPERATURE * change, _GROSS_SHARE)
        finding = judge([_as_main(main)], details, needed=needed, alpha=counts.LEVEL)
        if finding.verdict is Verdict.INCONCLUSIVE:
            return finding.adding(_MORE)
        if finding.verdict is Verdict.FAIL or not change:
            return finding
        rate = finding.evidence[0]
        assert isinstance(rate, Rate)
        error = f"{100 * rate.detectable / change:.1f}%"
        return finding.adding(f"So would a temperature about {error} off.")


def _as_main(test: BinomialTest) -> BinomialTest:
    """That of rank 1 in the first design, where one token leads many."""
    return replace(test, name="draws of a leading token", by="", at="")


def _unseen_edge(tally: Tally, expected: Expected) -> bool:
    if not tally.design.at_edge or not expected.sure:
        return False
    last = expected.sure - 1
    # A rarer one than this would cost more than any second look may.
    could_show = (expected.least[last] - expected.rounding) * _MOST_AGAIN > 40
    return bool(could_show and not tally.counts[last])


def _again(trial: Trial[Sampler], design: Design, draws: int) -> Tally:
    affordable = int(min(trial.effort(*MOST_LOGITS) / design.width, _MOST_AGAIN))
    return draw(trial, [replace(design, draws=min(draws, affordable))])[0]


def no_strays(
    trial: Trial[Sampler],
    tallies: list[Tally],
    steps: Steps,
    strays: Callable[[Tally, Expected], int],
    second_looks: list[Tally],
) -> Finding:
    """Fail on draws that must never happen, unless they stay as rare as rounding makes them."""
    found = [(tally, expect(tally.design.logits, steps)) for tally in tallies]
    found = [(tally, expected) for tally, expected in found if strays(tally, expected)]
    # A clear case needs no second look, and the one with the fewest tokens reads best.
    found.sort(key=lambda x: (not counts.beyond_rounding(strays(*x), *x), len(x[0].design.logits)))
    for tally, expected in found:
        if not counts.beyond_rounding(strays(tally, expected), tally, expected):
            tally = _again(trial, tally.design, _SECOND_LOOK * len(tally.ids))
            second_looks.append(tally)
        if counts.beyond_rounding(count := strays(tally, expected), tally, expected):
            rank = expected.possible + int(np.flatnonzero(tally.counts[expected.possible :])[0])
            return failed(
                f"With {tally.design.name}, {count:,} of {len(tally.ids):,} draws were of tokens "
                "that should never be drawn.",
                _shown(tally, expected, rank),
            )
    draws = sum(len(tally.ids) for tally in tallies)
    finding = passed(f"Held on {draws:,} draws from {len(tallies)} designs.")
    if count := sum(strays(*pair) for pair in found):
        return finding.adding(f"{count} of them strayed, no more than float32's rounding explains.")
    return finding


def _shown(tally: Tally, expected: Expected, rank: int) -> Rows:
    """The ranks around this one."""
    design, start = tally.design, max(rank - _SHOWN + 3, 0)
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
        "draws": tally.counts[near].tolist(),
    }
    return Rows(rows, (rank - start,))


def _sample(trial: Trial[Sampler]) -> Sample:
    """For the declared order, or for another if the draws follow that.

    Designs suit one order. So another must fit these draws, and is then tried in full on its own.
    """
    declared = Sample(trial, sampling.declared_steps(trial.subject))
    if not declared.failed or causes.explains(declared.steps, declared.evidence):
        return declared
    for order in causes.other_orders(declared.steps):
        if causes.explains(order, declared.evidence):
            other = Sample(trial, order)
            if not other.failed:
                return other
            declared.second_looks += other.evidence
    return declared


def _finding(trial: Trial[Sampler]) -> Finding:
    sample = trial.cached(_sample)
    finding = sample.findings[trial.claim]
    if finding.verdict is Verdict.FAIL:
        return finding.plus(note=sample.likely_cause())
    if finding.verdict is Verdict.PASS and trial.cached(rounds_logits):
        finding = finding.adding("It rounds its logits to half precision, so they came rounded.")
    if sample.steps == sampling.declared_steps(trial.subject):
        return finding
    order = f"Its draws follow the order {causes.in_words(sample.steps)}, and were held to that."
    if finding.verdict is not Verdict.PASS:
        return finding.plus(note=order)
    return variant("other_order", f"{order} {finding.message}", *finding.evidence)


probe(sampling.allowed, Sampler)(_finding)
probe(sampling.reachable, Sampler, needs=has_a_choice)(_finding)
probe(sampling.frequencies, Sampler, needs=has_a_choice)(_finding)


@probe(sampling.output, Sampler)
def output(trial: Trial[Sampler]) -> Finding:
    tallies = trial.cached(_sample).tallies  # each call's output is checked as it comes
    widths = " and ".join(dict.fromkeys(f"{tally.design.width:,}" for tally in tallies))
    return passed(f"Held on {sum(len(tally.ids) for tally in tallies):,} rows of {widths} logits.")


@probe(sampling.banned, Sampler)
def banned(trial: Trial[Sampler]) -> Finding:
    def drawn(tally: Tally, _: Expected) -> int:
        logits = np.append(tally.design.logits, tally.design.rest)
        return int(tally.counts[~sampling.banned(tally.counts, logits)].sum())

    sample = trial.cached(_sample)
    tallies = [tally for tally in sample.tallies if tally not in sample.finite]
    finding = no_strays(trial, tallies, sample.steps, drawn, [])
    if finding.verdict is Verdict.PASS and not sample.failed:  # or it is wrong on any logits
        for tally in tallies:
            if not counts.fits(tally, sample.expected[tally]):
                message = "Beside logits of minus infinity, the other tokens' draws are wrong."
                return failed(message, _shown(tally, sample.expected[tally], 0))
    return finding


@probe(sampling.shift, Sampler)
def shift(trial: Trial[Sampler]) -> Finding:
    sample = trial.cached(_sample)
    size, width = _SHIFT * finest_unit(sample.steps), sample.finite[0].design.width
    designs = [tally.design for tally in sample.finite if tally.design.width == width]
    if trial.cached(rounds_logits):  # so far from 0, half precision keeps only ties
        designs = [replace(each, logits=np.zeros_like(each.logits[:3])) for each in designs]
        designs = [replace(each, name="tied tokens") for each in designs]
    shifted = [
        replace(
            design,
            name=f"{design.name} and {constant:+g} added",
            constant=constant,
            draws=max(ceil(_SHIFTED_PART * design.draws), 8),
        )
        for design in designs
        for constant in (size, -size)
    ]
    tallies = draw(trial, shifted)
    finding = no_strays(trial, tallies, sample.steps, counts.strays, [])
    main, *details = (
        test
        for tally in tallies
        for test in counts.by_rank(tally, expect(tally.design.logits, sample.steps), sampling.shift)
    )
    # The mistakes in view are overflow and clipping, which no sample is too small for.
    shares = judge([_as_main(main)], details, needed=1, alpha=counts.LEVEL)
    if shares.verdict is Verdict.FAIL and finding.verdict is Verdict.PASS:
        finding = shares
    if finding.verdict is Verdict.PASS:
        return finding.adding(f"Each had {size:g} added or taken away.")
    return finding.plus(
        note="It is right on logits near 0. Does it subtract each row's own maximum before exp, "
        "and does it leave large logits unclipped?"
    )
