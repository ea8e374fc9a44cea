"""A model that gives an answer for each row, as a `Pooled` and as a `TextModel`."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, wraps
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.subjects.base import Function, Implied, Subject
from redkey_properties.subjects.models import Encoder, EncoderDecoder, Model, Pooled
from redkey_properties.subjects.pipeline import Pipeline, Steps
from redkey_properties.subjects.text import TextModel
from redkey_spec.inputs import Floats, Ids, Mask

_SHARED = (
    *("arrays", "vocab_size", "max_length", "pad_id", "special_ids", "window", "chunk"),
    *("layers", "edges", "precision", "tokenize", "max_kl", "min_cosine", "texts"),
)


@dataclass(frozen=True)
class Answering:
    """`function` is the body's that gives hidden states, or a head's logits at each token."""

    body: Model
    function: str
    steps: Steps

    @classmethod
    def by_its_head(cls, body: Model, activation: str = "Identity") -> "Answering":
        return cls(body, "task_head", Steps(pooling="cls", activation=activation))

    def companions(self, text_side: Callable[[], dict[str, Any] | None]) -> dict[Any, Any]:
        """`text_side` gives a `Pipeline` its `encode` and `chat`, if there is a tokenizer."""

        @cache
        def text_model() -> TextModel | None:
            return self.text_model(**side) if (side := text_side()) else None

        pooled = {} if isinstance(self.body, EncoderDecoder) else {Pooled: self.pooled}
        return {TextModel: text_model} | pooled

    def pooled(self) -> Pooled:
        body, run = self.body, getattr(self.body, self.function)

        @wraps(run, updated=())
        def forward(ids: Any, **offered: Any) -> Floats:
            states = frameworks.to_numpy(frameworks.unwrap(run(ids, **offered)))  # [B,T,D]
            keep = frameworks.to_numpy(offered.get("keep", ids >= 0)).astype(bool)
            return np.stack(
                [self.steps.answer(row[real]) for row, real in zip(states, keep, strict=True)]
            )

        pooled = pooled_like(body, forward, name=f"{body.name} pooled", pipeline=self.pipeline())
        return pooled.with_copies(
            cache(lambda: [replace(self, body=b).pooled() for b in body.stand_ins])
        )

    def pipeline(self, **text_side: Any) -> Pipeline:
        steps = {field.name: getattr(self.steps, field.name) for field in fields(Steps)}
        return Pipeline(**steps, **text_side, states=self._states, pad_id=self.body.pad_id or 0)

    def text_model(self, **text_side: Any) -> TextModel:
        pipeline = self.pipeline(**text_side)
        name, precision = f"{self.body.name} texts", self.body.precision or self._stored_precision()
        return TextModel(pipeline.predict, name=name, precision=precision, pipeline=pipeline)

    def _stored_precision(self) -> str | None:
        weights = (frameworks.dtype_name(w) for w in (self.body.parameters or {}).values())
        return next((name for name in weights if name in ("float16", "bfloat16")), None)

    def _states(self, ids: Ids, keep: Mask, segments: Ids) -> Floats:
        body, offered = self.body, {"keep": keep, "source_keep": keep, "segments": segments}
        given = [ids, ids[:, :1]][: len(body.CALLS[self.function].given)]  # a source and a target
        names = {*body.extras[self.function]} - {"keep" if isinstance(body, EncoderDecoder) else ""}
        place = body.arrays, body.device_for(self.function)
        named = {n: frameworks.hand_over(offered[n], *place) for n in names & offered.keys()}
        with frameworks.no_gradients():
            states = getattr(body, self.function)(*frameworks.hand_over(given, *place), **named)
        return frameworks.to_numpy(frameworks.unwrap(states)[0])


def pooled_like(body: Model, forward: Function, **facts: Any) -> Pooled:
    """An encoder's head reads the first slot, so its padding is on the right."""
    padding = Implied("right") if isinstance(body, Encoder) else body.padding
    return Pooled(forward, padding=padding, **{key: getattr(body, key) for key in _SHARED}, **facts)


def with_its_pooled(model: Model) -> list[Subject]:
    """What a target gives: the model, and its answer for each row if it has one."""
    return [model, *filter(None, [model.companion(Pooled)])]
