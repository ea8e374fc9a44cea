"""Which texts, pairs and chats a tokenizer gets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding, Stop, passed
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.text import Tokenizer
from redkey_properties.texts import strings
from redkey_properties.tokenizing.caller import PLAIN, Texts, TokenizerCaller, TokenizerPair
from redkey_spec.texts import PARAGRAPHS, QUESTIONS, SPECIAL_WORDS, common_words

_MOST_SPECIAL = 64  # words; some vocabularies reserve thousands
_AT_ONCE = 200  # tokens of the vocabulary, in one text
_VOCABULARY = 2_000, 60_000, 10**6  # the most that are tried, by profile


class TokenizerCases(Cases[Texts]):
    shrinks = 1000

    def __init__(
        self,
        trial: Trial[Tokenizer],
        through: Callable[[Trial[Tokenizer]], TokenizerCaller] = TokenizerCaller,
        counts: Sequence[int] = (1,),  # of the texts in a case
        weight: float = 1,
    ) -> None:
        self.trial, self.caller, self.counts, self.weight = trial, through(trial), counts, weight

    def strategy(self) -> st.SearchStrategy[Texts]:
        text = strings.texts(special_words(self.caller))
        return st.one_of([st.tuples(*[text] * count) for count in self.counts])

    def draws(self) -> int:
        return round(self.weight * self.trial.effort(20, 100, 5000))

    def smaller(self, case: Texts) -> Iterator[Texts]:
        yield from (case[:count] for count in self.counts if count < len(case))
        yield from strings.with_one_shorter(case)

    def summary(self, tried: Sequence[Texts], drawn: int) -> Finding:
        longest = max(len("".join(case)) for case in tried)
        what = {1: "texts", 2: "pairs"}.get(max(self.counts), "chats")
        return passed(
            f"Held on {len(tried):,} {what} of up to {longest:,} characters. "
            f"Hypothesis drew {drawn:,} of them."
        )


def tokenizer_cases(**options: Any) -> Callable[[Trial[Tokenizer]], TokenizerCases]:
    """For `given`. The options are those of `TokenizerCases`."""
    return partial(TokenizerCases, **options)


def special_words(caller: TokenizerCaller) -> list[str]:
    both = (each for each in (caller.subject, caller.subject.against) if each)
    own = [word for each in both for word in each.special_words]
    return list(dict.fromkeys([*SPECIAL_WORDS, *own[:_MOST_SPECIAL], *own[-_MOST_SPECIAL:]]))


def plain_texts(caller: TokenizerCaller) -> list[Texts]:
    return [(text,) for text in (*PLAIN, *QUESTIONS, *PARAGRAPHS)]


def odd_texts(caller: TokenizerCaller) -> list[Texts]:
    written_out = (
        form.format(w) for w in special_words(caller) for form in ("{}", "a {} b", "a{}b")
    )
    return [(text,) for text in ("", *strings.ODD_TEXTS, *written_out)]


def own_texts(caller: TokenizerCaller) -> list[Texts]:
    return [(text,) for text in caller.subject.texts.singly]


def around_the_limit(pair: TokenizerPair) -> list[Texts]:
    """Of either side. A word is about a token, and one text is past any usual limit."""
    sides = filter(None, (pair, pair.original, pair.original.reading("cut")))
    limits = sorted({side.limit for side in sides if side.limit})
    counts = [limit + step for limit in limits for step in (-4, -3, -2, -1, 0, 1)]
    return [(common_words(count),) for count in (*counts, 600, 10_000) if count > 0]


def the_vocabulary(pair: TokenizerPair) -> Iterator[Texts]:
    """One lost token or merge shows only in a text that has it."""
    original = pair.original
    if not original.subject.decode:
        return
    seen = (token for text in PARAGRAPHS for token in original.encode(text))
    size, most = original.subject.vocab_size or max(seen) + 1, pair.trial.effort(*_VOCABULARY)
    gap = original.inner(original.encode("\n"))[-1:] or original.inner(original.encode("the"))
    step = min(_AT_ONCE, (pair.limit or 8 * _AT_ONCE) // 8 + 1)  # so that no text is cut
    ids = range(size) if size <= most else [*range(most // 2), *range(size - most // 2, size)]
    # Either side may refuse a whole text for one special token.
    ids = [n for n in ids if n not in pair.special_ids]
    for start in range(0, len(ids), step):
        with suppress(Stop):  # a vocabulary may have holes
            yield (original.decode([n for id in ids[start : start + step] for n in (*gap, id)]),)


def pairs_of_texts(pair: TokenizerPair) -> list[Texts]:
    own = [item for item in pair.subject.texts if not isinstance(item, str)]
    long = [text for (text,) in around_the_limit(pair)[-3:-1]]
    uneven = [each for text in long for each in ((text, "a"), ("a", text), (text, text))]
    odd = zip(strings.ODD_TEXTS, strings.ODD_TEXTS[1:], strict=False)
    return [("a", "b"), *zip(QUESTIONS, PARAGRAPHS, strict=False), ("", "a"), *odd, *uneven, *own]


def chats(caller: TokenizerCaller) -> list[Texts]:
    """Each ends with the user's turn."""
    plain: list[Texts] = [("", "Hi"), ("Be brief.", "Hi"), ("", "Hi", "Hello", "Why?")]
    long = ("Be brief.", *PARAGRAPHS[:5])
    words = ("", " Hi ", "\nHi\n", *strings.ODD_TEXTS[::5], *caller.subject.texts.singly[:64])
    return [*plain, long, *(chat for w in words for chat in (("", w), (w, "a", w, "b")))]
