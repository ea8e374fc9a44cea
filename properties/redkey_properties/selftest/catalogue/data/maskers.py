"""Maskers."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from redkey_impl.objectives import Flags, Ids, masking
from redkey_properties.reference.objectives import (
    CLS,
    MASK,
    PAD,
    SEP,
    VOCAB_SIZE,
    generator,
    mask,
    masker,
    ordinary,
)
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.data import table
from redkey_properties.subjects.data import Masker
from redkey_spec.facts import UNSCORED

InputsAndLabels = tuple[Ids, Ids]


def _hide(ids: Ids, selected: Flags) -> InputsAndLabels:
    return masking.hide(ids, selected, generator(), vocab_size=VOCAB_SIZE, mask_id=MASK)


def _among(eligible: Callable[[Ids], Flags], **facts: Any) -> Masker:
    """Draws each token, but has its own idea of which are eligible."""
    return masker(lambda ids: _hide(ids, masking.select_each(eligible(ids), generator())), **facts)


def _counting(counts: Callable[[Ids], Ids], **facts: Any) -> Masker:
    """Selects `counts(ids)` tokens in each row."""

    def mask_count(ids: Ids) -> InputsAndLabels:
        return _hide(ids, masking.select_count(ordinary(ids), counts(ids), generator()))

    return masker(mask_count, **facts)


def _then(change: Callable[[Ids, Ids, Ids], InputsAndLabels], **facts: Any) -> Masker:
    """The reference, followed by `change(ids, inputs, labels)`."""
    return masker(lambda ids: change(ids, *mask(ids)), **facts)


def _replacing(draw: Callable[[Ids], Ids]) -> Masker:
    """Takes its random tokens from `draw(ids)`."""

    def change(ids: Ids, inputs: Ids, labels: Ids) -> InputsAndLabels:
        return np.where((inputs != ids) & (inputs != MASK), draw(ids), inputs), labels

    return _then(change)


def _length(ids: Ids) -> Ids:
    return np.asarray((ids != PAD).sum(axis=1))


def _text(ids: Ids) -> Ids:
    return np.asarray(ordinary(ids).sum(axis=1))


@honest
def masker_as_released() -> Masker:
    """BERT's count: rounded, with CLS and SEP, at least 1 and at most 20."""
    return _counting(lambda ids: masking.bert_count(_length(ids), cap=20), max_predictions=20)


@honest
def masker_rounding_at_random() -> Masker:
    """RoBERTa's count."""
    return _counting(lambda ids: masking.roberta_count(_length(ids), generator()))


@honest
def masker_rounding_up() -> Masker:
    """The count is rounded up, in float32."""
    return _counting(lambda ids: np.ceil(_text(ids).astype(np.float32) * 0.15).astype(np.int64))


@honest
def masker_with_floor_and_cap() -> Masker:
    """A draw for each token, but at least 1 and at most 12."""
    return _counting(
        lambda ids: generator().binomial(_text(ids), 0.15).clip(1, 12), max_predictions=12
    )


@honest
def masker_with_20_tokens() -> Masker:
    """A vocabulary so small that a random token is often the original, or the mask token."""
    return masker(partial(mask, vocab_size=20), vocab_size=20)


@honest
def masker_on_3_token_rows() -> Masker:
    """Each row is CLS, one token and SEP, and the one token is always selected."""
    return _counting(lambda ids: masking.bert_count(_length(ids)), max_length=3)


@honest
def masker_at_40_percent() -> Masker:
    """Another rate and split, both declared."""
    return masker(partial(mask, rate=0.4, split=(1, 0, 0)), rate=0.4, split=(1, 0, 0))


@honest
def masker_in_place() -> Masker:
    """Writes into its argument, returns lists, reads padding from `keep`, and ignores with -1."""

    def in_place(ids: Ids, keep: Flags) -> Any:
        ids[:], labels = _hide(ids, masking.select_each(keep & (ids != MASK), generator()))
        return ids.tolist(), np.maximum(labels, -1).tolist()

    return masker(in_place, cls_id=None, sep_id=None, pad_id=None, ignore_label=-1)


@honest
def masker_of_whole_words() -> Masker:
    """A draw for each word."""
    return masker(lambda ids, words: _hide(ids, masking.select_words(words, generator())))


@honest
def masker_of_words_within_budget() -> Masker:
    """BERT's whole words: taken in a random order, skipping any that would pass the count."""

    def select(words: Ids, budget: int) -> Flags:
        sizes, taken = np.bincount(words[words >= 0]), []
        for word in generator().permutation(len(sizes))[: 3 * budget + 8].tolist():
            if sizes[word] <= budget:
                taken.append(word)
                budget -= sizes[word]
        return np.isin(words, taken)

    def mask_words(ids: Ids, words: Ids) -> InputsAndLabels:
        budgets = masking.bert_count(_length(ids), cap=20)
        return _hide(ids, np.array([*map(select, words, budgets)]))

    return masker(mask_words, max_predictions=20)


