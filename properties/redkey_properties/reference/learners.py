"""The NumPy reference in training, as subjects."""

from dataclasses import dataclass
from typing import Any

import autograd
import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.models import AnyModel, TextToText, tiny_model
from redkey_impl.training.gradients import loss_and_gradient, traced_loss
from redkey_impl.training.loop import train
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.reference.models import as_subject
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.learner import Learner
from redkey_spec.claims.gradients import MicroBatch
from redkey_spec.facts import UNSCORED


@dataclass
class ReferenceLearner:
    """A model on `TracedOps`, with the functions of a `Learner`. Its labels come aligned."""

    model: AnyModel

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

    def train(self, ids: Ids, labels: Ids, source: Ids | None = None) -> None:
        def loss(model: AnyModel, _: None) -> Array:
            return self.loss(self.logits(model, ids, source), labels)

        trained, _ = train(self.model, loss, [None], rate=1e-3)
        for name, weight in self.model.weights.items():
            np.copyto(weight, trained.weights[name])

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
        if not isinstance(self.model, TextToText):  # which alone may name a source
            declared["gradients"] = lambda ids, labels: self.gradients(ids, labels)
            declared["train"] = lambda ids, labels: self.train(ids, labels)
        return Learner(name=name, **declared | facts)


def reference_learners() -> list[Subject]:
    """A tiny model of each architecture."""
    families = "bert", "gpt2", "t5"
    models = {name: tiny_model(name, ops=TracedOps(), layers=1, max_length=16) for name in families}
    learners = {name: ReferenceLearner(model) for name, model in models.items()}
    return [
        learner.as_learner(f"{name} in training", accumulate=learner.accumulate)
        for name, learner in learners.items()
    ]
