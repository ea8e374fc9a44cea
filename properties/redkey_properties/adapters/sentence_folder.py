"""A text's vector, as a sentence-transformers folder asks for it: or else its tokens' mean."""

import json
import re
from typing import Any

import msgspec

from redkey_properties.adapters.hub import Checkpoint
from redkey_properties.subjects.pipeline import ACTIVATIONS, POOLINGS, Steps
from redkey_spec.errors import UsageError

# For each file, the keys that are read or that leave the vector as it is, and those of which the
# reference has just one value. Any other key that is set is refused.
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_TRANSFORMER_KEYS = {"max_seq_length", "do_lower_case", "unpad_inputs"}
_TRANSFORMER_FIXED = {
    "transformer_task": "feature-extraction",
    "modality_config": _TEXT_ONLY,
    "module_output_name": "token_embeddings",
}
_POOLING_KEYS = {"word_embedding_dimension", "embedding_dimension", "include_prompt"}
_NORMALIZE_FIXED = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_MODEL_KEYS = {
    "__version__",
    "prompts",
    "default_prompt_name",
    "similarity_fn_name",
    "truncate_dim",
}
_MODEL_FIXED = {"model_type": "SentenceTransformer"}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def read_embedding(checkpoint: Checkpoint, model_length: int) -> Steps:
    modules = read_modules(checkpoint)
    if not modules:
        if not checkpoint.find("1_Pooling/config.json"):
            return Steps()
        modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _lacking(checkpoint, f"the modules {', '.join(kinds)}")
    if modules[0][1]:
        raise _lacking(checkpoint, f"its transformer in the folder {modules[0][1]}")
    for _, folder in modules[2:]:
        _settings(checkpoint, f"{folder}/config.json", set(), _NORMALIZE_FIXED)

    names = ("sentence_bert_config.json", "sentence_roberta_config.json")
    name = next(filter(checkpoint.find, names), names[0])
    transformer = _settings(checkpoint, name, _TRANSFORMER_KEYS, _TRANSFORMER_FIXED)
    model = _settings(checkpoint, "config_sentence_transformers.json", _MODEL_KEYS, _MODEL_FIXED)
    prompt, prompts = _default_prompt(checkpoint, model), model.get("prompts")
    limits = checkpoint.settings("tokenizer_config.json")
    limit = limits.get("model_max_length") or limits.get("max_len") or model_length
    return Steps(
        prompt,
        bool(transformer.get("do_lower_case")),
        _size(transformer, "max_seq_length") or int(min(limit, model_length)),
        _pooling(checkpoint, f"{modules[1][1]}/config.json", prompt),
        "Normalize" in kinds,
        _size(model, "truncate_dim"),
        prompts=tuple(map(str, prompts.values())) if isinstance(prompts, dict) else (),
    )


def embeds(checkpoint: Checkpoint) -> bool:
    """A cross-encoder's folder may list modules too, and none that pools."""
    return "Pooling" in dict(read_modules(checkpoint))


def read_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each step's kind and folder. A class from another package keeps its full name."""
    path = checkpoint.find("modules.json")
    try:
        modules = msgspec.convert(json.loads(path.read_bytes()) if path else [], list[_Module])
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} must list modules ({error}). Save it again.") from None
    return [(re.sub(r"^sentence_transformers\..*\.", "", m.type), m.path) for m in modules]


def _pooling(checkpoint: Checkpoint, name: str, prompt: str) -> str:
    if not checkpoint.find(name):
        raise UsageError(f"{checkpoint} lacks {name}, which its modules.json names.")
    flags = {key for key in checkpoint.settings(name) if key.startswith("pooling_mode")}
    settings = _settings(checkpoint, name, _POOLING_KEYS | flags, {})
    if prompt and settings.get("include_prompt") is False:
        raise _lacking(checkpoint, "a default prompt with include_prompt=False")
    flagged = [re.sub("^pooling_mode_|_tokens?$", "", key) for key in flags if settings[key]]
    modes = settings.get("pooling_mode") or sorted(flagged) or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in POOLINGS:
        raise _lacking(checkpoint, f"pooling by {mode}")
    return mode


def _default_prompt(checkpoint: Checkpoint, model: dict[str, Any]) -> str:
    name, prompts = model.get("default_prompt_name"), model.get("prompts")
    if name is None:
        return ""
    if not isinstance(prompts, dict) or not isinstance(prompts.get(str(name)), str):
        raise UsageError(f"{checkpoint} has default_prompt_name={name!r:.40}, but no such prompt.")
    return str(prompts[name])


def _settings(
    checkpoint: Checkpoint, name: str, known: set[str], fixed: dict[str, Any]
) -> dict[str, Any]:
    settings = checkpoint.settings(name)
    for key, value in settings.items():
        if value and key not in known and value != fixed.get(key):
            raise _lacking(checkpoint, f"{key}={value!r:.80} in {name}")
    return settings


def _size(settings: dict[str, Any], key: str) -> int | None:
    value = settings.get(key)
    if value is not None and (type(value) is not int or value < 1):
        raise UsageError(f"{key} must be a whole number above 0, not {value!r:.40}.")
    return value


def _lacking(checkpoint: Checkpoint, what: str) -> UsageError:
    return UsageError(f"{checkpoint} embeds with {what}, which the reference does not have.")


def stated_activation(config: dict[str, Any]) -> str:
    """That which a cross-encoder's config.json puts on its scores."""
    ours = config.get("sentence_transformers") or {}
    name = ours.get("activation_fn") or config.get("sbert_ce_default_activation_function")
    return next((each for each in ACTIVATIONS if str(name).endswith(f".{each}")), "Identity")
