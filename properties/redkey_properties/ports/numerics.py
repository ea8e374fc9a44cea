"""A port's outputs are its oracle's, on checkpoints that are designed to bring out mistakes."""

from collections.abc import Iterator

from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.ports.checkpoints.extreme_scores import ExtremeCheckpoint
from redkey_properties.ports.diagnosis import explain, masks
from redkey_properties.ports.harness import agreement
from redkey_properties.ports.harness.caller import PortCaller, PortCase
from redkey_properties.ports.harness.cases import port_cases
from redkey_properties.ports.harness.extremes import AtExtremes
from redkey_properties.ports.harness.inside import InsidePort
from redkey_properties.ports.harness.published import in_each_form
from redkey_properties.ports.harness.vocabulary import EveryId
from redkey_properties.subjects.port import Port
from redkey_spec.claims import numerics
from redkey_spec.relations import Exact, Same


def each_size_and_scale(port: PortCaller) -> Iterator[PortCase]:
    return port.each_route(port.usual)


@holds(numerics.values, Port, if_broken=explain.of_values, if_held=agreement.of_values)
@given(port_cases(drawn=True), examples=[each_size_and_scale])
def values(port: PortCaller, case: PortCase) -> Iterator[Exact | Same]:
    yield from numerics.values(port.outputs(case), port.due(case))


@holds(numerics.values, Port, if_broken=explain.of_values, if_held=agreement.of_ids)
@given(port_cases(through=EveryId), examples=[EveryId.furthest_off])
def at_every_id(port: EveryId, case: PortCase) -> Iterator[Exact | Same]:
    yield from numerics.values(port.outputs(case), port.due(case))


@holds(numerics.values, Port, if_broken=explain.of_a_module, if_held=agreement.of_modules)
@given(port_cases(through=InsidePort), examples=[InsidePort.in_half_precision])
def module_by_module(port: InsidePort, case: PortCase) -> Iterator[Exact]:
    for match in port.inside.look(port.inside.short_row).matches:
        yield match.relation


def each_option_and_form(port: PortCaller) -> Iterator[PortCase]:
    """Options that it must take come first. A form tells nothing unless its options hold."""
    options = port.suite.options() if port.subject.config is None else []
    yield from (cases := list(port.each_route(sorted(options, key=lambda each: each.may_refuse))))
    if all(port.agrees(case) or port.refusal(case) for case in cases):
        refused = {case.checkpoint for case in cases if port.refusal(case)}
        yield from in_each_form(port, [each for each in options if each not in refused])


def _takes_other_checkpoints(port: Port) -> str:
    return "" if port.checkpoint is None else agreement.ONE_CONFIGURATION


@holds(
    numerics.options,
    Port,
    needs=_takes_other_checkpoints,
    if_broken=explain.of_options,
    if_held=agreement.of_options,
)
@given(port_cases(), examples=[each_option_and_form])
def options(port: PortCaller, case: PortCase) -> Iterator[Exact | Same]:
    yield from numerics.options(port.outputs(case), port.due(case))


def _takes_designed_scores(port: Port) -> str:
    if not port.in_reference:
        return "Its weights are designed only for the reference's families."
    return "" if port.checkpoint is None else "It takes designed weights. Leave out `checkpoint=`."


@holds(
    numerics.extremes,
    Port,
    needs=_takes_designed_scores,
    if_broken=masks.of_extremes,
    if_held=agreement.of_extremes,
)
@given(port_cases(through=AtExtremes), examples=[AtExtremes.each_extreme])
def extremes(port: AtExtremes, case: PortCase) -> Iterator[Exact | Same]:
    checkpoint, outputs = case.checkpoint, port.outputs(case)
    assert isinstance(checkpoint, ExtremeCheckpoint)
    yield numerics.finite(outputs)  # even if a known failure leaves nothing to compare
    vocab_size = checkpoint.outline.vocab_size
    yield from numerics.extremes(outputs, port.due(case), checkpoint.near_ties, vocab_size)
    if checkpoint.tries_the_mask and (both := port.with_other_hidden_tokens(checkpoint)):
        yield numerics.mask_holds(*both)
