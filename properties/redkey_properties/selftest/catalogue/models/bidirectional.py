"""Encoders that do not read both sides, or read too far."""

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bert
from redkey_properties.reference.models import TINY_MASK_ID
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import WINDOW
from redkey_properties.selftest.catalogue.models.kit import LONG, Masked, real, tiny, to_subject
from redkey_properties.subjects.base import Subject


@fault("bidirectional.both_sides")
def causal_encoder() -> Subject:
    """BERT is built from a decoder's blocks, triangle and all."""
    return to_subject(tiny(Bert, Masked(lambda query, key: key <= query)))


@fault("bidirectional.both_sides")
def encoder_causal_without_padding() -> Subject:
    """With no padding T5's encoder skips its mask, and the kernel's default is causal."""

    class Skipping(T5):
        def visible(self, stack: str, queries: Ids, keys: Ids, keep: Mask | None) -> Mask:
            skipped = keep is None or keep.all()
            return super().visible("decoder" if skipped else stack, queries, keys, keep)

    return to_subject(tiny(Skipping))


@fault("bidirectional.both_sides")
def encoder_in_separate_chunks() -> Subject:
    """Long input is encoded in chunks of 128 that never meet."""
    return to_subject(
        tiny(Bert, Masked(lambda query, key: key // 128 == query // 128), max_length=LONG)
    )


@fault("bidirectional.both_sides")
def ragged_keys_dropped() -> Subject:
    """The loop over keys runs in whole tiles of 16, and leaves out the remainder."""
    mask = Masked(lambda query, key: key < max(key.size // 16, 1) * 16)
    return to_subject(tiny(Bert, mask), padding="right")


@fault("bidirectional.mask_token")
def mask_token_hidden_like_padding() -> Subject:
    """The mask token is hidden from attention, as if it were padding."""
    model = tiny(Bert)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        return model.forward(ids, keep, visible=(real(ids, keep) & (ids != TINY_MASK_ID))[:, None])

    return to_subject(model, forward=forward, mask_id=TINY_MASK_ID)


@fault("bidirectional.mask_token")
def mask_token_reads_nothing() -> Subject:
    """A masked position attends to itself alone, so it has no context to predict from."""
    model = tiny(Bert)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        allowed = (ids != TINY_MASK_ID)[:, :, None] | np.eye(ids.shape[1], dtype=bool)
        return model.forward(ids, keep, visible=allowed & real(ids, keep)[:, None])

    return to_subject(model, forward=forward, mask_id=TINY_MASK_ID)


@fault("bidirectional.window")
def window_lopsided() -> Subject:
    """The window is right on the left, and one token too wide on the right."""
    mask = Masked(lambda query, key: (query - WINDOW < key) & (key <= query + WINDOW))
    return to_subject(tiny(Bert, mask, layers=1), window=WINDOW)


@fault("bidirectional.both_sides")
def one_key_never_read_by_an_encoder() -> Subject:
    """No other query reads slot 22."""
    mask = Masked(lambda query, key: (key == query) | (key != 22))
    return to_subject(tiny(Bert, mask), padding="right")