@fault("mlm.output")
def labels_share_storage() -> Masker:
    """Inputs and labels are one array, so -100 is written into the inputs."""
    return _then(lambda ids, inputs, labels: (labels, labels))


@fault("mlm.output")
def random_token_past_vocabulary() -> Masker:
    """The upper bound of the random token is inclusive."""
    return masker(partial(mask, vocab_size=51), vocab_size=50)


@fault("mlm.labels")
def labels_copied_after_masking() -> Masker:
    """The label is the corrupted token."""
    return _then(lambda ids, inputs, labels: (inputs, np.where(labels < 0, labels, inputs)))


@fault("mlm.labels")
def labels_in_16_bits() -> Masker:
    """Labels pass through 15 bits, which the top of a large vocabulary overflows."""

    def narrow(ids: Ids) -> InputsAndLabels:
        inputs, labels = mask(ids, vocab_size=33_000)
        return inputs, np.fmod(labels, 2**15)

    return masker(narrow, vocab_size=33_000)


@fault("mlm.specials")
def padding_selected() -> Masker:
    """Only CLS and SEP are spared."""
    return _among(lambda ids: (ids != CLS) & (ids != SEP))


@fault("mlm.specials")
def middle_separator_selected() -> Masker:
    """Only a row's last SEP is spared."""
    return _among(lambda ids: ordinary(ids) | (ids == SEP) & ordinary(np.roll(ids, -1, axis=1)))


@fault("mlm.specials")
def padding_assumed_on_right() -> Masker:
    """The text is taken to start at position 1."""
    return _among(lambda ids: ordinary(ids) | (ids == CLS) & (np.arange(ids.shape[1]) > 0))


@fault("mlm.untouched")
def random_tokens_unlabelled() -> Masker:
    """Only mask tokens are scored."""
    return _then(lambda ids, inputs, labels: (inputs, np.where(inputs == MASK, labels, UNSCORED)))


@fault("mlm.independent")
def one_mask_for_all_rows() -> Masker:
    """The draws are [1,T], and broadcast."""
    return masker(lambda ids: _hide(ids, ordinary(ids) & (generator().random(ids.shape[1]) < 0.15)))


@fault("mlm.independent")
def mask_seeds_cycle() -> Masker:
    """The seed is the step within an epoch of 50."""
    steps = count()
    return masker(
        lambda ids: _hide(
            ids, masking.select_each(ordinary(ids), np.random.default_rng(next(steps) % 50))
        )
    )


@fault("mlm.rate")
def selects_14_5_percent() -> Masker:
    """Half a point too few."""
    return masker(partial(mask, rate=0.145))


@fault("mlm.rate")
def counts_14_5_percent() -> Masker:
    """Half a point too few, under BERT's count rule and cap."""
    return _counting(lambda ids: masking.bert_count(_length(ids), 0.145, 20), max_predictions=20)


@fault("mlm.rate")
def count_includes_padding() -> Masker:
    """The count is 15% of the padded length."""
    return _counting(lambda ids: masking.bert_count(np.full(len(ids), ids.shape[1])))


@fault("mlm.rate")
def cap_not_declared() -> Masker:
    """BERT's default cap of 20 is left on for long rows."""
    return _counting(lambda ids: masking.bert_count(_length(ids), cap=20))


@fault("mlm.positions")
def last_token_never_selected() -> Masker:
    """The candidates stop one short, though the count is right."""

    def mask_early(ids: Ids) -> InputsAndLabels:
        early = ordinary(ids) & (ordinary(ids).cumsum(axis=1) < _text(ids).clip(2)[:, None])
        return _hide(ids, masking.select_count(early, masking.bert_count(_text(ids)), generator()))

    return masker(mask_early)


@fault("mlm.positions")
def lowest_id_taken_for_special() -> Masker:
    """The test for an ordinary id is off by one."""
    return _among(lambda ids: ordinary(ids) & (ids != max(PAD, CLS, SEP, MASK) + 1))


@fault("mlm.positions")
def selected_by_value() -> Masker:
    """Tokens are chosen rather than positions, so all copies in a row go together."""

    def by_value(ids: Ids) -> InputsAndLabels:
        chosen = generator().random((len(ids), VOCAB_SIZE)) < 0.15
        return _hide(ids, ordinary(ids) & np.take_along_axis(chosen, ids, axis=1))

    return masker(by_value)


