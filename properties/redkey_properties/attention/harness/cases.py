"""Which cases an attention function gets: planned shapes and drawn ones, each in a few ways."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from redkey_properties.attention.harness.caller import AttentionCaller
from redkey_properties.attention.harness.case import (
    PADDINGS,
    TILES,
    AttentionCase,
    longest,
)
from redkey_properties.attention.harness.limits import Limits
from redkey_properties.engine.cases import Cases, towards_one
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.attention import Attention
from redkey_properties.subjects.base import compiles_each_shape

Ways = Callable[[Any, AttentionCase], Sequence[AttentionCase]]  # of a caller and a shape

_GROUPINGS = (4, 2), (6, 3), (3, 3), (6, 2), (8, 4)  # query heads, and how many share a key head


@dataclass
class AttentionCases(Cases[AttentionCase]):
    trial: Trial[Attention]
    ways: Ways = lambda kernel, shape: [shape]
    large: bool = False  # whether the shapes that cost most are tried too
    through: Callable[[Trial[Attention]], AttentionCaller] = AttentionCaller

    def __post_init__(self) -> None:
        self.caller = self.through(self.trial)
        self.limits: Limits = self.caller.limits
        self.subject = self.limits.subject
        shapes = self.limits.planned(self.trial, self.large)
        self._by_shape = [self.ways(self.caller, shape) for shape in shapes]

    def planned(self, examples: Sequence[AttentionCase]) -> list[AttentionCase]:
        return [*examples, *(case for cases in self._by_shape for case in cases)]

    def strategy(self) -> st.SearchStrategy[Any] | None:
        """It gives None for a shape that the claim has no use for."""

        def build(drawn: tuple[Any, ...]) -> AttentionCase | None:
            queries, keys, width, rows, heads, seed, way = drawn
            shape = AttentionCase(queries, keys, width, rows, heads, seed=seed)
            shape = shape if self.allows(shape) else replace(shape, queries=keys)
            cases = self.ways(self.caller, shape)
            return cases[way % len(cases)] if cases else None

        if compiles_each_shape(self.subject):
            return None
        lengths = st.integers(1, min(longest(self.subject), 200))
        widths = st.sampled_from(self.limits.widths)
        rows, heads, seeds = st.integers(1, 2), st.integers(1, 3), st.integers(0, 999)
        return st.tuples(lengths, lengths, widths, rows, heads, seeds, seeds).map(build)

    def draws(self) -> int:
        """A draw is one shape in one way, so a claim with more ways gets more."""
        ways = sum(map(len, self._by_shape)) / len(self._by_shape)
        return round(self.trial.effort(3, 10, 200) * max(ways / 2, 1))

    def allows(self, case: AttentionCase | None) -> bool:
        return case is not None and self.limits.allow(case)

    def smaller(self, case: AttentionCase) -> Iterator[AttentionCase]:
        widths = self.limits.widths
        yield replace(case, rows=1, heads=1, group=1, widths=widths[0])
        yield from (replace(case, padding=""), replace(case, bias=False), replace(case, scale=None))
        yield replace(case, sinks=False)
        edges = (tile + 1 for tile in TILES if tile + 1 < case.keys)
        for keys in sorted({*edges, *towards_one(case.keys)}):
            yield replace(case, queries=min(case.queries, keys), keys=keys)
        yield from (replace(case, queries=queries) for queries in towards_one(case.queries))
        yield from (replace(case, rows=rows) for rows in towards_one(case.rows))
        for heads, group in (1, 1), (2, 1), (2, 2), (4, 2):
            if heads < case.heads and group <= case.group:
                yield replace(case, heads=heads, group=group)
        yield from (replace(case, widths=each) for each in widths if each < case.widths)

    def summary(self, tried: Sequence[AttentionCase], drawn: int) -> Finding:
        if not tried:
            return inconclusive("It takes none of the shapes that would show this.")
        queries, keys = max(case.queries for case in tried), max(case.keys for case in tried)
        widths = ", ".join(map(str, sorted({case.widths for case in tried})))
        return passed(
            f"Held on {len(tried):,} cases: up to {queries:,} queries and {keys:,} keys, at widths "
            f"{widths}. Hypothesis drew {drawn:,} of them."
        )

    def last_word(self, finding: Finding, fails: Callable[[AttentionCase], object]) -> Finding:
        return replace(finding, coverage=f"{self.limits.coverage} {finding.coverage}".strip())


def attention_cases(ways: Ways, **options: Any) -> Callable[[Trial[Attention]], AttentionCases]:
    """For `given`. The options are the fields of `AttentionCases`."""
    return partial(AttentionCases, ways=ways, **options)


def grouped(shape: AttentionCase) -> AttentionCase:
    heads, group = _GROUPINGS[shape.seed % len(_GROUPINGS)]
    return replace(shape, rows=min(shape.rows, 2), heads=heads, group=group)


def with_features(
    subject: Attention, shape: AttentionCase, function: str = "attend"
) -> AttentionCase:
    """Groups and padding in some of the cases, where the subject takes them."""
    if subject.grouped and shape.seed % 3 == 0:
        shape = grouped(shape)
    if subject.accepts(function, "keep") and shape.seed % 2:
        shape = replace(shape, padding=PADDINGS[shape.seed // 2 % len(PADDINGS)])
    return shape


def with_some_sinks(
    subject: Attention, shape: AttentionCase, function: str = "attend"
) -> AttentionCase:
    """For the claims that rest on that of the sinks: those too, in some of the cases."""
    sinks = subject.accepts(function, "sinks") and shape.seed % 7 < 4
    return replace(with_features(subject, shape, function), sinks=sinks)
