"""What a result can show. Each kind is plain data, so that it can be stored and drawn anywhere."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rows:
    """Labelled token rows, to be read one above the other."""

    rows: dict[str, list[int | float | str]]
    marked: tuple[int, ...] = ()  # the columns to look at
    expected: dict[str, list[int | float | str]] = field(default_factory=dict)  # where it is known


@dataclass(frozen=True)
class Grid:
    """Which outputs (rows) read which tokens (columns).

    Each row is a string: `#` reads, `.` does not, `?` is free or was not measured.
    """

    expected: list[str]
    measured: list[str]
    name: str = ""
    outputs: tuple[str, ...] = ()  # the word of each row, where the tokens are words
    tokens: tuple[str, ...] = ()  # and of each column


@dataclass(frozen=True)
class Rate:
    """An estimated share or mean, held against the value that it should have."""

    name: str
    expected: float
    estimate: float
    low: float
    high: float
    samples: int
    p_value: float
    detectable: float  # the smallest deviation that this sample would almost surely have shown
    by: str = ""  # what a series of rates varies, such as "length" or "position"
    at: str = ""  # this rate's place in that series
    # The range that is allowed. `expected` is the point in it that is nearest to the estimate.
    least: float | None = None
    most: float | None = None


@dataclass(frozen=True)
class Parts:
    """Parameter counts by part. `measured` is None where parts can't be told apart."""

    expected: dict[str, int]
    measured: dict[str, int] | None = None


@dataclass(frozen=True)
class Text:
    """Lines that keep their layout, such as a traceback."""

    text: str


@dataclass(frozen=True)
class Passage:
    """Decoded text, in pieces that are scored or not."""

    pieces: list[str]
    scored: list[bool]
    name: str = ""


@dataclass(frozen=True)
class Gaps:
    """How far a model is from its original, and how far it may be, along its modules or a row."""

    along: str  # "module" or "position"
    places: list[str]
    gaps: list[float]
    bounds: list[float]
    first: int | None = None  # the place to look at


Evidence = Gaps | Rows | Grid | Rate | Parts | Text | Passage
