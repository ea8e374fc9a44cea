"""Conversations: which convention their labels follow, and where they leave it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkey_properties.batches.batch import AROUND, Batch
from redkey_properties.batches.facts import Facts
from redkey_properties.batches.guesses import usual
from redkey_properties.batches.tallies.tally import FEWEST_ROWS, Tally, failure
from redkey_properties.batches.template import Reply
from redkey_properties.data.returned import excerpt
from redkey_properties.engine.findings import (
    Finding,
    errored,
    failed,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_spec.claim import Claim
from redkey_spec.claims import chat
from redkey_spec.claims.chat import Convention, Conversations, ends_of, latest
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask

_RARE = 0.02  # of the replies may lack their end for a reason that the rows do not show
_TAIL = 2  # tokens after a conversation's last reply: a newline, and an EOS
_LONGEST_PREAMBLE = 32  # tokens
_UNMARKED = Reply([UNSCORED], [[UNSCORED]])  # no text has these


@dataclass(frozen=True)
class Chats:
    """One batch's. Each array has one value for each token of `conversations`."""

    conversations: Conversations
    text: Ids  # as it is: that of `conversations` has each opening in its usual ids
    scored: Mask
    slots: Ids  # where each stands among the batch's real tokens
    free: Mask  # what belongs to the prompt as well as to the reply

    @property
    def starts(self) -> Ids:
        return np.flatnonzero(self.conversations.firsts)

    @property
    def lengths(self) -> Ids:
        return np.diff(self.starts, append=len(self.scored))

    def sums(self, marked: Mask) -> Ids:
        """For each conversation."""
        return np.add.reduceat(marked, self.starts, dtype=np.int64)

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """From each conversation to its tokens."""
        return np.repeat(values, self.lengths)


def _place_in_reply(texts: Conversations) -> Ids:
    """From 1, and 0 outside the replies."""
    return np.arange(len(texts.text)) - latest(~texts.in_reply)


@dataclass
class Fit:
    """Of one convention."""

    conversations: int = 0  # that break it
    tokens: int = 0
    first: Finding | None = None


def _marks(facts: Facts) -> Reply | None:
    templates = facts.template
    if facts.reply is None:
        return templates or (_UNMARKED if facts.scored == "everything" else None)
    opening, *closings = ([int(token) for token in ids] for ids in facts.reply)
    if templates and closings[0] in templates.closings:  # then its others close a reply too
        closings += [ids for ids in templates.closings if ids not in closings]
    return Reply(opening, closings)


