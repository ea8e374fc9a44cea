"""Embedders and rerankers, from text to answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.tokenizer import START
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.reference.texts import LIMIT, Embedder
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.subjects.pipeline import ACTIVATIONS, normalised
from redkey_properties.subjects.text import TextModel
from redkey_spec.claims import text
from redkey_spec.claims.text import Item, parts
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.texts import PARAGRAPHS

Predict = Callable[[Sequence[Item]], Floats]


class FirstToken(Embedder):
    def answer(self, hidden: Floats, keep: Mask) -> Floats:
        return normalised(hidden[:, 0])


class NotNormalised(Embedder):
    def answer(self, hidden: Floats, keep: Mask) -> Floats:
        return np.asarray(hidden.mean(axis=1, where=keep[..., None]))


class PaddingPooled(Embedder):
    def answer(self, hidden: Floats, keep: Mask) -> Floats:
        return super().answer(hidden, np.ones_like(keep))


class FixedLength(Embedder):
    def padded_length(self, lengths: Ids) -> int:
        return LIMIT


class FixedPaddingPooled(FixedLength, PaddingPooled):
    pass


class NoSegments(Embedder):
    def forward(self, ids: Ids, keep: Mask | None = None, segments: Ids | None = None) -> Floats:
        return super().forward(ids, keep)


class KeepsTheEnd(Embedder):
    def encode(self, text: str, pair: str | None = None) -> tuple[list[int], list[int]]:
        _, *ids = replace(self.tokenizer, limit=None).encode(text)
        kept = [START, *ids[1 - LIMIT :]]
        return kept, [0] * len(kept)


def _as_it_is(predict: Predict) -> Predict:
    return predict


def alone(
    around: Callable[[Predict], Any] = _as_it_is,
    kind: type[Embedder] = Embedder,
    precision: str = "float32",
    scores: bool = False,
    **tokenizing: Any,
) -> TextModel:
    """A black box: `around` makes its function of that of a `kind`."""
    model = kind.tiny(EMULATIONS[precision](), scores)
    model = replace(model, tokenizer=replace(model.tokenizer, **tokenizing))
    return TextModel(around(model.predict), scores, precision=precision)


def port(*how: Any, **keywords: Any) -> TextModel:
    model = alone(*how, **keywords)
    return replace(model, against=Embedder.tiny(scores=model.pairs).text_model())


def lacking(step: Callable[[Predict], Predict], scores: bool = False) -> TextModel:
    """Only its original, a black box, takes this step."""
    return replace(alone(scores=scores), against=alone(step, scores=scores))


def before(change: Callable[[Any], Item]) -> Callable[[Predict], Predict]:
    return lambda predict: lambda texts: predict([change(item) for item in texts])


def after(change: Callable[[Floats], Floats]) -> Callable[[Predict], Predict]:
    return lambda predict: lambda texts: change(predict(texts))


def by_length(predict: Predict, undone: bool = True) -> Predict:
    """In batches of 8 texts of like length."""

    def in_batches(texts: Sequence[Item]) -> Floats:
        order = np.argsort([-len("".join(parts(item))) for item in texts], kind="stable")
        batches = (order[start : start + 8] for start in range(0, len(order), 8))
        answers = np.concatenate([predict([texts[row] for row in rows]) for rows in batches])
        return answers[np.argsort(order)] if undone else answers

    return in_batches


def _without_repeats(predict: Predict) -> Predict:
    return lambda texts: predict(list(dict.fromkeys(texts)))


def _nan_if_empty(predict: Predict) -> Predict:
    return lambda texts: np.where([[bool(item)] for item in texts], predict(texts), np.nan)


def _cached_by_the_start(predict: Predict) -> Predict:
    known: dict[Item, Floats] = {}
    return lambda texts: np.stack(
        [known.setdefault(x[:60], answer) for x, answer in zip(texts, predict(texts), strict=True)]
    )


_LOWER, _PROMPT = before(str.lower), before("query: {}".format)
_CHAT = before("<|im_start|>user\n{}<|im_end|>\n".format)
_REVERSED, _SIGMOID = before(lambda pair: pair[::-1]), after(ACTIVATIONS["Sigmoid"])

faults(
    text.output.id,
    repeated_texts_answered_once=(
        "A text that comes twice in a batch gets one answer.",
        partial(alone, _without_repeats),
    ),
    one_answer_for_all_texts=(
        "The mean is over the batch too.",
        partial(alone, after(lambda answers: answers.mean(axis=0, keepdims=True))),
    ),
)
faults(
    text.finite.id,
    nan_for_the_empty_text=("A mean over no words is NaN.", partial(alone, _nan_if_empty)),
)
faults(
    text.alone.id,
    sorting_not_undone=(
        "Texts are sorted by length, and their answers stay in that order.",
        partial(alone, partial(by_length, undone=False)),
    ),
    sorting_not_undone_in_int8=(
        "A quantised reranker's scores stay sorted by length.",
        partial(alone, partial(by_length, undone=False), precision="int8", scores=True),
    ),
    padding_of_texts_pooled=("The mean takes in the padding.", partial(alone, kind=PaddingPooled)),
    padding_of_texts_pooled_in_bfloat16=(
        "The mean takes in the padding, in half precision.",
        partial(alone, kind=PaddingPooled, precision="bfloat16"),
    ),
)
faults(
    text.original.id,
    embeds_by_the_first_token=("The original takes the mean.", partial(port, kind=FirstToken)),
    embeds_by_the_first_token_in_int8=(
        "The original takes the mean, and is not quantised.",
        partial(port, kind=FirstToken, precision="int8"),
    ),
    embedding_not_normalised=("The original normalises.", partial(port, kind=NotNormalised)),
    fixed_padding_pooled=(
        "Each text is padded to 64 tokens, all of which are pooled.",
        partial(port, kind=FixedPaddingPooled),
    ),
    special_tokens_left_out=(
        "It adds no boundary tokens.",
        partial(port, kind=FixedLength, start=(), end=()),
    ),
    special_tokens_left_out_in_int8=(
        "A quantised model adds no boundary tokens.",
        partial(port, kind=FixedLength, precision="int8", start=(), end=()),
    ),
    texts_cut_early=("It reads 48 tokens, and the original 64.", partial(port, limit=48)),
    texts_cut_early_in_bfloat16=(
        "It reads 48 tokens in half precision, and the original 64.",
        partial(port, precision="bfloat16", limit=48),
    ),
    texts_cut_late_in_int8=(
        "A quantised model reads 96 tokens, and the original 64.",
        partial(port, precision="int8", limit=96),
    ),
    texts_cut_on_the_left=("It keeps the end of a long text.", partial(port, kind=KeepsTheEnd)),
    texts_lower_cased=("The original keeps the case.", partial(port, _LOWER)),
    texts_lower_cased_in_bfloat16=(
        "It lower-cases, in half precision.",
        partial(port, _LOWER, precision="bfloat16"),
    ),
    prompt_added=("It puts E5's prompt before each text.", partial(port, _PROMPT)),
    prompt_lost=("Only the original puts a prompt before a text.", partial(lacking, _PROMPT)),
    chat_template_added=("It wraps each text as a user's turn.", partial(port, _CHAT)),
    chat_template_lost=("Only the original wraps a text as a turn.", partial(lacking, _CHAT)),
    pair_scored_in_reverse=("The passage comes first.", partial(port, _REVERSED, scores=True)),
    pair_scored_without_segments=(
        "The model is given no segments.",
        partial(port, kind=NoSegments, scores=True),
    ),
    pair_scored_without_segments_in_bfloat16=(
        "The model is given no segments, in half precision.",
        partial(port, kind=NoSegments, precision="bfloat16", scores=True),
    ),
    sigmoid_added=("The original gives logits.", partial(port, _SIGMOID, scores=True)),
    sigmoid_lost=("The original gives probabilities.", partial(lacking, _SIGMOID, scores=True)),
    answers_cached_by_their_start=(
        "Texts that begin with the same 60 characters share an answer.",
        partial(port, _cached_by_the_start),
    ),
)


@fault(text.repeats.id)
def embedder_with_dropout_on() -> TextModel:
    """Each call drops other features."""
    rng = np.random.default_rng(0)
    return alone(after(lambda answers: answers * (rng.random(answers.shape) > 0.1)))


@honest
def sub_batches_sorted_by_length() -> TextModel:
    """Texts are sorted by length and run 8 at a time, and the sorting is undone."""
    return port(by_length)


@honest
def texts_padded_to_a_fixed_length() -> TextModel:
    """The padding is masked and not pooled. Its original is a black box."""
    return replace(alone(kind=FixedLength), against=alone())


@honest
def embedder_in_float16() -> TextModel:
    """Its original is in float32."""
    return port(precision="float16")


@honest
def embedder_in_int8() -> TextModel:
    """Its answers lie far apart, as a trained model's do, since their mean is taken off."""
    mean = Embedder.tiny().predict(PARAGRAPHS).mean(axis=0)
    centred = after(lambda answers: normalised(answers - mean))
    return replace(alone(centred, precision="int8"), against=alone(centred))


@honest
def embedder_with_int8_weights() -> TextModel:
    """Its arithmetic is float32's."""
    return port(precision="int8-weights")


@honest
def reranker_in_bfloat16() -> TextModel:
    """A single score has no other entries for its rounding to average out with."""
    return port(precision="bfloat16", scores=True)


@honest
def reranker_of_probabilities() -> TextModel:
    """Both sides apply a sigmoid."""
    return replace(alone(_SIGMOID, scores=True), against=alone(_SIGMOID, scores=True))
