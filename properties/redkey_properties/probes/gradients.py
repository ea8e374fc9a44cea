"""Probes for where a loss's gradient goes, and for what training must leave as it was."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from redkey_properties import frameworks
from redkey_properties.findings import Finding, Stop, failed, inconclusive, passed
from redkey_properties.registry import declared, probe
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Ids, Mask
from redkey_properties.trial import Trial
from redkey_spec import gradients, visibility
from redkey_spec.evidence import Rows
from redkey_spec.gradients import Learner
from redkey_spec.model_subjects import Encoder
from redkey_spec.results import Result, Verdict

# From a batch's rows and slots: which logits to score, in each of the batches of that shape.
Choice = Callable[[int, int], Iterable[Mask]]

_STEPS = 3
_VISIBILITY = (
    *(visibility.NO_FUTURE, visibility.READS_PAST, visibility.TWO_WAY_PREFIX),
    *(visibility.BOTH_SIDES, visibility.WHOLE_SOURCE),
    *(visibility.CAUSAL_WINDOW, visibility.TWO_WAY_WINDOW),
)


class Lesson(NamedTuple):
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


def _lessons(trial: Trial[Learner], choose: Choice) -> Iterator[Lesson]:
    """Batches of ordinary tokens, from the smallest up."""
    learner, rig = trial.subject, Rig(trial.about(trial.subject.model))
    lengths = trial.effort((2, 3, 5, 17), (2, 3, 4, 5, 8, 17, 33), (*range(2, 34), 65, 129))
    for turn, wanted in enumerate(lengths):
        rows, length = 1 + turn % 3, min(wanted, learner.model.max_length)
        for chosen in choose(rows, length - learner.shifts):
            source, ids, targets = rig.tokens(trial.rng, (3, rows, length))
            scored = np.zeros((rows, length), bool)
            scored[:, : length - learner.shifts] = chosen
            labels = np.where(scored, targets, learner.model.ignore_label)
            yield Lesson(source[:, :5], ids, np.roll(labels, learner.shifts, axis=1), scored)


def _gradient_sizes(trial: Trial[Learner], lesson: Lesson) -> tuple[Floats, Floats]:
    """The largest gradient in each token vector [B,T], and in each row of logits [B,T]."""
    returned, (rows, length) = lesson.give(trial, "gradients"), lesson.labels.shape
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise Stop(failed("gradients must return a pair: for the token vectors, and the logits."))
    sizes = []
    for part, what in zip(returned, ("token vectors", "logits"), strict=True):
        values = _numbers(part)
        # A loss that shifts has no use for the last logits, so they may have been cut off.
        lengths = (length, length - (trial.subject.shifts and what == "logits"))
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


@probe(gradients.ONLY_SCORED, Learner, needs=declared("gradients"))
def only_scored(trial: Trial[Learner]) -> Finding:
    def some(rows: int, slots: int) -> Iterator[Mask]:
        """Each row has a label after its first, so that even a shift too many leaves one."""
        for share in (0.0, 0.5):
            sure = np.arange(slots) == trial.rng.integers(min(1, slots - 1), slots, size=(rows, 1))
            yield sure | (trial.rng.random((rows, slots)) < share)

    positions = 0
    for lesson in _lessons(trial, some):
        _, sizes = _gradient_sizes(trial, lesson)
        positions += sizes.size
        if (wrong := (sizes > 0) != lesson.scored).any():
            row, slot = np.argwhere(wrong)[0].tolist()
            message = (
                f"Position {slot} is scored, but no gradient flows from it."
                if lesson.scored[row, slot]
                else f"Position {slot} is not scored, but a gradient of {sizes[row, slot]:.1e} "
                "flows from it."
            )
            cause = _cause_of_flow(sizes > 0, lesson.scored)
            return failed(message, lesson.show(row, slot, "gradient", sizes), notes=[cause])
    return passed(f"Gradient flowed from exactly the scored ones of {positions:,} positions.")


def _cause_of_flow(flows: Mask, scored: Mask) -> str:
    if (flows >= scored).all():
        return "Likely cause: the loss ignores no label, or has a term over all positions."
    if (flows[:, :-1] == scored[:, 1:]).all() or (flows[:, 1:] == scored[:, :-1]).all():
        return "Likely cause: `shifts` is declared wrongly, or the labels are shifted twice."
    return ""


def _is_causal(learner: Learner) -> str:
    if isinstance(learner.model, Encoder):
        return "An encoder reads both ways, so no token is in its future."
    return declared("gradients")(learner)


@probe(gradients.NO_FUTURE, Learner, needs=_is_causal)
def no_future(trial: Trial[Learner]) -> Finding:
    def one_column(rows: int, slots: int) -> Iterator[Mask]:
        """The same slot in every row, with a token after it."""
        cuts = trial.rng.permutation(slots - (not trial.subject.shifts))
        return (np.arange(slots) == cut for cut in sorted(cuts[: trial.effort(4, 7, 16)]))

    # Attention gives exact zeros, but a convolution by FFT rounds every token into every other.
    floor, later = Rig(trial.about(trial.subject.model)).precision.floor, 0
    for lesson in _lessons(trial, one_column):
        sizes, _ = _gradient_sizes(trial, lesson)
        scored = int(lesson.scored[0].argmax())
        if not sizes.any():
            return inconclusive("No gradient reaches any token vector, not even an earlier one.")
        future = sizes[:, scored + 1 :]
        later += future.size
        if (leaks := future > floor * sizes.max()).any():
            row, slot = (np.argwhere(leaks)[0] + (0, scored + 1)).tolist()
            return failed(
                f"A gradient of {sizes[row, slot]:.1e} flows from the prediction at {scored} "
                f"to token {slot}.",
                lesson.show(row, slot, "gradient", sizes),
                notes=["If the model's own causal claims hold, it is trained on another path."],
            )
    return passed(f"None of {later:,} later tokens got over {floor:.0e} of the largest gradient.")


class Snapshot(NamedTuple):
    outputs: Floats
    tables: list[Floats]
    visibility: list[Result]


def _snapshot(trial: Trial[Learner]) -> Snapshot:
    learner = trial.subject
    examination = trial.examine(learner.model, "quick")
    claims = [claim for claim in examination.claims if claim in _VISIBILITY]
    results = [examination.result(claim) for claim in claims]
    rig = Rig(trial.about(learner.model))
    outputs = rig.raw(rig.stage(rig.small_scene(8)))
    tied = trial.call("tied") if learner.tied else None
    tables = [_numbers(table) for table in tied] if isinstance(tied, tuple | list) else []
    return Snapshot(outputs, tables, [r for r in results if r.verdict is not Verdict.SKIPPED])


def _before_and_after(trial: Trial[Learner]) -> tuple[Snapshot, Snapshot]:
    """Training can't be undone, so the claims about it share one course of it."""
    before = _snapshot(trial)
    lessons = _lessons(trial, lambda rows, slots: [np.ones((rows, slots), bool)])
    for lesson in islice(lessons, _STEPS):
        lesson.give(trial, "train")
    return before, _snapshot(trial)


