"""Decoders that keep out of their future, but read the wrong part of their past."""

import math
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import Bart, Gpt
from redkey_impl.ops import Ops
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import WINDOW, chunked_forward, prefix_lm
from redkey_properties.selftest.catalogue.models.kit import (
    LONG,
    Masked,
    tiny,
    to_subject,
    with_forward,
)
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Model


@fault("causal.reads_past")
def reads_only_itself() -> Subject:
    """The triangle is only its diagonal."""
    return to_subject(tiny(Gpt, Masked(lambda query, key: key == query)))


@fault("causal.reads_past")
def input_shifted_again() -> Subject:
    """The decoder shifts an input that is shifted already, so no output sees its own token."""
    model = tiny(Bart)

    def forward(source: Ids, target: Ids) -> Array:
        return model.forward(source, np.insert(target[:, :-1], 0, 2, axis=1))

    return with_forward(model, forward)


@fault("causal.reads_past")
def blocks_do_not_look_back() -> Subject:
    """Attention runs in blocks of 32, and each forgets the blocks before it."""
    return to_subject(
        tiny(Gpt, Masked(lambda query, key: (key <= query) & (key // 32 == query // 32)))
    )


@fault("causal.reads_past")
def undeclared_window() -> Subject:
    """A default window of 128 tokens was left on."""
    mask = Masked(lambda query, key: (key <= query) & (query - key < 128))
    return to_subject(tiny(Gpt, mask, layers=1, max_length=LONG))


@fault("causal.reads_past")
def late_outputs_read_nothing() -> Subject:
    """From slot 16 on, a query reads only itself."""
    mask = Masked(lambda query, key: (key == query) | (key <= query) & (query < 16))
    return to_subject(tiny(Gpt, mask), padding="right")


@fault("causal.reads_past")
def late_keys_never_read() -> Subject:
    """Only the first tile of 16 keys is read, beside a query's own."""
    mask = Masked(lambda query, key: (key == query) | (key <= query) & (key < 16))
    return to_subject(tiny(Gpt, mask), padding="right")


@fault("causal.reads_past")
def one_key_never_read() -> Subject:
    """No later query reads slot 21, which is neither an end nor the edge of a block."""
    mask = Masked(lambda query, key: (key == query) | (key <= query) & (key != 21))
    return to_subject(tiny(Gpt, mask), padding="right")


@fault("causal.reads_past")
def one_cell_of_the_mask_missing() -> Subject:
    """In a single layer, query 13 does not read key 6."""
    mask = Masked(lambda query, key: (key <= query) & ((query != 13) | (key != 6)))
    return to_subject(tiny(Gpt, mask, layers=1), padding="right")


@fault("causal.reads_past")
def chunks_shorter_than_declared() -> Subject:
    """Blocks of 16 are declared, and attention stays within blocks of 8."""
    model = tiny(Gpt)
    return with_forward(model, chunked_forward(model, 8), chunk=16)


@fault("causal.window")
def chunks_longer_than_declared() -> Subject:
    """Blocks of 8 are declared, and attention runs over blocks of 16."""
    model = tiny(Gpt)
    return with_forward(model, chunked_forward(model, 16), chunk=8, layers=None)


def _sliding(width: int, layers: int) -> Subject:
    """A decoder that declares `WINDOW`, and reads `width` tokens."""
    mask = Masked(lambda query, key: (key <= query) & (query - key < width))
    return to_subject(tiny(Gpt, mask, layers=layers), window=WINDOW, padding="left")


@fault("causal.reads_past")
def window_one_too_short() -> Subject:
    """The window leaves out the oldest token that it should hold."""
    return _sliding(WINDOW - 1, layers=1)


@fault("causal.reads_past")
def window_one_too_short_in_two_layers() -> Subject:
    """Each layer leaves out its oldest token, and the other makes up for it within the window."""
    return _sliding(WINDOW - 1, layers=2)


@fault("causal.window")
def window_one_too_far() -> Subject:
    """The window is compared with `<=`, and reaches one token too far back."""
    return _sliding(WINDOW + 1, layers=1)


@fault("causal.window")
def window_too_far_in_one_layer() -> Subject:
    """Of two layers, only the second reaches one token too far back."""

    class Uneven(Ops):
        def hide(self, name: str, scores: Array, visible: Mask) -> Array:
            width = WINDOW + name.startswith("decoder.1")
            mask = Masked(lambda query, key: (key <= query) & (query - key < width))
            return mask.hide(name, scores, visible)

    return to_subject(tiny(Gpt, Uneven()), window=WINDOW, padding="left")


@fault("causal.prefix")
def prefix_ignored() -> Subject:
    """`prefix` is accepted, and the mask stays a plain triangle."""
    return prefix_lm(lambda prefix: 0)


@fault("causal.prefix")
def prefix_one_too_short() -> Subject:
    """The last token of the prefix is not read by those before it."""
    return prefix_lm(lambda prefix: prefix - 1)


@fault("causal.prefix")
def prefix_capped() -> Subject:
    """Only the first block of 16 tokens can be two-way."""
    return prefix_lm(lambda prefix: np.minimum(prefix, 16))


@fault("causal.prefix")
def prefix_lost_under_padding() -> Subject:
    """The branch for padded batches builds a plain triangle."""
    model, sound = tiny(Gpt), prefix_lm(lambda prefix: prefix)
    assert isinstance(sound, Model)

    def forward(ids: Ids, keep: Mask, prefix: int) -> Any:
        return sound.forward(ids, keep, prefix * keep.all())

    return with_forward(model, forward, padding="right")


@fault("causal.no_length")
def scores_scaled_by_length() -> Subject:
    """Scores grow with the log of the row's length, not of the number of keys that a query sees."""

    class LogScaled(Ops):
        def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
            return super().scores(name, queries, keys, bias) * math.log(keys.shape[2] + 1, 16)

    return to_subject(tiny(Gpt, LogScaled()))


@fault("causal.no_length")
def positions_from_the_end() -> Subject:
    """The position table is sliced with `[-T:]` instead of `[:T]`."""

    class Backwards(Gpt):
        def positions(self, ids: Ids, keep: Mask | None, slots: Ids) -> Ids:
            unused = self.config.max_length - 1 - int(slots[-1])
            return super().positions(ids, keep, slots) + unused

    return to_subject(tiny(Backwards))


@fault("causal.no_length")
def hidden_scores_zeroed() -> Subject:
    """Future scores are multiplied by zero, so each still adds 1 to the softmax's sum."""

    class Multiplied(Ops):
        def attention_map(
            self, name: str, queries: Array, keys: Array, visible: Mask, bias: Array | None
        ) -> Array:
            return self.softmax(name, self.scores(name, queries, keys, bias) * visible) * visible

    return to_subject(tiny(Gpt, Multiplied()))
