"""What becomes of the selected tokens."""

import itertools
from typing import NamedTuple

import numpy as np

from redkey_properties.data.mlm_sample import independent_sample
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.registry import probe
from redkey_properties.engine.statistics import BinomialTest, bands, judge, pooled, series
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Masker
from redkey_spec.claims import mlm
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Share

_TELLING = 40  # random tokens due to a range of ids, for it to fail if it gets none
_RANGES = 20  # into which the vocabulary is cut


class _Selected(NamedTuple):
    """The selected tokens, in reading order. A word counts once: its pieces may share a draw."""

    original: Ids
    shown: Ids
    length: Ids
    column: Ids
    padded: Mask


def _selected(trial: Trial[Masker]) -> _Selected:
    found = []
    for batch in independent_sample(trial, of_hiding=True):
        at = rows, columns = np.nonzero(batch.selected & batch.word_starts)
        lengths, padded = batch.ordinary.sum(axis=1), batch.real.sum(axis=1) < batch.case.length
        found.append((batch.ids[at], batch.inputs[at], lengths[rows], columns, padded[rows]))
    return _Selected(*map(np.concatenate, zip(*found, strict=True)))


@probe(mlm.split, Masker)
def split(trial: Trial[Masker]) -> Finding:
    subject, tokens = trial.subject, _selected(trial)
    taken = mlm.branches(tokens.original, tokens.shown, subject.mask_id)
    shares = mlm.split(taken, subject.split, len(trial.ordinary_ids))
    groupings = {
        "length": bands(tokens.length),
        "position": bands(tokens.column + 1),
        "padding": (["none", "some"], tokens.padded),
    }
    details = [
        test for share in shares for by in groupings for test in series(share, by, *groupings[by])
    ]
    # One draw for a whole row or batch has the right shares, but makes neighbours agree.
    agree = _neighbours_agree(taken.argmax(axis=0))
    chance = sum(share.most**2 for share in shares)
    details.append(pooled(Share("neighbours that take one branch", agree, 0, chance)))
    return judge([*map(pooled, shares)], details, needed=0.05)


def _neighbours_agree(values: Ids) -> Mask:
    return np.asarray(values[:-1:2] == values[1::2])


def _draws_random_tokens(subject: Masker) -> str:
    return "" if subject.split[1] else "The declared split has no random tokens."


@probe(mlm.random_tokens, Masker, needs=_draws_random_tokens)
def random_tokens(trial: Trial[Masker]) -> Finding:
    subject, tokens, vocabulary = trial.subject, _selected(trial), trial.ordinary_ids
    replaced = mlm.branches(tokens.original, tokens.shown, subject.mask_id)[1]
    ordinary = replaced & np.isin(tokens.shown, vocabulary)
    size, count = len(vocabulary), int(ordinary.sum())
    drawn, original = np.searchsorted(
        vocabulary, (tokens.shown[ordinary], tokens.original[ordinary])
    )

    def within(name: str, start: int, stop: int, by: str = "") -> BinomialTest:
        share = mlm.random_tokens(drawn, original, start, stop, size)._replace(name=name)
        return pooled(share, by, f"{vocabulary[start]}-{vocabulary[stop - 1]}" if by else "")

    half = (size + 1) // 2
    edges = np.unique(np.linspace(0, size, _RANGES + 1).astype(int))
    end = min(half, 1 + _TELLING * size // max(count, 1))
    same_half = (drawn < half) == (original < half)
    repeated = _neighbours_agree(drawn)
    reserved_share = len(subject.reserved_ids) / (subject.vocab_size - 1)
    details = [
        *(within("random tokens", *span, "ids") for span in itertools.pairwise(edges)),
        within(f"random tokens among the {end} lowest ids", 0, end),
        within(f"random tokens among the {end} highest ids", size - end, size),
        pooled(Share("random tokens like the text's own", same_half, 0, 0.5 + 1 / size)),
        pooled(Share("random tokens that repeat", repeated, 0, 3 / size)),
        pooled(Share("reserved random tokens", ~ordinary[replaced], 0, reserved_share)),
    ]
    lower_half = within("random tokens in the lower half of the vocabulary", 0, half)
    return judge([lower_half], details, needed=0.25)
