"""Where the gradient of one batch flows from, and where to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases, Index, towards_one
from redkey_properties.engine.diagnose import Cause
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import FLOAT32, Gap, Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.learner import Learner
from redkey_properties.training.harness.caller import LearnerCaller, as_arrays
from redkey_spec.claims import gradients, output
from redkey_spec.claims.gradients import Flow
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.inputs import Floats, Mask
from redkey_spec.relations import Relation, Same

# Of the planned batches, in each profile.
_LENGTHS = (2, 3, 5, 17), (2, 3, 4, 5, 8, 17, 33), (*range(2, 34), 65, 129)
_MOST_ROWS = 6  # of a drawn batch: past a micro-batch of 4. The planned ones have up to 3.
_ROUNDINGS = 4  # so many roundings of the largest gradient may end up in a later token


class FlowCase(NamedTuple):
    rows: int
    slots: int  # that could be scored
    # The one that is scored in every row. By default each row has its own, after its first: then
    # even a shift too many leaves it a label.
    column: int | None = None
    percent: int = 0  # of the others, that are scored too
    seed: int = 0

    def chosen(self, rng: np.random.Generator) -> Mask:
        own = rng.integers(min(1, self.slots - 1), self.slots, size=(self.rows, 1))
        sure = np.arange(self.slots) == (own if self.column is None else self.column)
        return np.asarray(sure | (rng.random((self.rows, self.slots)) < self.percent / 100))


def planned_shapes(learner: LearnerCaller) -> list[FlowCase]:
    """From the smallest batch up."""
    lengths = enumerate(learner.trial.effort(*_LENGTHS))
    cases = (FlowCase(1 + turn % 3, learner.slots(length), seed=turn) for turn, length in lengths)
    return [case for case in cases if case.slots]


class FlowCaller(LearnerCaller):
    def __init__(self, trial: Trial[Learner]) -> None:
        super().__init__(trial)
        self.flows: dict[FlowCase, Flow] = {}  # all so far

    def flow(self, case: FlowCase) -> Flow:
        if case not in self.flows:
            rng = np.random.default_rng([self.trial.seed, *(n or 0 for n in case)])
            batch = self.batch(rng, case.chosen(rng))
            pair, (rows, length) = as_arrays(self.call("gradients", batch)), batch.ids.shape
            try:
                require(gradients.two_gradients(pair, rows, length, self.subject.shifts))
            except Stop as stop:
                is_known = self.trial.known_to_fail(gradients.only_scored)
                raise Stop(inconclusive(stop.finding.message)) if is_known else stop from None
            largest = (abs(each).max(axis=-1, initial=0) for each in pair)
            sizes = (np.pad(each, [(0, 0), (0, length - each.shape[1])]) for each in largest)
            self.flows[case] = Flow(batch.ids, batch.labels, batch.scored, *sizes)
        return self.flows[case]

    def reads_its_tokens(self) -> bool:
        return self._varies

    @cached_property
    def _varies(self) -> bool:
        return self.model_meets(output.varies)

    # For the judges. The sizes that they compare are shares of the largest gradient.

    def gap(self, one: Floats, other: Floats) -> Floats:
        return Gap(size=1)(one, other)

    def noise(self, case: Any, relation: Relation) -> Noise:
        """Attention gives exact zeros, but a convolution by FFT rounds each token into the rest."""
        precision = self.model.precision
        return Noise.stated(precision, max(_ROUNDINGS * precision.rounding, FLOAT32.floor))

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        if not isinstance(relation, Same):  # which has its own rows
            return ()
        flow, (row, slot) = self.flow(case), at
        rows = {"ids": flow.ids, "labels": flow.labels, "gradient": flow.of_vectors}
        return [Rows({name: values[row].tolist() for name, values in rows.items()}, (slot,))]


@dataclass
class FlowCases(Cases[FlowCase]):
    trial: Trial[Learner]
    most_percent: int = 100  # of the logits that a drawn batch scores, beside one column

    shrinks = 40  # each is a backward pass

    def __post_init__(self) -> None:
        self.caller = FlowCaller(self.trial)

    def strategy(self) -> st.SearchStrategy[FlowCase]:
        @st.composite
        def cases(draw: st.DrawFn) -> FlowCase:
            rows, length = draw(st.integers(1, _MOST_ROWS)), draw(st.integers(2, longest))
            slots = self.caller.slots(length)
            column = draw(st.integers(0, max(slots - 1, 0)))
            percent, seed = draw(st.integers(0, self.most_percent)), draw(st.integers(0, 2**16))
            return FlowCase(rows, slots, column, percent, seed)

        longest = max(self.trial.effort(*_LENGTHS))
        return cases()

    def draws(self) -> int:
        return self.trial.effort(4, 12, 150)

    def allows(self, case: FlowCase) -> bool:
        return (case.column or 0) < case.slots

    def smaller(self, case: FlowCase) -> Iterator[FlowCase]:
        yield from (case._replace(rows=rows) for rows in towards_one(case.rows))
        yield from (case._replace(slots=slots) for slots in towards_one(case.slots)[1:])
        yield case._replace(percent=0)

    def summary(self, tried: Sequence[FlowCase], drawn: int) -> Finding:
        if not tried:
            return inconclusive("The model's rows are too short to score a token.")
        positions = sum(flow.scored.size for flow in self.caller.flows.values())
        return passed(
            f"Held on {positions:,} positions in {len(tried)} batches. "
            f"Hypothesis drew {drawn} of them."
        )


def _in_every_batch(holds: Any) -> Any:
    """`holds` is given where gradient flows from, and what is scored."""
    return lambda flows, _: all(holds(flow.of_logits > 0, flow.scored).all() for flow in flows)


PATTERNS = (
    Cause(
        "gradients.unscored_too",
        "the unscored positions are scored too, as gradient flows from them in every batch",
        _in_every_batch(lambda flows, scored: flows[:, :-1]),
    ),
    Cause(
        "gradients.shift_too_many",
        "the loss shifts once more than `shifts` declares, as gradient always flows from one "
        "position before the scored ones",
        _in_every_batch(lambda flows, scored: flows[:, :-1] == scored[:, 1:]),
    ),
    Cause(
        "gradients.shift_too_few",
        "the loss shifts once less than `shifts` declares, as gradient always flows from one "
        "position after the scored ones",
        _in_every_batch(lambda flows, scored: flows[:, 1:] == scored[:, :-1]),
    ),
)
