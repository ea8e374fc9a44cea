"""A study's outcomes as the tidy records that reports draw."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np

from redkey_properties.lab.baselines import Baseline, Entropy
from redkey_properties.lab.experiment import Experiment
from redkey_properties.lab.running import Outcome
from redkey_properties.lab.scores import Score, interval, score
from redkey_properties.lab.studies import Outcomes, Study

Record = dict[str, Any]

SCOPE = (
    "These results are about these tasks, on one small grammar, with tiny models and one training "
    "recipe. They do not rank the families. Losses are in nats, on held-out records; the other "
    "metrics are shares. Intervals are 95% over the seeds, with the records held fixed. A "
    "fine-tuned model's FLOPs include its pretraining."
)
CURVES = "The training loss in nats, on each design's own inputs and labels, with 95% bands."
_POINTS = 25  # of a curve


def tabulate(
    studies: Mapping[str, Study], done: Mapping[Experiment, Outcome]
) -> dict[str, list[Record]]:
    """The tables of those studies whose experiments are all done."""
    notes = [{"table": "lab", "text": SCOPE}, {"table": "curves", "text": CURVES}]
    tables: dict[str, list[Record]] = {"lab": [], "curves": [], "notes": notes}
    for name, study in studies.items():
        if done.keys() >= set(study.designs.values()):
            outcomes = {design: done[experiment] for design, experiment in study.designs.items()}
            about = {"experiment": name}
            tables["lab"] += [about | {"task": study.task} | r for r in _scores(study, outcomes)]
            tables["curves"] += [about | record for record in _curves(study, outcomes)]
            notes.append({"table": "lab"} | about | {"text": study.conclude(outcomes)})
    return tables


def _baselines(study: Study) -> dict[str, Baseline]:
    """Each kind of baseline, once for each way in which the study's records are posed."""
    posed = {(e.objective, e.tokeniser): e for e in study.designs.values()}
    varying = [len(set(values)) > 1 for values in zip(*posed, strict=True)]
    return {
        ", ".join((kind.name, *compress(way, varying))): kind(experiment)
        for kind in study.baselines
        for way, experiment in posed.items()
    }


def _scores(study: Study, outcomes: Outcomes) -> Iterator[Record]:
    for metric in study.metrics:
        for design, outcome in outcomes.items():
            axes = ("architecture", "objective", "stage", "interface")
            stated = {axis: getattr(outcome.experiment, axis) for axis in axes}
            cost = {"parameters": outcome.parameters, "flops": float(outcome.flops)}
            seeds = {"seeds": len(outcome.curves)}
            yield {"design": design} | stated | _row(outcome[metric]) | seeds | cost
        for design, baseline in _baselines(study).items():
            stated = {"design": design, "objective": baseline.experiment.objective}
            yield stated | _row(score(baseline, metric, design))


def _row(score: Score) -> Record:
    low, high = score.interval or (None, None)
    return {
        "metric": score.metric,
        "mean": score.mean,
        "low": low,
        "high": high,
        "evidence": score.evidence,
        "tokeniser": score.tokeniser,
        "denominator": score.denominator,
    }


def _curves(study: Study, outcomes: Outcomes) -> Iterator[Record]:
    for design, outcome in outcomes.items():
        losses = np.array(outcome.curves)  # [seeds, steps]
        for steps in np.array_split(np.arange(losses.shape[1]), min(_POINTS, losses.shape[1])):
            means = losses[:, steps].mean(axis=1)
            low, high = np.maximum(interval(means), 0).tolist() if len(means) > 1 else (None, None)
            point = {"step": int(steps[-1]) + 1, "mean": float(means.mean())}
            yield {"series": design} | point | {"low": low, "high": high}
    for series, floor in _baselines(study).items():
        if isinstance(floor, Entropy):
            level = score(floor, "loss", series).mean
            for step in (0, floor.experiment.steps):
                yield {"series": series, "step": step, "mean": level, "low": None, "high": None}
