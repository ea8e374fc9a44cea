"""Sliding windows in a config.json.

Mistral and Mixtral have one window for all layers. Qwen's starts at `max_window_layers`, if
`use_sliding_window`, and Gemma 2's is in every other layer; `layer_types` overrules both.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from redkey_spec.configs.config import Config
from redkey_spec.configs.values import Unimplemented, checked
from redkey_spec.errors import UsageError

_LAYER_TYPES = ("full_attention", "sliding_attention")
QWENS = ("qwen2", "qwen3")
_BY_LAYER = (*QWENS, "gemma2")
_QWEN_FULL_LAYERS = 28  # where a file gives no max_window_layers


def with_windows(config: Config, settings: Mapping[str, Any]) -> Config:
    """`config` comes with the file's window, and its family's usual pattern."""
    window, sliding = config.window, [bool(window) for window in config.windows]
    if config.family in QWENS:
        used = checked("", "use_sliding_window", settings.get("use_sliding_window", False), False)
        first = settings.get("max_window_layers", _QWEN_FULL_LAYERS) if used else config.layers
        if type(first) is not int:
            raise UsageError(f"max_window_layers must be a whole number, not {first!r:.40}.")
        window = window if used else 0
        sliding = [bool(window) and index >= first for index in range(config.layers)]
    if settings.get("layer_types") is not None:
        listed = _listed(settings["layer_types"], config.layers)
        if config.family not in _BY_LAYER and listed != sliding:
            raise Unimplemented(f"layer_types disagrees with the one window of {config.family}.")
        if any(listed) and not window:
            raise UsageError("layer_types has sliding_attention, but no sliding_window is in use.")
        sliding = listed
    if not any(sliding):
        return replace(config, window=0)
    if sliding == [bool(window) for window in config.windows]:
        return config
    return replace(config, window_pattern=(True,) if all(sliding) else tuple(sliding))


def _listed(types: Any, layers: int) -> list[bool]:
    if not isinstance(types, list) or len(types) != layers:
        raise UsageError(f"layer_types must list each of the {layers} layers, not {types!r:.60}.")
    for kind in types:
        if kind not in _LAYER_TYPES:
            raise Unimplemented(f"The reference has no {kind!r:.40} among its layer_types.")
    return [kind == "sliding_attention" for kind in types]


def write_windows(config: Config) -> dict[str, Any]:
    sliding = [bool(window) for window in config.windows]
    settings: dict[str, Any] = {}
    if config.family in _BY_LAYER:
        settings["layer_types"] = [_LAYER_TYPES[slides] for slides in sliding]
    if config.family in QWENS:
        settings["use_sliding_window"] = any(sliding)
        settings["max_window_layers"] = [*sliding, True].index(True)
        if config.window and not any(sliding):  # as published, only the switch keeps it off
            settings["max_window_layers"] = 0
    if config.family == "gemma2":  # transformers wants a window even if no layer uses it
        settings["sliding_window"] = config.window or config.max_length
    return settings
