"""Next-token batches, in any released convention: padded or packed, with or without BOS."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from hypothesis import strategies as st

from redkey_properties.data.drawing import (
    advice_on_error,
    compiles,
    drawn_lengths,
    edge_lengths,
    nearest_length,
    spread_lengths,
    text,
)
from redkey_properties.data.mends import naming_slips_of
from redkey_properties.data.returned import (
    excerpt,
    malformed,
    parts,
    reject,
    whole_numbers,
    with_unscored,
)
from redkey_properties.data.runner import DataRunner, try_cases
from redkey_properties.data.unpacking import Packed
from redkey_properties.engine.findings import Finding, failed, variant
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.caller import LossCaller, one_number
from redkey_properties.losses.harness.case import WIDE, favour, random_logits
from redkey_properties.subjects.data import REDUCTIONS, Loss, NextTokenBatcher
from redkey_spec.claim import Claim
from redkey_spec.claims import clm
from redkey_spec.claims.loss import LossInputs
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.tokens import ahead

MOSTLY = 0.9  # of the labels must fit a shift, for it to be named
_LISTED = 8  # row lengths in a message
_CONFIDENCE = 6  # added to the logit of each target, so that another alignment costs much more


@dataclass(frozen=True)
class Collated:
    subject: NextTokenBatcher
    rows: list[Ids]
    inputs: Ids  # [B,T]
    labels: Ids  # [B,T]
    starts: Ids  # [B,1], the column of each row's first token
    packed: Packed | None = None  # what the batcher returned, if the rows had to be taken apart

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), int(self.lengths.max())

    @property
    def conditions(self) -> set[str]:
        return {"padding"} if np.ptp(self.lengths) else set()

    @cached_property
    def lengths(self) -> Ids:
        return np.array([[len(row)] for row in self.rows])

    @cached_property
    def place(self) -> Ids:
        """Where each column falls in its row: negative before it."""
        return np.arange(self.inputs.shape[1]) - self.starts

    @property
    def target(self) -> Ids:
        """The place of the token that each label should be."""
        return self.place + self.subject.shifts

    @property
    def has_bos(self) -> bool:
        """A pad before the text is padding, unless the longest row has just that one."""
        if self.starts.min() <= 1:
            return bool(self.starts.min())
        before, subject = self.inputs[self.place == -1], self.subject
        return subject.bos_id == subject.pad_id or bool((before != subject.pad_id).all())

    @property
    def bos(self) -> Mask:
        return np.asarray((self.place == -1) & self.has_bos)

    @cached_property
    def text(self) -> Ids:
        """The rows, each in the columns where the inputs have it."""
        text = np.full((len(self.rows), (self.starts + self.lengths).max()), UNSCORED)
        for line, row, start in zip(text, self.rows, self.starts[:, 0], strict=True):
            line[start : start + len(row)] = row
        return text

    def tokens_ahead(self, steps: int) -> Ids:
        return ahead(self.text, steps, self.inputs.shape[1])

    def failure(self, wrong: Mask, complaint: str, note: str = "") -> Finding | None:
        """The first wrong position. `complaint` may name its {input}, {label} and {target}."""
        if not wrong.any():
            return None
        row, column = np.argwhere(wrong)[0]
        due = self.tokens_ahead(self.subject.shifts)
        arrays = {"input": self.inputs, "label": self.labels, "target": due}
        found = complaint.format(**{name: array[row, column] for name, array in arrays.items()})
        shown = {"row": self.rows[row], "inputs": self.inputs[row], "labels": self.labels[row]}
        lengths = ", ".join(map(str, self.lengths[:_LISTED, 0]))
        if len(self.rows) > _LISTED:
            lengths += ", ..."
        message = f"With rows of {lengths} tokens, at position {column} of row {row}, {found}."
        apart = "The batcher packed the rows. They are shown apart." if self.packed else ""
        return failed(message, excerpt(shown, column), notes=[note, apart])


def _as_trained_on(returned: Any, subject: NextTokenBatcher) -> Any:
    """transformers' loss takes `shift_labels` as they are, and then ignores `labels`."""
    if not isinstance(returned, Mapping) or returned.get("shift_labels") is None:
        return returned
    labels = whole_numbers(returned["shift_labels"], "shift_labels", 2)
    if not subject.shifts:  # the labels that a loss which shifts would make these of
        labels = np.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=subject.ignore_label)
    return {**returned, "labels": labels}


