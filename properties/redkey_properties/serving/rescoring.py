"""What the original makes of a server's reply, in one pass over the prompt and that reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import takewhile

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import Stop, blaming_the_original
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.quality import log_softmax
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.outputs import in_place
from redkey_properties.original.emulation import Emulation, emulation_of
from redkey_properties.subjects.server import Server
from redkey_properties.subjects.text import Tokenizer
from redkey_properties.tokenizing.caller import TokenizerCaller
from redkey_spec.claims.server import NEAR_TIE
from redkey_spec.inputs import Floats, Ids, ModelInputs
from redkey_spec.replies import Chat, Reply

_SEPARATOR = "\n\U00013000\n"  # which no token holds
_LONGEST_TOKEN = 80  # characters
_KEPT = 16  # passes


@dataclass(frozen=True, eq=False)
class Rescored:
    """The N tokens of a reply that could be followed, after a prompt."""

    prompt: tuple[int, ...]
    written: tuple[int, ...]
    is_whole: bool  # whether they are all of its text
    logprobs: Floats  # [N+1,V], the original's, before each and after the last
    # If a character that is not ASCII comes next: the ids with which that may begin.
    next_ids: Sequence[int]
    # [N,K]: the tokens that the server lists at each, and their log-probabilities or NaN.
    listed: Ids = field(default_factory=lambda: np.zeros((0, 0), np.int64))
    values: Floats = field(default_factory=lambda: np.zeros((0, 0)))

    def at_the_listed(self, logprobs: Floats) -> Floats:
        """[N+1,V] -> [N,K]"""
        picked = np.take_along_axis(logprobs[: len(self.listed)], self.listed, axis=1)
        return np.where(np.isnan(self.values), np.nan, picked)

    @property
    def originals(self) -> Floats:
        return self.at_the_listed(self.logprobs)

    @property
    def behind(self) -> Floats:
        """[N]: how far each token is behind the original's best."""
        before = self.logprobs[:-1]
        return np.asarray(before.max(axis=1) - before[np.arange(len(before)), [*self.written]])

    @property
    def behind_with_the_next(self) -> Floats:
        """[N] or [N+1]. Garbage can't be followed, but its first token is at least so far off."""
        if not self.next_ids:
            return self.behind
        last = self.logprobs[-1]
        return np.append(self.behind, last.max() - last[self.next_ids].max())


