"""What a tokenizer tells of its batches: the special ids, how a reply is marked, and the text."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from os import PathLike, fspath
from typing import Any, Self

import numpy as np

from redkey_spec.errors import UsageError, import_optional
from redkey_spec.evidence import Passage
from redkey_spec.inputs import Ids, Mask

Reply = tuple[list[int], list[int]]  # the opening ids and the closing ones

_LONGEST_PIECE = 120  # characters of a passage that are scored alike
_QUESTIONS, _ANSWERS = ("Who wrote it", "1 plus 1"), ("Nobody knows", "2")  # unlike at both ends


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

    @property
    def size(self) -> int | None:
        return len(self.inner) if hasattr(self.inner, "__len__") else None

    def decode(self, ids: Ids | list[int]) -> str:
        return str(self.inner.decode(np.asarray(ids).tolist(), skip_special_tokens=False))

    def start_token(self, of_chats: bool) -> int | None:
        """Many have one that they never add."""
        if (bos := self.special("bos")) is None:
            return None
        ids = self._exchange if of_chats else self.inner.encode(_QUESTIONS[0])
        return bos if ids[:1] == [bos] and bos not in ids[1:] else None  # or it opens each turn

    @cached_property
    def chat_tokens(self) -> list[int]:
        """The added tokens of the chat template that no plain text has."""
        added = set(getattr(self.inner, "added_tokens_decoder", ())) & set(self._exchange)
        marks = added - {self.special("eos"), self.start_token(of_chats=True)}
        return [token for token in marks if self.decode([token]).strip()]

    @cached_property
    def _exchange(self) -> list[int]:
        try:
            return self._rendered(_QUESTIONS[0], _ANSWERS[0]) if self.has_template else []
        except Exception:  # a template may raise whatever it likes
            return []

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.inner, "chat_template", None))

    @cached_property
    def reply(self) -> Reply | None:
        """Read off conversations that differ in one turn. None if the template does not show it."""
        if not self.has_template:
            return None
        question, answer = _QUESTIONS[0], _ANSWERS[0]
        try:
            whole = self._rendered(question, answer)
            asked, prompted = self._rendered(question), self._rendered(question, prompt=True)
            other_answer = self._rendered(question, _ANSWERS[1])
            other_question = self._rendered(_QUESTIONS[1], answer)
            longer = [self._rendered(question, each, _QUESTIONS[1]) for each in _ANSWERS]
        except Exception:  # a template may raise whatever it likes
            return None
        begins = len(_common_start(whole, other_answer))
        # The prompt's last newlines may be one token, and two before a word.
        prompt, prompt_ends = self.decode(prompted), len(_common_start(prompted, whole))
        while prompt_ends < begins and prompt.startswith(self.decode(whole[: prompt_ends + 1])):
            prompt_ends += 1
        opening = whole[len(_common_start(asked, whole)) : prompt_ends]
        # Without a prompt for the reply, it opens with whatever closes the question.
        opening = opening or whole[len(whole) - len(_common_end(whole, other_question)) : begins]
        closing = _common_start(_common_end(whole, other_answer), _common_end(*longer))
        while closing and not self.decode(closing[-1:]).strip():
            closing.pop()
        return (opening, closing) if opening and closing else None

    def _rendered(self, *turns: str, prompt: bool = False) -> list[int]:
        roles = ("user", "assistant", "user")
        messages = [{"role": roles[turn], "content": text} for turn, text in enumerate(turns)]
        text = self.inner.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompt
        )
        return list(self.inner.encode(text, add_special_tokens=False))

    def passage(self, ids: Ids, scored: Mask, name: str) -> Passage:
        """A token's text depends on its neighbours, so each piece is cut from the whole."""
        cuts = [0, *(np.flatnonzero(np.diff(scored)) + 1).tolist(), len(ids)]
        text, ends = self.decode(ids), [len(self.decode(ids[:cut])) for cut in cuts]
        pieces = [_shortened(text[start:end]) for start, end in pairwise(ends)]
        return Passage(pieces, scored[cuts[:-1]].tolist(), name)


def _shortened(text: str) -> str:
    half = _LONGEST_PIECE // 2
    return text if len(text) <= _LONGEST_PIECE else f"{text[:half]}[…]{text[-half:]}"


def _common_start(one: list[int], other: list[int]) -> list[int]:
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [token for token, _ in alike]


def _common_end(one: list[int], other: list[int]) -> list[int]:
    return _common_start(one[::-1], other[::-1])[::-1]
