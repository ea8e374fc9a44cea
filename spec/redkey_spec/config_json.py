"""A `Config` from and to the config.json of a Hugging Face checkpoint."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from redkey_spec.configs import BERT, GPT1, GPT2, ROBERTA, SIZE_LIMITS, T5, Config, preset
from redkey_spec.errors import UsageError, suggest


class Unimplemented(UsageError):
    """A sound configuration, of a model that the reference does not have."""


class Dialect(NamedTuple):
    model_type: str
    defaults: Config  # what transformers assumes for a key that is left out
    keys: dict[str, str]  # for each field of Config
    architectures: dict[str, str]  # for each task


_SHARED = {
    "vocab_size": "vocab_size",
    "tied": "tie_word_embeddings",
    "pad_id": "pad_token_id",
    "eos_id": "eos_token_id",
}
_BERT = _SHARED | {
    "max_length": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "inner_width": "intermediate_size",
    "segments": "type_vocab_size",
    "activation": "hidden_act",
    "epsilon": "layer_norm_eps",
}
_GPT1 = _SHARED | {
    "max_length": "n_positions",
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "activation": "afn",
    "epsilon": "layer_norm_epsilon",
}
_GPT2 = _GPT1 | {
    "inner_width": "n_inner",
    "activation": "activation_function",
    "scale_scores": "scale_attn_weights",
    "scale_scores_by_layer": "scale_attn_by_inverse_layer_idx",
}
_T5 = _SHARED | {
    "max_length": "n_positions",
    "layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "width": "d_model",
    "heads": "num_heads",
    "head_width": "d_kv",
    "inner_width": "d_ff",
    "activation": "dense_act_fn",
    "gated": "is_gated_act",
    "epsilon": "layer_norm_epsilon",
    "scale_output": "scale_decoder_outputs",
    "buckets": "relative_attention_num_buckets",
    "max_distance": "relative_attention_max_distance",
    "start_id": "decoder_start_token_id",
}
_BART = _SHARED | {
    "max_length": "max_position_embeddings",
    "layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "width": "d_model",
    "heads": "encoder_attention_heads",
    "inner_width": "encoder_ffn_dim",
    "activation": "activation_function",
    "scale_embeddings": "scale_embedding",
    "start_id": "decoder_start_token_id",
}
# transformers takes BERT's words for any family, and lets them win.
_SYNONYMS = {field: _BERT[field] for field in ("width", "layers", "heads", "max_length")}
# Keys for which null means that they follow from the others.
_DERIVED = (
    "n_inner",
    "num_decoder_layers",
    "dense_act_fn",
    "is_gated_act",
    "scale_decoder_outputs",
)
_BART_TWINS = {"heads": "decoder_attention_heads", "inner_width": "decoder_ffn_dim"}

_CLASSES = {
    "embed": "Model",
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
    "answer": "ForQuestionAnswering",
}
_MASKED = _CLASSES | {"lm": "ForMaskedLM"}
_PRETRAINED = _MASKED | {"pretraining": "ForPreTraining", "nsp": "ForNextSentencePrediction"}
_CAUSAL = _CLASSES | {"lm": "LMHeadModel"}
_TEXT_TO_TEXT = {"embed": "Model", "lm": "ForConditionalGeneration"}


def _classes(stem: str, endings: dict[str, str]) -> dict[str, str]:
    return {task: stem + ending for task, ending in endings.items()}


_ROBERTA_DEFAULTS = replace(ROBERTA, segments=2, epsilon=1e-12)
_BART_DEFAULTS = replace(preset("bart-large"), decoder_layers=12)
DIALECTS = {
    "bert": Dialect("bert", BERT, _BERT, _classes("Bert", _PRETRAINED)),
    "roberta": Dialect("roberta", _ROBERTA_DEFAULTS, _BERT, _classes("Roberta", _MASKED)),
    "gpt1": Dialect("openai-gpt", GPT1, _GPT1, _classes("OpenAIGPT", _CAUSAL)),
    "gpt2": Dialect("gpt2", GPT2, _GPT2, _classes("GPT2", _CAUSAL)),
    "t5": Dialect("t5", replace(T5, head_width=64), _T5, _classes("T5", _TEXT_TO_TEXT)),
    "bart": Dialect("bart", _BART_DEFAULTS, _BART, _classes("Bart", _TEXT_TO_TEXT)),
}
_OLD_CLASSES = {"T5WithLMHeadModel": "lm"}

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}

# Options that change what a model computes, each with the one value that the reference has.
_FIXED = {
    "add_cross_attention": False,
    "add_final_layer_norm": False,
    "auto_map": {},
    "extra_pos_embeddings": 2,
    "normalize_before": False,
    "normalize_embedding": True,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": {},
    "static_position_embeddings": False,
    "tie_encoder_decoder": False,
}
MOST_LABELS = 2**20


def from_json(settings: Mapping[str, Any]) -> Config:
    """Read a config.json. An option that the reference does not implement is refused."""
    dialect = _dialect(settings)
    settings = {**settings} | {
        dialect.keys[field]: settings[key] for field, key in _SYNONYMS.items() if key in settings
    }
    family, base = dialect.defaults.family, dialect.defaults
    _refuse_options(settings, _FIXED | ({} if "decoder" in base.stacks else {"is_decoder": False}))
    given = {
        field: _checked(field, key, settings[key], getattr(base, field))
        for field, key in dialect.keys.items()
        if key in settings and (settings[key] is not None or key not in _DERIVED)
    }
    values = vars(base) | given
    if family == "t5":
        values |= _implied_by_t5(settings, values["tied"]) | given
    elif family == "bart":
        _refuse_options(settings, {key: values[field] for field, key in _BART_TWINS.items()})
    elif family == "roberta":  # its count of positions includes the rows before position 0
        _refuse_options(settings, {"pad_token_id": base.pad_id})
        values["max_length"] -= base.layout.position_offset
    elif family != "bert" and "inner_width" not in given:
        values["inner_width"] = 4 * values["width"]
    values["activation"] = _activation(values["activation"], family)
    if values["decoder_layers"] == values["layers"]:
        values["decoder_layers"] = 0
    if values["head_width"] * values["heads"] == values["width"]:
        values["head_width"] = 0
    return _with_task(Config(**values), settings)


def to_json(config: Config) -> dict[str, Any]:
    """A config.json from which transformers 4 or 5 builds this model."""
    dialect = DIALECTS[config.family]
    words = {"gelu_tanh": "gelu" if config.family == "gpt1" else "gelu_new"}
    values = vars(config) | {
        "activation": words.get(config.activation, config.activation),
        "decoder_layers": config.decoder_layers or config.layers,
        "head_width": config.attention_width // config.heads,
    }
    settings: dict[str, Any] = {"model_type": dialect.model_type}
    settings |= {key: values[field] for field, key in dialect.keys.items()}
    extra: dict[str, Any] = {"architectures": [dialect.architectures.get(config.task, config.task)]}
    if config.family == "t5":
        form = "gelu" if config.gated and config.activation == "gelu_tanh" else values["activation"]
        extra["feed_forward_proj"] = f"gated-{form}" if config.gated else form
    elif config.family == "bart":
        extra |= {key: values[field] for field, key in _BART_TWINS.items()}
    elif config.family == "roberta":
        extra["max_position_embeddings"] = config.max_length + config.layout.position_offset
    elif config.family == "gpt2":
        extra["bos_token_id"] = config.eos_id
    if config.labels:
        extra["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
    _demand_faithful(config, settings | extra)
    return settings | extra


def _demand_faithful(config: Config, settings: dict[str, Any]) -> None:
    """A field that the family's config.json has no key for must not be lost in silence."""
    read = from_json(settings)
    restated = ("pooler", "head_width", "decoder_layers")
    names = [*(f.name for f in fields(Config) if f.name not in restated), "attention_width"]
    for name in (*names, "stacks"):
        if getattr(read, name) != getattr(config, name):
            raise Unimplemented(
                f"The config.json of {config.family} can't say {name}={getattr(config, name)!r}."
            )


