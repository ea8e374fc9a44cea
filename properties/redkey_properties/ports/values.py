"""Probes that hold a port's values against its oracle."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from hypothesis import strategies as st

from redkey_impl.arrays import Array
from redkey_properties.engine.drawing import falsify
from redkey_properties.engine.findings import Finding, Stop, skipped
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.ports import findings
from redkey_properties.ports.checkpoints.checkpoint import (
    LEAST_TOKENS,
    DesignedCheckpoint,
    InputShape,
)
from redkey_properties.ports.harness.calls import takes_padding
from redkey_properties.ports.harness.comparison import (
    Comparison,
    Outcome,
    Refusal,
    attempt,
    compare_loaded,
)
from redkey_properties.ports.harness.loading import loaded, suite_for
from redkey_properties.ports.harness.published import try_forms
from redkey_properties.ports.harness.vocabulary import most_telling
from redkey_properties.ports.oracles.oracle import token_ids
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_spec.claims import numerics
from redkey_spec.results import Verdict

# The comparisons, and what became of the checkpoints that the port could not take.
Outcomes = tuple[list[Comparison], list[Finding]]

Rule = Callable[[Array, Array, float, float], bool]

# Shorter rows repeat the same few outputs, too few to measure the noise of rounding.
_SHORTEST_DRAWN = 8
# By profile: every id is run if that gives no more numbers. 32,000 logits for each are 2**30.
_MOST_OUTPUTS = (2**24, 2**30, 2**35)
_ONE_CONFIGURATION = "The port takes one configuration. Leave out `config=` and `checkpoint=`."


def compare_all(
    trial: Trial[Port], checkpoints: Sequence[DesignedCheckpoint], steps: bool = True
) -> Outcomes:
    comparisons, refusals = _sorted(attempt(trial, each, steps) for each in checkpoints)
    return comparisons, [refusal.finding for refusal in refusals]


def _sorted(outcomes: Iterable[Outcome]) -> tuple[list[Comparison], list[Refusal]]:
    outcomes = list(outcomes)
    refusals = [each for each in outcomes if isinstance(each, Refusal)]
    return [each for each in outcomes if isinstance(each, Comparison)], refusals


def compare_values(trial: Trial[Port]) -> Outcomes:
    """Take it with `trial.cached`."""
    return compare_all(trial, suite_for(trial).values())


def _all_hold(rule: Rule, comparisons: Sequence[Comparison]) -> bool:
    return all(rule(c.outputs, c.expected.exact, c.noise, c.allowance) for c in comparisons)


def _steps(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [comparison.steps for comparison in comparisons if comparison.steps]


def _with_refusal(finding: Finding, refusals: Sequence[Finding]) -> Finding:
    return finding.plus(note=refusals[0].message) if refusals else finding


@probe(numerics.values, Port)
def values(trial: Trial[Port]) -> Finding:
    planned, refusals = trial.cached(compare_values)
    if not _all_hold(numerics.values, planned):
        return _with_refusal(findings.departure(trial, planned), refusals)
    if not _all_hold(numerics.values, _steps(planned)):
        return _with_refusal(findings.departure_in_steps(_steps(planned)), refusals)
    if refusals:
        return refusals[0]
    ordinary = suite_for(trial).ordinary()
    with loaded(trial, ordinary) as model:
        on_ids, unseen = _on_every_id(trial, model, planned)
        if not _all_hold(numerics.values, [on_ids]):
            return findings.departure(trial, [on_ids, *planned])
        drawn, finding = _on_drawn_shapes(trial, model, planned)
    remark = f" Hypothesis drew {len(drawn)} of the batches." if drawn else ""
    finding = finding or findings.agreement(
        [*planned, on_ids, *drawn], remark + findings.unresolved_faults(planned)
    )
    headless = ordinary.outline.head_width and not on_ids.expected.logits
    head = "It returns hidden states, so its head was not compared." if headless else ""
    return replace(finding, coverage=f"{head} {unseen}".strip())


def _on_every_id(
    trial: Trial[Port], model: Model, planned: Sequence[Comparison]
) -> tuple[Comparison, str]:
    """On the ordinary checkpoint; and in words, how many ids were seen, if that is not all."""
    ordinary, loaded_context = suite_for(trial).ordinary(), trial.for_subject(model)
    outline, width = ordinary.outline, planned[0].outputs.shape[1]
    ids = every = {*outline.text_ids(takes_padding(model))}
    declared = {*trial.subject.special_ids}
    if outline.large or len(every) * width > trial.effort(*_MOST_OUTPUTS):
        drawn = trial.rng.choice(sorted(every), LEAST_TOKENS).tolist()
        ids = every & {*drawn, *outline.reserved_ids, *declared}

    def compared(ids: set[int]) -> Comparison:
        telling = most_telling(loaded_context, ordinary, sorted(ids))
        return compare_loaded(loaded_context, telling, planned[0].precision)

    try:
        comparison = compared(ids)
    except Stop:
        if not ids & declared:
            raise
        comparison = compared(ids := ids - declared)  # it has said that it does not take them
    seen = ids.union(*(token_ids(each.expected.inputs).tolist() for each in planned))
    words = f"It was compared on {len(seen):,} of its {outline.vocab_size:,} ids."
    return comparison, words if every - seen else ""


def _on_drawn_shapes(
    trial: Trial[Port], model: Model, planned: Sequence[Comparison]
) -> tuple[list[Comparison], Finding | None]:
    """On the ordinary checkpoint. Each batch has enough rows for the noise rule."""
    checkpoint = planned[0].checkpoint
    # A pass of a large model is dear, and the rounding of trained weights varies more by input.
    if checkpoint.outline.large or checkpoint.folder:
        return [], None
    ordinary = suite_for(trial).ordinary()
    longest = min(ordinary.outline.max_length - 1, LEAST_TOKENS)  # the last position is an option
    if longest < _SHORTEST_DRAWN:
        return [], None
    lengths, drawn = st.integers(_SHORTEST_DRAWN, longest), list[Comparison]()

    def test(shape: InputShape) -> Finding | None:
        reshaped = replace(ordinary, name="drawn", shape=shape)
        drawn.append(compare_loaded(trial.for_subject(model), reshaped, planned[0].precision))
        if _all_hold(numerics.values, drawn[-1:]):
            return None
        sizes = (f"{name}{list(array.shape)}" for name, array in drawn[-1].expected.inputs.items())
        finding = findings.departure(trial, [drawn[-1], *planned])
        return finding.plus(note=f"It shows on a drawn batch: {', '.join(sizes)}.")

    shapes = st.tuples(lengths, lengths, st.booleans()).map(lambda sizes: InputShape(*sizes))
    # A shorter batch has more rows, so there is nothing to shrink.
    examples = trial.effort(1, 4, 40)
    found = falsify(trial, shapes, test, examples, shrinks=0, skip_simplest=True)
    return drawn, found[1] if found else None


def _has_one_checkpoint(port: Port) -> str:
    return "" if port.checkpoint is None else _ONE_CONFIGURATION


@probe(numerics.options, Port, needs=_has_one_checkpoint)
def options(trial: Trial[Port]) -> Finding:
    suite, free = suite_for(trial), trial.subject.config is None
    checkpoints = sorted(suite.options() if free else [], key=lambda each: each.may_refuse)
    comparisons, refusals = _sorted(attempt(trial, each, steps=True) for each in checkpoints)
    errors = [each.finding for each in refusals if not _is_excused(each)]
    if not _all_hold(numerics.options, comparisons):
        earlier, _ = trial.cached(compare_values)
        return _with_refusal(findings.departures_by_option(trial, comparisons, earlier), errors)
    if not _all_hold(numerics.options, _steps(comparisons)):
        return _with_refusal(findings.departure_in_steps(_steps(comparisons)), errors)

    defaults = [each for each in suite.defaults() if not each.dear or trial.effort(0, 1, 1)]
    taken = [comparison.checkpoint for comparison in comparisons]
    in_forms, refused_forms = _sorted(try_forms(trial, defaults, taken))
    errors += [each.finding for each in refused_forms if not _is_excused(each)]
    if not _all_hold(numerics.options, in_forms):
        return _with_refusal(findings.departures_by_form(in_forms), errors)
    if not free:
        return skipped(_ONE_CONFIGURATION + findings.forms_taken(in_forms))
    if errors:
        return errors[0]
    return findings.covered_options(comparisons, in_forms, [*refusals, *refused_forms])


def _is_excused(refusal: Refusal) -> bool:
    return refusal.checkpoint.may_refuse and refusal.finding.verdict is Verdict.ERROR
