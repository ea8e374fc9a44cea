"""Probes for where a loss's gradient goes, and for what training must leave as it was."""

from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.engine import frameworks
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive, passed
from redkey_properties.engine.options import Options
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.probes.models.harness.model_runner import ModelRunner
from redkey_spec.claims import bidirectional, causal, cross, gradients, output
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.precision import PRECISIONS
from redkey_spec.results import Result, Verdict
from redkey_spec.subjects.learner import Learner
from redkey_spec.subjects.models import Encoder

# From a batch's rows and slots: which logits to score, in each of the batches of that shape.
Choice = Callable[[int, int], Iterable[Mask]]

_STEPS = 3
_MOST_STEPS = 32  # before giving up on a change: a rate may warm up, and gradients accumulate
_VISIBILITY = (
    *(causal.no_future, causal.reads_past, causal.prefix),
    *(bidirectional.both_sides, cross.whole_source),
    *(causal.window, bidirectional.window),
)


class TrainingBatch(NamedTuple):
    """A batch, with labels for just the logits that are to be scored."""

    source: Ids  # [B,S], which only an encoder-decoder's functions name
    ids: Ids  # [B,T]
    labels: Ids  # [B,T], where the learner expects them
    scored: Mask  # [B,T], where the logits are

    def give(self, context: ProbeContext[Learner], function: str) -> Any:
        return context.call(function, self.ids, self.labels, source=self.source)

    def show(self, row: int, slot: int, name: str, sizes: Floats) -> Rows:
        rows = {"ids": self.ids, "labels": self.labels, name: sizes}
        return Rows({label: values[row].tolist() for label, values in rows.items()}, (slot,))


def _lessons(context: ProbeContext[Learner], choose: Choice) -> Iterator[TrainingBatch]:
    """Batches of ordinary tokens, from the smallest up."""
    learner, runner = context.subject, ModelRunner(context.for_subject(context.subject.model))
    lengths = context.effort((2, 3, 5, 17), (2, 3, 4, 5, 8, 17, 33), (*range(2, 34), 65, 129))
    for turn, wanted in enumerate(lengths):
        rows, length = 1 + turn % 3, min(wanted, learner.model.max_length)
        for chosen in choose(rows, length - learner.shifts):
            source, ids, targets = runner.tokens(context.rng, (3, rows, length))
            scored = np.zeros((rows, length), bool)
            scored[:, : length - learner.shifts] = chosen
            labels = np.where(scored, targets, learner.model.ignore_label)
            yield TrainingBatch(source[:, :5], ids, np.roll(labels, learner.shifts, axis=1), scored)


def _gradient_sizes(context: ProbeContext[Learner], lesson: TrainingBatch) -> tuple[Floats, Floats]:
    """The largest gradient in each token vector [B,T], and in each row of logits [B,T]."""
    returned, (rows, length) = lesson.give(context, "gradients"), lesson.labels.shape
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise Stop(failed("gradients must return a pair: for the token vectors, and the logits."))
    sizes = []
    for part, what in zip(returned, ("token vectors", "logits"), strict=True):
        values = _numbers(part)
        # A loss that shifts has no use for the last logits, so they may have been cut off.
        lengths = (length, length - (context.subject.shifts and what == "logits"))
        if values.ndim != 3 or len(values) != rows or values.shape[1] not in lengths:
            wanted = f"numbers of shape [{rows}, {length}, D]"
            raise Stop(failed(f"The gradient of the {what} is {list(values.shape)}, not {wanted}."))
        if not np.isfinite(values).all():
            raise Stop(failed(f"The gradient of the {what} is not finite."))
        size = abs(values).max(axis=-1, initial=0)
        sizes.append(np.pad(size, [(0, 0), (0, length - size.shape[1])]))
    return sizes[0], sizes[1]


def _numbers(value: Any) -> Floats:
    """An array of no dimensions stands for whatever is not an array of numbers."""
    try:
        return frameworks.to_numpy(value).astype(np.float64)
    except (TypeError, ValueError, RuntimeError):
        return np.zeros(())


