"""Honest models whose numbers are coarse, huge, tiny or infinite."""

from dataclasses import replace

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bart, Bert, Cache, Gpt
from redkey_impl.ops import Ops
from redkey_properties.reference.models import TINY_MASK_ID
from redkey_properties.reference.rounding import Bfloat16, Float16, Int8, Tf32
from redkey_properties.selftest.catalogue import honest
from redkey_properties.selftest.catalogue.models.kit import fresh, scaled, tiny, to_subject
from redkey_properties.subjects.base import Subject


@honest
def in_float64() -> Subject:
    """T5 in double precision."""
    return to_subject(tiny(T5).astype(np.float64))


@honest
def in_tf32() -> Subject:
    """BERT with the factors of its products rounded, as on a recent GPU."""
    return to_subject(tiny(Bert, Tf32()), precision="tf32")


@honest
def in_float16() -> Subject:
    """GPT-2 in half precision, which only the dtype of its outputs tells."""
    model = tiny(Gpt, Float16())

    def step(ids: Ids, state: Cache | None) -> tuple[Array, Cache]:
        outputs, state = model.step(ids, state)
        return outputs.astype(np.float16), state

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        return model.forward(ids, keep).astype(np.float16)

    return to_subject(model, forward=forward, step=step)


@honest
def in_bfloat16() -> Subject:
    """BART with 8 bits of precision."""
    return to_subject(tiny(Bart, Bfloat16()), precision="bfloat16")


@honest
def in_dynamic_int8() -> Subject:
    """GPT-2 with scales taken from the whole batch, so every token touches every output."""
    return to_subject(tiny(Gpt, Int8()), precision="int8")


@honest
def very_large_logits() -> Subject:
    """Logits lie around -100,000, far from zero beside their spread."""
    model = scaled(tiny(Gpt), "decoder.final_norm.gain", 100)
    return to_subject(replace(model, weights={**model.weights, "lm.bias": np.float32(-1e5)}))


@honest
def very_sharp_attention() -> Subject:
    """Scores differ by hundreds, so each head reads one token, and most tokens leave no mark."""
    return to_subject(scaled(tiny(Gpt), "*.query.weight", 50))


@honest
def banned_tokens() -> Subject:
    """A few logits are always minus infinity."""
    model = tiny(Gpt)
    bans = np.where(np.arange(model.config.vocab_size) % 10 == 5, -np.inf, 0).astype(np.float32)
    return to_subject(replace(model, weights={**model.weights, "lm.bias": bans}))


@honest
def freshly_initialised() -> Subject:
    """Weights of deviation 0.02, no biases and unit gains: one token barely moves another."""
    return to_subject(fresh(tiny(Bert)), mask_id=TINY_MASK_ID)


@honest
def vocabulary_of_twenty() -> Subject:
    """So few tokens that random ones often coincide, and texts often end."""
    return to_subject(tiny(T5, vocab_size=20, tied=False))


@honest
def softmax_shifted_by_hidden_scores() -> Subject:
    """The softmax subtracts the largest score, hidden or not: the future alters only rounding."""

    class Shifted(Ops):
        def attention_map(
            self, name: str, queries: Array, keys: Array, visible: Mask, bias: Array | None
        ) -> Array:
            scores = self.scores(name, queries, keys, bias)
            powers = np.exp(scores - scores.max(axis=-1, keepdims=True)) * visible
            return powers / np.maximum(powers.sum(axis=-1, keepdims=True), 1e-30)

    return to_subject(tiny(Gpt, Shifted()))


@honest
def sums_in_any_order() -> Subject:
    """Products are summed in a new order on each call, as with atomic additions on a GPU."""
    rng = np.random.default_rng(0)

    class Unordered(Ops):
        def linear(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
            order = rng.permutation(len(weight))
            return super().linear(name, x[..., order], weight[order], bias)

    return to_subject(tiny(Gpt, Unordered()))
