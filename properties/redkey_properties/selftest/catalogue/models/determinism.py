"""Randomness left on, and state that outlives a call."""

from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bart, Bert, Cache, Gpt
from redkey_impl.ops import Ops
from redkey_properties.reference.features import packed_forward
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import RotaryGpt, rotate
from redkey_properties.selftest.catalogue.models.kit import (
    tiny,
    to_subject,
    with_forward,
    with_mixing,
)
from redkey_properties.subjects.base import Subject


def dropout(x: Array, rng: Any) -> Array:
    return x * (rng.random(x.shape) >= 0.1) / 0.9


@fault("determinism.repeats")
def dropout_left_on() -> Subject:
    """Every branch still has dropout, drawn from the global generator."""

    class Training(Ops):
        def residual(self, name: str, x: Array, branch: Array) -> Array:
            return x + dropout(branch, np.random)

    return to_subject(tiny(Gpt, Training()))


@fault("determinism.repeats")
def attention_dropout_left_on() -> Subject:
    """The fused attention drops weights in evaluation too, with a generator of its own."""
    rng = np.random.default_rng(0)

    class Fused(Ops):
        def softmax(self, name: str, x: Array) -> Array:
            return dropout(super().softmax(name, x), rng)

    return to_subject(tiny(Bart, Fused()))


@fault("determinism.repeats")
def dropout_when_padded() -> Subject:
    """Only the slow path, which padded batches take, still has dropout."""
    rng = np.random.default_rng(0)

    class TwoPaths(Ops):
        def attend(
            self, name: str, queries: Array, keys: Array, values: Array, visible: Mask, bias: Array
        ) -> Array:
            mixed = super().attend(name, queries, keys, values, visible, bias)
            return mixed if visible.all() else dropout(mixed, rng)

    return to_subject(tiny(Bert, TwoPaths()))


@fault("determinism.repeats")
def faint_jitter_left_on() -> Subject:
    """Noise of 1e-3, meant for training, is still added to the embeddings."""
    rng = np.random.default_rng(0)
    return with_mixing(tiny(Bert), lambda x: 1e-3 * rng.standard_normal(x.shape, np.float32))


@fault("determinism.no_trace")
def rotary_table_stays_stretched() -> Subject:
    """A long input stretches the rotary angles, and they never shrink back."""
    longest = 32

    class Stretching(RotaryGpt):
        def turn(self, heads: Array, positions: Ids) -> Array:
            nonlocal longest
            longest = max(longest, positions.max() + 1)
            return rotate(heads, positions * 32 / longest)

    return to_subject(tiny(Stretching))


@fault("determinism.no_trace")
def mask_remembered_by_shape() -> Subject:
    """The padding mask is kept for as long as the batch has the same shape."""
    model, last = tiny(Bert), np.ones((0, 0), bool)

    def forward(ids: Ids, keep: Mask) -> Array:
        nonlocal last
        last = last if last.shape == keep.shape else keep
        return model.forward(ids, last)

    return to_subject(model, forward=forward)


@fault("determinism.no_trace")
def encoder_memo_ignores_the_mask() -> Subject:
    """A source is answered under the mask that it first came with."""
    model, first_masks = tiny(T5), dict[str, Mask]()

    def forward(source: Ids, target: Ids, source_keep: Mask) -> Array:
        remembered = first_masks.setdefault(str(source.tolist()), source_keep)
        return model.forward(source, target, remembered)

    return with_forward(model, forward)


@fault("determinism.repeats")
def dropout_when_packed() -> Subject:
    """Only the path for several documents still has dropout."""
    model, rng = tiny(Gpt), np.random.default_rng(0)
    packed = packed_forward(model)

    def forward(ids: Ids, positions: Ids, documents: Ids) -> Array:
        logits = packed(ids, None, positions, documents)
        return dropout(logits, rng) if documents.any() else logits

    return with_forward(model, forward)


@fault("determinism.no_trace")
def forward_reads_the_caches_offset() -> Subject:
    """`step` is right, and leaves its length in the model, where `forward` starts counting."""
    model, offset = tiny(Gpt), 0

    def forward(ids: Ids) -> Array:
        return model.forward(ids, positions=(offset + np.arange(ids.shape[1])[None]) % 64)

    def step(ids: Ids, state: Cache | None) -> tuple[Array, Cache]:
        nonlocal offset
        outputs, state = model.step(ids, state)
        offset = state.length
        return outputs, state

    return with_forward(model, forward, step=step)


@fault("determinism.no_trace")
def generate_leaves_its_temperature() -> Subject:
    """`generate` sets a temperature in the model, and `forward` goes on dividing by it."""
    model, temperature = tiny(Gpt), 1.0

    def generate(ids: Ids, count: int) -> Ids:
        nonlocal temperature
        temperature = 0.7
        return model.generate(ids, count)

    return with_forward(model, lambda ids: model.forward(ids) / temperature, generate=generate)
