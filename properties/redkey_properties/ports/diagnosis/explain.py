"""What a port's failure amounts to, from all the checkpoints that it was given."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from redkey_properties.engine.diagnose import Cause
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.ports.diagnosis import locating
from redkey_properties.ports.diagnosis.at_a_module import searched_inside
from redkey_properties.ports.diagnosis.batching import common_condition
from redkey_properties.ports.diagnosis.departure import Departure
from redkey_properties.ports.harness.agreement import listed
from redkey_properties.ports.harness.caller import PortCaller, PortCase
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.harness.inside import InsidePort, inside_of
from redkey_properties.ports.harness.vocabulary import wrong_ids
from redkey_spec.evidence import Text
from redkey_spec.precision import PRECISIONS

Explain = Callable[[PortCaller, Sequence[Comparison], Finding], Finding]

# A departure is located on the simplest checkpoint that shows at least this share of the worst.
_CLEAR = 1 / 30
_MOST_SEARCHES = 2  # for options that are not simply ignored; one in vain takes seconds
# The form's own edits are the proof of this one.
MISREAD = Cause(
    "config.misread", "misreads config.json {value.about}, because of {value.words}", None
)


def of_values(port: PortCaller, case: PortCase, failure: Finding) -> Finding:
    usual = [each._replace(stepped=case.stepped) for each in map(PortCase, port.usual)]
    cases = port.tried if case.checkpoint in port.usual else [case, *usual]
    failure = _explained(port, case, cases, failure, _by_a_cause)
    if case in port.tried:
        return failure
    inputs = port.compare(case).expected.inputs
    sizes = ", ".join(f"{name}{list(array.shape)}" for name, array in inputs.items())
    return failure.plus(note=f"It shows on a drawn batch: {sizes}.")


def of_a_module(port: InsidePort, case: PortCase, failure: Finding) -> Finding:
    inside, row = port.inside, port.inside.short_row
    failure = inside.of_a_module(failure, row).plus(note=f"It is on {case.checkpoint.title}.")
    return searched_inside(failure, inside, row, case.checkpoint.oracle)


def of_options(port: PortCaller, case: PortCase, failure: Finding) -> Finding:
    in_a_form = case.checkpoint.is_for_its_form
    alike = [each for each in port.tried if each.checkpoint.is_for_its_form == in_a_form]
    return _explained(port, case, alike, failure, _by_form if in_a_form else _by_option)


def _explained(
    port: PortCaller, case: PortCase, cases: Sequence[PortCase], failure: Finding, explain: Explain
) -> Finding:
    if port.refusal(case):  # its outputs had no form to compare
        return failure
    comparisons = port.comparisons(cases, case.stepped)
    if any(comparison.departs for comparison in comparisons):
        failure = (_in_steps if case.stepped else explain)(port, comparisons, failure)
    errors = (refusal.finding.message for refusal in port.refusals if not refusal.is_excused)
    return failure.plus(note=next(errors, ""))


def _by_a_cause(port: PortCaller, comparisons: Sequence[Comparison], failure: Finding) -> Finding:
    departure = Departure(comparisons)
    if (failure := _placed(port, departure.comparisons[0], failure)).causes:
        return failure.plus(_table(comparisons))
    failure = departure.searched(failure, departure.affordable_runs(port.trial))
    if not departure.found:
        return _located(port, departure, failure).plus(_table(comparisons))
    condition = common_condition(port, (each for each in comparisons if each.departs))
    failure = replace(failure, message=f"{condition} {departure.words}".lstrip())
    return failure.plus(_table(comparisons, departure))


def _placed(port: PortCaller, departing: Comparison, failure: Finding) -> Finding:
    """With the first module that departs. In a large model, its cause is searched for there."""
    checkpoint = departing.checkpoint
    with suppress(Stop), port.loaded(checkpoint) as model:
        inside, row = inside_of(port, model, checkpoint), model.small_case(checkpoint.shape.length)
        placed = inside.placed(failure, row)
        if inside.look(row).first:
            failure = placed
            if checkpoint.outline.large:
                found = searched_inside(failure, inside, row, checkpoint.oracle)
                return found if found.causes else failure
    return failure


def _in_steps(port: PortCaller, steps: Sequence[Comparison], failure: Finding) -> Finding:
    """The known causes are faults of a whole pass, so none is searched for."""
    departing = [comparison for comparison in steps if comparison.departs]
    message = f"It departs only in cached steps: look at `step`. {failure.message}"
    only = f"It shows only with: {listed(departing)}." if len(departing) < len(steps) else ""
    return replace(failure, message=message).plus(_table(steps), note=only)


def _by_option(port: PortCaller, comparisons: Sequence[Comparison], failure: Finding) -> Finding:
    """Each option may be ignored for itself, so each departure gets a diagnosis of its own."""
    earlier = port.comparisons(map(PortCase, port.usual))
    agreeing = [*(each for each in comparisons if not each.departs), *earlier]
    departing = [each for each in comparisons if each.departs]
    departures = {each: Departure([each, *agreeing]) for each in departing}
    named = [d for each, d in departures.items() if d.is_due_to(each.checkpoint.ignored)]

    def left() -> list[Comparison]:
        return [each for each in departing if not any(d.explains(each) for d in named)]

    searched: list[Comparison] = []
    while len(searched) < _MOST_SEARCHES and (rest := [c for c in left() if c not in searched]):
        searched.append(rest[0])
        departure = departures[rest[0]]
        if departure.searched(failure, departure.affordable_runs(port.trial)).causes:
            named.append(departure)

    def in_words(departure: Departure) -> str:
        condition = common_condition(port, filter(departure.explains, departing))
        return f"{condition} {departure.cause if named[1:] else departure.words}".lstrip()

    sentences = list(dict.fromkeys(map(in_words, named)))
    for departure in named:
        failure = departure.named_in(failure)
    if unexplained := left():
        if unexplained[0] is not departing[0]:  # which is the one that the judge has worded
            failure = replace(failure, message=f"It also departs with: {listed(unexplained)}.")
        failure = _located(port, departures[unexplained[0]], failure)
        sentences.append(failure.message)
    only = f"It shows only with: {listed(departing)}. If that is by design, say `config=`."
    return replace(failure, message=" ".join(sentences)).plus(_table(comparisons), note=only)


def _by_form(port: PortCaller, comparisons: Sequence[Comparison], failure: Finding) -> Finding:
    """Each has only the edits that its departure needs, so they name the key."""
    by_keys: dict[object, Comparison] = {}
    for each in (each for each in comparisons if each.departs):
        by_keys.setdefault((*form.edits,) if (form := each.checkpoint.form) else each, each)
    departing, sentences = list(by_keys.values()), []
    for comparison in departing:
        form, guess = comparison.checkpoint.form, comparison.checkpoint.ignored
        if form and form.edits:
            sentences.append(f"It {MISREAD.said(form)}.")
            failure = replace(failure, causes=tuple(dict.fromkeys([*failure.causes, MISREAD.id])))
        if (departure := Departure([comparison])).is_due_to(guess):
            failure = departure.named_in(failure)
            sentences.append(departure.cause)
        elif comparison is departing[0]:  # which is the one that the judge has worded
            sentences.append(failure.message)
        elif not (form and form.edits):
            sentences.append(f"It also departs with: {listed([comparison])}.")
    return replace(failure, message=" ".join(sentences)).plus(_table(departing))


def _located(port: PortCaller, departure: Departure, failure: Finding) -> Finding:
    comparisons, worst = departure.comparisons, departure.worst
    departing = [comparison for comparison in comparisons if comparison.departs]
    clearest = next(each for each in departing if each.ratio >= _CLEAR * worst.ratio)
    if not np.isfinite(worst.ratio) and clearest is not departing[0]:
        failure = failure.adding(f"Outputs are not finite on {clearest.checkpoint.title}.")
    sentences = departure.words, *clues(port, clearest), wrong_ids(port, clearest)
    advice = _coarser_format(departing, len(comparisons))
    if advice and locating.is_systematic(port, departing[0]):
        advice = "Unlike rounding noise, the same error returns when the weights are perturbed."
    return failure.adding(" ".join(filter(None, sentences))).plus(note=advice)


def clues(port: PortCaller, comparison: Comparison) -> list[str]:
    """Sentences on where a departure comes from."""
    condition = common_condition(port, [comparison])
    parts = locating.departing_parts(port, comparison, in_a_batch=bool(condition))
    return [*filter(None, (condition, parts, locating.first_departure(comparison)))]


def _coarser_format(departing: Sequence[Comparison], tried: int) -> str:
    """Rounding that was not declared departs everywhere, and by about its own size."""
    if len(departing) < tried:
        return ""

    def fits(name: str) -> bool:
        allowance = PRECISIONS[name].allowance
        ratio = max(each.judged_in(name).ratio for each in departing)
        return bool(1 / allowance < ratio <= allowance)

    # The error of fewer bits is as large as a gross fault's, so it is no likelier an explanation.
    formats = (name for name, p in PRECISIONS.items() if p.coarse and not p.weight_bits)
    if not (fitting := next(filter(fits, formats), "")):
        return ""
    return f"Rounding to {fitting} is this large. If the port does that, declare `precision=`."


def _table(comparisons: Sequence[Comparison], diagnosis: Departure | None = None) -> Text:
    margin = max(12, *(len(comparison.checkpoint.name) for comparison in comparisons))
    lines = [f"{'checkpoint':{margin}} residual    noise" + ("    after" if diagnosis else "")]
    for comparison in comparisons:
        after = f"  {diagnosis.residual(comparison):7.1e}" if diagnosis else ""
        figures = f"{comparison.residual:8.1e}  {comparison.rounding:7.1e}{after}"
        mark = "  departs" if comparison.departs else ""
        lines.append(f"{comparison.checkpoint.name:{margin}} {figures}{mark}")
    return Text("\n".join(lines))
