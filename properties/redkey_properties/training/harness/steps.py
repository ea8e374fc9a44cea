"""A model's visibility and its tied tables, before and after a few real steps."""

from itertools import cycle
from typing import NamedTuple

from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.learner import Learner
from redkey_properties.training.harness.caller import LearnerCaller, as_arrays
from redkey_properties.training.harness.flow import planned_shapes
from redkey_properties.training.harness.of_a_learner import LearnerTraining
from redkey_spec.claims import gradients
from redkey_spec.inputs import Floats

_STEPS = 3  # momentum and weight decay act only from the second on
_MOST_STEPS = 32  # before giving up on a change: a rate may warm up, and gradients accumulate


class Snapshot(NamedTuple):
    outputs: Floats
    tables: list[Floats]
    results: gradients.Results


class StepCaller(LearnerCaller):
    def before_and_after(self) -> tuple[Snapshot, Snapshot, int]:
        """And the number of steps between them."""
        return self.trial.cached(_before_and_after)

    def outputs(self) -> Floats:
        return self.model.raw(self.model.inputs(self.model.small_case(8)))

    def snapshot(self) -> Snapshot:
        run = self.model_run()
        for claim in run.claims:
            if claim.id in gradients.VISIBILITY:
                run.result(claim)
        tables = as_arrays(self.trial.call("tied")) if self.subject.tied else []
        return Snapshot(self.outputs(), tables, run.results)


def _before_and_after(trial: Trial[Learner]) -> tuple[Snapshot, Snapshot, int]:
    with LearnerTraining(trial).leaving_no_trace():
        return _trained(StepCaller(trial))


def _trained(learner: StepCaller) -> tuple[Snapshot, Snapshot, int]:
    rng, steps = learner.trial.rng, 0
    before, cases = learner.snapshot(), planned_shapes(learner)[:_STEPS]
    batches = [learner.batch(rng, case._replace(percent=100).chosen(rng)) for case in cases]
    for steps, batch in enumerate(cycle(batches), 1):
        learner.call("train", batch)
        if steps == _MOST_STEPS or (
            steps >= _STEPS and (learner.outputs() != before.outputs).any()
        ):
            break
    return before, learner.snapshot(), steps
