"""Sending designs to a sampler, and counting what it draws."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from redkey_properties.data.returned import brief
from redkey_properties.engine.findings import Stop, failed
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import to_numpy
from redkey_properties.sampling.designs import Design
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claims import sampling
from redkey_spec.inputs import Floats, Ids

Ranks = NDArray[np.int32]

_MOST_ROWS, _MOST_LOGITS = 1024, 2**22  # in one call
_NARROW = 4096  # tokens, up to which rows are cheap
_LAYOUTS = 16, 4  # of each design, in a narrow vocabulary and in a wide one


@dataclass(frozen=True, eq=False)
class Tally:
    """What was drawn from one design. A layout gives each id the rank of its logit."""

    design: Design
    layouts: Ranks  # [L,V]; rank N is the rest of the vocabulary
    layout: Ids  # [draws]
    ids: Ids  # [draws]

    @cached_property
    def ranks(self) -> Ids:
        return np.asarray(self.layouts[self.layout, self.ids])

    @cached_property
    def counts(self) -> Ids:
        """[N+1], by rank."""
        return np.bincount(self.ranks, minlength=len(self.design.logits) + 1)


def call(trial: Trial[Sampler], logits: Floats) -> Ids:
    """[B,V] -> [B]. Anything malformed ends the probe."""
    try:
        returned = trial.call("sample", logits)
    except Stop as stop:
        raise Stop(stop.finding.plus(note=_advice(trial, logits, stop.finding.message))) from None
    try:
        ids = to_numpy(returned)
    except (TypeError, ValueError, RuntimeError):
        ids = np.array(None)
    if ids.dtype.kind not in "iu":
        what = f"{ids.dtype} numbers" if ids.dtype.kind in "fb" else brief(returned)
        raise Stop(failed(f"sample should return whole numbers [B], not {what}."))
    for clause, holds in sampling.output(ids, *logits.shape):
        if not np.all(holds):
            found = f", not {ids[~holds][0]}" if np.ndim(holds) else ""
            raise Stop(failed(f"{clause}{found}, for logits{list(logits.shape)}."))
    return ids.astype(np.int64)


def _advice(trial: Trial[Sampler], logits: Floats, error: str) -> str:
    """For a sampler that raised on these logits."""
    subject = trial.subject
    of_type = "TypeError" in error or "AttributeError" in error
    if of_type and subject.arrays == "numpy" and "torch" in sys.modules:
        with suppress(Stop):
            trial.for_subject(replace(subject, arrays="torch")).call("sample", logits)
            return 'It takes these logits as a torch tensor. Declare arrays="torch".'
    return "" if subject.vocab_size else "If it takes only one V, declare vocab_size."


def lay_out(trial: Trial[Sampler], design: Design) -> tuple[Ranks, Floats]:
    """Ranks and logits [L,V]: the likeliest token first, then last, and then shuffled."""
    count, special = len(design.logits), np.array(list(trial.subject.special_ids), np.int64)
    ordinary = np.delete(np.arange(design.width), special)
    shuffles = range(_LAYOUTS[design.width > _NARROW] - 2)
    places = [ordinary[:count], ordinary[::-1][:count]]
    places += [trial.rng.choice(ordinary, count, replace=False) for _ in shuffles]
    ranks = np.full((len(places), design.width), count, np.int32)
    np.put_along_axis(ranks, np.array(places), np.arange(count), axis=1)
    logits = (np.append(design.logits, design.rest) + design.constant).astype(np.float32)[ranks]
    logits[:, special] = -np.inf
    return ranks, logits


def most_rows(width: int) -> int:
    return min(_MOST_ROWS, _MOST_LOGITS // width)


def draw(trial: Trial[Sampler], designs: Sequence[Design]) -> list[Tally]:
    """A tally for each design. Those of one width are mixed in the same batches."""
    tallies = {}
    for width in dict.fromkeys(design.width for design in designs):
        alike = [design for design in designs if design.width == width]
        layouts, rows = zip(*(lay_out(trial, design) for design in alike), strict=True)
        table, each = np.concatenate(rows), len(rows[0])  # [designs * L, V]
        due = [each * index + np.arange(it.draws) % each for index, it in enumerate(alike)]
        sent = trial.rng.permutation(np.concatenate(due))
        ids = np.concatenate([call(trial, table[batch]) for batch in _batches(sent, width)])
        for index, design in enumerate(alike):
            own = sent // each == index
            tallies[design] = Tally(design, layouts[index], sent[own] % each, ids[own])
    return [tallies[design] for design in designs]


def _batches(rows: Ids, width: int) -> Iterator[Ids]:
    """Single rows, a few, as many as there are tokens, and then as many as a call may have."""
    most, start = most_rows(width), 0
    singles = repeat(1, 64 if width <= _NARROW else 4)
    for size in chain(singles, (2, 3, min(width, most)), repeat(most)):
        if start >= len(rows):
            return
        yield rows[start : start + size]
        start += size
