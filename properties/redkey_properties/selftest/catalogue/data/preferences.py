"""Preference pairs. Unless a specimen declares it, the objective must be recognised too."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from redkey_impl.objectives import Ids
from redkey_impl.objectives.next_token import pad
from redkey_properties.reference.batches import (
    NEWLINE,
    REPLY,
    BatchDict,
    Chat,
    Preference,
    chats,
    packed,
    preference_batches,
    preferences,
    stacked,
    with_completion_mask,
)
from redkey_properties.reference.objectives import EOS, PAD, generator
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.data.chats import padded
from redkey_properties.subjects.batches import Batches
from redkey_spec.facts import UNSCORED

_BATCHES = 10


def _pairs(change: Callable[[Ids, Ids, Ids], Preference], every: int = 1) -> Iterator[list[Chat]]:
    """One pair in `every` is changed."""
    for number, pairs in enumerate(preferences(_BATCHES)):
        numbered = enumerate(pairs, number * len(pairs))
        yield stacked([pair if n % every else change(*pair) for n, pair in numbered])


def _with_pairs(
    change: Callable[[Ids, Ids, Ids], Preference], every: int = 1, **facts: Any
) -> Batches:
    return Batches(map(with_completion_mask, _pairs(change, every)), **facts)


def _with_rows(change: Callable[[list[Chat]], list[Chat]], **facts: Any) -> Batches:
    rows = (change(stacked(pairs)) for pairs in preferences(_BATCHES))
    return Batches(map(with_completion_mask, rows), **facts)


def _with_mask(change: Callable[[BatchDict], Any], **facts: Any) -> Batches:
    batches = preference_batches(_BATCHES)
    return Batches((batch | {"completion_mask": change(batch)} for batch in batches), **facts)


def _cut(rows: list[Chat], kept: slice) -> list[Chat]:
    return [(ids[kept], labels[kept]) for ids, labels in rows]


def _in_columns(pairs: list[Preference]) -> BatchDict:
    """As TRL's earlier collator: the prompt is padded on the left, and each reply on the right."""
    batch = {}
    for side, rows in zip(("prompt", "chosen", "rejected"), zip(*pairs, strict=True), strict=True):
        batch[f"{side}_input_ids"] = ids = pad(rows, PAD, left=side == "prompt")
        batch[f"{side}_attention_mask"] = 1 * (ids != PAD)
    return batch


def _for_a_reward_model(rows: list[Chat]) -> BatchDict:
    return {name: padded(rows)[name] for name in ("input_ids", "attention_mask")}


def _rotated(rows: list[Chat]) -> list[Chat]:
    half = len(rows) // 2
    return [*rows[:half], rows[-1], *rows[half:-1]]


def _interleaved(rows: list[Chat]) -> list[Chat]:
    return [rows[n] for n in np.arange(len(rows)).reshape(2, -1).T.flat]


@honest
def preferences_padded_left_with_eos() -> Batches:
    """The pad is the end token."""
    rows = map(stacked, preferences(_BATCHES))
    return Batches(with_completion_mask(each, left=True, pad_id=EOS) for each in rows)


@honest
def preferences_without_padding() -> Batches:
    """One packed row holds the chosen documents, and then the rejected ones."""
    return Batches(packed(stacked(pairs)) for pairs in preferences(_BATCHES))


@honest
def preferences_in_columns() -> Batches:
    """The prompt and each reply have their own."""
    return Batches(map(_in_columns, preferences(_BATCHES)), reply=REPLY)


@honest
def preferences_with_labels_for_each_side() -> Batches:
    """Each side has the prompt too, and the two are padded apart."""
    return Batches(
        {
            f"{side}_{name}": column
            for side, half in (("chosen", rows[:8]), ("rejected", rows[8:]))
            for name, column in padded(half).items()
        }
        for rows in map(stacked, preferences(_BATCHES))
    )


@honest
def preferences_for_a_reward_model() -> Batches:
    """There are no labels, and nothing marks the prompt."""
    return Batches(_for_a_reward_model(stacked(pairs)) for pairs in preferences(_BATCHES))


@honest
def few_identical_pairs() -> Batches:
    """Two samples of one model are sometimes the same."""
    return _with_pairs(lambda prompt, chosen, _: (prompt, chosen, chosen), every=30)


@honest
def some_pairs_cut_short() -> Batches:
    """At 75 tokens, which leaves some without their end and a few without a difference."""
    return _with_rows(lambda rows: _cut(rows, slice(75)), reply=REPLY)


@honest
def some_pairs_cut_from_the_start() -> Batches:
    """The longer reply is left less of its prompt."""
    return _with_rows(lambda rows: _cut(rows, slice(-64, None)), reply=REPLY)


@honest
def replies_that_begin_alike() -> Batches:
    """The rejected reply goes wrong only after some tokens."""
    return _with_pairs(lambda prompt, one, other: (prompt, one, np.r_[one[:2], other]), reply=REPLY)


@honest
def replies_scored_with_their_newline() -> Batches:
    """As TRL scores all that the chat template puts after the prompt."""
    return _with_pairs(
        lambda prompt, one, other: (prompt, np.r_[one, NEWLINE], np.r_[other, NEWLINE]), reply=REPLY
    )


