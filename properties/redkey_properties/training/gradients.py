"""Probes for where a loss's gradient goes, and for what training must leave as it was."""

from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties import frameworks
from redkey_properties.engine.drawing import falsify
from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive, passed
from redkey_properties.engine.options import Options
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import Encoder
from redkey_spec.claims import causal, gradients, output
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.precision import PRECISIONS
from redkey_spec.results import Result, Verdict

# From a batch's rows and slots: which logits to score, in each of the batches of that shape.
Choice = Callable[[int, int], Iterable[Mask]]

# For each profile: the lengths of the planned batches, and how many batches Hypothesis draws.
_LENGTHS = (2, 3, 5, 17), (2, 3, 4, 5, 8, 17, 33), (*range(2, 34), 65, 129)
_DRAWN = 4, 12, 150
_MOST_ROWS = 6  # of a drawn batch: past a micro-batch of 4. The planned ones have up to 3.
_SHRINKS = 40  # each is a backward pass
_ROUNDINGS = 4  # so many roundings of the largest gradient may end up in a later token
_STEPS = 3  # of training: momentum and weight decay act only from the second on
_MOST_STEPS = 32  # before giving up on a change: a rate may warm up, and gradients accumulate


class TrainingBatch(NamedTuple):
    """A batch, with labels for just the logits that are to be scored."""

    source: Ids  # [B,S], which only an encoder-decoder's functions name
    ids: Ids  # [B,T]
    labels: Ids  # [B,T], where the learner expects them
    scored: Mask  # [B,T], where the logits are

    def give(self, trial: Trial[Learner], function: str) -> Any:
        return trial.call(function, self.ids, self.labels, source=self.source)

    def show(self, row: int, slot: int, name: str, sizes: Floats) -> Rows:
        rows = {"ids": self.ids, "labels": self.labels, name: sizes}
        return Rows({label: values[row].tolist() for label, values in rows.items()}, (slot,))


def runner_of(trial: Trial[Learner]) -> ModelCaller:
    return ModelCaller(trial.for_subject(trial.subject.model))


def training_batch(trial: Trial[Learner], rng: np.random.Generator, chosen: Mask) -> TrainingBatch:
    """Ordinary tokens, scored at the `chosen` logits. A loss that shifts needs one token more."""
    learner = trial.subject
    scored = np.pad(chosen, [(0, 0), (0, int(learner.shifts))])
    source, ids, targets = runner_of(trial).tokens(rng, (3, *scored.shape))
    labels = np.where(scored, targets, learner.model.ignore_label)
    return TrainingBatch(source[:, :5], ids, np.roll(labels, learner.shifts, axis=1), scored)


def _planned(trial: Trial[Learner], choose: Choice) -> Iterator[TrainingBatch]:
    """From the smallest batch up."""
    learner = trial.subject
    for turn, length in enumerate(trial.effort(*_LENGTHS)):
        shape = 1 + turn % 3, min(length, learner.model.max_length) - learner.shifts
        for chosen in choose(*shape):
            yield training_batch(trial, trial.rng, np.broadcast_to(chosen, shape))


def _search(
    trial: Trial[Learner],
    planned: Iterable[TrainingBatch],
    most_percent: int,
    test: Callable[[TrainingBatch], Finding | None],
) -> Finding | None:
    """Then drawn batches: one column is scored, and up to `most_percent` of the other logits."""
    learner = trial.subject
    longest = min(max(trial.effort(*_LENGTHS)), learner.model.max_length)

    @st.composite
    def batches(draw: st.DrawFn) -> TrainingBatch:
        rows = draw(st.integers(1, _MOST_ROWS))
        slots = draw(st.integers(min(2, longest), longest)) - learner.shifts
        column = draw(st.integers(0, max(slots - 1, 0)))
        share = draw(st.integers(0, most_percent)) / 100
        rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        chosen = (np.arange(slots) == column) | (rng.random((rows, slots)) < share)
        return training_batch(trial, rng, chosen)

    scoring = batches().filter(lambda batch: batch.scored.any())
    found = falsify(trial, scoring, test, trial.effort(*_DRAWN), _SHRINKS, explicit=planned)
    return found[1] if found else None


