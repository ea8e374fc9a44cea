"""A whole run as plain text: a short block for each subject, each failure in full, the counts."""

from collections.abc import Iterator

from redkey_reports import wording
from redkey_reports.tables import grouped
from redkey_reports.text import WIDTH, describe, wrap
from redkey_reports.wording import printable
from redkey_spec.results import Result, Run, Verdict

_BRIEF = ("pass", "variant", "known fail", "known error", "inconclusive", "skipped")
_MOST_TOPICS = 4  # that are named beside one reason
_MOST_HINTS = 3  # on what to add to a subject that has a failure to mend first


def summarise(run: Run, width: int = WIDTH, verbose: bool = False) -> str:
    subjects = grouped(run.results, lambda result: result.subject)
    blocks = []
    for subject, results in subjects.items():
        full = [r for r in results if verbose or r.alarming or r.unexpected_pass]
        # Passes are spelt out only where they push nothing more important off the screen.
        roomy = len(subjects) == 1 and not full
        blocks.append(briefly(subject, [] if verbose else results, width, roomy))
        blocks += (describe(result, width) for result in full)
    silent = [name for name in run.untried if name not in subjects]
    blocks += (f"{printable(name)}\n  No chosen claim applies to it." for name in silent)
    blocks += (f"{printable(target)}\n  It could not be loaded." for target in run.unloaded)
    return "\n\n".join([*blocks, wording.closing_line(run)])


def briefly(subject: str, results: list[Result], width: int, roomy: bool = False) -> str:
    """A subject's name, above those of its results that need no attention."""
    by_label = grouped(results, wording.label)
    labels = [label for label in _BRIEF if label in by_label]
    lines = [printable(subject)]
    failing = any(result.alarming for result in results)
    for label in labels:
        said = list(_lines(label, by_label[label], roomy))
        if label == Verdict.SKIPPED and failing and len(said) > _MOST_HINTS:
            said = [f"{_named(by_label[label])}: --verbose says what to add."]
        for line in said:
            lines += wrap(printable(line), width, f"  {label:{max(map(len, labels))}}  ")
    return "\n".join(lines)


def _lines(label: str, results: list[Result], roomy: bool) -> Iterator[str]:
    if label == Verdict.PASS and roomy:
        for topic, held in _by_topic(results).items():
            yield f"{topic}: " + ", ".join(result.claim.partition(".")[2] for result in held)
    elif label == Verdict.PASS:
        yield _named(results)
    elif label == Verdict.VARIANT:
        for result in results:
            meaning = wording.variant_meaning(result) or result.message
            yield f"{result.claim} ({result.variant}): {meaning}"
    else:
        for reason, alike in grouped(results, _reason).items():
            names = (
                f"{len(alike)} claims" if len(_by_topic(alike)) > _MOST_TOPICS else _named(alike)
            )
            yield f"{names}: {reason}" if reason else names


def _reason(result: Result) -> str:
    return result.expected if result.verdict.broken else result.message


def _named(results: list[Result]) -> str:
    """A lone claim by its id, and several of one topic by their number."""
    return ", ".join(
        f"{topic}({len(alike)})" if len(alike) > 1 else alike[0].claim
        for topic, alike in _by_topic(results).items()
    )


def _by_topic(results: list[Result]) -> dict[str, list[Result]]:
    return grouped(results, lambda result: result.topic)
