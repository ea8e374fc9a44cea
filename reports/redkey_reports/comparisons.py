"""Evidence as lines of text, with what was expected beside what was measured."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len

from redkey_reports import wording
from redkey_reports.views import marked_cells
from redkey_spec.evidence import Evidence, Grid, Parts, Rate, Rows

_MOST_PARTS = 6  # of more, those that agree take one line


class Contrast(NamedTuple):
    name: str
    expected: str
    measured: str
    wrong: bool = False


def comparisons(evidence: Iterable[Evidence]) -> Iterator[Contrast]:
    for item in evidence:
        match item:
            case Parts(expected, dict(measured)):
                yield from _counts(expected, measured)
            case Rows() if item.expected:
                for name in item.expected | item.rows:
                    want, got = (_words(rows.get(name, [])) for rows in (item.expected, item.rows))
                    yield Contrast(name, want, got, want != got)
            case Grid():
                yield from _grid(item)
            case Rate():
                estimate = f"{item.estimate:.1%} ({item.low:.1%}-{item.high:.1%})"
                yield Contrast(item.name, f"{item.expected:.0%}", estimate, wording.misses(item))


def _words(row: Iterable[int | float | str]) -> str:
    return " ".join(map(wording.token, row))


def _counts(expected: dict[str, int], measured: dict[str, int]) -> Iterator[Contrast]:
    counts = {name: (expected.get(name, 0), measured.get(name, 0)) for name in expected | measured}
    equal = {name: want for name, (want, got) in counts.items() if want == got}
    if len(equal) > _MOST_PARTS:
        span = wording.interval(min(equal.values()), max(equal.values()))
        yield Contrast(f"{len(equal)} counts", span, "each as expected")
        counts = {name: pair for name, pair in counts.items() if name not in equal}
    for name, (want, got) in counts.items():
        yield Contrast(name, f"{want:,}", f"{got:,}", want != got)


def _grid(grid: Grid) -> Iterator[Contrast]:
    def under_tokens(cells: Sequence[str]) -> str:
        columns = zip_longest(cells, grid.tokens, fillvalue="")
        return " ".join(cell.ljust(cell_len(token)) for cell, token in columns).rstrip()

    yield Contrast(grid.name, wording.grid_size(grid.expected), wording.grid_size(grid.measured))
    yield Contrast("", " ".join(grid.tokens), " ".join(grid.tokens))
    for word, want, got in zip_longest(
        grid.outputs, grid.expected, marked_cells(grid), fillvalue=""
    ):
        yield Contrast(f"  {word}", under_tokens(want), under_tokens(got))
