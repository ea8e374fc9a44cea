"""Models that give one answer for each row of ids."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.models import tiny_model
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.reference.texts import Embedder
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.selftest.catalogue.text_models import (
    FirstToken,
    NoSegments,
    NotNormalised,
    PaddingPooled,
)
from redkey_properties.subjects.models import Pooled
from redkey_properties.subjects.pipeline import ACTIVATIONS
from redkey_spec.claims import pooled
from redkey_spec.inputs import Floats, Ids, Mask

_PAD, _LENGTH, _CUT = 0, 16, 64


class BagOfWords(Embedder):
    def forward(self, ids: Ids, keep: Mask | None = None, segments: Ids | None = None) -> Floats:
        hidden = self.model.hidden(ids, keep, np.zeros_like(ids), segments)
        return self.answer(hidden, np.ones(ids.shape, bool) if keep is None else keep)


class Cut(Embedder):
    def forward(self, ids: Ids, keep: Mask | None = None, segments: Ids | None = None) -> Floats:
        first: Any = (x if x is None else x[:, :_CUT] for x in (ids, keep, segments))
        return super().forward(*first)


class SoftmaxOverTheBatch(Embedder):
    def answer(self, hidden: Floats, keep: Mask) -> Floats:
        return np.asarray(ACTIVATIONS["Softmax"](self.model.classify(hidden).T).T)


class NormOfTheBatch(NotNormalised):
    def answer(self, hidden: Floats, keep: Mask) -> Floats:
        means = super().answer(hidden, keep)
        return np.asarray(means / np.linalg.norm(means))


class Probabilities(Embedder):
    def answer(self, hidden: Floats, keep: Mask) -> Floats:
        return np.asarray(ACTIVATIONS["Softmax"](self.model.classify(hidden)))


def alone(kind: type[Embedder] = Embedder, precision: str = "float32", **changes: Any) -> Pooled:
    changes.setdefault("max_length", _LENGTH)
    model = kind.tiny(EMULATIONS[precision](), **changes)
    subject: Pooled = model.pooled(precision=precision, pipeline=None)
    return subject


def port(kind: type[Embedder] = Embedder, precision: str = "float32", **changes: Any) -> Pooled:
    original = Embedder.tiny(max_length=_LENGTH, **changes).pooled()
    model = kind.tiny(EMULATIONS[precision](), max_length=_LENGTH, **changes)
    subject: Pooled = model.pooled(precision=precision, pipeline=None, against=original)
    return subject


def reward_model(slot_of: Callable[[Mask], Any], **facts: Any) -> Pooled:
    """A decoder with a score for each row, read at the slot that `slot_of` picks."""
    model: Any = tiny_model("llama", layers=1, max_length=_LENGTH)

    def forward(ids: Ids, keep: Mask | None = None) -> Floats:
        real = ids != _PAD if "pad_id" in facts else np.ones(ids.shape, bool)
        slots = slot_of(real if keep is None else keep)
        return np.asarray(model.hidden(ids, keep)[np.arange(len(ids)), slots, 0])

    return Pooled(forward, vocab_size=model.config.vocab_size, max_length=_LENGTH, **facts)


def _last_real(keep: Mask) -> Any:
    return (keep * np.arange(keep.shape[1])).argmax(axis=1)


_CLASSES: dict[str, Any] = {"scores": True, "labels": ("no", "perhaps", "yes")}

faults(
    pooled.reads.id,
    decoder_pooled_at_its_first_token=(
        "A causal model is read where an encoder has [CLS].",
        partial(reward_model, lambda keep: 0),
    ),
)
faults(
    pooled.order.id,
    bag_of_words=("Every token has the first position.", partial(alone, BagOfWords)),
    bag_of_words_in_bfloat16=(
        "Every token has the first position, in half precision.",
        partial(alone, BagOfWords, "bfloat16"),
    ),
)
faults(
    "padding.unread",
    padding_pooled=("The mean takes in the padding.", partial(alone, PaddingPooled)),
    padding_pooled_in_int8=(
        "A quantised model's mean takes in the padding.",
        partial(alone, PaddingPooled, "int8"),
    ),
    last_slot_of_a_padded_row=(
        "A decoder's score is read at the last slot, though the padding is on the right.",
        partial(reward_model, lambda keep: -1),
    ),
)
faults(
    "numerics.original",
    pooled_by_the_first_token=("The original takes the mean.", partial(port, FirstToken)),
    pooled_by_the_first_token_in_bfloat16=(
        "The original takes the mean, in float32.",
        partial(port, FirstToken, "bfloat16"),
    ),
    pooled_and_not_normalised=("The original normalises.", partial(port, NotNormalised)),
)


@fault(pooled.reads.id, "segments")
def rows_cut_at_64() -> Pooled:
    """It reads 64 tokens of 80."""
    return alone(Cut, max_length=80)


@fault(pooled.reads.id, "segments")
def rows_cut_at_64_in_int8() -> Pooled:
    """A quantised model reads 64 tokens of 80."""
    return alone(Cut, "int8", max_length=80)


@fault("batch.independent")
def normalised_over_the_batch() -> Pooled:
    """An embedder divides by the norm of the whole batch."""
    return alone(NormOfTheBatch)


@fault("output.varies")
def softmax_over_the_batch() -> Pooled:
    """A classifier's softmax runs along the wrong axis, so a row alone gets all ones."""
    return alone(SoftmaxOverTheBatch, **_CLASSES)


@fault("segments.matter")
def pooled_without_segments() -> Pooled:
    """It takes segments, and does not hand them on."""
    return alone(NoSegments)


@honest
def pooled_in_bfloat16() -> Pooled:
    """An embedder in half precision, beside its original."""
    return port(precision="bfloat16")


@honest
def pooled_in_int8() -> Pooled:
    """A quantised embedder, beside its original."""
    return port(precision="int8")


@honest
def single_score_in_float16() -> Pooled:
    """It gives [B], beside its original."""
    return port(precision="float16", scores=True)


@honest
def class_probabilities() -> Pooled:
    """A classifier that applies its own softmax."""
    return alone(Probabilities, **_CLASSES)


@honest
def last_token_found_by_pad_id() -> Pooled:
    """A decoder's score is read at the last token that is not the pad token."""
    return reward_model(_last_real, pad_id=_PAD)


@honest
def last_slot_with_left_padding() -> Pooled:
    """A decoder's score is read at the last slot, and the padding is on the left."""
    return reward_model(lambda keep: -1, padding="left")
