"""What becomes of the selected tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from redkey_impl.objectives import Flags, Ids
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.registry import probe
from redkey_properties.engine.statistics import Share, bands, judge, series
from redkey_properties.probes.data.mlm_sample import independent_sample
from redkey_spec.claims import mlm
from redkey_spec.subjects.data import Masker

_BRANCHES = ("mask tokens", "random tokens", "unchanged tokens")


class _Picks(NamedTuple):
    """The selected tokens, in reading order. A word counts once: its pieces may share a draw."""

    original: Ids
    shown: Ids
    length: Ids
    column: Ids
    padded: Flags


def _picks(context: ProbeContext[Masker]) -> _Picks:
    found = []
    for batch in independent_sample(context, "hiding"):
        at = rows, columns = np.nonzero(batch.selected & batch.word_starts)
        lengths, padded = batch.ordinary.sum(axis=1), batch.real.sum(axis=1) < batch.plan.length
        found.append((batch.ids[at], batch.inputs[at], lengths[rows], columns, padded[rows]))
    return _Picks(*map(np.concatenate, zip(*found, strict=True)))


def branch_of(original: Ids, shown: Ids, mask_id: int) -> Ids:
    return np.where(shown == mask_id, 0, np.where(shown == original, 2, 1))


def branch_shares(seen: Ids, split: Sequence[float], choices: int) -> list[Share]:
    """A random token, one of at least `choices`, may be the mask token or the original."""
    masked, random, kept = split
    overlap = random / choices
    bounds = (masked, masked + overlap), (random - 2 * overlap, random), (kept, kept + overlap)
    return [
        Share(name, int(hits), int(seen.sum()), *bound)
        for name, hits, bound in zip(_BRANCHES, seen, bounds, strict=True)
    ]


@probe(mlm.split, Masker)
def split(context: ProbeContext[Masker]) -> Finding:
    subject, picks = context.subject, _picks(context)
    branch = branch_of(picks.original, picks.shown, subject.mask_id)
    main = branch_shares(np.bincount(branch, minlength=3), subject.split, len(context.ordinary_ids))
    groupings = {
        "length": bands(picks.length),
        "position": bands(picks.column + 1),
        "padding": (["none", "some"], picks.padded),
    }
    details = [
        share
        for index, whole in enumerate(main)
        for by, groups in groupings.items()
        for share in series(whole.name, by, *groups, branch == index, whole.least, whole.most)
    ]
    # One draw for a whole row or batch has the right shares, but makes neighbours agree.
    agree = _neighbours_agree(branch)
    chance = sum(whole.most**2 for whole in main)
    details.append(Share("neighbours that take one branch", agree.sum(), len(agree), 0, chance))
    return judge(main, details, needed=0.05)


def _neighbours_agree(values: Ids) -> Flags:
    return np.asarray(values[:-1:2] == values[1::2])


def _draws_random_tokens(subject: Masker) -> str:
    return "" if subject.split[1] else "The declared split has no random tokens."


@probe(mlm.random_tokens, Masker, needs=_draws_random_tokens)
def random_tokens(context: ProbeContext[Masker]) -> Finding:
    subject, picks, vocabulary = context.subject, _picks(context), context.ordinary_ids
    replaced = branch_of(picks.original, picks.shown, subject.mask_id) == 1
    ordinary = replaced & np.isin(picks.shown, vocabulary)
    size, count = len(vocabulary), int(ordinary.sum())
    drawn, original = np.searchsorted(vocabulary, (picks.shown[ordinary], picks.original[ordinary]))

    def within(name: str, start: int, stop: int, by: str = "") -> Share:
        """A draw of the original can't be seen. A fifth of slack allows for modulo bias."""
        hits, own = (((start <= ranks) & (ranks < stop)).sum() for ranks in (drawn, original))
        chance = (stop - start - own / max(count, 1)) / (size - 1)
        at = f"{vocabulary[start]}-{vocabulary[stop - 1]}" if by else ""
        return Share(name, int(hits), count, 0.8 * chance, 1.2 * chance, by, at)

    half = (size + 1) // 2
    edges = np.unique(np.linspace(0, size, 21).astype(int))
    end = min(half, 1 + 40 * size // max(count, 1))  # enough ids that none at all would be telling
    same_half = (drawn < half) == (original < half)
    repeated = _neighbours_agree(drawn)
    reserved_share = len(subject.reserved_ids) / (subject.vocab_size - 1)
    details = [
        *(within("random tokens", *span, "ids") for span in itertools.pairwise(edges)),
        within(f"random tokens among the {end} lowest ids", 0, end),
        within(f"random tokens among the {end} highest ids", size - end, size),
        Share("random tokens like the text's own", same_half.sum(), count, 0, 0.5 + 1 / size),
        Share("random tokens that repeat", repeated.sum(), len(repeated), 0, 3 / size),
        Share("reserved random tokens", replaced.sum() - count, replaced.sum(), 0, reserved_share),
    ]
    lower_half = within("random tokens in the lower half of the vocabulary", 0, half)
    return judge([lower_half], details, needed=0.25)
