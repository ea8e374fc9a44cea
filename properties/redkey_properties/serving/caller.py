"""A server as its properties see it: prompts of any length, replies, and the yardstick."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np

from redkey_properties.engine.cases import Caller, Index
from redkey_properties.engine.noise import Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.serving import noise
from redkey_properties.serving.noise import Yardstick, gaps_between
from redkey_properties.serving.rescoring import Original, Rescored
from redkey_properties.serving.visit import Endpoint, Visit
from redkey_properties.subjects.server import Server
from redkey_properties.tokenizing.caller import listed, messages
from redkey_spec.claims import server
from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Floats
from redkey_spec.relations import Relation, Same
from redkey_spec.replies import Chat, Reply, Request
from redkey_spec.texts import PARAGRAPHS, common_words

_FIRST_TOKENS = "AI1(#a-T"
_RECALLED = 100  # tokens, from which a prompt ends by asking for what it began with
_TEMPLATE = 48  # tokens that are left for a chat's frame


@dataclass(frozen=True)
class Case:
    length: int  # of the prompt, in tokens, roughly
    written: int = 12  # the most
    draw: int = 0
    is_chat: bool | None = None  # by default, as the server tells more
    text: str | Chat | None = None  # in place of a passage. A redraw puts a few words before it.


class ServerCaller(Caller[Server]):
    def __init__(self, trial: Trial[Server]) -> None:
        super().__init__(trial)
        self.visit = trial.cached(Visit)
        self.endpoints = self.visit.endpoints
        self.ask = self.visit.ask
        self.compared = 0  # tokens or replies, as the property counts them
        self.partings = np.zeros(2)  # of replies without numbers: how often, and in how many tokens

    @cached_property
    def original(self) -> Original:
        return self.trial.cached(Original)

    @cached_property
    def chats(self) -> bool:
        """Whether plain prompts go as chats: if there is no other way, or only so are numbers."""
        plain, chat = self.endpoints.get(False), self.endpoints.get(True)
        return not plain or self.frames_prompts or bool(chat and chat.top and not plain.top)

    @cached_property
    def frames_prompts(self) -> bool:
        """Ollama puts a completion's prompt into the chat template, so both have as many tokens."""
        plain, chat = self.endpoints.get(False), self.endpoints.get(True)
        return bool(plain and chat and plain.counts and plain.read == chat.read)

    def endpoint(self, is_chat: bool | None = None) -> Endpoint:
        return self.endpoints[self.chats if is_chat is None else is_chat]

    @property
    def has_numbers(self) -> bool:
        """Tokens whose texts are wrong can't be told apart."""
        return bool(self.endpoint().top) and not self.trial.has_failed(server.tokens)

    @property
    def limit(self) -> int | None:
        """Of the context, by the server's word and the original's."""
        original = self.subject.against
        limits = self.subject.max_length, original.max_length if original else None
        return min(filter(None, limits), default=None)

    def request(self, case: Case, **options: Any) -> Request:
        is_chat = self.chats if case.is_chat is None else case.is_chat
        prompt = self._prompt(case)
        prompt = ("", prompt) if is_chat and isinstance(prompt, str) else prompt
        top = 0 if self.trial.has_failed(server.tokens) else self.endpoint(is_chat).top
        return replace(Request(prompt, case.written, top), **options)

    def reply(self, request: Request) -> Reply:
        """Asked once for all claims."""
        replies = self.trial.cached(_replies)
        if request not in replies:
            replies[request] = self.ask(request)
        return replies[request]

    def rescored(self, case: Case) -> Rescored:
        request = self.request(case)
        return self.original.rescored(request.prompt, self.reply(request))

    def words(self, *key: int) -> Iterator[str]:
        """Real text without end, each word with the space before it."""
        rng = np.random.default_rng([self.trial.common_seed, *key])
        texts = [*PARAGRAPHS, *self.subject.texts.singly[: 4 * len(PARAGRAPHS)]]
        for turn in count():
            words = re.findall(r"\s*\S+", "\n\n" + texts[rng.integers(len(texts))])
            yield from words[0 if turn else rng.integers(len(words) // 2 + 1) :]

    def _prompt(self, case: Case) -> str | Chat:
        if isinstance(case.text, tuple):
            return (*case.text[:-1], self._marked(case.draw, case.text[-1]))
        if case.text is not None:
            return self._marked(case.draw, case.text)
        return self.passage(case)

    def passage(self, case: Case) -> str:
        is_chat = self.chats if case.is_chat is None else case.is_chat
        room = (self.limit or 2**31) - case.written - _TEMPLATE * is_chat - 8
        length = max(min(case.length, room), 1)
        words = list(islice(self.words(case.draw), length))
        # Most tokens hardly depend on what lies far back, so a long prompt asks for that.
        opening, closing = "", ""
        if length >= _RECALLED:
            opening = f"The password is: {common_words(8, case.draw % 97)}.\n"
            closing = "\n\nThe password is:"

        def text(count: int) -> str:
            return (opening + "".join(words[:count])).lstrip() + closing

        def tokens(count: int) -> int:
            if self.subject.against:
                return len(self.original.ids(text(count)))
            return round(len(text(count).split()) * self.endpoint(is_chat).tokens_a_word)

        return text(bisect_left(range(len(words)), length, lo=1, key=tokens))

    def _marked(self, draw: int, text: str) -> str:
        return f"{common_words(3, draw % 97)}. {text}" if draw else text

    @property
    def misreads_prompts(self) -> bool:
        return self.trial.has_failed(server.chat if self.chats else server.prompt)

    @property
    def follows_its_original(self) -> bool:
        """Whether any further reply can be held against that too."""
        trial = self.trial
        return server.numbers in trial.dependencies and trial.verdict(server.numbers).held

    @property
    def yardstick(self) -> Yardstick:
        return self.trial.cached(_yardstick, self.has_numbers)

    def noise(self, case: Any, relation: Relation) -> Noise:
        if isinstance(relation, Same) and relation.between == server.WITH_THE_ORIGINAL:
            return self.yardstick.noise
        return noise.of_a_black_box(self.subject.precision)

    def gap(self, one: Floats, other: Floats) -> Floats:
        return gaps_between(one, other)

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        return f"the list for token {at[0]} of the reply"

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        if not isinstance(case, Case):
            return ()
        if isinstance(prompt := self.request(case).prompt, str):
            return listed([prompt], ["prompt"])
        turns = messages(prompt)
        return listed([turn["content"] for turn in turns], [turn["role"] for turn in turns])


def usual_cases(caller: ServerCaller) -> list[Case]:
    return [Case(length, draw=length) for length in (6, 20, 40)]


def first_tokens(caller: ServerCaller) -> list[Rescored]:
    rows = (caller.rescored(Case(1, written=1, text=text)) for text in _FIRST_TOKENS)
    return [row for row in rows if row.written]


def _replies(trial: Trial[Server]) -> dict[Request, Reply]:
    return {}


def _yardstick(trial: Trial[Server], has_numbers: bool) -> Yardstick:
    caller, declared = ServerCaller(trial), trial.subject.precision
    rows = [caller.rescored(case) for case in usual_cases(caller)]
    firsts = first_tokens(caller) if has_numbers and not declared else []
    return Yardstick.of(caller.original, trial.subject, rows, firsts)
