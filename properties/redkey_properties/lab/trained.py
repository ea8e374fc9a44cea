"""An experiment's model: how it is trained, and how it is then questioned."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Mask
from redkey_impl.models import AnyModel, build
from redkey_impl.models.decoding import last_real
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.ops import Ops
from redkey_impl.training.gradients import traced_loss
from redkey_impl.training.loop import initial_weights, train
from redkey_properties.lab import grammar
from redkey_properties.lab.experiment import ARCHITECTURES, Experiment
from redkey_properties.lab.faults import FAULTS
from redkey_properties.lab.formats import TaskBatch, lay_out, logits
from redkey_properties.lab.objectives import TaskExample
from redkey_properties.lab.tokenisers import END, EOS, PAD, TOKENISERS
from redkey_spec.configs.config import Config
from redkey_spec.configs.presets import tiny

BATCH = 16
RATE = 5e-3


@dataclass(frozen=True)
class Trained:
    experiment: Experiment
    model: AnyModel
    curve: list[float]  # the training loss at each step
    flops: int  # of all its training, pretraining included

    def nats(self) -> float:
        """The summed loss of the held-out targets, in one pass as in training."""
        batch = lay_out(replace(self.experiment, scored="target"), self.experiment.held_out)
        return cross_entropy(logits(self.model, batch), batch.labels, reduction="sum")

    def prefix_only_nats(self) -> float:
        """The same, with a pass for each target in which no later token is there to be read."""
        total, examples = 0.0, self.experiment.held_out
        for slot in range(max(len(example.target) for example in examples)):
            going = [example for example in examples if slot < len(example.target)]
            scores = self._next([TaskExample(source, target[:slot]) for source, target in going])
            labels = np.array([example.target[slot] for example in going])
            total += cross_entropy(scores[:, None], labels[:, None], reduction="sum")
        return total

    @cached_property
    def answers(self) -> list[list[str]]:
        """The words given in answer to each held-out source."""
        if self.experiment.interface != "classifier":
            return self.write(given=0)
        scores = logits(self.model, lay_out(self.experiment, self.experiment.held_out))
        return [[grammar.COLOURS[index], END] for index in scores[:, 0].argmax(axis=-1)]

    def write(self, given: int) -> list[list[str]]:
        """Go on from the first `given` target tokens: pick the likeliest, append it, run again."""
        written = [
            TaskExample(source, target[:given]) for source, target in self.experiment.held_out
        ]
        for _ in range(given, max(len(example.target) for example in self.experiment.training)):
            if going := [row for row, so_far in enumerate(written) if EOS not in so_far.target]:
                tokens = self._next([written[row] for row in going]).argmax(axis=-1)
                for row, token in zip(going, tokens, strict=True):
                    written[row] = _extended(written[row], token)
        return [TOKENISERS[self.experiment.tokeniser].words(row.target) for row in written]

    def _next(self, written: list[TaskExample]) -> Array:
        """Logits [B,V] for the token after each unfinished target."""
        batch = lay_out(self.experiment, [_extended(row, PAD) for row in written])
        return logits(self.model, batch)[np.arange(len(written)), last_real(batch.keep)]


def _extended(example: TaskExample, token: int) -> TaskExample:
    return TaskExample(example.source, np.append(example.target, token))


def fit(experiment: Experiment, rng: np.random.Generator, foundation: Trained | None) -> Trained:
    config, fault = _config(experiment), FAULTS[experiment.fault]
    weights = initial_weights(config, int(rng.integers(2**63)))
    if foundation:  # the body is carried over, and a new head starts afresh
        weights = {name: foundation.model.weights.get(name, new) for name, new in weights.items()}
    model = build(config, weights, fault.ops)

    pool = lay_out(experiment, experiment.training)
    ids, labels = fault.spoil(pool.ids, pool.labels)
    pool = pool._replace(ids=ids, labels=labels)
    draws = rng.integers(len(pool.ids), size=(experiment.steps, BATCH))

    def loss(model: AnyModel, rows: Array) -> Array:
        batch = pool.take(rows)
        return traced_loss(logits(model, batch), batch.labels)

    model, curve = train(model, loss, list(draws), RATE)
    flops = experiment.steps * _flops_of_step(model, pool.take(draws[0]))
    return Trained(experiment, model, curve, flops + (foundation.flops if foundation else 0))


def _config(experiment: Experiment) -> Config:
    architecture = ARCHITECTURES[experiment.architecture]
    head: dict[str, Any] = {"task": "lm", "pooler": False}
    if experiment.interface == "classifier":
        pooler = experiment.architecture == "encoder"
        head = {"task": "classify", "labels": grammar.COLOURS, "pooler": pooler}
    vocabulary = len(TOKENISERS[experiment.tokeniser].pieces)
    sizes: dict[str, Any] = {"width": 32, "inner_width": 64, "heads": 4, "max_length": 48}
    return tiny(
        architecture.family,
        vocab_size=vocabulary,
        layers=architecture.layers,
        activation="relu",
        **sizes,
        **head,
    )


class _Counter(Ops):
    multiplications = 0

    def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        self.multiplications += x.size * weight.shape[1]
        return super().linear(name, x, weight, bias)

    def attend(
        self, name: str, queries: Array, keys: Array, values: Array, visible: Mask, bias: Array
    ) -> Array:
        self.multiplications += 2 * queries.size * keys.shape[2]  # to score, and to mix
        return super().attend(name, queries, keys, values, visible, bias)


def _flops_of_step(model: AnyModel, batch: TaskBatch) -> int:
    """Of the matrix products. Each has one addition a multiplication, and two more backwards."""
    counter = _Counter()
    logits(replace(model, ops=counter), batch)
    return 2 * 3 * counter.multiplications