class Original:
    """A server's original, with its tokenizer. Take it with `trial.cached`."""

    def __init__(self, trial: Trial[Server]) -> None:
        model = trial.subject.against
        assert model
        tokenizer = model.companion(Tokenizer)
        trial.subject.require(
            bool(tokenizer and tokenizer.decode), "its original has no tokenizer."
        )
        self.model, self.calls = model, ModelCalls(trial.for_subject(model))
        self.tokenizer = TokenizerCaller(trial.for_subject(tokenizer))
        self.logprobs = lru_cache(_KEPT)(self._logprobs)

    def ids(self, prompt: str | Chat) -> list[int]:
        return (
            self.tokenizer.encode(prompt)
            if isinstance(prompt, str)
            else self.tokenizer.chat(prompt)
        )

    def is_sure_of(self, prompt: str | Chat) -> bool:
        """Not if it refuses the prompt, or transformers overrules its tokenizer.json there."""
        texts = [prompt] if isinstance(prompt, str) else prompt
        with suppress(Stop):
            file = self.tokenizer.reading("file") or self.tokenizer
            alike = (file.inner(file.encode(t)) == self._plain(t) for t in texts)
            return bool(self.ids(prompt)) and all(alike)
        return False

    def rescored(self, prompt: str | Chat, reply: Reply) -> Rescored:
        with blaming_the_original():
            ids = tuple(self.ids(prompt))
            return (
                self._by_its_tokens(ids, reply) if reply.tokens else self._by_its_text(ids, reply)
            )

    @cached_property
    def emulation(self) -> Emulation | None:
        inputs = self.calls.inputs(self.calls.small_case(8))
        found = emulation_of(self.calls, self.calls, inputs, self.calls.run(inputs))
        return found if found and found.is_known else None

    @cached_property
    def pieces(self) -> list[str]:
        """The text of each id, in the middle of a text. One call decodes them all."""
        tokenizer, gap = self.tokenizer, self._plain(_SEPARATOR)
        size = min(tokenizer.subject.vocab_size or self.model.vocab_size, self.model.vocab_size)
        skipped = len(tokenizer.decode(gap))
        whole = tokenizer.decode([n for token in range(size) for n in (*gap, token)])
        pieces = whole[skipped:].split(tokenizer.decode(2 * gap)[skipped:])
        return pieces if len(pieces) == size else [tokenizer.decode([n]) for n in range(size)]

    @cached_property
    def id_of(self) -> dict[str, int]:
        """Where a byte has a token of its own too, that comes later."""
        return {piece: n for n, piece in enumerate(self.pieces) if piece and "\ufffd" not in piece}

    @cached_property
    def special_ids(self) -> list[int]:
        """A server may end at any of them, or leave it out of its text."""
        words = (self.id_of.get(word) for word in self.tokenizer.subject.special_words)
        marked = (n for n in words if n is not None and self.pieces[n].startswith(("<", "[")))
        return sorted({*self.model.reserved_ids, *marked})

    @cached_property
    def _odd_ids(self) -> list[int]:
        """All but those of visible ASCII text."""
        odd = (n for n, text in enumerate(self.pieces) if not (text.isascii() and text.strip()))
        return [*odd, *self.special_ids]

    def end_ids(self, is_chat: bool) -> list[int]:
        """Those at which a server must end: the end token, and what closes the model's turn."""
        ends = {self.model.eos_id}
        if is_chat:
            with suppress(Stop):
                chat = self.tokenizer.chat(("", "Hi", "the", "Why?"))
                after = takewhile(lambda n: self.pieces[n].strip() != "the", reversed(chat))
                ends.update([n for n in after if n in self.special_ids][-1:])
        return sorted(n for n in ends if n is not None)

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.inner(self.tokenizer.encode(text))

    def inputs(self, ids: tuple[int, ...]) -> ModelInputs:
        return self.calls.inputs(ModelCase(len(ids), tokens=(ids, ())))

    def _logprobs(self, ids: tuple[int, ...], last: int, precision: str = "") -> Floats:
        """[last,V], in a precision; by default in float32, however it is stored."""
        inputs = self.inputs(ids)
        if self.emulation and (precision or self.calls.precision.coarse):
            returned = self.emulation.returned(inputs, precision or "float32", None)
        else:
            returned = self.calls.returned(inputs)
        logits = in_place(returned, "forward", 1, len(ids))[0, -last:]
        return frameworks.to_numpy(log_softmax(frameworks.widened(logits)))

    def _by_its_tokens(self, prompt: tuple[int, ...], reply: Reply) -> Rescored:
        """llama.cpp merges a character's parts into one entry, which is not in its own list."""
        written, next_ids, tokens = list[int](), list[int](), reply.tokens_of_the_text
        for text, _, top in tokens:
            if text not in self.id_of or not (text.isascii() or text in top):
                next_ids = [] if text and text.isascii() else self._odd_ids
                break
            written.append(self.id_of[text])
        tops = [token.top for token in tokens[: len(written)]]
        shape = len(tops), max(map(len, tops), default=0)
        listed, values = np.zeros(shape, np.int64), np.full(shape, np.nan)
        for row, top in enumerate(tops):
            for column, text in enumerate(filter(self.id_of.__contains__, top)):
                listed[row, column], values[row, column] = self.id_of[text], top[text]
        shown = [t for t, n in zip(tokens, written, strict=False) if n not in self.special_ids]
        is_whole = reply.joined(shown) == reply.text
        logprobs = self.logprobs((*prompt, *written), len(written) + 1)
        return Rescored(prompt, tuple(written), is_whole, logprobs, next_ids, listed, values)

    def _by_its_text(self, prompt: tuple[int, ...], reply: Reply) -> Rescored:
        """A model need not split a text as the tokenizer would, so the original chooses.

        At each place it takes its best token among those that fit the text. That costs another
        pass if it is not the one that was guessed. It stops where several are about as good,
        unless all are too far behind for any of them to be right.
        """
        text = reply.text if reply.text.isascii() else _ascii_start(reply.text)
        rest, passes, written = text, 32 if self.calls.small else 4, list[int]()
        guess = self._split(rest)
        logprobs = self.logprobs((*prompt, *guess), len(guess) + 1)
        while rest and passes:
            # A text that is decoded alone loses the space that it begins with.
            fits = (self._starts(f" {rest}", 1) if not written else {}) | self._starts(rest)
            if not fits:
                break
            here = logprobs[len(written)]
            best = max(fits, key=here.__getitem__)
            # A special token may have been written, and left out of the text.
            rival = here[[n for n in (*fits, *self.special_ids) if n != best]].max(initial=-np.inf)
            if rival > here[best] - NEAR_TIE and max(rival, here[best]) > here.max() - NEAR_TIE:
                break
            written.append(best)
            rest = rest[fits[best] :]
            if guess[: len(written)] != written:
                guess, passes = [*written, *self._split(rest)], passes - 1
                logprobs = self.logprobs((*prompt, *guess), len(guess) + 1)
        is_whole = not rest and text == reply.text
        next_ids = [] if rest or is_whole else self._odd_ids
        return Rescored(prompt, tuple(written), is_whole, logprobs[: len(written) + 1], next_ids)

    def _starts(self, text: str, added: int = 0) -> dict[int, int]:
        """The tokens with which a text may begin, and how many of its characters each takes."""
        lengths = range(1 + added, min(len(text), _LONGEST_TOKEN) + 1)
        return {self.id_of[text[:n]]: n - added for n in lengths if text[:n] in self.id_of}

    def _split(self, text: str) -> list[int]:
        """The tokenizer's own split, after a character that joins none of its tokens."""
        ids = self._plain(f"{_SEPARATOR}.{text}" if text[:1].isalnum() else f"{_SEPARATOR}a{text}")
        tail: list[int] = []
        while ids and sum(len(self.pieces[n]) for n in tail) < len(text):
            tail.insert(0, ids.pop())
        return tail


def _ascii_start(text: str) -> str:
    """Any other character may take several tokens, of which the first may hold a space too."""
    return "".join(takewhile(str.isascii, text)).rstrip()
