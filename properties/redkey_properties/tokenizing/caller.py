"""A tokenizer as its properties see it, and what can be read off it by asking."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, cycle
from typing import Any

from redkey_properties import frameworks
from redkey_properties.engine.cases import Caller, Index
from redkey_properties.engine.findings import Stop, blaming_the_original
from redkey_properties.engine.judges import require
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.text import Encoding, Tokenizer
from redkey_spec.claims import tokenizer
from redkey_spec.evidence import Evidence, Text
from redkey_spec.relations import Relation
from redkey_spec.texts import SPECIAL_WORDS, common_words, shared_start, spelt

Texts = tuple[str, ...]  # one text, a pair, or a chat's system message and turns
Ids = list[int]

PLAIN = "the", "of a", "in 7"  # which share neither their first token nor their last
_RARE = "\U00013000", "\U00012000"  # a hieroglyph and a cuneiform sign
_VERY_LONG = 10_000  # words


class TokenizerCaller(Caller[Tokenizer]):
    def call(self, function: str, *given: Any) -> Any:
        try:
            return self.trial.call(function, *given)
        except Stop as stop:
            shown = [Text(f"text  {spelt(each)}") for each in given if isinstance(each, str)]
            raise Stop(stop.finding.plus(*shown)) from None

    def encoding(self, *texts: str) -> Encoding:
        returned = self.call("encode", *texts)
        if isinstance(returned, Encoding):
            return returned
        segments = _part(returned, "type_ids", "token_type_ids")
        return Encoding(
            _ids("encode", returned), None if segments is returned else _listed(segments)
        )

    def encode(self, *texts: str) -> Ids:
        return self.encoding(*texts).ids

    def may_refuse(self, *texts: str) -> bool:
        """Some refuse a special token that is written out, as tiktoken does, to be safe."""
        both = filter(None, (self.subject, self.subject.against))
        words = chain(SPECIAL_WORDS, *(each.special_words for each in both))
        return any(word in text for word in words for text in texts)

    def unless_refused(self, *texts: str, function: str = "encode") -> Any:
        try:
            return self.answer(function, texts)
        except Stop:
            if self.may_refuse(*texts):
                return None
            raise

    def decode(self, ids: Ids) -> str:
        require(tokenizer.is_text("decode", text := self.call("decode", list(ids))))
        return str(text)

    def pieces(self, ids: Ids) -> list[str]:
        """A stream may give None while it holds back part of a character."""
        returned = self.call("pieces", list(ids))
        pieces = (
            [each for each in returned if each is not None]
            if hasattr(returned, "__iter__")
            else [returned]
        )
        require(tokenizer.is_text("pieces", piece) for piece in pieces)
        return pieces

    def chat(self, turns: Texts) -> Ids:
        return _ids("chat", self.call("chat", messages(turns)))

    def answer(self, function: str, case: Texts) -> Any:
        """That of any function to a case: to its texts, or to their ids."""
        if function == "chat":
            return self.chat(case)
        return (
            self.encode(*case)
            if function == "encode"
            else getattr(self, function)(self.encode(*case))
        )

    @cached_property
    def boundaries(self) -> tuple[Ids, Ids]:
        """The ids with which every text begins, and ends. The empty text has those alone."""
        encoded = [self.encode(text) for text in PLAIN]
        first, backwards = encoded[0], [ids[::-1] for ids in encoded]
        start, end = first[: shared_start(*encoded)], first[len(first) - shared_start(*backwards) :]
        with suppress(Stop):  # a space that is put before each text is no boundary
            empty = self.encode("")
            start, end = ([n for n in ids if n in empty] for ids in (start, end))
        return list(start), list(end)

    @cached_property
    def unknown(self) -> int | None:
        """The token that it gives for any sign that it lacks."""
        with suppress(Stop):
            one, other = (self.inner(self.encode(sign)) for sign in _RARE)
            if one and one == other and one[-1] not in self.encode(" a"):
                return one[-1]
        return None

    @cached_property
    def limit(self) -> int | None:
        """The most ids that it gives, if it cuts a long text."""
        with suppress(Stop):
            lengths = {len(self.encode(common_words(_VERY_LONG + more))) for more in (0, 50)}
            return lengths.pop() if len(lengths) == 1 else None
        return None

    def inner(self, ids: Ids) -> Ids:
        start, end = self.boundaries
        return ids[len(start) : len(ids) - len(end)]

    def reading(self, name: str) -> "TokenizerCaller | None":
        other = self.subject.readings.get(name)
        return self.trial.for_subject(other).cached(TokenizerCaller) if other else None

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        return listed(case, ("text", "pair"))


class TokenizerPair(TokenizerCaller):
    """With its original beside it."""

    def __init__(self, trial: Trial[Tokenizer]) -> None:
        super().__init__(trial)
        assert self.subject.against
        self.original = trial.for_subject(self.subject.against).cached(TokenizerCaller)

    def encodings(self, *texts: str) -> tuple[Encoding, ...]:
        """Its own and the original's; none if that refuses the text, which is then no valid one.

        Where the original leaves cutting to its caller, ours may be whole or cut.
        """
        try:
            whole, cut = self.original.encoding(*texts), self.original.reading("cut")
        except Stop:
            with blaming_the_original():  # if it refuses plain texts too, nothing is compared
                self.original.encoding(*PLAIN[: len(texts)])
            return ()
        try:
            ours = self.encoding(*texts)
        except Stop:
            if self.may_refuse(*texts):
                return ()
            raise
        return ours, cut.encoding(*texts) if cut and len(ours.ids) < len(whole.ids) else whole

    @cached_property
    def special_ids(self) -> set[int]:
        """The original's, as far as they are known."""
        original = self.original
        written = (
            original.unless_refused(w) for w in (*SPECIAL_WORDS, *original.subject.special_words)
        )
        single = (ids for each in written if each and len(ids := original.inner(each)) == 1)
        unknown = [] if original.unknown is None else [original.unknown]
        return {*chain(*original.boundaries, *single, unknown)}


class ChatPair(TokenizerPair):
    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        turns = messages(case)
        return listed([turn["content"] for turn in turns], [turn["role"] for turn in turns])


def messages(turns: Texts) -> list[dict[str, str]]:
    """The first is the system's, and is left out if it is empty."""
    system, *others = turns
    said = [("system", system)] * bool(system) + list(zip(cycle(("user", "assistant")), others))
    return [{"role": role, "content": words} for role, words in said]


def listed(texts: Sequence[str] | None, names: Sequence[str]) -> list[Text]:
    width = max(map(len, names))
    lines = [
        f"{name:{width}}  {spelt(text)}" for name, text in zip(names, texts or (), strict=False)
    ]
    return [Text("\n".join(lines))] if lines else []


def _part(returned: Any, attribute: str, key: str) -> Any:
    """Of what tokenizers or transformers returns. Anything else is itself."""
    if isinstance(returned, Mapping):
        return returned.get(key, returned)
    return getattr(returned, attribute, returned)


def _listed(values: Any) -> Any:
    array = frameworks.as_numbers(values)
    return values if array is None else array.tolist()


def _ids(function: str, returned: Any) -> Ids:
    require(tokenizer.output(function, ids := _listed(_part(returned, "ids", "input_ids"))))
    return list(ids)
