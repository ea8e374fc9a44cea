"""Sending designs to a sampler, and counting what it draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.judges import require
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import as_numbers
from redkey_properties.sampling.harness.designs import Design
from redkey_properties.sampling.harness.expected import Expected
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claims import sampling
from redkey_spec.claims.sampling import Counts
from redkey_spec.inputs import Floats, Ids

Ranks = NDArray[np.int32]

_MOST_ROWS, _MOST_LOGITS = 1024, 2**22  # in one call
_NARROW = 4096  # tokens, up to which rows are cheap
_LAYOUTS = 16, 4  # of each design, in a narrow vocabulary and in a wide one


@dataclass(frozen=True, eq=False)
class Draws:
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

    def against(self, expected: Expected) -> Counts:
        chances = expected.least, expected.most
        return Counts(self.design.name, self.counts, *chances, expected.rounding)

    def by_id(self, expected: Expected) -> Counts:
        """With arrays [L,V]."""
        drawn = np.bincount(self.layout * self.design.width + self.ids, minlength=self.layouts.size)
        chances = expected.least[self.layouts], expected.most[self.layouts]
        name, shape = self.design.name, self.layouts.shape
        return Counts(name, drawn.reshape(shape), *chances, expected.rounding)


def returned(trial: Trial[Sampler], logits: Floats) -> Any:
    """An array, if that is what it is."""
    try:
        ids = trial.call("sample", logits)
    except Stop as stop:
        advice = "" if trial.subject.vocab_size else "If it takes only one V, declare vocab_size."
        raise Stop(stop.finding.plus(note=advice)) from None
    return ids if (array := as_numbers(ids)) is None else array


def call(trial: Trial[Sampler], logits: Floats) -> Ids:
    """[B,V] -> [B]"""
    require(sampling.output(ids := returned(trial, logits), *logits.shape))
    return np.asarray(ids, np.int64)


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


def draw(trial: Trial[Sampler], designs: Sequence[Design]) -> list[Draws]:
    """What is drawn from each design. Those of one width are mixed in the same batches."""
    drawn = {}
    for width in dict.fromkeys(design.width for design in designs):
        alike = [design for design in designs if design.width == width]
        layouts, rows = zip(*(lay_out(trial, design) for design in alike), strict=True)
        table, each = np.concatenate(rows), len(rows[0])  # [designs * L, V]
        due = [each * index + np.arange(it.draws) % each for index, it in enumerate(alike)]
        sent = trial.rng.permutation(np.concatenate(due))
        ids = np.concatenate([call(trial, table[batch]) for batch in _batches(sent, width)])
        for index, design in enumerate(alike):
            own = sent // each == index
            drawn[design] = Draws(design, layouts[index], sent[own] % each, ids[own])
    return [drawn[design] for design in designs]


def _batches(rows: Ids, width: int) -> Iterator[Ids]:
    """Single rows, a few, as many as there are tokens, and then as many as a call may have."""
    most, start = most_rows(width), 0
    singles = repeat(1, 64 if width <= _NARROW else 4)
    for size in chain(singles, (2, 3, min(width, most)), repeat(most)):
        if start >= len(rows):
            return
        yield rows[start : start + size]
        start += size
