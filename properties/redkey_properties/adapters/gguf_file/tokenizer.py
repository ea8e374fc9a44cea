"""The tokenizer of a GGUF file, as llama.cpp runs it."""

import codecs
import ctypes
import json
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from redkey_properties.adapters.gguf_file.engine import Weights, library
from redkey_properties.adapters.gguf_file.header import Header
from redkey_properties.subjects.text import Tokenizer

_LONGEST_PIECE = 1024  # bytes


def tokenizer_of(header: Header, weights: Weights, decodes: bool) -> Tokenizer | None:
    if header.get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
        return None
    own, template = _Vocabulary(weights), header.get("tokenizer.chat_template")
    if not decodes:
        return Tokenizer(own.encode)
    chat = partial(own.chat, template, header.named_ids) if template else None
    return Tokenizer(own.encode, own.decode, chat=chat)


class _Vocabulary:
    def __init__(self, weights: Weights) -> None:
        self._llama, self._weights = library(), weights  # which must outlive the vocabulary
        self._handle = self._llama.llama_model_get_vocab(weights.handle)

    def encode(self, text: str) -> list[int]:
        """As llama-server does: with the boundary tokens, and with special ones recognised."""
        data = text.encode()
        ids = (self._llama.llama_token * (4 * len(data) + 8))()
        count = self._llama.llama_tokenize(self._handle, data, len(data), ids, len(ids), True, True)
        return list(ids[:count])

    def decode(self, ids: list[int]) -> str:
        given, text = (self._llama.llama_token * len(ids))(*ids), _buffer(len(ids))
        count = self._llama.llama_detokenize(
            self._handle, given, len(ids), text, len(text), False, True
        )
        return codecs.decode(text.raw[:count], errors="replace")

    def chat(self, template: str, named_ids: dict[str, int], messages: Any) -> list[int]:
        """The file's template, in Jinja. llama.cpp drops a start token that it will add itself."""
        words = {f"{name}_token": self.decode([n]) for name, n in named_ids.items() if n >= 0}
        text = _TEMPLATES.from_string(template).render(
            messages=messages, add_generation_prompt=True, **words
        )
        adds_one = self.encode("")[:1] == [named_ids.get("bos")]
        return self.encode(text.removeprefix(words["bos_token"]) if adds_one else text)


def _buffer(tokens: int) -> Any:
    return ctypes.create_string_buffer(_LONGEST_PIECE + 256 * tokens)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


# As transformers sets it up, which is what templates are written for.
_TEMPLATES = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_TEMPLATES.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
_TEMPLATES.globals["raise_exception"] = _refuse
_TEMPLATES.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
