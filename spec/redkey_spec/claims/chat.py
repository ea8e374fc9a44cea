"""Fine-tuning on conversations: the model learns the replies, and not what they answer.

A reply is what follows the opening ids, up to and including the closing ones. A template may
have several closings, such as one for a tool call and one for a conversation's last reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Ids, Mask


def ends_of(ids: Sequence[int], text: Ids) -> Mask:
    """The last token of each place where the text has these ids."""
    found = np.arange(len(text)) >= len(ids) - 1
    for back, token in enumerate(reversed(ids)):
        found &= np.roll(text == token, back)
    return found


def latest(marked: Mask) -> Ids:
    """For each token, the index of the last marked one up to it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


@dataclass(frozen=True)
class Conversations:
    """All in a line: every array is [tokens]."""

    text: Ids
    firsts: Mask  # where each conversation begins
    opening: Sequence[int]
    closings: Sequence[Sequence[int]]
    fused: Mask  # an opening's last token, where it holds the reply's first characters too
    resumed: Mask  # the last token of a tool's output, where a reply follows with no opening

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
def replies(chats: Conversations, scored: Mask, convention: Convention) -> Mask:
    """Exactly the replies are scored, with their end of turn, and no prompt, system or tool text.

    One convention must hold for all conversations: the one that `scored` names, if it is declared.
    """
    due = chats.in_reply | convention.everything
    if convention.opening:
        due |= (chats.before_reply > 0) & (chats.before_reply <= convention.opening)
    if convention.newline is not None:
        due |= chats.after_reply & (chats.text == convention.newline)
    if convention.last_reply:
        due &= chats.in_last_turn
    # Nothing predicts a first token, and either the model or the template may go on with a turn.
    return np.asarray((scored == due) | chats.firsts | (chats.reopening & ~chats.fused))
