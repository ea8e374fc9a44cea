"""A tokenizer.json as a subject, just as the `tokenizers` library reads it."""

import json
from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.files import read_json
from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.errors import UsageError


def compiled(tokenizer: Any) -> Any:
    """Since its release 1.0, the library's tokenizer encodes only once it is compiled."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def from_tokenizer_json(path: Path, decodes: bool = True, **keywords: Any) -> Tokenizer:
    """It cuts a text if the file says so. Padding is left out, as the mask would hide it."""
    library = import_optional("tokenizers", "hub")
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    definition = read_json(path)
    try:
        tokenizer = compiled(library.Tokenizer.from_str(json.dumps(definition | {"padding": None})))
    except Exception as error:  # the library raises no narrower class
        raise UsageError(f"{path} is no tokenizer that can be read ({error!s:.200}).") from None

    def encode(text: str, pair: str | None = None) -> Any:
        return tokenizer.encode_batch([text if pair is None else (text, pair)])[0]

    def decode(ids: list[int]) -> Any:
        return tokenizer.decode(ids, skip_special_tokens=False)

    words = [token["content"] for token in definition.get("added_tokens", [])]
    return Tokenizer(encode, decode if decodes else None, special_words=words, **keywords)
