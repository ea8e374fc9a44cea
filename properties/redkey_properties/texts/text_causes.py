"""Known mistakes between a text and its ids, as a text model's answers show them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.noise import FLOAT32
from redkey_properties.texts.answer_causes import (
    OF_AN_ANSWER,
    OF_FIXED_PADDING,
    Answers,
    Both,
    apart,
    with_another,
)
from redkey_properties.texts.caller import Batch, TextCaller
from redkey_properties.texts.cases import characters
from redkey_properties.texts.pair import TextPair
from redkey_spec.claims.text import Item, parts
from redkey_spec.inputs import Floats
from redkey_spec.texts import PARAGRAPHS, common_words

_LONG = 200  # characters: a departure that needs so many may be one of length
_PAST_A_LIMIT = 600  # words
_ROUNDINGS = 2  # by which two answers may differ though a coarser model gives both the same
# Those of E5, Nomic, BGE and EmbeddingGemma.
_PROMPTS = (
    *("query: ", "passage: ", "search_query: ", "search_document: "),
    "Represent this sentence for searching relevant passages: ",
    *("task: search result | query: ", "title: none | text: "),
)


@dataclass(frozen=True)
class TextAnswers(Answers):
    pair: TextPair
    batch: Batch

    @classmethod
    def to(cls, pair: TextPair, batch: Batch) -> "TextAnswers":
        pipeline = pair.original.subject.pipeline

        def mistaken(**changes: Any) -> Floats | None:
            return replace(pipeline, **changes).predict(batch) if pipeline else None

        ours, theirs = pair.alone(batch), pair.original.alone(batch)
        return cls(ours, theirs, pair.tolerance.bound, mistaken, pair, batch)

    @cached_property
    def pipelines(self) -> list[Any]:
        return [x.subject.pipeline for x in (self.pair, self.pair.original) if x.subject.pipeline]

    def prompts(self) -> list[str]:
        known = (prompt for each in self.pipelines for prompt in (each.prompt, *each.prompts))
        return list(filter(None, dict.fromkeys([*known, *_PROMPTS])))

    def templates(self) -> list[Callable[[Sequence[str]], str]]:
        return [each.chat for each in self.pipelines if each.chat] or [_chat_ml]


def _chat_ml(turns: Sequence[str]) -> str:
    said = zip(("user", "assistant"), turns, strict=False)
    return "".join(f"<|im_start|>{role}\n{words}<|im_end|>\n" for role, words in said)


def _either_way(
    name: str, does: str, change: Callable[[Item, Any], Item], values: Any = lambda _: [None]
) -> Iterator[Cause]:
    """The one that lacks the step gives the other's answers, if its texts are changed for it."""

    def by_us(answers: TextAnswers, value: Any) -> Both:
        changed = [change(item, value) for item in answers.batch]
        return answers.ours, answers.pair.original.alone(changed)

    def by_them(answers: TextAnswers, value: Any) -> Both:
        return answers.pair.alone([change(item, value) for item in answers.batch]), answers.theirs

    yield Cause(name, f"it {does}, and the original does not", by_us, values)
    yield Cause(f"{name}_lost", f"the original {does}, and it does not", by_them, values)


def _each(change: Callable[[str], str]) -> Callable[[Item, Any], Item]:
    return lambda item, _: (
        change(item) if isinstance(item, str) else (change(item[0]), change(item[1]))
    )


def _prompted(item: Item, prompt: str) -> Item:
    return prompt + item if isinstance(item, str) else (prompt + item[0], item[1])


def _as_a_chat(item: Item, template: Callable[[Sequence[str]], str]) -> Item:
    return template(parts(item))


def _of_pairs(answers: TextAnswers) -> list[None]:
    return [None] * answers.pair.subject.pairs


def _with_texts(change: Callable[[Item], Item]) -> Callable[[TextAnswers, Any], Both]:
    def body(answers: TextAnswers, _: Any) -> Both:
        return answers.ours, answers.pair.original.alone([change(x) for x in answers.batch])

    return body


