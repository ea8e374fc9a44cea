"""The reference models, as subjects."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import AnyModel, Bert, Gpt, TextToText, tiny_model
from redkey_impl.ops import Ops
from redkey_properties.frameworks import hand_over, to_numpy
from redkey_properties.subjects.base import Implied
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model, Writer

TINY_MASK_ID = 3


def as_subject(model: AnyModel, name: str = "", **facts: Any) -> Model:
    """A model with all that it offers declared. `facts` add keywords, or replace them."""
    config = model.config
    declared: dict[str, Any] = {
        "name": name or config.family,
        "forward": model.forward,
        "vocab_size": config.vocab_size,
        "max_length": config.max_length,
        "pad_id": config.token(config.pad_id),
        "padding": Implied("both"),
        "layers": max(config.stacks.values()),
        "edges": config.edges,
        "parameters": model.weights,
        "config": config,
    }
    if config.labels and not isinstance(model, TextToText):
        declared["task_head"] = partial(_task_head, model)
        if config.segments < 2:
            declared["task_head"] = lambda ids, keep=None: _task_head(model, ids, keep)
    if isinstance(model, Bert):
        if config.segments < 2:  # RoBERTa has one segment, so it can't be told of a second
            declared["forward"] = lambda ids, keep=None, positions=None: model.forward(
                ids, keep, positions
            )
        return Encoder(**declared | facts)

    declared |= {"step": model.step, "eos_id": config.token(config.eos_id)}
    if config.other_eos_ids:  # a subject declares one EOS, and so must stop at no other
        model = replace(model, config=replace(config, other_eos_ids=()))
    if config.has_lm_head:
        declared["generate"] = model.generate
    if isinstance(model, Gpt):
        if all(config.windows):
            declared["window"] = config.window
        return Decoder(**declared | facts)

    declared |= {"encode": model.encode, "start_id": config.token(config.start_id)}
    if config.layout.positions == "relative_bias":  # which has no use for `positions`
        declared["forward"] = lambda source, target, source_keep=None, keep=None: model.forward(
            source, target, source_keep, keep
        )
        declared["step"] = lambda source, ids, state, source_keep=None, keep=None: model.step(
            source, ids, state, source_keep, keep
        )
    return EncoderDecoder(**declared | facts)


def _task_head(
    model: Bert | Gpt, ids: Ids, keep: Mask | None = None, segments: Ids | None = None
) -> Array:
    hidden = model.hidden(ids, keep, segments=segments)  # [B,T,D]
    if model.config.task != "classify":
        return model.linear("task", hidden)
    if isinstance(model, Gpt):
        scores = model.classify(hidden, keep)
    else:  # from each row's first real token
        first = 0 if keep is None else keep.argmax(axis=1)
        scores = model.classify(hidden[np.arange(len(ids)), first][:, None])
    return scores[:, None].repeat(ids.shape[1], axis=1)


def against_plain_ops(model: Any, subject_of: Callable[[Any], Model]) -> Model:
    """The tuned operations must give the numbers of the plain equations."""
    return replace(subject_of(model), against=subject_of(replace(model, ops=Ops())))


def reference_model(family: str) -> Model:
    model = tiny_model(family)
    if isinstance(model, Bert):
        return against_plain_ops(model, partial(as_subject, name=family, mask_id=TINY_MASK_ID))
    return against_plain_ops(_with_an_ending(model), partial(as_subject, name=family))


def _with_an_ending(model: Gpt | TextToText) -> AnyModel:
    endless = as_subject(replace(model, config=replace(model.config, eos_id=None)))
    assert isinstance(endless, Writer)
    return replace(model, config=replace(model.config, eos_id=usual_ending(endless)))


def usual_ending(model: Writer) -> int:
    """Random weights seldom write a given EOS, so take one that about half the rows come to."""
    assert model.generate
    prompts = np.random.default_rng(0).integers(TINY_MASK_ID + 1, model.vocab_size, (32, 4))
    written = to_numpy(model.generate(hand_over(prompts, model.arrays), 6))  # [rows, tokens]
    shares = {token: (written == token).any(axis=1).mean() for token in np.unique(written).tolist()}
    tokens = shares.keys() - {model.pad_id, model.start_id}
    return int(min(tokens, key=lambda token: abs(shares[token] - 0.5)))