def _gradient_sizes(trial: Trial[Learner], batch: TrainingBatch) -> tuple[Floats, Floats]:
    """The largest gradient in each token vector [B,T], and in each row of logits [B,T]."""
    returned, (rows, length) = batch.give(trial, "gradients"), batch.labels.shape
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise Stop(failed("gradients must return a pair: for the token vectors, and the logits."))

    def sizes(values: Floats, what: str, shortest: int) -> Floats:
        if values.ndim != 3 or len(values) != rows or values.shape[1] not in (length, shortest):
            wanted = f"numbers of shape [{rows}, {length}, D]"
            raise Stop(failed(f"The gradient of the {what} is {list(values.shape)}, not {wanted}."))
        if not np.isfinite(values).all():
            raise Stop(failed(f"The gradient of the {what} is not finite."))
        return np.pad(abs(values).max(axis=-1, initial=0), [(0, 0), (0, length - values.shape[1])])

    vectors, logits = map(as_numbers, returned)
    # A loss that shifts has no use for the last logits, so they may have been cut off.
    used = length - trial.subject.shifts
    return sizes(vectors, "token vectors", length), sizes(logits, "logits", used)


def as_numbers(value: Any) -> Floats:
    """An array of no dimensions stands for whatever is not an array of numbers."""
    try:
        return frameworks.to_numpy(value).astype(np.float64)
    except (TypeError, ValueError, RuntimeError):
        return np.zeros(())


@probe(gradients.only_scored, Learner, needs=declared("gradients"))
def only_scored(trial: Trial[Learner]) -> Finding:
    def some(rows: int, slots: int) -> Iterator[Mask]:
        """Each row has a label after its first, so that even a shift too many leaves one."""
        for share in (0.0, 0.5):
            sure = trial.rng.integers(min(1, slots - 1), slots, size=(rows, 1))
            yield (np.arange(slots) == sure) | (trial.rng.random((rows, slots)) < share)

    def test(batch: TrainingBatch) -> Finding | None:
        of_vectors, of_logits = _gradient_sizes(trial, batch)
        positions.append(batch.scored.size)
        right, reached = gradients.only_scored(of_vectors, of_logits, batch.scored)
        if not right.all():
            row, slot = np.argwhere(~right)[0].tolist()
            message = (
                f"Position {slot} is scored, but no gradient flows from it."
                if batch.scored[row, slot]
                else f"Position {slot} is not scored, but a gradient of {of_logits[row, slot]:.1e} "
                "flows from it."
            )
            return failed(message, batch.show(row, slot, "gradient", of_logits))
        if not reached.all() and trial.cached(_reads_its_tokens):
            row = int(reached.argmin())
            return failed(
                f"The outputs depend on the tokens, but no gradient reaches any token vector of "
                f"row {row}.",
                batch.show(row, int(batch.scored[row].argmax()), "gradient", of_vectors),
            )
        return None

    planned, positions = list(_planned(trial, some)), list[int]()
    finding = _search(trial, planned, 100, test)
    if finding and finding.verdict is Verdict.FAIL:
        flows = [(_gradient_sizes(trial, batch)[1] > 0, batch.scored) for batch in planned]
        return finding.plus(note=_pattern_of_flow(flows))
    return finding or passed(
        f"Gradient flowed from exactly the scored ones of {sum(positions):,} positions, in "
        f"{len(positions)} batches. Hypothesis drew {len(positions) - len(planned)} of them."
    )


def _model_run(trial: Trial[Learner]) -> SubjectRun:
    """A fresh run on the learner's model, whose calls count as this claim's."""
    options = Options(trial.options.seed, "quick")
    return SubjectRun(trial.subject.model, options, watch=lambda _: trial.watch())


