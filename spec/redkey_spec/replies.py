"""What a server is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Chat = tuple[str, ...]  # the system's message, which may be empty, and then the turns


@dataclass(frozen=True)
class Request:
    prompt: str | Chat
    max_tokens: int
    top: int = 0  # how many of the likeliest tokens are to be listed, with their log-probabilities
    temperature: float = 0
    stop: tuple[str, ...] = ()
    stream: bool = False

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)


class Token(NamedTuple):
    """A server knows a token by its text. Part of a character has none, so it is empty."""

    text: str
    logprob: float
    top: Mapping[str, float]  # of the likeliest tokens that have a text


class Usage(NamedTuple):
    prompt: int
    written: int
    total: int


@dataclass(frozen=True)
class Reply:
    text: str
    finish: str | None  # its `finish_reason`
    usage: Usage | None = None
    tokens: tuple[Token, ...] = ()  # if it gave log-probabilities
    is_streamed: bool = False
    has_reasoning: bool = False  # which the server has taken out of the text
    is_chat: bool = False

    def joined(self, tokens: Sequence[Token]) -> str:
        """Their texts. A chat's reply may drop the white space that parts it from the template."""
        text = "".join(token.text for token in tokens)
        return text.lstrip() if self.is_chat and not self.text[:1].isspace() else text

    @property
    def tokens_of_the_text(self) -> tuple[Token, ...]:
        """Without the end token, which some servers list."""
        lists_it = self.finish != "length" and self.joined(self.tokens[:-1]) == self.text
        return self.tokens[:-1] if lists_it else self.tokens
