"""Training experiments under several seeds, in as many processes as there are cores to spare."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from redkey_properties.lab.experiment import Experiment
from redkey_properties.lab.objectives import OBJECTIVES
from redkey_properties.lab.scores import Score, score
from redkey_properties.lab.trained import Trained, fit
from redkey_properties.processes.pool import in_parallel
from redkey_spec.configs import counts
from redkey_spec.errors import UsageError, suggest

MOST_SEEDS = MOST_JOBS = 1000  # more is surely a slip


@dataclass(frozen=True)
class Outcome:
    """What came of an experiment. `outcome["loss"]` is the score of that name."""

    experiment: Experiment
    scores: dict[str, Score]
    curves: list[list[float]]  # the training loss, by seed and step
    parameters: int
    flops: int  # of one seed's training, pretraining included

    def __getitem__(self, metric: str) -> Score:
        if metric not in self.scores:
            advice = suggest(str(metric), self.scores)
            raise UsageError(f"{self.experiment.objective} has no metric {metric!r}. {advice}")
        return self.scores[metric]


def run(*experiments: Experiment, seed: int = 0, seeds: int = 5, jobs: int = 1) -> list[Outcome]:
    """Train and measure each experiment. A model that several start from is trained only once."""
    done = {outcome.experiment: outcome for outcome in outcomes(experiments, seed, seeds, jobs)}
    return [done[experiment] for experiment in experiments]


def outcomes(
    experiments: Iterable[Experiment],
    seed: int,
    seeds: int,
    jobs: int,
    advance: Callable[[int], None] = lambda trainings: None,
) -> Generator[Outcome, None, None]:
    """Each outcome as soon as all its seeds are done."""
    for name, value, least, most in (
        ("seed", seed, 0, 2**32),
        ("seeds", seeds, 1, MOST_SEEDS),
        ("jobs", jobs, 1, MOST_JOBS),
    ):
        if type(value) is not int or not least <= value <= most:
            raise UsageError(f"{name} must be from {least} to {most:,}, not {value!r}.")
    lineages = _lineages(experiments)
    tasks = [partial(_train, kin, (seed, index)) for kin in lineages for index in range(seeds)]
    with closing(in_parallel(tasks, jobs)) as results:
        for kin in lineages:
            by_seed = []
            for _ in range(seeds):
                by_seed.append(next(results))
                advance(len(kin))
            yield from (_joined(*same) for same in zip(*by_seed, strict=True))


def _lineages(experiments: Iterable[Experiment]) -> list[list[Experiment]]:
    """The experiments, grouped by the first model that they descend from."""
    groups = defaultdict(list)
    for experiment in experiments:
        if not isinstance(root := experiment, Experiment):
            raise UsageError(f"run takes experiments, not {type(experiment).__name__}.")
        while root.foundation:
            root = root.foundation
        groups[root].append(experiment)
    return [list(dict.fromkeys(kin)) for kin in groups.values()]


def _train(experiments: list[Experiment], seed: tuple[int, int]) -> list[Outcome]:
    @cache
    def trained(experiment: Experiment) -> Trained:
        foundation = trained(experiment.foundation) if experiment.foundation else None
        return fit(experiment, np.random.default_rng(seed), foundation)

    return [_measured(trained(experiment)) for experiment in experiments]


def _measured(trained: Trained) -> Outcome:
    experiment = trained.experiment
    metrics = OBJECTIVES[experiment.objective].metrics
    scores = {metric: score(trained, metric, experiment.design) for metric in metrics}
    size = counts.count(trained.model.config)
    return Outcome(experiment, scores, [trained.curve], size, trained.flops)


def _joined(first: Outcome, *others: Outcome) -> Outcome:
    scores = {name: first[name].with_seeds(o[name] for o in others) for name in first.scores}
    return replace(first, scores=scores, curves=[o.curves[0] for o in (first, *others)])
