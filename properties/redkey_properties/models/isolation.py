"""Probes for other rows, padding and other documents: none may change a row's outputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from redkey_properties.engine.findings import Finding, failed, inconclusive, variant
from redkey_properties.engine.registry import named, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.agreement import TwoRoutes, check_agreement
from redkey_properties.models.harness.cases import ModelCase, Stream
from redkey_properties.models.harness.counterexample import find_counterexample
from redkey_properties.models.harness.dependence import DependenceTester
from redkey_properties.models.harness.explain import failing_grid
from redkey_properties.models.harness.independence import IndependenceTester, Leak
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.noise import steady_runner
from redkey_properties.models.harness.positions import against_running_positions
from redkey_properties.models.harness.search_space import (
    SearchSpace,
    aimed_slots,
    every_path,
    one_row_if_rows_mix,
    wide_cases,
    with_padding,
)
from redkey_spec.claims import batch, bidirectional, causal, cross, packing, padding
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.relations import Unmoved
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Decoder, Encoder, EncoderDecoder, Model


@probe(batch.independent, Model)
def rows_independent(trial: Trial[Model]) -> Finding:
    runner = steady_runner(trial)

    def report(leak: Leak) -> Finding:
        message = f"Changing other rows moved {leak.output} {leak.amount}."
        advice = 'If the model is dynamically quantised, declare `precision="int8"`.'
        may_be_int8 = runner.model.precision is None and 1e-4 < leak.moved < 0.1
        return failed(message, leak.rows, notes=[advice] if may_be_int8 else [])

    tester = IndependenceTester(runner, report)

    def test(case: ModelCase) -> Finding | None:
        inputs, rng = runner.build_inputs(case), runner.generator(Stream.OTHERS)

        def all_but(row: int) -> Unmoved:
            return batch.independent(inputs, runner.others(inputs, rng), row)

        rows = aimed_slots(runner, case, 0, case.rows - 1)[: runner.rounds(case, least=2)]
        finding = tester.check(map(all_but, rows))
        if finding or not runner.precision.shared_scales:
            return finding
        # That held within one batch, under one set of scales. Does it across two?
        outputs, (_, changed, watched) = runner.run(inputs), all_but(rows[0])
        moved, floor = runner.gap(outputs, runner.run(changed)) * watched, runner.precision.floor
        if not moved.any():
            return None
        row, slot = divmod(int(moved.argmax()), case.length)
        again = (runner.gap(outputs, runner.run(all_but(row).after))[row, slot] for _ in range(4))
        if moved.max() > floor and all(gap > floor for gap in again):
            return report(Leak(inputs, changed, row, slot, moved.max(), floor))
        return inconclusive("In dynamic int8 the rows share their scales, and so do mix.")

    space = SearchSpace(min_rows=2, always_try=wide_cases(runner))
    return tester.search(with_padding(runner, space), test)


def _rows_to_run_alone(runner: ModelCaller, case: ModelCase) -> list[int]:
    rows = aimed_slots(runner, case, 0, case.rows - 1)
    return rows[: runner.rounds(replace(case, rows=1), least=2)]


@probe(batch.alone, Model)
def row_alone(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)

    def compare(case: ModelCase) -> TwoRoutes:
        inputs = runner.build_inputs(case)
        relations = batch.alone(runner.run, inputs, _rows_to_run_alone(runner, case))
        return TwoRoutes.of(runner, inputs, relations, "the batch and that row alone")

    return check_agreement(runner, SearchSpace(min_rows=2, always_try=wide_cases(runner)), compare)


def _needs_keep(model: Model) -> str:
    argument = "source_keep" if isinstance(model, EncoderDecoder) else "keep"
    return "" if model.accepts("forward", "keep") else named("forward", argument)(model)


def _needs_padding(model: Model) -> str:
    return "" if model.knows_padding else _needs_keep(model)


@probe(padding.finite, Model, needs=_needs_padding)
def padding_finite(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)
    # The left is where it breaks, and a large model's budget might not reach that side.
    each_side = tuple(replace(runner.small_case(5, rows=3), padding=side) for side in runner.sides)
    space = SearchSpace(runner.sides, budget_weight=0.5, always_try=each_side)
    finding = find_counterexample(runner, space, runner.exercise)
    # Only left padding before a causal mask leaves a query without a key.
    if runner.causal and "Holds with right padding; fails with left padding." in finding.notes:
        return finding.plus(note="Likely cause: a padded query has no key, so its softmax is 0/0.")
    return finding


@probe(padding.unread, Model, needs=_needs_keep)
def padding_unread(trial: Trial[Model]) -> Finding:
    finding = _padding_unread(steady_runner(trial))
    if finding.verdict.held and trial.subject.extras.get("encode"):  # it takes a mask too
        of_encoder = _padding_unread(steady_runner(trial, "encode"))
        return finding if of_encoder.verdict.held else of_encoder.plus(note="This is in `encode`.")
    return finding


def _padding_unread(runner: ModelCaller) -> Finding:
    def report(leak: Leak) -> Finding:
        whose = "the source's padding" if leak.before.keep.all() else "the padding"
        return failed(f"Changing what {whose} holds moved {leak.output} {leak.amount}.", leak.rows)

    tester = IndependenceTester(runner, report)

    def test(case: ModelCase) -> Finding | None:
        inputs, rng = runner.build_inputs(case), runner.generator(Stream.OTHERS)
        # Neither side holds the pad id: a model may count positions by it, as RoBERTa does.
        before = runner.vary(inputs, rng, ~inputs.keep, ~inputs.source_keep)
        return tester.check([padding.unread(before, runner.others(before, rng))])

    space = SearchSpace(
        runner.sides,
        prefixes=(False, runner.accepts("prefix")),
        prefix_paddings=runner.sides,  # wherever the prefix is taken to end, padding is not read
        budget_weight=1.6,
        try_longest=runner.small,
        always_try=wide_cases(runner, runner.sides[-1]),
    )
    return tester.search(one_row_if_rows_mix(runner, space), test)


@probe(padding.alone, Model, needs=_needs_padding)
def padded_alone(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)

    def compare(case: ModelCase) -> TwoRoutes:
        cause = ""
        if trial.verdict(padding.unread).held:
            cause = "What the padding holds is not read, so it is its amount that counts. "
        if case.padding != "right" and not runner.accepts("positions"):
            cause += "With absolute positions, left padding needs a `positions` argument."
        inputs = runner.build_inputs(case)

        def forward(rows: ModelInputs) -> Floats:
            """By turns, a row alone gets none of the arguments that padding called for."""
            plain = rows is not inputs and case.layout % 2 and not runner.accepts("positions")
            return runner.run(replace(rows, optional=case.optional) if plain else rows)

        relations = padding.alone(forward, inputs, _rows_to_run_alone(runner, case))
        routes = "the padded batch and that row alone"
        return TwoRoutes.of(runner, inputs, relations, routes, cause.strip)

    finding = check_agreement(runner, SearchSpace(runner.sides, budget_weight=2.5), compare)
    if not finding.verdict.broken:
        return finding
    # A token that goes unread only under padding is the padding's fault too. Otherwise it is not.
    for claim in bidirectional.both_sides, causal.reads_past, cross.whole_source:
        reading = trial.finding(claim)
        smallest = reading.smallest or ModelCase(0)
        apart = finding.smallest and not finding.smallest.may_trigger(smallest)
        if reading.verdict is Verdict.FAIL and smallest.padding == "none" and not apart:
            return inconclusive(f"It rests on {claim.id}, which failed.")
    return finding


_HAS_DOCUMENTS = named("forward", "documents")


@probe(packing.isolated, Encoder, Decoder, needs=_HAS_DOCUMENTS)
def documents_isolated(trial: Trial[Model]) -> Finding:
    runner = steady_runner(trial)

    def report(leak: Leak) -> Finding:
        return failed(f"Changing another document moved {leak.output} {leak.amount}.", leak.rows)

    tester = IndependenceTester(runner, report)

    def test(case: ModelCase) -> Finding | None:
        inputs, rng = runner.build_inputs(case), runner.generator(Stream.OTHERS)
        numbers = aimed_slots(runner, case, 0, case.documents - 1 - runner.causal)
        choices: list[Sequence[int]] = [[number] for number in numbers[: runner.rounds(case, 2)]]
        if case.documents > 3:  # every boundary at once
            choices += [range(parity, case.documents, 2) for parity in (0, 1)]
        return tester.check(
            packing.isolated(inputs, runner.others(inputs, rng), chosen, runner.causal)
            for chosen in choices
        )

    def explain(runner: ModelCaller, case: ModelCase, finding: Finding) -> Finding:
        return finding.plus(*failing_grid(DependenceTester(runner), case))

    space = SearchSpace(shortest=2, packings=(True,), budget_weight=2)
    return tester.search(every_path(runner, space), test, explain)


@probe(packing.alone, Encoder, Decoder, needs=_HAS_DOCUMENTS)
def document_alone(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)

    def compare(case: ModelCase) -> TwoRoutes:
        inputs = runner.build_inputs(case)
        numbers = aimed_slots(runner, case, 0, int(inputs.documents[0, -1]))[:4]
        relations = packing.alone(runner.run, inputs, numbers)
        routes = "the packed row and that document alone"
        cause = partial(_cause_of_packing, runner, inputs)
        return TwoRoutes.of(runner, inputs, relations, routes, cause)

    finding = check_agreement(runner, SearchSpace(shortest=2, packings=(True,)), compare)
    if finding.verdict is not Verdict.FAIL or runner.accepts("positions"):
        return finding
    if objection := against_running_positions(trial):
        return finding.plus(note=f"Positions that run on do not explain it: {objection}")
    return variant("running_positions", finding.message, *finding.evidence)


def _cause_of_packing(runner: ModelCaller, inputs: ModelInputs) -> str:
    if not runner.accepts("positions"):
        return ""
    last = inputs.documents[0] == inputs.documents[0, -1]
    one = inputs.part([0], last)
    running = replace(one, documents=one.documents * 0, positions=np.flatnonzero(last)[None])
    gap = runner.gap(runner.run(inputs)[0, last], runner.run(running)[0]).max()
    cause = "Likely cause: positions do not start again with each document."
    return cause if noise.tolerated(runner, gap) else ""
