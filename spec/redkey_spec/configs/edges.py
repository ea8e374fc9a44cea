"""The lengths that a config.json names, at which a model begins to work otherwise."""

import re
from collections.abc import Mapping
from typing import Any

TOP_KEYS = re.compile("index_topk|indexer_budget")  # how many keys a sparse attention keeps
_EDGES = re.compile(
    r"sliding_window(_size)?|window_size|attention_window(_size)?|local_attention|local_radius"
    rf"|(mamba_|attention_)?chunk_size|.*attn_chunk_length|{TOP_KEYS.pattern}"
    r"|original_max_position_embeddings|floor_scale|relative_attention_max_distance"
)
_OTHER_MEDIA = re.compile(r"vision|visual|image|audio|video|speech|quantization")


def edges_in(settings: Mapping[str, Any], keys: re.Pattern[str] = _EDGES) -> list[int]:
    """Of windows, chunks, a top-k of keys and rotary scaling, in any layer."""
    kinds = settings.get("layer_types")
    slides = any("sliding" in str(kind) for kind in kinds) if isinstance(kinds, list) else True
    edges: set[int] = set()
    for key, value in settings.items():
        if isinstance(value, dict) and not _OTHER_MEDIA.search(str(key)):
            edges.update(edges_in(value, keys))
        elif key == "sliding_window" and not (slides and settings.get("use_sliding_window", True)):
            continue
        elif keys.fullmatch(str(key)):
            edges.update(
                n
                for n in (value if isinstance(value, list) else [value])
                if type(n) is int and n > 0
            )
    return sorted(edges)
