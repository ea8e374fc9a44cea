"""Which outputs should read which tokens, beside which do."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.influence import Influence
from redkey_properties.subjects.models import Model
from redkey_spec import visibility
from redkey_spec.evidence import Grid
from redkey_spec.inputs import Mask

_LARGEST = 12  # a grid of more tokens costs too many calls, and can't be read


def with_wrong_grid(
    model: ModelCaller, case: ModelCase, failure: Finding, in_source: bool = False
) -> Finding:
    """That of the first row in which something is wrong, if the case is small enough."""
    influence = Influence(model, in_source)
    case = case.redrawn(0)  # the plainest tokens may hide some of what is read
    for row in range(case.rows) if max(case.length, case.source) <= _LARGEST else ():
        must, may, real = _expected(influence, case, row)
        reads = influence.of_each(case, row) > 0
        if (real & ((must & ~reads) | (reads & ~may))).any():
            return failure.plus(Grid(_drawn(must, real & (must | ~may)), _drawn(reads, real)))
    return failure


def with_grid(model: ModelCaller, held: Finding, in_source: bool = False) -> Finding:
    """A pass shows the model's own grid, on a few tokens."""
    with suppress(Stop):  # the subject refused an input that only the grid needed
        return held.plus(model.trial.cached(_small_grid, model.function, in_source))
    return held


def _small_grid(trial: Trial[Model], function: str, in_source: bool) -> Grid:
    """A cell that is not as expected is left open: the claim held, so noise made it so."""
    model = ModelCaller(trial, function)
    influence = Influence(model, in_source)
    # The lengths of the worked examples: T5's target and source, GPT's input, BERT's.
    case = model.small_case(5 if model.has_source else 4 if model.causal else 3)
    case = replace(case, source=min(case.source, 2))
    must, may, real = _expected(influence, case, 0)
    reads = np.zeros_like(must)
    for draw in range(model.draws // 4):
        reads |= influence.of_each(case.redrawn(draw)) > 0
        if reads[must].all():
            break
    return Grid(_drawn(must, must | ~may), _drawn(reads, real & np.where(reads, may, ~must)))


def _expected(influence: Influence, case: ModelCase, row: int) -> tuple[Mask, Mask, Mask]:
    """[T,keys] each: which outputs must read which tokens, which may, and which both are real."""
    inputs, keys = influence.model.inputs(case), range(influence.keys(case))
    must = np.stack([influence.relation(case, key).watched[row] for key in keys], axis=1)
    may = np.ones_like(must)
    if not influence.in_source:
        slots, documents, causal = inputs.slots, inputs.documents[row], influence.model.causal
        may = visibility.reads(slots[:, None], slots, causal=causal, prefix=case.prefix)
        may &= documents[:, None] == documents
    return must, may, inputs.keep[row, :, None] & influence.real_keys(inputs)[row]


def _drawn(reads: Mask, known: Mask) -> list[str]:
    return ["".join(line) for line in np.where(known, np.where(reads, "#", "."), "?")]
