"""Which functions of a model and of its original are compared."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from redkey_properties.engine.findings import blaming_the_original
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.subjects.models import EncoderDecoder, Model
from redkey_properties.subjects.zeros import Zeros


def bodies(trial: Trial[Model]) -> tuple[Model, Model]:
    """`forward` of the one may be the task head of the other. Take it with `trial.cached`."""
    models = trial.cached(_confined)
    has_heads = [model.task_head is not None for model in models]
    if any(has_heads) and not _fit(trial, *models) and _fit(trial, *trial.cached(heads)):
        return trial.cached(heads)
    return models


def heads(trial: Trial[Model]) -> tuple[Model, Model]:
    """Each through its task head, if it has one. Take it with `trial.cached`."""

    def through_head(model: Model) -> Model:
        functions: dict[str, Any] = dict.fromkeys(model.extras) | {"forward": model.task_head}
        # A head's few outputs can't show the precision that they were computed in.
        precision = ModelCalls(trial.for_subject(model)).precision.name
        return replace(model, **functions, precision=precision) if model.task_head else model

    subject, original = trial.cached(_confined)
    return through_head(subject), through_head(original)


def zeros_of_both(subject: Model) -> Zeros:
    """Only if they are the same ones can both models be given the same values."""
    ours, theirs = Zeros.of(subject), Zeros.of(subject.against)
    both = {**ours.weights, **{f"the original's {name}": w for name, w in theirs.weights.items()}}
    return Zeros(both if ours.shapes == theirs.shapes else {}, ours.fixed)


def left_out(trial: Trial[Model]) -> Iterator[str]:
    """What the comparison does not cover, in sentences."""
    subject, original = trial.cached(bodies)
    if zeros := Zeros.of(subject) or Zeros.of(original):
        yield f"What lies behind {zeros} was not compared."
    if subject.task_head and not original.task_head:
        yield "Its pooler or task head was not compared, as the original has none."
    if original.task_head and not subject.task_head:
        yield "The original's pooler or task head was not compared, as it has none."


def _fit(trial: Trial[Model], subject: Model, original: Model) -> bool:
    with blaming_the_original():
        width = ModelCalls(trial.for_subject(original)).profile.width
    return ModelCalls(trial.for_subject(subject)).profile.width == width


def _confined(trial: Trial[Model]) -> tuple[Model, Model]:
    subject, original = trial.subject, trial.subject.against
    assert original is not None
    return _within(subject, original), _within(original, subject)


def _within(model: Model, other: Model) -> Model:
    """The model, confined to the inputs that the other takes too."""
    limits: dict[str, Any] = {
        "special_ids": sorted(model.reserved_ids | other.reserved_ids),
        "edges": [*model.all_edges, *other.all_edges],
        "max_length": min(model.max_length, other.max_length),
    }
    if isinstance(other, EncoderDecoder) and other.fixed_start:
        limits |= {"fixed_start": True, "start_id": other.start_id}
    return replace(model, against=None, copies=None, **limits)
