"""Caches that remember the wrong thing, in models whose full pass is sound."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bart, Cache, Gpt
from redkey_impl.ops import Ops
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import (
    WINDOW,
    RollingCache,
    RotaryGpt,
    prefix_lm,
)
from redkey_properties.selftest.catalogue.models.kit import LONG, Masked, tiny, to_subject
from redkey_properties.subjects.base import Subject


@fault("cache.fresh")
def cache_never_cleared() -> Subject:
    """The cache lives in the model, and a new text of as many rows goes on from the last."""
    model = tiny(RotaryGpt)
    held: dict[int, Cache] = {}

    def step(ids: Ids, state: Any) -> tuple[Array, Any]:
        outputs, held[len(ids)] = model.step(ids, held.get(len(ids)))
        return outputs, "held in the model"

    return to_subject(model, step=step, generate=None)


@fault("cache.fresh")
def stale_source() -> Subject:
    """The encoded source is kept for as long as the next one has the same shape."""
    model = tiny(T5)
    last: dict[tuple[int, ...], Cache] = {}

    def step(source: Ids, ids: Ids, state: Cache | None) -> tuple[Array, Cache]:
        if source.shape not in last:
            last.clear()
            last[source.shape] = model.read(source, None)
        return model.step(source, ids, state or last[source.shape])

    return to_subject(model, step=step)


def _memoised(key: Callable[[Ids, Mask], Any]) -> Subject:
    """A T5 whose `step` keeps the last source that it encoded, and knows it by `key`."""
    model, memo = tiny(T5), dict[str, Cache]()

    def step(source: Ids, ids: Ids, state: Any, source_keep: Mask) -> tuple[Array, Cache]:
        name = str(key(source, source_keep))
        if name not in memo:
            memo.clear()
            memo[name] = model.read(source, source_keep)
        return model.step(source, ids, state or memo[name], source_keep)

    return to_subject(model, step=step)


@fault("cache.fresh")
def source_memo_ignores_the_mask() -> Subject:
    """An encoded source is found again by its ids, whatever is padding now."""
    return _memoised(lambda source, keep: source.tolist())


@fault("cache.fresh")
def source_memo_keyed_on_its_start() -> Subject:
    """An encoded source is found again by its mask and its first 16 tokens."""
    return _memoised(lambda source, keep: (source[:, :16].tolist(), keep.tolist()))


@fault("cache.fresh")
def prompt_cache_keyed_on_its_start() -> Subject:
    """The state after a prompt is shared by all prompts of its shape and its first 16 tokens."""
    model, memo = tiny(Gpt), dict[str, Cache]()

    def step(ids: Ids, state: Cache | None) -> tuple[Array, Cache]:
        outputs, after = model.step(ids, deepcopy(state))
        key = str((ids.shape, ids[:, :16].tolist()))
        return outputs, after if state else memo.setdefault(key, after)

    return to_subject(model, step=step, generate=None)


@fault("cache.steps")
def step_masks_at_most_8_rows() -> Subject:
    """The cached path has room for the masks of 8 rows, and later rows wrap around."""
    model = tiny(Gpt)

    def step(ids: Ids, state: Cache | None, keep: Mask) -> tuple[Array, Cache]:
        return model.step(ids, state, keep[np.arange(len(ids)) % 8] if state else keep)

    return to_subject(model, step=step, generate=None)


@fault("cache.steps")
def positions_restart_in_cache() -> Subject:
    """Each step numbers its tokens from 0."""

    class Restarting(Gpt):
        def positions(self, ids: Ids, keep: Mask | None, slots: Ids) -> Ids:
            return super().positions(ids, keep, slots - slots[0])

    return to_subject(tiny(Restarting))


@fault("cache.steps")
def cached_positions_off_by_one() -> Subject:
    """A new token is given the rotary position of the last cached one."""

    class Lagging(RotaryGpt):
        def positions(self, ids: Ids, keep: Mask | None, slots: Ids) -> Ids:
            return super().positions(ids, keep, slots) - min(slots[0], 1)

    return to_subject(tiny(Lagging))


@fault("cache.steps")
def relative_bias_ignores_cache() -> Subject:
    """T5's bias is computed as though no token were cached."""

    class Unshifted(T5):
        def score_bias(self, stack: str, queries: Ids, keys: Ids) -> Array:
            return super().score_bias(stack, queries - queries[0], keys)

    return to_subject(tiny(Unshifted))


