"""A whole run as plain text: a short block for each subject, each failure in full, the counts."""

from collections.abc import Iterator

from redkey_reports import wording
from redkey_reports.tables import grouped
from redkey_reports.text import WIDTH, describe, wrap
from redkey_reports.wording import printable
from redkey_spec.results import Result, Run, Verdict

_BRIEF = ("pass", "variant", "known fail", "known error", "inconclusive", "skipped")
_MOST_NAMED = 4  # claims in one line; more are counted by topic


def summarise(run: Run, width: int = WIDTH, verbose: bool = False) -> str:
    blocks = []
    for subject, results in grouped(run.results, lambda result: result.subject).items():
        blocks.append(printable(subject) if verbose else briefly(subject, results, width))
        blocks += (
            describe(r, width) for r in results if verbose or r.alarming or r.unexpected_pass
        )
    return "\n\n".join([*blocks, wording.closing_line(run)])


def briefly(subject: str, results: list[Result], width: int) -> str:
    """A subject's name, above those of its results that need no attention."""
    by_label = grouped(results, wording.label)
    labels = [label for label in _BRIEF if label in by_label]
    lines = [printable(subject)]
    for label in labels:
        for line in _lines(label, by_label[label]):
            lines += wrap(printable(line), width, f"  {label:{max(map(len, labels))}}  ")
    return "\n".join(lines)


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