def _reads_its_tokens(trial: Trial[Learner]) -> bool:
    """A head that starts at zero does not, and so rightly passes no gradient back."""
    return _model_run(trial).result(output.varies).verdict.held


def _pattern_of_flow(batches: list[tuple[Mask, Mask]]) -> str:
    """What holds in every batch, given where its gradient flows from and what it scores."""
    if all((flows == scored).all() for flows, scored in batches):
        return ""
    if all(flows[:, :-1].all() for flows, _ in batches):
        return "Gradient flows from the unscored positions too, in every batch."
    early = all((flows[:, :-1] == scored[:, 1:]).all() for flows, scored in batches)
    late = all((flows[:, 1:] == scored[:, :-1]).all() for flows, scored in batches)
    if early or late:
        side, shifts = ("before", "more") if early else ("after", "less")
        return (
            f"It always flows from one position {side} the scored ones: the loss shifts once "
            f"{shifts} than `shifts` declares."
        )
    return ""


def _is_causal(learner: Learner) -> str:
    if isinstance(learner.model, Encoder):
        return "An encoder reads both ways, so no token is in its future."
    return declared("gradients")(learner)


@probe(gradients.no_future, Learner, needs=_is_causal)
def no_future(trial: Trial[Learner]) -> Finding:
    def one_column(rows: int, slots: int) -> Iterator[Mask]:
        """The same slot in every row, with a token after it."""
        cuts = trial.rng.permutation(slots - (not trial.subject.shifts))
        return (np.arange(slots) == cut for cut in sorted(cuts[: trial.effort(4, 7, 16)]))

    # Attention gives exact zeros, but a convolution by FFT rounds every token into every other.
    precision, exact = runner_of(trial).precision, PRECISIONS["float32"].floor
    rounding = max(_ROUNDINGS * precision.rounding, exact)
    later, largest = 0, 0.0

    def test(batch: TrainingBatch) -> Finding | None:
        nonlocal later, largest
        sizes, predicting = _reach(trial, batch)
        if not (right := gradients.no_future(sizes, predicting, rounding)).all():
            row, slot = np.argwhere(~right)[0].tolist()
            note = "The model's `forward` shows no such leak, so it is trained on another path."
            return failed(
                f"A gradient of {sizes[row, slot]:.1e} flows from the prediction at {predicting} "
                f"to token {slot}.",
                batch.show(row, slot, "gradient", sizes),
                notes=[note] if trial.cached(_forward_is_causal) else [],
            )
        if sizes.any():
            future = sizes[:, predicting + 1 :] / sizes.max()
            later, largest = later + future.size, max(largest, future.max(initial=0))
        return None

    if finding := _search(trial, _planned(trial, one_column), 0, test):
        return finding
    if not later:
        return inconclusive("No batch had both a gradient and a token after where it flows from.")
    if largest > exact:
        return inconclusive(
            f"A later token got {largest:.0e} of the largest gradient, which in {precision.name} "
            "may be rounding. Check the model in float32."
        )
    return passed(f"None of {later:,} later tokens got over {exact:.0e} of the largest gradient.")


def _forward_is_causal(trial: Trial[Learner]) -> bool:
    return _model_run(trial).result(causal.no_future).verdict.held


def _reach(trial: Trial[Learner], batch: TrainingBatch) -> tuple[Floats, int]:
    """The gradient in each token vector [B,T], and the last position that it flows from."""
    try:
        sizes, of_logits = _gradient_sizes(trial, batch)
    except Stop as stop:
        if stop.finding.verdict is Verdict.FAIL and trial.known_to_fail(gradients.only_scored):
            raise Stop(inconclusive(stop.finding.message)) from None
        raise
    return sizes, int(np.flatnonzero((batch.scored | (of_logits > 0)).any(axis=0))[-1])


