"""A loss, from what it reads to its exact value. Each claim assumes the ones before it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.diagnose import because
from redkey_properties.engine.findings import Finding, Inapplicable, Stop, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.engine.slips import Mend, in_each_framework
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness import causes
from redkey_properties.losses.harness.caller import LossCaller
from redkey_properties.losses.harness.case import (
    EVERY_ROW_SCORED,
    EXTREMES,
    NONE_SCORED,
    LossCase,
    Unscored,
    singled_out,
)
from redkey_properties.losses.harness.cases import (
    LossCases,
    any_batch,
    loss_cases,
    only_examples,
    the_sample,
)
from redkey_properties.subjects.data import Loss
from redkey_spec.claims import loss
from redkey_spec.relations import Different, Exact, Same

_PLAIN = LossCase(2, 6, 11)


def _mends(trial: Trial[Loss]) -> list[Mend]:
    scorer = LossCaller(trial)
    with suppress(Stop):
        scorer.score(scorer.inputs(_PLAIN))
        return []
    return in_each_framework(trial.subject, "loss")


@holds(loss.output, Loss, mends=_mends)
@given(any_batch, examples=[the_sample])
def output(scorer: LossCaller, case: LossCase) -> Iterator[Exact]:
    yield loss.output(scorer.returned(scorer.inputs(case)))


@holds(loss.output, Loss)
@given(only_examples, examples=[lambda scorer: [_PLAIN]])
def finite(scorer: LossCaller, case: LossCase) -> Iterator[Exact]:
    yield loss.finite(scorer.score(scorer.inputs(case)))


def _long_row(subject: Loss) -> LossCase:
    """So long, and of so many classes, that its labels seldom fit another alignment by chance."""
    return LossCase(1, max(12, 400 // (subject.vocab_size or 101)), 101)


def _long_rows(trial: Trial[Loss]) -> LossCases:
    length = _long_row(trial.subject).targets
    return LossCases(trial, (1, 2), (length, length + 4), (101, 128), [Unscored.NONE])


def _favours_the_declared_one(scorer: LossCaller, held: Finding) -> Finding:
    losses, _ = scorer.by_alignment(_long_row(scorer.subject))
    if loss.favoured(losses) != scorer.subject.shifts:
        return inconclusive("The loss favours no alignment of logits and labels.")
    return held.adding(f"{loss.lowest_at(scorer.subject.shifts)}, of {len(losses)} alignments.")


@holds(loss.shift, Loss, if_held=_favours_the_declared_one)
@given(_long_rows, examples=[lambda scorer: [_long_row(scorer.subject)]])
def shift(scorer: LossCaller, case: LossCase) -> Iterator[Exact]:
    yield from loss.shift(*scorer.by_alignment(case), scorer.subject.shifts)


def three_rows(scorer: LossCaller) -> list[LossCase]:
    return [LossCase(3, 3, 11, at, 4, seed) for seed in range(3) for at in EVERY_ROW_SCORED]


def _only_weighted(scorer: LossCaller, case: LossCase, failure: Finding) -> Finding:
    inputs, found = scorer.inputs(case), scorer.trial.cached(causes.best_fit)
    orders = inputs, *map(inputs.swapped, range(case.rows - 1))
    if found and all(found[1].explains(scorer, each) for each in orders):
        only = "The order of the rows matters, but only as it weights them"
        return inconclusive(f"{only}: see {loss.denominator.id}.")
    return failure


@holds(loss.rows, Loss, unless=_only_weighted)
@given(loss_cases(rows=(2, 4), further={"confidence": st.just(4)}), examples=[three_rows])
def rows(scorer: LossCaller, case: LossCase) -> Iterator[Same]:
    yield from loss.rows(scorer.score, scorer.inputs(case))


@holds(loss.unscored, Loss)
@given(any_batch, examples=[the_sample])
def unscored(scorer: LossCaller, case: LossCase) -> Iterator[Same]:
    yield from loss.unscored(scorer.score, scorer.inputs(case), scorer.other_logits(case))


def special_labels(scorer: LossCaller) -> list[LossCase]:
    """The ids that are special in common vocabularies: the first hundred, and the last."""
    first = range(min(scorer.subject.vocab_size or 128, 128))
    return [*(LossCase(2, 3, 128, label=n) for n in first), LossCase(1, 2, 50_257, label=-1)]


@holds(loss.every_target, Loss)
@given(
    loss_cases(  # with few positions, so that one of them shows in their mean
        rows=(1, 2), targets=(1, 3), classes=(64, 512), further={"label": st.integers(0, 2**17)}
    ),
    examples=[special_labels],
)
def every_target(scorer: LossCaller, case: LossCase) -> Iterator[Different]:
    inputs = scorer.inputs(case)
    yield loss.every_target(scorer.score, inputs, *singled_out(inputs, case.label or 0))


def _terms_may_be_wrong(scorer: LossCaller, case: LossCase, failure: Finding) -> Finding:
    if causes.of_the_denominator(scorer, case, failure).causes:
        return failure
    return inconclusive(f"No denominator explains the values: see {loss.cross_entropy.id}.")


@holds(loss.denominator, Loss, unless=_terms_may_be_wrong, if_broken=causes.of_the_denominator)
@given(partial(any_batch, shortest=2), examples=[the_sample])
def denominator(scorer: LossCaller, case: LossCase) -> Iterator[Same]:
    inputs = scorer.inputs(case)
    yield from loss.denominator(scorer.score(inputs), inputs, inputs.terms)


@holds(loss.denominator, Loss)
@given(only_examples, examples=[lambda _: [LossCase(3, 4, 11, at) for at in EVERY_ROW_SCORED]])
def over_its_own_terms(scorer: LossCaller, case: LossCase) -> Iterator[Same]:
    inputs = scorer.inputs(case)
    yield from loss.denominator(scorer.score(inputs), inputs, scorer.own_terms(inputs))


def _batches_or_tokens(trial: Trial[Loss]) -> LossCases:
    """A denominator that is known to be wrong leaves the value of single tokens."""
    if trial.known_to_fail(loss.denominator):
        return LossCases(trial, (1, 1), (1, 1), (2, 1000), [Unscored.NONE], drawn=(5, 20, 200))
    return any_batch(trial)


def the_sample_or_tokens(scorer: LossCaller) -> list[LossCase]:
    tokens = [LossCase(1, 1, n, confidence=by) for n in (2, 5, 33, 1000) for by in (-4, 0, 4)]
    return tokens if scorer.trial.known_to_fail(loss.denominator) else the_sample(scorer)


def _known_denominator(scorer: LossCaller, case: LossCase, failure: Finding) -> Finding | None:
    is_known = scorer.trial.known_to_fail(loss.denominator)
    is_excused = is_known and causes.has_a_usual_denominator(scorer, scorer.inputs(case))
    return None if is_excused else failure


@holds(loss.cross_entropy, Loss, unless=_known_denominator, if_broken=causes.of_the_value)
@given(_batches_or_tokens, examples=[the_sample_or_tokens])
def cross_entropy(scorer: LossCaller, case: LossCase) -> Iterator[Same]:
    inputs = scorer.inputs(case)
    yield loss.cross_entropy(scorer.score(inputs), inputs)


_ORDINARY = LossCase(2, 3, 7, Unscored.RIGHT)


def _largest(scorer: LossCaller) -> int:
    return 1024 if scorer.precision.name == "float16" else 8192  # which ends at 65,504


def _extreme_batches(trial: Trial[Loss]) -> LossCases:
    sizes = st.integers(16, _largest(LossCaller(trial)))
    further = {"extreme": st.sampled_from([*EXTREMES]), "size": sizes}
    return LossCases(trial, (1, 2), (1, 3), (2, 9), further=further, drawn=(5, 20, 200))


def every_extreme(scorer: LossCaller) -> list[LossCase]:
    sizes = [size for size in (16, 32, 128, 1024, 8192) if size <= _largest(scorer)]
    return [replace(_ORDINARY, extreme=way, size=size) for size in sizes for way in EXTREMES]


def _is_right(scorer: LossCaller, case: LossCase) -> bool:
    """On ordinary logits, and but for a denominator that is known to be wrong."""
    inputs, known = scorer.inputs(case.ordinary), scorer.trial.known_to_fail
    if known(loss.cross_entropy):
        return False
    if known(loss.denominator):
        return causes.has_a_usual_denominator(scorer, inputs)
    return scorer.agree(inputs, inputs.cross_entropy, scorer.score(inputs))


def _say_which_extreme(scorer: LossCaller, case: LossCase, failure: Finding) -> Finding:
    what = case.extreme.format(case.size)
    return failure.plus(note=f"It holds on ordinary logits, and breaks with {what}.")


def _if_right_before(scorer: LossCaller, held: Finding) -> Finding:
    if not np.isfinite(scorer.score(scorer.inputs(_ORDINARY))):
        return inconclusive("The loss is not finite on ordinary logits.")
    if not _is_right(scorer, _ORDINARY):
        return inconclusive("The loss stays finite, but is wrong on ordinary logits already.")
    return held.adding(f"Logits were moved in {len(EXTREMES)} ways, by up to {_largest(scorer):,}.")


@holds(
    loss.stable,
    Loss,
    unless=_known_denominator,
    if_broken=_say_which_extreme,
    if_held=_if_right_before,
)
@given(_extreme_batches, examples=[every_extreme])
def stable(scorer: LossCaller, case: LossCase) -> Iterator[Same | Exact]:
    if np.isfinite(scorer.score(scorer.inputs(case.ordinary))):  # or else it is for another claim
        was_right = _is_right(scorer, _ORDINARY) and _is_right(scorer, case)
        inputs = scorer.inputs(case)
        yield loss.stable(scorer.score(inputs), inputs, was_right)


def _can_accumulate(subject: Loss) -> str:
    adds_up = subject.reduction == "sum" or subject.total_name
    return "" if adds_up else "Let `loss` take a `total` or `num_items_in_batch` argument."


def four_rows(scorer: LossCaller) -> list[LossCase]:
    all_cuts = (), (1,), (2,), (1, 2, 3)
    return [LossCase(4, 7, 11, at, cuts=cuts) for at in EVERY_ROW_SCORED for cuts in all_cuts]


@holds(
    loss.micro_batches,
    Loss,
    needs=_can_accumulate,
    if_broken=lambda scorer, _, failure: causes.of_micro_batches(
        scorer, four_rows(scorer), failure
    ),
)
@given(
    loss_cases(rows=(2, 4), further={"cuts": st.lists(st.integers(1, 3), unique=True)}),
    examples=[four_rows],
)
def micro_batches(scorer: LossCaller, case: LossCase) -> Iterator[Same]:
    whole = scorer.whole_loss(scorer.inputs(case))
    yield from loss.micro_batches(scorer.score, scorer.micro_batches(case), whole)


def _can_take_no_labels(subject: Loss) -> str:
    if subject.reduction == "row_mean":
        return Inapplicable(
            "A row without labels has no mean, so a mean of row means can't take one."
        )
    reason = _can_accumulate(subject)
    return reason and f"{reason} A plain mean over no labels is 0 / 0, which is NaN in torch too."


def empty_micro_batches(scorer: LossCaller) -> list[LossCase]:
    sizes, kinds = [(1, 1, 2), (2, 3, 11), (4, 7, 11)], list(zip(NONE_SCORED, (1, 40), strict=True))
    return [LossCase(*size, at, total=total) for size in sizes for at, total in kinds]


def _of_nan(scorer: LossCaller, case: LossCase, failure: Finding) -> Finding:
    is_nan = np.isnan(scorer.score(scorer.inputs(case)))
    return because(failure, causes.EMPTY_MEAN) if is_nan else failure


@holds(loss.no_labels, Loss, needs=_can_take_no_labels, if_broken=_of_nan)
@given(
    loss_cases(unscored=NONE_SCORED, further={"total": st.integers(1, 10_000)}),
    examples=[empty_micro_batches],
)
def no_labels(scorer: LossCaller, case: LossCase) -> Iterator[Exact]:
    inputs = scorer.inputs(case)
    yield loss.no_labels(scorer.score(inputs), inputs)