MISTAKES = (
    *OF_AN_ANSWER,
    *_either_way("text.lowercase", "lower-cases the text", _each(str.lower)),
    *_either_way("text.strip", "strips white space from the text's ends", _each(str.strip)),
    *_either_way("text.prompt", "puts {value!r} before the text", _prompted, TextAnswers.prompts),
    *_either_way("text.chat", "applies a chat template", _as_a_chat, TextAnswers.templates),
    Cause(
        "text.prompt",
        "it puts {value!r} before the text, in place of the original's prompt",
        with_another("prompt"),
        lambda answers: answers.prompts() if any(p.prompt for p in answers.pipelines) else (),
    ),
    Cause(
        "text.no_special_tokens",
        "it leaves out the special tokens around the text, such as [CLS] and [SEP]",
        with_another("special_tokens"),
        lambda _: [False],
    ),
    Cause(
        "pair.reversed",
        "it takes the two texts of a pair in the other order",
        _with_texts(lambda pair: (pair[1], pair[0])),
        _of_pairs,
    ),
    Cause(
        "pair.joined",
        "it joins the two texts of a pair into one",
        _with_texts(" ".join),
        _of_pairs,
    ),
)
LIMIT = Cause("text.limit", "{value}", None)


class _Cut(NamedTuple):
    """What a model reads of a long text."""

    kept: str
    side: str  # that is cut off; empty if it reads all

    def said(self, model: TextCaller, pipelines: list[Any]) -> str:
        if not self.side:
            return "reads them whole"
        count, unit = len(self.kept.split()), "words"
        if pipeline := model.subject.pipeline or next(iter(pipelines), None):
            text, second, *_ = *parts(model.item(self.kept)), None
            tokens = len(pipeline.encode(text, second, True)[0])
            # The other's tokenizer can count only up to its own limit.
            if model.subject.pipeline or tokens != pipeline.max_length:
                count, unit = tokens, "tokens"
        return f"keeps their {'first' if self.side == 'right' else 'last'} {count:,} {unit}"


