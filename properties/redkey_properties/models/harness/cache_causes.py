"""Why `step` differs from `forward`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_spec.inputs import Floats, Ids, ModelInputs


@dataclass
class Steps:
    """A text on which the two differ."""

    model: ModelCaller
    text: ModelInputs
    starts: list[int]

    @cached_property
    def outputs(self) -> Floats:
        return self.model.feed(self.text, self.starts)

    @cached_property
    def longer(self) -> "Steps":
        """Another text, one token at a time. After one cached token, too much looks alike."""
        text = replace(self.model.inputs(self.model.small_case(5)), optional=self.text.optional)
        return Steps(self.model, text, text.slots[1:].tolist())

    def are_as_if_told(self, mistake: Callable[[Ids], Ids]) -> bool:
        """Whether `forward` gives the same if the tokens after the prompt get wrong positions."""
        right, new = self.text.positions, self.text.slots >= self.starts[0]
        wrong = np.where(new, mistake(right), right).clip(0, self.model.subject.max_length - 1)
        return self.model.agree(self.outputs, self.model.run(self.text.at(wrong)))


def _is_unread(steps: Steps, _: Any) -> bool:
    model, last = steps.model, steps.text.part(slots=slice(steps.starts[-1], None))
    alone = replace(last, positions=last.positions * 0)  # which is no target if the start is fixed
    return not model.first_free and model.agree(
        steps.outputs[:, steps.starts[-1] :], model.run(alone)
    )


def _told(mistake: Callable[[Ids], Ids]) -> Callable[[Steps, Any], bool]:
    return lambda steps, _: (
        steps.model.accepts("positions")
        and all(each.are_as_if_told(mistake) for each in (steps, steps.longer))
    )


def _restarts(steps: Steps, _: Any) -> bool:
    """With absolute positions, only they can tell the copies of a repeated token apart."""
    model, text = steps.model, steps.longer.text
    if _told(lambda right: right * 0)(steps, None):
        return True
    repeated = text.holding(text.ids[0, 0], slice(None))
    full, singly = model.run(repeated)[0], model.feed(repeated, steps.longer.starts)[0]
    return model.agree(singly[-1], singly[0]) and not model.agree(full[-1], full[0])


def _reads_ahead(steps: Steps, _: Any) -> bool:
    model, slots = steps.model, steps.text.slots
    other_end = model.vary(steps.text, model.generator(Stream.CAUSE), ids=slots == slots[-1])
    return not model.agree(steps.outputs[:, :-1], model.feed(other_end, steps.starts)[:, :-1])


STEPS = (
    Cause("cache.unread", "the cache is not read; a step equals its token alone", _is_unread),
    Cause("cache.position_low", "a new token's position is one too low", _told(lambda p: p - 1)),
    Cause("cache.position_high", "a new token's position is one too high", _told(lambda p: p + 1)),
    Cause("cache.positions_restart", "positions restart in the cache", _restarts),
)
CHUNKS = (
    Cause("cache.chunk_leaks", "within a chunk, an output depends on a later token", _reads_ahead),
)


def of_steps(
    starts_of: Callable[[ModelCaller, ModelCase], list[int]], causes: tuple[Cause, ...]
) -> Callable[[ModelCaller, ModelCase, Finding], Finding]:
    """For `if_broken`."""

    def explain(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
        case = case.redrawn(0)  # the plainest tokens may fit several causes
        steps = Steps(model, model.inputs(case), starts_of(model, case))
        first = slice(steps.starts[0] if steps.starts else None)
        prompt = model.run(steps.text)[:, first]
        if not steps.starts or not model.agree(prompt, steps.outputs[:, first]):
            return failure.plus(note="Already the first chunk differs, before anything is cached.")
        holds = "Holds one token at a time." if causes is CHUNKS else ""
        return diagnose(failure.plus(note=holds), causes, steps)

    return explain
