"""Batches for a masker, and what it made of them."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.data.drawing import (
    advice_on_error,
    drawn_lengths,
    edge_lengths,
    nearest_length,
    spread_lengths,
)
from redkey_properties.data.returned import parts, reject, whole_numbers, with_unscored
from redkey_properties.data.runner import DataRunner
from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Masker
from redkey_spec.claims import mlm
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask

OUTERMOST = 2  # ids at each end of the vocabulary, which code mistakes for special
_OUTERMOST_SHARE = 0.02  # of a text, which is enough for those ids to have rates of their own
_LATER_PIECES = 0.4  # of the tokens, where words have several
_FEWEST_SELECTED = 12  # in a row, for two rows with one mask to be copies and no coincidence


class MaskCase(NamedTuple):
    rows: int
    length: int
    padding: str = "none"  # or "right", "left", "both"
    pairs: bool = False  # whether a SEP divides each row
    pieces: bool = False  # whether words have several tokens
    bare: bool = False  # whether the arguments that have a default are withheld


@dataclass(frozen=True)
class Batch:
    """All arrays are [B,T]."""

    case: MaskCase
    ids: Ids
    real: Mask
    ordinary: Mask
    word_starts: Mask
    segments: Ids

    @property
    def words(self) -> Ids:
        return np.where(self.ordinary, self.word_starts.cumsum(axis=1) - 1, -1)


@dataclass(frozen=True)
class Masked(Batch):
    inputs: Ids
    labels: Ids

    @cached_property
    def scored(self) -> Mask:
        return np.asarray(self.labels != UNSCORED)

    @cached_property
    def selected(self) -> Mask:
        """The ordinary tokens that are scored. Any other is for `mlm.specials` to find."""
        return self.scored & self.ordinary

    def only(self, rows: list[int]) -> "Masked":
        arrays = {item.name: getattr(self, item.name)[rows] for item in fields(self)[1:]}
        return replace(self, case=self.case._replace(rows=len(rows)), **arrays)

    @property
    def shape(self) -> tuple[int, int]:
        return self.case.rows, self.case.length

    @property
    def conditions(self) -> set[str]:
        conditions = {
            "padding": not self.real.all(),
            "padding on the left": not self.real[:, 0].all(),
            "several rows": self.case.rows > 1,
            "sentence pairs": self.segments.any(),
            "words of several pieces": self.case.pieces,
            "no optional arguments": self.case.bare,
        }
        return {condition for condition, present in conditions.items() if present}


def make_batch(trial: Trial[Masker], case: MaskCase) -> Batch:
    subject, rng = trial.subject, trial.rng
    rows, length = shape = case.rows, case.length
    opening, closing = subject.cls_id is not None, subject.sep_id is not None
    column = np.arange(length)

    # Without `keep`, padding can only be told by its id; and a `keep` withheld says there is none.
    keep = subject.extras["mask"].get("keep")
    can_pad = subject.pad_id is not None if keep is None else keep or not case.bare
    lengths = np.full((rows, 1), length)
    if case.padding != "none" and can_pad:
        lengths = rng.integers(subject.shortest, length + 1, (rows, 1))
    left = rng.random((rows, 1)) < {"left": 1, "both": 0.5}.get(case.padding, 0)
    place = column - left * (length - lengths)  # [B,T], within the row
    real = (place >= 0) & (place < lengths)

    first = opening & (place == 0)
    divided = (case.pairs or subject.only_pairs) & closing & (lengths >= opening + 4)
    middle = np.where(divided, rng.integers(opening + 1, (lengths - 2).clip(opening + 2)), length)
    separator = closing & real & ((place == lengths - 1) | (place == middle))
    ordinary = real & ~first & ~separator

    # One half of the vocabulary at a time, to tell random tokens from ones taken from the text.
    half = np.array_split(trial.ordinary_ids[:: rng.choice([1, -1])], 2)[0]
    ranks = rng.integers(len(half), size=shape)
    ids = half[np.where(rng.random(shape) < _OUTERMOST_SHARE, ranks % OUTERMOST, ranks)]
    for token, where in (
        (subject.cls_id, first),
        (subject.sep_id, separator),
        (subject.pad_id, ~real),
    ):
        if token is not None:
            ids[where] = token

    starts = ordinary
    if case.pieces:
        follows = np.pad(ordinary[:, :-1], ((0, 0), (1, 0)))
        starts = ordinary & ~(follows & (rng.random(shape) < _LATER_PIECES))
    return Batch(case, ids, real, ordinary, starts, (real & (place > middle)).astype(np.int64))


def mask(trial: Trial[Masker], batch: Batch) -> Masked:
    subject = trial.subject
    offered = {"keep": batch.real, "words": batch.words, "segments": batch.segments}
    named = subject.extras["mask"].items()
    given = {name: offered[name] for name, needed in named if needed or not batch.case.bare}
    single = subject.sep_id is not None and not batch.segments.any(axis=1).all()
    pairs = "If it takes only sentence pairs, declare only_pairs=True." if single else ""
    with advice_on_error(batch.real.sum(axis=1).min(), pairs):
        returned = trial.call("mask", batch.ids, **given)
    inputs, labels = parts(returned, "inputs", "labels")
    inputs, labels = whole_numbers(inputs, "inputs", 2), whole_numbers(labels, "labels", 2)
    facts = subject.vocab_size, subject.ignore_label
    if not mlm.output(batch.ids, inputs, labels, *facts):
        reject({"ids": batch.ids, "inputs": inputs}, {"labels": labels}, *facts)
    return Masked(**vars(batch), inputs=inputs, labels=with_unscored(labels, subject.ignore_label))


def _layouts(subject: Masker) -> list[tuple[str, bool, bool, bool]]:
    """All that a case can vary besides its size, the plainest first."""
    named = subject.extras["mask"]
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


def _planned(trial: Trial[Masker]) -> list[MaskCase]:
    subject, rng = trial.subject, trial.rng
    shortest, layouts = subject.shortest, _layouts(subject)
    longest = subject.max_length
    edges = edge_lengths(trial, shortest, longest)
    sizes = [(rows, n) for n in edges for rows in (1, 2, n) if rows * n <= max(n, 65 * 65)]
    # Many short rows, for their own rates; then long ones, which are cheaper by the token.
    calls = trial.effort(60, 240, 800) * len({layout[2:] for layout in layouts})
    sizes += [(min(4096 // n + 1, 300), n) for n in spread_lengths(trial, shortest, longest, 40)]
    for length in spread_lengths(trial, nearest_length(subject, 48), longest, calls):
        sizes.append((min(5000 // length + 1, 500), length))
    return [MaskCase(rows, n, *layouts[rng.integers(len(layouts))]) for rows, n in sizes]


def _cases(subject: Masker, longest: int) -> st.SearchStrategy[MaskCase]:
    lengths = drawn_lengths(subject, longest)
    sizes = st.tuples(st.integers(1, 4), lengths, st.sampled_from(_layouts(subject)))
    return sizes.map(lambda drawn: MaskCase(drawn[0], drawn[1], *drawn[2]))


MASKING = DataRunner[MaskCase, Masked](
    lambda trial, case: mask(trial, make_batch(trial, case)), _planned, _cases
)


def require_labels_in_place(trial: Trial[Masker]) -> None:
    """Wrong labels still tell which tokens were selected, unless they stand at other positions."""
    if not trial.known_to_fail(mlm.labels):
        return
    mask_id = trial.subject.mask_id
    scored = np.concatenate(
        [batch.scored[batch.inputs == mask_id] for batch in MASKING.sample(trial)]
    )
    if 2 * scored.sum() <= len(scored):
        raise Stop(inconclusive("The labels do not tell which tokens were selected."))


def independent_sample(trial: Trial[Masker], of_hiding: bool = False) -> list[Masked]:
    """Batches in which the selection, or else the hiding, is drawn anew in every row."""
    require_labels_in_place(trial)
    if trial.known_to_fail(mlm.independent):
        return trial.cached(_without_repeats, of_hiding)
    return MASKING.sample(trial)


def _without_repeats(trial: Trial[Masker], of_hiding: bool) -> list[Masked]:
    """Rows of one shape that share their draws are equal, so all but the first can be dropped."""
    subject = trial.subject
    case = MaskCase(48, nearest_length(subject, 512))
    if min(subject.rate * case.length, subject.max_predictions or np.inf) < _FEWEST_SELECTED:
        raise Stop(inconclusive("Masks repeat, and the rows are too short to tell which are new."))
    seen, batches = set(), []
    for _ in range(48):
        batch = mask(trial, make_batch(trial, case))
        marks = batch.inputs == subject.mask_id if of_hiding else batch.selected
        rows = []
        for row, key in enumerate(map(np.ndarray.tobytes, marks)):
            if key not in seen:
                rows.append(row)
            seen.add(key)
        if rows:
            batches.append(batch.only(rows))
    return batches
