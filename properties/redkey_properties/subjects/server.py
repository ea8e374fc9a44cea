"""An OpenAI-compatible server as a subject."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from redkey_properties.subjects.base import INTERNAL, Subject
from redkey_properties.subjects.keywords import require_loss
from redkey_properties.subjects.models import Decoder
from redkey_properties.subjects.own_texts import read_own_texts
from redkey_properties.subjects.text import Tokenizer

KEY = "REDKEY_API_KEY"  # the environment variable


class Response(NamedTuple):
    status: int
    text: str


class NoResponse(Exception):
    """Its message reads on from "The server"."""


@dataclass(frozen=True, eq=False)
class Server(Subject):
    """`send(path, body)` posts JSON to a path such as "/completions". `from_server` makes one."""

    send: Callable[[str, dict[str, Any]], Response] = field(metadata=INTERNAL)
    _: KW_ONLY
    url: str = field(default="", metadata=INTERNAL)  # empty for one in this process
    model: str = ""
    max_length: int | None = None  # of its context, in tokens
    precision: str | None = None
    against: Decoder | None = None  # its original, or a target
    max_kl: float | None = None
    texts: Any = ()  # the user's own
    # It varies the prompts that no cache may have seen in an earlier run.
    nonce: int = field(default=0, metadata=INTERNAL)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None:
            self.require_whole("max_length", 64)
        require_loss(self)
        read_own_texts(self)
        self.require_an_original_like(Decoder)
        self.require(
            not isinstance(self.against, Decoder) or Tokenizer in self.against.companions,
            "its original needs a tokenizer. Name hf:NAME, or from_transformers(model, tokenizer).",
        )
