"""A failure's evidence, less the rows of its tables that are as they should be."""

from collections.abc import Sequence
from dataclasses import replace

from redkey_reports.wording import misses
from redkey_spec.evidence import Evidence, Gaps, Parts, Rate


def failing_rows(evidence: Sequence[Evidence]) -> tuple[list[Evidence], int]:
    """What is left, and how many rows were left out. A table with no wrong row stays whole."""
    some_miss = any(isinstance(item, Rate) and misses(item) for item in evidence)
    left = [
        _narrowed(item)
        for item in evidence
        if not (some_miss and isinstance(item, Rate) and not misses(item))
    ]
    return left, sum(map(_height, evidence)) - sum(map(_height, left))


def _narrowed(item: Evidence) -> Evidence:
    match item:
        case Parts(want, dict(got)):
            if wrong := [name for name in want | got if want.get(name, 0) != got.get(name, 0)]:
                return Parts(*({name: each.get(name, 0) for name in wrong} for each in (want, got)))
        case Gaps():
            rows = zip(item.places, item.gaps, item.bounds, strict=False)
            departing = [row for row in list(rows)[item.first or 0 :] if not row[1] <= row[2]]
            if departing:
                places, gaps, bounds = map(list, zip(*departing, strict=True))
                return replace(item, places=places, gaps=gaps, bounds=bounds, first=0)
    return item


def _height(item: Evidence) -> int:
    match item:
        case Parts():
            return len(item.expected | (item.measured or {}))
        case Gaps():
            return len(item.places)
    return int(isinstance(item, Rate))
