"""What to draw of a piece of evidence, whatever it is drawn with."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

from redkey_reports import wording
from redkey_reports.panels import Chart, Panel, Point, bar, intervals
from redkey_reports.tables import Table, grouped, is_drawable
from redkey_spec.evidence import Evidence, Gaps, Grid, Parts, Rate, Rows

WRONG = "X"
_MOST_GAPS = 12  # rows of a table


@dataclass(frozen=True)
class GridView:
    """A grid, or the part of a large one that lies around its first wrong cell."""

    expected: list[str]
    measured: list[str]  # a wrong cell is WRONG
    outputs: range
    tokens: range
    caption: str  # empty unless the grid was cut


def marked_cells(grid: Grid) -> list[str]:
    """The measured rows, in which a wrong cell is WRONG."""
    pairs = zip_longest(grid.expected, grid.measured, fillvalue="")
    return ["".join(map(_mark, want.ljust(len(got)), got)) for want, got in pairs]


def view_grid(grid: Grid, side: int) -> GridView:
    pairs = list(zip_longest(grid.expected, grid.measured, fillvalue=""))
    width = max((len(row) for pair in pairs for row in pair), default=0)
    marked = marked_cells(grid)
    top, left = next(
        ((i, row.index(WRONG)) for i, row in enumerate(marked) if WRONG in row), (0, 0)
    )
    outputs, tokens = around(top, side, len(pairs)), around(left, side, width)

    def cut(rows: list[str]) -> list[str]:
        shown = rows[outputs.start : outputs.stop]
        return [row[tokens.start : tokens.stop].ljust(len(tokens), "?") for row in shown]

    caption = ""
    if max(len(pairs), width) > side:
        wrong = sum(row.count(WRONG) for row in marked)
        caption = (
            f"Outputs {_span(outputs)} and tokens {_span(tokens)} of {len(pairs)} x {width}"
            + (f"; wrong cells in all: {wrong:,}." if wrong else ".")
        )
    return GridView(cut([want for want, _ in pairs]), cut(marked), outputs, tokens, caption)


def view_rows(rows: Rows, most: int) -> tuple[range, str]:
    """The columns to show, around the first marked one, and a caption if that is not all."""
    length = max(map(len, rows.rows.values()), default=0)
    columns = around(min(rows.marked, default=0), most, length)
    return columns, f"Columns {_span(columns)} of {length:,}." if length > most else ""


def parts_table(parts: Parts) -> Table:
    expected, measured = parts.expected, parts.measured
    most = max([*expected.values(), *(measured or {}).values()], default=0)
    if measured is None:
        rows = [(name, f"{want:,}", bar(want, most)) for name, want in expected.items()]
        return Table(("part", "expected", ""), rows)
    counts = [(name, expected.get(name, 0), measured.get(name, 0)) for name in expected | measured]
    return Table(
        ("part", "expected", "measured", "", "off by"),
        [
            (
                name,
                f"{want:,}",
                f"{got:,}",
                bar(got, most, want),
                "" if got == want else f"{got - want:+,}",
            )
            for name, want, got in counts
        ],
    )


def gaps_table(item: Gaps) -> Table:
    """Of many, those around the first departure, or else some from end to end."""
    rows = list(zip(item.places, item.gaps, item.bounds, strict=False))
    if item.along == "module":
        rows = rows[max((item.first or 0) - 3, 0) :][:6]
    rows = rows[:: -(-len(rows) // _MOST_GAPS) or 1]
    cells = [
        (place, f"{gap:.1e}", f"{bound:.1e}", "" if gap <= bound else WRONG)
        for place, gap, bound in rows
    ]
    return Table((item.along, "gap", "rounding", ""), cells)


def gaps_chart(item: Gaps) -> Chart:
    by_position = item.along == "position" and all(place.isdecimal() for place in item.places)
    places = [float(place) if by_position else index for index, place in enumerate(item.places)]

    floor = min(filter(None, item.bounds), default=0) / 1000  # a log scale has no place for 0

    def line(values: list[float]) -> list[Point]:
        pairs = zip(places, (max(value, floor) for value in values), strict=False)
        return [Point(x, y, y, y) for x, y in pairs if is_drawable(y) and y > 0]

    lines = {"gap": line(item.gaps), "what rounding explains": line(item.bounds)}
    title, x_name = ("Along the row", "position") if by_position else ("Along the layers", "tensor")
    return Chart(
        title, x_name, "gap", {name: each for name, each in lines.items() if each}, log_y=True
    )


def rate_panels(evidence: Iterable[Evidence]) -> list[Panel]:
    """A table of the rates over the whole sample, and one for each series of rates."""
    rates = sorted((item for item in evidence if isinstance(item, Rate)), key=lambda r: bool(r.by))
    series = grouped(rates, lambda rate: f"{rate.name}, by {rate.by}" if rate.by else "")
    return [
        Panel(title, table=rates_table(alike, series=bool(title)))
        for title, alike in series.items()
    ]


def rates_table(rates: list[Rate], series: bool = False) -> Table:
    """A series is drawn as it is; rates of different things, relative to what is expected."""
    numbers = [(rate.low, rate.estimate, rate.high, rate.expected) for rate in rates]
    spans = intervals(numbers if series else map(_relative, numbers))
    rows = [
        (
            rate.at if series else wording.rate_name(rate),
            *(wording.allowed(rate), rate.estimate, span, wording.interval(rate.low, rate.high)),
            *(rate.samples, WRONG if wording.misses(rate) else ""),
        )
        for rate, span in zip(rates, spans, strict=True)
    ]
    first = rates[0].by if series else "rate"
    return Table((first, "expected", "measured", "", "interval", "samples", ""), rows)


def _relative(numbers: tuple[float, ...]) -> tuple[float, ...]:
    expected = numbers[-1]
    return tuple((number - expected) / (abs(expected) or 1) for number in numbers)


def _mark(expected: str, measured: str) -> str:
    return WRONG if {expected, measured} == {"#", "."} else measured


def around(centre: int, size: int, length: int) -> range:
    """Up to `size` of the indices below `length`, as nearly centred as the ends allow."""
    start = max(0, min(centre - size // 2, length - size))
    return range(start, min(start + size, length))


def _span(indices: range) -> str:
    return f"{indices.start}-{indices.stop - 1}"