@probe(gradients.only_scored, Learner, needs=declared("gradients"))
def only_scored(context: ProbeContext[Learner]) -> Finding:
    def some(rows: int, slots: int) -> Iterator[Mask]:
        """Each row has a label after its first, so that even a shift too many leaves one."""
        for share in (0.0, 0.5):
            sure = np.arange(slots) == context.rng.integers(
                min(1, slots - 1), slots, size=(rows, 1)
            )
            yield sure | (context.rng.random((rows, slots)) < share)

    tried = [(lesson, *_gradient_sizes(context, lesson)) for lesson in _lessons(context, some)]
    for lesson, _, sizes in tried:
        if (wrong := (sizes > 0) != lesson.scored).any():
            row, slot = np.argwhere(wrong)[0].tolist()
            message = (
                f"Position {slot} is scored, but no gradient flows from it."
                if lesson.scored[row, slot]
                else f"Position {slot} is not scored, but a gradient of {sizes[row, slot]:.1e} "
                "flows from it."
            )
            pattern = _pattern_of_flow([(sizes > 0, lesson.scored) for lesson, _, sizes in tried])
            return failed(message, lesson.show(row, slot, "gradient", sizes), notes=[pattern])
    for lesson, sizes, _ in tried:
        if (cut_off := ~sizes.any(axis=1)).any() and _reads_its_tokens(context):
            row = int(cut_off.argmax())
            return failed(
                f"The outputs depend on the tokens, but no gradient reaches any token vector of "
                f"row {row}.",
                lesson.show(row, int(lesson.scored[row].argmax()), "gradient", sizes),
            )
    positions = sum(lesson.scored.size for lesson, _, _ in tried)
    return passed(f"Gradient flowed from exactly the scored ones of {positions:,} positions.")


def _model_run(context: ProbeContext[Learner]) -> SubjectRun:
    """A fresh run on the learner's model, whose calls count as this claim's."""
    options = Options(context.options.seed, "quick")
    return SubjectRun(context.subject.model, options, watch=lambda _: context.watch())


def _reads_its_tokens(context: ProbeContext[Learner]) -> bool:
    """A head that starts at zero does not, and so rightly passes no gradient back."""
    return _model_run(context).result(output.varies).verdict.held


def _pattern_of_flow(batches: list[tuple[Mask, Mask]]) -> str:
    """What holds in every batch, given where its gradient flows from and what it scores."""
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
def no_future(context: ProbeContext[Learner]) -> Finding:
    def one_column(rows: int, slots: int) -> Iterator[Mask]:
        """The same slot in every row, with a token after it."""
        cuts = context.rng.permutation(slots - (not context.subject.shifts))
        return (np.arange(slots) == cut for cut in sorted(cuts[: context.effort(4, 7, 16)]))

    # Attention gives exact zeros, but a convolution by FFT rounds every token into every other.
    precision, exact = (
        ModelRunner(context.for_subject(context.subject.model)).precision,
        PRECISIONS["float32"].floor,
    )
    rounding = max(4 * precision.rounding, exact)
    later, largest = 0, 0.0
    for lesson in _lessons(context, one_column):
        sizes, scored = _reach(context, lesson)
        if not sizes.any():
            continue
        future = sizes[:, scored + 1 :] / sizes.max()
        later, largest = later + future.size, max(largest, future.max(initial=0))
        if (leaks := future > rounding).any():
            row, slot = (np.argwhere(leaks)[0] + (0, scored + 1)).tolist()
            forward = _model_run(context).result(causal.no_future)
            note = "The model's `forward` shows no such leak, so it is trained on another path."
            return failed(
                f"A gradient of {sizes[row, slot]:.1e} flows from the prediction at {scored} "
                f"to token {slot}.",
                lesson.show(row, slot, "gradient", sizes),
                notes=[note] if forward.verdict.held else [],
            )
    if not later:
        return inconclusive("No batch had both a gradient and a token after where it flows from.")
    if largest > exact:
        return inconclusive(
            f"A later token got {largest:.0e} of the largest gradient, which in {precision.name} "
            "may be rounding. Check the model in float32."
        )
    return passed(f"None of {later:,} later tokens got over {exact:.0e} of the largest gradient.")


def _reach(context: ProbeContext[Learner], lesson: TrainingBatch) -> tuple[Floats, int]:
    """The gradient in each token vector [B,T], and the last position that it flows from."""
    try:
        sizes, of_logits = _gradient_sizes(context, lesson)
    except Stop as stop:
        if stop.finding.verdict is Verdict.FAIL and context.known_to_fail(gradients.only_scored):
            raise Stop(inconclusive(stop.finding.message)) from None
        raise
    return sizes, int(np.flatnonzero((lesson.scored | (of_logits > 0)).any(axis=0))[-1])


