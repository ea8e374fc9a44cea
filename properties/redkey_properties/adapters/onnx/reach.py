"""How far a graph's attention is meant to reach: its `window` or `chunk`, and its `layers`.

A window relaxes what must be read. With `layers` it also bounds what may be, so those are given
only where every layer is known to have the window.
"""

from contextlib import suppress

from redkey_properties.adapters.onnx.families import ALWAYS_SLIDING, DECODERS, ENCODERS, WINDOW_KEYS
from redkey_properties.adapters.onnx.graph import Graph
from redkey_properties.adapters.onnx.settings import Settings, least
from redkey_properties.adapters.windows import local_windows
from redkey_properties.subjects.models import Decoder, Model
from redkey_spec.configs.config_json import from_json
from redkey_spec.configs.dialects import DIALECTS
from redkey_spec.errors import UsageError

_SLIDING_KEYS = ("sliding_window", "layer_types", "use_sliding_window", "max_window_layers")
_OTHER_KEYS = (
    *("attention_window", "local_radius", "attention_layers"),
    *("local_attention", "attention_chunk_size"),
)
_DIALECTS = {dialect.model_type: dialect for dialect in DIALECTS.values()}


def reach_of(graph: Graph, settings: Settings, kind: type[Model]) -> dict[str, int | None]:
    settings = _as_its_family_reads(settings)
    listed = settings.get("layer_types")
    types = set(map(str, listed)) if isinstance(listed, list) else set()
    layers = least(settings.get("num_hidden_layers")) or least(settings.get("num_layers"))
    if types == {"chunked_attention"}:
        return {"chunk": least(settings.get("attention_chunk_size")), "layers": layers}
    if "full_attention" in types or settings.get("use_sliding_window") is False:
        return {}
    if not (windows := local_windows(settings.get) or _sliding(settings, kind, bool(types))):
        # Only a graph that nothing describes is taken at its own word.
        return {} if "model_type" in settings else {"window": graph.fused_window}
    if types:
        everywhere = types == {"sliding_attention"}
    else:
        everywhere = str(settings.get("model_type")) in ALWAYS_SLIDING | {"gpt_neo"}
    bounded = everywhere and len(windows) == 1 and not _is_uncertain(settings)
    return {"window": max(windows), "layers": layers if bounded else None}


def _as_its_family_reads(settings: Settings) -> Settings:
    """Without the keys that the family ignores, and with each layer's type if the spec tells."""
    family = str(settings.get("model_type"))
    if "auto_map" in settings:  # code of its own may read any key
        return settings
    rest = {key: settings[key] for key in settings.keys() - {*_SLIDING_KEYS, *_OTHER_KEYS}}
    if family in _DIALECTS and "window" in _DIALECTS[family].keys:
        # Only these keys, since the spec refuses options that have no bearing on a window.
        asked = _only(settings, ("model_type", "num_hidden_layers", *_SLIDING_KEYS))
        with suppress(UsageError):  # layer_types that the reference lacks are taken as listed
            windows = from_json(asked).windows
            types = ["sliding_attention" if window else "full_attention" for window in windows]
            return rest | {"sliding_window": max(windows), "layer_types": types}
    elif family in {*_DIALECTS, *ENCODERS, *DECODERS} - WINDOW_KEYS.keys():
        return rest
    return rest | _only(settings, WINDOW_KEYS[family]) if family in WINDOW_KEYS else settings


def _only(settings: Settings, keys: tuple[str, ...]) -> Settings:
    return {key: settings[key] for key in keys if key in settings}


def _sliding(settings: Settings, kind: type[Model], has_types: bool) -> set[int]:
    """Ours hides a key at a distance of `window`. transformers' two-way ones still read it."""
    # ModernBERT's first layer is global, unless layer_types say otherwise.
    if kind is not Decoder and has_types and (span := least(settings.get("local_attention"))):
        return {span // 2 + 1}
    if not (window := least(settings.get("sliding_window"))):
        return set()
    if kind is Decoder:
        return {window}
    # Gemma's spans both sides.
    return {window // 2 + 1 if settings.get("use_bidirectional_attention") else window + 1}


def _is_uncertain(settings: Settings) -> bool:
    """Whether some layer may rightly reach further than the window that was read."""
    # Some releases of transformers save Gemma's two-way window already halved.
    return bool(settings.get("is_encoder_decoder") or settings.get("use_bidirectional_attention"))
