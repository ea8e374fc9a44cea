"""The probe that holds a model against its original.

Rounding, and a near tie between experts, strike at slots that change with the tokens. So a
departure counts if it returns at the same slot, or at many, when the other tokens are drawn anew.
"""

from dataclasses import replace

import numpy as np

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.registry import probe
from redkey_properties.probes.models import cache
from redkey_properties.probes.models.harness.cases import InputCase
from redkey_properties.probes.models.harness.counterexample import find_counterexample
from redkey_properties.probes.models.harness.evidence import show
from redkey_properties.probes.models.harness.model_runner import ModelRunner
from redkey_properties.probes.models.harness.noise import order_effect
from redkey_properties.probes.models.harness.search_space import SearchSpace, wide_cases
from redkey_properties.probes.numerics.original import explain
from redkey_properties.probes.numerics.original.noise import Noise
from redkey_properties.probes.numerics.original.pair import Pair, Sample, blaming_the_original
from redkey_spec.claims import numerics
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Model

_GROSS = 100  # bounds: no rounding reaches so far, unless it tips a router
_FAINT = 1 / 30  # of the largest gap: a near tie moves the later tokens less than this
# In a fine format and in a lossy one: how often a departure must return, and at what share of the
# slots if they are not the same ones.
_REDRAWS, _MANY = {False: 2, True: 6}, {False: numerics.STRAY_SHARE, True: 1 / 4}
_CLEAR = {False: 4, True: 2}  # bounds that a departure must reach if its noise was not measured
_ROUNDING_AT_MOST = 0.3  # a larger departure is not likely to be an undeclared format's
_STEPS = 4  # single tokens after a prompt
_TELLING_LENGTH = 40  # of the row on which a departure is described, at least


def _lacks_an_original(model: Model) -> str:
    return "" if model.against else "Name its original: `--against TARGET`, or `against=`."


@probe(numerics.original, Model, needs=_lacks_an_original)
def original(context: ProbeContext[Model]) -> Finding:
    pair = Pair(context)
    noise, runner = Noise.of(pair), pair.subject
    tally = _Tally(noise)
    passes = _Search(noise, tally, in_steps=False).run(_space_of_passes(pair))
    if passes.verdict.broken:
        return passes
    if "step" in runner.model.extras:
        steps = _Search(noise, tally, in_steps=True).run(_space_of_steps(runner))
        if steps.verdict is not Verdict.PASS:
            return steps
        passes = passes.adding(f"In cached steps: {steps.message[0].lower()}{steps.message[1:]}")
    if passes.verdict is not Verdict.PASS:
        return passes
    if noise.usual_bound >= noise.unrelated:
        return inconclusive(
            f"Rounding to {noise.precision.name} may move outputs by {noise.usual_bound:.0e}, as "
            f"far as wholly other tokens do, so any fault could hide in it. {tally} "
            "Check a finer build."
        )
    return passes.adding(" ".join(filter(None, (str(tally), _hidden(noise), _unreached(pair)))))


def _space_of_passes(pair: Pair) -> SearchSpace:
    runner = pair.subject
    paddings = ("none", *runner.sides)
    # Full blocks of a kernel, and a ragged one with padding, whatever the model's size.
    edges = runner.small_case(64), replace(runner.small_case(35, 3), padding=paddings[-1])
    return SearchSpace(
        paddings,
        prefixes=(False, pair.both_take("prefix")),
        packings=(False, pair.both_take("documents")),
        budget_weight=2.5,
        try_longest=True,
        always_try=(*edges, *wide_cases(runner)),
    )


def _space_of_steps(runner: ModelRunner) -> SearchSpace:
    return SearchSpace(
        ("none", *cache._sides(runner)),
        shortest=2,
        try_longest=runner.small,
        always_try=(runner.small_case(66),),  # its steps cross the edge of a block
    )


class _Tally:
    """Of the inputs on which the two models agreed."""

    def __init__(self, noise: Noise) -> None:
        self.noise, self.predictions = noise, explain.Predictions(noise.pair.choices)
        self.gaps: list[float] = []
        self.near_ties = 0

    def add(self, sample: Sample) -> None:
        self.gaps += sample.gaps[sample.inputs.keep].tolist()
        if self.noise.pair.are_logits:
            self.predictions.add(sample)

    def __str__(self) -> str:
        noise = self.noise
        words = [
            f"Outputs are typically {np.median(self.gaps):.1e} from the original's; "
            f"{noise.precision.name} rounding {'explains' if noise.oracle else 'is allowed'} "
            f"{noise.usual_bound:.0e}."
        ]
        if self.near_ties:
            words.append(f"On {self.near_ties} of the inputs, experts were in a near tie.")
        return " ".join([*words, str(self.predictions)] if noise.pair.are_logits else words)


