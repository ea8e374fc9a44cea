"""Preference batches: a chosen and a rejected reply to each prompt, as DPO and reward models take.

The chosen rows come first, and then the rejected ones in the same order. A row's prompt is what
stands before its first scored token. In packed rows, each document counts as a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkey_spec.claim import claim
from redkey_spec.claims import chat
from redkey_spec.claims.chat import Conversations, latest
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact
from redkey_spec.tokens import ahead, one_label_each, shared_end, shared_start

_PAPER = "Direct Preference Optimization, section 4"
_TIES, _CUT_ALIKE = 1 / 20, 1 / 4  # of the pairs may be identical: whole, and with those cut short
_LONGEST_RUN = 32  # identical pairs in a row: no chance gathers so many
_RELATED = 0.8  # of the pairs; by chance, at most half share more than unrelated rows usually do
_ECHO = 3  # tokens: a reply may begin with a shorter prompt by chance


@dataclass(frozen=True, eq=False)
class Pairs:
    """One batch. An array has a value for each token of `rows`, or for each row or pair."""

    rows: Conversations
    text: Ids  # as it is: that of `rows` has each opening in its usual ids
    free: Mask  # what belongs to the prompt as well as to the reply, such as "<think>\n"
    eos_id: int | None
    longest: int  # a row of so many tokens may have been cut

    def __len__(self) -> int:
        return len(self.rows.starts) // 2

    def partners(self, values: NDArray[Any]) -> NDArray[Any]:
        """For each row, the value of the other in its pair."""
        return np.roll(values, len(self))

    @cached_property
    def texts(self) -> list[Ids]:
        return np.split(self.text, self.rows.starts[1:])

    @cached_property
    def places(self) -> Ids:
        """Of each token in its row, from 0."""
        return np.asarray(np.arange(len(self.text)) - self.rows.spread(self.rows.starts))

    def first(self, marked: Mask) -> Ids:
        """In each row, the place of the first marked token, or else the row's length."""
        places = np.where(marked, self.places, self.rows.spread(self.rows.lengths))
        return np.minimum.reduceat(places, self.rows.starts)

    def at(self, places: Ids, rows: Mask) -> Mask:
        """One token in each of those rows: the last, if it is too short to have that place."""
        spread = self.rows.spread
        there = self.places == spread(places.clip(0, self.rows.lengths - 1))
        return np.asarray(there & spread(rows))

    @cached_property
    def prompt_lengths(self) -> Ids:
        return self.first(self.rows.scored)

    @cached_property
    def prompts(self) -> list[Ids]:
        return [text[:n] for text, n in zip(self.texts, self.prompt_lengths, strict=True)]

    @cached_property
    def full(self) -> Mask:
        return self.rows.lengths >= self.longest

    @cached_property
    def shared(self) -> Ids:
        """For each row: how many tokens open both it and its partner."""
        texts = self.texts
        return np.tile([*map(shared_start, texts[: len(self)], texts[len(self) :])], 2)

    @cached_property
    def trimmed(self) -> Mask:
        """The rows of the pairs in which a length limit took more off one start than the other."""
        own, others = self.prompt_lengths, self.partners(self.prompt_lengths)
        ends = np.tile([*map(shared_end, self.prompts[: len(self)], self.prompts[len(self) :])], 2)
        cut = self.full & (ends == own) & (self.shared < np.maximum(others, 1))
        return np.asarray(cut | self.partners(cut))

    @cached_property
    def chats(self) -> Mask:
        """The rows of the pairs in which the marks of a reply show where the prompt ends."""
        opened = self.rows.sums(self.rows.opened) > 0
        return np.asarray(opened & self.partners(opened) & ~self.trimmed)

    @cached_property
    def own_turn(self) -> Mask:
        """Of a chat: from the opening of the reply in which the two rows part."""
        rows = self.rows
        turns = np.cumsum(rows.turn_firsts | rows.firsts)
        parting = rows.starts + np.minimum(self.shared, rows.lengths - 1)
        return np.asarray(turns >= rows.spread(turns[parting]))

    @cached_property
    def ends(self) -> Mask:
        """The tokens that end a reply."""
        return np.asarray(self.rows.closed | (self.text == self.eos_id))

    @cached_property
    def ended(self) -> Mask:
        """The rows whose last reply has its end. A newline and an EOS may follow that."""
        rows = self.rows
        return rows.sums(self.ends & rows.scored & (rows.to_end <= 3)) > 0

    @cached_property
    def identical(self) -> Mask:
        """For each pair."""
        whole = self.shared == self.rows.lengths
        return np.asarray(whole[: len(self)] & whole[len(self) :])

    @cached_property
    def alike_at_first(self) -> Mask:
        """For each pair: whether its first scored token is one that both rows have."""
        return np.asarray(self.shared > self.prompt_lengths)[: len(self)]

    @cached_property
    def echoing(self) -> Mask:
        """For each pair: whether a reply begins with all of its prompt, but for a start token."""
        found = [
            len(prompt) > _ECHO
            and any(
                shared_start(prompt[skip:], text[len(prompt) :]) == len(prompt) - skip
                for skip in (0, 1)
            )
            for text, prompt in zip(self.texts, self.prompts, strict=True)
        ]
        return np.asarray(np.reshape(found, (2, -1)).any(axis=0))