@fault("cache.steps")
def triangle_anchored_at_first_key() -> Subject:
    """New queries are masked as if they came first, and see only the oldest keys."""
    return to_subject(tiny(Gpt, Masked(lambda query, key: key <= query - query[0])))


@fault("cache.steps")
def cache_wraps_at_128() -> Subject:
    """The cache has 128 slots, and later tokens push out the oldest."""

    def rule(query: Ids, key: Ids) -> Any:
        return (key <= query) & (key >= query[0] - 128)

    return to_subject(tiny(Gpt, Masked(rule), max_length=LONG))


@fault("cache.steps")
def page_edge_not_written() -> Subject:
    """A single token that opens a new page of 16 has its values left at zero."""

    class Paged(Ops):
        def append(self, name: str, past: Array, new: Array) -> Array:
            lost = name.endswith("value") and new.shape[2] == 1 and past.shape[2] % 16 == 0
            return super().append(name, past, new * (not lost))

    return to_subject(tiny(Gpt, Paged()))


@fault("cache.steps")
def cached_keys_fade() -> Subject:
    """Cached keys are scaled again at each step, by 0.999."""

    class Fading(Ops):
        def append(self, name: str, past: Array, new: Array) -> Array:
            return super().append(name, past * 0.999 if name.endswith("key") else past, new)

    return to_subject(tiny(Gpt, Fading()))


@fault("cache.steps")
def cache_of_first_row_for_all() -> Subject:
    """Every row goes on from the first row's cache."""

    class Broadcast(Ops):
        def append(self, name: str, past: Array, new: Array) -> Array:
            return super().append(name, np.broadcast_to(past[:1], past.shape), new)

    return to_subject(tiny(Gpt, Broadcast()))


@fault("cache.steps")
def cached_padding_read() -> Subject:
    """The prompt's padding is hidden in the first step alone."""

    class Forgetful(Gpt):
        def visible(self, stack: str, queries: Ids, keys: Ids, keep: Mask | None) -> Mask:
            return super().visible(stack, queries, keys, None if queries[0] else keep)

    return to_subject(tiny(Forgetful), padding="left")


@fault("cache.steps")
def step_drops_source_keep() -> Subject:
    """`step` accepts the source's mask, and does not pass it on."""
    model = tiny(Bart)
    return to_subject(
        model, step=lambda source, ids, state, source_keep: model.step(source, ids, state)
    )


@fault("cache.steps")
def rolling_cache_one_short() -> Subject:
    """The rolling cache drops a key that is still inside the window."""

    class Short(RollingCache):
        kept = WINDOW - 2

    return to_subject(tiny(Short), window=WINDOW, padding="left")


@fault("cache.chunks")
def chunk_unmasked_after_cache() -> Subject:
    """With a cache there is no triangle, since one new token would need none."""
    return to_subject(tiny(Gpt, Masked(lambda query, key: (key <= query) | (query[0] > 0))))


@fault("cache.chunks")
def chunk_triangle_anchored_at_first_key() -> Subject:
    """One new token goes unmasked, rightly; several get a triangle that ignores the cache."""
    return to_subject(
        tiny(Gpt, Masked(lambda query, key: (key <= query - query[0]) | (query.size == 1)))
    )


@fault("cache.chunks")
def chunk_shares_one_position() -> Subject:
    """After a cached prefix, all the new tokens are given the position of the first."""

    class Scalar(Bart):
        def positions(self, ids: Ids, keep: Mask | None, slots: Ids) -> Ids:
            return super().positions(ids, keep, slots[:1] if slots[0] else slots)

    return to_subject(tiny(Scalar))


@fault("cache.steps")
def prefix_lost_in_step() -> Subject:
    """The prompt is read one way when it fills the cache, and two ways in the full pass."""
    return prefix_lm(lambda prefix: prefix, step_too=False)


@fault("cache.steps")
def cached_buckets_are_two_way() -> Subject:
    """After a cache, T5's decoder takes the encoder's rule for its buckets."""

    class Confused(T5):
        def score_bias(self, stack: str, queries: Ids, keys: Ids) -> Array:
            buckets = self.bucket("encoder" if queries[0] else stack, keys - queries[:, None])
            return self.look_up(f"{stack}.relative_bias", buckets).transpose((2, 0, 1))[None]

    return to_subject(tiny(Confused))
