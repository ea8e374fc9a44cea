"""How far a transformers model's attention reaches: its `window` or `chunk`, and its `layers`."""

from inspect import signature
from typing import Any

from redkey_properties.adapters.hf.source import reads_setting
from redkey_properties.adapters.windows import local_windows
from redkey_properties.subjects.models import Encoder, EncoderDecoder, Model


def reach_of(model: Any, kind: type[Model]) -> dict[str, int]:
    """Declared where every layer is chunked, or every layer slides."""
    config = model.config.get_text_config(decoder=True)
    layer_types = set(getattr(config, "layer_types", None) or [])
    if layer_types == {"chunked_attention"}:
        return {"chunk": config.attention_chunk_size, "layers": config.num_hidden_layers}
    if layer_types - {"sliding_attention"} or not (windows := _windows(model, config, kind)):
        return {}
    # Without `layers` a window bounds nothing, which suits one that only some layers have.
    uneven = kind is EncoderDecoder or len(windows) > 1
    return {"window": max(windows)} | ({} if uneven else {"layers": config.num_hidden_layers})


def _windows(model: Any, config: Any, kind: type[Model]) -> set[int]:
    """As `local_windows`, with `sliding_window` too."""

    def setting(key: str, part: Any = config) -> Any:
        """config.json may hold keys that the architecture never reads."""
        value = getattr(part, key, None)
        return value if value and (_defines(config, key) or reads_setting(model, key)) else None

    if windows := local_windows(setting):
        return windows
    if _defines(config, "use_sliding_window") and not config.use_sliding_window:
        return set()
    by_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    sizes = {setting("sliding_window", layer) for layer in by_layer}
    # transformers' two-way mask includes the key at that distance, and its causal mask does not.
    return {size + (kind is Encoder) for size in sizes} if all(sizes) else set()


def _defines(config: Any, key: str) -> bool:
    lineage = type(config).__mro__[:-1]
    return hasattr(type(config), key) or any(key in signature(own).parameters for own in lineage)
