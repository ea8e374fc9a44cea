"""Probes for the shape and the finiteness of a model's outputs."""

from contextlib import suppress

import numpy as np

from redkey_properties.engine.findings import Finding, Stop, failed, variant
from redkey_properties.engine.registry import probe
from redkey_properties.engine.slips import naming_slips
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.counterexample import find_counterexample
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.mends import (
    forward_mends,
    has_time_first,
    time_first_mend,
)
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import SearchSpace
from redkey_spec.claims import output
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Model


@probe(output.shape, Model)
def shape(trial: Trial[Model]) -> Finding:
    """Every other claim rests on this one, so its result says what was inferred."""
    model = trial.subject
    standing = (each for each in model.inferred if getattr(model, each.keyword) == each.value)
    inferred = ", ".join(map(str, standing))
    finding = _well_formed(trial).unless(lambda: _time_first(trial))
    return finding.plus(note=inferred and f"Inferred from the module: {inferred}.")


def _time_first(trial: Trial[Model]) -> Finding | None:
    """Its outputs have the right shape, so the slip shows only in what they read."""
    mend = time_first_mend(trial.subject)
    with suppress(Stop):
        if has_time_first(ModelCaller(trial)):
            mended = mend.applied(trial)
            if _well_formed(mended).verdict.held and not has_time_first(ModelCaller(mended)):
                return mend.finding(failed("Each output reads its column, and not its row."))
    return None


@naming_slips(forward_mends)
def _well_formed(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)
    width = runner.output_profile.width

    def test(case: ModelCase) -> Finding | None:
        outputs = runner.raw(runner.build_inputs(case))
        if output.shape(outputs, case.rows, case.length, width):
            return None
        return failed(f"Outputs are {outputs.shape[2]} wide for {case.length} tokens, not {width}.")

    space = SearchSpace(budget_weight=0.5, try_longest=runner.small)
    return find_counterexample(runner, space, test)


@probe(output.finite, Model)
def finite(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)
    # An overflow may strike one token in a thousand, and must be met here before any other claim.
    crowd = runner.small_case(8, rows=33)
    crowds = tuple(map(crowd.redrawn, range(int(runner.budget.share / runner.cost(crowd)))))
    banned = np.isinf(runner.output_profile.first[1][0, 0]) & runner.output_profile.banned

    def test(case: ModelCase) -> Finding | None:
        inputs = runner.build_inputs(case)
        if runner.run(inputs)[..., banned].any():
            message = "A logit is minus infinity on some inputs, but not on this one."
            return failed(message, show(inputs))
        return None

    space = SearchSpace(budget_weight=0.5, try_longest=True, always_try=crowds)
    finding = find_counterexample(runner, space, test)
    if finding.verdict is Verdict.PASS and banned.any():
        return variant("banned_tokens", f"{banned.sum():,} logits are always minus infinity.")
    return finding


@probe(output.varies, Model)
def varies(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)

    def test(case: ModelCase) -> Finding | None:
        inputs = runner.build_inputs(case)
        for _ in range(4):
            other = runner.others(inputs, trial.rng)
            if runner.gap(*output.varies(runner.run, inputs, other)).any():
                return None
        return failed("Changing every token changed no output.", show(inputs, other))

    return find_counterexample(runner, SearchSpace(shortest=2, budget_weight=0.2), test)
