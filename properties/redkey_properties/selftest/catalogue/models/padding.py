"""Padding that reaches the real tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bert, Cache, Gpt, Source
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.kit import (
    Softened,
    delayed,
    tiny,
    to_subject,
    with_forward,
    with_mixing,
)
from redkey_properties.subjects.base import Subject


def _misreading(misread: Callable[[Mask], Mask], **facts: Any) -> Subject:
    """An encoder that attends to the keys `misread(keep)`."""
    model = tiny(Bert)

    def forward(ids: Ids, keep: Mask) -> Array:
        return model.forward(ids, keep, visible=misread(keep)[:, None])

    return to_subject(model, forward=forward, **facts)


@fault("padding.finite")
def nan_under_left_padding() -> Subject:
    """Hidden scores are -inf, so a pad that sees no key is NaN, and the next layer spreads it."""
    return to_subject(tiny(Gpt, Softened(np.inf)))


@fault("padding.unread")
def padding_mask_ignored() -> Subject:
    """`keep` is accepted, and never reaches attention."""
    return _misreading(np.ones_like)


@fault("padding.unread")
def first_pad_read() -> Subject:
    """A row's length is compared with `<=`, which lets in one pad."""
    return _misreading(
        lambda keep: np.arange(keep.shape[1]) <= keep.sum(axis=1, keepdims=True), padding="right"
    )


@fault("padding.unread", "bidirectional")  # real tokens are hidden in the pads' place
def padding_assumed_on_the_right() -> Subject:
    """The mask is rebuilt from each row's length, wherever the padding really is."""
    return _misreading(lambda keep: np.arange(keep.shape[1]) < keep.sum(axis=1, keepdims=True))


@fault("padding.unread")
def mask_skipped_if_first_row_is_full() -> Subject:
    """Only the first row is consulted on whether the batch needs a mask."""
    return _misreading(lambda keep: keep | keep[0].all())


@fault("padding.unread", "bidirectional")  # real tokens are hidden in the pads' place
def mask_transposed_when_square() -> Subject:
    """The mask's layout is guessed from its shape: wrongly, with as many rows as tokens."""
    return _misreading(lambda keep: keep.T if len(keep) == keep.shape[1] else keep)


@fault("padding.unread")
def padding_faintly_read() -> Subject:
    """Padding has only 14 taken from its scores, which leaves it a millionth of its weight."""
    return to_subject(tiny(Bert, Softened(14)))


@fault("padding.unread")
def cross_attention_reads_padding() -> Subject:
    """The source's mask reaches the encoder, but not the cross-attention."""

    class Forgetful(T5):
        def read(self, source: Ids, source_keep: Mask | None, trace: Any = None) -> Cache:
            return Cache(source=Source(self.encode(source, source_keep)))

    return to_subject(tiny(Forgetful))


@fault("padding.unread")
def convolution_reads_padding() -> Subject:
    """A causal convolution runs before the padding is zeroed, and so reads what is on the left."""

    class Convolved(Gpt):
        def embed(self, stack: str, tokens: Array, positions: Ids, segments: Ids | None) -> Array:
            return super().embed(stack, tokens + 0.5 * delayed(tokens, 1), positions, segments)

    return to_subject(tiny(Convolved), step=None, generate=None)


@fault("padding.alone")
def pads_take_positions() -> Subject:
    """Slots are numbered as if they were text, so left padding moves every position."""
    model = tiny(Gpt)
    return with_forward(
        model, lambda ids, keep: model.forward(ids, keep, np.arange(ids.shape[1])[None])
    )


@fault("padding.alone")
def padding_zeroed_but_attended() -> Subject:
    """Pads are overwritten with one id instead of being hidden, and still take attention."""
    model = tiny(Bert)
    return to_subject(model, forward=lambda ids, keep: model.forward(ids * keep), padding="right")


@fault("padding.alone")
def mean_counts_padding() -> Subject:
    """A summary of the row is divided by the padded length."""
    return with_mixing(tiny(Bert), lambda x: 0.1 * x.mean(axis=1, keepdims=True))


@fault("padding.alone")
def pad_id_assumed_zero() -> Subject:
    """Padding is read from the ids as 0, but this vocabulary's pad is 1."""
    model = tiny(Bert, pad_id=1)
    return to_subject(model, forward=lambda ids: model.forward(ids, ids != 0), special_ids=[0])


@fault("padding.unread")
def encode_drops_the_mask() -> Subject:
    """`forward` hides the source's padding, but the encoder on its own does not."""
    model = tiny(T5)
    return to_subject(model, encode=lambda source, source_keep=None: model.encode(source))


@fault("padding.unread")
def first_micro_batchs_mask_for_all() -> Subject:
    """A large batch is cut into pieces of 32 rows, and its mask is not."""
    return _misreading(lambda keep: keep[np.arange(len(keep)) % 32])


@fault("padding.unread")
def prefix_reads_left_padding() -> Subject:
    """The two-way block is added to the mask after the padding was taken out."""
    model = tiny(Gpt)

    def forward(ids: Ids, keep: Mask, prefix: int) -> Array:
        key = np.arange(ids.shape[1])
        return model.forward(
            ids, keep, visible=(key <= key[:, None]) & keep[:, None] | (key < prefix)
        )

    return with_forward(model, forward, padding="left")
