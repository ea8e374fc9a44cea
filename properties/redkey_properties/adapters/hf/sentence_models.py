"""The objects of the sentence-transformers library, as subjects."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from inspect import ismethod, unwrap
from typing import Any

import numpy as np

from redkey_properties.adapters.answering import Answering
from redkey_properties.adapters.hf.subject import from_transformers
from redkey_properties.adapters.hf.text_side import text_steps
from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.base import library_class
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.pipeline import Pipeline, Steps
from redkey_properties.subjects.text import TextModel
from redkey_spec.errors import Caution, UsageError
from redkey_spec.texts import QUESTIONS


def with_its_pipeline(subject: TextModel) -> TextModel:
    """Where `predict` is such an object's method, and its steps are shown to be those read here."""
    model = getattr(unwrap(subject.predict, stop=ismethod), "__self__", None)
    if subject.pipeline or not library_class(model):
        return subject
    texts: list[Any] = [(QUESTIONS[0], QUESTIONS[1]) if subject.pairs else QUESTIONS[0]]
    with suppress(Exception):  # its modules may be anyone's, and only causes are lost
        pipeline = _pipeline_of(model)
        if np.allclose(pipeline.predict(texts).ravel(), subject.predict(texts).ravel(), 0.02, 1e-3):
            return replace(subject, pipeline=pipeline)
    return subject


def _pipeline_of(model: Any) -> Pipeline:
    body = from_transformers(model.transformers_model, model.tokenizer)
    if library_class(model) == "CrossEncoder":
        answering = Answering.by_its_head(body, type(model.activation_fn).__name__)
    else:
        modules = {type(module).__name__: module for module in model}
        steps = Steps(
            prompt=model.prompts.get(model.default_prompt_name, ""),
            pooling=modules["Pooling"].pooling_mode,
            normalize="Normalize" in modules,
            width=model.truncate_dim,
            prompts=tuple(model.prompts.values()),
        )
        answering = Answering(body, "forward", steps)
    pipeline = answering.pipeline(**text_steps(model.tokenizer, model.max_seq_length))
    return replace(pipeline, max_length=model.max_seq_length)


def by_sentence_transformers(body: Model, place: str, lack: UsageError) -> Model:
    """For a folder with steps that redkey does not have: the library itself then answers texts."""
    if not find_spec("sentence_transformers"):
        advice = "Only its hidden states are checked. Install sentence-transformers for the rest."
        warnings.warn(Caution(f"{lack} {advice}"), stacklevel=2)
        return body

    @cache
    def text_model() -> TextModel:
        library = import_optional("sentence_transformers", "hf")
        model = library.SentenceTransformer(place, model_kwargs={"use_safetensors": True})
        return TextModel(model, name=f"{body.name} texts")

    return replace(body, companions={**body.companions, TextModel: text_model})
