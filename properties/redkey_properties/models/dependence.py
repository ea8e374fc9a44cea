"""Probes for what an output must depend on: its past, both its sides, or the whole source."""

from dataclasses import replace
from functools import partial

import numpy as np

from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.registry import declared, named, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.counterexample import Explain, find_counterexample
from redkey_properties.models.harness.dependence import DependenceTester, MissingDependence
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.explain import (
    explain_missing,
    failing_grid,
    with_small_grid,
)
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import SearchSpace, every_path
from redkey_spec import visibility
from redkey_spec.claims import bidirectional, causal, cross
from redkey_spec.inputs import ModelInputs
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Decoder, Encoder, EncoderDecoder, Model

_IN_FULL = 2  # shares of the budget, for the one row in which every token is changed
_LONGEST_IN_FULL = 259  # which bounds the search for its length
_NO_REACH = "With a window of 1, no position reads another."


def _report(tester: DependenceTester, missing: MissingDependence) -> Finding:
    row = f" of row {missing.row}" if len(missing.before.ids) > 1 else ""
    changed = "every other token" if missing.key is None else tester.name(missing.key)
    message = f"Changing {changed} never moved output {missing.slot}{row}."
    notes = []
    if missing.beside is not None:
        notes.append(f"Changing {tester.name(missing.beside)} always does: it reads no further.")
    in_long_row = missing.beside is not None or missing.key is None
    if in_long_row and not tester.in_source and not tester.runner.model.window:
        notes.append("If that is meant, declare a sliding `window=`, or blocks as `chunk=`.")
    return failed(message, show(missing.before, missing.after, about=missing.row), notes=notes)


def _with_two_tokens(runner: ModelCaller, space: SearchSpace, first: int = 0) -> SearchSpace:
    """Two tokens, from slot `first` on, show a missing dependence in any precision."""
    prefix = 0 if False in space.prefixes else 2
    case = replace(runner.small_case(2), length=first + 2, prefix=prefix)
    return replace(space, try_first=(case,))


def _search(tester: DependenceTester, space: SearchSpace, explain: Explain) -> Finding:
    """Long rows can afford only some tokens, so in one row every token is changed."""
    runner, budget = tester.runner, tester.runner.budget
    length = min(budget.longest, _LONGEST_IN_FULL)
    while length > 2 and length * budget.cost(1, length) > _IN_FULL * budget.share:
        length -= 1
    in_full = replace(runner.small_case(length), every_slot=True)
    if tester.in_source:
        in_full = replace(in_full, length=2, source=length)
    tried = []

    def test(case: ModelCase) -> Finding | None:
        tried.append(case)
        return tester.check(case, partial(_report, tester))

    space = _with_two_tokens(runner, every_path(runner, space), tester.first_key)
    space = replace(space, shortest=space.shortest + tester.first_key, always_try=(in_full,))
    finding = find_counterexample(runner, space, test, explain)
    if finding.verdict is Verdict.PASS and in_full in tried:
        every = "Every token after the fixed start" if tester.first_key else "Every token"
        return finding.adding(f"{every} was changed at length {length}; in longer rows, some.")
    return finding


def _reads_own_row(runner: ModelCaller, space: SearchSpace) -> Finding:
    finding = _search(DependenceTester(runner), space, explain_missing)
    return inconclusive(_NO_REACH) if finding.verdict.held and runner.model.window == 1 else finding


@probe(causal.reads_past, Decoder, EncoderDecoder)
@probe(bidirectional.both_sides, Encoder)
def reads_row(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)
    weight = 2 if runner.causal else 5
    packings = (False, runner.accepts("documents"))
    space = SearchSpace(packings=packings, budget_weight=weight, try_longest=True)
    finding = _reads_own_row(runner, space).unless(lambda: _window_one_short(runner))
    return with_small_grid(DependenceTester(runner), finding)


