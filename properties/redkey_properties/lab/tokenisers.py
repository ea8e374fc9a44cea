"""Two ways to cut the same text into tokens."""

from collections.abc import Iterable

import numpy as np

from redkey_impl.arrays import Ids
from redkey_properties.lab import grammar

_RESERVED = (" <pad>", " <eos>", " <bos>", " <sep>", " <mask>", " <s0>", " <s1>", " <s2>")
PAD, EOS, BOS, SEP, MASK, *SENTINELS = range(len(_RESERVED))
END = _RESERVED[EOS].strip()


class Tokeniser:
    """Cuts each word, with the space before it, into pieces of at most `longest` characters."""

    def __init__(self, longest: int) -> None:
        cuts = {
            word: [f" {word}"[at : at + longest] for at in range(0, len(word) + 1, longest)]
            for word in grammar.WORDS
        }
        self.pieces = [*_RESERVED, *sorted(set().union(*cuts.values()))]
        self._ids = {word: list(map(self.pieces.index, cut)) for word, cut in cuts.items()}

    def encode(self, text: str, *after: int) -> Ids:
        ids = [token for word in text.split() for token in self._ids[word]]
        return np.array([*ids, *after], np.int64)

    def words(self, ids: Iterable[int]) -> list[str]:
        return "".join(self.pieces[token] for token in ids).split()


TOKENISERS = {"words": Tokeniser(max(map(len, grammar.WORDS)) + 1), "pieces": Tokeniser(4)}
