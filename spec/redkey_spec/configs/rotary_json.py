"""Rotary positions in a config.json.

transformers 4 has `rope_theta` and `rope_scaling`, and 5 has both in `rope_parameters`.
"""

import math
from collections.abc import Mapping
from typing import Any

from redkey_spec.configs.config import SCALINGS, Config, RotaryScaling
from redkey_spec.configs.values import Unimplemented, checked, positive, refuse_options
from redkey_spec.errors import UsageError

_YARN_TURNS = {"beta_slow": 1.0, "beta_fast": 32.0}  # where a file gives none


def read_rotary(settings: Mapping[str, Any], base: float, max_length: int) -> dict[str, Any]:
    """The fields of `Config`. Where a file has both forms, the one that transformers 5 takes."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if not isinstance(rope, Mapping):
        raise UsageError(f"{key} must be an object, in braces, not {rope!r:.40}.")
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise Unimplemented(f"{key} differs by layer, but the reference has one for all.")
    # For these families transformers ignores it, or fails if the frequencies are scaled.
    for place in (settings, rope):
        refuse_options(place, {"partial_rotary_factor": 1})
    base = positive("rope_theta", rope.get("rope_theta", settings.get("rope_theta", base)))
    original = "original_max_position_embeddings"
    length = settings.get(original, rope.get(original, max_length))
    return {"rotary_base": base, "rotary_scaling": _scaling(rope, length, max_length)}


def _scaling(rope: Mapping[str, Any], length: Any, max_length: int) -> RotaryScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind not in SCALINGS:
        raise Unimplemented(
            f"The reference has no rope_type {kind!r:.40}. It has: default, {', '.join(SCALINGS)}."
        )
    if kind == "linear":
        return RotaryScaling(kind, positive("factor", rope.get("factor")))
    length = checked("max_length", "original_max_position_embeddings", length, 0)
    if kind == "llama3":
        keys = "factor", "low_freq_factor", "high_freq_factor"
        factor, slow, fast = (positive(key, rope.get(key)) for key in keys)
        return RotaryScaling(kind, factor, length, slow, fast)
    factor = max_length / length if rope.get("factor") is None else rope["factor"]
    factor = positive("factor", factor)
    slow, fast = (positive(key, rope.get(key) or usual) for key, usual in _YARN_TURNS.items())
    whole_pairs = checked("whole_pairs", "truncate", rope.get("truncate", True), True)
    return RotaryScaling(kind, factor, length, slow, fast, _magnitude(rope, factor), whole_pairs)


def _magnitude(rope: Mapping[str, Any], factor: float) -> float:
    """YaRN's, from its section 3.4, unless the file gives another."""

    def grown(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return positive("attention_factor", rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (grown(positive(key, rope[key])) for key in ("mscale", "mscale_all_dim"))
        return above / below
    return grown(1)


def write_rotary(config: Config) -> dict[str, Any]:
    """Both forms, since converters and ports read one or the other."""
    scaling, base = config.rotary_scaling, {"rope_theta": float(config.rotary_base)}
    rope = None if scaling is None else _scaling_keys(scaling)
    return base | {
        "rope_scaling": rope,
        "rope_parameters": (rope or {"rope_type": "default"}) | base,
    }


def _scaling_keys(scaling: RotaryScaling) -> dict[str, Any]:
    kind, slow, fast = scaling.kind, float(scaling.slow_turns), float(scaling.fast_turns)
    rope: dict[str, Any] = {"rope_type": kind, "type": kind, "factor": float(scaling.factor)}
    if kind != "linear":
        rope["original_max_position_embeddings"] = scaling.original_length
    if kind == "llama3":
        rope |= {"low_freq_factor": slow, "high_freq_factor": fast}
    if kind == "yarn":
        rope |= {"beta_slow": slow, "beta_fast": fast}
        if scaling.magnitude != _magnitude({}, scaling.factor):
            rope["attention_factor"] = float(scaling.magnitude)
        if not scaling.whole_pairs:
            rope["truncate"] = False
    return rope
