"""The loss that a step differentiates, held against the model's own logits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Caller, through
from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed, skipped, variant
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.causes import constant_factor
from redkey_properties.subjects.learner import Learner, Trainer
from redkey_properties.training.harness.of_a_trainer import training_of
from redkey_properties.training.harness.slopes import arithmetic_of
from redkey_properties.training.harness.training import Batch
from redkey_spec.claims import step
from redkey_spec.claims.loss import LossInputs
from redkey_spec.relations import Relation, Same
from redkey_spec.tokens import ahead

Case = tuple[str, int]  # a route, and the draw of a batch

_SHUFFLES = 6, 32  # of the labels: after the first number, a near-perfect agreement is enough
_FOLLOWS = 0.5  # the correlation with the cross-entropy, which chance gives once in 500 times
_EXACT = 1e-12  # a smaller gap is float64's rounding
_FAINT = 0.05  # of the cross-entropy's response to the labels: below it, they hardly teach


class StepLossCaller(Caller[Any]):
    def __init__(self, trial: Trial[Any]) -> None:
        super().__init__(trial)
        self.training = training_of(trial)
        self.pair = cache(
            lambda case: self.beside_its_logits(case[0], self.training.batch(case[1]))
        )

    def beside_its_logits(self, route: str, batch: Batch) -> tuple[float, LossInputs]:
        training, arithmetic = self.training, arithmetic_of(self.training, route)
        with training.leaving_no_trace(), training.computing(arithmetic.in_float64):
            if not (scores := training.scores(batch)):
                raise Stop(skipped("It has no logits with a label for each."))
            return training.loss(route, batch, arithmetic.passes, dropout=False), scores

    def noise(self, case: Case, relation: Relation | None = None) -> Noise:
        arithmetic = arithmetic_of(self.training, case[0])
        bound = 1e-6 if arithmetic.in_float64 else 1e-5 + 4 * arithmetic.resolution
        return Noise.stated(self.training.declared_precision, bound)

    def factor(self, case: Case, reading: Any) -> float:
        """By which the loss is a multiple of this reading on both batches, or else NaN."""
        one, other = (
            own / reading(scores, self.training.inputs(self.training.batch(draw)))
            for draw in range(2)
            for own, scores in [self.pair((case[0], draw))]
        )
        return float(one) if self.noise(case).explains(abs(other / one - 1)) else np.nan

    def is_a_whole_share(self, case: Case, reading: Any) -> bool:
        """A loop may divide its loss by its micro-batches."""
        factor = self.factor(case, reading)
        return factor > 0 and self.noise(case).explains(abs(factor * round(1 / factor) - 1))

    def is_scaled(self, case: Case, factor: float) -> bool:
        """With flat logits, an added term such as a router's looks like a factor.

        But it stays as it is when each label becomes the least likely token.
        """
        own, scores = self.pair(case)
        least_likely = np.roll(scores.logits.argmin(axis=-1), int(scores.shifts), axis=1)  # [B,T]
        worst = np.where(scores.labels >= 0, least_likely, scores.labels)
        batch = self.training.relabelled(self.training.batch(case[1]), worst)
        other_own, other = self.beside_its_logits(case[0], batch)
        rise, due = other_own - own, other.cross_entropy - scores.cross_entropy
        return abs(rise - factor * due) <= abs(rise - due)

    def misreads(self, case: Case, cause: Cause) -> bool:
        """Whether on both batches its loss is that of the logits for other inputs."""
        training, gaps = self.training, []
        in_float64 = arithmetic_of(training, case[0]).in_float64
        for draw in range(2):
            if (batch := training.misread(training.batch(draw), cause.id)) is None:
                return False
            own, scores = self.pair((case[0], draw))
            with training.leaving_no_trace(), training.computing(in_float64):
                other = training.scores(batch) or scores
            gaps.append([abs(own / each.cross_entropy - 1) for each in (scores, other)])
        as_due, as_misread = np.max(gaps, axis=0)
        is_nearer = max(as_misread, _EXACT) < as_due / 10
        return bool(is_nearer and self.noise(case).explains(as_misread))

    def follows_its_labels(self, case: Case) -> tuple[float, float]:
        """As they change places: its correlation with the cross-entropy, and its relative swing."""
        route, batch = case[0], self.training.batch(case[1])
        scores, rng, pairs = self.pair(case)[1], self.trial.rng, []
        scored = scores.labels >= 0
        for turn in range(1, _SHUFFLES[-1] + 1):
            labels = scores.labels.copy()
            drawn = rng.integers(scores.logits.shape[-1], size=scored.sum())
            is_varied = len(set(labels[scored])) >= 8
            labels[scored] = rng.permutation(labels[scored]) if is_varied else drawn
            own, other = self.beside_its_logits(route, self.training.relabelled(batch, labels))
            pairs.append((own, other.cross_entropy))
            if turn >= _SHUFFLES[0] and np.corrcoef(np.transpose(pairs))[0, 1] > 0.995:
                break
        swings = np.std(pairs, axis=0) / np.abs(pairs).mean(axis=0)
        return float(np.corrcoef(np.transpose(pairs))[0, 1]), float(swings[0] / swings[1])


def _as_due(scores: LossInputs, ids: Any) -> float:
    return scores.cross_entropy


def _shifted(more: int, scores: LossInputs, ids: Any) -> float:
    steps = scores.shifts + more
    labels = ahead(scores.labels, max(steps, 0), scores.labels.shape[1])
    is_possible = steps >= 0 and (labels >= 0).any()
    return LossInputs(scores.logits, labels, False).cross_entropy if is_possible else np.nan


def _over_all_positions(dropped: int, scores: LossInputs, ids: Any) -> float:
    return float(scores.terms.sum() / scores.terms[:, dropped:].size)


def _on_every_token(scores: LossInputs, ids: Any) -> float:
    is_another = ids.shape == scores.labels.shape and ids.max() < scores.logits.shape[-1]
    return replace(scores, labels=ids).cross_entropy if is_another else np.nan


def _with_padding(pad_id: int, scores: LossInputs, ids: Any) -> float:
    return replace(scores, labels=np.where(scores.labels < 0, pad_id, scores.labels)).cross_entropy


def _of_probabilities(scores: LossInputs, ids: Any) -> float:
    odds = np.exp(scores.logits - scores.logits.max(axis=-1, keepdims=True))
    return replace(scores, logits=odds / odds.sum(axis=-1, keepdims=True)).cross_entropy


_ALL_POSITIONS = "the sum is divided by all positions, and not by the scored ones"
MISTAKES = (
    Cause("step.shift_too_many", "the labels are shifted once too often", partial(_shifted, 1)),
    Cause("step.not_shifted", "the labels are not shifted", partial(_shifted, -1)),
    Cause("step.labels_ignored", "every token is scored, whatever the labels say", _on_every_token),
    Cause("step.softmax_twice", "the loss is given probabilities, not logits", _of_probabilities),
    *(Cause("step.all_positions", _ALL_POSITIONS, partial(_over_all_positions, n)) for n in (0, 1)),
)
MISREADINGS = (
    Cause("step.mask_dropped", "the model is not given the attention mask", None),
    Cause("step.positions_dropped", "the model is not given the rows' position ids", None),
    Cause("step.decoder_reads_labels", "the decoder's input is the labels, unshifted", None),
)
PADDING_SCORED = Cause("step.padding_scored", "unscored labels are scored as padding", None)
CONSTANT_FACTOR = Cause("step.constant_factor", "it is off by {value}", None)


def _of_another_loss(caller: StepLossCaller, case: Case, failure: Finding) -> Finding:
    if abs(caller.factor(case, lambda scores, _: scores.terms.sum()) - 1) < 1e-3:
        return variant("scaled", "It is the sum over the scored tokens.")
    if (
        named := diagnose(failure, MISREADINGS, None, lambda c, _: caller.misreads(case, c))
    ).causes:
        return named
    if not np.isnan(factor := caller.factor(case, _as_due)) and caller.is_scaled(case, factor):
        if factor > 0 and isinstance(caller.subject, Learner):
            return variant("scaled", f"It is {factor:.4g} times the cross-entropy.")
        return because(failure, CONSTANT_FACTOR, constant_factor(factor))
    pad_ids = dict.fromkeys([caller.subject.model.pad_id or 0, 0])
    padded = [replace(PADDING_SCORED, body=partial(_with_padding, each)) for each in pad_ids]
    mistakes = *MISTAKES, *padded
    named = diagnose(failure, mistakes, None, lambda c, _: caller.is_a_whole_share(case, c.body))
    if named.causes or not np.isfinite(caller.pair(case)[0]):
        return named
    correlation, swing = caller.follows_its_labels(case)
    if correlation > _FOLLOWS and swing < _FAINT:
        return inconclusive(
            f"The labels sway the loss only {swing:.1%} as much as they do the cross-entropy. "
            "That is right only if another term outweighs them, such as a teacher's."
        )
    if correlation > _FOLLOWS:
        follows = f"It follows that with a correlation of {correlation:.2f} as the labels change."
        return variant("own_loss", f"{failure.message} {follows}")
    if np.isnan(correlation):
        return inconclusive(
            "The loss does not depend on the labels. That is right only if a teacher gives the "
            "targets."
        )
    return failure.plus(note="Nor does it rise and fall with that as the labels change places.")


def two_batches(caller: StepLossCaller) -> list[Case]:
    routes = caller.training.routes if caller.training.in_torch else ["loss"]
    return [(route, draw) for route in routes for draw in range(1 + caller.training.small)]


def _has_a_loss(subject: Any) -> str:
    return "" if subject.modules or subject.loss else "Give the subject `loss=`."


def _if_a_shift_would_show(caller: StepLossCaller, held: Finding) -> Finding:
    case = two_batches(caller)[0]
    own, scores = caller.pair(case)
    others = [_shifted(steps, scores, None) for steps in (1, -1)]
    if any(caller.noise(case).explains(abs(other / own - 1)) for other in others):
        return inconclusive("The logits are so flat that a wrong shift would give this loss too.")
    # An untrained model hardly heeds its context, so such a mistake may be within the bound.
    if caller.training.small and arithmetic_of(caller.training, case[0]).in_float64:
        for cause in filter(partial(caller.misreads, case), MISREADINGS):
            return inconclusive(f"The loss is hardly off, but it looks as if {cause.said()}.")
    return passed(f"It is {own:.6g} on {scores.count} scored labels, as the logits give.")


@holds(
    step.loss,
    Learner,
    Trainer,
    needs=_has_a_loss,
    if_broken=_of_another_loss,
    if_held=_if_a_shift_would_show,
)
@given(through(StepLossCaller), examples=[two_batches])
def loss(caller: StepLossCaller, case: Case) -> Iterator[Same]:
    own, scores = caller.pair(case)
    yield step.loss(own, scores.cross_entropy)