@honest
def every_pair_of_a_ranking() -> Batches:
    """Four replies to a prompt make six pairs, so that each row comes three times together."""
    ranked = (
        [(pairs[0][0], one[1], other[1]) for one, other in combinations(pairs, 2)]
        for pairs in preferences(3 * _BATCHES, pairs=4)
    )
    return Batches(map(_in_columns, ranked))


@honest
def completions_that_are_no_pairs() -> Batches:
    """Supervised rows with a completion mask, all after one long system prompt."""
    system = np.arange(40) + NEWLINE + 10
    return Batches(
        with_completion_mask(
            [(np.r_[system, ids], np.r_[np.full(40, UNSCORED), labels]) for ids, labels in rows]
        )
        for rows in chats(_BATCHES)
    )


@fault("preference.output")
def pair_without_its_rejected_row() -> Batches:
    """Long rows are dropped one by one."""
    return _with_rows(lambda rows: rows[:-1], objective="preference")


@fault("preference.prompt")
def rejected_half_rotated() -> Batches:
    """Each chosen reply is set against the rejected one of another prompt."""
    return _with_rows(_rotated)


@fault("preference.prompt")
def halves_sorted_apart() -> Batches:
    """Each side is sorted by its own lengths."""

    def by_length(rows: list[Chat]) -> list[Chat]:
        return sorted(rows, key=lambda row: (row[1] != UNSCORED).sum())

    return _with_rows(lambda rows: by_length(rows[:8]) + by_length(rows[8:]))


@fault("preference.prompt")
def pairs_interleaved() -> Batches:
    """The loss splits the batch in halves, but the sides take turns."""
    return _with_rows(_interleaved, objective="preference")


@fault("preference.prompt")
def rejected_rows_lack_the_start_token() -> Batches:
    """They are tokenised without special tokens."""
    return _with_rows(lambda rows: rows[:8] + _cut(rows[8:], slice(1, None)))


@fault("preference.prompt")
def reward_pairs_rotated() -> Batches:
    """No label shows where a prompt ends."""
    rows = (_rotated(stacked(pairs)) for pairs in preferences(_BATCHES))
    return Batches(map(_for_a_reward_model, rows), objective="preference")


@fault("preference.differ")
def rejected_copies_chosen() -> Batches:
    """One column is read twice."""
    return _with_pairs(lambda prompt, chosen, _: (prompt, chosen, chosen))


@fault("preference.differ")
def many_identical_pairs() -> Batches:
    """Where the scores tie, the best reply is the worst one too."""
    return _with_pairs(lambda prompt, chosen, _: (prompt, chosen, chosen), every=5)


@fault("preference.differ")
def pairs_cut_before_they_differ() -> Batches:
    """Every third pair has a long start in common, and the length limit falls within it."""
    start = generator().integers(NEWLINE + 10, NEWLINE + 90, 128)
    rows = _pairs(lambda prompt, *replies: (prompt, *(np.r_[start, r] for r in replies)), every=3)
    return Batches(with_completion_mask(_cut(each, slice(128))) for each in rows)


@fault("preference.scored")
def preference_prompts_scored() -> Batches:
    """The attention mask serves as the completion mask."""
    return _with_mask(lambda batch: batch["attention_mask"])


@fault("preference.scored")
def preference_padding_scored() -> Batches:
    """The completion mask is padded with ones."""
    return _with_mask(lambda batch: batch["completion_mask"] | (1 - batch["attention_mask"]))


@fault("preference.scored")
def completion_mask_late() -> Batches:
    """It is shifted the wrong way."""
    return _with_mask(lambda batch: np.pad(batch["completion_mask"][:, :-1], ((0, 0), (1, 0))))


@fault("preference.scored")
def completion_mask_early() -> Batches:
    """It is shifted, and the loss shifts it again."""
    return _with_mask(lambda batch: np.roll(batch["completion_mask"], -1, axis=1))


@fault("preference.scored")
def preference_end_unscored() -> Batches:
    """The mask leaves out every token that has the id of EOS."""
    return _with_mask(lambda batch: batch["completion_mask"] * (batch["input_ids"] != EOS))


@fault("preference.scored")
def few_replies_begin_in_the_prompt() -> Batches:
    """The prompt's length is counted without its start token."""
    return _with_pairs(
        lambda prompt, one, other: (prompt[:-1], np.r_[prompt[-1], one], np.r_[prompt[-1], other]),
        every=20,
        reply=REPLY,
    )


@fault("preference.scored")
def rejected_replies_never_end() -> Batches:
    """Only the chosen ones get an EOS, which then tells them apart."""
    return _with_pairs(lambda prompt, chosen, rejected: (prompt, chosen, rejected[:-1]))


@fault("preference.scored")
def replies_repeat_their_prompt() -> Batches:
    """Each side's column holds the whole conversation, and the prompt is put before it again."""
    return Batches(
        _in_columns([(prompt, np.r_[prompt, a], np.r_[prompt, b]) for prompt, a, b in pairs])
        for pairs in preferences(_BATCHES)
    )


@fault("stream.advances")
def preference_loader_stalls() -> Batches:
    """Every step gets the first batch of pairs."""
    return Batches(20 * list(preference_batches(1)))
