"""Faults that amount to another config.json: an option ignored, defaulted or fitted."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from redkey_properties.engine.diagnose import FitRange
from redkey_properties.ports.causes import wiring
from redkey_properties.ports.causes.table import At, ModelCause, Part
from redkey_properties.ports.oracles.hf.blueprint import (
    ABSENT,
    Blueprint,
    Resized,
    SameAs,
    Setting,
    Tensors,
)
from redkey_properties.ports.oracles.hf.causes.body import Alteration
from redkey_properties.ports.oracles.hf.fields import OF_TRAINING, Field, fields_of

_WINDOW = re.compile(r"sliding_window(_size)?|window_size|attention_chunk_size|local_attention")
# By the usual words of a key. One that has none of them may be in any part.
_PARTS = {
    Part.EMBEDDING: r"embed",
    Part.POSITION: r"rope|rotary|position|relative|alibi",
    Part.ATTENTION: r"att(n|ention)|window|layer_types|head|query|qk|kv|key",
    Part.NORM: r"norm|eps",
    Part.FEED_FORWARD: r"mlp|ffn|glu|expert|moe|(^|_)act",
    Part.ROUTING: r"rout|expert|moe|top_?k|group",
    Part.HEAD: r"(?<!attn_)logit|tie_|lm_head|output",
}
_OTHER_WINDOWS = {
    Resized(plus=1): "one longer",
    Resized(plus=-1): "one shorter",
    Resized(times=2): "twice as long",
    Resized(times=1 / 2): "half as long",
    2**20: "longer than any row",
}
_FACTORS = (1e-3, 1e-2, 0.1, 0.3, 3, 10, 100)


def in_words(settings: Sequence[Setting]) -> str:
    return " and ".join(f"`{path}` = {json.dumps(value)}" for path, value in settings)


def _words(setting: Setting) -> str:
    path, value = setting
    if value is ABSENT:
        return f"`{path}` were not given"
    if isinstance(value, SameAs):
        return f"`{path}` were its `{value.key}`"
    if value in _OTHER_WINDOWS:
        return f"`{path}` were {_OTHER_WINDOWS[value]}"
    shown = f"{value:g}" if type(value) is float else json.dumps(value)
    return f"`{path}` were {shown}"


def _with_setting(model: Alteration, _: At, setting: Setting) -> Alteration:
    return replace(model, settings=(*model.settings, setting))


as_if = replace(
    wiring.as_if, body=_with_setting, words=lambda setting: wiring.as_if.said(_words(setting))
)


def causes(blueprint: Blueprint, weights: Tensors) -> Iterator[ModelCause]:
    for field in fields_of(blueprint):
        if OF_TRAINING.search(field.key) or _sets_a_shape(field, blueprint, weights):
            continue
        settings = [Setting(field.path, value) for value in _mistaken_values(field)]
        yield replace(as_if, values=lambda _, own=settings: own, parts=_parts(field))  # type: ignore[misc]
        # An epsilon is fitted among the norms, where it can be placed too.
        if field.is_real and field.value and "eps" not in field.key:
            yield _fitted(field)


def _parts(field: Field) -> list[Part]:
    return [part for part, words in _PARTS.items() if re.search(words, field.path)]


def _sets_a_shape(field: Field, blueprint: Blueprint, weights: Tensors) -> bool:
    if type(field.value) is not int or field.is_real:
        return False
    try:
        blueprint.changed([Setting(field.path, 2 * field.value)]).holding(weights)
    except LookupError:
        return True
    except Exception:  # twice is too much, and one more or less may not be
        return False
    return False


def _mistaken_values(field: Field) -> list[Any]:
    """What a port that does not read the field, or misreads it, would have."""
    value, others = field.value, list[Any]()
    if isinstance(value, bool):
        others = [not value]
    elif field.key == "rope_type":
        others = ["default"]
    elif field.is_real:
        others = [] if "eps" in field.key else _usual(field)
        others += [None] if "None" in field.annotation and "cap" in field.key else []
    elif type(value) is int and _WINDOW.fullmatch(field.key):
        others = [*_OTHER_WINDOWS, 1]
    elif type(value) is int:
        others = [value + 1, value - 1, 2 * value, value // 2, 1]
    elif isinstance(value, tuple) and len(set(value)) > 1:  # an entry for each layer
        others = [value[::-1], *((entry,) * len(value) for entry in value)]
    return [other for other in dict.fromkeys(others) if other != value]


def _usual(field: Field) -> list[Any]:
    """Of a real number: 1, as when a factor is left out, and the class's default."""
    return [other for other in (1.0, field.default) if type(other) is float]


def _fitted(field: Field) -> ModelCause:
    def alter(model: Alteration, at: At, value: float) -> Alteration:
        return _with_setting(model, at, Setting(field.path, float(value)))

    value = float(field.value)
    fit_range = FitRange([0.7 * value], [value * factor for factor in _FACTORS] + _usual(field))
    words = wiring.as_if.said(f"`{field.path}` were {{value:g}}, not {value:g}")
    return replace(as_if, words=words, body=alter, fit_range=fit_range, parts=_parts(field))
