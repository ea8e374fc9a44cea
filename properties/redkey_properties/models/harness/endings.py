"""Finding prompts that lead a model to its end token."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.writing import WritingCaller
from redkey_spec.inputs import ModelInputs


class Ending(NamedTuple):
    pair: int  # of prompts: one that ends early, and one that outlasts it
    rows: tuple[int, ...]  # which of the two each row holds


class EndingCaller(WritingCaller):
    @property
    def asked(self) -> int:
        return min(self.draws // 4 + 2, self.subject.max_length // 2)

    @cached_property
    def pairs(self) -> list[ModelInputs]:
        """How a text ends is a matter of code, which narrow copies show."""
        return [] if self.budget.is_light else list(filter(None, (self._found(), self._climbed())))

    def _found(self) -> ModelInputs | None:
        """Among random prompts of one length."""
        eos, count, found = self.eos_id, self.asked, None
        for length in (3, 2, 9)[: self.trial.effort(1, 3, 3)]:
            length = min(length, self.subject.max_length - count)
            prompts = self.prompts(self.small_case(length, rows=self.draws // 3))
            if self.has_source and eos is not None and eos != self.subject.pad_id:
                prompts.source[:4, -1] = eos  # a trained model ends its text where its source ends
            texts = self.generate(prompts, count)
            # A batch may be cut short as a whole, so a row that wrote the end token comes first.
            ends = [text.index(eos) if eos in text else len(text) + 0.5 for text in texts]
            if min(ends) < count - 2:
                found = prompts.part([np.argmin(ends), np.argmax(ends)])
                if max(ends) > min(ends):
                    break
        return found

    def _climbed(self) -> ModelInputs | None:
        """A prompt that ends at once, found by mutating the one that comes closest, and another."""
        rng = self.trial.rng
        case = self.small_case(min(4, self.subject.max_length - self.asked), rows=self.draws // 3)
        prompts = self.prompts(case)
        for _ in range(int(2 * self.budget.share / self.cost(case))):
            logits = self.raw(prompts)[:, -1]  # [B,V]
            order = np.argsort(logits.max(axis=1) - logits[:, self.eos_id])
            if logits[order[0]].argmax() == self.eos_id:
                return prompts.part(order[[0, -1]])
            mutations = rng.random((prompts.source if self.has_source else prompts.ids).shape) < 0.4
            mutations[0] = False
            where = (False, mutations) if self.has_source else (mutations, False)
            prompts = self.vary(prompts.part([order[0]] * case.rows), rng, *where)
        return None


class Endings(Cases[Ending]):
    shrinks = 0

    def __init__(self, trial: Trial[Any]) -> None:
        self.trial, self.caller = trial, EndingCaller(trial)

    def planned(self, examples: Sequence[Ending]) -> Iterable[Ending]:
        return (Ending(*each) for each in product(range(len(self.caller.pairs)), [(0,), (0, 1)]))

    def strategy(self) -> st.SearchStrategy[Ending] | None:
        if not self.caller.pairs:
            return None
        rows = st.lists(st.integers(0, 1), min_size=2, max_size=4).map(tuple)
        return st.builds(Ending, st.integers(0, len(self.caller.pairs) - 1), rows)

    def draws(self) -> int:
        return self.trial.effort(1, 3, 30)

    def summary(self, tried: Sequence[Ending], drawn: int) -> Finding:
        if self.caller.budget.is_light:
            return passed("")
        if not tried:
            return inconclusive("No prompt that was tried leads the model to its end token.")
        return passed("A row ended at its end token, alone and in a batch.")
