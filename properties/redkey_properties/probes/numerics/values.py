"""Probes that hold a port's values against its oracle."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hypothesis import strategies as st

from redkey_impl.arrays import Array
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.registry import probe
from redkey_properties.engine.search import falsify
from redkey_properties.probes.numerics import findings
from redkey_properties.probes.numerics.harness.checkpoint import (
    LEAST_TOKENS,
    DesignedCheckpoint,
    InputShape,
)
from redkey_properties.probes.numerics.harness.comparison import Comparison, compare, compare_loaded
from redkey_properties.probes.numerics.harness.loading import loaded, suite_for
from redkey_spec.claims import numerics
from redkey_spec.results import Verdict
from redkey_spec.subjects.port import Port

# The comparisons, and what became of the checkpoints that the port could not take.
Outcomes = tuple[list[Comparison], list[Finding]]

Rule = Callable[[Array, Array, float, float], bool]

# Shorter rows repeat the same few outputs, too few to measure the noise of rounding.
_SHORTEST_DRAWN = 8


def compare_all(
    context: ProbeContext[Port], checkpoints: Sequence[DesignedCheckpoint], steps: bool = True
) -> Outcomes:
    comparisons, refusals = [], []
    for checkpoint in checkpoints:
        try:
            comparisons.append(compare(context, checkpoint, steps))
        except Stop as stop:
            refusals.append(stop.finding)
    return comparisons, refusals


def compare_values(context: ProbeContext[Port]) -> Outcomes:
    """Take it with `context.cached`."""
    return compare_all(context, suite_for(context).values())


def _all_hold(rule: Rule, comparisons: Sequence[Comparison]) -> bool:
    return all(rule(c.outputs, c.expected.exact, c.noise, c.allowance) for c in comparisons)


def _steps(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [comparison.steps for comparison in comparisons if comparison.steps]


def _with_refusal(finding: Finding, refusals: Sequence[Finding]) -> Finding:
    return finding.plus(note=refusals[0].message) if refusals else finding


@probe(numerics.values, Port)
def values(context: ProbeContext[Port]) -> Finding:
    planned, refusals = context.cached(compare_values)
    if not _all_hold(numerics.values, planned):
        return _with_refusal(findings.departure(context, planned), refusals)
    if not _all_hold(numerics.values, _steps(planned)):
        return _with_refusal(findings.departure_in_steps(_steps(planned)), refusals)
    if refusals:
        return refusals[0]
    drawn, finding = _on_drawn_shapes(context, planned)
    remark = f" Hypothesis drew {len(drawn)} of the batches." if drawn else ""
    return finding or findings.agreement(
        [*planned, *drawn], remark + findings.unresolved_faults(planned)
    )


def _on_drawn_shapes(
    context: ProbeContext[Port], planned: Sequence[Comparison]
) -> tuple[list[Comparison], Finding | None]:
    """On one load of the ordinary checkpoint. Each batch has enough rows for the noise rule."""
    checkpoint = planned[0].checkpoint
    # A pass of a large model is dear, and the rounding of trained weights varies more by input.
    if checkpoint.outline.large or checkpoint.folder:
        return [], None
    ordinary = suite_for(context).ordinary()
    longest = min(ordinary.outline.max_length - 1, LEAST_TOKENS)  # the last position is an option
    if longest < _SHORTEST_DRAWN:
        return [], None
    lengths, drawn = st.integers(_SHORTEST_DRAWN, longest), list[Comparison]()

    def test(shape: InputShape) -> Finding | None:
        reshaped = replace(ordinary, name="drawn", shape=shape)
        drawn.append(compare_loaded(context.for_subject(model), reshaped, planned[0].precision))
        if _all_hold(numerics.values, drawn[-1:]):
            return None
        sizes = (f"{name}{list(array.shape)}" for name, array in drawn[-1].expected.inputs.items())
        finding = findings.departure(context, [drawn[-1], *planned])
        return finding.plus(note=f"It shows on a drawn batch: {', '.join(sizes)}.")

    shapes = st.builds(InputShape, lengths, lengths, bare=st.booleans(), rows=st.just(1))
    with loaded(context, ordinary) as model:
        # A shorter batch has more rows, so there is nothing to shrink.
        examples = context.effort(1, 4, 40)
        found = falsify(context, shapes, test, examples, shrinks=0, skip_simplest=True)
    return drawn, found[1] if found else None


def _names_a_size(port: Port) -> str:
    if port.config is None and port.checkpoint is None:
        return ""
    return "The port takes one configuration. Leave out `config=` and `checkpoint=`."


@probe(numerics.options, Port, needs=_names_a_size)
def options(context: ProbeContext[Port]) -> Finding:
    checkpoints = suite_for(context).options()
    comparisons, refusals = compare_all(context, [c for c in checkpoints if not c.may_refuse])
    refused = []
    for checkpoint in (c for c in checkpoints if c.may_refuse):
        taken, stopped = compare_all(context, [checkpoint])
        comparisons += taken
        if stopped and stopped[0].verdict is Verdict.ERROR:
            refused.append((checkpoint, stopped[0]))
        else:
            refusals += stopped
    if not _all_hold(numerics.options, comparisons):
        earlier, _ = context.cached(compare_values)
        return _with_refusal(findings.departures_by_option(context, comparisons, earlier), refusals)
    if not _all_hold(numerics.options, _steps(comparisons)):
        return _with_refusal(findings.departure_in_steps(_steps(comparisons)), refusals)
    return refusals[0] if refusals else findings.covered_options(comparisons, refused)
