"""Which batches of texts a text model gets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases
from redkey_properties.engine.findings import Finding, passed
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.own_texts import spread
from redkey_properties.subjects.text import TextModel
from redkey_properties.texts import strings
from redkey_properties.texts.caller import Batch, TextCaller
from redkey_spec.claims.text import Item, parts
from redkey_spec.texts import ODD, PARAGRAPHS, SPECIAL_WORDS, common_words

_OWN = 16, 128, 4096  # of the user's texts, by profile
_LONG = (150, 600), (150, 300, 600, 2200), (150, 300, 600, 2200, 9000)  # words, by profile
_SHRINKING = 20_000, 60_000, 10**6  # characters that the search for a smaller failure may try
_CALL = 150  # characters that cost as much as a call does


def characters(batch: Sequence[Item]) -> int:
    return sum(len("".join(item)) for item in batch)


class TextCases(Cases[Batch]):
    def __init__(
        self,
        trial: Trial[TextModel],
        through: Callable[[Trial[TextModel]], TextCaller] = TextCaller,
        fewest: int = 1,
    ) -> None:
        self.trial, self.caller, self.fewest = trial, through(trial), fewest
        self._left = trial.effort(*_SHRINKING)

    def strategy(self) -> st.SearchStrategy[Batch]:
        words = strings.texts(SPECIAL_WORDS)
        items: st.SearchStrategy[Item] = (
            st.tuples(words, words) if self.trial.subject.pairs else words
        )
        return st.lists(items, min_size=self.fewest, max_size=5).map(tuple)

    def allows(self, case: Batch) -> bool:
        return len(case) >= self.fewest

    def affords(self, case: Batch) -> bool:
        self._left -= _CALL + min(characters(case), 3000)  # a long text is most often cut
        return self._left > 0

    def smaller(self, case: Batch) -> Iterator[Batch]:
        half = len(case) // 2
        yield from (
            case[:half],
            case[half:],
            case[::2],
            case[1::2],
            (case[0], case[-1])[: half * 2],
        )
        yield from (case[:row] + case[row + 1 :] for row in range(len(case)))
        for row, item in enumerate(case):
            others = (
                strings.shorter(item) if isinstance(item, str) else strings.with_one_shorter(item)
            )
            yield from ((*case[:row], other, *case[row + 1 :]) for other in others)

    def summary(self, tried: Sequence[Batch], drawn: int) -> Finding:
        items = {item for batch in tried for item in batch}
        words = max(len(" ".join(parts(item)).split()) for item in items)
        held = passed(
            f"Held on {len(items):,} texts of up to {words:,} words, in batches of up to "
            f"{max(map(len, tried))}. Hypothesis drew {drawn} of the batches."
        )
        own = {*own_items(self.caller)}
        if own & items and not own <= items and self.fewest == 1:
            return replace(
                held, coverage=f"{len(own & items):,} of your {len(own):,} texts were tried."
            )
        return held


def text_cases(**options: Any) -> Callable[[Trial[TextModel]], TextCases]:
    """For `given`. The options are those of `TextCases`."""
    return partial(TextCases, **options)


def own_items(model: TextCaller) -> list[Item]:
    own = model.subject.texts
    if not model.subject.pairs:
        return list(own.singly)
    return [model.item(item) if isinstance(item, str) else item for item in own]


def own_sample(model: TextCaller) -> list[Item]:
    """From the shortest to the longest, which is always among them."""
    by_length = sorted(dict.fromkeys(own_items(model)), key=lambda item: -characters([item]))
    return spread(by_length, model.trial.effort(*_OWN))[::-1]


def in_batches(items: Sequence[Item], size: int) -> list[Batch]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]


def usual_texts(model: TextCaller) -> list[Batch]:
    return [model.usual[:1], model.usual]


def empty_texts(model: TextCaller) -> list[Batch]:
    empty = [("", ""), *(model.item("", turn) for turn in (0, 3))] if model.subject.pairs else [""]
    return [*((item,) for item in empty), (model.item(" "),), (model.usual[0], empty[0])]


def odd_texts(model: TextCaller) -> list[Batch]:
    """Texts of a kind share a batch, and have little padding."""
    kinds = [*ODD.values(), SPECIAL_WORDS]
    kinds = (
        [(" ".join(kind),) for kind in kinds] if model.trial.effort(True, False, False) else kinds
    )
    return [tuple(model.item(words, turn) for turn, words in enumerate(kind)) for kind in kinds]


def paragraphs(model: TextCaller) -> list[Batch]:
    return in_batches([model.item(words, turn) for turn, words in enumerate(PARAGRAPHS)], 6)


def long_texts(model: TextCaller) -> list[Batch]:
    """Past each usual limit, and past the model's own if that is known."""
    pipelines = (each.pipeline for each in (model.subject, model.subject.against) if each)
    limits = [each.max_length + 50 for each in pipelines if each and each.max_length]
    usual = model.trial.effort(*_LONG)
    counts = sorted({*usual, *(limit for limit in limits if limit <= 4 * usual[-1])})
    long = [model.item(common_words(count)) for count in counts]
    if model.subject.pairs:  # the longer of the two is usually cut first
        long += [(common_words(600), "yes"), (common_words(400), common_words(300, 7))]
    return [(item,) for item in long]


def own_texts(model: TextCaller) -> list[Batch]:
    return in_batches(own_sample(model), 8)


def mixed_batches(model: TextCaller) -> list[Batch]:
    """Sorting by length must be undone, and a large batch may be split."""
    short, middle = model.item("Yes."), model.usual[1]
    long = [model.item(common_words(count)) for count in (40, 600)]
    many = [model.item(common_words(1 + row * 5 % 7, row), row) for row in range(67)]
    return [
        *((short, middle), (middle, short), (middle, long[0], short), (short, middle, short)),
        *(model.usual, model.usual[::-1], (short, long[1]), tuple(many)),
        (model.item(""), middle, short),
    ]
