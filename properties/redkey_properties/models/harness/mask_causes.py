"""What the pattern of a model's reading tells of its mask."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.grids import with_wrong_grid
from redkey_properties.models.harness.influence import Influence
from redkey_spec import visibility
from redkey_spec.inputs import Floats, Mask

_LENGTH = 16  # of a row that is long enough to show a pattern
_FAINT = 1 / 400  # of the strongest influence: a key that is not masked at all seldom has so little


class Pattern:
    """How far each output of a row moves for each token, [T,T]."""

    def __init__(self, model: ModelCaller, case: ModelCase, influence: Floats) -> None:
        self.model, self.case, self.influence = model, case, influence
        self.reads, self.leaks = influence > 0, np.triu(influence, 1) > 0
        self.query: Any = np.indices(influence.shape)[0]
        self.key = self.query.T

    def sizes(self) -> range:
        return range(1, len(self.reads))

    def leaks_are(self, mask: Mask) -> bool:
        return np.array_equal(self.leaks, np.triu(mask, 1))

    def same_block(self, size: int) -> Mask:
        return visibility.same_chunk(self.query, self.key, size)

    @cached_property
    def farthest(self) -> int:
        return int(abs(self.key - self.query)[self.reads].max(initial=0))


def _reads_ahead(row: Pattern, ahead: int) -> bool:
    farthest = (row.key - row.query)[row.leaks].max()
    return bool(ahead == farthest < len(row.reads) - 1 and row.leaks.diagonal(1).all())


def _reads_blocks(row: Pattern, size: int) -> bool:
    blocks = row.same_block(size)
    return np.array_equal(row.reads, np.tril(blocks) if row.model.causal else blocks)


def _has_a_window(row: Pattern, _: Any) -> bool:
    is_short = row.farthest < len(row.reads) - 1
    return is_short and bool(row.reads.diagonal(-1).all()) and not row.model.subject.window


LEAKS = (
    Cause(
        "mask.transposed",
        "the mask is transposed or inverted; no output reads its past",
        lambda row, _: not np.tril(row.reads, -1).any(),
    ),
    Cause(
        "mask.no_diagonal",
        "the mask hides the diagonal, so that the first query has no key left",
        lambda row, _: row.case.padding == "none" and not row.leaks[1:].any(),
    ),
    Cause(
        "mask.weak",
        "a weak mask constant, or a maximum over time, as the leak is faint",
        lambda row, _: row.influence[row.leaks].max() < _FAINT * np.tril(row.influence, -1).max(),
    ),
    Cause(
        "mask.off_by_one",
        "the mask's diagonal is off by one, or a convolution is centred (each output reads up to "
        "{value} ahead)",
        _reads_ahead,
        Pattern.sizes,
    ),
    Cause(
        "mask.missing",
        "no causal mask, or a statistic or softmax taken over time",
        lambda row, _: row.leaks_are(row.key > row.query),
    ),
    Cause(
        "mask.by_blocks",
        "the mask works on blocks of {value}, and not inside them",
        lambda row, size: row.leaks_are(row.same_block(size)),
        Pattern.sizes,
    ),
)
GAPS = (
    Cause(
        "outputs.shifted",
        "the outputs are shifted against the tokens, or a token is dropped",
        lambda row, _: not row.reads.diagonal().all(),
    ),
    Cause(
        "attention.absent",
        "nothing mixes positions; attention may run over the wrong axis. If it has weights that "
        "start at zero, hand them over as `parameters=`",
        lambda row, _: row.farthest == 0,
    ),
    Cause(
        "mask.causal_in_encoder",
        "a causal mask in the encoder",
        lambda row, _: not row.model.causal and not row.leaks.any(),
    ),
    Cause(
        "mask.chunk",
        "attention stays within blocks of {value}. If that is meant, declare `chunk=`",
        _reads_blocks,
        Pattern.sizes,
    ),
    Cause(
        "mask.window",
        "no output reads more than {value} away. If that is meant, declare `window=`",
        _has_a_window,
        lambda row: [row.farthest],
    ),
)
ONE_SHORT = Cause("mask.window_too_narrow", "the window is one too narrow", None)


def of_a_leak(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    failure, row = with_wrong_grid(model, case, failure), _pattern(model, case)
    return diagnose(failure, LEAKS, row) if row and row.leaks.any() else failure


def of_a_gap(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    failure = with_wrong_grid(model, case, failure)
    row = _pattern(model, case) if case.padding == "none" else None
    return diagnose(failure, GAPS, row) if row else failure


def _pattern(model: ModelCaller, case: ModelCase) -> Pattern | None:
    length = min(_LENGTH, model.subject.max_length)
    if case.length > length or case.prefix or case.documents > 1:
        return None
    wider, influence = replace(case.redrawn(0), length=length, alphabet=0), Influence(model)
    real = influence.real_keys(model.inputs(wider))
    row = int(real.sum(axis=1).argmax())
    try:
        return Pattern(model, case, influence.of_each(wider, row)[np.ix_(real[row], real[row])])
    except Stop:
        return None
