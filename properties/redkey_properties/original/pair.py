"""Running a model and its original on the same input."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from redkey_properties.engine.findings import Stop, errored, failed
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.stepping import feed
from redkey_properties.original.gap import Gap
from redkey_spec.claims import numerics
from redkey_spec.inputs import Floats, Forward, Mask, ModelInputs
from redkey_spec.subjects.models import EncoderDecoder, Model


@dataclass(frozen=True)
class Sample:
    """Both models' outputs for one input."""

    inputs: ModelInputs
    originals: Floats  # [B,T,D]
    outputs: Floats  # [B,T,D]
    gaps: Floats  # [B,T], 0 at padding


class OriginalStop(Stop):
    """It is the original that raised, or that gave no usable outputs."""


class Pair:
    def __init__(self, trial: Trial[Model], subject: Model, original: Model) -> None:
        self.subject = ModelCaller(trial.for_subject(_within(subject, original)))
        self.original = ModelCaller(trial.for_subject(_within(original, subject)))
        with blaming_the_original():
            theirs = self.original.output_profile
        self.widths = self.subject.output_profile.width, theirs.width
        self.fits = self.widths[0] == self.widths[1]
        self.are_logits = theirs.width == subject.vocab_size

    def require_fit(self) -> None:
        (ours, theirs), vocab_size = self.widths, self.subject.model.vocab_size
        if not self.fits:
            advice = "Let both return logits, or both hidden states."
            if min(ours, theirs) >= vocab_size:
                advice = f"If the logits are padded, cut both to the vocabulary's {vocab_size:,}."
            message = f"Outputs are {ours:,} wide, and the original's {theirs:,}."
            raise Stop(failed(message, notes=[advice]))

    @cached_property
    def choices(self) -> Mask:
        """[D], the outputs that neither model bans."""
        return ~(self.subject.output_profile.banned | self.original.output_profile.banned)

    def both_take(self, argument: str) -> bool:
        return self.subject.accepts(argument) and self.original.accepts(argument)

    def sample(self, inputs: ModelInputs, starts: list[int], gap: Gap, bound: float) -> Sample:
        """The subject takes cached steps from `starts`, if there are any.

        It may match the original by any route: a padding fault of the original's own must not
        count against it, and nor must one that it copies faithfully.
        """
        inputs = self._understood_alike(inputs)
        try:
            outputs = feed(self.subject, inputs, starts) if starts else self.subject.run(inputs)
        except Stop:
            with blaming_the_original():  # an input that both refuse is not a valid one
                self._row_by_row(inputs)
            raise

        def by(route: Forward) -> Sample:
            same = numerics.original(lambda _: outputs, route, inputs)
            return Sample(inputs, same.one, same.other, gap(same.one, same.other))

        *others, plainest = self._routes(inputs, starts)
        closest: Sample | None = None
        for route in others:
            with suppress(Stop):  # the original need not take all that the subject does
                closest = _closer(closest, by(route))
                if closest.gaps.max() <= bound:
                    return closest
        with blaming_the_original():
            return _closer(closest, by(plainest))

    def _routes(self, inputs: ModelInputs, starts: list[int]) -> Iterator[Forward]:
        """The likeliest to agree is first. The last is one that any model can take."""
        original = self.original
        padded = not (inputs.keep.all() and inputs.source_keep.all())
        if starts and "step" in original.model.extras:
            yield partial(feed, original, starts=starts)
        if original.sides if padded else len(inputs.ids) > 1:
            yield original.run
        yield self._row_by_row

    def _row_by_row(self, inputs: ModelInputs) -> Floats:
        outputs = np.zeros((*inputs.ids.shape, self.original.output_profile.width), np.float32)
        for row, real in enumerate(inputs.keep):
            outputs[row, real] = self.original.run(inputs.alone(row))[0]
        return outputs

    def _understood_alike(self, inputs: ModelInputs) -> ModelInputs:
        """A second segment is there only if both are told of it."""
        extras = (runner.model.extras["forward"] for runner in (self.subject, self.original))
        optional = "segments" in inputs.optional
        if all("segments" in named and (named["segments"] or optional) for named in extras):
            return inputs
        return replace(inputs, segments=np.zeros_like(inputs.segments))


def _closer(one: Sample | None, other: Sample) -> Sample:
    return one if one and one.gaps.sum() <= other.gaps.sum() else other


def _within(model: Model, other: Model) -> Model:
    """The model, confined to the inputs that the other takes too."""
    limits: dict[str, Any] = {
        "special_ids": sorted(model.reserved_ids | other.reserved_ids),
        "max_length": min(model.max_length, other.max_length),
    }
    if isinstance(other, EncoderDecoder) and other.fixed_start:
        limits |= {"fixed_start": True, "start_id": other.start_id}
    return replace(model, against=None, **limits)


@contextmanager
def blaming_the_original() -> Iterator[None]:
    try:
        yield
    except Stop as stop:
        message = f"The original can't be compared: {stop.finding.message}"
        raise OriginalStop(errored(message, *stop.finding.evidence)) from None
