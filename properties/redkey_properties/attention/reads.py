"""Who reads whom: rows and heads, and then queries and keys, which is measured exactly."""

from dataclasses import replace

import numpy as np

from redkey_properties.attention.cases import AttentionCase, longest
from redkey_properties.attention.noise import difference
from redkey_properties.attention.runner import AttentionRunner, attention_probe
from redkey_properties.attention.search import Search
from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.engine.registry import declared
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.attention import Attention
from redkey_spec.attention_equation import AttentionInputs, visible
from redkey_spec.claim import CallableClaim
from redkey_spec.claims import attention
from redkey_spec.evidence import Grid
from redkey_spec.inputs import Mask

_NOTHING = 1e-30  # a fast exponential may stop at the smallest normal number, and not at 0
_MOST_CALLS = 3  # for one grid
_SHOWN = 12, 24  # queries and keys
_OTHERS = 200  # times as large are the other heads' queries, which would win a shared maximum


@attention_probe(attention.output)
def output(trial: Trial[Attention]) -> Finding:
    runner = AttentionRunner(trial)

    def returns(case: AttentionCase) -> None:
        runner.attend(runner.inputs(case))

    return Search(runner, returns, explains=False).run()


@attention_probe(attention.alone)
def alone(trial: Trial[Attention]) -> Finding:
    runner = AttentionRunner(trial)

    def unmoved(case: AttentionCase) -> Finding | None:
        inputs = runner.inputs(case)
        others = runner.inputs(replace(case, size=_OTHERS, seed=case.seed + 1))
        row, head = np.indices((case.rows, case.heads))
        for what, index in ("rows", row), ("heads", head):
            if not index.any():
                continue
            same = attention.alone(runner.attend, inputs, others, (index + case.seed) % 2 == 0)
            if found := difference(same.one, same.other, runner.subject, inputs):
                return failed(f"On {case}, after a change to the other {what}, an output {found}.")
        return None

    return Search(runner, unmoved, lambda c: [c] * (c.rows * c.heads > 1), explains=False).run()


def measure(runner: AttentionRunner, case: AttentionCase) -> tuple[Mask, Mask]:
    """[T,S]: which keys are read; and [S]: which were measured.

    All scores are 0, and W keys at a time have a one-hot value. The outputs are then the weights.
    """
    subject = runner.subject
    width = max(subject.head_widths)
    query, key = (np.zeros((1, 1, length, width)) for length in (case.queries, case.keys))
    read, measured = visible(subject, case.queries, case.keys), np.zeros(case.keys, bool)
    starts = list(range(0, case.keys, width))
    if len(starts) > _MOST_CALLS:  # the planned cases have their edges near both ends
        starts = [0, starts[1 + case.seed % (len(starts) - 2)], case.keys - width]
    for start in starts:
        keys = np.arange(start, min(start + width, case.keys))
        value = np.zeros_like(key)
        value[0, 0, keys, keys - start] = 1
        weights = runner.attend(AttentionInputs(query, key, value))[0, 0, :, : len(keys)]
        # NaN says nothing of who is read, and is for the later claims.
        read[:, keys] = np.where(np.isnan(weights), read[:, keys], abs(weights) > _NOTHING)
        measured[keys] = np.isfinite(weights).any(axis=0)
    return read, measured


def _grid(expected: Mask, read: Mask, measured: Mask, near: tuple[int, int] = (0, 0)) -> Grid:
    queries, keys = (
        range(size)[max(min(middle - most // 2, size - most), 0) :][:most]
        for size, middle, most in zip(read.shape, near, _SHOWN, strict=True)
    )

    def lines(cells: np.ndarray) -> list[str]:
        return ["".join(row) for row in cells[np.ix_(queries, keys)]]

    part = f"queries {queries[0]} to {queries[-1]}, keys {keys[0]} to {keys[-1]}"
    return Grid(
        lines(np.where(expected, "#", ".")),
        lines(np.where(measured, np.where(read, "#", "."), "?")),
        part if (len(queries), len(keys)) != read.shape else "",
    )


def _check_grids(
    trial: Trial[Attention], rule: CallableClaim[[Attention, Mask], Mask], below: float
) -> tuple[Finding, int]:
    """On the lengths below a limit. Also returns the longest that was tried."""
    runner, subject = AttentionRunner(trial), trial.subject
    grids: dict[tuple[int, int], Grid] = {}

    def reads_rightly(case: AttentionCase) -> Finding | None:
        read, measured = measure(runner, case)
        holds = rule(subject, read)
        if not measured.any():
            return failed(f"On {case}, with scores of 0, no output is finite.")
        if holds.all():
            if max(read.shape) <= min(_SHOWN):
                grids[case.queries, case.keys] = _grid(read, read, measured)
            return None
        query, key = np.argwhere(~holds)[0].tolist()
        verb = "reads" if read[query, key] else "does not read"
        return failed(
            f"With T={case.queries} and S={case.keys}, query {query} {verb} key {key}.",
            _grid(read ^ ~holds, read, measured, (query, key)),
        )

    def one_head(shape: AttentionCase) -> list[AttentionCase]:
        case = replace(shape, rows=1, heads=1, width=max(subject.head_widths))
        return [case] * (max(case.queries, case.keys) < below)

    search = Search(runner, reads_rightly, one_head, large=True)
    finding = search.run()
    worked_examples = [(9, 9)] if rule is attention.window else [(5, 2), (4, 4)]
    shown = [grids[shape] for shape in worked_examples if shape in grids and finding.verdict.held]
    sides = (max(c.queries, c.keys if subject.align == "end" else 0) for c in search.tried)
    return finding.plus(*shown[-1:] if subject.causal else shown[:1]), max(sides)


@attention_probe(attention.reads)
def reads(trial: Trial[Attention]) -> Finding:
    return _check_grids(trial, attention.reads, trial.subject.window or np.inf)[0]


def _has_window(subject: Attention) -> str:
    if subject.window and subject.window >= longest(subject):
        return "The window is no shorter than max_length, so it hides nothing."
    return declared("window")(subject)


@attention_probe(attention.window, needs=_has_window)
def window(trial: Trial[Attention]) -> Finding:
    finding, tried = _check_grids(trial, attention.window, np.inf)
    if finding.verdict.held and tried <= (trial.subject.window or 0):
        return inconclusive("An input beyond the window would be too large. Try a shorter one.")
    return finding
