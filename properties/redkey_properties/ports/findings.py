"""A port's comparisons, put into words."""

from collections.abc import Iterable, Sequence

import numpy as np

from redkey_properties.engine.findings import Finding, failed, inconclusive, passed, variant
from redkey_properties.engine.trial import Trial
from redkey_properties.ports.diagnosis import locating
from redkey_properties.ports.diagnosis.batching import common_condition
from redkey_properties.ports.diagnosis.search import Diagnosis, diagnose
from redkey_properties.ports.harness.comparison import Comparison, Refusal
from redkey_properties.ports.harness.vocabulary import wrong_ids
from redkey_properties.subjects.port import Port
from redkey_spec.evidence import Text
from redkey_spec.precision import PRECISIONS

# A departure is located on the simplest checkpoint that shows at least this share of the worst.
_CLEAR = 1 / 30
_MOST_SEARCHES = 2  # for options that are not simply ignored; one in vain takes seconds


def listed(comparisons: Iterable[Comparison]) -> str:
    return "; ".join(dict.fromkeys(comparison.checkpoint.about for comparison in comparisons))


def how_far(comparison: Comparison) -> str:
    if not np.isfinite(comparison.residual):
        return f"Outputs are not finite on {comparison.checkpoint.title}."
    outputs = "Without their common offset, logits" if comparison.expected.centred else "Outputs"
    return (
        f"{outputs} are {comparison.residual:.1e} from {comparison.oracle.NAME} on "
        f"{comparison.checkpoint.title}; {comparison.precision} noise is {comparison.noise:.1e}."
    )


def agreement(comparisons: Sequence[Comparison], remarks: str = "") -> Finding:
    telling = [comparison for comparison in comparisons if not comparison.blind]
    if not telling:
        precision = comparisons[0].precision
        return inconclusive(f"Rounding to {precision} could hide any fault. Check a finer build.")
    worst = max(telling, key=lambda comparison: comparison.ratio)
    count = sum(len(comparison.outputs) for comparison in telling)
    logits, pooled = worst.expected.logits, worst.checkpoint.outline.pooled
    outputs = "Logits" if logits else "Hidden states (the head was not tried)"
    if stepped := sum(comparison.steps is not None for comparison in telling):
        remarks = f" Cached steps agree too, on {stepped} of them.{remarks}"
    return passed(
        f"{outputs} are within {worst.ratio:.1f} times {worst.precision} rounding "
        f"({worst.allowance} is allowed) of {worst.oracle.NAME}, over {count:,} "
        f"{'rows' if logits and pooled else 'tokens'} of checkpoints with: "
        f"{listed(telling)}.{remarks}"
    )


def covered_options(
    comparisons: Sequence[Comparison], in_forms: Sequence[Comparison], refused: Sequence[Refusal]
) -> Finding:
    """An option is covered only if a port that ignored it could not have given these outputs."""

    def shows(comparison: Comparison) -> bool:
        ignored = comparison.checkpoint.ignored
        return not comparison.blind and (not ignored or comparison.rules_out(ignored))

    covered = [comparison for comparison in comparisons if shows(comparison)]
    remarks = forms_taken(in_forms)
    if unseen := [comparison for comparison in comparisons if comparison not in covered]:
        precision = unseen[0].precision
        remarks += f" Not covered, as ignoring it would not show in {precision}: {listed(unseen)}."
    if refused:
        about = "; ".join(dict.fromkeys(map(_refused, refused)))
        remarks += f" The port raised on: {about}. {refused[0].finding.message}"
    if not covered:
        return inconclusive(f"No option could be shown to matter.{remarks}")
    finding = agreement(covered, remarks)
    return variant("refuses_options", finding.message) if refused else finding


def _refused(refusal: Refusal) -> str:
    if (form := refusal.checkpoint.form) is None:
        return refusal.checkpoint.about
    return f"config.json {form.about}" if form.whole else form.words


def forms_taken(comparisons: Sequence[Comparison]) -> str:
    forms = (each.checkpoint.form for each in comparisons if not each.blind)
    taken = "; ".join(dict.fromkeys(form.about for form in forms if form))
    return f" It also reads config.json: {taken}." if taken else ""


def departures_by_form(comparisons: Sequence[Comparison]) -> Finding:
    """Each has only the edits that its departure needs, so they name the key."""
    by_keys: dict[object, Comparison] = {}
    for each in (each for each in comparisons if each.departs):
        by_keys.setdefault((*form.edits,) if (form := each.checkpoint.form) else each, each)
    departing = list(by_keys.values())

    def in_words(comparison: Comparison) -> str:
        form, guess = comparison.checkpoint.form, comparison.checkpoint.ignored
        misread = f"It misreads config.json {form.about}, because of {form.words}. " if form else ""
        diagnosis = diagnose([comparison], only=guess) if guess else None
        return misread + (diagnosis.cause if diagnosis else how_far(comparison))

    return failed(" ".join(map(in_words, departing)), _table(departing))


def unresolved_faults(comparisons: Sequence[Comparison]) -> str:
    """Which faults this precision would hide."""
    precision = comparisons[0].precision
    if not PRECISIONS[precision].lossy:
        return ""
    unseen = [
        words
        for words, fault in comparisons[0].oracle.telling_faults().items()
        if not any(comparison.rules_out([fault]) for comparison in comparisons)
    ]
    bound = min(comparison.bound for comparison in comparisons)
    examples = f", such as {', '.join(unseen)}" if unseen else ""
    return (
        f" In {precision}, a fault that moves outputs by less than {bound:.0e} can't be resolved"
        f"{examples}. Check a float32 build for those."
    )


