"""Texts for Hypothesis to draw, and smaller ones for a failure."""

import unicodedata
from collections.abc import Iterator, Sequence

from hypothesis import strategies as st

from redkey_spec.texts import ODD, PARAGRAPHS, common_words

ODD_TEXTS = [text for texts in ODD.values() for text in texts]
_MOST_PARTS = 64  # into which a text is cut, to drop one


def texts(special_words: Sequence[str]) -> st.SearchStrategy[str]:
    words = sorted({*" ".join(PARAGRAPHS[:4]).split(), *special_words})
    parts = st.one_of(
        st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1, max_size=6),
        st.text(" \n\t\r", min_size=1, max_size=5),
        st.sampled_from(words),
        st.sampled_from(ODD_TEXTS),
        st.text("0123456789", min_size=1, max_size=7),
        st.characters(max_codepoint=0xD7FF, exclude_categories=["Cn"]).filter(_is_settled),
    )
    return st.lists(parts, max_size=8).map("".join)


def _is_settled(character: str) -> bool:
    """Two sound tokenizers may know different releases of Unicode."""
    old, category = unicodedata.ucd_3_2_0, unicodedata.category(character)
    return all(old.category(c) != "Cn" for c in character.swapcase()) and (
        old.category(character) == category
    )


def shorter(text: str) -> Iterator[str]:
    """Without ever smaller stretches, and then with plainer characters."""
    if text and common_words(len(text) // 2).startswith(text) and len(text) > _MOST_PARTS:
        # A length is at fault, so any stretch would do as well as the last.
        words = text.split(" ")
        counts = (len(words) - (len(words) >> halving) for halving in range(1, 20))
        yield from (" ".join(words[:count]) for count in counts if count < len(words))
        return
    size = len(text)
    while size and size * _MOST_PARTS >= len(text):
        yield from (text[:at] + text[at + size :] for at in reversed(range(0, len(text), size)))
        size //= 2
    for at, character in enumerate(text if len(text) <= _MOST_PARTS else ""):
        if character != "a":
            yield f"{text[:at]}a{text[at + 1 :]}"


def with_one_shorter(case: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for at, text in enumerate(case):
        yield from ((*case[:at], other, *case[at + 1 :]) for other in shorter(text))
