"""`against=`: giving each model of a run its original."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import wraps
from os.path import realpath
from typing import Any

from redkey.targets.loading import Found, source_of
from redkey_properties.subjects.base import Function
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_spec.errors import UsageError
from redkey_spec.results import few


def held_against(
    found: Sequence[Found], originals: Sequence[Found]
) -> tuple[list[Found], dict[str, str]]:
    """The subjects, each model with the original; and why any target is refused.

    The original is not held against itself. It may stand among its target's other models.
    """
    original = _the_model(originals)
    compared = [one for one in found if isinstance(one.subject, Model) and not _is(one, original)]
    idle = {one.target for one in found if _is(one, original)} - {one.target for one in compared}
    refused = {
        target or "The subject": f"{target or 'The subject'} is the original itself, so there is "
        "nothing to compare. Name another model as the original, or none."
        for target in idle
    }
    held = [
        replace(one, subject=replace(one.subject, against=_callable_from(one, original)))
        if isinstance(one.subject, Model) and one in compared
        else one
        for one in found
        if one.target not in idle
    ]
    return held, refused


def _is(one: Found, original: Found) -> bool:
    """Whether it is the same model, however its target was spelt."""
    if not (one.target and original.target and isinstance(one.subject, Model)):
        return one.subject is original.subject
    return _place(one) == _place(original)


def _place(one: Found) -> tuple[str, str, str]:
    source = one.file or source_of(one.target or "")
    scheme = next((each for each in ("hf:", "ref:") if source.startswith(each)), "")
    return scheme, realpath(source.removeprefix(scheme)), one.variable


def lack_of_models(found: Sequence[Found]) -> UsageError | None:
    if any(isinstance(one.subject, Model) for one in found):
        return None
    ports = any(isinstance(one.subject, Port) for one in found)
    advice = " A Port is held against its family already." if ports else ""
    return UsageError(f"There is no model to hold against the original.{advice}")


def _the_model(originals: Sequence[Found]) -> Found:
    models = [one for one in originals if isinstance(one.subject, Model)]
    if not models:
        kinds = few({type(one.subject).__name__: None for one in originals})
        raise UsageError(f"The original must be a model, not of the kind {kinds}.")
    if len(models) > 1:
        names = few([one.identity.address or one.subject.name or "(no name)" for one in models])
        raise UsageError(f"The original must be one model. Name one of: {names}.")
    return models[0]


def _callable_from(caller: Found, original: Found) -> Model:
    """It is called while the subject's modules and settings are in force, and needs its own."""
    model = original.subject
    assert isinstance(model, Model)
    if original.settings in (None, caller.settings):
        return model
    functions: dict[str, Any] = {
        name: _within(original.active, getattr(model, name)) for name in model.extras
    }
    return replace(model, **functions)


def _within(active: Callable[[], AbstractContextManager[None]], function: Function) -> Function:
    @wraps(function, updated=())
    def call(*given: Any, **named: Any) -> Any:
        with active():
            return function(*given, **named)

    return call
