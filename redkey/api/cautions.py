"""What is allowed in a subject, but is probably not what its author meant, or may cost money."""

import warnings

from redkey_properties.engine.registry import named
from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.serving.visit import allowance
from redkey_properties.subjects.base import Implied, Subject
from redkey_properties.subjects.data import Masker
from redkey_properties.subjects.models import EncoderDecoder, Model
from redkey_properties.subjects.server import Server
from redkey_spec.errors import Caution, Notice


def warn_of_likely_mistakes(subject: Subject, name: str) -> None:
    if isinstance(subject, Model) and _in_training_mode(subject):
        advice = f"The torch module of {name} is in training mode. Call .eval() on it first."
        warnings.warn(Caution(advice), stacklevel=3)
    if isinstance(subject, Model) and subject.against and _in_training_mode(subject.against):
        advice = f"The original of {name} is in training mode. Call .eval() on it first."
        warnings.warn(Caution(advice), stacklevel=3)
    if isinstance(subject, Model | Masker) and _declares_unusable_padding(subject):
        function = "mask" if isinstance(subject, Masker) else "forward"
        mask = "source_keep" if isinstance(subject, EncoderDecoder) else "keep"
        advice = (
            f'{name} declares padding="{subject.padding}", but can\'t be told what is padding, '
            f"so none is tried. {named(function, mask)(subject)}"
        )
        warnings.warn(Caution(advice), stacklevel=3)


def state_the_cost(subject: Subject, profile: str) -> None:
    if isinstance(subject, Server) and subject.url:
        requests, tokens = allowance(profile)
        cost = f"{subject.url} will get at most {requests:,} requests and about {tokens:,} tokens"
        notice = Notice(f"{cost}, in case it charges. It usually takes far less.")
        warnings.warn(notice, stacklevel=3)


def _declares_unusable_padding(subject: Model | Masker) -> bool:
    return not isinstance(subject.padding, Implied) and not subject.knows_padding


def _in_training_mode(model: Model) -> bool:
    return any(
        module.training
        for function in model.extras
        if not hasattr(getattr(model, function), "sets_eval_mode")
        for module in torch_modules(getattr(model, function))
        # Nobody calls .eval() on a criterion, which has no weights.
        if function != "loss" or list(module.parameters())
    )
