"""Hypothesis strategies for a subject's valid inputs, to use in one's own claims.

Tokens are ordinary ids. A reserved id appears only as padding, or where the subject expects it at
the ends of a row. A strategy draws 1 to 4 `rows` unless told, each from `min_length` to
`max_length` tokens long. `max_length` is 64 unless told, and never above the subject's.
"""

from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
from hypothesis import strategies as st

from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.data import Denoiser, Masker, NextTokenBatcher, SpanCorrupter
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import EncoderDecoder
from redkey_spec.errors import UsageError
from redkey_spec.inputs import Ids, Mask

__all__ = ["PaddedBatch", "chunks", "ids", "padded_batches"]

_MOST_ROWS = 4
_USUAL_LENGTH = 64  # so that a real model answers within a second
_MOST_DRAWN = 64  # of a row's tokens are drawn and shrunk one by one; a seed gives the rest


@dataclass(frozen=True)
class PaddedBatch:
    ids: Ids  # [B,T]; for an encoder-decoder, the decoder's input
    keep: Mask  # [B,T], true for a real token
    source: Ids | None = None  # [B,S], only for an encoder-decoder
    source_keep: Mask | None = None  # [B,S]


def ids(
    subject: Subject, *, rows: int | None = None, min_length: int = 1, max_length: int | None = None
) -> st.SearchStrategy[Ids]:
    """Ids [B,T] without padding; [T] for a span corrupter or a denoiser, which takes one row."""
    return _ids(_Space(subject, rows, min_length, max_length))


def padded_batches(
    subject: Subject, *, rows: int | None = None, min_length: int = 1, max_length: int | None = None
) -> st.SearchStrategy[PaddedBatch]:
    """Rows padded on the subject's side; not at all, if it can't be told what is padding."""
    return _padded_batch(_Space(subject, rows, min_length, max_length))


def chunks(
    subject: Subject, *, rows: int | None = None, min_length: int = 1, max_length: int | None = None
) -> st.SearchStrategy[list[Ids]]:
    """`ids`, split along T into one or more chunks, to feed to `step` in turn."""
    return ids(subject, rows=rows, min_length=min_length, max_length=max_length).flatmap(_split)


class _Space:
    """The rows that a subject takes, within the limits that the claim sets."""

    def __init__(
        self, subject: Any, rows: int | None, min_length: int, max_length: int | None
    ) -> None:
        self.subject = subject = subject.model if isinstance(subject, Learner) else subject
        vocab_size = getattr(subject, "vocab_size", None)
        if not isinstance(subject, Subject) or not vocab_size:
            raise UsageError(f"Ids are drawn for a subject with a vocab_size, not {subject!r:.60}.")
        if rows is not None and rows < 1:
            raise UsageError(f"rows must be at least 1, not {rows}.")
        self.ordinary = np.delete(np.arange(vocab_size), _reserved(subject))
        self.opening, self.closing = _ends(subject)
        least = 2 if isinstance(subject, SpanCorrupter) else 1  # a token to hide, and one to keep
        layout = len(self.opening) + least + len(self.closing)
        self.in_pairs = isinstance(subject, Masker) and subject.only_pairs
        layout += 2 * self.in_pairs  # another token, and its SEP
        self.shortest = max(min_length, getattr(subject, "min_length", 1), layout)
        longest = max(_USUAL_LENGTH, self.shortest) if max_length is None else max_length
        self.longest = min(longest, getattr(subject, "max_length", longest))
        if self.shortest > self.longest:
            raise UsageError(f"No row has at least {self.shortest} and at most {self.longest} ids.")
        self.rows = (1, _MOST_ROWS) if rows is None else (rows, rows)  # the fewest and the most


@st.composite  # and not `map`, whose input Hypothesis would print for each observed example
def _ids(draw: st.DrawFn, space: _Space) -> Ids:
    if isinstance(space.subject, SpanCorrupter | Denoiser):
        return np.asarray(draw(_batch(space, (1, 1), ())).ids[0])
    return draw(_batch(space, space.rows, ())).ids


