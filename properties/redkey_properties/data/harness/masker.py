"""Batches for a masker, and what it made of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.batches.batch import Batch, after
from redkey_properties.batches.records import Record, with_unscored
from redkey_properties.data.harness.collator import (
    Collator,
    DataCase,
    Exchange,
    advice_on_error,
    in_arrays,
)
from redkey_properties.engine.cases import towards_one
from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.judges import require
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Masker
from redkey_spec.claims import mlm
from redkey_spec.inputs import Ids, Mask

_OUTERMOST_SHARE = 0.02  # of a text, which is enough for those ids to have rates of their own
_LATER_PIECES = 0.4  # of the tokens, where words have several
_FEWEST_SELECTED = 12  # in a row, for two rows with one mask to be copies and no coincidence


class MaskShape(NamedTuple):
    rows: int
    length: int
    padding: str = "none"  # or "right", "left", "both"
    pairs: bool = False  # whether a SEP divides each row
    pieces: bool = False  # whether words have several tokens
    bare: bool = False  # whether the arguments that have a default are withheld


@dataclass(frozen=True)
class Unmasked:
    """All arrays are [B,T]."""

    shape: MaskShape
    ids: Ids
    real: Mask
    ordinary: Mask
    word_starts: Mask
    segments: Ids

    @property
    def words(self) -> Ids:
        return np.where(self.ordinary, self.word_starts.cumsum(axis=1) - 1, -1)


@dataclass(frozen=True, eq=False)
class MaskedBatch(Batch):
    given: Unmasked

    @cached_property
    def text(self) -> Ids:
        return self.given.ids

    @cached_property
    def real(self) -> Mask:
        return self.given.real

    @cached_property
    def ordinary(self) -> Mask:
        return self.given.ordinary

    @cached_property
    def drawn(self) -> Mask:
        return self.selected & self.given.word_starts

    def row_name(self, row: int) -> str:
        return f"row {row}"

    def rows(self, row: int, of_targets: bool) -> dict[str, Ids]:
        words = {"words": self.given.words[row]} if self.given.shape.pieces else {}
        return {"ids": self.text[row]} | super().rows(row, of_targets) | words

    def only(self, rows: list[int]) -> "MaskedBatch":
        arrays = {each.name: getattr(self.given, each.name)[rows] for each in fields(Unmasked)[1:]}
        record = Record.of(self.inputs[rows], self.labels[rows])
        return MaskedBatch(record, self.facts, replace(self.given, **arrays))


class MaskerCaller(Collator[Masker]):
    OBJECTIVE = "mlm"

    @cached_property
    def _layouts(self) -> list[tuple[str, bool, bool, bool]]:
        """All that a shape can vary besides its size, the plainest first."""
        subject, named = self.subject, self.subject.extras["mask"]
        sides = ["right", "left", "both"] if subject.padding == "both" else [subject.padding]
        paths = [(False, False)]
        if "words" in named:
            paths.append((True, False))
        if not all(named.values()):
            paths.append((False, True))
        return [
            (padding, pairs, pieces, bare)
            for pieces, bare in paths
            for pairs in (False, True)
            for padding in ("none", *sides)
        ]

    def planned_shapes(self) -> list[MaskShape]:
        trial, lengths, layouts = self.trial, self.lengths, self._layouts
        edges = lengths.edges()
        sizes = [(rows, n) for n in edges for rows in (1, 2, n) if rows * n <= max(n, 65 * 65)]
        # Many short rows, for their own rates; then long ones, which are cheaper by the token.
        calls = trial.effort(60, 240, 800) * len({layout[2:] for layout in layouts})
        sizes += [(min(4096 // n + 1, 300), n) for n in lengths.spread(40)]
        sizes += [(min(5000 // n + 1, 500), n) for n in lengths.spread(calls, shortest=48)]
        return [
            MaskShape(rows, n, *layouts[int(trial.rng.integers(len(layouts)))]) for rows, n in sizes
        ]

    def drawn_shapes(self) -> st.SearchStrategy[MaskShape]:
        return st.builds(
            lambda rows, length, layout: MaskShape(rows, length, *layout),
            st.integers(1, 4),
            self.lengths.drawn(),
            st.sampled_from(self._layouts),
        )

    def smaller_shapes(self, shape: MaskShape) -> Iterator[MaskShape]:
        yield from (shape._replace(length=n) for n in self.lengths.shorter(shape.length))
        yield from (shape._replace(rows=rows) for rows in towards_one(shape.rows))
        for name, plain in MaskShape._field_defaults.items():
            if getattr(shape, name) != plain:
                yield shape._replace(**{name: plain})

    def tokens_in(self, shape: MaskShape) -> int:
        return shape.rows * shape.length

    def size(self, view: MaskedBatch) -> tuple[int, int]:
        return view.given.shape[:2]

    def conditions(self, view: MaskedBatch) -> set[str]:
        shape = view.given.shape
        conditions = {
            "padding": not view.real.all(),
            "padding on the left": not view.real[:, 0].all(),
            "several rows": shape.rows > 1,
            "sentence pairs": view.given.segments.any(),
            "words of several pieces": shape.pieces,
            "no optional arguments": shape.bare,
        }
        return {condition for condition, present in conditions.items() if present}

    def unmasked(self, shape: MaskShape, tokens: str = "any") -> Unmasked:
        subject, rng = self.subject, self.trial.rng
        rows, length = size = shape[:2]
        opening, closing = subject.cls_id is not None, subject.sep_id is not None

        # Without `keep`, padding can only be told by its id; and a `keep` withheld denies any.
        keep = subject.extras["mask"].get("keep")
        can_pad = subject.pad_id is not None if keep is None else keep or not shape.bare
        lengths = np.full((rows, 1), length)
        if shape.padding != "none" and can_pad:
            lengths = rng.integers(subject.shortest, length + 1, (rows, 1))
        left = rng.random((rows, 1)) < {"left": 1, "both": 0.5}.get(shape.padding, 0)
        place = np.arange(length) - left * (length - lengths)  # [B,T], within the row
        real = (place >= 0) & (place < lengths)

        first = opening & (place == 0)
        divided = (shape.pairs or subject.only_pairs) & closing & (lengths >= opening + 4)
        middle = rng.integers(opening + 1, (lengths - 2).clip(opening + 2))
        middle = np.where(divided, middle, length)
        separator = closing & real & ((place == lengths - 1) | (place == middle))
        ordinary = real & ~first & ~separator

        ids = self._tokens(size) if tokens == "any" else self.text(rows * length, tokens)
        ids = ids.reshape(size)
        specials = (subject.cls_id, first), (subject.sep_id, separator), (subject.pad_id, ~real)
        for token, where in specials:
            if token is not None:
                ids[where] = token

        starts = ordinary
        if shape.pieces:
            starts = ordinary & ~(after(ordinary) & (rng.random(size) < _LATER_PIECES))
        return Unmasked(shape, ids, real, ordinary, starts, (real & (place > middle)).astype(int))

    def _tokens(self, size: tuple[int, int]) -> Ids:
        """One half of the vocabulary at a time, to tell random tokens from ones of the text."""
        rng = self.trial.rng
        half = np.array_split(self.trial.ordinary_ids[:: rng.choice([1, -1])], 2)[0]
        ranks = rng.integers(len(half), size=size)
        return half[np.where(rng.random(size) < _OUTERMOST_SHARE, ranks % mlm.OUTERMOST, ranks)]

    def send(self, case: DataCase) -> Exchange:
        return self.mask(self.unmasked(case.shape, case.tokens))

    def mask(self, given: Unmasked) -> Exchange:
        subject = self.subject
        offered = {"keep": given.real, "words": given.words, "segments": given.segments}
        named = subject.extras["mask"].items()
        further = {name: offered[name] for name, needed in named if needed or not given.shape.bare}
        single = subject.sep_id is not None and not given.segments.any(axis=1).all()
        pairs = "If it takes only sentence pairs, declare only_pairs=True." if single else ""
        with advice_on_error(given.real.sum(axis=1).min(), pairs):
            return Exchange(given, in_arrays(self.trial.call("mask", given.ids, **further)))

    def view(self, given: Unmasked, returned: Any) -> MaskedBatch:
        ignore_label = self.subject.ignore_label
        require(mlm.output(given.ids, returned, self.subject.vocab_size, ignore_label))
        record = Record.of(returned[0], with_unscored(returned[1], ignore_label))
        return MaskedBatch(record, self.facts, given)

    def require_a_usable_sample(self) -> None:
        """Wrong labels still tell which tokens were selected, unless they stand elsewhere."""
        if self.trial.known_to_fail(mlm.labels):
            mask_id = self.subject.mask_id
            scored = np.concatenate([b.record.scored[b.inputs == mask_id] for b in self.sample])
            if 2 * scored.sum() <= len(scored):
                raise Stop(inconclusive("The labels do not tell which tokens were selected."))


def fresh_selections(masker: MaskerCaller) -> list[MaskedBatch]:
    """Batches of single tokens, in which the selection is drawn anew in every row."""
    if masker.trial.known_to_fail(mlm.independent):
        return masker.trial.cached(_without_repeats, False)
    return [batch for batch in masker.sample if not batch.given.shape.pieces]


def fresh_hidings(masker: MaskerCaller) -> list[MaskedBatch]:
    """Batches in which what becomes of the selected tokens is drawn anew in every row."""
    if masker.trial.known_to_fail(mlm.independent):
        return masker.trial.cached(_without_repeats, True)
    return masker.sample


def _without_repeats(trial: Trial[Masker], of_hiding: bool) -> list[MaskedBatch]:
    """Rows of one shape that share their draws are equal, so all but the first can be dropped."""
    subject, masker = trial.subject, MaskerCaller(trial)
    shape = MaskShape(48, masker.lengths.nearest(512))
    if min(subject.rate * shape.length, subject.max_predictions or np.inf) < _FEWEST_SELECTED:
        raise Stop(inconclusive("Masks repeat, and the rows are too short to tell which are new."))
    seen, batches = set(), []
    for _ in range(48):
        batch = masker.call_anew(shape)
        marks = batch.inputs == subject.mask_id if of_hiding else batch.selected
        rows = []
        for row, key in enumerate(map(np.ndarray.tobytes, marks)):
            if key not in seen:
                rows.append(row)
            seen.add(key)
        if rows:
            batches.append(batch.only(rows))
    return batches


def one_batch_again(masker: MaskerCaller) -> tuple[MaskedBatch, ...]:
    """Many calls on one batch, two of whose rows are equal."""
    return masker.trial.cached(_one_batch_again)


def _one_batch_again(trial: Trial[Masker]) -> tuple[MaskedBatch, ...]:
    masker = MaskerCaller(trial)
    same = masker.unmasked(MaskShape(8, masker.lengths.nearest(96)))
    for rows in (same.ids, same.ordinary, same.word_starts, same.segments):
        rows[1] = rows[0]
    return tuple(masker.viewed(masker.mask(same)) for _ in range(trial.effort(40, 140, 600)))


@dataclass(frozen=True, eq=False)
class OrdinaryTokens:
    """Those of all rows, in a line."""

    ids: Ids
    selected: Mask
    segments: Ids
    lengths: Ids  # for each row


def ordinary_tokens(masker: MaskerCaller) -> OrdinaryTokens:
    batches = fresh_selections(masker)
    if not any(batch.selected.any() for batch in batches):
        raise Stop(inconclusive("No token was selected."))
    return OrdinaryTokens(
        np.concatenate([batch.text[batch.ordinary] for batch in batches]),
        np.concatenate([batch.selected[batch.ordinary] for batch in batches]),
        np.concatenate([batch.given.segments[batch.ordinary] for batch in batches]),
        np.concatenate([batch.ordinary.sum(axis=1) for batch in batches]),
    )


def of_whole_words(masker: MaskerCaller) -> tuple[MaskedBatch, ...]:
    if masker.trial.known_to_fail(mlm.specials, mlm.independent, mlm.rate):
        raise Stop(
            inconclusive("Words are selected whole, but a known failure distorts their rate.")
        )
    return tuple(batch for batch in masker.sample if batch.given.shape.pieces)


def random_tokens(masker: MaskerCaller) -> tuple[Ids, Ids]:
    """Those that were drawn, and the tokens that they replace."""
    batches = fresh_hidings(masker)
    shown = np.concatenate([batch.inputs[batch.drawn] for batch in batches])
    original = np.concatenate([batch.text[batch.drawn] for batch in batches])
    replaced = mlm.branches(original, shown, masker.subject.mask_id) == 1
    return shown[replaced], original[replaced]


def word_counts(batches: Iterable[MaskedBatch]) -> mlm.WordCounts:
    tables = []
    for batch in batches:
        column, starts = np.arange(batch.text.shape[1]), batch.given.word_starts
        place_in_word = column - np.maximum.accumulate(starts * column, axis=1)
        longest = ((place_in_word + 1) * batch.ordinary).max(axis=1)
        kinds = np.sum([batch.ordinary, starts, batch.real & ~batch.ordinary], axis=2)
        tables.append([*kinds, longest, *np.sum([batch.selected, batch.drawn], axis=2)])
    return mlm.WordCounts(*np.concatenate(tables, axis=1))
