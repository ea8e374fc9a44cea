"""A loss, from what it reads to its exact value. Each claim assumes the ones before it."""

from dataclasses import replace

import numpy as np

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_properties.engine.registry import named, probe
from redkey_properties.probes.data.loss_sample import (
    PATTERNS,
    SCORING,
    Plan,
    Scored,
    aligned,
    denominator,
    draw,
    favour,
    random_logits,
    score,
)
from redkey_spec.claims import loss
from redkey_spec.subjects.data import UNSCORED, Loss


def _moved(before: Scored, after: Scored, what: str) -> Finding | None:
    if after.near(before.value) or not np.isfinite(before.value):  # that is another claim's
        return None
    message = f"{what} moved the loss from {before.value:.6g} to {after.value:.6g}."
    return failed(message, *before.evidence)


def _wrong(case: Scored, note: str = "") -> Finding:
    return failed(
        f"On logits{list(case.logits.shape)} the loss is {case.value:.6g}, "
        f"but should be {case.reference():.6g}.",
        *case.evidence,
        notes=[note],
    )


@probe(loss.output, Loss)
def output(context: ProbeContext[Loss]) -> Finding:
    plain = score(context, *draw(context, Plan(2, 6, 11)))
    return SCORING.coverage(context) if np.isfinite(plain.value) else _wrong(plain)


@probe(loss.shift, Loss)
def shift(context: ProbeContext[Loss]) -> Finding:
    """Which alignment does the loss reward?"""
    logits, labels = draw(context, Plan(1, 12, 101))
    values = {
        step: score(context, favour(0 * logits, np.roll(labels, -step, axis=1), 8), labels).value
        for step in (0, 1, 2, -1)
    }
    best, second, *_, worst = sorted(values, key=values.__getitem__)
    if not values[second] - values[best] > (values[worst] - values[best]) / 2:
        return inconclusive("The loss favours no alignment of logits and labels.")
    found = f"It is lowest when the logits at t predict the label at t{best:+}".removesuffix("+0")
    if best == context.subject.shifts:
        return passed(f"{found}, of 4 alignments.")
    return failed(f"{found}, but shifts={context.subject.shifts} is declared.")


@probe(loss.rows, Loss)
def rows(context: ProbeContext[Loss]) -> Finding:
    for pattern in PATTERNS[:4] * 2:
        case = score(context, *draw(context, Plan(3, 3, 11, pattern, confidence=4)))
        for order in [1, 0, 2], [0, 2, 1]:
            swapped = score(context, case.logits[order], case.labels[order])
            if finding := _moved(case, swapped, f"Putting the rows in the order {order}"):
                return finding
    return passed("The order of 3 rows moved nothing, in 16 tries.")


@probe(loss.unscored, Loss)
def unscored(context: ProbeContext[Loss]) -> Finding:
    def rule(case: Scored) -> Finding | None:
        logits, free = case.logits.copy(), ~case.counted
        if not free.any():
            return None
        logits[free] = random_logits(context, logits[free].shape, deviation=4)
        changed = score(context, logits, case.labels)
        return _moved(case, changed, "Changing the logits at unscored positions")

    return SCORING.hold(context, rule)


@probe(loss.every_target, Loss)
def every_target(context: ProbeContext[Loss]) -> Finding:
    shifts, tried = int(context.subject.shifts), 0
    # The ids that are special in common vocabularies: the first hundred, and GPT-2's last.
    for plan, classes in (Plan(2, 3, 128), range(128)), (Plan(1, 2, 50_257), range(-1, 0)):
        logits, labels = draw(context, plan)
        size = logits.shape[-1]
        places = np.argwhere(aligned(labels, context.subject.shifts) != UNSCORED)
        for token in sorted({number % size for number in classes} - {context.subject.ignore_label}):
            row, column = places[(tried := tried + 1) % len(places)]
            labels[row, column + shifts], former = token, labels[row, column + shifts]
            target = np.full(labels.shape, UNSCORED)
            target[row, column] = token
            right, wrong = (score(context, favour(logits, target, by), labels) for by in (6, -6))
            if wrong.near(right.value):
                return failed(
                    f"The label {token} at position {column + shifts} of row {row} is not scored: "
                    f"the loss is {right.value:.6g} whether its logit is high or low.",
                    *right.evidence,
                )
            labels[row, column + shifts] = former
    return passed(f"Each of {tried} classes counted, at the first, middle and last positions.")


def _other_denominators(case: Scored) -> dict[str, float]:
    total, scored = case.reference(reduction="sum"), case.counted.sum()
    rows, length = case.shape
    used = case.counted.any(axis=1)
    rows_scored = replace(case, logits=case.logits[used], labels=case.labels[used])
    return {
        'the mean over scored tokens (reduction="mean")': total / scored,
        'the sum (reduction="sum")': total,
        'the mean of row means (reduction="row_mean")': rows_scored.reference(reduction="row_mean"),
        "the sum over the number of rows": total / rows,
        "the sum over all positions, scored or not": total / (rows * length),
        "the sum over all shifted positions, scored or not": total / max(rows * length - rows, 1),
        "the sum over the labels as counted before the shift": total / (case.labels >= 0).sum(),
        "the sum over one more than the scored tokens": total / (scored + 1),
    }


