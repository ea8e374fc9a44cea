"""Fine-tuning on conversations: the model learns the replies, and not what they answer.

A reply is what follows the opening ids, up to and including the closing ones. A template may
have several closings, such as one for a tool call and one for a conversation's last reply.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact
from redkey_spec.tokens import FEWEST_ROWS

_RARE = 0.02  # of the replies may lack their end for a reason that the rows do not show
_TAIL = 2  # tokens after a conversation's last reply: a newline, and an EOS


def ends_of(ids: Sequence[int], text: Ids) -> Mask:
    """The last token of each place where the text has these ids."""
    found = np.arange(len(text)) >= len(ids) - 1
    for back, token in enumerate(reversed(ids)):
        found &= np.roll(text == token, back)
    return found


def latest(marked: Mask) -> Ids:
    """For each token, the index of the last marked one up to it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


@dataclass(frozen=True, eq=False)
class Conversations:
    """All in a line: every array is [tokens]."""

    text: Ids
    firsts: Mask  # where each conversation begins
    opening: Sequence[int]
    closings: Sequence[Sequence[int]]
    fused: Mask  # an opening's last token, where it holds the reply's first characters too
    resumed: Mask  # the last token of a tool's output, where a reply follows with no opening
    scored: Mask

    @cached_property
    def starts(self) -> Ids:
        return np.flatnonzero(self.firsts)

    @cached_property
    def lengths(self) -> Ids:
        return np.diff(self.starts, append=len(self.text))

    def sums(self, marked: Mask) -> Ids:
        """For each conversation."""
        return np.add.reduceat(marked, self.starts, dtype=np.int64)

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """From each conversation to its tokens."""
        return np.repeat(values, self.lengths)

    @cached_property
    def to_end(self) -> Ids:
        """1 at a conversation's last token, 2 at the one before, and so on."""
        return np.asarray(self.spread(self.starts + self.lengths) - np.arange(len(self.text)))

    @cached_property
    def labelled(self) -> Mask:
        """For each conversation: whether any of it is scored."""
        return self.sums(self.scored & ~self.firsts) > 0

    @cached_property
    def opened(self) -> Mask:
        length_so_far = np.arange(len(self.text)) - latest(self.firsts) + 1
        return ends_of(self.opening, self.text) & (length_so_far >= len(self.opening))

    @cached_property
    def closed(self) -> Mask:
        return np.asarray(np.any([ends_of(ids, self.text) for ids in self.closings], axis=0))

    @cached_property
    def in_reply(self) -> Mask:
        ended = self.firsts | np.roll(self.closed, 1)
        begun = np.roll(self.opened | self.resumed, 1)
        return np.asarray((latest(begun) > latest(ended)) | self.fused)

    @cached_property
    def place_in_reply(self) -> Ids:
        """From 1, and 0 outside the replies."""
        return np.arange(len(self.text)) - latest(~self.in_reply)

    @cached_property
    def after_reply(self) -> Mask:
        """The token just after each."""
        return np.roll(self.in_reply & self.closed, 1) & ~self.firsts

    @cached_property
    def before_reply(self) -> Ids:
        """1 at an opening's last token, 2 at the one before, and so on. 0 outside the openings."""
        places = np.zeros_like(self.text)
        for back in range(len(self.opening)):
            places[np.flatnonzero(self.opened) - back] = back + 1
        return places

    @cached_property
    def reopening(self) -> Mask:
        """The openings that follow a reply at once: the model goes on, as after its reasoning."""
        return (self.before_reply > 0) & self.after_reply[latest(self._opening_firsts)]

    @cached_property
    def turn_firsts(self) -> Mask:
        return (self._opening_firsts & ~self.reopening) | self.resumed

    @cached_property
    def _opening_firsts(self) -> Mask:
        return np.asarray(self.before_reply == len(self.opening))

    @cached_property
    def in_last_turn(self) -> Mask:
        """From each conversation's last opening on."""
        begun = np.cumsum(self.turn_firsts)
        lasts = np.roll(self.firsts, -1)
        return np.asarray(begun == begun[lasts][np.cumsum(self.firsts) - 1])


class Convention(NamedTuple):
    """What is scored. The defaults are the claim's own, and the others its variants."""

    everything: bool = False
    last_reply: bool = False
    opening: int = 0  # how many of its last tokens
    newline: int | None = None  # this token, where it follows a reply

    @property
    def scored(self) -> str:
        """As `Batches` names it."""
        return "everything" if self.everything else "last_reply" if self.last_reply else "replies"


class Usual(NamedTuple):
    """What the first batches show of all."""

    first_token: int | None  # of a conversation
    longest: int  # a conversation of so many tokens may have been cut short
    longest_reply: int  # and so may a reply
    joined: bool  # whether the rows are windows, which do not show where a conversation ends