class Snapshot(NamedTuple):
    outputs: Floats
    tables: list[Floats]
    results: dict[str, Result]  # by id: the claims of visibility, and those that they rest on


def _outputs(context: ProbeContext[Learner]) -> Floats:
    runner = ModelRunner(context.for_subject(context.subject.model))
    return runner.raw(runner.build_inputs(runner.small_case(8)))


def _snapshot(context: ProbeContext[Learner]) -> Snapshot:
    learner = context.subject
    subject_run = _model_run(context)
    for claim in subject_run.claims:
        if claim in _VISIBILITY:
            subject_run.result(claim)
    tied = context.call("tied") if learner.tied else None
    tables = [_numbers(table) for table in tied] if isinstance(tied, tuple | list) else []
    return Snapshot(_outputs(context), tables, subject_run.results)


def _before_and_after(context: ProbeContext[Learner]) -> tuple[Snapshot, Snapshot, int]:
    """Training can't be undone, so the claims about it share one course, of this many steps."""
    before = _snapshot(context)
    lessons = _lessons(context, lambda rows, slots: [np.ones((rows, slots), bool)])
    for steps, lesson in enumerate(cycle(islice(lessons, _STEPS)), 1):
        lesson.give(context, "train")
        if steps == _MOST_STEPS or (
            steps >= _STEPS and (_outputs(context) != before.outputs).any()
        ):
            break
    return before, _snapshot(context), steps


@probe(gradients.stay_tied, Learner, needs=declared("train", "tied"))
def stay_tied(context: ProbeContext[Learner]) -> Finding:
    first, last, steps = context.cached(_before_and_after)
    before, after = first.tables, last.tables
    if any([table.ndim for table in tables] != [2, 2] for tables in (before, after)):
        return failed("tied must return a pair of matrices.")
    if np.isfinite(first.outputs).all() and np.isnan(last.outputs).any():
        return inconclusive(f"Training gave NaN: see {gradients.same_visibility.id}.")
    for when, tables in ("Before training", before), (f"After {steps} steps", after):
        if not all(np.isfinite(table).all() for table in tables):
            return failed(f"{when}, a table holds values that are not finite.")
    if _distance(*before):
        return failed("The two tables differ before any training, so they were never tied.")
    if distance := _distance(*after):
        message = f"After {steps} steps the two tables differ by up to {distance:.1e}."
        return failed(message, notes=["They were equal before, so one is a copy of the other."])
    if not _distance(before[0], after[0]):
        return inconclusive(f"{steps} steps did not move the table. It may be frozen.")
    return passed(f"Both tables moved alike over {steps} steps, in all {after[0].size:,} values.")


def _distance(one: Floats, other: Floats) -> float:
    """Between two tables, either of which may be transposed."""
    alike = (table for table in (other, other.T) if table.shape == one.shape)
    return min((float(abs(one - table).max()) for table in alike), default=np.inf)


@probe(gradients.same_visibility, Learner, needs=declared("train"))
def same_visibility(context: ProbeContext[Learner]) -> Finding:
    before, after, steps = context.cached(_before_and_after)
    for claim, new in after.results.items():
        if claim in before.results and before.results[claim].verdict.held and new.verdict.broken:
            message = f"{claim} held before training, but not after {steps} steps."
            return Finding(new.verdict, f"{message} {new.message}", new.notes, new.evidence)
    if np.isnan(after.outputs).any() and not np.isnan(before.outputs).any():
        return failed(f"After {steps} steps the outputs hold NaN.")
    if np.array_equal(before.outputs, after.outputs):
        return failed(f"{steps} steps of `train` changed no output of this model.")
    applying = [before.results[claim.id] for claim in _VISIBILITY if claim.id in before.results]
    claims = [result.claim for result in applying if result.verdict is not Verdict.SKIPPED]
    for when, snapshot in (("Before", before), ("After", after)):
        for claim in claims:
            if not (result := snapshot.results[claim]).verdict.held:
                return inconclusive(f"{when} training, {claim}: {result.message}")
    return passed(f"{', '.join(claims)} held both before and after {steps} steps.")
