"""Whole pipelines, seen only through the batches that they yield."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from redkey_impl.objectives import Ids
from redkey_impl.objectives.next_token import decoder_input, pad
from redkey_properties.reference.batches import (
    NEWLINE,
    BatchDict,
    masked_batches,
    pair_batches,
    span_batches,
    texts,
    windows,
)
from redkey_properties.reference.objectives import (
    CLS,
    EOS,
    PAD,
    SENTINELS,
    VOCAB_SIZE,
    collate,
    generator,
)
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.selftest.catalogue.data import table
from redkey_properties.selftest.catalogue.data.next_token import drop_eos, shift_again
from redkey_properties.subjects.batches import Batches
from redkey_spec.facts import UNSCORED


def next_token_batches(batches: int, shift: bool) -> Iterator[BatchDict]:
    """The pad is EOS."""
    for rows in texts(batches):
        inputs, labels = collate([np.r_[row, EOS] for row in rows], pad_id=EOS, shift=shift)
        yield {"input_ids": inputs, "labels": labels, "attention_mask": labels != UNSCORED}


@honest
def masked_pipeline() -> Batches:
    """Nothing is declared, and there is no attention mask."""
    return Batches(masked_batches(60))


@honest
def next_token_pipeline() -> Batches:
    """Shifted already, with the last input dropped."""
    return Batches(next_token_batches(20, shift=True), eos_id=EOS, shifts=True)


@fault("mlm.independent")
def workers_share_a_seed() -> Batches:
    """Each loader worker got a copy of one generator."""
    return Batches(masked_batches(60, [np.random.default_rng(0) for _ in range(2)]))


@fault("clm.eos")
def pipeline_drops_eos() -> Batches:
    """Labels are ignored wherever the input is the pad id, which is EOS."""
    return Batches(
        batch | {"labels": drop_eos(batch["input_ids"], batch["labels"], EOS)[1]}
        for batch in next_token_batches(20, shift=False)
    )


@fault("clm.shift")
def pipeline_shifts_twice() -> Batches:
    """The dataset shifts, and so does the collator."""
    return Batches(
        shift_again(batch["input_ids"], batch["labels"])
        for batch in next_token_batches(20, shift=True)
    )


@fault("mlm.hidden")
def pipeline_never_masks() -> Batches:
    """The tokens are selected, but the masked copy is thrown away."""
    return Batches(
        (np.where(b["labels"] == UNSCORED, b["input_ids"], b["labels"]), b["labels"])
        for b in masked_batches(10)
    )


@fault("clm.output")
def window_inputs_not_cut() -> Batches:
    """The labels lose their first token, but the inputs keep their last."""
    return Batches((np.c_[b["input_ids"], b["labels"][:, -1]], b["labels"]) for b in windows(10))


@fault("clm.no_wrap")
def window_labels_rolled() -> Batches:
    """The shift is a roll, so a window's last label is its first input."""
    return Batches((b["input_ids"], np.roll(b["input_ids"], -1, axis=1)) for b in windows(10))


@honest
def windows_with_start_tokens() -> Batches:
    """Each document opens with the start token, and a row may begin anywhere in one."""
    return Batches(windows(10, start=[CLS]), bos_id=CLS, eos_id=EOS, shifts=True)


table(
    lambda start: Batches(windows(10, start), bos_id=CLS, eos_id=EOS, shifts=True),
    "stream.start",
    windows_without_start_tokens=([], "The declared start token was never added."),
    windows_with_two_start_tokens=([CLS, CLS], "The text has one, and the tokenizer adds one."),
)


@honest
def loss_mask_pipeline() -> Batches:
    """Megatron's: the padding has labels, and a mask switches them off."""
    return Batches(
        {"tokens": b["input_ids"], "labels": b["labels"].clip(EOS), "loss_mask": b["labels"] >= 0}
        for b in next_token_batches(10, shift=True)
    )


@fault("clm.shift")
def shifted_under_transformers_names() -> Batches:
    """The columns are input_ids and labels, so the model will shift them again."""
    return Batches(windows(10))


def _with_shift_labels(column: str) -> Batches:
    both = (b | {"labels": b["input_ids"], "shift_labels": b[column]} for b in windows(10))
    return Batches(both, shifts=False)


@honest
def shift_labels_beside_labels() -> Batches:
    """As for context parallelism. The loss takes them as they are."""
    return _with_shift_labels("labels")


@fault("clm.shift")
def shift_labels_not_shifted() -> Batches:
    """The labels are right, but the loss ignores them."""
    return _with_shift_labels("input_ids")