@dataclass(frozen=True, eq=False)
class Leeway:
    """The tokens that may be scored or not, since the rows don't show which is right."""

    chats: Conversations
    usual: Usual
    prompts: Mask  # what belongs to the prompt as well as to the reply, such as "<think>\n"
    eos_id: int | None
    pad_id: int | None  # unless an attention mask tells it from EOS

    def under(self, convention: Convention) -> Mask:
        chats, free = self.chats, self._always
        if convention.last_reply:
            free = free | self._maybe_not_last
        if convention.everything:  # the first pad may be EOS
            free = free | ((chats.to_end == 1) & (chats.text == self.pad_id))
        if convention.opening > 1:  # a conversation may be cut off within an opening
            free = free | ((chats.to_end < len(chats.opening)) & ~chats.in_reply)
        return free

    @cached_property
    def _always(self) -> Mask:
        """Nothing predicts a first token, the template may go on with a turn in place of the model,
        and an EOS may follow the last reply.
        """
        chats = self.chats
        since_reply = np.arange(len(chats.text)) - latest(chats.in_reply)
        final_eos = (chats.to_end == 1) & (chats.text == self.eos_id)
        final_eos &= (since_reply > 0) & (since_reply <= _TAIL)
        goes_on = chats.reopening & ~chats.fused
        return np.asarray(self.prompts | chats.firsts | goes_on | final_eos | self._before_any_turn)

    @cached_property
    def _before_any_turn(self) -> Mask:
        """A row that was cut from a longer text may begin within a reply, or within its opening."""
        chats, start = self.chats, latest(self.chats.firsts)
        fragment = chats.spread(chats.text[chats.starts] != self.usual.first_token)
        unopened = latest(chats.before_reply > 0) < start
        unclosed = latest(np.roll(chats.closed, 2)) < start + 2  # with the newline after it
        closes_first = chats.spread(chats.sums(chats.closed & unopened) > 0)
        no_turn = chats.spread(chats.sums(chats.opened) == 0)
        return np.asarray(fragment & unopened & unclosed & (closes_first | no_turn))

    @cached_property
    def _maybe_not_last(self) -> Mask:
        """What has no label at all, where the last reply may have been cut off."""
        chats = self.chats
        if self.usual.joined:
            turns = np.cumsum(chats.firsts | chats.turn_firsts)
            return np.asarray(np.bincount(turns, chats.scored & ~chats.firsts)[turns] == 0)
        finished = chats.sums(chats.in_reply & chats.closed & (chats.to_end <= _TAIL + 1)) > 0
        cut_short = ~finished | (chats.lengths >= self.usual.longest)
        return chats.spread(cut_short & ~chats.labelled)


def unended(chats: Conversations, usual: Usual, fills_its_row: Mask) -> Mask:
    """Where a reply stops without its end of turn, though no limit can have cut it short."""
    cut = fills_its_row | (chats.spread(chats.lengths) >= usual.longest)
    cut |= chats.place_in_reply >= usual.longest_reply - 1
    return np.asarray((chats.to_end == 1) & chats.in_reply & ~chats.closed & ~cut)


_AS_DECLARED = {
    "last_reply": {"the replies are scored, with their": "the last reply is scored, with its"},
    "everything": {
        "Exactly the replies are scored, with their end of turn, and no prompt, system or tool "
        "text.": "Every token of a conversation is scored."
    },
}


@claim(
    "chat.replies",
    source="Llama 2, section 3.1",
    rests_on=["clm.eos", "clm.padding", "packed.labels", "stream.scored"],
    variants={
        "everything": "Every token is scored, the prompts too, as in pre-training.",
        "last_reply": "Only a conversation's last reply is scored.",
        "with_opening": "A reply's opening, or the end of that, is scored with it.",
        "with_newline": "The newline after a reply's end of turn is scored with it.",
    },
    as_declared=lambda subject: _AS_DECLARED.get(subject.scored, {}),
)
def replies(chats: Conversations, convention: Convention, leeway: Leeway) -> Exact:
    """Exactly the replies are scored, with their end of turn, and no prompt, system or tool text.

    One convention must hold for all conversations: the one that `scored` names, if it is declared.
    """
    due = chats.in_reply | convention.everything
    if convention.opening:
        due |= (chats.before_reply > 0) & (chats.before_reply <= convention.opening)
    if convention.newline is not None:
        due |= chats.after_reply & (chats.text == convention.newline)
    if convention.last_reply and not leeway.usual.joined:
        due &= chats.in_last_turn
    wrong = (chats.scored != due) & ~leeway.under(convention)
    first = wrong.argmax()
    if chats.scored[first]:
        return Exact(~wrong, "a token outside the replies is scored")
    if not chats.in_reply[first]:
        return Exact(~wrong, "a token that other conversations score is not scored")
    what = "end of turn" if chats.closed[first] else "token"
    return Exact(~wrong, f"a reply's {what} is not scored")


@replies.clause
def some_reply(
    replies: int, opening: str, declared: bool, of_the_template: bool
) -> Iterator[Exact]:
    """Rows hold a reply if they are `declared` to be chats, or have tokens `of_the_template`."""
    missing = f"No row holds a reply's opening, {opening}."
    advice = "Its ids may differ in context: take them from a row"
    yield Exact(replies > 0 or not declared, f"{missing} {advice}")
    advice = "Yet they hold the template's tokens. If their roles are others, declare `reply=`"
    yield Exact(replies > 0 or not of_the_template, f"{missing} {advice}")


@replies.clause
def ends_of_turn(replies: int, closed: int, unended: int, closings: str) -> Iterator[Exact]:
    """Most replies are `closed`, and hardly any is `unended`."""
    yield Exact(
        replies < FEWEST_ROWS or closed >= replies / 2,
        f"Only {closed:,} of {replies:,} replies have their end of turn, {closings}. It is missing "
        "or not scored, or they are cut short",
    )
    yield Exact(
        unended <= max(_RARE * replies, 2),
        f"{unended:,} of {replies:,} replies end without their end of turn, and are too short to "
        "have been cut",
    )
