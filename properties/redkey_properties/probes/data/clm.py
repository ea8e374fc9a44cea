"""Next-token batches, in any released convention: left or right padding, with or without BOS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from hypothesis import strategies as st

from redkey_impl.objectives import Flags, Ids
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.objectives.next_token import pad
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, passed, variant
from redkey_properties.engine.registry import declared, probe
from redkey_properties.probes.data import loss_sample
from redkey_properties.probes.data.drawing import compiles, edge_lengths, spread_lengths, text
from redkey_properties.probes.data.exact import Experiment
from redkey_properties.probes.data.returned import excerpt, malformed, parts, same_shape, token_ids
from redkey_spec.claim import Claim
from redkey_spec.claims import clm
from redkey_spec.subjects.data import REDUCTIONS, UNSCORED, Loss, NextTokenBatcher

MOSTLY = 0.9  # of the labels must fit a shift, for it to be named


@dataclass(frozen=True)
class Collated:
    subject: NextTokenBatcher
    rows: list[Ids]
    inputs: Ids  # [B,T]
    labels: Ids  # [B,T]
    starts: Ids  # [B,1], the column of each row's first token

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), int(self.lengths.max())

    @property
    def traits(self) -> set[str]:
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

    def token_at(self, places: Ids) -> Ids:
        """UNSCORED outside the row."""
        rows = pad([np.append(row, UNSCORED) for row in self.rows], UNSCORED)
        return np.take_along_axis(rows, places.clip(-1, rows.shape[1] - 1), axis=1)

    def breach(self, wrong: Flags, complaint: str, note: str = "") -> Finding | None:
        """The first wrong position. `complaint` may name its {input}, {label} and {target}."""
        if not wrong.any():
            return None
        row, column = np.argwhere(wrong)[0]
        arrays = {"input": self.inputs, "label": self.labels, "target": self.token_at(self.target)}
        found = complaint.format(**{name: array[row, column] for name, array in arrays.items()})
        shown = {"row": self.rows[row], "inputs": self.inputs[row], "labels": self.labels[row]}
        lengths = ", ".join(map(str, self.lengths[:8, 0])) + ", ..." * (len(self.rows) > 8)
        message = f"With rows of {lengths} tokens, at position {column} of row {row}, {found}."
        return failed(message, excerpt(shown, column), notes=[note])


def _collate(context: ProbeContext[NextTokenBatcher], lengths: list[int]) -> Collated:
    subject = context.subject
    rows = [np.append(text(context, length - 1), subject.eos_id) for length in lengths]
    inputs, labels = parts(context.call("collate", rows), "inputs", "labels")
    inputs = token_ids(inputs, "inputs", 2, subject.vocab_size)
    labels = token_ids(labels, "labels", 2, subject.vocab_size, subject.ignore_label)
    if subject.shifts and labels.shape[1] == inputs.shape[1] - 1:  # the last input has no label
        labels = np.pad(labels, ((0, 0), (0, 1)), constant_values=UNSCORED)
    same_shape(inputs=inputs, labels=labels)
    if len(inputs) != len(rows) or not inputs.size:
        malformed(f"It was given {len(rows)} rows, but the inputs are {list(inputs.shape)}.")
    ordinary = ~np.isin(inputs, list(subject.reserved_ids))
    found = [np.append(row[at], subject.eos_id) for row, at in zip(inputs, ordinary, strict=True)]
    if sorted(map(np.ndarray.tobytes, found)) == sorted(map(np.ndarray.tobytes, rows)):
        rows = found  # a batcher may sort its rows
    return Collated(subject, rows, inputs, labels, ordinary.argmax(axis=1)[:, None])


def _survey(context: ProbeContext[NextTokenBatcher]) -> list[list[int]]:
    limit, rng = context.subject.max_length, context.rng
    cases = []
    for length in edge_lengths(context, 2, limit):
        cases += [[length], [length, length], [length, max(length - 1, 2)], [2, length]]
    calls = 8 if compiles(context) else context.effort(30, 120, 1000)
    for length in spread_lengths(context, 2, limit, calls):
        rows = rng.choice([3, 8, min(length, 64), 4096 // length % 300 + 1])
        cases.append(rng.integers(2, length + 1, 3 if compiles(context) else rows).tolist())
    return cases


def _lengths(subject: NextTokenBatcher, longest: int) -> st.SearchStrategy[list[int]]:
    return st.lists(st.integers(2, min(longest, subject.max_length)), min_size=1, max_size=4)


COLLATING = Experiment[list[int], Collated](_collate, _survey, _lengths)


@probe(clm.output, NextTokenBatcher)
def output(context: ProbeContext[NextTokenBatcher]) -> Finding:
    return COLLATING.coverage(context)


def _inputs_rule(batch: Collated) -> Finding | None:
    place, last = batch.place, batch.lengths - 1
    same, padding = batch.inputs == batch.token_at(place), batch.inputs == batch.subject.pad_id
    in_text = (place >= 0) & (place < last)
    bos = (place == -1) & batch.has_bos
    cut = (place == place[:, -1:]) & (place < last - 1)
    return (
        batch.breach(in_text & ~same, "the input {input} is not the row's token")
        or batch.breach(cut, "the inputs end before the text")
        or batch.breach(~(same | padding | bos), "{input} stands where padding should")
    )


def _shift_rule(batch: Collated) -> Finding | None:
    target, scored = batch.target, batch.labels != UNSCORED
    # The first token need not be scored; and whether the last is, is another claim.
    due = (target > 0) & (target < batch.lengths - 1) | scored & (target >= 0)
    wrong = due & (target < batch.lengths) & (batch.labels != batch.token_at(target))
    return batch.breach(wrong, "the label is {label}, but should be {target}")


def _misaligned(batch: Collated) -> bool:
    """Rows of 2 tokens hide a wrong shift, so a label must also be seen in its right place."""
    right = (batch.labels == batch.token_at(batch.target)) & (batch.labels != UNSCORED)
    return bool(_shift_rule(batch)) or not right[batch.target < batch.lengths - 1].any()


_BENEATH: dict[Claim, Callable[[Collated], object]] = {
    clm.inputs: _inputs_rule,
    clm.shift: _misaligned,
}


@probe(clm.inputs, NextTokenBatcher)
def inputs(context: ProbeContext[NextTokenBatcher]) -> Finding:
    finding, sample = COLLATING.hold(context, _inputs_rule), COLLATING.sample(context)
    if not finding.verdict.broken:
        return finding
    first, *others = {int(token) for batch in sample for token in batch.inputs[batch.place == 0]}
    if not others and first not in context.subject.reserved_ids:
        return finding.plus(note=f"Every row starts with {first}. Meant? Declare bos_id={first}.")
    return finding


def shift_found(steps: int, declared: bool | None) -> str:
    """Says what it means that the label at t is the input at t + `steps`."""
    found = {0: "not shifted", 1: "shifted once", 2: "shifted twice", -1: "shifted backwards"}
    but = f", but shifts={declared} is declared" if declared is not None else ""
    return f"The labels are {found[steps]}{but}."


@probe(clm.shift, NextTokenBatcher)
def shift(context: ProbeContext[NextTokenBatcher]) -> Finding:
    def cause() -> str:
        batch = max(COLLATING.sample(context), key=lambda batch: batch.shape[1])
        scored = batch.labels != UNSCORED
        for steps in {0, 1, 2, -1} - {context.subject.shifts}:
            agree = batch.labels == batch.token_at(batch.place + steps)
            if agree[scored].sum() > MOSTLY * scored.sum():
                return shift_found(steps, context.subject.shifts)
        return ""

    finding = COLLATING.hold(context, _shift_rule, _BENEATH)
    return finding.plus(note=cause()) if finding.verdict.broken else finding


@probe(clm.eos, NextTokenBatcher)
def eos(context: ProbeContext[NextTokenBatcher]) -> Finding:
    subject = context.subject
    never = not any(subject.eos_id in batch.labels for batch in COLLATING.sample(context))
    by_id = never and subject.pad_id == subject.eos_id
    note = (
        "No EOS is ever scored, as when padding is told by its id, which EOS shares."
        if by_id
        else ""
    )

    def rule(batch: Collated) -> Finding | None:
        last = batch.target == np.minimum(batch.lengths - 1, batch.target[:, -1:])
        lost = last & (batch.labels != subject.eos_id)
        return batch.breach(lost, f"the label should be EOS ({subject.eos_id})", note)

    return COLLATING.hold(context, rule, _BENEATH)


@probe(clm.padding, NextTokenBatcher)
def padding(context: ProbeContext[NextTokenBatcher]) -> Finding:
    def rule(batch: Collated) -> Finding | None:
        bos = (batch.place == -1) & batch.has_bos
        outside = (batch.target < 0) & ~bos | (batch.target >= batch.lengths)
        scored = outside & (batch.labels != UNSCORED)
        return batch.breach(scored, "outside the text, the label {label} is scored")

    finding = COLLATING.hold(context, rule, _BENEATH)
    for batch in COLLATING.sample(context):
        scored_pad = (batch.place < 0) & (batch.target == 0) & (batch.labels != UNSCORED)
        if finding.verdict.held and scored_pad.any() and not batch.has_bos:
            return variant("first_token", finding.message)
    return finding


@probe(clm.with_loss, NextTokenBatcher, needs=declared("loss"))
def with_loss(context: ProbeContext[NextTokenBatcher]) -> Finding:
    subject, loss = context.subject, context.subject.paired_loss
    assert loss
    scorer = context.for_subject(loss)
    reductions = [loss.reduction] if isinstance(subject.loss, Loss) else REDUCTIONS
    cases = [4], [4, 4], [5, 3], [3, 6, 4]
    for lengths in cases:
        batch = _collate(context, [min(length, subject.max_length) for length in lengths])
        shape = (*batch.labels.shape, loss.vocab_size or subject.vocab_size)
        logits = loss_sample.random_logits(context, shape)
        targets = loss_sample.aligned(batch.labels, not subject.shifts)
        logits = loss_sample.favour(logits, targets, 6)
        # The loss is handed the batcher's own unscored label, whatever it expects.
        case = loss_sample.score(scorer, logits, batch.labels, ignore_label=subject.ignore_label)
        wanted = [cross_entropy(logits, targets, reduction=name) for name in reductions]
        if not any(map(case.near, wanted)):
            other = any(
                case.near(case.reference(shift=subject.shifts, reduction=name))
                for name in reductions
            )
            who = "both shift" if subject.shifts else "both leave it to the other to shift"
            return failed(
                f"With row lengths {lengths} the loss is {case.value:.6g}, but the next-token "
                f"cross-entropy is {wanted[0]:.6g}.",
                excerpt({"inputs": batch.inputs[-1], "labels": batch.labels[-1]}),
                notes=[f"The batcher and the loss {who} the labels." if other else ""],
            )
    return passed(f"The loss was the next-token cross-entropy on {len(cases)} batches.")