def _opening_with(start: list[int], share: float = 1, inside: Sequence[int] = ()) -> Batches:
    """That share of the rows; the others have only its first token. Nothing is declared."""
    rows = (
        np.r_[start if generator().random() < share else start[:1], row, inside, row[:3], EOS]
        for row in chain(*texts(6))
    )
    return Batches((ids.astype(int), ids.astype(int)) for ids in rows)


table(
    lambda share: _opening_with([CLS, CLS], share),
    "stream.start",
    undeclared_start_twice=(
        1,
        "The text has the start token already, and the tokenizer adds another.",
    ),
    undeclared_start_twice_in_some_rows=(0.1, "One of several data sets was saved with it."),
)


@fault("stream.start")
def undeclared_start_three_times() -> Batches:
    """The text, the template and the tokenizer each have it."""
    return replace(_opening_with([CLS] * 3), pad_id=PAD)


def _targets_opening_with(start: list[int], decoder_start: int | None, **facts: Any) -> Batches:
    """Each source has the start token once."""

    def opened(batch: BatchDict) -> BatchDict:
        labels = np.c_[np.tile(start, (len(batch["labels"]), 1)), batch["labels"]]
        pairs = {"input_ids": np.insert(batch["input_ids"], 0, CLS, axis=1), "labels": labels}
        if decoder_start is not None:
            pairs["decoder_input_ids"] = decoder_input(labels, start_id=decoder_start, pad_id=PAD)
        return pairs

    return Batches(map(opened, pair_batches(4)), **facts)


@honest
def targets_with_a_start_token() -> Batches:
    """As BART's, whose decoder starts with EOS."""
    return _targets_opening_with([CLS], EOS, bos_id=CLS)


faults(
    "stream.start",
    targets_start_twice=(
        "The text has the start token, and the tokenizer adds one. Nothing is declared.",
        lambda: _targets_opening_with([CLS, CLS], None),
    ),
    targets_start_twice_as_declared=(
        "The sources have it once, and the decoder starts with EOS.",
        lambda: _targets_opening_with([CLS, CLS], EOS, bos_id=CLS),
    ),
    decoder_starts_twice=(
        "The labels keep the token that the shift puts before them.",
        lambda: _targets_opening_with([CLS], CLS),
    ),
)


@fault("stream.start")
def undeclared_start_twice_in_windows() -> Batches:
    """The rows begin anywhere, so the pairs stand within them."""
    return Batches(windows(10, start=[CLS, CLS]), shifts=True)


@honest
def rows_with_two_pads_on_the_left() -> Batches:
    """Or one, or none. There is no attention mask, and no run is long enough to show the pad."""
    rows = (np.r_[[PAD] * (len(row) % 3), row].astype(int) for row in chain(*texts(6)))
    return Batches((ids, np.where(ids == PAD, UNSCORED, ids)) for ids in rows)


@honest
def rows_opening_with_a_blank_line() -> Batches:
    """Each turn does, and a newline is one token."""
    return _opening_with([NEWLINE, NEWLINE], inside=[NEWLINE, NEWLINE])


def _widened(rows: Ids, width: int, filler: int = PAD) -> Ids:
    return np.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=filler)


@honest
def pairs_of_one_width() -> Batches:
    """Sources and targets are padded to one length, and the model makes the decoder's input."""
    return Batches(
        (_widened(b["input_ids"], 128), _widened(b["labels"], 128, UNSCORED))
        for b in pair_batches(10)
    )


@honest
def pairs_padded_with_eos() -> Batches:
    """The pad is EOS, and only the real one is scored."""
    return Batches(
        ((np.maximum(b["input_ids"], EOS), b["labels"]) for b in pair_batches(10)), pad_id=EOS
    )


@fault("seq2seq.output")
def pair_labels_unsigned() -> Batches:
    """The labels are stored as uint16, in which -100 is 65,436."""
    batches = (b | {"labels": b["labels"].astype(np.uint16)} for b in pair_batches(10))
    return Batches(batches, objective="seq2seq", vocab_size=VOCAB_SIZE)


@fault("seq2seq.padding")
def pair_padding_scored() -> Batches:
    """The targets are padded by the tokenizer, and so with the pad id."""
    return Batches(b | {"labels": b["labels"].clip(PAD)} for b in pair_batches(10))


@fault("seq2seq.padding")
def pair_padding_scored_at_one_width() -> Batches:
    """Both sides are padded to the length limit, so most labels are the input."""
    sides = ((b["input_ids"], b["labels"].clip(PAD)) for b in pair_batches(5))
    return Batches((_widened(sources, 256), _widened(labels, 256)) for sources, labels in sides)


@fault("seq2seq.padding")
def pair_source_mask_inverted() -> Batches:
    """It is true for padding, as torch's key_padding_mask is."""
    return Batches(b | {"attention_mask": ~b["attention_mask"]} for b in pair_batches(10))