@claim("preference.output", source="TRL's DataCollatorForPreference")
def output(lengths: Ids, rows: int) -> Iterator[Exact]:
    """A batch has as many rejected rows as chosen ones, and a label for each input, if any.

    `lengths` [2,B] counts the inputs and the labels, and `rows` those that are not all padding.
    """
    yield one_label_each(lengths)
    yield Exact(rows % 2 == 0, f"A batch has {rows:,} rows with a token, so one has no partner")


@claim(
    "preference.prompt",
    source=_PAPER,
    rests_on=["preference.output", "packed.edges"],
    variants={"trimmed": "Long rows lose their start, so one reply sees less of the prompt."},
)
def prompt(pairs: Pairs) -> Exact:
    """Both replies of a pair follow the same prompt.

    If only the last unscored token differs, it is the mask that is late: see `preference.scored`.
    """
    rows, shared = pairs.rows, pairs.shared
    length = np.minimum(pairs.prompt_lengths, pairs.partners(pairs.prompt_lengths))
    labelled = rows.labelled | pairs.partners(rows.labelled)
    by_mask = (shared < length - 1) & labelled & ~pairs.trimmed
    replying = rows.in_reply | rows.after_reply | pairs.free
    in_a_reply = rows.sums(pairs.at(shared, pairs.chats) & replying) > 0
    in_a_reply |= shared == rows.lengths
    by_marks = ~(in_a_reply | pairs.partners(in_a_reply))
    apart = np.where(pairs.chats, by_marks, by_mask)
    return Exact(~pairs.at(shared, apart), "the prompt differs from that of the pair's other row")


@prompt.clause
def related(pairs: int, alike: int) -> Exact:
    """Where nothing marks the prompt, most pairs are `alike` for longer than unrelated rows are."""
    return Exact(
        alike >= _RELATED * pairs,
        f"Only {alike:,} of {pairs:,} pairs share more of their start than unrelated rows do",
    )


@claim("preference.differ", source=_PAPER, rests_on=["preference.prompt"])
def differ(pairs: int, identical: int, cut: int, run: int) -> Iterator[Exact]:
    """The two replies differ, in all but a few pairs: an identical pair has no gradient.

    Some of the `identical` ones were `cut` short. Of the others, `run` come one after another.
    """
    found = f"In {identical:,} of {pairs:,} pairs the two rows are identical"
    few = min(pairs / 4, 2)
    yield Exact(identical - cut <= max(_TIES * pairs, few), found)
    yield Exact(identical <= max(_CUT_ALIKE * pairs, few), found)
    yield Exact(run < _LONGEST_RUN, f"{found}, {run:,} of them one after another")


