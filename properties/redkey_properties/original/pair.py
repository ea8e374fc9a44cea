"""Running a model and its original on the same input."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Index
from redkey_properties.engine.findings import Stop, blaming_the_original
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.quality import are_class_logits
from redkey_properties.inside.looking import Inside
from redkey_properties.models.harness.answers import answers_of
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.stepping import shortest_prompt
from redkey_properties.original.models import bodies
from redkey_properties.original.noise import Yardstick
from redkey_properties.original.tally import Sample, Tally
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.zeros import Zeros
from redkey_spec.claims import determinism, numerics
from redkey_spec.inputs import Floats, Forward, Mask, ModelInputs
from redkey_spec.precision import ALLOWANCE
from redkey_spec.relations import Relation, Same
from redkey_spec.results import Verdict

Models = Callable[[Trial[Model]], tuple[Model, Model]]

_CHUNK, _SINGLES = 3, 3  # tokens after a prompt: at once, and then one at a time


class Pair(ModelCaller):
    """The model, with its original beside it."""

    def __init__(self, trial: Trial[Model], function: str = "forward", of: Models = bodies) -> None:
        subject, original = trial.cached(of)
        super().__init__(trial.for_subject(subject), function)
        self.outer, self.original = trial, ModelCaller(trial.for_subject(original))
        with blaming_the_original():
            width = self.original.profile.width
        require(numerics.same_width(self.profile.width, width, subject.vocab_size))
        is_pooled = subject.IS_POOLED
        self.are_logits = (
            are_class_logits(subject, width) if is_pooled else width == subject.vocab_size
        )
        self.original.budget = self.budget  # so that it counts if either runs out of memory
        # The longest row is costly, and `output.finite` has asked for it already.
        if subject.forward is trial.subject.forward and not trial.cached(_has_zeros):
            self.answers = trial.cached(answers_of)
        self.yardstick, self.tally = trial.cached(_shared, of)

    @property
    def spent(self) -> float:
        """A large original's calls count too."""
        return super().spent + self.original.spent * (not self.small)

    @property
    def may_recall(self) -> bool:
        return self.trial.verdict(determinism.repeats) is Verdict.PASS

    @cached_property
    def choices(self) -> Mask:
        """[D], the outputs that neither model bans."""
        return ~(self.profile.banned | self.original.profile.banned)

    def takes(self, argument: str) -> bool:
        return not self.writer and self.accepts(argument) and self.original.accepts(argument)

    def sample(self, inputs: ModelInputs, starts: list[int] | None = None) -> Sample:
        """With `starts`, the model takes cached steps from those slots.

        It may match the original by any route: a padding fault of the original's own must not
        count against it, and nor must one that it copies faithfully.
        """
        inputs = self.understood_alike(inputs)
        try:
            outputs = self.feed(inputs, starts) if starts else self.run(inputs)
        except Stop:
            with blaming_the_original():  # an input that both refuse is not a valid one
                self._row_by_row(inputs)
            raise

        def by(route: Forward) -> Sample:
            originals = route(inputs)
            return Sample(inputs, originals, outputs, self.gap(originals, outputs))

        samples: list[Sample] = []
        for route in self._routes(inputs, starts or []):
            with suppress(Stop):  # the original need not take all that the subject does
                samples.append(by(route))
                if samples[-1].gaps.max() <= self.bound(inputs):
                    return samples[-1]
        with blaming_the_original():
            samples.append(by(partial(self._row_by_row, tried=samples[-1] if samples else None)))
        return min(samples, key=lambda sample: float(sample.gaps.sum()))

    def tallied(self, inputs: ModelInputs) -> Sample:
        self.tally.add(sample := self.sample(inputs))
        return sample

    def starts(self, inputs: ModelInputs) -> list[int]:
        """The slots at which its cached steps begin."""
        length = len(inputs.slots)
        prompt = max(length - _CHUNK - _SINGLES, shortest_prompt(inputs))
        in_chunks = self.takes_chunks and (self.batched_chunks or len(inputs.ids) == 1)
        if not in_chunks or length - prompt < _CHUNK:
            return list(range(prompt, length))
        return [prompt, *range(max(length - _SINGLES, prompt + 2), length)]

    @property
    def batched_chunks(self) -> bool:
        return getattr(self.subject, "batched_chunks", True)

    @cached_property
    def takes_chunks(self) -> bool:
        """A step that refuses several tokens is `cache.chunks`' concern."""
        try:
            self.feed(self.inputs(self.small_case(3)), [1])
        except Stop as stop:
            return stop.finding.verdict is not Verdict.ERROR
        return True

    def gap(self, one: Floats, other: Floats) -> Floats:
        return self.yardstick.gap(one, other)

    def bound(self, inputs: ModelInputs) -> float:
        farthest = max(len(inputs.slots), inputs.source.shape[1], int(inputs.positions.max()))
        return max(self.yardstick.at_length(farthest).bound, self.accepted_gap)

    def noise(self, case: ModelCase, relation: Relation) -> Noise:
        def local(same: Same, at: Index) -> float:
            inputs, (row, slot) = self.locate(case, same, at)
            turns = range(3 if self.cost(case) < self.budget.share else 1)
            rows = [self.inputs(case.redrawn(turn)).alone(row) for turn in turns]
            return self.yardstick.bound_at(rows, int(inputs.keep[row, :slot].sum()))

        noise = self.yardstick.at_length(max(case.start + case.length, case.source))
        if self.accepted_gap > noise.bound:
            return Noise.usual(
                noise.precision, self.accepted_gap, verb="and its usual loss explain"
            )
        return replace(noise, local=local)

    @property
    def accepted_gap(self) -> float:
        """Once its quality is accepted, only what is far beyond its usual gap is a fault."""
        return ALLOWANCE * self.tally.accepted

    def _routes(self, inputs: ModelInputs, starts: list[int]) -> Iterator[Forward]:
        """The likeliest to agree is first."""
        original = self.original
        padded = not (inputs.keep.all() and inputs.source_keep.all())
        if starts and "step" in original.subject.extras:
            yield partial(original.feed, starts=starts)
        if original.sides if padded else len(inputs.ids) > 1:
            yield original.run

    def _row_by_row(self, inputs: ModelInputs, tried: Sample | None = None) -> Floats:
        """Any model can take this route. Rows that agreed by the one `tried` are not run again."""

        def alone(row: int) -> Floats:
            if tried and tried.gaps[row].max() <= self.bound(inputs):
                return np.asarray(tried.originals[row, inputs.keep[row]])
            return np.asarray(self.original.run(inputs.alone(row))[0])

        rows = [alone(row) for row in range(len(inputs.ids))]
        outputs = np.zeros((*inputs.ids.shape, rows[0].shape[1]), np.float32)
        outputs[inputs.keep] = np.concatenate(rows)
        return outputs

    def understood_alike(self, inputs: ModelInputs) -> ModelInputs:
        """A second segment is there only if both are told of it."""
        extras = (each.subject.extras["forward"] for each in (self, self.original))
        optional = "segments" in inputs.optional
        told = all("segments" in named and (named["segments"] or optional) for named in extras)
        return inputs if told else inputs.in_one_segment()


def _has_zeros(trial: Trial[Model]) -> bool:
    """Other claims may have filled those otherwise."""
    return bool(Zeros.of(trial.subject))


def _shared(trial: Trial[Model], of: Models) -> tuple[Yardstick, Tally]:
    """By all properties that compare these two."""
    subject, original = (ModelCaller(trial.for_subject(model)) for model in trial.cached(of))
    return Yardstick.of(subject, original), Tally()


def inside_of(trial: Trial[Model]) -> Inside:
    """Take it with `trial.cached`."""
    pair = Pair(trial)
    emulation = pair.yardstick.emulation
    return Inside(pair, emulation.returned if emulation else None, pair.precision)


def beside_the_original(function: str = "forward", of: Models = bodies) -> Callable[[Any], Pair]:
    """For `through`."""
    return partial(Pair, function=function, of=of)
