"""What a GGUF file tells about its model."""

import re
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from redkey_properties.adapters.formats import Formats
from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError

# llama.cpp reads GELU from a table in float16, whatever the weights are, and a file does not name
# its activation. These architectures have none but SiLU.
_WITHOUT_GELU = ("llama", "qwen2", "qwen3")
# A product rounds its activations to the format of its weights, or to int8 if they are quantised.
_ACTIVATIONS = {"F32": [], "F16": ["float16"], "BF16": ["bfloat16"]}
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class Header:
    def __init__(self, path: Path) -> None:
        self._gguf = import_optional("gguf", "gguf")
        parts = [self._read(part) for part in _parts(path)]
        self._fields = parts[0].fields
        self._tensors = [tensor for part in parts for tensor in part.tensors]
        self.architecture = self.get("general.architecture")
        content = self.get("general.type") or "model"
        if content != "model" or "token_embd.weight" not in self.shapes:
            raise UsageError(
                f"{path} holds no text model: its type is {content!r:.40}, its architecture "
                f"{self.architecture!r:.40}. Give a model's own file, with its table of tokens."
            )

    def get(self, key: str) -> Any:
        return self._fields[key].contents() if key in self._fields else None

    def setting(self, key: str) -> Any:
        """One of the architecture's own, such as context_length."""
        return self.get(f"{self.architecture}.{key}")

    @property
    def is_encoder(self) -> bool:
        """llama-embed is Llama without a mask or a head, though llama.cpp gives it a cache."""
        return self.setting("attention.causal") is False or self.architecture == "llama-embed"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {tensor.name: tuple(tensor.shape[::-1].tolist()) for tensor in self._tensors}

    @property
    def named_ids(self) -> dict[str, int]:
        """Such as bos, eos and mask."""
        matches = (re.fullmatch(r"tokenizer\.ggml\.(\w+)_token_id", key) for key in self._fields)
        return {match[1]: self.get(match[0]) for match in matches if match}

    @property
    def unused_ids(self) -> list[int]:
        """Those that only pad the vocabulary. Their vectors are often all alike."""
        types = self.get("tokenizer.ggml.token_type") or []
        return [token for token, kind in enumerate(types) if kind == self._gguf.TokenType.UNUSED]

    @property
    def precision(self) -> str | None:
        gelu = [] if self.architecture in _WITHOUT_GELU else ["float16"]
        types = {tensor.tensor_type for tensor in self._tensors if len(tensor.shape) > 1}
        return reduce(
            or_, map(self._formats, types), Formats(activations=frozenset(gelu))
        ).precision

    def _formats(self, kind: Any) -> Formats:
        weights, size = self._gguf.GGML_QUANT_SIZES[kind]  # of one block, whose size is in bytes
        if weights == 1:
            return Formats(activations=frozenset(_ACTIVATIONS.get(kind.name, [])))
        return Formats(frozenset([8 * size // weights]), frozenset(["int8-blocks"]))

    def _read(self, path: Path) -> Any:
        if not path.is_file():
            raise UsageError(f"There is no file {path}.")
        try:
            return self._gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError, OverflowError, OSError) as error:
            raise UsageError(
                f"{path} is damaged, or is no GGUF file ({error!s:.200}). Convert or download "
                "it again."
            ) from None


def _parts(path: Path) -> list[Path]:
    """A large model is split into model-00001-of-00003.gguf and so on."""
    if not (match := _PART.search(path.name)):
        return [path]
    stem, count = path.name[: match.start()], match[1]
    numbers = range(1, max(int(count), 1) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers]