def _collate(trial: Trial[NextTokenBatcher], lengths: list[int]) -> Collated:
    subject = trial.subject
    lengths = [nearest_length(subject, length) for length in lengths]
    rows = [np.append(text(trial, length - 1), subject.eos_id) for length in lengths]
    with advice_on_error(min(lengths)):
        returned = trial.call("collate", rows)
    inputs, labels = parts(_as_trained_on(returned, subject), "inputs", "labels")
    inputs, labels = whole_numbers(inputs, "inputs", 2), whole_numbers(labels, "labels", 2)
    if subject.shifts and labels.shape[1] == inputs.shape[1] - 1:  # the last input has no label
        labels = np.pad(labels, ((0, 0), (0, 1)), constant_values=subject.ignore_label)
    if not clm.output(inputs, labels, subject.vocab_size, subject.ignore_label):
        reject({"inputs": inputs}, {"labels": labels}, subject.vocab_size, subject.ignore_label)
    labels = with_unscored(labels, subject.ignore_label)
    special, packed = list(subject.reserved_ids), None
    found = [np.append(row[~np.isin(row, special)], subject.eos_id) for row in inputs]
    if sorted(map(np.ndarray.tobytes, found)) == sorted(map(np.ndarray.tobytes, rows)):
        rows = found  # a batcher may sort its rows
    elif packed := Packed.find(subject, rows, returned, inputs, labels):
        rows, (inputs, labels) = packed.rows, packed.apart()
    elif len(inputs) != len(rows) or not inputs.size:
        malformed(
            f"It was given {len(rows)} rows, but the inputs are {list(inputs.shape)}, and do not "
            "hold each of them whole."
        )
    starts = np.isin(inputs, special, invert=True).argmax(axis=1)[:, None]
    return Collated(subject, rows, inputs, labels, starts, packed)


