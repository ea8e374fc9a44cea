"""`against=`: giving each subject of a run its original."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import wraps
from os.path import realpath
from typing import Any

from redkey.targets.loading import Found, source_of
from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.subjects.base import Function, Subject
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import Decoder, Model, Pooled
from redkey_properties.subjects.port import Port
from redkey_properties.subjects.server import Server
from redkey_properties.subjects.text import TextModel, Tokenizer
from redkey_spec.errors import Caution, UsageError
from redkey_spec.results import few

# The kinds that take an original, the narrowest first, and what each needs of one.
_NEEDS: dict[type[Subject], str] = {
    Pooled: "a Pooled, or a checkpoint with a classifier's head or sentence-transformers' modules",
    Model: "a model",
    TextModel: "a TextModel, or a checkpoint with a tokenizer and a classifier's head or "
    "sentence-transformers' modules",
    Tokenizer: "a Tokenizer, or a checkpoint that has one",
    Server: "a Decoder that has a tokenizer, such as hf:NAME",
    Learner: "a Learner, or a model of torch's",
}
_TOLERANCES = "precision", "max_kl", "min_cosine"  # a model's hold for its text side too


def kind_compared(subject: Subject) -> type[Subject] | None:
    return next((kind for kind in _NEEDS if isinstance(subject, kind)), None)


def held_against(
    found: Sequence[Found], originals: Sequence[Found]
) -> tuple[list[Found], dict[str, str]]:
    """The subjects, each with the original of its kind; and why any target is refused.

    The original is not held against itself. It may stand among its target's other subjects.
    """
    if not any(isinstance(each.subject, Model) for each in originals):
        found = list(_with_tokenizers(found, originals))
    itself = [one for one in found if any(_is(one, original) for original in originals)]
    others = [one for one in found if one not in itself and kind_compared(one.subject)]
    counterparts = {id(one): _counterpart(one, originals) for one in others}
    if others and not any(counterparts.values()):
        needs = _NEEDS[kind_compared(others[0].subject) or Model]
        kinds = few({type(one.subject).__name__: None for one in originals})
        raise UsageError(f"The original must be {needs}, not of the kind {kinds}.")
    uncompared = {one.target for one in itself} - {one.target for one in others}
    refused = {
        target or "The subject": f"{target or 'The subject'} is the original itself, so there is "
        "nothing to compare. Name another model as the original, or none."
        for target in uncompared
    }
    held = [
        replace(one, subject=_with_original(one.subject, original))
        if (original := counterparts.get(id(one)))
        else one
        for one in found
        if one.target not in uncompared
    ]
    return held, refused


def with_companions(found: Sequence[Found]) -> Iterator[Found]:
    """After each model, the text side that it and its original both have, to be compared too."""
    done = set()  # a model and its pooled answer share them
    for one in found:
        yield one
        model = one.subject
        if not isinstance(model, Model) or not isinstance(model.against, Model):
            continue
        for kind, suffix in (Tokenizer, "tokenizer"), (TextModel, "texts"):
            if kind not in model.companions or kind not in model.against.companions:
                continue
            if model.companions[kind] in done:
                continue
            done.add(model.companions[kind])
            name = f"{model.name or one.identity.address or type(model).__name__} {suffix}"
            try:
                ours, theirs = model.companion(kind), model.against.companion(kind)
            except UsageError as error:
                warnings.warn(Caution(f"{name}: not compared. {error}"), stacklevel=2)
                continue
            if ours and theirs:
                tolerances = {
                    key: getattr(model, key) or getattr(ours, key)
                    for key in _TOLERANCES
                    if hasattr(ours, key)
                }
                ours = replace(ours, name=name, texts=model.texts, **tolerances)
                yield replace(one, subject=_with_original(ours, theirs), variable="")


def _with_tokenizers(found: Sequence[Found], originals: Sequence[Found]) -> Iterator[Found]:
    """Against a tokenizer alone, a ready-made model stands for its own."""
    wanted = any(isinstance(each.subject, Tokenizer) for each in originals)
    for one in found:
        model = one.subject
        if not (wanted and isinstance(model, Model) and (own := model.companion(Tokenizer))):
            yield one
        elif not model.IS_POOLED or sum(each.target == one.target for each in found) == 1:
            yield replace(one, subject=replace(own, name=f"{model.name or one.target} tokenizer"))


def lack_of_models(found: Sequence[Found]) -> UsageError | None:
    if any(kind_compared(one.subject) for one in found):
        return None
    ports = any(isinstance(one.subject, Port) for one in found)
    advice = " A Port is held against its family already." if ports else ""
    return UsageError(f"There is no model or tokenizer to hold against the original.{advice}")


def _is(one: Found, original: Found) -> bool:
    """Whether it is the same subject, however its target was spelt."""
    if not (one.target and original.target and kind_compared(one.subject)):
        return one.subject is original.subject
    return _place(one) == _place(original)


def _place(one: Found) -> tuple[str, str, str]:
    source = one.file or source_of(one.target or "")
    scheme = next((each for each in ("hf:", "ref:") if source.startswith(each)), "")
    return scheme, realpath(source.removeprefix(scheme)), one.variable


def _counterpart(one: Found, originals: Sequence[Found]) -> Subject | None:
    """The one original of its kind, or else what a model among them has of that kind."""
    kind = kind_compared(one.subject)
    assert kind
    alike = [each for each in originals if kind_compared(each.subject) is kind]
    if kind is Server:
        alike = [each for each in originals if isinstance(each.subject, Decoder)]
    if kind is Learner and not alike:
        alike = [each for each in originals if _can_learn(each.subject)]
    for each in () if alike else originals:
        if isinstance(each.subject, Model) and (companion := each.subject.companion(kind)):
            return _callable_from(one, replace(each, subject=companion))
    if len(alike) > 1:
        names = few([each.identity.address or each.subject.name or "(no name)" for each in alike])
        raise UsageError(f"The original must be one {kind.__name__.lower()}. Name one of: {names}.")
    return _callable_from(one, alike[0]) if alike else None


def _can_learn(subject: Subject) -> bool:
    return kind_compared(subject) is Model and bool(torch_modules(vars(subject)["forward"]))


def _with_original(subject: Any, original: Any) -> Any:
    if isinstance(subject, TextModel):
        from redkey_properties.adapters.hf.sentence_models import with_its_pipeline

        original = with_its_pipeline(original)
        subject.require(
            original.pairs == subject.pairs or original.pipeline is not None,
            f"only one of it and its original takes pairs. Declare `pairs={original.pairs}`.",
        )
        original = replace(original, pairs=subject.pairs)
    return replace(subject, against=original)


def _callable_from(caller: Found, original: Found) -> Subject:
    """It is called while the subject's modules and settings are in force, and needs its own."""
    subject = original.subject
    # A ready-made tokenizer has no modules of its own, and torch's settings don't affect it.
    self_contained = isinstance(subject, Tokenizer) and not original.file
    if self_contained or original.settings in (None, caller.settings):
        return subject
    functions: dict[str, Any] = {
        name: _within(original.active, getattr(subject, name)) for name in subject.extras
    }
    return replace(subject, **functions)


def _within(active: Callable[[], AbstractContextManager[None]], function: Function) -> Function:
    @wraps(function, updated=())
    def call(*given: Any, **named: Any) -> Any:
        with active():
            return function(*given, **named)

    return call