class ChatTally(Tally):
    CLAIMS = (chat.replies,)

    def __init__(self, facts: Facts, head: list[Batch]) -> None:
        super().__init__(facts, head)
        self.reply = _marks(facts)
        self.conversations = self.replies = self.closed = self.unscored = 0
        self.unended = 0  # replies without an end of turn, though they were not cut short
        self.first_unended: Finding | None = None
        self.has_chat_tokens = False
        self.several_replies = False  # whether a conversation with labels had more than one
        first = [chats for batch in head if (chats := self._chats(batch))]
        texts = [each.conversations for each in first]
        self.first_token = usual([each.text[each.firsts] for each in texts], least=1)
        self.longest = max((int(chats.lengths.max()) for chats in first), default=0)
        self.longest_reply = max((int(_place_in_reply(each).max()) for each in texts), default=0)
        # Windows that were cut from joined conversations do not show where one ends.
        self.joined = self.first_token is None and not any(batch.edges.any() for batch in head)
        opening = self.reply.opening if self.reply else []
        newlines = dict.fromkeys([None, self._newline(texts)])
        options = product((False, True), range(len(opening) + 1), newlines)
        conventions = [Convention(False, *option) for option in options]
        self.fits = {each: Fit() for each in [*conventions, Convention(everything=True)]}

    def _newline(self, texts: list[Conversations]) -> int | None:
        """What usually follows a reply, unless that opens the next turn."""
        token = usual([each.text[each.after_reply] for each in texts], 0.5, least=1)
        tokenizer = self.facts.tokenizer
        if token is None or token in (texts[0].opening[0], self.first_token):
            return None
        return None if tokenizer and tokenizer.decode([token]).strip() else token

    def _chats(self, batch: Batch) -> Chats | None:
        real, record = batch.real, batch.record
        if not self.reply or not record.aligned or not real.any():
            return None
        text, scored, firsts = batch.text[real], batch.predicted[real], batch.firsts[real]
        slots = np.arange(len(text))
        if self.facts.shifts:  # a conversation's last token may be among its labels alone
            ends = np.flatnonzero((batch.lasts & record.scored)[real])
            text = np.insert(text, ends + 1, record.labels[real][ends])
            scored, firsts = np.insert(scored, ends + 1, True), np.insert(firsts, ends + 1, False)
            slots = np.insert(slots, ends + 1, ends)
        opening, closings = self.reply.opening, self.reply.closings
        blank, fused = self._merged(text, opening)
        marked = np.where(blank | fused, opening[-1], text)
        resumed = np.isin(text, self.reply.after_tools)
        if resumed.any() and self.facts.tokenizer:  # unless another tool's output follows
            is_mark = np.isin(text, self.facts.tokenizer.added_ids)
            resumed &= np.roll(scored | ~is_mark, -1)
        texts = Conversations(marked, firsts, opening, closings, fused, resumed)
        return Chats(texts, text, scored, slots, blank | self._preambles(texts, text, scored))

    def _merged(self, text: Ids, opening: list[int]) -> tuple[Mask, Mask]:
        """The white space that ends an opening may share a token with the reply's start.

        Returns where that token is all white space, and where it holds more.
        """
        blank, fused = np.zeros((2, len(text)), bool)
        tokenizer = self.facts.tokenizer
        if tokenizer and len(opening) > 1 and (space := tokenizer.decode(opening[-1:])).isspace():
            others = np.roll(ends_of(opening[:-1], text), 1) & (text != opening[-1])
            for index in np.flatnonzero(others):
                # Alone, a token of SentencePiece loses its space.
                before, both = (tokenizer.decode(text[index - 1 : index + n]) for n in (0, 1))
                if (piece := both[len(before) :]).startswith(space):
                    (blank if piece.isspace() else fused)[index] = True
        return blank, fused

    def _preambles(self, texts: Conversations, text: Ids, scored: Mask) -> Mask:
        """The unscored tokens that open a reply, where they are what a prompt ends in."""
        found, tokenizer = np.zeros(len(text), bool), self.facts.tokenizer
        if not (tokenizer and self.reply and self.reply.preambles):
            return found
        for last in np.flatnonzero(texts.opened & ~np.roll(scored, -1)):
            start, ahead = last + 1 - len(texts.opening), slice(last + 1, last + _LONGEST_PREAMBLE)
            end = last + 1 + int(np.logical_and.accumulate(~scored[ahead]).sum())
            all_but_one, unscored = (tokenizer.decode(text[start:stop]) for stop in (end - 1, end))
            prompts = (tokenizer.decode(texts.opening) + each for each in self.reply.preambles)
            # A token of white space may reach over the prompt's end.
            found[last + 1 : end] = any(
                unscored.rstrip() == prompt.rstrip() and len(all_but_one) < len(prompt)
                for prompt in prompts
            )
        return found

    def inspect(self, batch: Batch) -> None:
        self.unscored += int((batch.real & ~batch.predicted & ~batch.firsts).sum())
        if tokenizer := self.facts.tokenizer:
            self.has_chat_tokens |= bool(np.isin(batch.text, tokenizer.chat_tokens).any())
        if not (chats := self._chats(batch)):
            return
        texts = chats.conversations
        self.conversations += len(chats.starts)
        self.replies += int(texts.opened.sum())
        self.closed += int((texts.in_reply & texts.closed).sum())
        labelled = chats.sums(chats.scored & ~texts.firsts) > 0
        self.several_replies |= bool((labelled & (chats.sums(texts.turn_firsts) > 1)).any())

        to_end = chats.spread(np.r_[chats.starts[1:], len(texts.text)]) - np.arange(len(texts.text))
        free = chats.free | self._before_any_turn(chats)
        since_reply = np.arange(len(to_end)) - latest(texts.in_reply)
        free |= (
            (to_end == 1)
            & (texts.text == self.facts.eos_id)
            & (since_reply > 0)
            & (since_reply <= _TAIL)
        )
        finished = chats.sums(texts.in_reply & texts.closed & (to_end <= _TAIL + 1)) > 0
        cut_short = ~finished | (to_end[chats.starts] >= self.longest)
        lost_its_last = chats.spread(cut_short & ~labelled)
        unfinished_opening = (to_end < len(texts.opening)) & ~texts.in_reply
        self._inspect_ends(batch, chats, to_end == 1)
        turns = np.cumsum(texts.firsts | texts.turn_firsts)
        unscored_turn = np.bincount(turns, chats.scored & ~texts.firsts)[turns] == 0
        for convention, fit in self.fits.items():
            told = convention._replace(last_reply=False) if self.joined else convention
            wrong = ~(chat.replies(texts, chats.scored, told) | free)
            if convention.last_reply:
                wrong &= ~(unscored_turn if self.joined else lost_its_last)
            if convention.everything and batch.record.keep is None:  # the first pad may be EOS
                wrong &= ~((to_end == 1) & (texts.text == self.facts.pad_id))
            if convention.opening > 1:
                wrong &= ~unfinished_opening
            if tokens := int(np.count_nonzero(wrong)):
                fit.tokens += tokens
                fit.conversations += int(np.logical_or.reduceat(wrong, chats.starts).sum())
                fit.first = fit.first or self._failure(batch, chats, wrong)

    def _inspect_ends(self, batch: Batch, chats: Chats, lasts: Mask) -> None:
        """A limit on a conversation, a reply or a row may have cut one short."""
        texts, real = chats.conversations, batch.real
        lengths = np.arange(len(lasts)) - latest(texts.firsts) + 1
        fills_its_row = (np.nonzero(real)[1] == real.shape[1] - 1)[chats.slots]
        cut = (lengths >= self.longest) | (_place_in_reply(texts) >= self.longest_reply - 1)
        unended = lasts & texts.in_reply & ~texts.closed & ~(cut | fills_its_row)
        self.unended += int(unended.sum())
        if unended.any() and not self.first_unended:
            holds = ~np.isin(np.arange(real.sum()), chats.slots[unended])
            self.first_unended = failure(batch, holds, "a reply ends without its end of turn")

    def _before_any_turn(self, chats: Chats) -> Mask:
        """A row that was cut from a longer text may begin within a reply, or within its opening."""
        texts = chats.conversations
        fragment = chats.spread(texts.text[chats.starts] != self.first_token)
        start = latest(texts.firsts)
        unopened = latest(texts.before_reply > 0) < start
        unclosed = latest(np.roll(texts.closed, 2)) < start + 2  # with the newline after it
        closes_first = chats.spread(chats.sums(texts.closed & unopened) > 0)
        no_turn = chats.spread(chats.sums(texts.opened) == 0)
        return np.asarray(fragment & unopened & unclosed & (closes_first | no_turn))

    def _failure(self, batch: Batch, chats: Chats, wrong: Mask) -> Finding:
        texts, index = chats.conversations, int(wrong.argmax())
        if chats.scored[index]:
            complaint = "a token outside the replies is scored"
        elif not texts.in_reply[index]:
            complaint = "a token that other conversations score is not scored"
        else:
            complaint = (
                f"a reply's {'end of turn' if texts.closed[index] else 'token'} is not scored"
            )
        row, column = batch.slot_of(int(chats.slots[index]))
        own = latest(texts.firsts) == latest(texts.firsts)[index]
        near = own & (abs(np.arange(len(own)) - index) <= AROUND)
        ids, marks = chats.text[near], {"expected": chats.scored ^ wrong, "scored": chats.scored}
        message = f"At position {column} of {batch.place(row)}, {complaint}."
        if tokenizer := self.facts.tokenizer:
            return failed(message, *(tokenizer.passage(ids, m[near], n) for n, m in marks.items()))
        rows = {name: np.where(marked[near], "#", ".") for name, marked in marks.items()}
        before = int(near[:index].sum())
        return failed(message, excerpt({"ids": ids} | rows, before, offset=column - before))

    def untried(self, claim: Claim) -> str:
        if self.facts.tokenizer is None:
            return "If these are chats, declare `tokenizer=`, or `reply=`."
        if self.facts.tokenizer.has_template:
            return "The chat template does not show how a reply opens and closes. Declare `reply=`."
        return "The tokenizer has no chat template. If these are chats, declare `reply=`."

    def finding(self, claim: Claim) -> Finding:
        if not self.reply and self.has_chat_tokens and self.unscored:
            return errored(f"The rows are chats with a mask. {self.untried(claim)}")
        declared = self.facts.scored
        if not self.reply and declared:
            return errored(f'scored="{declared}" needs the replies\' marks. {self.untried(claim)}')
        if not self.reply:
            return skipped(self.untried(claim))
        if not self.replies and declared != "everything":
            return self._without_replies(self.reply.opening)
        convention = self._nearest(declared)
        fit, count = self.fits[convention], f"{self.conversations:,} conversations"
        if fit.first:
            note = f"{fit.conversations:,} of {count} have such a token, {fit.tokens:,} in all."
            if not self.fits[other := self._nearest(None)].first:
                note += f' They fit scored="{other.scored}", but "{declared}" is declared.'
            return fit.first.plus(note=note)
        if self.replies >= FEWEST_ROWS and self.closed < self.replies / 2:
            ends = " or ".join(map(self._shown, self.reply.closings))
            return failed(
                f"Only {self.closed:,} of {self.replies:,} replies have their end of turn, "
                f"{ends}. It is missing or not scored, or they are cut short."
            )
        if self.first_unended and self.unended > max(_RARE * self.replies, 2):
            note = f"{self.unended:,} of {self.replies:,} do, and are too short to have been cut."
            return self.first_unended.plus(note=note)
        if convention.last_reply and self.joined:
            return inconclusive(
                "Each reply is scored whole or not at all. The rows don't show where a "
                "conversation ends, and so whether the scored replies are the last ones."
            )
        held = f"Held on {self.replies:,} replies in {count}." if self.replies else self.held_on
        if self.closed < self.replies:
            held += f" {self.replies - self.closed:,} of them stop before their end of turn."
        departures = zip(chat.replies.variants, convention, Convention(), strict=True)
        names = [name for name, value, plain in departures if value != plain and name != declared]
        others = "".join(f" {chat.replies.variants[name]}" for name in names[1:])
        return variant(names[0], held + others) if names else passed(held)

    def _nearest(self, scored: str | None) -> Convention:
        fits = {c: fit for c, fit in self.fits.items() if c.scored == scored or not scored}
        if not scored:
            fits = {c: fit for c, fit in fits.items() if self.several_replies or not c.last_reply}
            if (
                fits[everything := Convention(everything=True)].conversations
                > self.conversations / 2
            ):
                del fits[everything]  # or it would be the nearest to any mask that scores too much
        return min(fits, key=lambda each: (fits[each].conversations, fits[each].tokens))

    def _shown(self, ids: Sequence[int]) -> str:
        tokenizer = self.facts.tokenizer
        return repr(tokenizer.decode(list(ids)) if tokenizer else list(ids))

    def _without_replies(self, opening: Sequence[int]) -> Finding:
        missing = f"No row holds a reply's opening, {self._shown(opening)}."
        if self.facts.reply or self.facts.scored:
            return failed(missing, notes=["Its ids may differ in context: take them from a row."])
        if self.has_chat_tokens:
            note = (
                "Yet they hold the template's tokens. If their roles are others, declare `reply=`."
            )
            return failed(missing, notes=[note])
        if not self.unscored:
            return skipped(f"{missing} All is scored, as in plain text.")
        return inconclusive(f"{missing} If the rows use another template, declare `reply=`.")
