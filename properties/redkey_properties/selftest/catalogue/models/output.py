"""Outputs of the wrong shape, not finite, or the same for any input."""

from collections.abc import Callable

import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.models import T5, Bert, Context, Gpt
from redkey_impl.ops import Ops
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.kit import (
    LONG,
    scaled,
    tiny,
    to_subject,
    with_forward,
)
from redkey_properties.subjects.base import Subject


@fault("output.shape")
def last_position_only() -> Subject:
    """A shortcut for generation scores the last position alone."""
    model = tiny(Gpt)
    return to_subject(model, forward=lambda ids: model.logits(model.hidden(ids)[:, -1:]))


@fault("output.shape")
def single_row_squeezed() -> Subject:
    """A bare `squeeze` drops the axis of a single row, or of a single token."""
    model = tiny(Bert)
    return to_subject(model, forward=lambda ids: model.forward(ids).squeeze())


@fault("output.shape")
def input_cut_at_128() -> Subject:
    """Input past 128 tokens is cut off without a word."""
    model = tiny(Bert, max_length=LONG)
    return to_subject(model, forward=lambda ids: model.forward(ids[:, :128]))


@fault("output.finite")
def softmax_overflows() -> Subject:
    """The softmax does not subtract the largest score, and some scores pass 88."""

    class Naive(Ops):
        def softmax(self, name: str, x: Array) -> Array:
            return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)

    return to_subject(scaled(tiny(Bert, Naive()), "*.query.weight", 15))


@fault("output.finite")
def feed_forward_overflows_float16() -> Subject:
    """T5's large feed-forward outputs are held in float16, which ends at 65,504."""

    class Half(T5):
        def feed_forward(self, name: str, x: Array, context: Context) -> Array:
            return super().feed_forward(name, x, context).astype(np.float16)

    return to_subject(scaled(tiny(Half), "encoder.1.*.down.weight", 2.5e4), precision="float16")


@fault("output.finite")
def added_token_uninitialised() -> Subject:
    """The token table grew by a row that was never filled."""
    model = tiny(Gpt, tied=False)
    model.weights["tokens"][-1] = np.nan
    return to_subject(model)


@fault("output.varies")
def token_table_not_loaded() -> Subject:
    """A misnamed token table stayed at zero, so outputs depend on position alone."""
    return to_subject(scaled(tiny(Gpt, tied=False), "tokens", 0))


def _banning(ban: Callable[[Ids, Array], Array]) -> Subject:
    """A decoder whose logit 5 is `ban(ids, logit)`."""
    model = tiny(Gpt)

    def forward(ids: Ids) -> Array:
        logits = model.forward(ids)
        logits[..., 5] = ban(ids, logits[..., 5])
        return logits

    return with_forward(model, forward)


@fault("output.finite")
def banned_logit_turns_nan() -> Subject:
    """A logit that is minus infinity in short rows is NaN in long ones."""
    return _banning(lambda ids, logit: -np.inf if ids.shape[1] <= 16 else np.nan)


@fault("output.finite")
def logit_banned_in_single_rows() -> Subject:
    """A logit is minus infinity for one row, and not in a batch."""
    return _banning(lambda ids, logit: -np.inf if len(ids) == 1 else logit)


@fault("output.finite")
def all_logits_but_one_banned() -> Subject:
    """The mask of banned tokens is inverted."""
    model = tiny(Gpt)
    return with_forward(
        model, lambda ids: np.where(np.arange(96) == 5, model.forward(ids), -np.inf)
    )


@fault("output.shape")
def time_before_the_batch() -> Subject:
    """It takes ids [T,B] and returns [T,B,V], so that every shape looks right."""
    model = tiny(Gpt)
    return with_forward(model, lambda ids: model.forward(ids.T).swapaxes(0, 1))
