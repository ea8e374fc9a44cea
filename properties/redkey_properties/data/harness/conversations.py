"""Finding the conversations in a batch, and their replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey_properties.batches.batch import AROUND, Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.template import Reply
from redkey_properties.engine.cases import Describer, Index
from redkey_properties.engine.judges.exact import excerpt
from redkey_spec.claims.chat import Conversations, ends_of, latest
from redkey_spec.evidence import Evidence
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask

_LONGEST_PREAMBLE = 32  # tokens
UNMARKED = Reply([UNSCORED], [[UNSCORED]])  # no text has these


def marks_of(facts: Facts) -> Reply | None:
    """How a reply opens and closes: as declared, or by the chat template."""
    template = facts.template
    if facts.reply is None:
        return template or (UNMARKED if facts.scored == "everything" else None)
    opening, *closings = ([int(token) for token in ids] for ids in facts.reply)
    if template and closings[0] in template.closings:  # then its others close a reply too
        closings += [ids for ids in template.closings if ids not in closings]
    return Reply(opening, closings)


@dataclass(frozen=True, eq=False)
class Chats(Describer):
    """One batch's. Each array has one value for each token of `conversations`."""

    batch: Batch
    conversations: Conversations
    text: Ids  # as it is: that of `conversations` has each opening in its usual ids
    slots: Ids  # where each stands among the batch's real tokens
    prompts: Mask  # what belongs to the prompt as well as to the reply

    def in_batch(self, marked: Mask) -> Mask:
        """From its tokens to the batch's real ones, which lack a shifted row's last."""
        return np.isin(np.arange(self.batch.real.sum()), self.slots[marked])

    def place(self, case: Any, relation: Any, at: Index) -> str:
        return self.batch.place(case, relation, (self.slots[at],))

    def show(self, case: Any, relation: Any, at: Index) -> Sequence[Evidence]:
        """What is scored around that token, and what should be."""
        texts, (_, column) = self.conversations, self.batch.slot((self.slots[at],))
        own = latest(texts.firsts) == latest(texts.firsts)[at]
        near = own & (abs(np.arange(len(own)) - at[0]) <= AROUND)
        ids = self.text[near]
        marks = {"expected": texts.scored == relation.holds, "scored": texts.scored}
        if tokenizer := self.batch.facts.tokenizer:
            return [tokenizer.passage(ids, marked[near], name) for name, marked in marks.items()]
        rows = {name: np.where(marked[near], "#", ".") for name, marked in marks.items()}
        before = int(near[: at[0]].sum())
        return [excerpt({"ids": ids} | rows, before, offset=column - before)]


class ChatFinder:
    def __init__(self, facts: Facts, reply: Reply) -> None:
        self._tokenizer, self._reply = facts.tokenizer, reply

    def __call__(self, batch: Batch) -> Chats | None:
        real, record = batch.real, batch.record
        if not real.any():
            return None
        text, scored, firsts = batch.text[real], batch.predicted[real], batch.firsts[real]
        slots = np.arange(len(text))
        if batch.facts.shifts:  # a conversation's last token may be among its labels alone
            ends = np.flatnonzero((batch.lasts & record.scored)[real])
            text = np.insert(text, ends + 1, record.labels[real][ends])
            scored, firsts = np.insert(scored, ends + 1, True), np.insert(firsts, ends + 1, False)
            slots = np.insert(slots, ends + 1, ends)
        opening, closings = self._reply.opening, self._reply.closings
        blank, fused = self._merged(text, opening)
        marked = np.where(blank | fused, opening[-1], text)
        resumed = np.isin(text, self._reply.after_tools)
        if resumed.any() and self._tokenizer:  # unless another tool's output follows
            is_mark = np.isin(text, self._tokenizer.added_ids)
            resumed &= np.roll(scored | ~is_mark, -1)
        texts = Conversations(marked, firsts, opening, closings, fused, resumed, scored)
        return Chats(batch, texts, text, slots, blank | self._preambles(texts, text))

    def _merged(self, text: Ids, opening: list[int]) -> tuple[Mask, Mask]:
        """The white space that ends an opening may share a token with the reply's start.

        Returns where that token is all white space, and where it holds more.
        """
        blank, fused = np.zeros((2, len(text)), bool)
        tokenizer = self._tokenizer
        if tokenizer and len(opening) > 1 and (space := tokenizer.decode(opening[-1:])).isspace():
            others = np.roll(ends_of(opening[:-1], text), 1) & (text != opening[-1])
            for index in np.flatnonzero(others):
                # Alone, a token of SentencePiece loses its space.
                before, both = (tokenizer.decode(text[index - 1 : index + n]) for n in (0, 1))
                if (piece := both[len(before) :]).startswith(space):
                    (blank if piece.isspace() else fused)[index] = True
        return blank, fused

    def _preambles(self, texts: Conversations, text: Ids) -> Mask:
        """The unscored tokens that open a reply, where they are what a prompt ends in."""
        found, tokenizer, scored = np.zeros(len(text), bool), self._tokenizer, texts.scored
        if not (tokenizer and self._reply.preambles):
            return found
        for last in np.flatnonzero(texts.opened & ~np.roll(scored, -1)):
            start, ahead = last + 1 - len(texts.opening), slice(last + 1, last + _LONGEST_PREAMBLE)
            end = last + 1 + int(np.logical_and.accumulate(~scored[ahead]).sum())
            all_but_one, unscored = (tokenizer.decode(text[start:stop]) for stop in (end - 1, end))
            prompts = (tokenizer.decode(texts.opening) + each for each in self._reply.preambles)
            # A token of white space may reach over the prompt's end.
            found[last + 1 : end] = any(
                unscored.rstrip() == prompt.rstrip() and len(all_but_one) < len(prompt)
                for prompt in prompts
            )
        return found
