"""Decoders that do not read their whole source."""

from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bart, Cache
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.kit import (
    LONG,
    Masked,
    real,
    scaled,
    tiny,
    to_subject,
    with_forward,
)
from redkey_properties.subjects.base import Subject


@fault("cross.whole_source")
def source_ignored() -> Subject:
    """The cross-attention's output weights were never loaded, and stayed at zero."""
    return to_subject(scaled(tiny(T5), "*.cross.output.weight", 0))


@fault("cross.whole_source")
def source_cut_at_128() -> Subject:
    """Only the first 128 source tokens are encoded."""

    class Cutting(T5):
        def read(self, source: Ids, source_keep: Mask | None, trace: Any = None) -> Cache:
            return super().read(source[:, :128], real(source, source_keep)[:, :128])

    return to_subject(tiny(Cutting, max_length=LONG), padding="right")


@fault("cross.whole_source")
def last_source_token_dropped() -> Subject:
    """The source is assumed to end in EOS, and its last slot is stripped."""
    model = tiny(Bart)

    def forward(source: Ids, target: Ids) -> Array:
        return model.forward(source[:, : max(source.shape[1] - 1, 1)], target)

    return with_forward(model, forward)


@fault("cross.any_length")
def cross_causal_at_equal_lengths() -> Subject:
    """A square cross-attention is taken for self-attention, and given the triangle."""
    mask = Masked(lambda query, key: (key <= query) | (query.size != key.size), "*.cross")
    return to_subject(tiny(Bart, mask), padding="right")


@fault("cross.any_length")
def source_cut_to_target_length() -> Subject:
    """Cross-attention slices its keys by the number of queries."""
    mask = Masked(lambda query, key: key < query.size, "*.cross")
    return to_subject(tiny(T5, mask), padding="right")


@fault("cross.any_length")
def cross_triangle_from_the_end() -> Subject:
    """Cross-attention is causal, with its triangle anchored at the last key, as for a cache."""
    mask = Masked(lambda query, key: key <= np.maximum(query + key.size - query.size, 0), "*.cross")
    return to_subject(tiny(Bart, mask), padding="right")
