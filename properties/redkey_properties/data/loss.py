"""A loss, from what it reads to its exact value. Each claim assumes the ones before it."""

from dataclasses import replace
from functools import cache

import numpy as np
from hypothesis import strategies as st

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.data.loss_causes import find_cause
from redkey_properties.data.loss_sample import (
    DRAWN,
    EVERY_ROW_SCORED,
    SCORING,
    SMALL_CASES,
    LossCase,
    Scored,
    Unscored,
    cases_of,
    draw,
    favour,
    random_logits,
    score,
    scorer,
)
from redkey_properties.data.mends import naming_slips_of
from redkey_properties.data.runner import try_cases
from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Loss
from redkey_spec.claims import loss
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats
from redkey_spec.relations import Same

_SHIFTED = 12  # labels in a row, from which the loss's alignment is read
_SHIFTED_AMONG_FEW = 400  # and no fewer than this over the number of classes


def _moved(batch: Scored, relation: Same, what: str) -> Finding | None:
    before, after, *_ = relation
    if batch.agree(Same(after, before)) or not np.isfinite(before):  # that is another claim's
        return None
    return failed(f"{what} moved the loss from {before:.6g} to {after:.6g}.", *batch.evidence)


def _wrong(batch: Scored, note: str = "") -> Finding:
    return failed(
        f"On logits{list(batch.logits.shape)} the loss is {batch.value:.6g}, "
        f"but should be {loss.cross_entropy(batch).other:.6g}.",
        *batch.evidence,
        notes=[note],
    )


@probe(loss.output, Loss)
@naming_slips_of("loss", SCORING)
def output(trial: Trial[Loss]) -> Finding:
    plain = score(trial, *draw(trial, LossCase(2, 6, 11)))
    return SCORING.check(trial) if loss.output(np.asarray(plain.value)) else _wrong(plain)