def _planned(trial: Trial[NextTokenBatcher]) -> list[list[int]]:
    shortest, limit, rng = trial.subject.shortest, trial.subject.max_length, trial.rng
    cases = []
    for length in edge_lengths(trial, shortest, limit):
        cases += [[length], [length, length], [length, length - 1], [shortest, length]]
    calls = 8 if compiles(trial) else trial.effort(30, 120, 1000)
    for length in spread_lengths(trial, shortest, limit, calls):
        rows = rng.choice([3, 8, min(length, 64), 4096 // length % 300 + 1])
        cases.append(rng.integers(shortest, length + 1, 3 if compiles(trial) else rows).tolist())
    return cases


def _lengths(subject: NextTokenBatcher, longest: int) -> st.SearchStrategy[list[int]]:
    return st.lists(drawn_lengths(subject, longest), min_size=1, max_size=4)


COLLATING = DataRunner[list[int], Collated](_collate, _planned, _lengths)


@probe(clm.output, NextTokenBatcher)
@naming_slips_of("collate", COLLATING)
def output(trial: Trial[NextTokenBatcher]) -> Finding:
    return COLLATING.check(trial)


def _inputs_failure(batch: Collated) -> Finding | None:
    wrong = ~clm.inputs(batch.text, batch.inputs, batch.subject.pad_id, batch.bos)
    in_text = wrong & (batch.place >= 0) & (batch.place < batch.lengths - 1)
    foreign = in_text & (batch.inputs != batch.tokens_ahead(0))
    return (
        batch.failure(foreign, "the input {input} is not the row's token")
        or batch.failure(in_text, "the inputs end before the text")
        or batch.failure(wrong, "{input} stands where padding should")
    )


def _shift_failure(batch: Collated) -> Finding | None:
    wrong = ~clm.shift(batch.text, batch.labels, batch.subject.shifts)
    return batch.failure(wrong, "the label is {label}, but should be {target}")


def _misaligned(batch: Collated) -> bool:
    """Rows of 2 tokens hide a wrong shift, so a label must also be seen in its right place."""
    right = (batch.labels == batch.tokens_ahead(batch.subject.shifts)) & (batch.labels != UNSCORED)
    return bool(_shift_failure(batch)) or not right[batch.target < batch.lengths - 1].any()


_BENEATH: dict[Claim, Callable[[Collated], object]] = {
    clm.inputs: _inputs_failure,
    clm.shift: _misaligned,
}


@probe(clm.inputs, NextTokenBatcher)
def inputs(trial: Trial[NextTokenBatcher]) -> Finding:
    finding, sample = COLLATING.check(trial, _inputs_failure), COLLATING.sample(trial)
    if not finding.verdict.broken:
        return finding
    first, *others = {int(token) for batch in sample for token in batch.inputs[batch.place == 0]}
    if not others and first not in trial.subject.reserved_ids:
        return finding.plus(note=f"Every row starts with {first}. Meant? Declare bos_id={first}.")
    return finding


def shift_found(steps: int, declared: bool | None) -> str:
    """Says what it means that the label at t is the input at t + `steps`."""
    found = {0: "not shifted", 1: "shifted once", 2: "shifted twice", -1: "shifted backwards"}
    but = f", but shifts={declared} is declared" if declared is not None else ""
    return f"The labels are {found[steps]}{but}."


@probe(clm.shift, NextTokenBatcher)
def shift(trial: Trial[NextTokenBatcher]) -> Finding:
    def cause() -> str:
        batch = max(COLLATING.sample(trial), key=lambda batch: batch.shape[1])
        scored = batch.labels != UNSCORED
        for steps in {0, 1, 2, -1} - {trial.subject.shifts}:
            agree = batch.labels == batch.tokens_ahead(steps)
            if agree[scored].sum() > MOSTLY * scored.sum():
                return shift_found(steps, trial.subject.shifts)
        return ""

    finding = COLLATING.check(trial, _shift_failure, _BENEATH)
    return finding.plus(note=cause()) if finding.verdict.broken else finding


@probe(clm.eos, NextTokenBatcher)
def eos(trial: Trial[NextTokenBatcher]) -> Finding:
    subject = trial.subject
    never = not any(subject.eos_id in batch.labels for batch in COLLATING.sample(trial))
    by_id = never and subject.pad_id == subject.eos_id
    note = (
        "No EOS is ever scored, as when padding is told by its id, which EOS shares."
        if by_id
        else ""
    )

    def test(batch: Collated) -> Finding | None:
        lost = ~clm.eos(batch.text, batch.labels, subject.shifts, subject.eos_id)
        return batch.failure(lost, f"the label should be EOS ({subject.eos_id})", note)

    return COLLATING.check(trial, test, _BENEATH)


@probe(clm.padding, NextTokenBatcher)
def padding(trial: Trial[NextTokenBatcher]) -> Finding:
    def test(batch: Collated) -> Finding | None:
        scored = ~clm.padding(batch.text, batch.labels, batch.subject.shifts, batch.bos)
        return batch.failure(scored, "outside the text, the label {label} is scored")

    finding = COLLATING.check(trial, test, _BENEATH)
    for batch in COLLATING.sample(trial):
        scored_pad = (batch.place < 0) & (batch.target == 0) & (batch.labels != UNSCORED)
        if finding.verdict.held and scored_pad.any() and not batch.has_bos:
            return variant("first_token", finding.message)
    return finding


@probe(clm.with_loss, NextTokenBatcher, needs=declared("loss"))
def with_loss(trial: Trial[NextTokenBatcher]) -> Finding:
    subject, loss = trial.subject, trial.subject.paired_loss
    assert loss
    scorer = LossCaller(trial.for_subject(loss))
    reductions = [loss.reduction] if isinstance(subject.loss, Loss) else REDUCTIONS

    def test(lengths: list[int]) -> Finding | None:
        batch = _collate(trial, [length + subject.shortest - 2 for length in lengths])
        shape = (*batch.labels.shape, loss.vocab_size or subject.vocab_size)
        targets = ahead(batch.labels, not subject.shifts, shape[1])
        logits = favour(random_logits(trial.rng, shape), targets, _CONFIDENCE)
        inputs = LossInputs(logits, batch.labels, loss.shifts, loss.reduction)
        # The loss is handed the batcher's own unscored label, whatever it expects.
        value = one_number(scorer.call(inputs, subject.ignore_label))
        declared = [replace(inputs, reduction=name) for name in reductions]

        def due(batcher_shifts: bool) -> list[float]:
            return [clm.with_loss(value, each, batcher_shifts).one[0] for each in declared]

        if any(scorer.agree(inputs, each, value) for each in due(subject.shifts)):
            return None
        other = any(scorer.agree(inputs, each, value) for each in due(not subject.shifts))
        who = "both shift" if subject.shifts else "both leave it to the other to shift"
        return failed(
            f"With row lengths {batch.lengths[:, 0].tolist()} the loss is {value:.6g}, but "
            f"the next-token cross-entropy is {due(subject.shifts)[0]:.6g}.",
            excerpt({"inputs": batch.inputs[-1], "labels": batch.labels[-1]}),
            notes=[f"The batcher and the loss {who} the labels." if other else ""],
        )

    planned = [[4], [4, 4], [5, 3], [3, 6, 4]]
    # Short, since the logits are wide; but with a token to score, even if EOS is not.
    cases = st.lists(st.integers(3, 6), min_size=1, max_size=3)
    held = f"The loss was the next-token cross-entropy on {len(planned)} batches."
    wide = subject.vocab_size > WIDE
    return try_cases(trial, cases, planned, test, held, trial.effort(2, 4, 100) if wide else None)
