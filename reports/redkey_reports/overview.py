"""What is shown even though it held: the documents' figures, a model's grids, a decoded row."""

import re
from collections.abc import Iterable, Iterator

from redkey_reports import wording
from redkey_reports.comparisons import Contrast, comparisons
from redkey_reports.text import marked_text, side_by_side, wrap
from redkey_spec.evidence import Grid, Passage
from redkey_spec.results import DEFINING_TOPICS, WITH_AN_ORIGINAL, Result, Verdict

FIGURES_TITLE = "The documents' figures"
_HELD_ON = re.compile(r"Held (?:on|for) (\d{1,3}(?:,\d{3}){0,5})\b")


def is_figure(result: Result) -> bool:
    return result.topic == "figures"


def figures_as_text(results: Iterable[Result], width: int) -> str:
    """One table of all the figures, expected beside measured. Empty if there are none."""
    rows: list[tuple[str, Contrast]] = []
    figures = list(filter(is_figure, results))
    label_width = max((len(wording.label(result)) for result in figures), default=0)
    for result in figures:
        title = f"  {wording.label(result):{label_width}}  {result.claim.partition('.')[2]}"
        found = list(comparisons(result.evidence)) or [Contrast("", "", result.message)]
        rows += zip([title, *[""] * (len(found) - 1)], found, strict=True)
    return "\n".join(side_by_side(rows, width, FIGURES_TITLE)) if rows else ""


def reach(results: Iterable[Result]) -> str:
    """How hard one claim was tried: the comparison with an original, or else the most tried."""

    def rank(result: Result) -> tuple[bool, int]:
        tried = _HELD_ON.match(result.message)
        return result.claim in WITH_AN_ORIGINAL, int(tried[1].replace(",", "")) if tried else 0

    best = max((r for r in results if r.earns_ok and r.message), key=rank, default=None)
    if best is None:
        return ""
    first_sentence = re.split(r"(?<=\.)\s", best.message)[0]
    return f"{best.claim}: {first_sentence}"


def own_grids(results: Iterable[Result]) -> dict[str, Grid]:
    """The grid that one subject's passes measured, by topic. A topic's claims share theirs."""
    return {
        result.topic: item
        for result in results
        if result.topic in (*DEFINING_TOPICS, "attention") and result.verdict is Verdict.PASS
        for item in result.evidence
        if isinstance(item, Grid)
    }


def decoded_row(results: Iterable[Result]) -> Passage | None:
    """Of the batches that one subject's passes read, if it has a tokenizer."""
    evidence = (item for result in results if result.verdict.held for item in result.evidence)
    return next((item for item in evidence if isinstance(item, Passage)), None)


def scored_share(results: Iterable[Result]) -> str:
    return next((r.message for r in results if r.claim == "stream.scored" and r.verdict.held), "")


def what_is_learnt(results: list[Result], width: int) -> Iterator[str]:
    yield from wrap(scored_share(results), width, "")
    if passage := decoded_row(results):
        yield from marked_text(passage, width)
