"""The windows that a transformers configuration states under other keys than `sliding_window`."""

from collections.abc import Callable
from typing import Any


def local_windows(setting: Callable[[str], Any]) -> set[int]:
    """Those of its layers, each such that a query reads the keys with |query - key| < window.

    `setting` gives a key's value, or None. The set is empty unless every layer has a window.
    """
    if spans := _sizes(setting("attention_window")):  # Longformer's: both sides together
        return {span // 2 + 1 for span in spans}
    if radii := _sizes(setting("local_radius")):  # LongT5's
        return {radius + 1 for radius in radii}
    layers = setting("attention_layers")  # GPT-Neo's
    if isinstance(layers, list | tuple) and set(map(str, layers)) == {"local"}:
        return _sizes(setting("window_size"))
    return set()


def _sizes(stated: Any) -> set[int]:
    """One for all layers, or one for each."""
    sizes = stated if isinstance(stated, list | tuple) else [stated]
    return {size for size in sizes if type(size) is int and size > 0}
