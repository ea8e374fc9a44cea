"""Finding the pairs in a preference batch."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from redkey_properties.batches.batch import AROUND, Batch
from redkey_properties.batches.guesses import padding_in_runs
from redkey_properties.data.harness.conversations import UNMARKED, ChatFinder, Chats, marks_of
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.engine.judges.exact import excerpt
from redkey_spec.claims import preference
from redkey_spec.claims.preference import Pairs
from redkey_spec.evidence import Evidence
from redkey_spec.relations import Exact, all_hold


def is_paired(batch: Batch) -> bool:
    return bool(batch.record.aligned and batch.real.any() and batch.firsts.sum() % 2 == 0)


class PairFinder:
    def __init__(self, source: Pipeline) -> None:
        self.facts = facts = source.facts
        self.marks = marks_of(facts) or UNMARKED
        # Each claim asks in turn.
        self._chats = lru_cache(1)(ChatFinder(facts, self.marks))
        self.pairs = lru_cache(1)(self._pairs)
        self.batches = [batch for batch in source.sample if is_paired(batch)]
        lengths = (self.chats(batch).conversations.lengths.max() for batch in self.batches)
        self._longest = int(max(lengths, default=0))
        self.sample = [self.pairs(batch) for batch in self.batches]
        # An attention mask that hides nothing does not tell the pad.
        in_runs = padding_in_runs([text for pairs in self.sample for text in pairs.texts])
        self.pad_id = in_runs if facts.pad_id is None else facts.pad_id

    def chats(self, batch: Batch) -> Chats:
        chats = self._chats(batch)
        assert chats is not None
        return chats

    def _pairs(self, batch: Batch) -> Pairs:
        chats = self.chats(batch)
        longest = max(self._longest, int(chats.conversations.lengths.max()))
        return Pairs(chats.conversations, chats.text, chats.prompts, self.facts.eos_id, longest)

    def placed(self, batch: Batch, exact: Exact) -> Exact:
        if all_hold(exact):
            return exact
        return Exact(~self.chats(batch).in_batch(np.logical_not(exact.holds)), exact.complaint)

    def scoring(self, batch: Batch) -> Iterator[Exact]:
        shifts = bool(self.facts.shifts)
        yield from preference.of_the_text(
            batch.inputs, batch.labels, batch.real, batch.lasts, shifts, self.pad_id
        )
        yield from (self.placed(batch, each) for each in preference.scored(self.pairs(batch)))

    def both_sides(self, pairs: Pairs, pair: int) -> list[Evidence]:
        """Its two rows, around where they part."""
        rows = {"chosen": pair, "rejected": pair + len(pairs)}
        texts, parting = {name: pairs.texts[row] for name, row in rows.items()}, pairs.shared[pair]
        if not (tokenizer := self.facts.tokenizer):
            return [excerpt(texts, min(parting, max(map(len, texts.values())) - 1))]
        near = slice(max(parting - AROUND, 0), parting + AROUND)
        scored = np.split(pairs.rows.scored, pairs.rows.starts[1:])
        return [
            tokenizer.passage(texts[name][near], scored[row][near], name)
            for name, row in rows.items()
        ]
