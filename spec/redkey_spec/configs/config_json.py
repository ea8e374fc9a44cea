"""A `Config` from and to the config.json of a Hugging Face checkpoint."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from redkey_spec.configs.config import Config
from redkey_spec.configs.dialects import (
    ACTIVATION_WORDS,
    BART_DECODER_KEYS,
    DERIVED,
    DIALECTS,
    FIXED,
    FIXED_BY_STACKS,
    FIXED_IF_ROTARY,
    OLD_CLASSES,
    SYNONYMS,
    Dialect,
)
from redkey_spec.configs.rotary_json import read_rotary, write_rotary
from redkey_spec.configs.values import Unimplemented, checked, refuse_options
from redkey_spec.configs.window_json import with_windows, write_windows
from redkey_spec.errors import UsageError, suggest

MOST_LABELS = 2**20


def from_json(settings: Mapping[str, Any]) -> Config:
    """Read a config.json. An option that the reference does not implement is refused."""
    dialect = _dialect(settings)
    settings = _with_synonyms(settings, dialect)
    family, base = dialect.defaults.family, dialect.defaults
    rotary = base.layout.positions == "rotary"
    refuse_options(settings, FIXED)
    given = {
        field: checked(field, key, settings[key], getattr(base, field))
        for field, key in dialect.keys.items()
        if key in settings and (settings[key] is not None or key not in DERIVED)
        if field != "eos_id"
    }
    values = vars(base) | given | _eos_ids(settings.get("eos_token_id", base.eos_id))
    if rotary:
        refuse_options(settings, FIXED_IF_ROTARY)
        values |= read_rotary(settings, base.rotary_base, values["max_length"])
    elif family == "t5":
        values |= _implied_by_t5(settings, values["tied"]) | given
    elif family == "bart":
        usual = {key: getattr(base, field) for field, key in BART_DECODER_KEYS.items()}
        shared = {key: values[field] for field, key in BART_DECODER_KEYS.items()}
        refuse_options(usual | settings, shared)
    elif family == "roberta":  # its count of positions includes the rows before position 0
        refuse_options(settings, {"pad_token_id": base.pad_id})
        values["max_length"] -= base.layout.position_offset
    elif family != "bert" and "inner_width" not in given:
        values["inner_width"] = 4 * values["width"]
    values["activation"] = _activation(values["activation"], family)
    config = _plainest(Config(**values))
    config = _with_task(with_windows(config, settings) if rotary else config, settings)
    refuse_options(settings, FIXED_BY_STACKS[base.layout.stacks])
    return config


def _with_synonyms(settings: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    given = {field: settings[key] for field, key in SYNONYMS.items() if key in settings}
    # Before its release 5, transformers wrote BART's depth twice, and let the copy go stale.
    recent = str(settings.get("transformers_version")).startswith("5.")
    if "encoder_layers" in settings and dialect.model_type == "bart" and not recent:
        given.pop("layers", None)
    return {**settings} | {
        key: given[field] for field, key in dialect.keys.items() if field in given
    }


def _plainest(config: Config) -> Config:
    """With a 0 for each size that follows from the others."""
    implied: dict[str, Any] = {
        "decoder_layers": config.layers,
        "head_width": config.width / config.heads,
        "key_heads": config.heads,
        "score_width": config.width_per_head,
    }
    zeros: dict[str, Any] = {name: 0 for name in implied if getattr(config, name) == implied[name]}
    return replace(config, **zeros)


def to_json(config: Config) -> dict[str, Any]:
    """A config.json from which transformers 4 or 5 builds this model."""
    dialect = DIALECTS[config.family]
    tanh_words = {"gpt1": "gelu", "gemma2": "gelu_pytorch_tanh"}
    words = {"gelu_tanh": tanh_words.get(config.family, "gelu_new")}
    eos_ids = [config.eos_id, *config.other_eos_ids]
    values = vars(config) | {
        "activation": words.get(config.activation, config.activation),
        "decoder_layers": config.decoder_layers or config.layers,
        "head_width": config.width_per_head,
        "key_heads": config.key_heads or config.heads,
        "score_width": config.score_width or config.width_per_head,
        "window": config.window or None,
        "score_cap": float(config.score_cap) or None,
        "logit_cap": float(config.logit_cap) or None,
        "eos_id": eos_ids if config.other_eos_ids else config.eos_id,
    }
    settings: dict[str, Any] = {"model_type": dialect.model_type}
    settings |= {key: values[field] for field, key in dialect.keys.items()}
    extra: dict[str, Any] = {"architectures": [dialect.architectures.get(config.task, config.task)]}
    if config.family == "t5":
        form = "gelu" if config.gated and config.activation == "gelu_tanh" else values["activation"]
        extra["feed_forward_proj"] = f"gated-{form}" if config.gated else form
    elif config.family == "bart":
        extra |= {key: values[field] for field, key in BART_DECODER_KEYS.items()}
    elif config.family == "roberta":
        extra["max_position_embeddings"] = config.max_length + config.layout.position_offset
    elif config.family == "gpt2":
        extra["bos_token_id"] = config.eos_id
    elif config.layout.positions == "rotary":
        extra |= write_rotary(config) | write_windows(config) | {"hidden_act": values["activation"]}
    if config.labels:
        extra["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
    _require_faithful(config, settings | extra)
    return settings | extra


def _require_faithful(config: Config, settings: dict[str, Any]) -> None:
    """A field that the family's config.json has no key for must not be lost in silence."""
    read, config = from_json(settings), _plainest(config)
    restated = ("pooler", "decoder_layers", "window", "window_pattern")
    names = [field.name for field in fields(Config) if field.name not in restated]
    for name in (*names, "stacks", "windows"):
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


def with_generation_ids(config: Config, settings: Mapping[str, Any]) -> Config:
    """With the ids of a generation_config.json that start and end a text."""
    if (endings := settings.get("eos_token_id")) is not None:
        config = replace(config, **_eos_ids(endings))
    if (start := settings.get(key := "decoder_start_token_id")) is not None:
        config = replace(config, start_id=checked("start_id", key, start, None))
    return config


def _eos_ids(given: Any) -> dict[str, Any]:
    """One id, or a list of all that end a text."""
    listed = given if isinstance(given, list) and given else [given]
    first, *others = (checked("eos_id", "eos_token_id", index, None) for index in listed)
    return {"eos_id": first, "other_eos_ids": tuple(i for i in others if i is not None)}


def _implied_by_t5(settings: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """Older files say in two keys what newer ones spell out."""
    form = str(settings.get("feed_forward_proj") or "relu")
    word = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    return {"activation": word, "gated": form.startswith("gated-"), "scale_output": tied}


def _activation(word: str, family: str) -> str:
    if word == "gelu_tanh" or (word, family) == ("gelu", "gpt1"):  # for BERT, "gelu" is exact
        return "gelu_tanh"
    if word not in ACTIVATION_WORDS:
        advice = suggest(word, ACTIVATION_WORDS)
        raise Unimplemented(f"The reference has no activation {word!r:.40}. {advice}")
    return ACTIVATION_WORDS[word]


def _with_task(config: Config, settings: Mapping[str, Any]) -> Config:
    """Add the head of the class that `architectures` names."""
    classes = settings.get("architectures")
    if not classes:
        return config
    if not isinstance(classes, list) or not isinstance(classes[0], str):
        raise UsageError(f"architectures must be a list of class names, not {classes!r:.60}.")
    tasks = {name: task for task, name in DIALECTS[config.family].architectures.items()}
    task = (tasks | OLD_CLASSES).get(classes[0])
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
