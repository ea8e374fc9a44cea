"""Decoders that read their future."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bart, Gpt
from redkey_impl.ops import Ops
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.reference.rounding import Bfloat16, Int8
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import Experts, prefix_lm
from redkey_properties.selftest.catalogue.models.kit import (
    LONG,
    Masked,
    Softened,
    delayed,
    real,
    real_keys,
    scaled,
    tiny,
    to_subject,
    with_forward,
    with_mixing,
)
from redkey_properties.subjects.base import Subject

TILE = 16


def _unmasked_when(trigger: Callable[[Ids, Mask | None], Any]) -> Subject:
    """A decoder that loses its triangle whenever `trigger(ids, keep)` holds."""
    sound, unmasked = tiny(Gpt), tiny(Gpt, Masked(lambda query, key: True))

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        return (unmasked if trigger(ids, keep) else sound).forward(ids, keep)

    return to_subject(sound, forward=forward)


# The triangle is wrong


@fault("causal.no_future")
def no_causal_mask() -> Subject:
    """The decoder has no triangle at all."""
    return to_subject(tiny(Gpt, Masked(lambda query, key: True)))


@fault("causal.no_future")
def diagonal_off_by_one() -> Subject:
    """Each position also reads the next token."""
    return to_subject(tiny(Gpt, Masked(lambda query, key: key <= query + 1)))


@fault("causal.no_future")
def triangle_transposed() -> Subject:
    """BART's decoder keeps the upper triangle instead of the lower."""
    return to_subject(tiny(Bart, Masked(lambda query, key: key >= query, "decoder.*.attention")))


@fault("causal.no_future")
def later_layer_unmasked() -> Subject:
    """T5's triangle travels with the first layer's bias, and never reaches the second."""
    return to_subject(tiny(T5, Masked(lambda query, key: True, "decoder.1.attention")))


@fault("causal.no_future")
def one_head_unmasked() -> Subject:
    """One head of one layer has no triangle."""
    last_head = np.arange(4)[:, None, None] == 3
    return to_subject(
        tiny(Gpt, Masked(lambda query, key: (key <= query) | last_head, "*.1.attention"))
    )


@fault("causal.no_future")
def prefix_one_too_long() -> Subject:
    """The two-way prefix takes in the first token after it."""
    return prefix_lm(lambda prefix: prefix + 1)


# It is wrong only at some lengths


@fault("causal.no_future")
def triangle_ends_at_128() -> Subject:
    """The stored triangle has 128 rows, and later queries go unmasked."""
    mask = Masked(lambda query, key: (key <= query) | (query >= 128))
    return to_subject(tiny(Gpt, mask, max_length=LONG))


@fault("causal.no_future")
def leak_at_block_edge() -> Subject:
    """The last query of each block of 64 reads the first key of the next."""
    mask = Masked(lambda query, key: key <= query + (query % 64 == 63))
    return to_subject(tiny(Gpt, mask, max_length=LONG))


@fault("causal.no_future")
def ragged_tail_unmasked() -> Subject:
    """Whole tiles are masked; the remainder after them, in rows of two tiles or more, is not."""

    def rule(query: Ids, key: Ids) -> Any:
        tiles = key.size // TILE
        return (key <= query) | ((tiles >= 2) & (query >= tiles * TILE))

    return to_subject(tiny(Gpt, Masked(rule)))


@fault("causal.no_future")
def last_slot_always_visible() -> Subject:
    """A clamped index leaves the very last slot of the context visible to all."""
    return to_subject(
        tiny(Gpt, Masked(lambda query, key: (key <= query) | (key == 99)), max_length=100)
    )


# It is lost on one path


@fault("causal.no_future")
def unmasked_without_keep() -> Subject:
    """The triangle is built from the padding mask, so without one there is none."""
    return _unmasked_when(lambda ids, keep: keep is None)


@fault("causal.no_future")
def unmasked_with_padding() -> Subject:
    """Once any row is padded, the padding mask replaces the triangle."""
    return _unmasked_when(lambda ids, keep: not real(ids, keep).all())


@fault("causal.no_future")
def unmasked_with_left_padding() -> Subject:
    """A guard against queries that see no key drops the triangle for left-padded batches."""
    return _unmasked_when(lambda ids, keep: not real(ids, keep)[:, 0].all())


@fault("causal.no_future")
def unmasked_when_batch_equals_length() -> Subject:
    """With as many rows as tokens, the [B, T] padding mask is taken for the [T, T] triangle."""
    return _unmasked_when(lambda ids, keep: len(ids) == ids.shape[1])


