"""A transformers configuration cut down to a tiny size, by rules on the names of its fields."""

import re
from copy import deepcopy
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

Settings = dict[str, Any]

LENGTH = 140  # past 128, where relative positions saturate and blocks end
_LONGEST_TABLE = 8200  # of positions, past the longest row that any profile tries
_VOCABULARY, _WIDTH, _HEADS, _HEAD_WIDTH = 96, 64, 4, 16

_DEPTH = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|num_blocks")
_LAYER_NUMBERS = re.compile(r".*(_layer_ids|_layer_indices|_idxs|(only|moe|index)_layers)")
_LAYER_KINDS = ("layers_block_type", "attn_layers")  # these tell the depth where no number does
_PERIODS = r".*(layer_period|sparse_step|every_n_layers|window_pattern|layer_interval)"
_LONGEST_PERIOD = 8  # of layers that are kept in their places
_TOKEN = re.compile(r".*token_(id|index)")
_PER_HEAD = re.compile(r".*(head_?dim|d_head|dim_head|head_size|d_kv|kv_channels|pre_attn_scalar)")
_KEY_HEADS = re.compile(r".*(key_value_heads|kv_heads|query_groups|num_key_heads)")
_POSITIONS = re.compile(r"(?!original).*(max_.*position_embeddings|_positions|max_seq_len)")

INNER_WIDTHS = r"d_ff|dff|dim_ff|.*_inner|hidden_dim|feed_forward_size|.*(intermediate_size|ffn_).*"
_WIDTHS = (
    r"d_model|d_latents|n_embd|dim|.*(hidden_size|emb(ed|edding)?_(proj_)?(dim|size)).*"
    r"|.*(lru_width|mid_dim|bottleneck_size|prediction_head_size|lowrank|d_ssm)"
)
_IN_BLOCKS = re.compile(f"(?!axial)(.*_rank|{INNER_WIDTHS}|{_WIDTHS})")

# The most that a field may be. The first pattern that matches its whole name decides.
_CAPS = {
    r"type_vocab_size": None,
    r".*vocab(_size.*)?": _VOCABULARY,
    # Widths.
    r"rotary_dim": _HEAD_WIDTH // 2,
    r"axial_pos_embds_dim": _WIDTH // 2,
    r"(mamba_)?expand": 1,
    r".*(_rank|d_state|state_size)": 16,
    INNER_WIDTHS: 96,
    _WIDTHS: _WIDTH,
    r".*heads?": _HEADS,
    # Experts.
    r".*(experts_per_tok(en)?|top_?k_experts|moe_(top_?)?k|shared_experts)": 2,
    r".*(_experts|expert_num)": 8,
    r"n_groups?|num_expert_group|o_groups": 2,
    r"topk_group": 1,
    # Which layers are special, and how many there are.
    r"first_k_dense_replace|num_dense_(layers|blocks)|.*layer_offset|max_window_layers": 1,
    _PERIODS: 2,
    r"(num|n)_.*layers.*|.*er_layers|num_self_attends_per_block|depth": 2,
}
# Windows and chunks, so that a short text has several.
_SHORT_CAPS = {
    r"sliding_window(_size)?|window_size|attention_window_size|local_attention": 12,
    r"(mamba_|attention_)?chunk_size": 16,
    r".*attn_chunk_length|attention_window|block_size": LENGTH // 5,  # rows are padded to these
}


@dataclass(frozen=True)
class _Target:
    block: int
    repeats: int
    in_place: bool
    real_lengths: bool
    renumbered: dict[int, int] = field(default_factory=dict)  # token ids


def shrunk(
    config: Any,
    block: int = 1,
    repeats: int = 1,
    in_place: bool = False,
    real_lengths: bool = False,
) -> Any:
    """A tiny configuration with the same structure.

    Its widths are multiples of `block`, and it has its few layers `repeats` times over. With
    `in_place`, a layer of each kind keeps its number: a port may know that every sixth is special.
    With `real_lengths`, windows, chunks and the number of positions stay as they are.
    """
    return _shrunk(config, _Target(block, repeats, in_place, real_lengths))


def _shrunk(config: Any, target: _Target) -> Any:
    settings = stated(config)
    settings |= _fewer_layers(settings, target)
    tiny = {key: _smaller(key, value, settings, target) for key, value in settings.items()}
    if target.in_place:  # a period that still fits stays as it is
        depth = len(settings.get("layer_types") or ()) // target.repeats
        periods = {
            k: v for k, v in settings.items() if re.fullmatch(_PERIODS, k) and type(v) is int
        }
        tiny |= {key: period for key, period in periods.items() if period <= depth}
    for key in config.sub_configs:
        if hasattr(part := getattr(config, key, None), "sub_configs"):
            tiny[key] = _shrunk(part, target)
    return type(config)(**tiny)