@probe(loss.shift, Loss)
def shift(trial: Trial[Loss]) -> Finding:
    """Which alignment does the loss reward?"""
    shifts, value_of = trial.subject.shifts, scorer(trial)

    def lowest(steps: int) -> str:
        label = f"t{steps:+}" if steps else "t"
        return f"It is lowest when the logits at t predict the label at {label}"

    def test(case: LossCase) -> Finding | None:
        logits, labels = draw(trial, case)
        losses = {
            steps: value_of(favour(0 * logits, np.roll(labels, -steps, axis=1), 8), labels)
            for steps in (0, 1, 2, -1)
        }
        best, second, *_, worst = sorted(losses, key=losses.__getitem__)
        stands_out = losses[second] - losses[best] > (losses[worst] - losses[best]) / 2
        if stands_out and loss.shift(losses, shifts):
            return None
        # One label that fits by chance stands out too, but does not beat predicting nothing.
        if stands_out and losses[best] < value_of(0 * logits, labels):
            return failed(f"{lowest(best)}, but shifts={shifts} is declared.")
        return inconclusive("The loss favours no alignment of logits and labels.")

    def failure(case: LossCase) -> Finding | None:
        finding = test(case)
        return finding if finding and finding.verdict.broken else None

    # Rows so long, and classes so many, that labels seldom fit another alignment by chance.
    length = max(_SHIFTED, _SHIFTED_AMONG_FEW // (trial.subject.vocab_size or 101))
    planned, lengths = LossCase(1, length, 101), st.integers(length, length + 4)
    cases = cases_of(st.integers(1, 2), lengths, st.integers(101, 128), [Unscored.NONE])
    held = f"{lowest(shifts)}, of 4 alignments in 2 batches."
    return test(planned) or try_cases(trial, cases, [planned], failure, held, trial.effort(*DRAWN))


@probe(loss.rows, Loss)
def rows(trial: Trial[Loss]) -> Finding:
    def test(drawn: tuple[LossCase, list[int]]) -> Finding | None:
        case, order = drawn
        batch = score(trial, *draw(trial, case._replace(confidence=4)))
        relation = loss.rows(scorer(trial), batch, order)
        finding = _moved(batch, relation, f"Putting the rows in the order {order}")
        if finding and (cause := trial.cached(find_cause)):
            logits, labels = batch.logits[order], batch.labels[order]
            reordered = replace(batch, logits=logits, labels=labels, value=relation.other)
            if cause.explains(batch) and cause.explains(reordered):
                return inconclusive(
                    "The order of the rows matters, but only as it weights them: "
                    f"see {loss.denominator.id}."
                )
        return finding

    orders = [1, 0, 2], [0, 2, 1]
    planned = [(LossCase(3, 3, 11, at), order) for at in EVERY_ROW_SCORED * 2 for order in orders]
    cases = SMALL_CASES.flatmap(
        lambda case: st.tuples(st.just(case), st.permutations(range(case.rows)))
    )
    held = f"The order of the rows moved nothing, in {len(planned)} batches."
    return try_cases(trial, cases, planned, test, held, trial.effort(*DRAWN))


@probe(loss.unscored, Loss)
def unscored(trial: Trial[Loss]) -> Finding:
    def test(batch: Scored) -> Finding | None:
        if batch.scored.all():
            return None
        others = random_logits(trial, batch.logits[~batch.scored].shape, deviation=4)
        relation = loss.unscored(scorer(trial), batch, others)
        return _moved(batch, relation, "Changing the logits at unscored positions")

    return SCORING.check(trial, test)


@probe(loss.every_target, Loss)
def every_target(trial: Trial[Loss]) -> Finding:
    subject = trial.subject

    @cache
    def batch_of(case: LossCase) -> Scored:
        logits, labels = draw(trial, case)
        return score(trial, logits / 4, labels)  # so that no label is all but certain already

    def test(drawn: tuple[LossCase, int, int]) -> Finding | None:
        """The label is this class, at the scored position of this number."""
        case, number, place = drawn
        batch = batch_of(case)
        token, places = number % batch.logits.shape[-1], np.argwhere(batch.scored)
        if token == subject.ignore_label:
            return None
        row, column = places[place % len(places)]
        batch = replace(batch, labels=batch.labels.copy())
        batch.labels[row, column + subject.shifts] = token
        if not batch.agree(relation := loss.every_target(scorer(trial), batch, row, column)):
            return None
        return failed(
            f"The label {token} at position {column + subject.shifts} of row {row} is not scored: "
            f"the loss is {relation.one:.6g} whether its logit is high or low.",
            *batch.evidence,
        )

    # The ids that are special in common vocabularies: the first hundred, and GPT-2's last.
    first = range(min(subject.vocab_size or 128, 128))
    planned = [(LossCase(2, 3, 128), token, token + 1) for token in first]
    planned.append((LossCase(1, 2, 50_257), -1, 1))
    # Few positions, so that one of them shows in their mean.
    few = cases_of(st.integers(1, 2), st.integers(1, 3), st.integers(64, 512))
    cases = st.tuples(few, st.integers(0, 2**17), st.integers(0, 5))
    held = f"Each of {len(planned)} labels counted, at the first, middle and last positions."
    return try_cases(trial, cases, planned, test, held, trial.effort(*DRAWN))


def _other_denominators(batch: Scored) -> dict[str, Same]:
    total, scored, in_rows = batch.terms.sum(), batch.scored.sum(), batch.scored.sum(axis=1)
    rows, length = batch.shape
    row_means = batch.terms.sum(axis=1)[in_rows > 0] / in_rows[in_rows > 0]
    values = {
        'the mean over scored tokens (reduction="mean")': total / scored,
        'the sum (reduction="sum")': total,
        'a mean of means, over the rows (reduction="row_mean")': row_means.mean(),
        "the sum over the number of rows": total / rows,
        "the sum over all positions, scored or not": total / (rows * length),
        "the sum over all shifted positions, scored or not": total / max(rows * length - rows, 1),
        "the sum over the labels as counted before the shift": total / (batch.labels >= 0).sum(),
        "the sum over one more than the scored tokens": total / (scored + 1),
    }
    return {name: Same(batch.value, value) for name, value in values.items()}


@probe(loss.denominator, Loss)
def denominator(trial: Trial[Loss]) -> Finding:
    wrong: list[Scored] = []

    def test(batch: Scored) -> Finding | None:
        telling = batch.shape[1] > 1 and np.isfinite(batch.value)
        if not telling or batch.agree(loss.denominator(batch, batch.terms)):
            return None
        wrong.append(batch)
        return _wrong(batch)

    finding = SCORING.check(trial, test)
    if not wrong:
        return finding
    others = [_other_denominators(batch) for batch in wrong]
    smallest = min(wrong, key=lambda batch: batch.logits.size)
    for name in others[0]:
        if all(batch.agree(values[name]) for batch, values in zip(wrong, others, strict=True)):
            return _wrong(smallest, f"It is {name}.")
    if (cause := trial.cached(find_cause)) and cause.parts:
        return _wrong(smallest, cause.note)
    return _own_terms_add_up(trial) or inconclusive(
        f"No denominator explains the values: see {loss.cross_entropy.id}."
    )


def _own_terms_add_up(trial: Trial[Loss]) -> Finding | None:
    """Whatever a token's loss is, a batch's must be the declared reduction of its tokens' own."""
    subject, width = trial.subject, 1 + trial.subject.shifts
    for where in EVERY_ROW_SCORED:
        batch = score(trial, *draw(trial, LossCase(3, 4, 11, where)))
        terms = np.zeros(batch.shape)
        for row, column in np.argwhere(batch.scored):
            alone = np.s_[row : row + 1, column : column + width]
            terms[row, column] = score(trial, batch.logits[alone], batch.labels[alone]).value
        relation = loss.denominator(batch, terms)
        if np.isfinite(relation.other) and not batch.agree(relation):
            return failed(
                f"The loss is {batch.value:.6g}, but its own losses for each token alone, with "
                f'reduction="{subject.reduction}", make {relation.other:.6g}.',
                *batch.evidence,
            )
    return None


def _is_right(trial: Trial[Loss], batch: Scored, relation: Same) -> bool:
    """If the denominator is known to be wrong, any of the usual ones will do."""
    if batch.agree(relation):
        return True
    excused = trial.known_to_fail(loss.denominator)
    return excused and any(map(batch.agree, _other_denominators(batch).values()))


@probe(loss.cross_entropy, Loss)
def cross_entropy(trial: Trial[Loss]) -> Finding:
    def test(batch: Scored) -> Finding | None:
        if _is_right(trial, batch, loss.cross_entropy(batch)):
            return None
        if np.isnan(batch.value) and not batch.scored.any(axis=1).all():
            return _wrong(batch, "Some rows have no label. A mean over those alone is 0 / 0.")
        cause = trial.cached(find_cause)
        return _wrong(batch, cause.note if cause else "")

    if not trial.known_to_fail(loss.denominator):
        return SCORING.check(trial, test)
    planned = [
        LossCase(1, 1, size, confidence=by) for size in (2, 5, 33, 1000) for by in (-4, 0, 4)
    ]
    cases = cases_of(st.just(1), st.just(1), st.integers(2, 1000), [Unscored.NONE])
    held = f"Held, but for the denominator, on {len(planned)} single tokens."
    return try_cases(
        trial, cases, planned, lambda case: test(score(trial, *draw(trial, case))), held
    )


def _extremes(batch: Scored, size: int) -> dict[str, Floats]:
    logits, targets = batch.logits, batch.targets
    first = np.eye(logits.shape[1], 1)  # [T,1]
    # A term of exactly 0, or a huge one, must still count beside ordinary ones.
    top_row = np.where([[True], [False]], targets, UNSCORED)
    return {
        f"each label's logit {size} below the others": favour(logits, targets, -size),
        f"each label's logit {size} above the others": favour(logits, targets, size),
        f"the first row's labels {size} above the others": favour(logits, top_row, size),
        f"the first row's labels {size} below the others": favour(logits, top_row, -size),
        f"all logits raised by {size}": logits + size,
        f"all logits lowered by {size}": logits - size,
        f"only the first position's logits raised by {size}": logits + size * first,
    }


@probe(loss.stable, Loss)
def stable(trial: Trial[Loss]) -> Finding:
    @cache
    def ordinary(case: LossCase) -> Scored:
        return score(trial, *draw(trial, case))

    def exact(case: LossCase) -> bool:
        """Where ordinary logits give a wrong value, extreme ones can only be asked a finite one."""
        right = _is_right(trial, ordinary(case), loss.cross_entropy(ordinary(case)))
        return right and not trial.known_to_fail(loss.cross_entropy)

    def test(drawn: tuple[LossCase, int]) -> Finding | None:
        case, size = drawn
        if not np.isfinite(ordinary(case).value):  # that is another claim's
            return None
        judge_value = exact(plain) and exact(case)
        for what, logits in _extremes(ordinary(case), size).items():
            batch = score(trial, round_to_bfloat16(logits), ordinary(case).labels)
            if judge_value and not _is_right(trial, batch, loss.stable(batch)):
                return _wrong(batch, f"It holds on ordinary logits, and breaks with {what}.")
            if not np.isfinite(batch.value):
                return _wrong(batch, f"It is finite on ordinary logits, but not with {what}.")
        return None

    plain = LossCase(2, 3, 7, Unscored.RIGHT)
    if not np.isfinite(ordinary(plain).value):
        return inconclusive("The loss is not finite on ordinary logits.")
    largest = 1024 if ordinary(plain).precision.name == "float16" else 8192  # it ends at 65,504
    planned = [(plain, size) for size in (16, 32, 128, 1024, 8192) if size <= largest]
    shapes = cases_of(st.just(2), st.integers(1, 3), st.integers(2, 9))
    cases = st.tuples(shapes, st.integers(16, largest))
    held = (
        f"Held with logits moved up and down in 7 ways, by {len(planned)} amounts to {largest:,}."
    )
    finding = try_cases(trial, cases, planned, test, held, trial.effort(*DRAWN))
    if finding.verdict.held and not exact(plain):
        return inconclusive("The loss stays finite, but is wrong on ordinary logits already.")
    return finding
