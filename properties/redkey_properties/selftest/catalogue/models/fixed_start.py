"""Encoder-decoders that declare a fixed first token, and faults that would hide behind that."""

from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.models import T5, Cache
from redkey_impl.ops import Ops
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.models.kit import Masked, tiny, to_subject
from redkey_properties.subjects.base import Subject


def _overwriting(slots: int, ops: Ops | None = None) -> Subject:
    """A T5 that puts its start token in the first slots of a target, whatever they held."""

    class Overwriting(T5):
        def started(self, ids: Ids, cached: int = 0) -> Ids:
            early = cached + np.arange(ids.shape[1]) < slots
            return np.where(early, self.config.start_id or 0, ids)

        def hidden(self, source: Ids, target: Ids, *inputs: Any, **options: Any) -> Array:
            return super().hidden(source, self.started(target), *inputs, **options)

        def step(
            self, source: Ids, ids: Ids, state: Cache | None, *inputs: Any, **options: Any
        ) -> tuple[Array, Cache]:
            ids = self.started(ids, state.length if state else 0)
            return super().step(source, ids, state, *inputs, **options)

    unwritten = {"generate": None} if slots > 1 else {}  # which would be a second fault
    return to_subject(tiny(Overwriting, ops), fixed_start=True, padding="right", **unwritten)


@honest
def first_token_fixed() -> Subject:
    """The decoder starts from its own start token, and ignores the first one that it is given."""
    return _overwriting(1)


@fault("causal.reads_past")
def second_token_fixed_too() -> Subject:
    """It declares a fixed start, but ignores the token after that as well."""
    return _overwriting(2)


@fault("causal.no_future")
def fixed_start_reads_ahead() -> Subject:
    """It declares a fixed start, and the output in that slot reads the whole target."""
    mask = Masked(lambda query, key: (key <= query) | (query == 0), "decoder.*.attention")
    return _overwriting(1, mask)
