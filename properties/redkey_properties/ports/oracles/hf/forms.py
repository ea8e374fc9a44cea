"""The forms of an architecture's config.json, found by asking its configuration class."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

from redkey_properties.adapters.hf.quiet import quietly
from redkey_properties.ports.oracles.forms import (
    AS_4_WROTE,
    Form,
    Gone,
    Settings,
    edited,
    thinned,
)
from redkey_properties.ports.oracles.hf.fields import OF_TRAINING
from redkey_properties.ports.oracles.hf.sites import OTHER_MEDIA
from redkey_spec.configs.published import LAST_OF_4

_REQUIRED = ("model_type", "architectures", "transformers_version", "dtype")
_OUTSIDE_SCALING = ("rope_theta", "partial_rotary_factor")  # 4 had these beside `rope_scaling`
_MARK = 0.4321  # a value that is recognised wherever the class puts it


def forms_of(config: Any, own: Settings) -> list[Form]:
    """`own` is the file that transformers 5 writes for this configuration."""

    def read(settings: Settings) -> Settings:
        return dict(type(config).from_dict(deepcopy(settings)).to_dict())

    with quietly():
        keys, nullable, older = [], [], Settings()
        for prefix, part, settings in _text_parts(config, own, ""):
            inner = _OUTSIDE_SCALING if settings.get("rope_parameters") else ()
            names = [key for key in (*settings, *inner) if not OF_TRAINING.search(key)]
            keys += [prefix + key for key in sorted(names) if key not in _REQUIRED]
            derived = (field.name for field in dataclasses.fields(part) if field.default is None)
            nullable += [prefix + key for key in derived if key in names and key not in _REQUIRED]
            older |= {prefix + key: value for key, value in _as_4_wrote(part, settings).items()}
        forms = thinned(own, keys, nullable, read)
        with suppress(Exception):  # some settings can't be said in the older words
            if older and read(own).items() <= read(edited(own, older)).items():
                # Families differ in which word they had for a scaling's kind, so it has both.
                for key in (key for key in older if key.endswith("rope_scaling") and older[key]):
                    older[key] |= {"type": older[key]["rope_type"]}
                version = {"transformers_version": LAST_OF_4}
                return [Form(AS_4_WROTE, older | version, whole=True), *forms]
        return forms


def _text_parts(config: Any, own: Settings, prefix: str) -> Iterator[tuple[str, Any, Settings]]:
    """The configuration and those inside it, each with its own keys."""
    inner = [key for key in config.sub_configs if isinstance(own.get(key), dict)]
    yield prefix, config, {key: value for key, value in own.items() if key not in inner}
    for key in inner:
        if not OTHER_MEDIA.search(key) and hasattr(part := getattr(config, key), "sub_configs"):
            yield from _text_parts(part, own[key], f"{prefix}{key}.")


def _as_4_wrote(config: Any, own: Settings) -> Settings:
    """Edits that undo what 5 renamed: `rope_parameters`, and the number of experts."""
    edits: Settings = {}
    for field in (field for field in dataclasses.fields(config) if "experts" in field.name):
        if (alias := config.attribute_map.get(field.name)) in own and field.name not in own:
            edits |= {field.name: own[alias], alias: Gone.ABSENT}
    if not (rope := own.get("rope_parameters")):
        return edits
    places = _places(rope)
    for key in _older_rotary_keys(type(config)):
        with suppress(Exception):  # it may not take such a value
            marked = edited(own, {"rope_parameters": Gone.ABSENT, key: _MARK})
            found = _places(type(config).from_dict(marked).rope_parameters)
            edits[key] = next(places[place] for place in found if found[place] == _MARK)
    # Where layers differ, it is these that are scaled, unless they have no rotation.
    scaled = rope.get("full_attention", rope) or {}
    scaling = {key: value for key, value in scaled.items() if key not in _OUTSIDE_SCALING}
    edits["rope_scaling"] = None if scaling in ({}, {"rope_type": "default"}) else scaling
    return edits | {"rope_parameters": Gone.ABSENT}


def _older_rotary_keys(config_class: Any) -> set[str]:
    source = inspect.getsource(config_class.convert_rope_params_to_dict)
    return {*re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source)} - {"rope_scaling"}


def _places(rope: Settings) -> dict[tuple[str, ...], Any]:
    """Its values by their paths: it may have an object for each kind of layer."""
    places: dict[tuple[str, ...], Any] = {}
    for key, value in rope.items():
        inner = _places(value) if isinstance(value, dict) else {(): value}
        places |= {(key, *path): each for path, each in inner.items()}
    return places
