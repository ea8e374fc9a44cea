"""Gross faults in coarse number formats, where they might pass for rounding or faintness."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, AnyModel, Bert, Cache, Gpt
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.reference.models import TINY_MASK_ID
from redkey_properties.reference.rounding import EMULATIONS, Bfloat16, Int8
from redkey_properties.selftest.catalogue import Specimen, add, fault, honest
from redkey_properties.selftest.catalogue.models.designs import (
    RotaryBert,
    RotaryGpt,
    chunked_forward,
)
from redkey_properties.selftest.catalogue.models.kit import (
    delayed,
    fresh,
    real,
    scaled,
    tiny,
    to_subject,
    with_forward,
    with_mixing,
)
from redkey_properties.subjects.base import Subject
from redkey_spec.precision import PRECISIONS

M = TypeVar("M", bound=AnyModel)
Build = Callable[[str], Subject]

_AS_INT4 = ("int8-rows", "int8-blocks", "int2")  # these claims treat them just as they treat int4
_FORMATS = [name for name, each in PRECISIONS.items() if each.coarse and name not in _AS_INT4]


def in_every_format(breaks: str) -> Callable[[Build], Build]:
    """Enter the decorated builder once for each coarse precision."""

    def register(build: Build) -> Build:
        for name in _FORMATS:
            about = f"In {name}: {build.__doc__}"
            add(Specimen(f"{build.__name__}_in_{name}", about, partial(build, name), breaks))
        return build

    return register


def _tiny(kind: type[M], precision: str, **changes: Any) -> M:
    return tiny(kind, EMULATIONS[precision](), **{"max_length": 24} | changes)


@in_every_format("causal.reads_past")
def decoder_without_attention(precision: str) -> Subject:
    """no token reads another."""
    return to_subject(scaled(_tiny(Gpt, precision), "*.output.weight", 0), precision=precision)


@in_every_format("bidirectional.both_sides")
def encoder_without_attention(precision: str) -> Subject:
    """no token reads another."""
    return to_subject(scaled(_tiny(Bert, precision), "*.output.weight", 0), precision=precision)


@in_every_format("cross.whole_source")
def source_never_read(precision: str) -> Subject:
    """cross-attention adds nothing."""
    return to_subject(scaled(_tiny(T5, precision), "*.cross.output.weight", 0), precision=precision)


@in_every_format("causal.reads_past")
def blocks_forget_each_other(precision: str) -> Subject:
    """attention stays within blocks of 16 that were not declared."""
    model = _tiny(Gpt, precision)
    return with_forward(model, chunked_forward(model, 16), precision=precision)


@fault("bidirectional.both_sides", "padding")  # so a padded row differs from itself alone
def no_attention_under_padding() -> Subject:
    """In bfloat16, a padded batch takes a path on which each token reads only itself."""
    model = tiny(Bert, Bfloat16())

    def forward(ids: Ids, keep: Mask) -> Array:
        alone = np.eye(ids.shape[1], dtype=bool)[None]
        return model.forward(ids, keep, visible=None if keep.all() else alone)

    return with_forward(model, forward, precision="bfloat16")


@in_every_format("positions.order")
def order_blind_encoder(precision: str) -> Subject:
    """BERT's position vectors are never added."""
    return to_subject(scaled(_tiny(Bert, precision), "*.positions", 0), precision=precision)


@in_every_format("positions.order")
def order_blind_decoder(precision: str) -> Subject:
    """a decoder of one layer has no positions."""
    return to_subject(
        scaled(_tiny(Gpt, precision, layers=1), "*.positions", 0), precision=precision
    )


@in_every_format("positions.order")
def order_blind_source(precision: str) -> Subject:
    """T5's encoder lost its relative bias."""
    return to_subject(scaled(_tiny(T5, precision), "encoder.relative_bias", 0), precision=precision)


@in_every_format("cache.steps")
def faint_cache_thrown_away(precision: str) -> Subject:
    """each step starts afresh, in an untrained model whose attention adds little."""
    model = fresh(_tiny(RotaryGpt, precision))

    def step(ids: Ids, state: Cache | None) -> tuple[Array, Cache]:
        return model.step(ids, None)

    return to_subject(model, step=step, generate=None, precision=precision)


@in_every_format("bidirectional.mask_token")
def mask_token_hidden(precision: str) -> Subject:
    """the mask token is hidden from attention, which adds little unless rows share their scales."""
    model = _tiny(Bert, precision)
    model = model if PRECISIONS[precision].shared_scales else fresh(model)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        return model.forward(ids, keep, visible=(real(ids, keep) & (ids != TINY_MASK_ID))[:, None])

    return to_subject(model, forward=forward, mask_id=TINY_MASK_ID, precision=precision)


def _untrained_encoder(precision: str) -> Subject:
    model = fresh(_tiny(RotaryBert, precision))
    return to_subject(model, precision=precision, mask_id=TINY_MASK_ID)


@honest
def untrained_in_bfloat16() -> Subject:
    """A rotary encoder with weights of deviation 0.02: order and other tokens are only faint."""
    return _untrained_encoder("bfloat16")


@honest
def untrained_in_int8() -> Subject:
    """A rotary encoder whose faint effects are mostly lost between two steps of int8."""
    return _untrained_encoder("int8")


@fault("batch.independent")
def rows_mixed_in_int8() -> Subject:
    """Each token gets the batch's mean added, which shared scales can't excuse."""
    return with_mixing(tiny(Gpt, Int8()), lambda x: 2 * x.mean(axis=0), precision="int8")


@fault("causal.no_future")
def chaotic_leak_in_bfloat16() -> Subject:
    """The next token's features multiply a token's own, so the leak has no fixed direction."""
    model = tiny(Gpt, Bfloat16())
    return with_mixing(model, lambda x: 0.3 * x * delayed(x, -1), precision="bfloat16")


def _unordered(model: Gpt) -> Subject:
    """Each output is rounded to bfloat16 up or down by chance, as sums in any order are."""
    rng = np.random.default_rng(0)

    def forward(ids: Ids) -> Array:
        logits = model.forward(ids)
        return round_to_bfloat16(logits * (1 + 5e-4 * rng.standard_normal(logits.shape)))

    return with_forward(model, forward, precision="bfloat16")


@honest
def drifting_in_bfloat16() -> Subject:
    """Calls differ by a last bit here and there."""
    return _unordered(tiny(Gpt))


@fault("causal.reads_past")
def drifting_without_attention() -> Subject:
    """No token reads another, but outputs drift by a last bit, as if they did."""
    return _unordered(scaled(tiny(Gpt), "*.output.weight", 0))