@fault("span.padding")
def span_padding_scored() -> Batches:
    """The targets are padded with the pad id, which the loss does not ignore."""
    batches = (b | {"labels": b["labels"].clip(PAD)} for b in span_batches(10))
    return Batches(batches, sentinel_ids=SENTINELS)


def _hiding_nothing(batches: Iterable[BatchDict], **facts: Any) -> Batches:
    return Batches((b | {"attention_mask": np.ones_like(b["input_ids"])} for b in batches), **facts)


def _padded_next_tokens(left: bool, label: int = UNSCORED) -> Batches:
    ids = (pad([np.r_[row, EOS] for row in rows], PAD, left) for rows in texts(10))
    batches = ({"input_ids": each, "labels": np.where(each == PAD, label, each)} for each in ids)
    return _hiding_nothing(batches, pad_id=PAD)


faults(
    "stream.mask",
    masked_rows_mask_all_ones=(
        "The mask is made after the rows were padded.",
        lambda: _hiding_nothing(masked_batches(60)),
    ),
    pair_sources_mask_all_ones=(
        "The sources come padded, so the collator takes them for whole.",
        lambda: _hiding_nothing(pair_batches(10)),
    ),
    span_sources_mask_all_ones=(
        "The mask is that of the texts, which were longer before their spans were removed.",
        lambda: _hiding_nothing(span_batches(10), sentinel_ids=SENTINELS),
    ),
    left_padding_mask_all_ones=(
        "The tokenizer pads on the left, as it does for generation.",
        lambda: _padded_next_tokens(left=True),
    ),
    scored_padding_mask_all_ones=(
        "The labels are ignored by the mask, which is made after the rows were padded.",
        lambda: _padded_next_tokens(left=False, label=PAD),
    ),
)


@honest
def windows_that_open_on_empty_documents() -> Batches:
    """Several EOS stand together, and EOS is the pad too."""
    lines = (np.concatenate([np.r_[row, EOS, EOS, EOS] for row in rows]) for rows in texts(10))
    cut = (line[:1024].reshape(-1, 32) for line in lines)
    return _hiding_nothing(({"input_ids": ids, "labels": ids} for ids in cut), pad_id=EOS)


@honest
def right_padding_mask_all_ones() -> Batches:
    """The causal mask hides that padding already."""
    return _padded_next_tokens(left=False)


@fault("seq2seq.eos")
def pair_eos_taken_for_padding() -> Batches:
    """EOS is the pad too, and the labels are ignored by their id."""
    batches = (
        b | {"labels": np.where(b["labels"] == EOS, UNSCORED, b["labels"])}
        for b in pair_batches(10)
    )
    return Batches(batches, eos_id=EOS)


@fault("seq2seq.eos")
def pair_eos_unscored() -> Batches:
    """The targets were tokenised without special tokens."""
    return Batches(
        b | {"labels": drop_eos(b["input_ids"], b["labels"], EOS)[1]} for b in pair_batches(10)
    )


@fault("seq2seq.decoder_input")
def pair_decoder_sees_its_label() -> Batches:
    """The decoder's input is the target itself."""
    return Batches(b | {"decoder_input_ids": b["labels"].clip(PAD)} for b in pair_batches(10))


@fault("seq2seq.decoder_input")
def pair_decoder_input_shifted_twice() -> Batches:
    """The data set shifts it, and so does the collator."""
    again = partial(decoder_input, start_id=PAD, pad_id=PAD)
    return Batches(
        b | {"decoder_input_ids": again(b["decoder_input_ids"])} for b in pair_batches(10)
    )


def _targets(change: Callable[[Ids], Ids]) -> Batches:
    """`change` makes a target's text of its source's."""
    rows = (
        {"input_ids": np.r_[row, EOS], "labels": np.r_[change(row), EOS]}
        for row in chain(*texts(6))
    )
    return Batches(rows, objective="seq2seq")


@fault("seq2seq.target")
def labels_are_the_source() -> Batches:
    """They were copied from the inputs, as for a decoder."""
    return _targets(lambda text: text)


@fault("seq2seq.target")
def labels_are_the_source_cut_short() -> Batches:
    """The wrong column is tokenised, with the targets' length limit."""
    return _targets(lambda text: text[:16])


@honest
def pairs_that_correct_a_text() -> Batches:
    """Most texts need no correction."""
    return _targets(lambda text: text if len(text) % 3 else np.delete(text, len(text) // 2))


@honest
def pairs_that_quote_a_span() -> Batches:
    """The target is an answer that stands in the source."""
    return _targets(lambda text: text[generator().integers(len(text) - 5) :][:5])