class _Search:
    def __init__(self, noise: Noise, tally: _Tally, in_steps: bool) -> None:
        self.noise, self.tally, self.in_steps = noise, tally, in_steps
        self.pair, self.runner = noise.pair, noise.pair.subject
        self.lossy = noise.precision.lossy

    def run(self, space: SearchSpace) -> Finding:
        return find_counterexample(self.runner, space, self._test, self._explain)

    def _inputs(self, case: InputCase) -> ModelInputs:
        return (cache._build_text if self.in_steps else ModelRunner.build_inputs)(self.runner, case)

    def _sample(self, inputs: ModelInputs) -> Sample:
        length = inputs.ids.shape[1]
        prompt = max(length - _STEPS, cache._shortest_prompt(inputs)) if self.in_steps else length
        return self.pair.sample(inputs, list(range(prompt, length)), self._bound(inputs))

    def _bound(self, inputs: ModelInputs) -> float:
        return self.noise.bound(max(inputs.ids.shape[1], inputs.source.shape[1]))

    def _test(self, case: InputCase) -> Finding | None:
        sample = self._sample(self._inputs(case))
        self.tally.add(sample)
        inputs, gaps, bound = sample.inputs, sample.gaps, self._bound(sample.inputs)
        del sample  # a long row's logits are large
        if gaps.max() <= bound:
            return None
        oracle, gross = self.noise.oracle, gaps.max() > _GROSS * bound
        if gross and oracle and not oracle.outline.routed:
            return self._failure(inputs, gaps, gaps, bound)

        # A gross departure may be one token's, so that token stays.
        kept = (gaps == gaps.max()) & gross
        limit = max(bound, _FAINT * gaps.max())
        least, widespread, draws = gaps, True, [inputs]
        for turn in range(_REDRAWS[self.lossy]):
            fresh = self._inputs(case.redrawn(1 + turn))
            draws.append(fresh.changed(inputs, ids=kept))
            again = self._sample(draws[-1]).gaps
            least = np.minimum(least, again)
            widespread &= (again[inputs.keep] > 2 * limit).mean() > _MANY[self.lossy]
            if least.max() <= limit and not widespread:
                return self._stray(gaps) if gross else None
        if widespread:
            return self._failure(inputs, gaps, gaps, bound)
        row, slot = divmod(int(least.argmax()), least.shape[1])
        if not gross and least.max() <= self.noise.bound_at(draws[:3], row, slot):
            return None
        if not oracle and least.max() <= _CLEAR[self.lossy] * bound:
            return inconclusive(
                f"Output {slot} stays {least.max():.1e} from the original's: too close to "
                f"{self.noise.precision.name} rounding to call."
            )
        return self._failure(inputs, gaps, least, bound)

    def _stray(self, gaps: Floats) -> Finding | None:
        if self.noise.oracle:
            self.tally.near_ties += 1
            return None
        return inconclusive(
            f"One output was {gaps.max():.1e} from the original's, but not again with other tokens "
            "around it. A near tie between experts does that; without experts it is a fault."
        )

    def _failure(self, inputs: ModelInputs, gaps: Floats, lasting: Floats, bound: float) -> Finding:
        row, slot = divmod(int(lasting.argmax()), gaps.shape[1])
        where = f"Output {slot}" + (f" of row {row}" if len(gaps) > 1 else "")
        route = " in cached steps" if self.in_steps else ""
        return failed(
            f"{where} is {gaps[row, slot]:.1e} from the original's{route} "
            f"({self.noise.precision.name} rounding explains {bound:.0e}).",
            show(inputs, marked=(slot,), about=row),
        )

    def _explain(self, runner: ModelRunner, case: InputCase, finding: Finding) -> Finding:
        """A longer row tells more than the smallest, if it departs too."""
        length = min(max(2 * case.length, _TELLING_LENGTH), runner.budget.longest)
        for telling in (replace(case, length=max(length, case.length)), case):
            sample = self._sample(self._inputs(telling))
            if sample.gaps.max() > self._bound(sample.inputs):
                break
        start, table = explain.along_the_row(sample, self.noise)
        finding = finding.plus(table, note=start)
        if self.pair.are_logits:
            predictions = explain.Predictions(self.pair.choices)
            predictions.add(sample)
            finding = finding.plus(note=str(predictions))
        if self.in_steps:
            return finding.plus(note="One pass over the whole row agrees: look at the cache.")
        finding = finding.plus(note=explain.cause(self.noise, case, sample))
        if not runner.model.precision and not self.lossy and sample.gaps.max() < _ROUNDING_AT_MOST:
            advice = "If it computes in half precision or is quantised, declare `precision=`."
            return finding.plus(note=advice)
        return finding


def _hidden(noise: Noise) -> str:
    if not noise.precision.lossy:
        return ""
    with blaming_the_original():
        effect = order_effect(noise.pair.original)
    seen = "which would show" if effect > noise.usual_bound else "so even that would not show"
    return (
        f"A smaller fault can't be resolved. A token out of place moves outputs by {effect:.0e}, "
        f"{seen}. Check a float32 build for the rest."
    )


def _unreached(pair: Pair) -> str:
    """A window that no row crossed could be dropped unseen."""
    original, longest = pair.original.model, pair.subject.budget.longest
    reach = min(filter(None, (original.window, original.chunk)), default=0)
    if not longest <= reach < original.max_length:
        return ""
    return f"No row was longer than the original's window of {reach:,}."