@fault("mlm.positions")
def neighbours_share_a_draw() -> Masker:
    """Span masking is left on, at the right rate."""

    def in_twos(ids: Ids) -> InputsAndLabels:
        drawn = (generator().random(ids.shape) < 0.15).repeat(2, axis=1)[:, : ids.shape[1]]
        return _hide(ids, ordinary(ids) & drawn)

    return masker(in_twos)


table(
    lambda split: masker(partial(mask, split=split)),
    "mlm.split",
    split_81_10_9=((0.81, 0.1, 0.09), "Two draws of 90% and 10% in turn."),
    split_80_2_18=((0.8, 0.02, 0.18), "The random tenth is taken from the leftover fifth."),
)


@fault("mlm.split")
def one_branch_for_each_row() -> Masker:
    """The 80/10/10 draw is made once for a row."""

    def change(ids: Ids, inputs: Ids, labels: Ids) -> InputsAndLabels:
        rng = generator()
        branch = rng.choice(3, (len(ids), 1), p=(0.8, 0.1, 0.1))
        hidden = np.choose(branch, [np.array(MASK), rng.integers(VOCAB_SIZE, size=ids.shape), ids])
        return np.where(labels == UNSCORED, ids, hidden), labels

    return _then(change)


@fault("mlm.random_tokens")
def random_tokens_from_old_vocabulary() -> Masker:
    """The vocabulary has grown by 2% since its size was written down."""
    return masker(partial(mask, vocab_size=VOCAB_SIZE - 40))


@fault("mlm.random_tokens")
def random_tokens_from_the_batch() -> Masker:
    """Random tokens are drawn from the text at hand."""
    return _replacing(lambda ids: generator().choice(ids[ordinary(ids)], ids.shape))


@fault("mlm.random_tokens")
def one_random_token() -> Masker:
    """One random token serves the whole batch."""
    return _replacing(lambda ids: generator().integers(VOCAB_SIZE, size=(1, 1)))


@fault("mlm.whole_words")
def word_edges_not_understood() -> Masker:
    """It takes the words, but selects pieces."""
    return masker(lambda ids, words: mask(ids))


@fault("mlm.whole_words")
def words_grown_from_tokens() -> Masker:
    """15% of the tokens are drawn, and then each is widened to its word."""

    def widen(ids: Ids, words: Ids) -> InputsAndLabels:
        keys = words + ids.shape[1] * np.arange(len(ids))[:, None]
        drawn = keys[masking.select_each(ordinary(ids), generator())]
        return _hide(ids, ordinary(ids) & np.isin(keys, drawn))

    return masker(widen)


@fault("mlm.independent")
def short_rows_seeded_on_each_call() -> Masker:
    """Rows so short that a mask could recur by chance, but always does."""
    return masker(
        lambda ids: _hide(ids, masking.select_each(ordinary(ids), np.random.default_rng(0))),
        max_length=5,
    )


@fault("mlm.rate")
def nothing_selected() -> Masker:
    """The rate was rounded to 0."""
    return masker(partial(mask, rate=0), max_length=6)


@fault("mlm.rate")
def rate_swings_between_rows() -> Masker:
    """Half of the rows get twice the rate, and the others nothing."""
    return _counting(lambda ids: generator().binomial(_text(ids), 0.3 * (np.arange(len(ids)) % 2)))


def _of_pairs(eligible: Callable[[Ids, Ids], Flags]) -> Masker:
    """It refuses a single sentence. `eligible(ids, segments)` are the tokens that it draws."""

    def mask_pairs(ids: Ids, segments: Ids) -> InputsAndLabels:
        if ((ids == SEP).sum(axis=1) != 2).any() or not segments.any(axis=1).all():
            raise ValueError("Each row must be two sentences.")
        return _hide(ids, masking.select_each(eligible(ids, segments), generator()))

    return masker(mask_pairs, only_pairs=True)


@honest
def masker_of_pairs_only() -> Masker:
    """It takes nothing but sentence pairs, and says so."""
    return _of_pairs(lambda ids, segments: ordinary(ids))


@fault("mlm.specials")
def separator_of_a_pair_selected() -> Masker:
    """It takes only pairs, and spares only the second of their separators."""
    return _of_pairs(lambda ids, segments: ordinary(ids) | ((ids == SEP) & (segments == 0)))


@honest
def masker_of_long_rows_only() -> Masker:
    """It refuses a row of fewer than 128 tokens, and says so."""

    def counts(ids: Ids) -> Ids:
        if _length(ids).min() < 128:
            raise ValueError("A row is too short.")
        return masking.bert_count(_length(ids))

    return _counting(counts, min_length=128)