@probe(gradients.STAY_TIED, Learner, needs=declared("train", "tied"))
def stay_tied(trial: Trial[Learner]) -> Finding:
    before, after = (snapshot.tables for snapshot in trial.shared(_before_and_after))
    if any([table.ndim for table in tables] != [2, 2] for tables in (before, after)):
        return failed("tied must return a pair of matrices.")
    if not np.isfinite(after[0]).all():
        return inconclusive("Training left the table with values that are not finite.")
    if _distance(*before):
        return failed("The two tables differ before any training, so they were never tied.")
    if distance := _distance(*after):
        message = f"After {_STEPS} steps the two tables differ by up to {distance:.1e}."
        return failed(message, notes=["Likely cause: one is a copy of the other, not a view."])
    if not _distance(before[0], after[0]):
        return inconclusive(f"{_STEPS} steps did not move the table. It may be frozen.")
    return passed(f"Both tables moved alike over {_STEPS} steps, in all {after[0].size:,} values.")


def _distance(one: Floats, other: Floats) -> float:
    """Between two tables, either of which may be transposed."""
    alike = (table for table in (other, other.T) if table.shape == one.shape)
    return min((float(abs(one - table).max()) for table in alike), default=np.inf)


@probe(gradients.SAME_VISIBILITY, Learner, needs=declared("train"))
def same_visibility(trial: Trial[Learner]) -> Finding:
    before, after = trial.shared(_before_and_after)
    pairs = list(zip(before.visibility, after.visibility, strict=True))
    for old, new in pairs:
        if old.verdict.held and new.verdict.broken:
            message = f"{new.claim} held before training, but not after {_STEPS} steps."
            return Finding(new.verdict, f"{message} {new.message}", new.notes, new.evidence)
    for when, snapshot in (("Before", before), ("After", after)):
        for result in snapshot.visibility:
            if not result.verdict.held:
                return inconclusive(f"{when} training, {result.claim}: {result.message}")
    if np.array_equal(before.outputs, after.outputs):
        return inconclusive(f"{_STEPS} steps changed no output. Does `train` update this model?")
    claims = ", ".join(result.claim for result, _ in pairs)
    return passed(f"{claims} held both before and after {_STEPS} steps.")
