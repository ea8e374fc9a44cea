"""Fine-tuning on conversations, in padded rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from redkey_impl.objectives import Ids
from redkey_impl.objectives.next_token import pad
from redkey_properties.reference.batches import (
    ASSISTANT,
    NEWLINE,
    REPLY,
    TOOL,
    TURN,
    USER,
    BatchDict,
    Chat,
    chats,
)
from redkey_properties.reference.objectives import CLS, EOS, PAD, SEP, generator
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.data import table
from redkey_properties.subjects.batches import Batches
from redkey_spec.facts import UNSCORED

_BATCHES = 12


def padded(rows: list[Chat], left: bool = False, pad_id: int = PAD) -> BatchDict:
    return {
        "input_ids": pad([ids for ids, _ in rows], pad_id, left),
        "attention_mask": pad([np.ones_like(ids) for ids, _ in rows], 0, left),
        "labels": pad([labels for _, labels in rows], UNSCORED, left),
    }


def subject(batches: Iterable[Any], **facts: Any) -> Batches:
    usual: dict[str, Any] = {"reply": REPLY, "bos_id": CLS, "eos_id": EOS}
    return Batches(batches, **usual | facts)


def changed(change: Callable[[Ids, Ids], Chat], share: float = 1) -> Iterator[list[Chat]]:
    """`share` of the conversations are."""
    rng = generator()
    for rows in chats(_BATCHES):
        yield [change(*row) if rng.random() < share else row for row in rows]


def _scoring(where: Callable[[Ids, Any], Any], share: float = 1, **facts: Any) -> Batches:
    """`where(ids, replies)` is the mask of the scored tokens, from the right one."""

    def relabel(ids: Ids, labels: Ids) -> Chat:
        return ids, np.where(where(ids, labels != UNSCORED), ids, UNSCORED)

    return subject(map(padded, changed(relabel, share)), **facts)


def _last_turn(ids: Ids) -> Any:
    return np.arange(len(ids)) > np.flatnonzero(ids == TURN)[-1]


def _with_opening(_: Ids, replies: Any) -> Any:
    return replies | np.roll(replies, -1) | np.roll(replies, -2) | np.roll(replies, -3)


@honest
def chats_padded_left_with_eos() -> Batches:
    """The pad is the end of turn."""
    return subject(padded(rows, left=True, pad_id=EOS) for rows in chats(_BATCHES))


@honest
def chats_shifted_already() -> Batches:
    """Tuples of inputs and labels, with no attention mask."""
    batches = map(padded, chats(_BATCHES))
    return subject((b["input_ids"][:, :-1], b["labels"][:, 1:]) for b in batches)


@honest
def some_chats_cut_short() -> Batches:
    """At 60 tokens, which leaves some without the end of a reply and a few without any."""
    return subject(map(padded, changed(lambda ids, labels: (ids[:60], labels[:60]))))


@honest
def chats_scored_whole() -> Batches:
    """As in pre-training."""
    return _scoring(lambda ids, _: True)


@honest
def chats_scoring_the_last_reply() -> Batches:
    """The earlier turns are its prompt."""
    return _scoring(lambda ids, replies: replies & _last_turn(ids))


@honest
def chats_scoring_the_opening() -> Batches:
    """A reply's role is scored with it."""
    return _scoring(_with_opening)


@honest
def chats_scoring_the_newline() -> Batches:
    """The template's generation block ends after the newline."""
    return _scoring(lambda _, replies: replies | np.roll(replies, 1))


@honest
def last_replies_as_declared() -> Batches:
    """`scored` names the convention."""
    return _scoring(lambda ids, replies: replies & _last_turn(ids), scored="last_reply")


@fault("chat.replies")
def prompts_scored_against_intent() -> Batches:
    """The option that masks them was left off."""
    return _scoring(lambda ids, _: True, scored="replies")


@fault("chat.replies")
def earlier_replies_unscored_against_intent() -> Batches:
    """The conversations were split into a prompt and a completion."""
    return _scoring(lambda ids, replies: replies & _last_turn(ids), scored="replies")


@fault("chat.replies")
def prompts_masked_against_intent() -> Batches:
    """All should be scored, which can be judged without the replies' marks."""
    return _scoring(lambda _, replies: replies, scored="everything", reply=None)


def _with_a_final_closing(label: int) -> Batches:
    rows = changed(lambda ids, labels: (np.r_[ids[:-2], SEP], np.r_[labels[:-2], label]))
    return subject(map(padded, rows), reply=(*REPLY, [SEP]))


@honest
def chats_with_two_closings() -> Batches:
    """A conversation's last reply ends in a token of its own."""
    return _with_a_final_closing(SEP)


@fault("chat.replies")
def second_closing_unscored() -> Batches:
    """The model never learns to end a conversation."""
    return _with_a_final_closing(UNSCORED)


class _Spelling:
    """A tokenizer whose even words begin with the newline that ends an opening."""

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        words = {NEWLINE: "\n"} | {i: f"\n{i}" for i in ids if i > TOOL and i % 2 == 0}
        return "".join(words.get(token, f"<{token}>") for token in ids)


def _with_merged_words(scored: bool) -> Batches:
    def merge(ids: Ids, labels: Ids) -> Chat:
        merged = (np.roll(ids, 2) == ASSISTANT) & (ids % 2 == 0)
        kept = ~np.roll(merged, -1)
        return ids[kept], np.where(merged & (not scored), UNSCORED, labels)[kept]

    return subject(map(padded, changed(merge)), tokenizer=_Spelling())


