"""What a tokenizer tells of its batches: the special ids, and the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, pairwise
from os import PathLike, fspath
from typing import Any, Self

import numpy as np

from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Passage
from redkey_spec.inputs import Ids, Mask

_LONGEST_PIECE = 120  # characters of a passage that are scored alike
QUESTIONS, ANSWERS = ("Who wrote it", "1 plus 1"), ("Nobody knows", "2")  # unlike at both ends


@dataclass(frozen=True)
class Tokenizer:
    """One of transformers', or anything else that has `decode`."""

    inner: Any

    @classmethod
    def of(cls, given: Any) -> Self:
        if not isinstance(given, str | PathLike):
            return cls(given)
        loader = import_optional("transformers", "hf").AutoTokenizer
        try:
            return cls(loader.from_pretrained(fspath(given), trust_remote_code=False))
        except Exception as error:  # each format and the hub raise their own
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(f"Can't load the tokenizer {fspath(given)}: {cause}") from error

    def special(self, role: str) -> int | None:
        token = getattr(self.inner, f"{role}_token_id", None)
        return token if isinstance(token, int) else None

    @property
    def special_ids(self) -> list[int]:
        return list(getattr(self.inner, "all_special_ids", ()))

    @cached_property
    def added_ids(self) -> list[int]:
        """The special ones too."""
        return [*self.special_ids, *getattr(self.inner, "added_tokens_decoder", ())]

    @property
    def size(self) -> int | None:
        return len(self.inner) if hasattr(self.inner, "__len__") else None

    def decode(self, ids: Ids | Sequence[int]) -> str:
        return str(self.inner.decode(np.asarray(ids).tolist(), skip_special_tokens=False))

    def start_token(self, of_chats: bool) -> int | None:
        """Many have one that they never add."""
        if (bos := self.special("bos")) is None:
            return None
        ids = self._exchange if of_chats else self.inner.encode(QUESTIONS[0])
        return bos if ids[:1] == [bos] and bos not in ids[1:] else None  # or it opens each turn

    @cached_property
    def chat_tokens(self) -> list[int]:
        """The added tokens of the chat template that no plain text has."""
        added = set(self.added_ids) & set(self._exchange)
        marks = added - {self.special("eos"), self.start_token(of_chats=True)}
        return [token for token in marks if self.decode([token]).strip()]

    @cached_property
    def _exchange(self) -> list[int]:
        try:
            return self.encoded(messages(QUESTIONS[0], ANSWERS[0])) if self.has_template else []
        except Exception:  # a template may raise whatever it likes
            return []

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.inner, "chat_template", None))

    def encoded(self, messages: list[dict[str, Any]], **options: bool) -> list[int]:
        options = {"add_generation_prompt": False} | options
        text = self.inner.apply_chat_template(messages, tokenize=False, **options)
        return list(self.inner.encode(text, add_special_tokens=False))

    def passage(self, ids: Ids, scored: Mask, name: str) -> Passage:
        """A token's text depends on its neighbours, so each piece is cut from the whole."""
        cuts = [0, *(np.flatnonzero(np.diff(scored)) + 1).tolist(), len(ids)]
        text, ends = self.decode(ids), [len(self.decode(ids[:cut])) for cut in cuts]
        pieces = [_shortened(text[start:end]) for start, end in pairwise(ends)]
        return Passage(pieces, scored[cuts[:-1]].tolist(), name)


def messages(*turns: str) -> list[dict[str, Any]]:
    roles = cycle(("user", "assistant"))
    return [{"role": next(roles), "content": text} for text in turns]


def _shortened(text: str) -> str:
    half = _LONGEST_PIECE // 2
    return text if len(text) <= _LONGEST_PIECE else f"{text[:half]}[…]{text[-half:]}"