@fault("causal.no_future")
def unmasked_with_positions() -> Subject:
    """Passing `positions` selects a kernel that was never told to be causal."""
    usual, kernel = tiny(Gpt), tiny(Gpt, Masked(lambda query, key: True))

    def forward(ids: Ids, keep: Mask | None = None, positions: Ids | None = None) -> Array:
        return (usual if positions is None else kernel).forward(ids, keep, positions)

    return to_subject(usual, forward=forward)


# Hidden scores still count


@fault("causal.no_future")
def mask_after_softmax() -> Subject:
    """Future weights are zeroed after the softmax, whose sum has already counted them."""

    class Late(Ops):
        def attention_map(
            self, name: str, queries: Array, keys: Array, visible: Mask, bias: Array | None
        ) -> Array:
            return super().attention_map(name, queries, keys, real_keys(visible), bias) * visible

    return to_subject(tiny(Gpt, Late()))


@fault("causal.no_future", "padding")  # the same constant hides the padding
def mask_constant_too_small() -> Subject:
    """Hidden scores lose 10,000, and this model's scores differ by more than that."""
    return to_subject(scaled(tiny(Gpt, Softened(1e4)), "decoder.1.*.query.weight", 2e3))


# The leak is outside attention


@fault("causal.no_future")
def centred_convolution() -> Subject:
    """A convolution of width 3 is padded on both sides, not on the left."""
    return with_mixing(tiny(Gpt), lambda x: 0.3 * delayed(x, 1) + 0.3 * delayed(x, -1))


@fault("causal.no_future")
def token_shift_wraps() -> Subject:
    """The previous token is fetched with `roll`, so the first position gets the last."""
    return with_mixing(tiny(Gpt), lambda x: 0.5 * np.roll(x, 1, axis=1))


@fault("causal.no_future")
def statistics_over_time() -> Subject:
    """A norm takes its mean over the tokens of a row, not over the features of a token."""
    return with_mixing(tiny(Gpt), lambda x: -x.mean(axis=1, keepdims=True))


@fault("causal.no_future")
def experts_keep_their_best_tokens() -> Subject:
    """An expert over its capacity of 8 drops its weakest tokens, which later ones can outbid."""

    class Crowded(Experts, Gpt):
        def route(self, affinity: Array) -> Array:
            wanted = super().route(affinity)
            rank = np.where(wanted, -affinity, np.inf).argsort(axis=1).argsort(axis=1)
            return wanted & (rank < 8)

    model = tiny(Crowded)
    return with_forward(model, lambda ids: model.forward(ids))


@fault("causal.no_future")
def faint_leak() -> Subject:
    """A thousandth of the next token is mixed in."""
    return with_mixing(tiny(Gpt), lambda x: 1e-3 * delayed(x, -1))


@fault("causal.no_future")
def very_faint_leak() -> Subject:
    """A millionth of the next token is mixed in: a few units in float32's last place."""
    return with_mixing(tiny(Gpt), lambda x: 1e-6 * delayed(x, -1))


@fault("causal.no_future")
def faint_leak_in_bfloat16() -> Subject:
    """A hundredth of the next token is mixed in: a unit or two in bfloat16's last place."""
    model = tiny(Gpt, Bfloat16())
    return with_mixing(model, lambda x: 1e-2 * delayed(x, -1), precision="bfloat16")


@fault("causal.no_future")
def diagonal_off_by_one_in_int8() -> Subject:
    """Each position reads the next token, in a model where every token moves every scale."""

    class Quantised(Masked, Int8):
        pass

    return to_subject(tiny(Gpt, Quantised(lambda query, key: key <= query + 1)), precision="int8")


@fault("causal.no_future")
def slots_compared_in_bfloat16() -> Subject:
    """The triangle is built in the model's dtype, in which slots past 256 round together."""
    mask = Masked(lambda query, key: round_to_bfloat16(key * 1.0) <= round_to_bfloat16(query * 1.0))
    return to_subject(tiny(Gpt, mask, max_length=300), padding="right")


@fault("causal.no_future")
def unmasked_in_large_batches() -> Subject:
    """From 16 rows on another kernel is chosen, which is not told to be causal."""
    sound, fast = tiny(Gpt), tiny(Gpt, Masked(lambda query, key: key >= 0))
    return with_forward(sound, lambda ids: (fast if len(ids) >= 16 else sound).forward(ids))