def _dialect(settings: Mapping[str, Any]) -> Dialect:
    known = {dialect.model_type: dialect for dialect in DIALECTS.values()}
    model_type = settings.get("model_type")
    if model_type is None and "type_vocab_size" in settings:  # the original bert_config.json
        model_type = "bert"
    if not isinstance(model_type, str):
        raise Unimplemented(f"It needs a model_type. Choose from: {', '.join(known)}.")
    if model_type not in known:
        raise Unimplemented(
            f"The reference has no model_type {model_type!r:.60}. It has: {', '.join(known)}."
        )
    return known[model_type]


def _refuse_options(settings: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for key, value in fixed.items():
        if settings.get(key) not in (None, value):
            raise Unimplemented(
                f"{key} is {settings[key]!r:.60}, but the reference implements only {value!r}."
            )


def _checked(field: str, key: str, value: Any, default: Any) -> Any:
    """The value of one key, if it is of the field's type and within its limits."""
    if isinstance(value, list) and len(value) == 1 and field == "eos_id":
        (value,) = value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if field in SIZE_LIMITS:
        least, most = max(SIZE_LIMITS[field][0], 1), SIZE_LIMITS[field][1]
        wanted = f"a whole number from {least} to {most:,}"
        sound = type(value) is int and least <= value <= most
    elif field.endswith("_id"):
        wanted, sound = "one whole number, or null", value is None or type(value) is int
    elif field == "epsilon":
        wanted, sound = "a number", type(value) in (int, float)
    else:
        wanted = "true or false" if isinstance(default, bool) else "text"
        sound = type(value) is type(default)
    if not sound:
        raise UsageError(f"{key} must be {wanted}, not {value!r:.40}.")
    return value


def _implied_by_t5(settings: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """Older files say in two keys what newer ones spell out."""
    form = str(settings.get("feed_forward_proj") or "relu")
    word = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    return {"activation": word, "gated": form.startswith("gated-"), "scale_output": tied}


def _activation(word: str, family: str) -> str:
    if word == "gelu_tanh" or (word, family) == ("gelu", "gpt1"):  # for BERT, "gelu" is exact
        return "gelu_tanh"
    if word not in _ACTIVATIONS:
        advice = suggest(word, _ACTIVATIONS)
        raise Unimplemented(f"The reference has no activation {word!r:.40}. {advice}")
    return _ACTIVATIONS[word]


def _with_task(config: Config, settings: Mapping[str, Any]) -> Config:
    """Add the head of the class that `architectures` names."""
    classes = settings.get("architectures")
    if not classes:
        return config
    if not isinstance(classes, list) or not isinstance(classes[0], str):
        raise UsageError(f"architectures must be a list of class names, not {classes!r:.60}.")
    tasks = {name: task for task, name in DIALECTS[config.family].architectures.items()}
    task = (tasks | _OLD_CLASSES).get(classes[0])
    if task is None:
        raise Unimplemented(f"The reference has no {classes[0]:.60}. It has: {', '.join(tasks)}.")
    pooler = config.pooler and task in ("embed", "pretraining", "nsp", "classify")
    labels = _labels(settings) if task in ("classify", "tag") else ()
    return replace(config, task=task, pooler=pooler, labels=labels)


def _labels(settings: Mapping[str, Any]) -> tuple[str, ...]:
    names = settings.get("id2label")
    if not names:
        count = settings.get("num_labels", 2)
        if type(count) is not int or not 1 <= count <= MOST_LABELS:
            raise UsageError(f"num_labels must be from 1 to {MOST_LABELS:,}, not {count!r:.40}.")
        return tuple(f"LABEL_{index}" for index in range(count))
    by_id = {str(key): name for key, name in names.items()} if isinstance(names, Mapping) else {}
    if not by_id or any(str(index) not in by_id for index in range(len(by_id))):
        raise UsageError(f"id2label must name each label from 0 upwards, not {names!r:.60}.")
    return tuple(str(by_id[str(index)]) for index in range(len(by_id)))
