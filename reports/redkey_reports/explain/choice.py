"""Which word of a sentence is hidden, and which span is removed.

Users give positions, which count from 1 as in a textbook. Places count from 0.
"""

import re
from dataclasses import dataclass
from numbers import Integral

from redkey_reports.wording import count
from redkey_spec.contracts import MARKERS, Tokens
from redkey_spec.errors import UsageError

Selector = str | int | tuple[int, int]  # words; a position; the first and the last position

MOST_WORDS = 4096  # a grid grows with the square of the length, and has 17 million cells here
_SPAN_LENGTH = 2  # by default, as in `red key .`
_POSITIONS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


@dataclass(frozen=True)
class Choice:
    words: Tokens
    place: int  # of the hidden word
    span: range
    notes: list[str]  # on whatever could have been read in another way


def choose(sentence: str, hide: Selector | None, span: Selector | None) -> Choice:
    """Left out, the hidden word is the span's first, and the span starts at the hidden word."""
    words = _split(sentence)
    hides = [] if hide is None else _matches(words, hide)
    if any(len(match) > 1 for match in hides):
        raise UsageError(f"Only one word can be hidden, not {hide!r}. Give several as the span.")
    start = hides[0].start if hides else 0
    spans = [range(len(words))[start:][:_SPAN_LENGTH]] if span is None else _matches(words, span)
    places = [match.start for match in hides or spans]
    inside = ((place, each) for each in spans for place in places if place in each)
    place, removed = next(inside, (places[0], spans[0]))

    notes = [_ambiguity(words, hide, range(place, place + 1)), _ambiguity(words, span, removed)]
    notes += [
        f"The sentence's own {word} is an ordinary word. It only looks like the marker."
        for word in MARKERS
        if word in words
    ]
    if place not in removed:
        notes.append(
            f"The hidden word is outside the span, so T5 reads it and does not predict it. "
            f"Its evidence is shown for the span's first word, at position {removed.start + 1}."
        )
    return Choice(words, place, removed, list(dict.fromkeys(filter(None, notes))))


def _split(sentence: str) -> Tokens:
    if not isinstance(sentence, str):
        raise UsageError(f"The sentence must be a string, not {type(sentence).__name__}.")
    words = tuple(sentence.split())
    if not words:
        raise UsageError('The sentence is empty. Give at least one word, as in "blue door .".')
    if len(words) > MOST_WORDS:
        raise UsageError(f"The sentence has {len(words):,} words. The limit is {MOST_WORDS:,}.")
    return words


def _matches(words: Tokens, selector: Selector) -> list[range]:
    """Every run of places that the selector may mean. A number is a position, if it can be one."""
    positions = _positions(selector)
    if positions and 1 <= positions[0] <= positions[1] <= len(words):
        return [range(positions[0] - 1, positions[1])]
    if found := _occurrences(words, selector):
        return found
    if positions:
        raise UsageError(
            f"{selector!r} is not a position, or a first and a last one, in this sentence. "
            f"Positions count from 1, and it has {count(len(words), 'word')}."
        )
    raise UsageError(
        f"{selector!r} is not in the sentence. Words are split on spaces alone, so case and "
        "punctuation count. Give them as they stand, or a position, counting from 1."
    )


def _positions(selector: object) -> tuple[int, int] | None:
    """The first and the last position, or None for words."""
    match selector:
        case str():
            numbers = _POSITIONS.fullmatch(selector.strip())
            return (int(numbers[1]), int(numbers[2] or numbers[1])) if numbers else None
        case Integral() if not isinstance(selector, bool):
            return int(selector), int(selector)
        case (Integral() as first, Integral() as last):
            return int(first), int(last)
    raise UsageError(f"Give words, a position, or a first and a last position, not {selector!r}.")


def _occurrences(words: Tokens, selector: Selector | None) -> list[range]:
    wanted = tuple(selector.split()) if isinstance(selector, str) else ()
    runs = (range(start, start + len(wanted)) for start in range(len(words)))
    return [run for run in runs if wanted and words[run.start : run.stop] == wanted]


def _ambiguity(words: Tokens, selector: Selector | None, chosen: range) -> str:
    found = _occurrences(words, selector)
    if found and chosen not in found:
        return (
            f"{selector} is read as a position. "
            f"To choose the word {selector}, give its own position, {found[0].start + 1}."
        )
    if len(found) > 1:
        return (
            f'"{selector}" occurs {len(found):,} times, and the one at position '
            f"{chosen.start + 1} is used. Give a position to choose another."
        )
    return ""