class Snapshot(NamedTuple):
    outputs: Floats
    tables: list[Floats]
    results: dict[str, Result]  # by id: the claims of visibility, and those that they rest on


def _outputs(trial: Trial[Learner]) -> Floats:
    runner = runner_of(trial)
    return runner.raw(runner.inputs(runner.small_case(8)))


def _snapshot(trial: Trial[Learner]) -> Snapshot:
    learner = trial.subject
    subject_run = _model_run(trial)
    for claim in subject_run.claims:
        if claim.id in gradients.VISIBILITY:
            subject_run.result(claim)
    tied = trial.call("tied") if learner.tied else None
    tables = [as_numbers(table) for table in tied] if isinstance(tied, tuple | list) else []
    return Snapshot(_outputs(trial), tables, subject_run.results)


def _before_and_after(trial: Trial[Learner]) -> tuple[Snapshot, Snapshot, int]:
    """Training can't be undone, so the claims about it share one run, of this many steps."""
    before = _snapshot(trial)
    batches = _planned(trial, lambda rows, slots: [np.ones((rows, slots), bool)])
    for steps, batch in enumerate(cycle(islice(batches, _STEPS)), 1):
        batch.give(trial, "train")
        if steps == _MOST_STEPS or (steps >= _STEPS and (_outputs(trial) != before.outputs).any()):
            break
    return before, _snapshot(trial), steps


@probe(gradients.stay_tied, Learner, needs=declared("train", "tied"))
def stay_tied(trial: Trial[Learner]) -> Finding:
    first, last, steps = trial.cached(_before_and_after)
    before, after = first.tables, last.tables
    if any([table.ndim for table in tables] != [2, 2] for tables in (before, after)):
        return failed("tied must return a pair of matrices.")
    if np.isfinite(first.outputs).all() and np.isnan(last.outputs).any():
        return inconclusive(f"Training gave NaN: see {gradients.same_visibility.id}.")
    for when, tables in ("Before training", before), (f"After {steps} steps", after):
        if not all(np.isfinite(table).all() for table in tables):
            return failed(f"{when}, a table holds values that are not finite.")
    if not gradients.stay_tied(*before):
        return failed("The two tables differ before any training, so they were never tied.")
    if not gradients.stay_tied(*after):
        gap = gradients.table_gap(*after)
        message = f"After {steps} steps the two tables differ by up to {gap:.1e}."
        return failed(message, notes=["They were equal before, so one is a copy of the other."])
    if not gradients.table_gap(before[0], after[0]):
        return inconclusive(f"{steps} steps did not move the table. It may be frozen.")
    return passed(f"Both tables moved alike over {steps} steps, in all {after[0].size:,} values.")


@probe(gradients.same_visibility, Learner, needs=declared("train"))
def same_visibility(trial: Trial[Learner]) -> Finding:
    before, after, steps = trial.cached(_before_and_after)
    verdicts = [{key: r.verdict for key, r in each.results.items()} for each in (before, after)]
    if not gradients.same_visibility(before.outputs, after.outputs, *verdicts):
        if lost := gradients.lost_claims(*verdicts):
            new = after.results[lost[0]]
            message = f"{new.claim} held before training, but not after {steps} steps."
            return Finding(new.verdict, f"{message} {new.message}", new.notes, new.evidence)
        if np.isnan(after.outputs).any():
            return failed(f"After {steps} steps the outputs hold NaN.")
        return failed(f"{steps} steps of `train` changed no output of this model.")
    applying = [before.results[key] for key in gradients.VISIBILITY if key in before.results]
    claims = [result.claim for result in applying if result.verdict is not Verdict.SKIPPED]
    for when, snapshot in (("Before", before), ("After", after)):
        for claim in claims:
            if not (result := snapshot.results[claim]).verdict.held:
                return inconclusive(f"{when} training, {claim}: {result.message}")
    return passed(f"{', '.join(claims)} held both before and after {steps} steps.")
