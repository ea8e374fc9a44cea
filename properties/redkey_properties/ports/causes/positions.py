"""Faults in what tells tokens their place: position tables, segments, and T5's buckets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.models import AnyModel
from redkey_properties.ports.causes.altering import (
    configured,
    in_ops,
    in_weights,
    key_of,
    overriding,
)
from redkey_properties.ports.causes.table import At, Part, cause, not_in_the_reference
from redkey_spec.configs.config import Config


def _has_table(config: Config) -> bool:
    return config.layout.positions == "table"


def _has_buckets(config: Config) -> bool:
    return config.layout.positions == "relative_bias"


@cause(
    "positions.offset",
    "the position offset is wrong{where}: positions are off by {value[0]:+d}",
    Part.POSITION,
    # Before its first row, a table may wrap round or stop.
    values=lambda _: (
        [(offset, "clip") for offset in (-2, -1, *range(1, 9))] + [(-2, "wrap"), (-1, "wrap")]
    ),
    applies=_has_table,
    places={"positions": ""},
)
def position_offset(model: AnyModel, at: At, choice: tuple[int, Any]) -> AnyModel:
    offset, edge = choice
    return in_ops(
        model,
        at,
        embed=lambda plain, table, ids: plain(
            table, np.arange(len(table)).take(ids + offset, mode=edge)
        ),
    )


@cause(
    "positions.missing",
    "the position embeddings are not added{where}",
    Part.POSITION,
    applies=_has_table,
)
def no_positions(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_weights(model, at, "positions", np.zeros_like)


_SEGMENTS: dict[str, Callable[[Array], Array]] = {
    "the segment embeddings are not added": np.zeros_like,
    "every token is given segment 0": lambda table: table[[0] * len(table)],
    "the two segments are swapped": np.flipud,
}


@cause(
    "embedding.segments",
    "{value}",
    Part.EMBEDDING,
    values=lambda _: _SEGMENTS,
    applies=lambda config: config.segments,
)
def segments(model: AnyModel, at: At, fault: str) -> AnyModel:
    return in_weights(model, at, "segments", _SEGMENTS[fault])


def _in_buckets(model: AnyModel, at: At, change: Any) -> AnyModel:
    """`change(plain, stack, offsets)`, in the stacks that are affected."""

    def bucket(plain: Any, stack: str, offsets: Ids) -> Any:
        return change(plain, stack, offsets) if at(f"{stack}.") else plain(stack, offsets)

    return overriding(model, bucket=bucket)


@cause(
    "buckets.sign",
    "the bucket rule has the wrong sign{where}: it takes query - key",
    Part.POSITION,
    applies=_has_buckets,
)
def bucket_sign(model: AnyModel, at: At, _: None) -> AnyModel:
    return _in_buckets(model, at, lambda plain, stack, offsets: plain(stack, -offsets))


_DIRECTIONS = {
    "encoder": "the decoder's bucket rule is two-way, like the encoder's; it should be one-way",
    "decoder": "the encoder's bucket rule is one-way, like the decoder's; it should be two-way",
}


@cause(
    "buckets.direction",
    _DIRECTIONS.__getitem__,
    Part.POSITION,
    values=lambda _: _DIRECTIONS,
    applies=_has_buckets,
)
def bucket_direction(model: AnyModel, at: At, rule: str) -> AnyModel:
    return _in_buckets(model, at, lambda plain, _, offsets: plain(rule, offsets))


@cause(
    "buckets.reach",
    "the bucket rule's maximum distance is {value}{where}",
    Part.POSITION,
    asks="{config.max_distance}",
    values=lambda _: (32, 48, 64, 96, 100, 127, 128, 129, 256, 512, 1024),
    applies=_has_buckets,
    option=key_of("max_distance"),
)
def bucket_reach(model: AnyModel, at: At, reach: int) -> AnyModel:
    if reach <= model.config.buckets // 2:
        return model
    other: Any = configured(model, max_distance=reach)
    return _in_buckets(model, at, lambda _, stack, offsets: other.bucket(stack, offsets))


# Each gives the buckets past the exact ones, from their logarithmic and their plain count.
_FAR_RULES: dict[str, Callable[[Array, Array], Array]] = {
    "rounds its logarithm to the nearest; it should round down": lambda far, _: np.round(far),
    "rounds its logarithm up; it should round down": lambda far, _: np.ceil(far - 1e-9),
    "gives each distance a bucket, up to the last; far ones should share": lambda _, near: near,
}


@cause(
    "buckets.rounding",
    "the bucket rule {value}",
    Part.POSITION,
    values=lambda _: _FAR_RULES,
    applies=_has_buckets,
)
def bucket_rounding(model: AnyModel, at: At, rule: str) -> AnyModel:
    def distance_bucket(_: Any, distances: Ids, buckets: int) -> Array:
        exact = buckets // 2
        beyond = np.maximum(distances, exact)
        far = (
            np.log2(beyond / exact) / np.log2(model.config.max_distance / exact) * (buckets - exact)
        )
        bucket = exact + _FAR_RULES[rule](far, beyond - exact).astype(np.int64)
        return np.where(distances < exact, distances, np.minimum(bucket, buckets - 1))

    return overriding(model, distance_bucket=distance_bucket)


@cause(
    "buckets.no_bias",
    "the relative position bias is missing{where}",
    Part.POSITION,
    applies=_has_buckets,
)
def no_relative_bias(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_ops(model, at, scores=lambda plain, queries, keys, _: plain(queries, keys, None))


@cause(
    "buckets.shared_bias",
    "both stacks share the {value}'s relative position bias; each has a table of its own",
    Part.POSITION,
    values=lambda config: config.stacks,
    applies=_has_buckets,
)
def shared_relative_bias(model: AnyModel, at: At, owner: str) -> AnyModel:
    table = model.weights[f"{owner}.relative_bias"]
    return in_weights(model, lambda _: True, "relative_bias", lambda _: table)


first_layers_table = not_in_the_reference(
    "buckets.first_layers_table",
    "later layers use the first layer's table{where}; each has its own",
    Part.POSITION,
)
