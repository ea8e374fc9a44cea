"""A loss that is called once for each micro-batch, with the whole batch's denominator."""

from dataclasses import replace
from functools import cache

import numpy as np
from hypothesis import strategies as st

from redkey_properties.data.loss_causes import constant_factor, fit_factor
from redkey_properties.data.loss_sample import (
    DRAWN,
    EVERY_ROW_SCORED,
    SMALL_CASES,
    LossCase,
    Scored,
    draw,
    score,
    scorer,
)
from redkey_properties.data.runner import try_cases
from redkey_properties.engine.findings import Finding, failed
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Loss
from redkey_spec.claims import loss
from redkey_spec.facts import UNSCORED
from redkey_spec.relations import Same

_Split = tuple[LossCase, list[int]]  # a batch, and the rows at which a new micro-batch starts


def _can_accumulate(subject: Loss) -> str:
    adds_up = subject.reduction == "sum" or subject.total_name
    return "" if adds_up else "Let `loss` take a `total` or `num_items_in_batch` argument."


def _given(subject: Loss, total: int | None) -> str:
    return "" if subject.reduction == "sum" else f", given {subject.total_name}={total},"


@probe(loss.micro_batches, Loss, needs=_can_accumulate)
def micro_batches(trial: Trial[Loss]) -> Finding:
    def add_up(case: LossCase, cuts: list[int]) -> tuple[Scored, float]:
        """The batch with the sum of its micro-batches' losses as its value, and the value due."""
        batch = score(trial, *draw(trial, case))
        if not trial.known_to_fail(loss.cross_entropy):  # the true value is free of rounding
            batch = replace(batch, value=loss.cross_entropy(batch).other)
        whole, added, *_ = loss.micro_batches(scorer(trial), batch, cuts)
        return replace(batch, value=added), float(whole)

    @cache
    def cause() -> str:
        batches, wholes = zip(*(add_up(*cut) for cut in planned), strict=True)
        if (fit := fit_factor(batches, wholes)) and fit.factor != 1:
            return f"They are off by {constant_factor(fit.factor)}."
        means = [_sum_of_means(batch, cut[1]) for batch, cut in zip(batches, planned, strict=True)]
        if trial.subject.reduction != "sum" and fit_factor(batches, means):
            return "Each micro-batch is divided by its own count, which makes a mean of means."
        return ""

    def test(drawn: _Split) -> Finding | None:
        case = drawn[0]
        cuts = sorted(cut for cut in drawn[1] if cut < case.rows)
        batch, whole = add_up(case, cuts)
        if batch.agree(Same(batch.value, np.asarray(whole))) or not np.isfinite(whole):
            return None
        sizes = np.diff([0, *cuts, case.rows]).tolist()
        return failed(
            f"Micro-batches of {sizes} rows{_given(trial.subject, batch.total)} add up to "
            f"{batch.value:.6g}. The whole batch's loss is {whole:.6g}.",
            *batch.evidence,
            notes=[cause()],
        )

    all_cuts: list[list[int]] = [[], [1], [2], [1, 2, 3]]
    planned = [(LossCase(4, 7, 11, at), cuts) for at in EVERY_ROW_SCORED for cuts in all_cuts]
    cases = st.tuples(SMALL_CASES, st.lists(st.integers(1, 3), unique=True))
    held = f"Held for {len(planned)} batches, each cut into 1 to 4 micro-batches."
    return try_cases(trial, cases, planned, test, held, trial.effort(*DRAWN))


def _sum_of_means(batch: Scored, cuts: list[int]) -> float:
    parts = zip(np.split(batch.logits, cuts), np.split(batch.labels, cuts), strict=True)
    alone = (replace(batch, logits=logits, labels=labels) for logits, labels in parts)
    return sum(float(loss.cross_entropy(part).other) for part in alone)


def _can_take_no_labels(subject: Loss) -> str:
    if subject.reduction == "row_mean":
        return "A row without labels has no mean, so a mean of row means can't take one."
    reason = _can_accumulate(subject)
    return reason and f"{reason} A plain mean over no labels is 0 / 0, which is NaN in torch too."


@probe(loss.no_labels, Loss, needs=_can_take_no_labels)
def no_labels(trial: Trial[Loss]) -> Finding:
    subject = trial.subject

    def test(drawn: tuple[LossCase, int, int]) -> Finding | None:
        """A loss that shifts never scores the first label, so up to that many are `left`."""
        case, others, left = drawn
        logits, labels = draw(trial, case)
        labels[:, min(left, subject.shifts) :] = UNSCORED
        total = None if subject.reduction == "sum" else others
        batch = score(trial, logits, labels, total=total)
        if loss.no_labels(batch.value):
            return None
        mean_first = "Is a mean taken first, and weighted afterwards? That mean is 0 / 0."
        return failed(
            f"A micro-batch without a scored label{_given(subject, total)} has the loss "
            f"{batch.value:.6g}, but should add 0.",
            *batch.evidence,
            notes=[mean_first] if np.isnan(batch.value) else [],
        )

    sizes = (1, 1, 2), (2, 3, 11), (4, 7, 11)
    planned = [
        (LossCase(*size), total, left) for size in sizes for total, left in ((1, 0), (40, 1))
    ]
    cases = st.tuples(SMALL_CASES, st.integers(1, 10_000), st.integers(0, 1))
    held = f"Each of {len(planned)} micro-batches without a scored label added exactly 0."
    return try_cases(trial, cases, planned, test, held, trial.effort(*DRAWN))
