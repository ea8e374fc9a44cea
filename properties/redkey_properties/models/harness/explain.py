"""Expected beside measured visibility, and what their difference suggests."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.dependence import DependenceTester
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.noise import steady_runner
from redkey_spec import visibility
from redkey_spec.evidence import Grid
from redkey_spec.inputs import Floats, Mask
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Model

_LARGEST = 12  # a grid of more tokens costs too many calls, and can't be read
_FAINT = 1 / 400  # of the strongest influence: a key that is not masked at all seldom has so little


def explain_leak(runner: ModelCaller, case: ModelCase, finding: Finding) -> Finding:
    grids = failing_grid(DependenceTester(runner), case)
    return finding.plus(*grids, note=_cause_of_leak(runner, case))


def explain_missing(runner: ModelCaller, case: ModelCase, finding: Finding) -> Finding:
    grids = failing_grid(DependenceTester(runner), case)
    return finding.plus(*grids, note=_cause_of_missing(runner, case))


def failing_grid(tester: DependenceTester, case: ModelCase) -> list[Grid]:
    """The grid of the first row in which something is wrong, if the case is small enough."""
    for row in range(case.rows) if max(case.length, case.source) <= _LARGEST else ():
        must, may, real = _expected(tester, case, row)
        reads = tester.influence(case, row) > 0
        if (real & ((must & ~reads) | (reads & ~may))).any():
            return [Grid(_drawn(must, real & (must | ~may)), _drawn(reads, real))]
    return []


def with_small_grid(tester: DependenceTester, finding: Finding) -> Finding:
    """A pass shows the model's own grid, on a few tokens."""
    runner = tester.runner
    with suppress(Stop):  # the subject refused an input that only the grid needed
        if finding.verdict is Verdict.PASS:
            grid = runner.trial.cached(_small_grid, runner.function, tester.in_source)
            return finding.plus(grid)
    return finding


def _small_grid(trial: Trial[Model], function: str, in_source: bool) -> Grid:
    """A cell that is not as expected is left open: the claim held, so noise made it so."""
    runner = steady_runner(trial, function)
    tester = DependenceTester(runner, in_source)
    # The lengths of the worked examples: T5's target and source, GPT's input, BERT's.
    case = runner.small_case(5 if runner.has_source else 4 if runner.causal else 3)
    case = replace(case, source=min(case.source, 2))
    must, may, real = _expected(tester, case, 0)
    reads = np.zeros_like(must)
    for draw in range(runner.patience // 4):
        reads |= tester.influence(case.redrawn(draw)) > 0
        if reads[must].all():
            break
    return Grid(_drawn(must, must | ~may), _drawn(reads, real & np.where(reads, may, ~must)))


def _expected(tester: DependenceTester, case: ModelCase, row: int) -> tuple[Mask, Mask, Mask]:
    """[T,keys] each: which outputs must read which tokens, which may, and which both are real."""
    inputs, keys = tester.runner.build_inputs(case), range(tester.keys(case))
    must = np.stack([tester.relation(case, key).watched[row] for key in keys], axis=1)
    may = np.ones_like(must)
    if not tester.in_source:
        slots, documents, causal = inputs.slots, inputs.documents[row], tester.runner.causal
        may = visibility.reads(slots[:, None], slots, causal=causal, prefix=case.prefix)
        may &= documents[:, None] == documents
    return must, may, inputs.keep[row, :, None] & tester.real_keys(inputs)[row]


def _drawn(reads: Mask, known: Mask) -> list[str]:
    return ["".join(line) for line in np.where(known, np.where(reads, "#", "."), "?")]


def _wider(runner: ModelCaller, case: ModelCase) -> Floats | None:
    """Influence in a row of the same kind that is long enough to show a pattern: [T,T]."""
    length = min(16, runner.model.max_length)
    if case.length > length or case.prefix or case.documents > 1:
        return None
    try:
        wider, tester = replace(case, length=length), DependenceTester(runner)
        real = tester.real_keys(runner.build_inputs(wider))
        row = int(real.sum(axis=1).argmax())
        influence = tester.influence(wider, row)
        return np.asarray(influence[np.ix_(real[row], real[row])])
    except Stop:
        return None


def _cause_of_leak(runner: ModelCaller, case: ModelCase) -> str:
    influence = _wider(runner, case)
    if influence is None or not np.triu(influence, 1).any():
        return ""
    leaks, length = np.triu(influence, 1) > 0, len(influence)
    queries, keys = np.nonzero(leaks)
    if not np.tril(influence, -1).any():
        return "Likely cause: the mask is transposed or inverted; no output reads its past."
    if case.padding == "none" and not queries.any():
        return "Likely cause: the mask hides the diagonal, so that the first query has no key left."
    if influence[leaks].max() < _FAINT * np.tril(influence, -1).max():
        return "The leak is faint. Likely cause: a weak mask constant, or a maximum over time."
    if (farthest := (keys - queries).max()) < length - 1 and leaks.diagonal(1).all():
        return (
            "Likely cause: the mask's diagonal is off by one, or a convolution is centred "
            f"(each output reads up to {farthest} ahead)."
        )
    if leaks.sum() == length * (length - 1) // 2:
        return "Likely cause: no causal mask, or a statistic or softmax taken over time."
    block = int(leaks[0].sum()) + 1
    blocks = np.arange(length) // block
    if np.array_equal(leaks, np.triu(blocks[:, None] == blocks, 1)):
        return f"Likely cause: the mask works on blocks of {block}, and not inside them."
    return ""


def _cause_of_missing(runner: ModelCaller, case: ModelCase) -> str:
    influence = _wider(runner, case) if case.padding == "none" else None
    if influence is None:
        return ""
    reads = influence > 0
    queries, keys = np.nonzero(reads)
    if not reads.diagonal().all():
        return "Likely cause: the outputs are shifted against the tokens, or a token is dropped."
    if (queries == keys).all():
        return (
            "Likely cause: nothing mixes positions; attention may run over the wrong axis. "
            "If it has weights that start at zero, hand them over as `parameters=`."
        )
    if not runner.causal and (keys <= queries).all():
        return "Likely cause: a causal mask in the encoder."
    chunk = int(reads[:, 0].sum())
    slots = np.arange(len(reads))
    blocks = visibility.same_chunk(slots[:, None], slots, chunk)
    if chunk < len(reads) and np.array_equal(reads, np.tril(blocks) if runner.causal else blocks):
        return f"Attention stays within blocks of {chunk}. If that is meant, declare `chunk=`."
    farthest = abs(keys - queries).max()
    if farthest < len(reads) - 1 and reads.diagonal(-1).all() and not runner.model.window:
        return f"No output reads more than {farthest} away. If that is meant, declare `window=`."
    return ""
