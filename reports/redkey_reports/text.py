"""One result as plain text, for the terminal, pytest, Markdown and JUnit."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, zip_longest

from rich.cells import cell_len, set_cell_size

from redkey_reports import wording
from redkey_reports.comparisons import Contrast, comparisons
from redkey_reports.failing import failing_rows
from redkey_reports.panels import without_pictures
from redkey_reports.tables import Table
from redkey_reports.views import WRONG, gaps_table, parts_table, rates_table, view_grid, view_rows
from redkey_reports.wording import cell, printable
from redkey_spec.evidence import Evidence, Gaps, Grid, Parts, Passage, Rate, Rows, Text
from redkey_spec.results import Result

WIDTH = 100
_INDENT = " " * 5
_MOST_COLUMNS = 48
_MOST_RATES = 8
_OPEN, _CLOSE = "⟦", "⟧"  # around scored text
_LEAST_COLUMN = 21  # holds the widest row of the documents' grids, which must not fold


def describe(result: Result, width: int = WIDTH, every_row: bool = False) -> str:
    """The verdict and the claim, what happened, the evidence, and how to repeat it."""
    statement, source = printable(wording.statement(result)), printable(wording.citation(result))
    name = printable(f"{wording.label(result).upper()} {result.claim}   ")
    remarks = wording.remarks(result)
    if (room := width - len(name + statement)) >= len(source) + 3:
        lines = [(name + statement + source.rjust(room)).rstrip()]
    else:
        lines = wrap(statement, width, name) or [name.rstrip()]
        remarks += [f"Source: {source}"] if source else []
    lines += wrap(result.message, width, _INDENT)
    narrow = result.verdict.broken and not every_row
    evidence, left_out = failing_rows(result.evidence) if narrow else (result.evidence, 0)
    lines += (f"{_INDENT}  {line}".rstrip() for line in _drawn(evidence, width - 7))
    if left_out:
        lines.append(f"{_INDENT}  ({wording.count(left_out, 'other row')} left out)")
    for remark in remarks:
        lines += wrap(remark, width, _INDENT)
    if result.again:  # never wrapped: it is there to be copied
        lines.append(f"{_INDENT}Again: {printable(result.again)}")
    return "\n".join(lines)


def wrap(text: str, width: int, first: str) -> list[str]:
    """`text` in lines that open with `first`, and then with as many spaces."""
    rest = " " * len(first)
    lines: list[str] = []
    for paragraph in printable(text, keep="\n").split("\n"):
        lines += textwrap.wrap(
            paragraph,
            max(width, len(first) + 20),
            initial_indent=rest if lines else first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines


def side_by_side(rows: list[tuple[str, Contrast]], width: int, title: str = "") -> Iterator[str]:
    """Each comparison after its heading, with long values folded within their column."""
    table: list[Sequence[str]] = [(title, "", "expected", "measured", "")]
    left = max(cell_len(head) for head, _ in rows) + max(cell_len(each.name) for _, each in rows)
    column = max((width - left - 9) // 2, _LEAST_COLUMN)  # less the gaps and the mark
    for heading, (name, expected, measured, wrong) in rows:
        folded = (wrap(text, column, "") for text in (expected, measured))
        table += zip_longest([heading], [name], *folded, [WRONG if wrong else ""], fillvalue="")
    return aligned(table)


def aligned(table: Sequence[Sequence[str]], flush_right: bool = False) -> Iterator[str]:
    """In columns of a terminal's cells. The first is flush left, and an empty one takes no room."""
    rows = [[printable(value) for value in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            " " * (width - cell_len(value)) + value
            if flush_right and index
            else set_cell_size(value, width)
            for index, (value, width) in enumerate(zip(row, widths, strict=True))
            if width
        )
        yield "  ".join(cells).rstrip()


def marked_text(passage: Passage, width: int) -> list[str]:
    """Newlines are spelt out, as it matters if they are scored. So are the text's own marks."""
    escapes = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}
    pieces = (printable(piece).translate(escapes) for piece in passage.pieces)
    pairs = zip(pieces, passage.scored, strict=False)
    text = "".join(f"{_OPEN}{piece}{_CLOSE}" if scored else piece for piece, scored in pairs)
    name = f"{printable(passage.name):9} " if passage.name else ""
    return textwrap.wrap(
        text, max(width, 40), initial_indent=name, subsequent_indent=" " * len(name)
    )


def _drawn(evidence: Iterable[Evidence], width: int) -> Iterator[str]:
    for _, group in groupby(evidence, type):
        items = list(group)
        yield from _rates([item for item in items if isinstance(item, Rate)])
        for item in items:
            match item:
                case Rows() if item.expected:
                    yield from _compared(item, width)
                case Grid() if item.tokens:
                    yield from _compared(item, width)
                case Rows():
                    yield from _rows(item, width)
                case Grid():
                    yield from _grid(item, width)
                case Parts():
                    yield from _tabulated(parts_table(item))
                case Gaps():
                    yield from _tabulated(gaps_table(item))
                case Passage():
                    yield from marked_text(item, width)
                case Text():
                    yield from printable(item.text.expandtabs(), keep="\n").splitlines()


def _compared(item: Evidence, width: int) -> Iterator[str]:
    return side_by_side([("", each) for each in comparisons([item])], width)


def _rows(rows: Rows, width: int) -> Iterator[str]:
    """The rows one above the other, folded where they are too wide."""
    shown, caption = view_rows(rows, _MOST_COLUMNS)
    names = [printable(name) for name in rows.rows]
    cells = [map(wording.token, row[shown.start : shown.stop]) for row in rows.rows.values()]
    marks = ["^" if index in rows.marked else "" for index in shown]
    columns = list(zip_longest(*cells, marks, fillvalue=""))
    room = width - max(map(cell_len, names), default=0)
    folds: list[list[tuple[str, ...]]] = [[]]
    for column in columns:
        if folds[-1] and sum(max(map(cell_len, each)) + 2 for each in [*folds[-1], column]) > room:
            folds.append([])
        folds[-1].append(column)
    for fold in folds:
        table = zip([*names, ""], *fold, strict=True)
        yield from filter(str.strip, aligned(list(table), flush_right=True))
    if caption:
        yield caption


def _grid(grid: Grid, width: int) -> Iterator[str]:
    view = view_grid(grid, side=max(4, min(16, (width - 20) // 4)))
    for index, (expected, measured) in enumerate(zip(view.expected, view.measured, strict=True)):
        left, right = ("expected", "measured") if index == 0 else ("", "")
        yield printable(f"{left:8} {' '.join(expected)}    {right:8} {' '.join(measured)}")
    if view.caption:
        yield view.caption


def _rates(rates: list[Rate]) -> Iterator[str]:
    """The rates; of many, those that miss and those over the whole sample come first."""
    ranked = sorted(rates, key=lambda rate: (not wording.misses(rate), bool(rate.by)))
    chosen = {id(rate) for rate in ranked[:_MOST_RATES]}
    if chosen:
        yield from _tabulated(rates_table([rate for rate in rates if id(rate) in chosen]))
    if len(rates) > _MOST_RATES:
        yield f"and {len(rates) - _MOST_RATES:,} more, in the report's statistics"


def _tabulated(table: Table) -> Iterator[str]:
    table = without_pictures(table)
    cells = [[cell(value) for value in row] for row in (table.columns, *table.rows)]
    return aligned(cells, flush_right=True)
