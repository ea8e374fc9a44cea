"""From a text to its ids, and back. A model is only as right as the ids that it is given."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from redkey_spec.claim import claim
from redkey_spec.errors import brief
from redkey_spec.relations import Exact
from redkey_spec.texts import shared_start, spelt

Ids = Sequence[int]
_ITSELF = "The original itself"


@claim("tokenizer.output", source="BERT, section 3 (WordPiece); GPT-2, section 2.2")
def output(function: str, returned: Any) -> Exact:
    """A text becomes a list of ids, which depends on the text, and ids become text."""
    are_ids = isinstance(returned, list) and all(type(n) is int and n >= 0 for n in returned)
    return Exact(are_ids, f"`{function}` should return a list of ids, not {brief(returned)}")


@output.clause
def is_text(function: str, returned: Any) -> Exact:
    return Exact(isinstance(returned, str), f"`{function}` gave {brief(returned)}, not text")


@output.clause
def varies(encoded: Sequence[Ids]) -> Exact:
    return Exact(any(ids != encoded[0] for ids in encoded), "Every text gets the same ids")


@claim(
    "tokenizer.no_trace",
    source="BERT's tokenization.py (a function of its text alone)",
    rests_on=["tokenizer.output"],
)
def no_trace(function: str, before: Any, after: Any, since: str) -> Exact:
    """A call leaves no trace in the next."""
    return Exact(before == after, f"`{function}` gives another answer after {since}")


@claim(
    "tokenizer.pieces",
    source="GPT-2, section 2.2 (a token may be part of a character)",
    rests_on=["tokenizer.no_trace"],
)
def pieces(streamed: Sequence[str], decoded: str) -> Exact:
    """The pieces that are streamed join up to the decoded text."""
    ours, theirs = where_they_part("".join(streamed), decoded)
    return Exact(ours == theirs, f"The pieces join up to {ours}, and `decode` gives {theirs}")


@claim("tokenizer.boundaries", source="BERT, section 3", rests_on=["tokenizer.no_trace"])
def boundaries(ours: tuple[Ids, Ids], theirs: tuple[Ids, Ids]) -> Iterator[Exact]:
    """Every text begins and ends with the original's boundary tokens, such as [CLS] and [SEP]."""
    for verb, found, due in zip(("begins", "ends"), ours, theirs, strict=True):
        said = [f"the ids {list(ids)}" if ids else "no added token" for ids in (found, due)]
        yield Exact(
            found == due, f"Every text {verb} with {said[0]}; the original's with {said[1]}"
        )


@claim("tokenizer.ids", source=_ITSELF, rests_on=["tokenizer.boundaries"])
def ids(ours: Ids, theirs: Ids, unknown: int | None) -> Exact:
    """A text has the original's ids, but for what the original can only call unknown."""
    shared = shared_start(ours, theirs)
    counts = f"There are {len(ours):,} ids, and the original has {len(theirs):,}"
    place = f"They part at id {shared:,} (from 0)"
    return Exact(match(ours, theirs, unknown), place if len(ours) == len(theirs) else counts)


@claim("tokenizer.pairs", source="BERT, section 3", rests_on=["tokenizer.ids"])
def pairs(ours: Ids, theirs: Ids, unknown: int | None) -> Exact:
    """A pair of texts has the original's ids and segments."""
    return ids(ours, theirs, unknown)


@pairs.clause
def segments(ours: Ids, theirs: Ids) -> Exact:
    runs = [[(kind, len([*run])) for kind, run in groupby(each)] for each in (ours, theirs)]
    said = [", ".join(f"{length} of {kind}" for kind, length in each) for each in runs]
    return Exact(ours == theirs, f"The segments are {said[0]}; the original's are {said[1]}")


@claim(
    "tokenizer.chats",
    source="The original's chat template",
    rests_on=["tokenizer.ids"],
    variants={"no_reply_opened": "The ids end with the last message, as they do for training."},
)
def chats(ours: Ids, theirs: Ids, unknown: int | None) -> Exact:
    """A chat has the original's ids: its system message, its turns, and one start token."""
    return ids(ours, theirs, unknown)


@claim(
    "tokenizer.decoded",
    source=_ITSELF,
    rests_on=["tokenizer.no_trace"],
    variants={"special_tokens": "One of the two leaves special tokens out of the text."},
)
def decoded(ours: str, theirs: str) -> Exact:
    """The original's ids are decoded to the original's text."""
    found, due = where_they_part(ours, theirs)
    return Exact(ours == theirs, f"`decode` gives {found}, and the original's {due}")


def match(ours: Ids, theirs: Ids, unknown: int | None) -> bool:
    """Any ids may stand where the original has its `unknown` token."""
    if ours == theirs or unknown not in theirs:
        return ours == theirs
    first, *middle, last = re.split(f"(?:<{unknown}>)+", "".join(f"<{n}>" for n in theirs))
    rest = "".join(f"<{n}>" for n in ours)
    holds, rest = rest.startswith(first), rest[len(first) :]
    for part in middle:
        _, found, rest = rest.partition(part)
        holds &= bool(found)
    return holds and rest.endswith(last)


def where_they_part(one: str, other: str) -> tuple[str, str]:
    """Both spelt out, from a little before their first difference."""
    start = max(shared_start(one, other) - 20, 0)
    ours, theirs = ("..." * bool(start) + spelt(text[start:][:60]) for text in (one, other))
    return ours, theirs
