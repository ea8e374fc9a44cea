"""A run as GitHub's Markdown, short enough for a pull request's comment or a CI summary."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from redkey_reports import wording
from redkey_reports.measurements import sections
from redkey_reports.overview import FIGURES_TITLE, figures_as_text
from redkey_reports.panels import Panel, without_pictures
from redkey_reports.roster import MOST_IN_FULL, roster
from redkey_reports.summary import briefly
from redkey_reports.tables import Table, grouped
from redkey_reports.targets import by_target
from redkey_reports.text import WIDTH, describe
from redkey_spec.results import UNFINISHED, Result, Run, Verdict

MOST_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_MOST_FAILURES = 10
_MOST_ROWS = 40
# Text that nothing can read as markup, a link, an emoji, a mention or a reference.
_PLAIN = re.compile(
    r"(?!.*www\.)([a-z0-9]([a-z0-9 ,;.%()=+'-]|: |(?<=[a-z0-9])_(?=[a-z0-9]))*)?", re.I
)


def to_markdown(run: Run) -> str:
    facts = ", ".join(f"{key} {value}" for key, value in wording.circumstances(run).items())
    blocks, room = [], MOST_CHARACTERS - len(facts)
    for block in _blocks(run):
        if (room := room - len(block) - 2) < 0:
            blocks.append("The rest is in index.html.")
            break
        blocks.append(block)
    return "\n\n".join([*blocks, _inline(facts)]) + "\n"


def _blocks(run: Run) -> Iterator[str]:
    yield f"## redkey: {_inline(wording.headline(run))}"
    yield _inline(wording.closing_line(run))
    if run.stopped:
        yield _fenced(wording.printable(run.stopped, keep="\n"))
    if len(targets := by_target(run)) > MOST_IN_FULL:
        yield _table(roster(targets))
    for target, message in run.unloaded.items():
        yield f"### {'Unfinished' if message == UNFINISHED else 'Not loaded'}: {_inline(target)}"
        yield _fenced(wording.printable(message, keep="\n"))
    if figures := figures_as_text(run.results, WIDTH):
        yield f"### {FIGURES_TITLE}"
        yield _fenced(figures)
    measured = sections(run)
    if "changes" in measured:
        yield from _section("changes", measured.pop("changes"))
    alarming = [result for result in run.results if result.alarming]
    for result in alarming[:_MOST_FAILURES]:
        yield f"### {_inline(result.subject)}: {_inline(result.claim)}"
        yield _fenced(describe(result))
    if rest := [(r.subject, r.claim, r.verdict) for r in alarming[_MOST_FAILURES:]]:
        yield "### Also broken"
        yield _table(Table(("subject", "claim", "verdict"), rest))
    if mended := [(r.subject, r.claim) for r in run.results if r.unexpected_pass]:
        yield "### Listed as known failures, but held"
        yield _table(Table(("subject", "claim"), mended))
    yield from _subjects(grouped(run.results, lambda result: result.subject))
    for name, panels in measured.items():
        yield from _section(name, panels)


def _subjects(subjects: dict[str, list[Result]]) -> Iterator[str]:
    if len(subjects) > 1:
        rows = [
            (name, *(sum(r.verdict is v and r.applies for r in results) or None for v in Verdict))
            for name, results in subjects.items()
        ]
        yield _table(Table(("subject", *Verdict), rows))
    if 0 < len(subjects) <= _MOST_ROWS:
        lines = "\n\n".join(
            briefly(name, results, WIDTH, every_skip=True) for name, results in subjects.items()
        )
        title = "<summary>What held, and what was not checked</summary>"
        yield f"<details>{title}\n\n{_fenced(lines)}\n\n</details>"


def _section(name: str, panels: list[Panel]) -> Iterator[str]:
    yield f"### {_inline(wording.title(name))}"
    for panel in panels:
        if panel.folded:
            continue
        if panel.title:
            yield f"#### {_inline(panel.title)}"
        yield from map(_inline, panel.notes)
        if panel.figures:
            yield "\n".join(f"- {_inline(n)} {_inline(what)}" for what, n in panel.figures.items())
        if panel.charts:
            yield "See the charts in index.html."
        if panel.table:
            yield _table(panel.table)


def _table(table: Table) -> str:
    def line(values: Iterable[Any]) -> str:
        cells = (_inline(wording.cell(value)).replace("|", r"\|") for value in values)
        return f"| {' | '.join(cells)} |"

    table = without_pictures(table)
    rule = "".join("| --: " if numeric else "| :-- " for numeric in table.numeric)
    lines = [line(table.columns), f"{rule}|", *map(line, table.rows[:_MOST_ROWS])]
    if (more := len(table.rows) - _MOST_ROWS) > 0:
        lines += ["", f"And {wording.count(more, 'more row')}, in index.html."]
    return "\n".join(lines)


def _inline(text: str) -> str:
    """`text` as it is where that is safe, and else as code, in which nothing is interpreted."""
    text = wording.printable(text)
    if _PLAIN.fullmatch(text):
        return text
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def _fenced(text: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}text\n{text}\n{ticks}"


def _ticks(text: str, least: int) -> str:
    """More backticks than `text` has in a row."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
