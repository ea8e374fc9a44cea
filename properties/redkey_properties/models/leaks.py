"""Probes for what an output must not depend on: its future, or anything beyond its window."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

import numpy as np

from redkey_properties.engine.findings import Finding, failed
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.agreement import TwoRoutes, check_agreement
from redkey_properties.models.harness.cases import ModelCase, Stream
from redkey_properties.models.harness.dependence import DependenceTester
from redkey_properties.models.harness.explain import explain_leak, with_small_grid
from redkey_properties.models.harness.independence import IndependenceTester, Leak
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.noise import steady_runner
from redkey_properties.models.harness.search_space import (
    SearchSpace,
    aimed_slots,
    every_path,
    one_row_if_rows_mix,
    wide_cases,
)
from redkey_spec import visibility
from redkey_spec.claims import bidirectional, causal, cross
from redkey_spec.inputs import Ids, ModelInputs
from redkey_spec.relations import Same
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Decoder, Encoder, EncoderDecoder, Model

_DENSE = 515, 259, 131, 67, 35, 19  # lengths to cut at every slot, just past a power of two


def _cuts(runner: ModelCaller, case: ModelCase, first: int, every: bool = False) -> Iterator[Ids]:
    """A slot for each row [B,1], call after call: all slots if affordable, else aimed ones."""
    slots = np.array(aimed_slots(runner, case, first, case.length - 1))
    rounds = min(len(slots), runner.rounds(case, ceil(len(slots) / case.rows) if every else 2))
    for turn in range(rounds):
        yield slots[(turn + rounds * np.arange(case.rows)[:, None]) % len(slots)]


@probe(causal.no_future, Decoder, EncoderDecoder)
def no_future(trial: Trial[Model]) -> Finding:
    runner = steady_runner(trial)
    tester = IndependenceTester(runner, _leaked)
    # A leak shows only if the change begins between the two tokens, so each cut needs a row.
    affordable = (n for n in _DENSE if runner.budget.cost(n, n) < 4 * runner.budget.share)
    dense = min(next(affordable, 9), runner.budget.longest)

    def test(case: ModelCase) -> Finding | None:
        inputs, rng = runner.build_inputs(case), runner.generator(Stream.OTHERS)
        cuts = _cuts(runner, case, max(1, case.prefix), every=case.every_slot or case.length <= 8)
        relations = (causal.no_future(inputs, runner.others(inputs, rng), cut) for cut in cuts)
        return tester.check(relations)

    space = SearchSpace(
        shortest=2,
        prefixes=(False, runner.accepts("prefix")),
        packings=(False, runner.accepts("documents")),
        budget_weight=4,
        try_longest=True,
    )
    space = every_path(runner, space)
    rows = min(space.max_rows, 8, max(runner.budget.tokens // dense, 1))
    always_try = [replace(runner.small_case(dense, rows), every_slot=True), *wide_cases(runner)]
    longest = runner.budget.longest
    if dense < longest and runner.budget.cost(1, longest) < runner.budget.share / 3:
        # Slots that are compared in half precision merge with only some of their neighbours.
        always_try += [runner.small_case(longest - less) for less in (1, 2)]
    finding = tester.search(replace(space, always_try=tuple(always_try)), test, explain_leak)
    if finding.verdict is not Verdict.PASS:
        return finding
    aimed = "; longer rows were cut at their ends and at block edges" if dense < longest else ""
    finding = finding.adding(f"Every cut was tried at length {dense}{aimed}.")
    return with_small_grid(DependenceTester(runner), finding)


def _leaked(leak: Leak) -> Finding:
    changed = np.flatnonzero(leak.before.ids[leak.row] != leak.after.ids[leak.row]).tolist()
    if not changed:
        return failed(f"Changing another row moved {leak.output} {leak.amount}.", leak.rows)
    tokens = f"token {changed[0]}" if len(changed) == 1 else f"tokens {changed[0]} to {changed[-1]}"
    return failed(f"Changing {tokens} moved {leak.output} {leak.amount}.", leak.rows)


def _shortened(runner: ModelCaller, inputs: ModelInputs, same: Same) -> TwoRoutes:
    routes = f"{inputs.ids.shape[1]} tokens and only the first {same.other.shape[1]} of them"
    return TwoRoutes.of(runner, inputs, [same], routes)


@probe(causal.no_length, Decoder, EncoderDecoder)
def no_length(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)

    def compare(case: ModelCase) -> TwoRoutes:
        # With one source token there is no cross-attention mask to blame.
        inputs = runner.build_inputs(replace(case, source=min(case.source, 1)))
        length = int(runner.generator(Stream.LENGTH, case.layout).integers(1, min(case.length, 33)))
        return _shortened(runner, inputs, causal.no_length(runner.run, inputs, length))

    space = one_row_if_rows_mix(runner, SearchSpace(shortest=2, try_longest=True))
    return check_agreement(runner, space, compare)


@probe(cross.any_length, EncoderDecoder)
def any_target_length(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)

    def compare(case: ModelCase) -> TwoRoutes:
        inputs = runner.build_inputs(case)
        return _shortened(runner, inputs, cross.any_length(runner.run, inputs))

    return check_agreement(runner, one_row_if_rows_mix(runner, SearchSpace(shortest=2)), compare)


def _needs_window(model: Model) -> str:
    if not model.chunk:
        return declared("window", "layers")(model)
    # Chunks bound the reach at any depth, but only an encoder-decoder's encoder may have them.
    return declared("layers")(model) if isinstance(model, EncoderDecoder) else ""


@probe(causal.window, Decoder, EncoderDecoder, needs=_needs_window)
@probe(bidirectional.window, Encoder, needs=_needs_window)
def window(trial: Trial[Model]) -> Finding:
    runner, model = steady_runner(trial), trial.subject
    tester, reach = IndependenceTester(runner, _leaked), model.max_length
    rule = causal.window if runner.causal else bidirectional.window
    if model.window and model.layers:
        reach = visibility.reach(model.window, model.layers)

    def test(case: ModelCase) -> Finding | None:
        inputs, cuts = runner.build_inputs(case), _cuts(runner, case, runner.first_free + reach + 1)
        others = runner.others(inputs, runner.generator(Stream.OTHERS))
        return tester.check(rule(inputs, others, cuts, reach, model.chunk))

    shortest = min(runner.first_free + reach + 1, model.chunk or model.max_length + 1) + 1
    space = SearchSpace(shortest=shortest, budget_weight=2, try_longest=True)
    finding = tester.search(every_path(runner, space), test)
    if finding.verdict is not Verdict.FAIL:
        return finding
    if model.chunk:
        return finding.plus(note=f"With chunk={model.chunk}, no layer reads across a block's edge.")
    note = f"With window={model.window} and layers={model.layers}, the reach is {reach}."
    return finding.plus(note=note)
