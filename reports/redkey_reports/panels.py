"""The parts that a page or a Markdown file is made of, free of either's syntax."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from redkey_reports.tables import Table, is_drawable


@dataclass(frozen=True)
class Span:
    """A table cell that is a picture. Places are in percent of its width."""

    low: float
    value: float
    high: float
    target: float | None = None  # where the value should be
    bar: bool = False  # drawn from zero, rather than as a point in its interval


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    low: float
    high: float


@dataclass(frozen=True)
class Chart:
    """Lines with bands. Only the axes' names reach Matplotlib, so they must be our own words."""

    title: str
    x_name: str
    y_name: str
    lines: dict[str, list[Point]]
    logarithmic: bool = False  # in both axes
    log_y: bool = False


@dataclass(frozen=True)
class Panel:
    title: str = ""
    notes: Sequence[str] = ()
    figures: dict[str, str] = field(default_factory=dict)  # headline numbers, by what they count
    charts: Sequence[Chart] = ()
    table: Table | None = None
    folded: bool = False  # detail, which opens on request


def intervals(estimates: Iterable[tuple[float, ...]]) -> list[Span | None]:
    """Each (low, value, high) or (low, value, high, target), on one scale that holds them all."""
    estimates = list(estimates)
    finite = [number for numbers in estimates for number in numbers if is_drawable(number)]
    least, most = min(finite, default=0), max(finite, default=0)

    def place(number: float) -> float:
        share = (min(max(number, least), most) - least) / (most - least) if most > least else 0.5
        return round(4 + 92 * share, 1)

    def span(low: float, value: float, high: float, target: float | None = None) -> Span:
        return Span(
            place(low), place(value), place(high), None if target is None else place(target)
        )

    return [None if any(map(math.isnan, each)) else span(*each) for each in estimates]


def bar(value: float, whole: float, target: float | None = None) -> Span:
    def place(number: float) -> float:
        return round(100 * min(max(number, 0), whole) / whole, 1) if whole > 0 else 0

    return Span(0, place(value), place(value), None if target is None else place(target), bar=True)


def without_pictures(table: Table) -> Table:
    """The columns that have something to say in words."""
    kept = [
        index
        for index in range(len(table.columns))
        if any(not isinstance(row[index], Span | None) and row[index] != "" for row in table.rows)
    ]
    rows = [tuple(row[index] for index in kept) for row in table.rows]
    return Table(tuple(table.columns[index] for index in kept), rows)
