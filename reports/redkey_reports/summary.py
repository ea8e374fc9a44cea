"""A whole run as plain text: a short block for each subject, each failure in full, the counts."""

from collections.abc import Iterator

from redkey_reports import wording
from redkey_reports.tables import grouped
from redkey_reports.text import WIDTH, describe, wrap
from redkey_reports.wording import printable
from redkey_spec.results import Result, Run, Verdict

_MOST_NAMED = 4  # claims in one line; more are counted by topic


def summarise(run: Run, width: int = WIDTH, verbose: bool = False) -> str:
    if not wording.is_judged(run):
        sizes = (f"{name} ({wording.count(len(rows), 'row')})" for name, rows in run.tables.items())
        return printable(f"Tables: {', '.join(sizes)}")
    blocks = []
    for subject, results in grouped(run.results, lambda result: result.subject).items():
        full = [r for r in results if verbose or r.alarming or r.unexpected_pass]
        brief = [] if verbose else [r for r in results if not (r.alarming or r.unexpected_pass)]
        blocks.append("\n".join([printable(subject), *_briefly(brief, width)]))
        blocks += (describe(result, width) for result in full)
    return "\n\n".join([*blocks, f"{wording.conclusion(run)}. {wording.tally(run.results)}."])


def _briefly(results: list[Result], width: int) -> Iterator[str]:
    by_label = grouped(results, wording.label)
    margin = max(map(len, by_label), default=0)
    order = [Verdict.PASS, Verdict.VARIANT, "known fail", "known error"]
    for label in [*order, Verdict.INCONCLUSIVE, Verdict.SKIPPED]:
        for line in _lines(label, by_label.get(label, [])):
            yield from wrap(printable(line), width, f"  {label:{margin}}  ")


def _lines(label: str, results: list[Result]) -> Iterator[str]:
    if label == Verdict.PASS:
        for topic, held in grouped(results, lambda result: result.topic).items():
            yield f"{topic}: " + ", ".join(result.claim.partition(".")[2] for result in held)
    elif label == Verdict.VARIANT:
        yield from (f"{r.claim} ({r.variant}): {r.message}" for r in results)
    else:
        for reason, alike in grouped(results, _reason).items():
            yield f"{_named(alike)}: {reason}" if reason else _named(alike)


def _reason(result: Result) -> str:
    return result.expected if result.verdict.broken else result.message


def _named(results: list[Result]) -> str:
    topics = grouped(results, lambda result: result.topic)
    if len(topics) > _MOST_NAMED:
        return f"{len(results)} claims"
    return ", ".join(
        f"{topic} ({len(alike)})" if len(alike) > 1 else alike[0].claim
        for topic, alike in topics.items()
    )
