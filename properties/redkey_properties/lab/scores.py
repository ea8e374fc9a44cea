"""Scores that say what they rest on, and a ranking that compares only like with like."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redkey_properties.lab.metrics import METRICS, Predictor
from redkey_properties.lab.objectives import OBJECTIVES
from redkey_properties.lab.trained import Trained
from redkey_spec.errors import UsageError


@dataclass(frozen=True)
class Score:
    """One metric on the held-out records, with a value for each seed."""

    metric: str
    values: tuple[float, ...]
    evidence: str
    tokeniser: str
    denominator: str
    design: str

    @property
    def mean(self) -> float:
        return float(np.mean(self.values))

    @property
    def interval(self) -> tuple[float, float] | None:
        """95%, over the seeds, and cut to what the metric can be. One seed gives none."""
        if len(self.values) < 2:
            return None
        ends = np.clip(interval(self.values), 0, None if METRICS[self.metric].is_loss else 1)
        return float(ends[0]), float(ends[1])

    def with_seeds(self, others: Iterable[Self]) -> Self:
        return replace(self, values=sum((other.values for other in others), self.values))


def interval(values: Sequence[float] | Sequence[Sequence[float]]) -> np.ndarray:
    """The low and the high end of Student's 95% interval for the mean along the first axis."""
    from scipy.special import stdtrit

    seeds = len(values)
    half = stdtrit(seeds - 1, 0.975) * np.std(values, axis=0, ddof=1) / seeds**0.5
    return np.array([np.mean(values, axis=0) - half, np.mean(values, axis=0) + half])


def score(predictor: Predictor, metric: str, design: str) -> Score:
    experiment, how = predictor.experiment, METRICS[metric]
    total, count = how.measure(predictor, experiment.held_out)
    evidence = OBJECTIVES[experiment.objective].evidence
    if how.one_pass and isinstance(predictor, Trained) and experiment.reads_targets:
        evidence += ", and the target itself"
    denominator = f"{count:,} {how.unit}"
    return Score(metric, (total / count,), evidence, experiment.tokeniser, denominator, design)


def rank(*scores: Score) -> list[Score]:
    """The scores by their means, the best first. It declines those that can't be compared."""
    for item in scores:
        if not isinstance(item, Score):
            raise UsageError(
                f"rank takes scores, not {type(item).__name__}. Call it as in "
                'rank(one["loss"], other["loss"]).'
            )
    differences = [
        f"the {term} differs ({' against '.join(map(repr, found))})"
        for term in ("metric", "evidence", "tokeniser", "denominator")
        if len(found := dict.fromkeys(getattr(item, term) for item in scores)) > 1
    ]
    if differences:
        raise UsageError(
            f"These scores can't be ranked: {'; '.join(differences)}. "
            "Compare the models on one task, with one tokeniser."
        )
    return sorted(scores, key=lambda item: item.mean * (1 if METRICS[item.metric].is_loss else -1))
