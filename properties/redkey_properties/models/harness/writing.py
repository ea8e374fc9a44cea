"""Calling `generate`, and asking `forward` what it should have written."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.cases import Index
from redkey_properties.engine.findings import Stop, skipped
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import rms
from redkey_properties.engine.registry import SkipReason, declared
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase, safe_length
from redkey_properties.subjects.models import EncoderDecoder, Model
from redkey_spec.claims import causal, generation
from redkey_spec.claims.generation import Writing
from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.relations import Relation

_NEAR_TIE = 4  # bounds, which are of a whole vector: two single logits may be further off


class WritingCaller(ModelCaller):
    def __init__(self, trial: Trial[Any]) -> None:
        super().__init__(trial, "generate")
        self.eos_id: int | None = trial.subject.eos_id
        if self.profile.width < self.subject.vocab_size:
            raise Stop(skipped("Let `forward` return logits rather than hidden states."))

    def prompts(self, case: ModelCase) -> ModelInputs:
        inputs = self.inputs(case)
        if not isinstance(self.subject, EncoderDecoder):
            return inputs.in_one_segment()
        return inputs.part(slots=[0]).holding(self.subject.start_id, 0)

    def longest_text(self, rows: int = 1) -> int:
        """The text must stay as clear of a known failure as its prompt is.

        Its last token is never fed in. A failure that needs padding or rows is left out as it is.
        """
        failing = (smallest for smallest in self.trial.avoided.values() if smallest.length > 1)
        plain = self.small_case(self.subject.max_length, rows)
        limits = (
            safe_length(x.length) + 1 for x in failing if x.length > 4 or plain.may_trigger(x)
        )
        return min([self.subject.max_length, *limits])

    def count(self, case: ModelCase) -> int:
        """How many ids to ask for."""
        room = self.longest_text(min(case.rows, 2)) - (1 if self.has_source else case.length)
        return min(max(self.rounds(replace(case, length=1, source=0)), 3), room)

    def generate(self, prompts: ModelInputs, count: int) -> list[list[int]]:
        if self.has_source:
            keep = prompts.source_keep
            if not keep.all():  # here `keep` is the source's, so its padding calls for it
                prompts = replace(prompts, optional=(*prompts.optional, "keep"))
            returned = self.call("generate", prompts, prompts.source, count, steps=count, keep=keep)
        else:
            returned = self.call("generate", prompts, prompts.ids, count, steps=count)
        try:
            rows = [frameworks.to_numpy(row) for row in getattr(returned, "sequences", returned)]
        except (TypeError, ValueError):
            rows = None
        require(generation.rows_of_ids(returned, rows, len(prompts.ids)))
        return [row.tolist() for row in rows or ()]

    def write(self, prompts: ModelInputs, count: int) -> Iterator[Writing]:
        """What each row gets."""
        for row, written in enumerate(self.generate(prompts, count)):
            prompt = prompts.alone(row)
            shown = (prompt.source if self.has_source else prompt.ids)[0]
            predict, vocab_size = partial(self.predict, prompt), self.subject.vocab_size
            yield Writing(
                shown, written, count, self.eos_id, self.profile.width, predict, vocab_size
            )

    def predict(self, prompt: ModelInputs, text: list[int]) -> tuple[Floats, Floats]:
        """As `Writing.predict`."""
        ids = np.array([[*prompt.ids[0], *text]], np.int64)
        slots = np.arange(ids.shape[1])[None]
        keep, zeros = np.ones(ids.shape, bool), np.zeros_like(ids)
        whole = replace(
            prompt, ids=ids, keep=keep, positions=slots, segments=zeros, documents=zeros
        )
        first = prompt.ids.shape[1]
        if self.trial.has_failed(causal.no_length):
            so_far = (whole.part(slots=slice(end)) for end in range(first, ids.shape[1] + 1))
            logits = np.stack([self.raw(start)[0, -1] for start in so_far])
        else:
            logits = self.raw(whole)[0, first - 1 :]
        return logits, _NEAR_TIE * self.tolerance.bound * rms(logits[:, ~self.profile.banned])

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        return f"new token {at[-1]}" if len(at) == 1 else super().place(case, relation, at)

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        return super().show(case, relation, at) if isinstance(case, ModelInputs) else ()


def declared_with_start(function: str) -> SkipReason:
    """For `needs`: this function, and the token that an encoder-decoder starts it from."""

    def reason(model: Model) -> str:
        keywords = (function, "start_id") if isinstance(model, EncoderDecoder) else (function,)
        return declared(*keywords)(model)

    return reason
