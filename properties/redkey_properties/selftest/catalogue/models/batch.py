"""Rows of a batch that affect each other."""

from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import Bart, Bert, Gpt
from redkey_impl.ops import Ops
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import EXPERTS, Alibi, Experts
from redkey_properties.selftest.catalogue.models.kit import (
    delayed,
    tiny,
    to_subject,
    with_forward,
    with_mixing,
)
from redkey_properties.subjects.base import Subject


@fault("batch.independent")
def statistics_over_the_batch() -> Subject:
    """A batch norm still uses the statistics of the batch at hand."""
    return with_mixing(tiny(Bert), lambda x: -0.5 * x.mean(axis=0))


@fault("batch.independent")
def rows_faintly_mixed() -> Subject:
    """A buffer is not quite cleared, and leaves a trace of 1e-5 of the row before."""
    return with_mixing(tiny(Gpt), lambda x: 1e-5 * delayed(x.swapaxes(0, 1), 1).swapaxes(0, 1))


@fault("batch.independent")
def convolution_runs_across_rows() -> Subject:
    """A causal convolution runs over the flattened batch, so a row starts from the one before."""
    return with_mixing(
        tiny(Gpt), lambda x: 0.5 * delayed(x.reshape(1, -1, x.shape[2]), 1).reshape(x.shape)
    )


@fault("batch.independent")
def expert_capacity_shared_by_rows() -> Subject:
    """An expert takes the first 64 of its tokens in the whole batch, and drops the rest."""

    class Crowded(Experts, Bert):
        def route(self, affinity: Array) -> Array:
            wanted = super().route(affinity)
            queue = wanted.reshape(-1, EXPERTS).cumsum(axis=0).reshape(wanted.shape)
            return wanted & (queue <= 64)

    return to_subject(tiny(Crowded))


@fault("batch.independent")
def rows_wrap_after_eight() -> Subject:
    """The encoder's buffer has 8 rows, so the ninth target reads the first source."""
    model = tiny(Bart)

    def forward(source: Ids, target: Ids) -> Array:
        return model.forward(source[np.arange(len(source)) % 8], target)

    return with_forward(model, forward)


@fault("batch.alone")
def positions_run_on_across_rows() -> Subject:
    """Positions are numbered over the flattened batch."""
    model = tiny(Bert)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        positions = np.arange(ids.size).reshape(ids.shape) % model.config.max_length
        return model.forward(ids, keep, positions)

    return to_subject(model, forward=forward, padding="right")


@fault("batch.alone")
def slopes_repeated_not_tiled() -> Subject:
    """ALiBi's slopes are spread over rows and heads in the wrong order; one row hides it."""

    class Repeated(Ops):
        def scores(self, name: str, queries: Array, keys: Array, bias: Any) -> Array:
            spread = bias[0].repeat(len(queries), axis=0).reshape(-1, *bias.shape[1:])
            return super().scores(name, queries, keys, spread)

    return to_subject(tiny(Alibi, Repeated()), padding="left")


@fault("batch.alone")
def large_call_split_wrongly() -> Subject:
    """A call of over 4,096 tokens is run in two parts, and the second repeats its first row."""
    model = tiny(Bert)

    def forward(ids: Ids) -> Array:
        rows = np.arange(len(ids)).clip(max=4096 // ids.shape[1])
        return model.forward(ids[rows])

    return with_forward(model, forward, pad_id=None)