def stated(config: Any, kinds: tuple[type, ...] = (int,)) -> Settings:
    """The settings, without those of these kinds that the class derives from the others."""
    settings: Settings = config.to_dict()
    # A looped model works out its layers per stack anew, and from them the size of its cache.
    for key in ("model_type", "quantization_config", "dtype", "num_layers_per_stack"):
        settings.pop(key, None)
    given = signature(type(config)).parameters.values()
    defaults = {config.attribute_map.get(p.name, p.name): p.default for p in given}

    def derived(key: str) -> bool:
        rest = deepcopy({name: value for name, value in settings.items() if name != key})
        try:
            return bool(getattr(type(config)(**rest), key) == settings[key])
        except Exception:  # each class refuses in its own way
            return False

    for key in [key for key, value in settings.items() if type(value) in kinds]:
        # A class may overwrite a setting with 0 while its switch is off.
        zeroed = type(settings[key]) is int and settings[key] == 0 != defaults.get(key)
        if (defaults.get(key) is None or zeroed) and derived(key):
            del settings[key]
    return settings


def _fewer_layers(settings: Settings, target: _Target) -> Settings:
    """Keep the first layer of each kind, and at least two."""
    depths = {k: v for k, v in settings.items() if _DEPTH.fullmatch(k) and type(v) is int}
    lists = {key: value for key, value in settings.items() if isinstance(value, list)}
    depth = max(depths.values() or [len(lists.get(key, [])) for key in _LAYER_KINDS])
    if pattern := lists.get("block_types"):  # it repeats until the layers are used up
        lists["block_types"] = (pattern * depth)[:depth]
    # Layers differ by lists of layer numbers, by lists with an entry for each, and by overrides.
    numbers = {key: value for key, value in lists.items() if _LAYER_NUMBERS.fullmatch(key)}
    traits = {k: v for k, v in lists.items() if len(v) == depth > 0 and k not in numbers}
    overrides = {int(n): own for n, own in (settings.get("per_layer_config") or {}).items()}

    def kind(layer: int) -> list[Any]:
        listed = (layer in chosen for chosen in numbers.values())
        return [*listed, *(entries[layer] for entries in traits.values()), overrides.get(layer)]

    kinds = [kind(layer) for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    if target.in_place and kept and kept[-1] < _LONGEST_PERIOD:
        kept = list(range(kept[-1] + 1))
    kept = target.repeats * (kept if len(kept) > 1 else list(range(min(depth, 2))))
    fewer: Settings = dict.fromkeys(depths, len(kept))
    fewer |= {key: [entries[layer] for layer in kept] for key, entries in traits.items()}
    fewer |= {key: [i for i, n in enumerate(kept) if n in ns] for key, ns in numbers.items()}
    if overrides:
        fewer["per_layer_config"] = {i: overrides[n] for i, n in enumerate(kept) if n in overrides}
    return fewer


def _smaller(key: str, value: Any, owner: Settings, target: _Target) -> Any:
    if isinstance(value, dict):
        return {k: _smaller(str(k), v, value, target) for k, v in value.items()}
    if isinstance(value, list):
        return [_smaller(key.removesuffix("_per_layer"), v, owner, target) for v in value]
    if key.endswith("_dim_factor"):  # a share of the width would be rounded up here and not there
        return 1.0
    if type(value) is not int or _DEPTH.fullmatch(key):
        return value
    if _TOKEN.fullmatch(key) and value >= _VOCABULARY // 2:  # equal ids stay equal
        return target.renumbered.setdefault(value, _VOCABULARY - 1 - len(target.renumbered))
    if _PER_HEAD.fullmatch(key):
        return value and max(_HEAD_WIDTH, target.block // _HEADS)
    if _KEY_HEADS.fullmatch(key):  # shared keys stay shared
        return min(value, _HEADS if value == owner.get("num_attention_heads") else 2)
    if _POSITIONS.fullmatch(key):  # rotary positions have no table, and are scaled by this
        most = _LONGEST_TABLE if target.real_lengths else LENGTH
        return value if "rope_parameters" in owner else min(value, most)
    caps = _CAPS if target.real_lengths else _CAPS | _SHORT_CAPS
    cap = next((cap for name, cap in caps.items() if re.fullmatch(name, key)), None)
    value = min(value, cap or value)
    # A small number under such a name is a factor or a count.
    is_width = _IN_BLOCKS.fullmatch(key) and value >= _HEAD_WIDTH
    return value + -value % target.block if is_width else value