def _cut_by(model: TextCaller, words: str) -> _Cut:
    def is_enough(part: str) -> bool:
        both = model.alone([model.item(words), model.item(part)])
        return bool(model.gap(*both) <= FLOAT32.floor)

    def end(side: str, count: int) -> str:
        return words[:count] if side == "right" else words[len(words) - count :]

    for side in "right", "left":
        with suppress(Stop):  # it may refuse so long a text
            if is_enough(end(side, len(words) * 7 // 8)):
                count = bisect_left(range(len(words)), True, key=lambda n: is_enough(end(side, n)))
                return _Cut(end(side, count), side)
    return _Cut(words, "")


def beyond_the_cuts(pair: TextPair) -> Iterator[tuple[float, float, float]]:
    """How far the one that cuts, and the other, are moved by what is cut; and what rounding may."""
    words = common_words(_PAST_A_LIMIT)
    short = pair.gap(pair.original.first, pair.first)  # these no limit reaches
    rounding = max(float(short.max()), FLOAT32.floor)
    for model, other in (pair, pair.original), (pair.original, pair):
        if not (cut := _cut_by(model, words)).side:
            continue
        size = len(cut.kept) + len("house ")  # so that no word is split
        changed = [
            f"{words[:size]} {more}" if cut.side == "right" else f"{more} {words[-size:]}"
            for more in PARAGRAPHS[:4]
        ]
        with suppress(Stop):  # one that does not cut may refuse so long a text
            both = [side.alone([*map(pair.item, changed)]) for side in (model, other)]
            moves = [pair.gap(answers, np.roll(answers, 1, axis=0)) for answers in both]
            yield float(moves[0].max()), float(np.median(moves[1])), _ROUNDINGS * rounding


def of_a_limit(pair: TextPair, case: Batch | None, failure: Finding) -> Finding:
    """The one that reads less gives what the other makes of just that part."""
    answers = TextAnswers.to(pair, pair.usual[:1])
    words = common_words(max(characters(case or ()) // 3, _PAST_A_LIMIT))
    cuts = [(model, _cut_by(model, words)) for model in (pair, pair.original)]
    whole = [pair.item(words)]
    try:
        before = pair.gap(pair.original.alone(whole), pair.alone(whole))[0]
    except Stop:
        return failure
    for (model, cut), (other, _) in (cuts, cuts[::-1]):
        after = pair.gap(model.alone(whole), other.alone([pair.item(cut.kept)]))[0]
        if cut.side and after <= min(answers.bound, before / 2):
            ours, theirs = (part.said(side, answers.pipelines) for side, part in cuts)
            return because(failure, LIMIT, f"of long texts, it {ours}, and the original {theirs}")
    return failure


def _fills_a_limit(pair: TextPair, item: Item) -> bool:
    """Whether either leaves unread what is added to it. A short text may have many tokens."""
    longer = _each(lambda text: f"{text} and more" if text == max(parts(item), key=len) else text)
    with suppress(Stop):
        both = (model.alone([item, longer(item, None)]) for model in (pair, pair.original))
        return any(pair.gap(*answers) <= FLOAT32.floor for answers in both)
    return False


def of_a_departure(pair: TextPair, case: Batch, failure: Finding) -> Finding:
    failure = failure.plus(note=str(pair.quality) if pair.is_lossy else "")
    is_long = characters(case) > _LONG or _fills_a_limit(pair, case[0])
    answers = TextAnswers.to(pair, (*case[:1], *pair.usual[: 1 if is_long else 2]))
    if is_long and (named := of_a_limit(pair, case, failure)).causes:
        return named
    named = diagnose(failure, (*MISTAKES, *OF_FIXED_PADDING), answers, answers.fit)
    usual = apart(*(model.alone(pair.usual) for model in (pair, pair.original)))
    if not named.causes and usual.max() > (FLOAT32.floor if pair.is_lossy else answers.bound):
        # A mistake may leave nothing of the smallest text for the original to read.
        plain = TextAnswers.to(pair, pair.usual[:3])
        named = diagnose(failure, MISTAKES, plain, plain.fit)
    if named.causes or pair.is_lossy:
        return named
    if usual.max() <= answers.bound:
        return failure.plus(note="Ordinary texts agree, so check the tokenizer with `Tokenizer`.")
    advice = "If it computes in half precision or is quantised, declare `precision=`."
    return failure.plus(note=advice * bool(np.median(usual) < 0.3))


def likeliest_mistake(pair: TextPair) -> tuple[float, float, Cause, Any]:
    """The typical gap from the original, and from the mistaken one that is nearest."""
    answers = TextAnswers.to(pair, pair.usual[:4])
    guesses = [(cause, value) for cause in MISTAKES for value in cause.values(answers)]
    gaps = [float(answers.left_by(*guess).mean()) for guess in guesses]
    # A factor is fitted, so it would always seem a little nearer.
    gaps = [
        np.inf if c.id == "outputs.factor" else g for g, (c, _) in zip(gaps, guesses, strict=True)
    ]
    gap = float(apart(answers.ours, answers.theirs).mean())
    return gap, min(gaps), *guesses[int(np.argmin(gaps))]


def _is_another_rows(evidence: tuple[TextCaller, Batch], _: Any) -> bool:
    model, batch = evidence
    alone = model.alone(batch)
    nearest = (model.gap(alone, answer + 0 * alone).min() for answer in model.run(batch))
    return bool(max(nearest) <= model.tolerance.bound)


def _follows_the_padding(evidence: tuple[TextCaller, Batch], _: Any) -> bool:
    """A longer neighbour moves an answer, whatever that says, and a copy of itself does not."""
    model = evidence[0]
    short, bound = model.item("the man"), model.tolerance.bound
    # The same words, and the same first one, make as many tokens.
    neighbours = short, model.item("the" + " a" * 20 + " old"), model.item("the old" + " a" * 20)
    with suppress(Stop):
        same, one, other = (model.run([short, neighbour])[:1] for neighbour in neighbours)
        moved, unmoved = model.gap(same, one), model.gap(model.alone([short]), same)
        return bool(max(unmoved, model.gap(one, other)) <= bound < moved)
    return False


OF_A_BATCH = (
    Cause("batch.order", "answers come back in another order than their texts", _is_another_rows),
    Cause("pooling.padding", "the padding is pooled, or the model reads it", _follows_the_padding),
)
