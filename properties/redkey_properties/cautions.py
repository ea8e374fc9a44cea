"""What is allowed in a subject, but is probably not what its author meant."""

import warnings

from redkey_properties import frameworks
from redkey_properties.registry import named
from redkey_spec.errors import Caution
from redkey_spec.model_subjects import EncoderDecoder, Implied, Model
from redkey_spec.subject import Subject


def warn_of_slips(subject: Subject, name: str) -> None:
    if not isinstance(subject, Model):
        return
    if _in_training_mode(subject):
        advice = f"The torch module of {name} is in training mode. Call .eval() on it first."
        warnings.warn(Caution(advice), stacklevel=3)
    if not isinstance(subject.padding, Implied) and not subject.knows_padding:
        mask = "source_keep" if isinstance(subject, EncoderDecoder) else "keep"
        advice = (
            f'{name} declares padding="{subject.padding}", but can\'t be told what is padding, '
            f"so none is tried. {named('forward', mask)(subject)}"
        )
        warnings.warn(Caution(advice), stacklevel=3)


def _in_training_mode(model: Model) -> bool:
    return any(
        module.training
        for function in model.extras
        for module in frameworks.torch_modules(getattr(model, function))
        # Nobody calls .eval() on a criterion, which has no weights.
        if function != "loss" or list(module.parameters())
    )
