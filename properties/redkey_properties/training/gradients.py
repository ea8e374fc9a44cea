"""Where a loss's gradient goes, and what training must leave as it was."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from redkey_properties.engine.cases import through
from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding, Inapplicable, inconclusive, passed, variant
from redkey_properties.engine.noise import FLOAT32
from redkey_properties.engine.properties import given, one_case
from redkey_properties.engine.registry import declared, holds
from redkey_properties.subjects.learner import Learner, Trainer
from redkey_properties.subjects.models import Encoder
from redkey_properties.training.harness.accumulation import (
    LoopCaller,
    LoopCase,
    LoopCases,
    TrainerLoopCaller,
    of_accumulation,
)
from redkey_properties.training.harness.flow import (
    PATTERNS,
    FlowCaller,
    FlowCase,
    FlowCases,
    planned_shapes,
)
from redkey_properties.training.harness.steps import StepCaller
from redkey_spec.claims import causal, gradients
from redkey_spec.relations import Different, Exact, Same, all_hold
from redkey_spec.results import Verdict

OTHER_PATH = Cause(
    "gradients.other_path",
    "the model is trained on another path, as its `forward` shows no such leak",
    lambda learner, _: learner.model_meets(causal.no_future),
)
NOT_DIVIDED = Cause(
    "gradients.not_divided",
    "the micro-batches' means are added up, and never divided. Divide the loss by "
    "`num_items_in_batch`, or set `trainer.model_accepts_loss_kwargs = False`",
    None,
)
NEVER_TIED = Cause("gradients.never_tied", "they were never tied", None)
COPIED = Cause("gradients.copied", "one is a copy of the other, as they were equal before", None)


def few_and_many_labels(learner: FlowCaller) -> list[FlowCase]:
    return [case._replace(percent=n) for case in planned_shapes(learner) for n in (0, 50)]


def _of_a_stray_flow(learner: FlowCaller, case: FlowCase, failure: Finding) -> Finding:
    flows = [learner.flow(each) for each in few_and_many_labels(learner)]
    are_right = all(((flow.of_logits > 0) == flow.scored).all() for flow in flows)
    return failure if are_right else diagnose(failure, PATTERNS, flows)


@holds(gradients.only_scored, Learner, needs=declared("gradients"), if_broken=_of_a_stray_flow)
@given(FlowCases, examples=[few_and_many_labels])
def only_scored(learner: FlowCaller, case: FlowCase) -> Iterator[Exact]:
    yield from gradients.only_scored(learner.flow(case), learner.reads_its_tokens)


def _is_causal(learner: Learner) -> str:
    if isinstance(learner.model, Encoder):
        return Inapplicable("An encoder reads both ways, so no token is in its future.")
    return declared("gradients")(learner)


def one_column(learner: FlowCaller) -> Iterator[FlowCase]:
    """The same slot in every row, with a token after it."""
    for case in planned_shapes(learner):
        columns = learner.trial.rng.permutation(case.slots - (not learner.subject.shifts))
        for column in sorted(columns[: learner.trial.effort(4, 7, 16)].tolist()):
            yield case._replace(column=column)


def _if_a_leak_would_show(learner: FlowCaller, held: Finding) -> Finding:
    flows = (flow for flow in learner.flows.values() if flow.of_vectors.any())
    if not (later := sum(flow.of_vectors[:, flow.last + 1 :].size for flow in flows)):
        return inconclusive("No batch had both a gradient and a token after where it flows from.")
    if held.rounding > FLOAT32.floor:
        return inconclusive(
            f"A later token got {held.rounding:.0e} of the largest gradient, which in "
            f"{learner.model.precision.name} may be rounding. Check the model in float32."
        )
    most = f"{FLOAT32.floor:.0e} of the largest gradient"
    return held.adding(f"None of {later:,} later tokens got over {most}.")


@holds(
    gradients.no_future,
    Learner,
    needs=_is_causal,
    if_broken=lambda learner, case, failure: diagnose(failure, [OTHER_PATH], learner),
    if_held=_if_a_leak_would_show,
)
@given(partial(FlowCases, most_percent=0), examples=[one_column])
def no_future(learner: FlowCaller, case: FlowCase) -> Iterator[Same]:
    yield gradients.no_future(learner.flow(case))


def uneven_counts(learner: LoopCaller) -> list[LoopCase]:
    return [
        *(LoopCase(1, (1, 8)), LoopCase(2, (16, 1, 5)), LoopCase(2, (3, 3))),
        LoopCase(1, (2, 7, 1, 4, 8, 1, 3, 6, 5)),
        *(LoopCase(2, (0, 5)), LoopCase(2, (4, 0, 1, 0))),
    ]


def _if_in_its_own_precision(learner: LoopCaller, held: Finding) -> Finding:
    if held.rounding > (precision := learner.precision).ceiling:
        return inconclusive(
            f"The gradients differ by up to {held.rounding:.1e}, which is too much for "
            f"{precision.name}, but may be the rounding of mixed precision. Accumulate in float32, "
            "or declare the model's precision."
        )
    return held.adding(f"The gradients differed by at most {held.rounding:.0e}.")


@holds(
    gradients.accumulated,
    Learner,
    needs=declared("accumulate"),
    if_broken=of_accumulation,
    if_held=_if_in_its_own_precision,
)
@given(LoopCases, examples=[uneven_counts])
def accumulated(learner: LoopCaller, case: LoopCase) -> Iterator[Exact | Same]:
    batches, counts = learner.micro_batches(case)
    yield from gradients.accumulated(learner.accumulate, batches, learner.joined(case), counts)


def _of_a_trainers_loop(loop: TrainerLoopCaller, case: int, failure: Finding) -> Finding:
    if not isinstance(same := failure.relation, Same):
        return failure
    alone = [loop.accumulate([half]) for half in loop.micro_batches(case)[0]]
    if loop.gap(np.sum(alone, axis=0), same.other) <= loop.precision.ceiling:
        return because(failure, NOT_DIVIDED)
    if loop.gap(np.mean(alone, axis=0), same.other) <= loop.precision.ceiling:
        with loop.training.leaving_no_trace():
            if not loop.trial.call("weighs_tokens", loop.joined(case)):
                return variant("mean_of_means", failure.message)
    return of_accumulation(loop, case, failure)


holds(
    gradients.accumulated,
    Trainer,
    needs=lambda trainer: "" if trainer.accumulates else Inapplicable("It does not accumulate."),
    if_broken=_of_a_trainers_loop,
    if_held=_if_in_its_own_precision,
)(given(through(TrainerLoopCaller), examples=[lambda loop: [0]])(accumulated.body))


@holds(gradients.accumulated, Learner, if_held=lambda learner, held: passed(""))
@given(through(LoopCaller), examples=[lambda learner: [LoopCase(1, (1, 8))]])
def is_a_gradient(learner: LoopCaller, case: LoopCase) -> Iterator[Different]:
    (one, other), _ = learner.micro_batches(case)
    yield gradients.of_its_batch(learner.accumulate, one, other)


def _unless_it_diverged(learner: StepCaller, case: None, failure: Finding) -> Finding:
    before, after, steps = learner.before_and_after()
    has_diverged = np.isfinite(before.outputs).all() and np.isnan(after.outputs).any()
    if has_diverged and all_hold(gradients.stay_tied(before.tables, before.tables, steps)):
        return inconclusive(f"Training gave NaN: see {gradients.same_visibility.id}.")
    return failure


def _of_two_tables(learner: StepCaller, case: None, failure: Finding) -> Finding:
    before, after, _ = learner.before_and_after()
    for cause, tables in (NEVER_TIED, before.tables), (COPIED, after.tables):
        if [table.ndim for table in tables] == [2, 2] and gradients.table_gap(*tables) > 0:
            return because(failure, cause)
    return failure


def _if_the_table_moved(learner: StepCaller, held: Finding) -> Finding:
    before, after, steps = learner.before_and_after()
    if not gradients.table_gap(before.tables[0], table := after.tables[0]):
        return inconclusive(f"{steps} steps did not move the table. It may be frozen.")
    return passed(f"Both tables moved alike over {steps} steps, in all {table.size:,} values.")


@holds(
    gradients.stay_tied,
    Learner,
    needs=declared("train", "tied"),
    unless=_unless_it_diverged,
    if_broken=_of_two_tables,
    if_held=_if_the_table_moved,
)
@given(through(StepCaller), examples=[one_case])
def stay_tied(learner: StepCaller, case: None) -> Iterator[Exact]:
    before, after, steps = learner.before_and_after()
    yield from gradients.stay_tied(before.tables, after.tables, steps)


def _as_the_lost_claim(learner: StepCaller, case: None, failure: Finding) -> Finding:
    before, after, _ = learner.before_and_after()
    for lost in gradients.lost_claims(before.results, after.results)[:1]:
        details = {name: getattr(lost, name) for name in ("verdict", "notes", "evidence", "causes")}
        return replace(failure, **details)
    return failure


def _if_they_all_held(learner: StepCaller, held: Finding) -> Finding:
    before, after, steps = learner.before_and_after()
    applying = [before.results[key] for key in gradients.VISIBILITY if key in before.results]
    claims = [result.claim for result in applying if result.verdict is not Verdict.SKIPPED]
    for when, snapshot in ("Before", before), ("After", after):
        for claim in claims:
            if not (result := snapshot.results[claim]).verdict.held:
                return inconclusive(f"{when} training, {claim}: {result.message}")
    return passed(f"{', '.join(claims)} held both before and after {steps} steps.")


@holds(
    gradients.same_visibility,
    Learner,
    needs=declared("train"),
    if_broken=_as_the_lost_claim,
    if_held=_if_they_all_held,
)
@given(through(StepCaller), examples=[one_case])
def same_visibility(learner: StepCaller, case: None) -> Iterator[Exact]:
    before, after, steps = learner.before_and_after()
    outputs, results = (before.outputs, after.outputs), (before.results, after.results)
    yield from gradients.same_visibility(*outputs, *results, steps)