@claim(
    "preference.scored",
    source=_PAPER,
    rests_on=["preference.prompt"],
    variants={
        "earlier_replies": "The replies within the prompt are scored too, in both rows alike.",
        "with_opening": "A reply's whole opening is scored with it.",
        "with_newline": "The newline after a reply's end of turn is scored with it.",
    },
)
def scored(pairs: Pairs) -> Iterator[Exact]:
    """Exactly the two replies are scored, with their end token, and no prompt.

    The marks of a chat show where a reply begins. Without them, it begins at one place in both
    rows, and no later than where they part.
    """
    rows, places, spread = pairs.rows, pairs.places, pairs.rows.spread
    is_scored, in_chat = rows.scored, spread(pairs.chats)
    due = rows.in_reply & pairs.own_turn & ~pairs.free
    begun = places >= spread(np.minimum(pairs.first(due), pairs.shared))
    allowed = begun | rows.in_reply | pairs.free | whole_openings(pairs)
    allowed |= rows.after_reply & np.roll(is_scored, 1)
    own, others = pairs.prompt_lengths, pairs.partners(pairs.prompt_lengths)
    early = (own < np.minimum(others, pairs.shared)) & pairs.partners(rows.labelled)
    early |= (own == 0) & (pairs.shared > 0) & ~pairs.full
    stray = pairs.at(own, early & ~pairs.trimmed) | (in_chat & is_scored & ~allowed)
    yield Exact(~stray, "a token of the prompt is scored")

    # Scoring may stop after an end token or the newline after it, as other turns may follow.
    last = latest(is_scored)
    stopped = (pairs.ends | np.roll(pairs.ends & is_scored, 1))[last]
    gap = (places >= spread(own)) & ~stopped
    late = pairs.at(pairs.shared, (pairs.shared < own) & ~pairs.trimmed)
    cut_before = pairs.full & np.tile(pairs.identical, 2) & ~rows.labelled
    missed = np.where(in_chat, due, gap | late) & ~is_scored & ~spread(cut_before)
    what = "end token" if pairs.ends[missed.argmax()] else "token"
    yield Exact(~missed, f"a reply's {what} is not scored")


def whole_openings(pairs: Pairs) -> Mask:
    """The tokens of the openings that are scored from their first token to their last."""
    rows = pairs.rows
    opening = np.cumsum(rows.before_reply == len(rows.opening))
    unscored = np.bincount(opening, (rows.before_reply > 0) & ~rows.scored)
    return np.asarray((rows.before_reply > 0) & (unscored[opening] == 0))


@scored.clause
def of_the_text(
    inputs: Ids, labels: Ids, real: Mask, lasts: Mask, shifts: bool, pad_id: int | None
) -> Iterator[Exact]:
    """No padding is scored, and each label is its input, or the next one if the batch `shifts`.

    The arrays are [B,T]. The first of a run of pads may be an end token.
    """
    width, is_scored = labels.shape[1], labels != UNSCORED
    in_a_run = (labels == pad_id) & (ahead(inputs, shifts - 1, width) == pad_id)
    yield Exact(~(is_scored & (~real | in_a_run)), "padding is scored")
    right = (labels == ahead(inputs, shifts, width)) | (lasts & shifts)
    yield Exact(right | ~is_scored, f"the label is not the {'next ' * shifts}input")


@scored.clause
def prompts_left_out(pairs: int, bare: int, echoing: int) -> Iterator[Exact]:
    """Few pairs are `bare`, with shared text scored from their second token on, or `echoing`."""
    yield Exact(
        bare <= pairs / 2,
        f"In {bare:,} of {pairs:,} pairs the start that both rows share is scored",
    )
    yield Exact(
        echoing <= pairs / 2,
        f"In {echoing:,} of {pairs:,} pairs a reply begins with its prompt again, which is scored",
    )


end_tokens = scored.clause(chat.ends_of_turn.rule)
