"""config.json as each release of transformers writes it, for use where none is installed.

`to_json` spells a thing in both releases' ways at once. A published file has only one.
"""

from typing import Any

from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import to_json

Settings = dict[str, Any]

LAST_OF_4 = "4.57.6"
_A_RELEASE_OF_5 = "5.27.1"

# The keys that both releases write and a `Config` has no field for, at their defaults.
_BERT: Settings = {
    "attention_probs_dropout_prob": 0.1, "hidden_dropout_prob": 0.1, "classifier_dropout": None,
    "initializer_range": 0.02, "use_cache": True, "bos_token_id": None,
}  # fmt: skip
_GPT1: Settings = {
    "attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1, "initializer_range": 0.02,
    "summary_activation": None, "summary_first_dropout": 0.1, "summary_proj_to_labels": True,
    "summary_type": "cls_index", "summary_use_proj": True, "bos_token_id": None,
}  # fmt: skip
_ROTARY: Settings = {"attention_dropout": 0.0, "initializer_range": 0.02, "use_cache": True}
_UNUSED: dict[str, Settings] = {
    "bert": _BERT,
    "roberta": _BERT | {"bos_token_id": 0},
    "gpt1": _GPT1,
    "gpt2": _GPT1 | {"reorder_and_upcast_attn": False, "use_cache": True},
    "t5": {
        "classifier_dropout": 0.0, "dropout_rate": 0.1, "initializer_factor": 1.0,
        "is_encoder_decoder": True, "use_cache": True,
    },
    "bart": {
        "activation_dropout": 0.0, "attention_dropout": 0.0, "classifier_dropout": 0.0,
        "dropout": 0.1, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "init_std": 0.02,
        "is_encoder_decoder": True, "use_cache": True, "bos_token_id": 0, "forced_eos_token_id": 2,
        "id2label": {str(index): f"LABEL_{index}" for index in range(3)},
    },
    "llama": _ROTARY | {"pretraining_tp": 1},
    **dict.fromkeys(("mistral", "qwen2", "qwen3", "gemma2"), _ROTARY),
    "mixtral": _ROTARY | {
        "output_router_logits": False, "router_aux_loss_coef": 0.001, "router_jitter_noise": 0.0,
    },
}  # fmt: skip
_ONLY_IN_5: dict[str, Settings] = {
    **dict.fromkeys(("bert", "roberta"), {"add_cross_attention": False, "is_decoder": False}),  # noqa: RUF024
    **dict.fromkeys(("t5", "bart"), {"is_decoder": False}),  # noqa: RUF024
    "gpt2": {"add_cross_attention": False},
    "gemma2": {"use_bidirectional_attention": None},
}

# For each key, the families in which null asks transformers to work its value out.
_NULLABLE = {
    "n_inner": ("gpt2",),
    "num_decoder_layers": ("t5",),
    "head_dim": ("llama", "mistral", "mixtral"),
    "num_key_value_heads": ("llama", "qwen2", "qwen3"),
    "layer_types": ("qwen2", "qwen3", "gemma2"),
}


def as_5_writes(config: Config) -> Settings:
    settings = _shared(config) | _ONLY_IN_5.get(config.family, {})
    if config.family == "t5":  # `scale_decoder_outputs` alone tells v1.1 from the first T5
        settings["tie_word_embeddings"] = True
    if rope := settings.get("rope_parameters"):
        settings["rope_parameters"] = _without(rope, "type")
    version = {"transformers_version": _A_RELEASE_OF_5}
    return _without(settings, "rope_theta", "rope_scaling") | version


def as_4_wrote(config: Config) -> Settings:
    settings = _without(_shared(config), "rope_parameters", "scale_decoder_outputs")
    settings = {k: v for k, v in settings.items() if v is not None or not k.endswith("_token_id")}
    if config.tied and config.family not in ("llama", "mistral", "mixtral", "qwen2", "qwen3"):
        del settings["tie_word_embeddings"]
    if config.family in ("bert", "roberta"):
        settings["position_embedding_type"] = "absolute"
    if config.family == "bart":
        settings["num_hidden_layers"] = config.layers
    if config.family == "mistral" and config.attention_width == config.width:
        settings["head_dim"] = None
    if scaling := settings.get("rope_scaling"):  # linear scaling is older than the word `rope_type`
        settings["rope_scaling"] = _without(
            scaling, "rope_type" if scaling["type"] == "linear" else "type"
        )
    elif config.family in ("mistral", "mixtral", "gemma2"):
        del settings["rope_scaling"]
    return settings | {"transformers_version": LAST_OF_4}


def optional_keys(config: Config) -> list[str]:
    """Those that have a default. A key that follows from another comes before it."""
    required = ["model_type", "architectures", "id2label"]
    # T5's start has no default, and GPT-2's default is not the id that we write.
    required += {"t5": ["decoder_start_token_id"], "gpt2": ["bos_token_id"]}.get(config.family, [])
    required += ["head_dim"] if _needs_head_width(config) else []
    first = ["beta_fast", "beta_slow", "is_gated_act"]
    return [*first, *sorted(_without(to_json(config), *required, *first))]


def nullable_keys(config: Config) -> list[str]:
    optional = optional_keys(config)
    return [key for key in _NULLABLE if config.family in _NULLABLE[key] and key in optional]


def _needs_head_width(config: Config) -> bool:
    """transformers raises on a Mixtral with YaRN unless `head_dim` is a number."""
    scaling = config.rotary_scaling
    return config.family == "mixtral" and scaling is not None and scaling.kind == "yarn"


def _shared(config: Config) -> Settings:
    settings: Settings = _UNUSED[config.family] | to_json(config) | {"dtype": "float32"}
    if labels := settings.get("id2label"):
        settings["label2id"] = {label: int(index) for index, label in labels.items()}
    if config.family == "gpt2" and config.inner_width == 4 * config.width:
        settings["n_inner"] = None
    if config.family == "gemma2":
        del settings["hidden_act"]
    if config.family == "mixtral" and config.attention_width == config.width:
        settings["head_dim"] = settings["head_dim"] if _needs_head_width(config) else None
    if config.family == "qwen2" and config.attention_width == config.width:
        del settings["head_dim"]
    if settings.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    return settings


def _without(settings: Settings, *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
