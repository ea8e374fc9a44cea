"""The kind of model that a user declares, where an adapter would otherwise infer it."""

from typing import Any

from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.errors import UsageError, suggest

_KINDS: dict[str, type[Model]] = {
    "encoder": Encoder,
    "decoder": Decoder,
    "encoder-decoder": EncoderDecoder,
}


def declared_kind(declared: Any, possible: list[type[Model]], because: str) -> type[Model]:
    """`because` says why the model can be of no other kinds than the `possible` ones."""
    name = str(declared).lower().replace("_", "-").replace("encoderdecoder", "encoder-decoder")
    if name not in _KINDS:
        raise UsageError(f"kind can't be {name!r}. {suggest(name, _KINDS)}")
    if _KINDS[name] not in possible:
        raise UsageError(f"kind is {name}, but {because}.")
    return _KINDS[name]