@honest
def first_words_merged_with_the_opening() -> Batches:
    """The opening's white space and the reply's first word are one token, which is scored."""
    return _with_merged_words(scored=True)


@fault("chat.replies")
def merged_first_word_unscored() -> Batches:
    """The prompt's length is counted on the prompt alone, where its white space is a token."""
    return _with_merged_words(scored=False)


table(
    lambda roles: subject(map(padded, chats(_BATCHES, scored=roles))),
    "chat.replies",
    user_turns_scored=([USER, ASSISTANT], "Only the system prompt and the roles are masked."),
    only_user_turns_scored=([USER], "The mask is turned over."),
    tool_output_scored=([TOOL, ASSISTANT], "A reply runs on to the next user turn."),
)


@fault("chat.replies")
def few_masks_begin_late() -> Batches:
    """Where the prompt alone has one token more than in context, a reply loses its first."""
    return _scoring(lambda _, replies: replies & np.roll(replies, 1), share=0.05)


@fault("chat.replies")
def few_masks_begin_early() -> Batches:
    """It would be a convention if all did."""
    return _scoring(lambda _, replies: replies | np.roll(replies, -1), share=0.05)


@fault("chat.replies")
def few_chats_scored_whole() -> Batches:
    """Where the reply's opening is not found, nothing is masked."""
    return _scoring(lambda ids, _: True, share=0.1)


@fault("chat.replies")
def only_first_reply_scored() -> Batches:
    """The search for a reply stops at the first."""

    def first(ids: Ids, replies: Any) -> Any:
        return replies & (np.cumsum(np.roll(replies & (ids == EOS), 1)) == 0)

    return _scoring(first)


@fault("chat.replies")
def all_after_first_reply_scored() -> Batches:
    """Only the first prompt is masked."""
    return _scoring(lambda _, replies: np.logical_or.accumulate(replies))


@fault("chat.replies")
def opening_mask_reaches_the_prompt() -> Batches:
    """The opening is scored, and the prompt's end of turn before it."""
    return _scoring(lambda ids, replies: _with_opening(ids, _with_opening(ids, replies)))


@fault("chat.replies")
def newline_mask_reaches_the_prompt() -> Batches:
    """The newline is scored, and the start of the next turn."""
    return _scoring(lambda _, replies: replies | np.roll(replies, 1) | np.roll(replies, 2))


@fault("chat.replies")
def some_replies_never_end() -> Batches:
    """One of several data sets was formatted without the end of turn."""
    return subject(map(padded, changed(lambda ids, labels: (ids[:-2], labels[:-2]), share=0.2)))


def _windows(rows: Iterable[list[Chat]]) -> Batches:
    ids, labels = (np.concatenate(side) for side in zip(*chain(*rows), strict=True))
    starts = generator().permutation(range(0, len(ids), 64))
    return subject({"input_ids": ids[at:][:64], "labels": labels[at:][:64]} for at in starts)


def _only_the_last(ids: Ids, labels: Ids) -> Chat:
    return ids, np.where(_last_turn(ids), labels, UNSCORED)


@honest
def last_replies_in_windows() -> Batches:
    """Prompts and completions are joined, cut anywhere and shuffled."""
    return _windows(changed(_only_the_last))


@fault("chat.replies")
def last_replies_in_windows_begin_late() -> Batches:
    """Where the conversations end is not known, but a reply is still scored whole."""

    def late(ids: Ids, labels: Ids) -> Chat:
        return _only_the_last(ids, np.where(np.roll(labels, 1) == UNSCORED, UNSCORED, labels))

    return _windows(changed(late))


@fault("clm.output")
def labels_of_the_reply_alone() -> Batches:
    """The prompt has none, so they could be taken for a target of their own."""
    rows = (_only_the_last(ids[:-1], labels[:-1]) for ids, labels in chain(*chats(_BATCHES)))
    return Batches((ids, labels[labels != UNSCORED]) for ids, labels in rows)


@fault("clm.eos")
def end_of_turn_unscored() -> Batches:
    """The model never learns to end its turn."""
    return _scoring(lambda ids, replies: replies & (ids != EOS))


@fault("stream.scored")
def no_reply_found() -> Batches:
    """The opening is tokenised otherwise in context, so all is masked."""
    return _scoring(lambda ids, _: False)


@fault("stream.scored")
def most_chats_cut_before_the_reply() -> Batches:
    """The length limit is shorter than most prompts."""
    return subject(map(padded, changed(lambda ids, labels: (ids[:16], labels[:16]))), reply=None)


@fault("stream.scored")
def labels_run_out_late() -> Batches:
    """The last third of the stream has no label."""
    batches = enumerate(map(padded, chats(_BATCHES)))
    return subject(
        (b | {"labels": np.where(n < 8, b["labels"], UNSCORED)} for n, b in batches), reply=None
    )


@fault("stream.varied", "chat")
def only_end_of_turn_scored() -> Batches:
    """The model learns to say nothing."""
    return _scoring(lambda ids, replies: replies & (ids == EOS))


@fault("stream.start")
def chats_start_twice() -> Batches:
    """The template adds the start token, and so does the tokenizer."""
    twice = changed(lambda ids, labels: (np.r_[CLS, ids], np.r_[UNSCORED, labels]))
    return subject(map(padded, twice))


@fault("stream.start")
def chats_lose_their_start() -> Batches:
    """Long conversations are cut from the left."""
    return subject(map(padded, changed(lambda ids, labels: (ids[1:], labels[1:]), share=0.1)))
