"""Keeping transformers to safetensors: it reads no pickle, and asks for no conversion."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.files import INDEX, WEIGHTS
from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError

_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
ADAPTER = "adapter_model.safetensors"


def require_safetensors(place: str, config: Any) -> None:
    """Where it finds none on the hub, transformers asks for a pull request that adds them."""
    named = getattr(config, "transformers_weights", None)
    if fetch(place, "adapter_config.json"):
        require_one_of(place, [ADAPTER])
    require_one_of(place, [named] if named else [WEIGHTS, INDEX])


@contextmanager
def no_conversion() -> Iterator[None]:
    """For what is loaded out of our sight, as by a checkpoint's own code."""
    before = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_CONVERSION]
        else:
            os.environ[_NO_CONVERSION] = before


def require_one_of(place: str, names: list[str]) -> None:
    _refuse_pickles(place, [name.removesuffix(".index.json") for name in names])
    found = next(filter(None, (fetch(place, name) for name in names)), None)
    if found is None:
        raise _refusal(f"No {names[0]} of {place} is at hand.")
    if found.suffix == ".json":
        _refuse_pickles(place, list(json.loads(found.read_bytes())["weight_map"].values()))


def _refuse_pickles(place: str, files: list[str]) -> None:
    """transformers unpickles a file of any other name, even when told to use safetensors."""
    for file in files:
        if not file.endswith(".safetensors"):
            raise _refusal(f"{place} keeps weights in {file!r:.80}.")


def _refusal(problem: str) -> UsageError:
    return UsageError(
        f"{problem} A pickle (.bin) is never read. If you trust one, load it with transformers "
        "and write a folder with save_pretrained."
    )


def fetch(place: str, name: str) -> Path | None:
    cached_file = import_optional("transformers", "hf").utils.cached_file
    found = cached_file(place, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None
