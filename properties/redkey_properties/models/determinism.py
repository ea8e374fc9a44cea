"""Probes for whether a model is a function of its input alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from redkey_properties.engine.findings import Finding, Stop, failed, variant
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.counterexample import (
    find_counterexample,
    with_rounding,
)
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import (
    SearchSpace,
    wide_cases,
    with_padding,
)
from redkey_properties.models.harness.stale_cache import keyed_on_ids
from redkey_properties.models.harness.stepping import stepped
from redkey_spec.claims import determinism
from redkey_spec.inputs import ModelInputs
from redkey_spec.relations import Same
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Model
from redkey_spec.subjects.modules import in_eval_mode, torch_modules


class _Drift:
    """Judges `Same` between calls on one input, which may differ only by the order of sums."""

    def __init__(self, runner: ModelCaller) -> None:
        self.runner = runner
        self.rounding = 0.0  # the largest difference that was put down to that

    def check(self, inputs: ModelInputs, same: Same, when: str) -> Finding | None:
        moved = self.runner.gap(same.one, same.other)
        if moved.max() <= noise.drift_limit(self.runner):
            self.rounding = max(self.rounding, float(moved.max()))
            return None
        row, slot = divmod(int(moved.argmax()), moved.shape[1])
        message = f"Output {slot} of row {row} moved by {moved.max():.1e} {when}."
        return failed(message, show(inputs, marked=(slot,), about=row))

    def between_calls(self, case: ModelCase) -> Finding | None:
        inputs = self.runner.build_inputs(case)
        same = determinism.repeats(self.runner.run, inputs)
        return self.check(inputs, same, "from one call to the next")


@probe(determinism.repeats, Model)
def repeats(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial, afresh=True)
    drift = _Drift(runner)
    space = SearchSpace(
        prefixes=(False, runner.accepts("prefix")),
        packings=(False, runner.accepts("documents")),
        budget_weight=0.5,
        try_longest=runner.small,
        always_try=wide_cases(runner),
    )
    finding = find_counterexample(runner, with_padding(runner, space), drift.between_calls)
    if finding.verdict is Verdict.FAIL:
        # A drift is no matter of the input alone, so no input is known to be clear of it.
        return replace(finding, smallest=None).plus(note=_cause_of_drift(runner, finding.smallest))
    if finding.verdict is Verdict.PASS and drift.rounding:
        return variant("rounding", f"Calls differ by up to {drift.rounding:.0e}.")
    return finding


def _cause_of_drift(runner: ModelCaller, case: ModelCase | None) -> str:
    """What stops the drift, where it shows every time."""
    if case is None:
        return ""
    with in_eval_mode(torch_modules(runner.model.forward)):
        if not _Drift(runner).between_calls(case):
            return "Likely cause: training mode. The drift stops after model.eval()."
    if not _Drift(ModelCaller(runner.trial, seeded=True, afresh=True)).between_calls(case):
        return "It draws random numbers: fixing the global generators stops the drift."
    return "Fixing the global random generators does not stop the drift."


@probe(determinism.no_trace, Model)
def no_trace(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial, afresh=True)
    drift, (first, first_outputs) = _Drift(runner), runner.output_profile.first
    first_outputs = runner.cleaned(first_outputs.copy(), first)

    def test(case: ModelCase) -> Finding | None:
        def other_calls() -> None:
            size = f"{case.rows} x {case.length} tokens"
            when = f"between the start of the run and a call after {size}"
            if finding := drift.check(first, Same(first_outputs, runner.run(first)), when):
                raise Stop(finding)
            # What is remembered by shape is now replaced by that of other tokens and padding.
            runner.exercise(replace(case, layout=case.layout + 1))

        inputs = runner.build_inputs(case)
        same = determinism.no_trace(runner.run, inputs, other_calls)
        return drift.check(inputs, same, "after another input of the same shape")

    space = with_padding(runner, SearchSpace(budget_weight=0.8))
    finding = with_rounding(find_counterexample(runner, space, test), drift.rounding)
    finding = finding.unless(lambda: keyed_on_ids(runner, runner.run, runner.sides))
    finding = finding.unless(lambda: _trace_of_other_functions(runner))
    verdicts = {finding.verdict, trial.verdict(determinism.repeats)}
    runner.answers.trusted = verdicts == {Verdict.PASS} and not drift.rounding
    # A trace is in every later call, so no input is clear of it.
    return replace(finding, smallest=None) if finding.verdict is Verdict.FAIL else finding


def _trace_of_other_functions(runner: ModelCaller) -> Finding | None:
    """Whether `forward` gives another answer once `step` or another function has been called."""
    watched = runner.build_inputs(runner.small_case(4))
    before = runner.run(watched)
    # Rows of another length or number may be what leaves the trace.
    short, long = runner.small_case(3), runner.small_case(runner.budget.longest - 1, rows=2)
    for case in (short, long) if runner.small else (short,):
        for name, call in _other_calls(runner, runner.build_inputs(case)).items():
            with suppress(Stop):  # what it raises or returns is for its own claims to judge
                call()
            same = Same(before, runner.run(watched))
            if finding := _Drift(runner).check(watched, same, f"after a call of `{name}`"):
                return finding
    return None


def _other_calls(runner: ModelCaller, inputs: ModelInputs) -> dict[str, Callable[[], object]]:
    given = inputs.source if runner.has_source else inputs.ids
    keep = inputs.source_keep if runner.has_source else inputs.keep
    calls = {
        "step": lambda: stepped(runner, inputs, list(range(1, inputs.ids.shape[1]))[-1:]),
        "generate": lambda: runner.call("generate", inputs, given, 1, keep=keep),
        "encode": lambda: runner.call("encode", inputs, given, keep=keep),
        "loss": lambda: runner.call("loss", inputs, given, inputs.ids, keep=keep),
    }
    return {name: call for name, call in calls.items() if name in runner.model.extras}