def departure(trial: Trial[Port], comparisons: Sequence[Comparison]) -> Finding:
    if diagnosis := diagnose(comparisons):
        condition = common_condition(trial, (each for each in comparisons if each.departs))
        return failed(f"{condition} {diagnosis.words}".lstrip(), _table(comparisons, diagnosis))
    return _located(trial, comparisons).plus(_table(comparisons))


def departure_in_steps(steps: Sequence[Comparison]) -> Finding:
    """The known causes are faults of a whole pass, so none is searched for."""
    departing = [comparison for comparison in steps if comparison.departs]
    return failed(
        f"It departs only in cached steps: look at `step`. {how_far(departing[0])}",
        _table(steps),
        notes=[f"It shows only with: {listed(departing)}." if len(departing) < len(steps) else ""],
    )


def departures_by_option(
    trial: Trial[Port], comparisons: Sequence[Comparison], earlier: Sequence[Comparison]
) -> Finding:
    """Each option may be ignored for itself, so each departure gets a diagnosis of its own."""
    agreeing = [*(each for each in comparisons if not each.departs), *earlier]
    departing = [each for each in comparisons if each.departs]
    diagnoses: list[Diagnosis] = []

    def left() -> list[Comparison]:
        return [each for each in departing if not any(d.explains(each) for d in diagnoses)]

    for comparison in departing:
        if guess := comparison.checkpoint.ignored:
            diagnoses += filter(None, [diagnose([comparison, *agreeing], only=guess)])
    searched: list[Comparison] = []
    while len(searched) < _MOST_SEARCHES and (rest := [c for c in left() if c not in searched]):
        searched.append(rest[0])
        diagnoses += filter(None, [diagnose([rest[0], *agreeing])])

    def in_words(diagnosis: Diagnosis) -> str:
        condition = common_condition(trial, filter(diagnosis.explains, departing))
        return f"{condition} {diagnosis.cause if diagnoses[1:] else diagnosis.words}".lstrip()

    sentences, notes = list(dict.fromkeys(map(in_words, diagnoses))), []
    if unexplained := left():
        located = _located(trial, [*unexplained, *agreeing])
        sentences, notes = [*sentences, located.message], [*located.notes]
    notes.append(f"It shows only with: {listed(departing)}. If that is by design, say `config=`.")
    return failed(" ".join(sentences), _table(comparisons), notes=notes)


def _located(trial: Trial[Port], comparisons: Sequence[Comparison]) -> Finding:
    departing = [comparison for comparison in comparisons if comparison.departs]
    worst = max(comparison.ratio for comparison in departing)
    clearest = next(each for each in departing if each.ratio >= _CLEAR * worst)
    sentences = _unexplained(clearest), *clues(trial, clearest), wrong_ids(trial, clearest)
    message = " ".join(filter(None, sentences))
    advice = _coarser_format(departing, len(comparisons))
    if advice and locating.is_systematic(trial, departing[0]):
        advice = "Unlike rounding noise, the same error returns when the weights are perturbed."
    return failed(message, notes=[advice])


def clues(trial: Trial[Port], comparison: Comparison) -> list[str]:
    """Sentences on where a departure comes from."""
    condition = common_condition(trial, [comparison])
    parts = locating.departing_parts(trial, comparison, in_a_batch=bool(condition))
    return [*filter(None, (condition, parts, locating.first_departure(comparison)))]


def _unexplained(comparison: Comparison) -> str:
    if np.isfinite(comparison.residual):
        return f"{how_far(comparison)} This is unexplained: no known cause or pair fits."
    rows, first = comparison.expected.rows, np.isfinite(comparison.outputs).all(axis=1).argmin()
    slot = first - np.searchsorted(rows, rows[first])
    where = comparison.checkpoint.title
    return f"Output {slot} of row {rows[first]} is not finite on {where}. This is unexplained."


def _coarser_format(departing: Sequence[Comparison], tried: int) -> str:
    """Rounding that was not declared departs everywhere, and by about its own size."""
    if len(departing) < tried:
        return ""

    def fits(name: str) -> bool:
        allowance = PRECISIONS[name].allowance
        ratio = max(each.residual / each.expected.noise(name) for each in departing)
        return bool(1 / allowance < ratio <= allowance)

    # The error of fewer bits is as large as a gross fault's, so it is no likelier an explanation.
    formats = (name for name, p in PRECISIONS.items() if p.coarse and not p.weight_bits)
    if not (fitting := next(filter(fits, formats), "")):
        return ""
    return f"Rounding to {fitting} is this large. If the port does that, declare `precision=`."


def _table(comparisons: Sequence[Comparison], diagnosis: Diagnosis | None = None) -> Text:
    margin = max(12, *(len(comparison.checkpoint.name) for comparison in comparisons))
    lines = [f"{'checkpoint':{margin}} residual    noise" + ("    after" if diagnosis else "")]
    for comparison in comparisons:
        after = f"  {diagnosis.residual(comparison):7.1e}" if diagnosis else ""
        figures = f"{comparison.residual:8.1e}  {comparison.noise:7.1e}{after}"
        mark = "  departs" if comparison.departs else ""
        lines.append(f"{comparison.checkpoint.name:{margin}} {figures}{mark}")
    return Text("\n".join(lines))
