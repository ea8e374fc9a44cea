"""The fields of a configuration, and other values that each might take, by its type."""

import ast
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import transformers
from transformers.activations import ACT2CLS

from redkey_properties.adapters.hf.shrink import INNER_WIDTHS, Settings
from redkey_properties.ports.oracles.hf.blueprint import ABSENT, Blueprint, Setting
from redkey_properties.ports.oracles.hf.sites import OTHER_MEDIA

# What every checkpoint states anew, or what says which outputs to return and how to round.
_NO_OPTION = re.compile(
    r".*(vocab_size|(token|bos|eos|pad|unk|mask|lang)_(id|index))|.*max_.*position_embeddings"
    r"|.*_positions|max_seq_len|num_hidden_layers|(n|num)_layers?|use_cache|type"
    r"|output_(router_logits|attentions|past)|.*dtype"
)
OF_TRAINING = re.compile(r"drop|init|loss|jitter|noise|summary_|_std")
_COMMON = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
# These are off their defaults in every tiny model, and the tensors' shapes tell them.
_SIZES = re.compile(
    rf"hidden_size|d_model|n_embd|{INNER_WIDTHS}|encoder_layers|(num|n)_(local_|routed_)?experts"
)
# A model may read a key that its configuration does not declare.
_READ_BY_ALL: Settings = {"head_dim": None, "tie_word_embeddings": None}
_READ_WITH_DEFAULT = re.compile(
    r'getattr\((?:self\.)?config, "([a-z]\w+)", (True|False|-?[\d.]+|"\w+")\)'
)
_COMPARED_WITH_PAD = re.compile(r"(\.ne\(|\.eq\(|[!=]= )[\w.]*pad\w*_i|position_ids_from_input_ids")
_USUAL_ENTRIES = {"rope_theta": 10_000.0}  # the entries of a dict declare no default
_EPSILON = 1e-3  # larger than any usual one, and large enough to show


@dataclass(frozen=True)
class Field:
    path: str
    value: Any
    stated: bool = True  # or else the class derives it
    default: Any = None
    annotation: str = ""

    @property
    def key(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def as_it_is(self) -> Setting:
        return Setting(self.path, self.value if self.stated else ABSENT)

    @property
    def is_activation(self) -> bool:
        return isinstance(self.value, str) and self.value in ACT2CLS

    @property
    def is_real(self) -> bool:
        """Whether it takes any number, and has one."""
        whole_by_chance = "float" in self.annotation or self.key.endswith(("theta", "factor"))
        return type(self.value) is float or (type(self.value) is int and whole_by_chance)


def fields_of(blueprint: Blueprint) -> list[Field]:
    read = _READ_WITH_DEFAULT.findall(_source(blueprint.model_class.__module__))
    undeclared = _READ_BY_ALL | {key: ast.literal_eval(default) for key, default in read}
    return list(_fields(blueprint.config(), blueprint.settings, "", undeclared))


def _fields(config: Any, stated: Settings, prefix: str, undeclared: Settings) -> Iterator[Field]:
    declared, values = {f.name: f for f in dataclasses.fields(config)}, config.to_dict()
    of_text = [key for key in undeclared if "vocab_size" in declared and key not in declared]
    for key in [*declared, *(key for key in of_text if key in values or not hasattr(config, key))]:
        path, value = prefix + key, values.get(config.attribute_map.get(key, key))
        if key in _COMMON or _NO_OPTION.fullmatch(key) or OTHER_MEDIA.search(key):
            continue
        if key not in declared:
            kind = "int" if key == "head_dim" else ""
            yield Field(
                path, _hashable(values.get(key, undeclared[key])), key in stated, None, kind
            )
        elif key in config.sub_configs and value:
            yield from _fields(getattr(config, key), stated[key], f"{path}.", undeclared)
        elif isinstance(value, dict):
            yield from _entries(value, path)
        elif not (_SIZES.fullmatch(key) and type(value) is int and value > 1):
            default, kind = declared[key].default, str(declared[key].type)
            yield Field(path, _hashable(value), key in stated, _hashable(default), kind)


def _entries(entries: dict[str, Any], path: str) -> Iterator[Field]:
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{path}.{key}")
        elif not _NO_OPTION.fullmatch(str(key)):
            yield Field(f"{path}.{key}", _hashable(value), default=_USUAL_ENTRIES.get(key))


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if isinstance(value, bool | int | float | str) else None


def other_values(field: Field, model_class: Any, block: int) -> list[Any]:
    """In the order in which to try them."""
    value = field.value
    source = _source(model_class.__module__)
    words = re.findall(rf'{field.key} [=!]= "([\w-]+)"', source)  # that the code compares it with
    if value is None:
        members = dict.fromkeys(re.findall(rf'"(\w+)" in \S*{field.key}\b', source))
        lists = [tuple(members)] if members else []
        by_type: dict[str, list[Any]] = {"dict": [], "list": lists, "tuple": lists}
        by_type |= {"bool": [True, False], "str": words, "float": [0.5], "int": [8, block]}
        return next((by_type[kind] for kind in by_type if kind in field.annotation), [])
    if isinstance(value, bool):
        return [not value]
    if field.is_real:
        if 0 < value < _EPSILON:
            return [_EPSILON]
        # A cap, or the base of an exponent, must move far to be felt.
        return [value / 8 if value >= 4 else value / 2, value * 2.0] if value else [0.5]
    if isinstance(value, int):
        # A limit beyond the end of a row must come within it.
        if value > 0:
            return [2 * value, min(value // 2, 16) or 3]
        return [8 if value or "window" in field.key else 1]
    if isinstance(value, tuple):
        by_layer = not any(type(entry) is float for entry in value)  # and not a range
        return [value[::-1]] if by_layer and value[::-1] != value else []
    if field.is_activation:
        return ["gelu" if value == "relu" else "relu"]
    if field.key == "rope_type":
        return []
    quoted = re.findall(r"'([\w-]+)'", field.annotation) or words
    return [other for other in dict.fromkeys([*quoted, "relu"]) if other != value]


def reads_pad_id(model_class: Any) -> bool:
    """Whether its body compares ids with that one, as RoBERTa's does to count positions."""
    body = _source(model_class.__module__).partition("ForSequenceClassification(")[0]
    return bool(_COMPARED_WITH_PAD.search(body))


@cache
def _source(module: str) -> str:
    try:
        return inspect.getsource(sys.modules[module])
    except (OSError, TypeError):
        return ""