@st.composite
def _padded_batch(draw: st.DrawFn, space: _Space) -> PaddedBatch:
    subject, rows = space.subject, space.rows
    side = getattr(subject, "padding", "right")
    sides = ("right", "left") if side == "both" else (side,)
    if not isinstance(subject, EncoderDecoder):
        is_told = getattr(subject, "knows_padding", getattr(subject, "pad_id", None) is not None)
        return draw(_batch(space, rows, sides if is_told else ()))
    source = draw(_batch(space, rows, sides if subject.accepts("forward", "source_keep") else ()))
    rows = len(source.ids), len(source.ids)
    target = draw(_batch(space, rows, ("right",) if subject.accepts("forward", "keep") else ()))
    return PaddedBatch(target.ids, target.keep, source.ids, source.keep)


@st.composite
def _batch(
    draw: st.DrawFn, space: _Space, rows: tuple[int, int], sides: tuple[str, ...]
) -> PaddedBatch:
    """A list of rows, so that shrinking can delete any of them."""
    row = _row(space, draw(st.integers(space.shortest, space.longest)), sides)
    drawn = draw(st.lists(row, min_size=rows[0], max_size=rows[1]))
    tokens, keep = map(np.stack, zip(*drawn, strict=True))
    pad_id = getattr(space.subject, "pad_id", None)
    return PaddedBatch(tokens if pad_id is None else np.where(keep, tokens, pad_id), keep)


@st.composite
def _row(draw: st.DrawFn, space: _Space, length: int, sides: tuple[str, ...]) -> tuple[Ids, Mask]:
    choices, drawn = len(space.ordinary), min(length, _MOST_DRAWN)
    index = draw(st.lists(st.integers(0, choices - 1), min_size=drawn, max_size=drawn))
    if length > drawn:
        rng = np.random.default_rng(draw(st.integers(min_value=0)))
        index += rng.integers(choices, size=length - drawn).tolist()
    padding = draw(st.integers(0, length - space.shortest)) if sides else 0
    start = padding if padding and draw(st.sampled_from(sides)) == "left" else 0
    end, tokens, slots = start + length - padding, space.ordinary[index], np.arange(length)
    tokens[start : start + len(space.opening)] = space.opening
    tokens[end - len(space.closing) : end] = space.closing
    if space.in_pairs and isinstance(space.subject, Masker):
        tokens[draw(st.integers(start + len(space.opening) + 1, end - 3))] = space.subject.sep_id
    return tokens, (start <= slots) & (slots < end)


@st.composite
def _split(draw: st.DrawFn, tokens: Ids) -> list[Ids]:
    length = tokens.shape[-1]
    cuts = draw(st.sets(st.integers(1, length - 1))) if length > 1 else set()
    return [tokens[..., start:end] for start, end in pairwise([0, *sorted(cuts), length])]


def _ends(subject: Subject) -> tuple[list[int], list[int]]:
    """The reserved ids that open and close each of the subject's rows."""
    ends: tuple[list[int | None], list[int | None]] = [], []
    if isinstance(subject, Masker):
        ends = [subject.cls_id], [subject.sep_id]
    elif isinstance(subject, Denoiser):
        ends = [subject.bos_id], [subject.stop_id, subject.eos_id]
    elif isinstance(subject, NextTokenBatcher):
        ends = [subject.bos_id], [subject.eos_id]
    opening, closing = ([token for token in end if token is not None] for end in ends)
    return opening, closing


def _reserved(subject: Subject) -> list[int]:
    """As `reserved_ids`, which a loss and batches lack, since their vocabulary is optional."""
    names = [each.name for each in fields(subject)]
    tokens = [getattr(subject, name) for name in names if name.endswith("_id")]
    tokens += [token for name in names if name.endswith("_ids") for token in getattr(subject, name)]
    return [int(token) for token in tokens if token is not None]
