"""Next-token batchers, alone and with a loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.objectives import Ids
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.objectives.next_token import pad
from redkey_properties.reference.objectives import CLS, EOS, PAD, batcher, collate, loss
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.subjects.data import NextTokenBatcher
from redkey_spec.facts import UNSCORED

InputsAndLabels = tuple[Ids, Ids]
_shifting_loss = partial(cross_entropy, shift=True)


def shift_again(inputs: Ids, labels: Ids) -> InputsAndLabels:
    """Each position is scored against the token after the next."""
    return inputs, np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=UNSCORED)


def drop_eos(inputs: Ids, labels: Ids, eos_id: int) -> InputsAndLabels:
    """What telling padding by its id does, when that id is EOS."""
    return inputs, np.where(labels == eos_id, UNSCORED, labels)


def _then(change: Callable[[Ids, Ids], InputsAndLabels], **facts: Any) -> NextTokenBatcher:
    return batcher(lambda rows: change(*collate(rows, pad_id=facts.get("pad_id", PAD))), **facts)


@honest
def batcher_as_in_transformers() -> NextTokenBatcher:
    """Labels equal the inputs, the pad is EOS and on the left, and the loss shifts."""
    function = partial(collate, pad_id=EOS, shift=False, left=True)
    return batcher(function, pad_id=EOS, shifts=False, loss=loss(_shifting_loss, shifts=True))


@honest
def batcher_with_bos() -> NextTokenBatcher:
    """A start token goes first, so that every token is a target."""
    return batcher(lambda rows: collate([np.r_[CLS, row] for row in rows]), special_ids=[CLS])


@honest
def batcher_keeping_last_input() -> NextTokenBatcher:
    """Sorts its rows, keeps EOS among the inputs, and pads to a multiple of 8."""

    def collate_wide(rows: list[Ids]) -> InputsAndLabels:
        inputs, labels = shift_again(*collate(sorted(rows, key=len), shift=False))
        more = (0, 0), (0, -inputs.shape[1] % 8)
        return np.pad(inputs, more), np.pad(labels, more, constant_values=UNSCORED)

    return batcher(collate_wide, loss=cross_entropy)


@fault("clm.output")
def batch_labels_unsigned() -> NextTokenBatcher:
    """The labels have the corpus's type, uint16, in which -100 is 65,436."""
    return _then(lambda inputs, labels: (inputs, labels.astype(np.uint16)))


@fault("clm.inputs")
def silent_truncation() -> NextTokenBatcher:
    """Rows are cut at 512 tokens, though 1,024 are declared."""
    return _then(lambda inputs, labels: (inputs[:, :512], labels[:, :512]))


@fault("clm.shift")
def batch_shifted_twice() -> NextTokenBatcher:
    """Training on the token two ahead."""
    return _then(shift_again)


@fault("clm.shift")
def batch_not_shifted() -> NextTokenBatcher:
    """Declared to shift, it trains the model to copy."""
    return batcher(partial(collate, shift=False))


@fault("clm.shift")
def token_zero_unscored() -> NextTokenBatcher:
    """Id 0 is taken for padding, in a vocabulary where it is a word."""
    return _then(partial(drop_eos, eos_id=0), pad_id=EOS)


@fault("clm.eos")
def eos_dropped_with_padding() -> NextTokenBatcher:
    """The pad is EOS, and padding is told by its id."""
    return _then(partial(drop_eos, eos_id=EOS), pad_id=EOS)


@fault("clm.padding")
def padding_scored() -> NextTokenBatcher:
    """The labels are padded with the pad id."""
    return _then(lambda inputs, labels: (inputs, np.maximum(labels, PAD)))


@fault("clm.padding")
def labels_wrap_around() -> NextTokenBatcher:
    """The shift is a roll, so EOS is scored against the row's first token."""
    return batcher(lambda rows: (pad(rows, PAD), pad([np.roll(row, -1) for row in rows], UNSCORED)))


@fault("clm.with_loss")
def batcher_and_loss_both_shift() -> NextTokenBatcher:
    """Each is right alone."""
    return batcher(loss=loss(_shifting_loss, shifts=True))


@fault("clm.with_loss")
def neither_batcher_nor_loss_shifts() -> NextTokenBatcher:
    """Each leaves it to the other."""
    return batcher(partial(collate, shift=False), shifts=False, loss=cross_entropy)


def _padded_far_left(rows: list[Ids], shift: bool) -> InputsAndLabels:
    inputs, labels = collate(rows, shift=shift, left=True)
    more = (0, 0), (2, 0)
    return np.pad(inputs, more), np.pad(labels, more, constant_values=UNSCORED)


@honest
def batcher_scoring_the_first_token() -> NextTokenBatcher:
    """Pads on the left, and then shifts all labels, as transformers' models do."""
    return batcher(lambda rows: shift_again(*_padded_far_left(rows, shift=False)))


@fault("clm.padding")
def last_left_pad_scored() -> NextTokenBatcher:
    """The pad before each text is its own label, as if it were a start token."""

    def one_early(rows: list[Ids]) -> InputsAndLabels:
        inputs, labels = _padded_far_left(rows, shift=False)
        return inputs, np.where(np.roll(labels, -1, axis=1) == UNSCORED, labels, inputs)

    return batcher(one_early, shifts=False)
