"""A byte-level BPE, as GPT-2's: any text has ids, and frequent neighbours become one token."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

SPECIAL = "<pad>", "<s>", "</s>", "<|turn|>"
PAD, START, END = range(3)

# No token spans two of these: a word with the space before it, a digit, signs, or white space.
WORDS = r" ?[^\W\d]+|\d| ?[^\w\s]+|\s+(?!\S)|\s+"
Merge = tuple[bytes, bytes]


def merged(parts: Sequence[bytes], merge: Merge) -> tuple[bytes, ...]:
    result: list[bytes] = []
    for part in parts:
        if result and (result[-1], part) == merge:
            result[-1] += part
        else:
            result.append(part)
    return tuple(result)


def single_bytes(word: str) -> tuple[bytes, ...]:
    return tuple(bytes([byte]) for byte in word.encode())


def learn_merges(texts: Iterable[str], count: int) -> tuple[Merge, ...]:
    """Again and again, the two neighbours that are most frequent."""
    words = Counter(single_bytes(word) for text in texts for word in re.findall(WORDS, text))
    merges: list[Merge] = []
    for _ in range(count):
        pairs = Counter[Merge]()
        for parts, times in words.items():
            for pair in pairwise(parts):
                pairs[pair] += times
        merges.append(best := max(pairs, key=pairs.__getitem__))
        words = Counter(
            {merged(parts, best) if best[0] in parts else parts: n for parts, n in words.items()}
        )
    return tuple(merges)


@dataclass(frozen=True)
class BytePairs:
    merges: Sequence[Merge]
    start: Sequence[int] = (START,)  # before each text
    end: Sequence[int] = (END,)  # after it, and after the second of a pair
    limit: int | None = None  # in ids; a longer text is cut
    words: str = WORDS

    @cached_property
    def tokens(self) -> list[bytes]:
        """By id."""
        special, single = map(str.encode, SPECIAL), (bytes([byte]) for byte in range(256))
        return [*special, *single, *(left + right for left, right in self.merges)]

    def encode(self, text: str, pair: str | None = None) -> list[int]:
        return self.with_segments(text, pair)[0]

    def with_segments(self, text: str, pair: str | None = None) -> tuple[list[int], list[int]]:
        parts = [self.plain(each) for each in (text, pair) if each is not None]
        marks = len(self.start) + len(parts) * len(self.end)
        while self.limit and marks + sum(map(len, parts)) > self.limit:
            max(parts, key=len).pop()
        first, *second = ([*part, *self.end] for part in parts)
        first, rest = [*self.start, *first], second[0] if second else []
        return first + rest, [0] * len(first) + [1] * len(rest)

    def plain(self, text: str) -> list[int]:
        """Without boundary tokens. A special token that is written out is taken as one."""
        ids: list[int] = []
        for part in re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text):
            words = () if part in SPECIAL else re.findall(self.words, part)
            ids += [SPECIAL.index(part)] if part in SPECIAL else []
            ids += (token for word in words for token in self.of_a_word(word))
        return ids

    def of_a_word(self, word: str) -> list[int]:
        """The merges are made in the order in which they were learnt."""
        if word not in self._known:
            parts = single_bytes(word)
            while possible := self._ranks.keys() & pairwise(parts):
                parts = merged(parts, min(possible, key=self._ranks.__getitem__))
            self._known[word] = [self._ids[part] for part in parts]
        return self._known[word]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.tokens[token] for token in ids).decode(errors="replace")

    def pieces(self, ids: Sequence[int]) -> Iterator[str]:
        """Part of a character is held back until the rest has come."""
        reader = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for count, token in enumerate(ids, 1):
            yield reader.decode(self.tokens[token], final=count == len(ids))

    def template(self, messages: Sequence[Mapping[str, str]]) -> str:
        turns = (f"<|turn|>{turn['role']}\n{turn['content']}</s>" for turn in messages)
        return f"<s>{''.join(turns)}<|turn|>assistant\n"

    def chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The template writes the start token, so none is added."""
        return self.plain(self.template(messages))

    @cached_property
    def _ranks(self) -> dict[Merge, int]:
        return {merge: rank for rank, merge in enumerate(self.merges)}

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def _known(self) -> dict[str, list[int]]:
        return {}
