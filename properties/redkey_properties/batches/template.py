"""How a chat template marks a reply, read off conversations that differ in one turn."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from redkey_properties.batches.tokenizer import ANSWERS, QUESTIONS, Tokenizer, messages
from redkey_spec.claims.chat import ends_of
from redkey_spec.texts import shared_start

_QUESTION, _ANSWER = QUESTIONS[0], ANSWERS[0]
_ID = "call12345"  # Mistral's templates want nine characters
_FUNCTION = {"id": _ID, "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [_FUNCTION]}
_OUTPUT = {"role": "tool", "name": "add", "tool_call_id": _ID, "content": "3"}


class Reply(NamedTuple):
    """How one is marked."""

    opening: list[int]
    closings: list[list[int]]
    # What a prompt may hold after the opening, such as "<think>\n". It need not be scored.
    preambles: Sequence[str] = ()
    after_tools: Sequence[int] = ()  # these end a tool's output, and open a reply in its place


def reply_of(tokenizer: Tokenizer) -> Reply | None:
    """None if there is no template, or it does not show it."""
    if not tokenizer.has_template:
        return None
    try:
        template = _Template(tokenizer)
        opening = template.opening()
        closings = template.closings(opening)
    except Exception:  # a template may raise whatever it likes
        return None
    if not opening or not closings:
        return None
    after_tools: list[int] = []
    with suppress(Exception):  # not every template has tools
        closings += template.call_closings(closings)
        after_tools = template.after_tools(opening)
    return Reply(opening, closings, template.preambles(opening), after_tools)


class _Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.decode = tokenizer, tokenizer.decode
        self.asked, self.whole = self.rendered(_QUESTION), self.rendered(_QUESTION, _ANSWER)
        self.prompts = [*self._generation_prompts(), *self._masked_prompts()]

    def rendered(self, *turns: str) -> list[int]:
        return self.tokenizer.encoded(messages(*turns))

    def _generation_prompts(self) -> list[list[int]]:
        """With thinking as the template has it, switched on, and switched off."""
        modes: list[dict[str, bool]] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
        asked = messages(_QUESTION)
        return [self.tokenizer.encoded(asked, add_generation_prompt=True, **mode) for mode in modes]

    def _masked_prompts(self) -> list[list[int]]:
        """All before an earlier reply and before a last one, if the template can mask them."""
        if "endgeneration" not in str(self.tokenizer.inner.chat_template):
            return []
        turns = messages(_QUESTION, _ANSWER, QUESTIONS[1], ANSWERS[1])
        options = {"return_dict": True, "return_assistant_tokens_mask": True}
        with suppress(Exception):  # it takes a fast tokenizer
            marked = self.tokenizer.inner.apply_chat_template(turns, **options)
            starts = np.flatnonzero(np.diff(marked["assistant_masks"], prepend=0) > 0)
            return [marked["input_ids"][:start] for start in starts]
        return []

    def opening(self) -> list[int]:
        """What every prompt for a reply shares with a last reply, and with an earlier one."""
        whole = self.whole
        begins = shared_start(whole, self.rendered(_QUESTION, ANSWERS[1]))
        start = self._shared(self.asked, begins)
        end = self._shared(self.prompts[0], begins)
        if end <= start:  # without a prompt for the reply, it opens with what closes the question
            after_question = _common_end(whole, self.rendered(QUESTIONS[1], _ANSWER))
            start, end = len(whole) - len(after_question), (end if end == start else begins)
        second_question = self.rendered(_QUESTION, _ANSWER, QUESTIONS[1])
        for other in [*self.prompts[1:], second_question]:
            shared = self._shared(other, begins)
            # A part of the opening may open a question too.
            if start < shared < end and not _holds(second_question[shared:], whole[start:shared]):
                end = shared
        return whole[start:end]

    def _shared(self, other: list[int], most: int) -> int:
        """In tokens. The last newlines of a prompt may be one token, and two before a word."""
        text, shared = self.decode(other), shared_start(other, self.whole)
        while shared < most and text.startswith(self.decode(self.whole[: shared + 1])):
            shared += 1
        return shared

    def closings(self, opening: list[int]) -> list[list[int]]:
        """What ends both a last reply and an earlier one; or else what ends each."""
        last = _common_end(*(self.rendered(_QUESTION, each) for each in ANSWERS))
        earlier = _common_end(*(self.rendered(_QUESTION, each, QUESTIONS[1]) for each in ANSWERS))
        both = _common_start(last, earlier)
        if self.decode(last).endswith(self.decode(opening)):  # it always asks for a further reply
            both = both[:1]
        found = [both] if both or not last else [last, earlier[:1]]
        return [ids for ids in map(self._stripped, found) if ids]

    def call_closings(self, closings: list[list[int]]) -> list[list[int]]:
        """The mark that ends a tool call, if none of the closings does."""
        called = self.tokenizer.encoded([*messages(_QUESTION), _CALL])
        call = self._stripped(called[shared_start(called, self.whole) :])
        closed = any(_holds(call, closing) for closing in closings)
        return [call[-1:]] if not closed and call[-1] in self.tokenizer.added_ids else []

    def after_tools(self, opening: list[int]) -> list[int]:
        """The mark that ends a tool's output, if the next reply has no opening."""
        used = [*messages(_QUESTION), _CALL, _OUTPUT]
        replies = ({"role": "assistant", "content": each} for each in ANSWERS)
        before = _common_start(*(self.tokenizer.encoded([*used, each]) for each in replies))
        opens = self.decode(before).count(self.decode(opening)) > 1
        return [before[-1]] if not opens and before[-1] in self.tokenizer.added_ids else []

    def preambles(self, opening: list[int]) -> list[str]:
        tails = {self.decode(ids).rpartition(self.decode(opening))[2] for ids in self.prompts}
        said = (*QUESTIONS, _ANSWER)
        return sorted(tail for tail in tails if tail and not any(text in tail for text in said))

    def _stripped(self, ids: list[int]) -> list[int]:
        while ids and not self.decode(ids[-1:]).strip():
            ids = ids[:-1]
        return ids


def _holds(text: list[int], ids: list[int]) -> bool:
    return bool(ends_of(ids, np.array(text, np.int64)).any())


def _common_start(one: list[int], other: list[int]) -> list[int]:
    return one[: shared_start(one, other)]


def _common_end(one: list[int], other: list[int]) -> list[int]:
    return _common_start(one[::-1], other[::-1])[::-1]
