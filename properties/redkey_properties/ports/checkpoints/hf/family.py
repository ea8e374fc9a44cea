"""The model that a port's family, configuration or checkpoint stands for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import transformers

from redkey_properties.adapters.hf import loading, tiny
from redkey_properties.adapters.hf.kind import classes_of, usual_head
from redkey_properties.adapters.hf.quiet import quietly
from redkey_properties.adapters.hf.shrink import shrunk
from redkey_properties.ports.oracles.hf.blueprint import Blueprint
from redkey_properties.subjects.port import LABELS, LARGEST
from redkey_spec.errors import UsageError

_TASKS = {
    "classify": "AutoModelForSequenceClassification",
    "score": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "answer": "AutoModelForQuestionAnswering",
}


@cache
def tiny_blueprint(
    family: str, task: str, block: int, repeats: int = 1, real_lengths: bool = False
) -> Blueprint:
    """The family's defaults, cut down."""
    with quietly():
        config = tiny.default_config(family, causal=False)
        if not hasattr(config.get_text_config(decoder=True), "vocab_size"):
            raise UsageError(f"Port: {family} does not read text, as it has no vocab_size.")
        auto = getattr(transformers, usual_head(config) or "AutoModel")
        config = shrunk(config, block, repeats, in_place=True, real_lengths=real_lengths)
        text = config.get_text_config(decoder=True)
        if text.vocab_size == getattr(text, "hidden_size", None):
            text.vocab_size += block  # or logits would look like hidden states
        return _blueprint(config, auto, task, tiny.LARGEST * block // 32)


def given_blueprint(family: str, task: str, settings: Mapping[str, Any]) -> Blueprint:
    require_family(family, settings.get("model_type", family), "config")
    loading.refuse_huge(dict(settings))
    with quietly():
        config = transformers.CONFIG_MAPPING[family](**deepcopy(dict(settings)))
        return _blueprint(config, loading.builder_of(config, trust_code=False)[0], task, LARGEST)


def own_model(family: str, folder: str) -> Any:
    with loading.explained(folder):
        settings = transformers.PreTrainedConfig.get_config_dict(folder)[0]
        require_family(family, settings.get("model_type"), folder)
        loading.refuse_huge(settings)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return loading.pretrained(folder, config, trust_code=False)


def require_family(family: str, found: object, where: str) -> None:
    if found != family:
        raise UsageError(f"Port: family is {family!r}, but {where} is of a {found} model.")


@contextmanager
def as_usage_error(problem: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # each architecture refuses in its own way
        raise UsageError(f"Port: {problem} ({tiny.gist(error)}). {advice}") from None


def _blueprint(config: Any, builder: Any, task: str, largest: int) -> Blueprint:
    if task != "lm":
        builder = _with_labels(config, task)
    model = tiny.outline(tiny.from_config(builder), config)
    if model.main_input_name != "input_ids":
        raise UsageError(f"Port: {config.model_type} reads {model.main_input_name}, not text.")
    if (size := model.num_parameters()) > largest:
        raise ValueError(f"It has {size:,} parameters; the limit is {largest:,}.")
    return Blueprint.of(model)


def _with_labels(config: Any, task: str) -> Any:
    """Give the configuration labels, and return the class that predicts them."""
    if config.is_encoder_decoder or config.model_type not in classes_of(_TASKS[task]):
        raise UsageError(f'Port: {config.model_type} has no head for task="{task}" in one stack.')
    if not any(name.endswith("Classification") for name in config.architectures or ()):
        config.num_labels = {"score": 1, "answer": 2}.get(task, len(LABELS))
    text = config.get_text_config()
    text.pad_token_id = text.pad_token_id or 0  # by which a decoder finds the last real token
    return getattr(transformers, _TASKS[task])
