"""A tokenizer is a function of its text, streams what it decodes, and gives its original's ids."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from redkey_properties.engine.cases import through
from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding, Stop, blaming_the_original, variant
from redkey_properties.engine.properties import given, one_case
from redkey_properties.engine.registry import declared, has_an_original, holds
from redkey_properties.engine.search import Search
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.text import Tokenizer
from redkey_properties.tokenizing import causes
from redkey_properties.tokenizing.caller import (
    PLAIN,
    ChatPair,
    Ids,
    Texts,
    TokenizerCaller,
    TokenizerPair,
)
from redkey_properties.tokenizing.cases import (
    around_the_limit,
    chats,
    odd_texts,
    own_texts,
    pairs_of_texts,
    plain_texts,
    special_words,
    the_vocabulary,
    tokenizer_cases,
)
from redkey_spec.claims import tokenizer
from redkey_spec.relations import Exact
from redkey_spec.texts import common_words, spelt

_A_CHAT = "", "Hi"
TWO_STARTS = Cause("text.two_starts", "the start token is added twice", None)


@holds(
    tokenizer.output,
    Tokenizer,
    if_held=lambda _, held: replace(held, message="Held on plain texts."),
)
@given(through(TokenizerCaller), examples=[one_case])
def output(caller: TokenizerCaller, case: None) -> Iterator[Exact]:
    """The caller holds all that comes back to this claim's rules."""
    for function in caller.subject.extras:
        caller.answer(function, _A_CHAT if function == "chat" else PLAIN[1:2])
    yield tokenizer.varies([caller.encode(text) for text in PLAIN])


def _first_answers(trial: Trial[Tokenizer]) -> dict[tuple[str, Texts], object]:
    caller = TokenizerCaller(trial)
    cases = {
        name: _A_CHAT if name == "chat" else ("in the Old house",) for name in trial.subject.extras
    }
    questions = [*cases.items(), ("encode", (common_words(40),))]
    return {question: caller.answer(*question) for question in questions}


@holds(tokenizer.no_trace, Tokenizer)
@given(tokenizer_cases(weight=0.2), examples=[plain_texts, odd_texts])
def no_trace(caller: TokenizerCaller, case: Texts) -> Iterator[Exact]:
    before = caller.trial.cached(_first_answers)
    if (ids := caller.unless_refused(*case)) is None:
        return
    calls: dict[str, Callable[[], object]] = {
        "encode": lambda: caller.encode(*case, *["a"] * caller.subject.takes_pairs),
        "decode": lambda: caller.decode(ids[:-2]),  # which may end within a character
        "pieces": lambda: caller.pieces(ids[:-2]),
        "chat": lambda: caller.chat(("Be brief.", *case)),
    }
    for function in caller.subject.extras:
        with suppress(Stop):  # what it raises is for its own claim to judge
            calls[function]()
    yield tokenizer.no_trace("encode", ids, caller.encode(*case), "one call on this text")
    for (function, asked), answer in before.items():
        yield tokenizer.no_trace(function, answer, caller.answer(function, asked), "this text")


def _of_the_stream(caller: TokenizerCaller, case: Texts, failure: Finding) -> Finding:
    return diagnose(failure, [causes.EACH_ALONE], (caller, caller.encode(*case)))


@holds(tokenizer.pieces, Tokenizer, needs=declared("pieces"), if_broken=_of_the_stream)
@given(tokenizer_cases(), examples=[plain_texts, odd_texts, own_texts])
def pieces(caller: TokenizerCaller, case: Texts) -> Iterator[Exact]:
    if (ids := caller.unless_refused(*case)) is not None:
        yield tokenizer.pieces(caller.pieces(ids), caller.decode(ids))


def _of_the_boundaries(pair: TokenizerPair, case: None, failure: Finding) -> Finding:
    ours, theirs = pair.encode(PLAIN[0]), pair.original.encode(PLAIN[0])
    failure = failure.plus(*causes.side_by_side(pair, ours, theirs))
    starts = pair.original.boundaries[0]
    return because(failure, TWO_STARTS) if starts and pair.boundaries[0] == 2 * starts else failure


@holds(
    tokenizer.boundaries,
    Tokenizer,
    needs=has_an_original,
    if_broken=_of_the_boundaries,
    if_held=lambda pair, held: replace(
        held, message="They are {} and {}.".format(*pair.boundaries)
    ),
)
@given(through(TokenizerPair), examples=[one_case])
def boundaries(pair: TokenizerPair, case: None) -> Iterator[Exact]:
    with blaming_the_original():
        theirs = pair.original.boundaries
    yield from tokenizer.boundaries(pair.boundaries, theirs)


def _of_other_ids(
    known: tuple[Cause, ...], pair: TokenizerPair, case: Texts, failure: Finding
) -> Finding:
    ours, theirs = (encoding.ids for encoding in pair.encodings(*case))
    return causes.explained(causes.Encoded(pair, "encode", case, ours, theirs), known, failure)


def _say_what_is_refused(pair: TokenizerPair, held: Finding) -> Finding:
    taken = (w for w in special_words(pair) if pair.original.unless_refused(w) is not None)
    if word := next((word for word in taken if pair.unless_refused(word) is None), None):
        said = f"It refuses a special token that is written out, such as {spelt(word)}"
        return replace(held, coverage=f"{said}, so such texts were not compared.")
    return held


