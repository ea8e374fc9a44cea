"""A whole run as plain text: the figures, each subject in brief, each failure, the counts."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from redkey_reports import wording
from redkey_reports.overview import figures_as_text, is_figure, reach, what_is_learnt
from redkey_reports.roster import MOST_IN_FULL, roster_as_text
from redkey_reports.tables import grouped
from redkey_reports.targets import by_target
from redkey_reports.text import WIDTH, describe, wrap
from redkey_reports.wording import printable
from redkey_spec.results import UNFINISHED, Result, Run, Verdict, few

_BRIEF = ("pass", "variant", "known fail", "known error", "inconclusive", "skipped")
_MOST_NAMED = 4  # claims, or else topics, beside one reason
_ADVICE = ("Give ", "Let ", "Declare ", "Name ")  # how a skip opens if the user can undo it
_MOST_BLOCKS = 8  # of more subjects, one that needs no attention gets a line, not a block
_SETTLED = {Verdict.PASS, Verdict.VARIANT, Verdict.SKIPPED, wording.INAPPLICABLE}


def summarise(
    run: Run,
    width: int = WIDTH,
    verbose: bool = False,
    is_above: Callable[[Result], bool] = lambda failure: False,
) -> str:
    """A failure that `is_above` has been shown already, and is only named."""

    def in_full(result: Result) -> bool:
        return verbose or result.alarming or result.unexpected_pass

    if not verbose and len(targets := by_target(run)) > MOST_IN_FULL:
        return f"{roster_as_text(targets, width, is_above)}\n\n{wording.closing_line(run)}"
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
    # Passes are given room only where they push nothing more important off the screen.
    calm = not any(map(in_full, run.results)) and not run.unloaded
    blocks = [figures_as_text(run.results, width), _a_line_each(settled, width)]
    for subject, results in subjects.items():
        if subject not in settled:
            roomy, in_depth = calm and len(subjects) == 1, calm and not crowded
            above = list(filter(is_above, results))
            brief = briefly(
                subject, [] if verbose else results, width, roomy, in_depth, above=above
            )
            blocks += [
                brief,
                *(describe(r, width, verbose) for r in results if in_full(r) and not is_above(r)),
            ]
    if not crowded:  # the closing line names them too
        blocks += (f"{printable(name)}\n  No chosen claim applies to it." for name in silent)
    for target, why in run.unloaded.items():
        state = why if why == UNFINISHED else "It could not be loaded."
        blocks.append(f"{printable(target)}\n  {state}")
    return "\n\n".join([*filter(None, blocks), wording.closing_line(run)])


def briefly(
    subject: str,
    results: list[Result],
    width: int,
    roomy: bool = False,
    in_depth: bool = False,
    every_skip: bool = False,
    above: Sequence[Result] = (),
) -> str:
    """A subject's name, its failures that stand `above`, and its results that need no attention.

    If `roomy`, each topic that held has a line. `in_depth` adds how far the passes reached.
    """
    by_label = grouped(results, wording.label)
    labels = [label for label in _BRIEF if label in by_label]
    if not any(result.applies for result in results):  # then that is all there is to say
        labels = list(by_label)
    broken = grouped(above, wording.label)
    margin = max(map(len, [*broken, *labels, "reach" * in_depth]))
    lines = [printable(subject)]
    for label, alike in broken.items():
        named = ", ".join(result.claim for result in alike)
        lines += wrap(f"{named} (see above)", width, f"  {label:{margin}}  ")
    failing = any(result.alarming for result in results)
    for label in labels:
        said = list(_lines(label, by_label[label], roomy))
        if label == Verdict.SKIPPED and len(said) > 1 and not every_skip:
            said = [_folded_skips(by_label[label], advise=not failing)]
        for line in said:
            lines += wrap(printable(line), width, f"  {label:{margin}}  ")
        if label == Verdict.PASS and in_depth:
            learnt = what_is_learnt(results, width - margin - 4)
            lines += (f"  {'':{margin}}  {line}" for line in learnt)
            lines += wrap(printable(reach(results)), width, f"  {'reach':{margin}}  ")
    for note in _inferences(results):
        lines += wrap(printable(note), width, f"  {'note':{margin}}  ")
    return "\n".join(lines)


def _folded_skips(skips: list[Result], advise: bool) -> str:
    """Their number, and the one addition that the most of them wait for."""
    line = f"{len(skips):,} claims (-v lists them)."
    by_advice = grouped((skip for skip in skips if skip.message.startswith(_ADVICE)), _reason)
    if not (advise and by_advice):
        return line
    most = max(by_advice.values(), key=len)
    return f"{line} To check {_named(most)}: {most[0].message}"


def _inferences(results: list[Result]) -> list[str]:
    """A pass holds for what was inferred of the subject, so that is never hidden."""
    notes = (note for result in results if result.verdict.held for note in result.notes)
    return list(dict.fromkeys(note for note in notes if note.startswith("Inferred")))


def _a_line_each(subjects: dict[str, list[Result]], width: int) -> str:
    lines, margin = [], max((len(printable(name)) for name in subjects), default=0)
    for subject, results in subjects.items():
        counts = Counter(map(wording.label, results))
        said = [
            f"{counts[Verdict.PASS]} passed",
            *(f"{r.claim} is the variant {r.variant}" for r in results if r.variant),
            *([f"{counts[Verdict.SKIPPED]} skipped"] if counts[Verdict.SKIPPED] else []),
        ]
        text = ". ".join([", ".join(said), *_inferences(results)])
        lines += wrap(text, width, f"{printable(subject):{margin}}  ")
    hint = "-v names each claim, and says how hard it was tried or why it was skipped."
    return "\n".join([*lines, hint]) if lines else ""


def _lines(label: str, results: list[Result], roomy: bool) -> Iterator[str]:
    if label == Verdict.PASS:
        topics = [
            f"{topic}: " + ", ".join(result.claim.partition(".")[2] for result in held)
            for topic, held in grouped(results, lambda result: result.topic).items()
        ]
        yield from topics if roomy else ["; ".join(topics)]
    elif label == Verdict.VARIANT:
        for result in results:
            meaning = wording.variant_meaning(result) or result.message
            yield f"{result.claim} ({result.variant}): {meaning}"
    else:
        for reason, alike in grouped(results, _reason).items():
            names = _named(alike)
            yield f"{names}: {reason}" if reason else names


def _reason(result: Result) -> str:
    return result.expected if result.verdict.broken else result.message


def _named(results: list[Result]) -> str:
    """A few claims by their ids, and more by their number and their topics."""
    if len(results) <= _MOST_NAMED:
        return ", ".join(result.claim for result in results)
    topics = dict.fromkeys(result.topic for result in results)
    return f"{len(results):,} claims ({few(topics, _MOST_NAMED)})"
