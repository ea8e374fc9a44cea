"""Known mistakes of a tokenizer. Each is named only if it reproduces the ids."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.tokenizing.caller import Ids, Texts, TokenizerCaller, TokenizerPair
from redkey_properties.tokenizing.cases import special_words
from redkey_spec.evidence import Rows
from redkey_spec.texts import cleaned_up, shared_start, spelt

_AROUND = 5  # ids that are shown on each side of the first difference


@dataclass(frozen=True)
class Encoded:
    """What both made of a case."""

    pair: TokenizerPair
    function: str
    case: Texts
    ours: Any
    theirs: Any

    def by(self, tokenizer: TokenizerCaller | None, change: Callable[[str], str] = str) -> Any:
        with suppress(Stop):
            return tokenizer and tokenizer.answer(self.function, tuple(map(change, self.case)))
        return None


def _without_accents(text: str) -> str:
    parts = unicodedata.normalize("NFD", text)
    return "".join(c for c in parts if unicodedata.category(c) != "Mn")


def _either_way(name: str, does: str, change: Callable[[str], str]) -> Iterator[Cause]:
    yield Cause(
        f"text.{name}",
        f"it {does}, and the original does not",
        lambda e, _: e.by(e.pair.original, change) == e.ours,
    )
    yield Cause(
        f"text.{name}_lost",
        f"the original {does}, and it does not",
        lambda e, _: e.by(e.pair, change) == e.theirs,
    )


def _is_cut(e: Encoded, _: Any) -> bool:
    sides = (e.pair, e.pair.original, e.pair.original.reading("cut"))
    return any(side and side.limit in (len(e.ours), len(e.theirs)) for side in sides)


def _limits(e: Encoded) -> list[str]:
    theirs = e.pair.original.reading("cut") or e.pair.original
    if e.pair.limit == theirs.limit:
        return ["it cuts a long text at the original's length, but keeps another part of it"]
    ours, due = (f"at {x.limit:,} tokens" if x.limit else "nowhere" for x in (e.pair, theirs))
    return [f"it cuts a long text {ours}, and the original {due}"]


def _splits_a_special_word(e: Encoded, word: str) -> bool:
    sizes = sorted(len(side.inner(side.encode(word))) for side in (e.pair, e.pair.original))
    return sizes[0] == 1 < sizes[1]


def _one_more(ids: Ids, other: Ids) -> bool:
    return ids[1:] == other and ids[:1] == other[:1]


_CHANGES: dict[str, tuple[str, Callable[[str], str]]] = {
    "lowercase": ("lower-cases the text", str.lower),
    "strip": ("strips white space from the text's ends", str.strip),
    "prefix_space": ("puts a space before the text", " {}".format),
    "spaces": ("makes one space of any white space", lambda text: re.sub(r"\s+", " ", text)),
    "line_ends": ("reads \\r\\n and \\r as \\n", lambda text: re.sub(r"\r\n?", "\n", text)),
    "nfc": ("composes characters (NFC)", partial(unicodedata.normalize, "NFC")),
    "nfkc": ("replaces characters by plain ones (NFKC)", partial(unicodedata.normalize, "NFKC")),
    "accents": ("strips accents", _without_accents),
    "zero_byte": ("ends the text at a zero byte", lambda text: text.partition("\0")[0]),
}
OF_IDS = (
    Cause("text.limit", "{value}", _is_cut, _limits),
    Cause(
        "tokenizer.class",
        "it agrees with the original's own tokenizer.json, which transformers' class for that "
        "tokenizer overrules. Use the one that the model was trained with",
        lambda e, _: e.by(e.pair.original.reading("file")) == e.ours,
    ),
    Cause(
        "tokenizer.special_word",
        "only one of the two takes {value} for a special token where it is written out",
        _splits_a_special_word,
        lambda e: [word for word in special_words(e.pair) if word in "".join(e.case)],
    ),
    *(cause for name, change in _CHANGES.items() for cause in _either_way(name, *change)),
)
OF_A_PAIR = (
    Cause(
        "pair.reversed",
        "it takes the two texts in the other order",
        lambda e, _: e.pair.original.encode(*e.case[::-1]) == e.ours,
    ),
    Cause(
        "pair.joined",
        "it joins the two texts into one",
        lambda e, glue: e.pair.original.encode(glue.join(e.case)) == e.ours,
        lambda _: [" ", ""],
    ),
    OF_IDS[0],
)
OF_A_CHAT = (
    Cause(
        "chat.two_starts",
        "the template writes the start token, and the tokenizer then adds another",
        lambda e, _: _one_more(e.ours, e.theirs),
    ),
    Cause("chat.no_start", "the start token is missing", lambda e, _: e.ours == e.theirs[1:]),
    Cause(
        "chat.system_lost",
        "the system message is left out",
        lambda e, _: bool(e.case[0]) and e.pair.original.chat(("", *e.case[1:])) == e.ours,
    ),
    *_either_way("strip", "strips white space from the ends of messages", str.strip),
)


def explained(encoded: Encoded, causes: tuple[Cause, ...], failure: Finding) -> Finding:
    return diagnose(
        failure.plus(*side_by_side(encoded.pair, encoded.ours, encoded.theirs)), causes, encoded
    )


def side_by_side(pair: TokenizerPair, ours: Ids, theirs: Ids) -> list[Rows]:
    """Around their first difference, with the text of each token if either side can decode."""
    first = shared_start(ours, theirs)
    start, rows = max(first - _AROUND, 0), dict[str, list[Any]]()
    reader = next((side for side in (pair.original, pair) if side.subject.decode), None)
    for name, ids in ("its ids", ours), ("the original's", theirs):
        rows[name] = ids[start : first + _AROUND + 1]
        with suppress(Stop):
            if reader:
                rows[f"{name}, as text"] = [spelt(reader.decode([n])) for n in rows[name]]
    return [Rows(rows, (first - start,))] if ours != theirs else []


def _streams_each_alone(evidence: tuple[TokenizerCaller, Ids], _: Any) -> bool:
    tokenizer, ids = evidence
    return "".join(tokenizer.pieces(ids)) == "".join(tokenizer.decode([n]) for n in ids)


EACH_ALONE = Cause(
    "pieces.each_alone",
    "each token is decoded alone, though its text depends on its neighbours",
    _streams_each_alone,
)
OF_A_TEXT = (
    Cause(
        "decoded.cleaned",
        "only one of the two removes the space before punctuation (clean_up_tokenization_spaces)",
        lambda texts, _: len({*map(cleaned_up, texts)}) == 1,
    ),
    Cause(
        "decoded.stripped",
        "they differ only in white space at the ends",
        lambda texts, _: len({text.strip() for text in texts}) == 1,
    ),
)