@holds(
    tokenizer.ids,
    Tokenizer,
    needs=has_an_original,
    if_broken=partial(_of_other_ids, causes.OF_IDS),
    if_held=_say_what_is_refused,
)
@given(
    tokenizer_cases(through=TokenizerPair, weight=2),
    examples=[plain_texts, odd_texts, own_texts, around_the_limit, the_vocabulary],
)
def ids(pair: TokenizerPair, case: Texts) -> Iterator[Exact]:
    if both := pair.encodings(*case):
        yield tokenizer.ids(both[0].ids, both[1].ids, pair.original.unknown)


def _both_take_pairs(subject: Tokenizer) -> str:
    if not subject.against or not subject.takes_pairs:
        return has_an_original(subject) or "Let `encode` take a second text, as `pair=None`."
    return "" if subject.against.takes_pairs else "The original takes no pairs."


@holds(
    tokenizer.pairs,
    Tokenizer,
    needs=_both_take_pairs,
    if_broken=partial(_of_other_ids, causes.OF_A_PAIR),
)
@given(tokenizer_cases(through=TokenizerPair, counts=[2], weight=0.3), examples=[pairs_of_texts])
def pairs(pair: TokenizerPair, case: Texts) -> Iterator[Exact]:
    """transformers takes an empty second text for none, and tokenizers for a text."""
    if case[1] and (both := pair.encodings(*case)):
        ours, theirs = both
        yield tokenizer.pairs(ours.ids, theirs.ids, pair.original.unknown)
        if ours.segments and theirs.segments and ours.ids == theirs.ids:
            yield tokenizer.segments(ours.segments, theirs.segments)


def _both_have(function: str, subject: Tokenizer) -> str:
    if reason := has_an_original(subject) or declared(function)(subject):
        return reason
    return "" if getattr(subject.against, function) else f"The original has no `{function}`."


def _chats_of(original: TokenizerCaller, pair: TokenizerPair, case: Texts) -> Iterator[Exact]:
    try:
        theirs = original.chat(case)
    except Stop:  # not every template has a system message
        with blaming_the_original():  # if it refuses a plain chat too, nothing is compared
            original.chat(("", PLAIN[0]))
        return
    if (ours := pair.unless_refused(*case, function="chat")) is not None:
        yield tokenizer.chats(ours, theirs, pair.original.unknown)


_CHATS = tokenizer_cases(through=ChatPair, counts=[2, 4], weight=0.3)


@given(_CHATS, examples=[chats])
def chats_for_training(pair: TokenizerPair, case: Texts) -> Iterator[Exact]:
    yield from _chats_of(pair.original.reading("unopened") or pair.original, pair, case)


def _of_another_chat(pair: TokenizerPair, case: Texts, failure: Finding) -> Finding:
    if (other := Search(chats_for_training, pair.trial).run()).verdict.held:
        return variant("no_reply_opened", other.message)
    encoded = causes.Encoded(pair, "chat", case, pair.chat(case), pair.original.chat(case))
    return causes.explained(encoded, causes.OF_A_CHAT, failure)


@holds(tokenizer.chats, Tokenizer, needs=partial(_both_have, "chat"), if_broken=_of_another_chat)
@given(_CHATS, examples=[chats])
def chats_for_a_reply(pair: TokenizerPair, case: Texts) -> Iterator[Exact]:
    with blaming_the_original():
        pair.original.chat(_A_CHAT)
    yield from _chats_of(pair.original, pair, case)


def _ordinary_ids(pair: TokenizerPair, case: Texts) -> Ids:
    """The original's for this text, without those that either side may leave out of a text."""
    return [
        n for n in pair.original.inner(pair.original.encode(*case)) if n not in pair.special_ids
    ]


def _of_another_text(pair: TokenizerPair, case: Texts, failure: Finding) -> Finding:
    ids = _ordinary_ids(pair, case)
    return diagnose(failure, causes.OF_A_TEXT, (pair.decode(ids), pair.original.decode(ids)))


@holds(
    tokenizer.decoded, Tokenizer, needs=partial(_both_have, "decode"), if_broken=_of_another_text
)
@given(
    tokenizer_cases(through=TokenizerPair),
    examples=[plain_texts, odd_texts, own_texts, the_vocabulary],
)
def decoded(pair: TokenizerPair, case: Texts) -> Iterator[Exact]:
    try:
        theirs = pair.original.decode(ids := _ordinary_ids(pair, case))
    except Stop:
        with blaming_the_original():  # if it refuses a plain text too, nothing is compared
            pair.original.decode(_ordinary_ids(pair, PLAIN[:1]))
        return
    yield tokenizer.decoded(pair.decode(ids), theirs)


def _unless_left_out(pair: TokenizerPair, case: Texts, failure: Finding) -> Finding:
    ids = pair.original.encode(*case)
    ordinary = [n for n in ids if n not in pair.special_ids]
    if any(side.decode(ids) == side.decode(ordinary) for side in (pair, pair.original)):
        return variant("special_tokens", failure.message)
    return failure


def with_special_tokens(pair: TokenizerPair) -> list[Texts]:
    return [("the old",), *((f"the {word} old",) for word in special_words(pair))]


@holds(
    tokenizer.decoded,
    Tokenizer,
    if_broken=_unless_left_out,
    if_held=lambda _, held: replace(held, message=""),
)
@given(through(TokenizerPair), examples=[with_special_tokens])
def decoded_with_special_tokens(pair: TokenizerPair, case: Texts) -> Iterator[Exact]:
    try:
        theirs = pair.original.decode(ids := pair.original.encode(*case))
    except Stop:
        return
    yield tokenizer.decoded(pair.decode(ids), theirs)
