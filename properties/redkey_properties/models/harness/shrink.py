"""From a case that fails to the smallest one, and the conditions under which the claim holds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from hypothesis import strategies as st

from redkey_properties.engine.findings import Finding, skipped
from redkey_properties.engine.search import falsify
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import optional_arguments

T = TypeVar("T")

RULED_OUT = skipped("The claim is not about this case, or a known failure may explain it.")

_DRAWS = 60  # among which the failing case itself all but surely is
_SHRINKS = 400  # most repeat a case, which costs no call
_SHORT = 6  # up to this length, other sides of padding are worth trying
_EFFORT = 3  # a smaller case must not pass only for being sampled more thinly


def shrink(
    runner: ModelCaller,
    outcome: Callable[[ModelCase], Finding | None],
    case: ModelCase,
    first: Finding,
) -> tuple[ModelCase, Finding]:
    """`outcome` tries a case, and is nothing where the claim holds."""
    found = case = replace(case, effort=_EFFORT)

    def fails(candidate: ModelCase) -> Finding | None:
        finding = outcome(candidate)
        return finding if finding and finding.verdict is first.verdict else None

    @cache
    def failure(candidate: ModelCase) -> Finding | None:
        return first if candidate == found else fails(candidate)

    # Hypothesis shrinks only what it drew, so it draws among cases that are mostly this one.
    cases = _no_larger(found, optional_arguments(runner))
    case, finding = falsify(runner.trial, cases, failure, _DRAWS, _SHRINKS) or (found, first)

    def holds_in(other: ModelCase) -> bool:
        """One input may pass by luck of where its padding fell, so a condition takes several."""
        longer = (0, 0, 3, 3) if other.padding != case.padding else (0, 0, 0)
        for turn, extra in enumerate(longer):
            found = outcome(replace(other, layout=other.layout + turn, length=other.length + extra))
            if found and (found is not RULED_OUT or turn == 0):
                return False
        return True

    # If it comes and goes, it means little that a neighbour or a smaller case holds.
    if not (fails(case.redrawn(1)) and fails(case.redrawn(2))):
        return case, finding
    conditions = [condition for condition, other in _contrasts(runner, case) if holds_in(other)]
    # Other claims compare it with the cases of `forward`, whose source is what `encode` reads.
    smallest = case if runner.function == "forward" else replace(case, length=1, source=case.length)
    return case, replace(finding, notes=(*conditions, *finding.notes), smallest=smallest)


def _no_larger(case: ModelCase, every: tuple[str, ...]) -> st.SearchStrategy[ModelCase]:
    """Cases that are no larger than this one in any respect."""

    def up_to(options: Sequence[T]) -> st.SearchStrategy[T]:
        """One of the options, the simplest first. Four draws in five give the last."""
        last = len(options) - 1
        return st.integers(0, 5 * last).map(lambda index: options[min(index, last)])

    def build(
        length: int, rows: int, source: int, changes: dict[str, Any], *dropped: str
    ) -> ModelCase:
        optional = tuple(name for name in case.optional if name not in dropped)
        smaller = replace(replace(case, optional=optional), **changes)
        return _resized(smaller, length=length, rows=rows, source=source)

    paddings: list[dict[str, Any]] = [{"padding": "none"}]
    if case.padding != "none":  # it brings arguments with it, which may be the real trigger
        sides = ("right", "left", "mixed") if case.padding == "mixed" else (case.padding,)
        paddings += [{"padding": "none", "optional": every}, *({"padding": x} for x in sides)]
    changes = st.builds(
        lambda padding, prefix, documents: {**padding, "prefix": prefix, "documents": documents},
        up_to(paddings),
        up_to(sorted({0, case.prefix})),
        up_to(range(1, case.documents + 1)),
    )
    sizes = (up_to(range(min(n, 1), n + 1)) for n in (case.length, case.rows, case.source))
    return st.builds(build, *sizes, changes, *(up_to([name, ""]) for name in case.optional))


def _resized(case: ModelCase, **sizes: int) -> ModelCase:
    """Other sizes, keeping what the sizes had in common."""
    length = sizes.get("length", case.length)
    source = sizes.get("source", length if case.source == case.length else case.source)
    return replace(
        case,
        length=length,
        source=source,
        rows=sizes.get("rows", case.rows),
        documents=min(case.documents, max(length, 2)),
        prefix=min(case.prefix, max(length - 1, 2)),
    )


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)


def _contrasts(runner: ModelCaller, case: ModelCase) -> Iterator[tuple[str, ModelCase]]:
    """Neighbouring cases, each with what it would mean if the claim held there."""
    if case.padding != "none":
        yield "Holds without padding; fails with it.", replace(case, padding="none")
    for side in runner.sides[:2]:
        if side != case.padding and case.length <= _SHORT:
            fails = "without" if case.padding == "none" else f"with {case.padding}"
            note = f"Holds with {side} padding; fails {fails} padding."
            yield note, replace(case, padding=side, rows=max(case.rows, 2))
    if case.rows > 1:
        fewer = replace(case, rows=case.rows - 1)
        yield f"Holds at batch size {fewer.rows}; fails at {case.rows}.", fewer
    if case.rows == case.length:
        note = "Fails when the batch size equals the length; holds with one more row."
        yield note, replace(case, rows=case.rows + 1)
    if case.source == case.length > 1:
        note = "Fails when source and target are equally long; holds with a longer source."
        yield note, replace(case, source=case.source + 1)
    if case.length > 4:
        note = f"Holds at length {case.length - 1:,}; fails at {case.length:,}."
        yield note, _resized(case, length=case.length - 1)
    if case.source > 4 and case.source != case.length:
        note = f"Holds for a source of {case.source - 1:,} tokens; fails for {case.source:,}."
        yield note, replace(case, source=case.source - 1)
    if case.prefix:
        yield "Holds without a two-way prefix.", replace(case, prefix=0)
    if case.documents > 1:
        yield "Holds for a single document.", replace(case, documents=1)
    for name in optional_arguments(runner):
        if name in case.optional:
            fewer = replace(case, optional=_without(case.optional, name))
            yield f"Holds without `{name}`; fails when it is passed.", fewer
        else:
            more = replace(case, optional=(*case.optional, name))
            yield f"Holds when `{name}` is passed; fails without it.", more
