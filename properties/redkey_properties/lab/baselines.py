"""What needs no model: trivial guesses to beat, and the entropy that can't be beaten."""

from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from redkey_impl.arrays import Ids
from redkey_properties.lab import grammar
from redkey_properties.lab.experiment import Experiment
from redkey_properties.lab.objectives import TaskExample
from redkey_properties.lab.tokenisers import END, TOKENISERS
from redkey_spec.facts import UNSCORED


def scored_targets(examples: list[TaskExample]) -> Ids:
    targets = np.concatenate([example.target for example in examples])
    return np.asarray(targets[targets != UNSCORED])


@dataclass(frozen=True)
class Baseline:
    """It is asked what `Trained` is asked, about the examples of this experiment."""

    experiment: Experiment
    name: ClassVar[str]

    def words(self, ids: Ids) -> list[str]:
        return TOKENISERS[self.experiment.tokeniser].words(ids)


class Frequencies(Baseline):
    """Reads nothing: it knows how common each training target is, and gives the commonest."""

    name = "baseline: frequencies"

    def nats(self) -> float:
        vocabulary = len(TOKENISERS[self.experiment.tokeniser].pieces)
        counts = np.bincount(scored_targets(self.experiment.training), minlength=vocabulary) + 1
        return float(-np.log(counts / counts.sum())[scored_targets(self.experiment.held_out)].sum())

    prefix_only_nats = nats

    @property
    def answers(self) -> list[list[str]]:
        return self.write(given=0)

    def write(self, given: int) -> list[list[str]]:
        targets = Counter(tuple(example.target) for example in self.experiment.training)
        rest = np.array(targets.most_common(1)[0][0][given:])
        openings = (example.target[:given] for example in self.experiment.held_out)
        return [self.words(np.concatenate((opening, rest))) for opening in openings]


class Copy(Baseline):
    """Gives the source back as it came."""

    name = "baseline: copy"

    @property
    def answers(self) -> list[list[str]]:
        return [[*self.words(source[:-1]), END] for source, _ in self.experiment.held_out]


class Entropy(Baseline):
    """Knows the grammar, and so how many ways there are to go on from a source."""

    name = "floor: entropy"

    def nats(self) -> float:
        return sum(grammar.entropy(self.words(source)) for source, _ in self.experiment.held_out)

    prefix_only_nats = nats
