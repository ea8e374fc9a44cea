"""The NumPy reference in training, as subjects."""

from dataclasses import dataclass, field
from inspect import ismethod
from pathlib import Path
from typing import Any

import autograd
import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.models import AnyModel, TextToText, tiny_model
from redkey_impl.training.gradients import loss_and_gradient, traced_loss, unflatten
from redkey_impl.training.loop import Adam
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.reference.models import as_subject
from redkey_properties.subjects.base import Function, Subject
from redkey_properties.subjects.learner import Learner
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.facts import UNSCORED

_RATE = 1e-3


@dataclass
class ReferenceLearner:
    """A model on `TracedOps`, with the functions of a `Learner`. Its labels come aligned."""

    model: AnyModel
    adam: Adam = field(default_factory=Adam, kw_only=True)

    def logits(self, model: AnyModel, ids: Ids, source: Ids | None, **options: Any) -> Array:
        if isinstance(model, TextToText):
            assert source is not None
            return model.forward(source, ids, **options)
        return model.forward(ids, **options)

    def loss(self, logits: Array, labels: Ids) -> Array:
        return traced_loss(logits, labels)

    def gradients(self, ids: Ids, labels: Ids, source: Ids | None = None) -> tuple[Array, Array]:
        def from_vectors(vectors: Array) -> Array:
            return self.logits(self.model, ids, source, embeddings=vectors)

        pull_back, logits = autograd.make_vjp(from_vectors)(self.model.look_up("tokens", ids))
        of_logits = autograd.grad(self.loss)(logits, labels)
        return pull_back(of_logits), of_logits

    def train(self, ids: Ids, labels: Ids, source: Ids | None = None) -> Array:
        """It returns the gradient that the optimiser was given."""
        gradient = self.handed(self.weight_gradient(ids, labels, source))
        steps = unflatten(self.adam.direction(gradient), self.model.weights)
        for name, step in steps.items():
            self.move(name, _RATE * step)
        return gradient

    def handed(self, gradient: Array) -> Array:
        return gradient

    def move(self, name: str, step: Array) -> None:
        self.model.weights[name][...] += step

    def save(self, folder: str) -> None:
        np.savez(Path(folder, "weights.npz"), **self.model.weights)
        np.savez(Path(folder, "adam.npz"), **vars(self.adam))

    def load(self, folder: str) -> None:
        with np.load(Path(folder, "weights.npz")) as saved:
            for name, weight in saved.items():
                np.copyto(self.model.weights[name], weight)
        with np.load(Path(folder, "adam.npz")) as saved:
            self.adam = Adam(**saved)

    def batch_loss(self, ids: Ids, labels: Ids, source: Ids | None = None) -> Array:
        return self.loss(self.logits(self.model, ids, source), labels)

    def weight_gradient(self, ids: Ids, labels: Ids, source: Ids | None = None) -> Array:
        def loss(model: AnyModel, _: None) -> Array:
            return self.loss(self.logits(model, ids, source), labels)

        return loss_and_gradient(self.model, loss, None)[1]

    def scored(self, labels: Ids) -> int:
        return int((labels != UNSCORED).sum())

    def accumulate(self, batches: list[MicroBatch]) -> Array:
        """The loss is a mean, so each micro-batch weighs as much as it has scored tokens."""
        counts = [self.scored(batch[1]) for batch in batches]
        weighted = (
            count * self.weight_gradient(*batch)
            for batch, count in zip(batches, counts, strict=True)
            if count
        )
        return sum(weighted) / sum(counts)

    def tied(self) -> tuple[Array, Array]:
        weights = self.model.weights
        return weights["tokens"], weights["tokens" if self.model.config.tied else "lm.table"]

    def as_learner(self, name: str = "", **facts: Any) -> Learner:
        """`facts` add keywords, or replace them."""
        declared: dict[str, Any] = {
            "model": as_subject(self.model),
            "shifts": False,
            "gradients": self.gradients,
            "train": self.train,
            "tied": self.tied,
        }
        declared |= facts
        for function in "gradients", "train", "loss":  # only an encoder-decoder's may name a source
            method = declared.get(function)
            if ismethod(method) and not isinstance(self.model, TextToText):
                declared[function] = _without_a_source(method)
        return Learner(name=name, **declared)

    def in_full(self, name: str = "", **facts: Any) -> Learner:
        """With every function."""
        more = {"accumulate": self.accumulate, "loss": self.batch_loss}
        return self.as_learner(name, **more | {"save": self.save, "load": self.load} | facts)


def _without_a_source(method: Function) -> Function:
    return lambda ids, labels: method(ids, labels)


def reference_learners() -> list[Subject]:
    """A tiny model of each architecture, against the same in float64."""
    families = "bert", "gpt2", "t5"
    models = {name: tiny_model(name, ops=TracedOps(), layers=1, max_length=16) for name in families}
    return [
        ReferenceLearner(model).in_full(
            f"{name} in training", against=ReferenceLearner(model.astype(float)).in_full()
        )
        for name, model in models.items()
    ]