def _window_one_short(runner: ModelCaller) -> Finding | None:
    """Within a window, other layers make up for a lost key. It shows in how far they reach."""
    window, layers = runner.model.window, runner.model.layers
    if runner.model.chunk:  # which cuts the reach short too
        return None
    # Where the shortfall is a whole window's, a layer without attention would explain it too.
    if runner.has_source or not window or not layers or window == 1 or layers % (window - 1) == 0:
        return None
    reach, tester = visibility.reach(window, layers), DependenceTester(runner)
    ends = [(reach, 0)] if runner.causal else [(reach, 0), (0, reach)]
    for slot, key in ends if reach < runner.budget.longest else ():
        missing = tester.boundary(runner.small_case(reach + 1), slot, key)
        if missing and abs(slot - (missing.beside or 0)) == visibility.reach(window - 1, layers):
            return _report(tester, missing).plus(
                note=f"Likely cause: the window is one too narrow. With window={window} and "
                f"layers={layers}, the reach is {reach}, not {reach - layers}."
            )
    return None


@probe(bidirectional.both_sides, EncoderDecoder, needs=declared("encode"))
def encoder_reads_source(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial, "encode")
    finding = _reads_own_row(runner, SearchSpace(budget_weight=2, try_longest=True))
    return with_small_grid(DependenceTester(runner), finding)


@probe(causal.prefix, Decoder, needs=named("forward", "prefix"))
def reads_prefix(trial: Trial[Model]) -> Finding:
    return _reads_own_row(
        ModelCaller(trial),
        SearchSpace(shortest=2, prefixes=(True,), budget_weight=1.5, try_longest=True),
    )


@probe(cross.whole_source, EncoderDecoder)
def whole_source(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)
    tester = DependenceTester(runner, in_source=True)

    def explain(runner: ModelCaller, case: ModelCase, finding: Finding) -> Finding:
        return finding.plus(*failing_grid(tester, case))

    finding = _search(tester, SearchSpace(budget_weight=2, try_longest=True), explain)
    return with_small_grid(tester, finding)


@probe(bidirectional.mask_token, Encoder, needs=declared("mask_id"))
def mask_token(trial: Trial[Encoder]) -> Finding:
    runner = ModelCaller(trial)
    if runner.model.window == 1:
        return inconclusive(_NO_REACH)

    def effects(inputs: ModelInputs) -> list[float]:
        """How far the last token moves the others, and they it."""
        relations = bidirectional.mask_token(runner.run, inputs, runner.others(inputs, trial.rng))
        return [float(runner.gap(*relation).max()) for relation in relations]

    def test(case: ModelCase) -> Finding | None:
        of_mask, of_ordinary = np.zeros(2), np.zeros(2)  # the largest effects so far
        for draw in range(runner.patience // 4):
            inputs = runner.build_inputs(case.redrawn(draw))
            masked = replace(inputs, ids=inputs.ids.copy())
            masked.ids[:, -1] = np.array(runner.model.mask_id)
            of_mask = np.maximum(of_mask, effects(masked))
            if of_mask.min() > noise.tolerance(runner) / 4:
                return None
            of_ordinary = np.maximum(of_ordinary, effects(inputs))
        weaker = int(of_mask.argmin())
        effect, usual = of_mask[weaker], of_ordinary[weaker]
        # With two tokens there is nothing else to attend to, so an effect of 0 is not a faint one.
        exact = case.length == 2 and not effect and usual
        if not exact and usual < 10 * max(effect, runner.precision.rounding):
            alike = 4 * noise.cross_shape_noise(runner) < effect > usual / 2
            return None if alike else inconclusive("Even ordinary tokens barely move each other.")
        shown = show(masked, marked=(case.length - 1,))
        if weaker:
            return failed("The mask token's output depends on no other token.", shown)
        cause = "Likely cause: the attention mask hides masked tokens, as if they were padding."
        return failed("No other output depends on the mask token.", shown, notes=[cause])

    space = SearchSpace(shortest=2, up_to=min(6, runner.model.chunk or 6), budget_weight=0.5)
    return find_counterexample(runner, _with_two_tokens(runner, space), test)
