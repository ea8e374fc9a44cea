"""Of conversations: which convention their labels follow, and where they leave it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.batches.guesses import usual
from redkey_properties.data.harness.conversations import ChatFinder, Chats, marks_of
from redkey_properties.data.harness.pipeline import Pipeline
from redkey_properties.data.harness.totals import Totals
from redkey_properties.engine.cases import Describer, Index
from redkey_properties.engine.findings import (
    Finding,
    Stop,
    errored,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_spec.claims import chat
from redkey_spec.claims.chat import Convention, Conversations, Leeway, Usual
from redkey_spec.evidence import Evidence


@dataclass
class Misfits:
    """What departs from one convention."""

    conversations: int = 0
    tokens: int = 0
    first: tuple[Chats, Leeway] | None = None


class ChatCounts(Totals, Describer):
    def __init__(self, source: Pipeline) -> None:
        super().__init__(source)
        self.reply = marks_of(self.facts)
        self._find = ChatFinder(self.facts, self.reply) if self.reply else lambda batch: None
        self.conversations = self.replies = self.closed = self.unended = self._unscored = 0
        self.has_chat_tokens = False
        self._several_replies = False  # whether a conversation with labels had more than one
        texts = [chats.conversations for chats in map(self._find, source.sample) if chats]
        first_token = usual([each.text[each.firsts] for each in texts], least=1)
        self._usual = Usual(
            first_token,
            longest=max((int(each.lengths.max()) for each in texts), default=0),
            longest_reply=max((int(each.place_in_reply.max()) for each in texts), default=0),
            joined=first_token is None and not any(batch.edges.any() for batch in source.sample),
        )
        openings = range(len(self.reply.opening) + 1 if self.reply else 0)
        options = product((False, True), openings, dict.fromkeys([None, self._newline(texts)]))
        conventions = [*(Convention(False, *option) for option in options), Convention(True)]
        self.misfits = {convention: Misfits() for convention in conventions}

    def _newline(self, texts: list[Conversations]) -> int | None:
        """What usually follows a reply, unless that opens the next turn."""
        token = usual([each.text[each.after_reply] for each in texts], 0.5, least=1)
        tokenizer = self.facts.tokenizer
        if token is None or token in (texts[0].opening[0], self._usual.first_token):
            return None
        return None if tokenizer and tokenizer.decode([token]).strip() else token

    def add(self, batch: Batch) -> None:
        facts, real = self.facts, batch.real
        self._unscored += int((real & ~batch.predicted & ~batch.firsts).sum())
        if facts.tokenizer:
            self.has_chat_tokens |= bool(np.isin(batch.text, facts.tokenizer.chat_tokens).any())
        if not (chats := self._find(batch)):
            return
        texts = chats.conversations
        self.conversations += len(texts.starts)
        self.replies += int(texts.opened.sum())
        self.closed += int((texts.in_reply & texts.closed).sum())
        self._several_replies |= bool((texts.labelled & (texts.sums(texts.turn_firsts) > 1)).any())

        fills_its_row = (np.nonzero(real)[1] == real.shape[1] - 1)[chats.slots]
        if (unended := chat.unended(texts, self._usual, fills_its_row)).any():
            self.unended += int(unended.sum())
            self.keep_first(batch, chats.in_batch(unended))
        pad_id = facts.pad_id if batch.record.keep is None else None
        leeway = Leeway(texts, self._usual, chats.prompts, facts.eos_id, pad_id)
        for convention, misfits in self.misfits.items():
            wrong = np.logical_not(chat.replies(texts, convention, leeway).holds)
            if tokens := int(np.count_nonzero(wrong)):
                misfits.tokens += tokens
                misfits.conversations += int(np.logical_or.reduceat(wrong, texts.starts).sum())
                misfits.first = misfits.first or (chats, leeway)

    def _nearest(self, scored: str | None) -> Convention:
        misfits, everything = self.misfits, Convention(everything=True)
        conventions = [each for each in misfits if each.scored == scored or not scored]
        if not scored:
            conventions = [c for c in conventions if self._several_replies or not c.last_reply]
            if misfits[everything].conversations > self.conversations / 2:
                conventions.remove(everything)  # or any mask that scores too much would be nearest
        return min(conventions, key=lambda c: (misfits[c].conversations, misfits[c].tokens))

    @cached_property
    def convention(self) -> Convention:
        """The nearest to the labels, of those that the declaration allows."""
        return self._nearest(self.facts.scored)

    def marks(self) -> tuple[str, str]:
        """A reply's opening and its closings, in words. It ends the case if they are not known."""
        tokenizer, declared = self.facts.tokenizer, self.facts.scored
        if self.reply:
            marks = self.reply.opening, *self.reply.closings
            words = [repr(tokenizer.decode(ids) if tokenizer else ids) for ids in marks]
            return words[0], " or ".join(words[1:])
        if tokenizer is None:
            advice = "If these are chats, declare `tokenizer=`, or `reply=`."
        elif tokenizer.has_template:
            advice = (
                "The chat template does not show how a reply opens and closes. Declare `reply=`."
            )
        else:
            advice = "The tokenizer has no chat template. If these are chats, declare `reply=`."
        if self.has_chat_tokens and self._unscored:
            raise Stop(errored(f"The rows are chats with a mask. {advice}"))
        if declared:
            raise Stop(errored(f'scored="{declared}" needs the replies\' marks. {advice}'))
        raise Stop(skipped(advice))

    def without_replies(self, opening: str) -> Finding:
        missing = f"No row holds a reply's opening, {opening}."
        if not self._unscored:
            return skipped(f"{missing} All is scored, as in plain text.")
        return inconclusive(f"{missing} If the rows use another template, declare `reply=`.")

    def summary(self) -> Finding:
        if not self.reply:
            return passed("")
        convention, declared = self.convention, self.facts.scored
        if convention.last_reply and self._usual.joined:
            return inconclusive(
                "Each reply is scored whole or not at all. The rows don't show where a "
                "conversation ends, and so whether the scored replies are the last ones."
            )
        held = f"Held on {self.replies:,} replies in {self.conversations:,} conversations."
        held = held if self.replies else self.source.held_on
        if self.closed < self.replies:
            held += f" {self.replies - self.closed:,} of them stop before their end of turn."
        departures = zip(chat.replies.variants, convention, Convention(), strict=True)
        names = [name for name, value, plain in departures if value != plain and name != declared]
        others = "".join(f" {chat.replies.variants[name]}" for name in names[1:])
        return variant(names[0], held + others) if names else passed(held)

    def place(self, case: Any, relation: Any, at: Index) -> str:
        first = self.misfits[self.convention].first
        return first[0].place(case, relation, at) if first else ""

    def show(self, case: Any, relation: Any, at: Index) -> Sequence[Evidence]:
        first = self.misfits[self.convention].first
        return first[0].show(case, relation, at) if first and at else ()

    def explained(self, failure: Finding) -> Finding:
        if not any(failure.at):  # it is not about one token
            return super().explained(failure)
        misfits = self.misfits[self.convention]
        note = (
            f"{misfits.conversations:,} of {self.conversations:,} conversations have such a token, "
            f"{misfits.tokens:,} in all."
        )
        if not self.misfits[other := self._nearest(None)].first:
            note += f' They fit scored="{other.scored}", but "{self.facts.scored}" is declared.'
        return failure.plus(note=note)
