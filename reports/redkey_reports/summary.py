"""A whole run as plain text: the figures, each subject in brief, each failure, the counts."""

from collections import Counter
from collections.abc import Iterator

from redkey_reports import wording
from redkey_reports.overview import figures_as_text, is_figure, own_grids_as_text, what_is_learnt
from redkey_reports.tables import grouped
from redkey_reports.text import WIDTH, describe, wrap
from redkey_reports.wording import printable
from redkey_spec.results import Result, Run, Verdict

_BRIEF = ("pass", "variant", "known fail", "known error", "inconclusive", "skipped")
_MOST_TOPICS = 4  # that are named beside one reason
_MOST_HINTS = 3  # on what to add to a subject that has a failure to mend first
_MOST_BLOCKS = 8  # of more subjects, one that needs no attention gets a line, not a block
_SETTLED = {Verdict.PASS, Verdict.VARIANT, Verdict.SKIPPED}


def summarise(run: Run, width: int = WIDTH, verbose: bool = False) -> str:
    def in_full(result: Result) -> bool:
        return verbose or result.alarming or result.unexpected_pass

    # The table of figures says all that there is to say of one that passed.
    left = (r for r in run.results if in_full(r) or not is_figure(r) or not r.verdict.held)
    subjects = grouped(left, lambda result: result.subject)
    silent = [name for name in run.untried if name not in subjects]
    crowded = not verbose and len(subjects) + len(silent) > _MOST_BLOCKS
    settled = {
        subject: results
        for subject, results in subjects.items()
        if crowded and set(map(wording.label, results)) <= _SETTLED
    }
    # Passes are spelt out and drawn only where they push nothing more important off the screen.
    calm = not any(map(in_full, run.results)) and not run.unloaded
    blocks = [figures_as_text(run.results, width), _a_line_each(settled, width)]
    for subject, results in subjects.items():
        if subject not in settled:
            roomy, grids = calm and len(subjects) == 1, calm and not crowded
            blocks.append(briefly(subject, [] if verbose else results, width, roomy, grids))
            blocks += (describe(result, width) for result in results if in_full(result))
    if not crowded:  # the closing line names them too
        blocks += (f"{printable(name)}\n  No chosen claim applies to it." for name in silent)
    blocks += (f"{printable(target)}\n  It could not be loaded." for target in run.unloaded)
    return "\n\n".join([*filter(None, blocks), wording.closing_line(run)])


def briefly(
    subject: str, results: list[Result], width: int, roomy: bool = False, grids: bool = False
) -> str:
    """A subject's name, above those of its results that need no attention."""
    by_label = grouped(results, wording.label)
    labels = [label for label in _BRIEF if label in by_label]
    margin = max(map(len, labels), default=0)
    lines = [printable(subject)]
    failing = any(result.alarming for result in results)
    for label in labels:
        said = list(_lines(label, by_label[label], roomy))
        if label == Verdict.SKIPPED and failing and len(said) > _MOST_HINTS:
            said = [f"{_named(by_label[label])}: --verbose says what to add."]
        for line in said:
            lines += wrap(printable(line), width, f"  {label:{margin}}  ")
        if label == Verdict.PASS and grids:
            shown = *own_grids_as_text(results), *what_is_learnt(results, width - margin - 4)
            lines += (f"  {'':{margin}}  {line}" for line in shown)
    return "\n".join(lines)


def _a_line_each(subjects: dict[str, list[Result]], width: int) -> str:
    lines, margin = [], max((len(printable(name)) for name in subjects), default=0)
    for subject, results in subjects.items():
        counts = Counter(result.verdict for result in results)
        said = [
            f"{counts[Verdict.PASS]} passed",
            *(f"{r.claim} is the variant {r.variant}" for r in results if r.variant),
            *([f"{counts[Verdict.SKIPPED]} skipped"] if counts[Verdict.SKIPPED] else []),
        ]
        lines += wrap(", ".join(said), width, f"{printable(subject):{margin}}  ")
    hint = "--verbose says how hard each claim was tried, or why it was skipped."
    return "\n".join([*lines, hint]) if lines else ""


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