@probe(loss.denominator, Loss)
def reduction(context: ProbeContext[Loss]) -> Finding:
    cases = [case for case in SCORING.sample(context) if case.shape[1] > 1]
    wrong = [case for case in cases if np.isfinite(case.value) and not case.near(case.reference())]
    if not wrong:
        return SCORING.coverage(context)
    others = [_other_denominators(case) for case in wrong]
    for name in others[0]:
        if all(case.near(values[name]) for case, values in zip(wrong, others, strict=True)):
            return _wrong(min(wrong, key=lambda case: case.logits.size), f"It is {name}.")
    return _own_terms_add_up(context) or inconclusive(
        f"No denominator explains the values: see {loss.cross_entropy.id}."
    )


def _own_terms_add_up(context: ProbeContext[Loss]) -> Finding | None:
    """Whatever a token's loss is, a batch's must be the declared reduction of its tokens' own."""
    subject, width = context.subject, 1 + context.subject.shifts
    for pattern in PATTERNS[:4]:
        case = score(context, *draw(context, Plan(3, 4, 11, pattern)))
        terms = np.zeros(case.shape)
        for row, column in np.argwhere(case.counted):
            alone = np.s_[row : row + 1, column : column + width]
            terms[row, column] = score(context, case.logits[alone], case.labels[alone]).value
        expected = {
            "sum": terms.sum(),
            "mean": terms.sum() / case.counted.sum(),
            "row_mean": np.mean(terms.sum(axis=1) / case.counted.sum(axis=1)),
        }[subject.reduction]
        if np.isfinite(expected) and not case.near(expected):
            return failed(
                f"The loss is {case.value:.6g}, but its own losses for each token alone, with "
                f'reduction="{subject.reduction}", make {expected:.6g}.',
                *case.evidence,
            )
    return None


def _is_right(context: ProbeContext[Loss], case: Scored) -> bool:
    """If the denominator is known to be wrong, any of the usual ones will do."""
    if context.known_to_fail(loss.denominator):
        return any(case.near(value) for value in _other_denominators(case).values())
    return case.near(case.reference())


@probe(loss.cross_entropy, Loss)
def value(context: ProbeContext[Loss]) -> Finding:
    if not context.known_to_fail(loss.denominator):
        return SCORING.hold(
            context, lambda case: None if _is_right(context, case) else _wrong(case)
        )
    plans = [Plan(1, 1, size, confidence=by) for size in (2, 5, 33, 1000) for by in (-4, 0, 4)]
    for plan in plans:
        if not _is_right(context, case := score(context, *draw(context, plan))):
            return _wrong(case)
    return passed(f"Held, but for the denominator, on {len(plans)} single tokens.")


@probe(loss.stable, Loss)
def stable(context: ProbeContext[Loss]) -> Finding:
    logits, labels = draw(context, Plan(2, 3, 7, "right"))
    targets = aligned(labels, context.subject.shifts)
    ordinary = score(context, logits, labels)
    # Where ordinary logits give a wrong value already, extreme ones can only be asked a finite one.
    exact = _is_right(context, ordinary) and not context.known_to_fail(loss.cross_entropy)
    if not np.isfinite(ordinary.value):
        return inconclusive("The loss is not finite on ordinary logits.")
    half = ordinary.precision.name == "float16"  # which ends at 65,504
    sizes = (16, 32, 128, 1024) + (8192,) * (not half)
    first = np.eye(labels.shape[1], 1)  # [T,1]
    # A term of exactly 0, or a huge one, must still count beside ordinary ones.
    top_row = np.where([[True], [False]], targets, UNSCORED)
    for size in sizes:
        for what, extreme in {
            f"each label's logit {size} below the others": favour(logits, targets, -size),
            f"each label's logit {size} above the others": favour(logits, targets, size),
            f"the first row's labels {size} above the others": favour(logits, top_row, size),
            f"the first row's labels {size} below the others": favour(logits, top_row, -size),
            f"all logits raised by {size}": logits + size,
            f"all logits lowered by {size}": logits - size,
            f"only the first position's logits raised by {size}": logits + size * first,
        }.items():
            case = score(context, round_to_bfloat16(np.asarray(extreme)), labels)
            if exact and not _is_right(context, case):
                return _wrong(case, f"It holds on ordinary logits, and breaks with {what}.")
            if not np.isfinite(case.value):
                return _wrong(case, f"It is finite on ordinary logits, but not with {what}.")
    if not exact:
        return inconclusive("The loss stays finite, but is wrong on ordinary logits already.")
    return passed(f"Held with logits moved by up to {sizes[-1]:,}, up and down, in 7 ways.")


def _can_accumulate(subject: Loss) -> str:
    return "" if subject.reduction == "sum" else named("loss", "total")(subject)


@probe(loss.micro_batches, Loss, needs=_can_accumulate)
def micro_batches(context: ProbeContext[Loss]) -> Finding:
    subject = context.subject
    for pattern in PATTERNS[:4]:
        for cuts in [], [1], [2], [1, 2, 3]:
            logits, labels = draw(context, Plan(4, 7, 11, pattern))
            total = None if subject.reduction == "sum" else denominator(subject, labels)
            groups = [rows for rows in np.split(np.arange(len(labels)), cuts) if len(rows)]
            parts = [score(context, logits[rows], labels[rows], total=total) for rows in groups]
            added = sum(part.value for part in parts)
            whole = replace(parts[0], logits=logits, labels=labels, value=added)
            own = context.known_to_fail(loss.cross_entropy)
            expected = score(context, logits, labels).value if own else whole.reference()
            if np.isfinite(expected) and not whole.near(expected):
                return failed(
                    f"Micro-batches of {[len(rows) for rows in groups]} rows, given total={total}, "
                    f"add up to {added:.6g}. The whole batch's loss is {expected:.6g}.",
                    *whole.evidence,
                )
    return passed("Held for 16 batches, each cut into 1 to 4 micro-batches.")
