"""Outputs have the right shape, are finite, and depend on the tokens."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from redkey_properties.engine.findings import Finding, Stop, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import calling, model_cases, only_examples
from redkey_properties.models.harness.examples import crowds, far_positions
from redkey_properties.models.harness.mends import (
    forward_mends,
    has_time_first,
    likely_pads,
    pad_mends,
    time_first_mends,
)
from redkey_properties.models.harness.outputs import in_place
from redkey_properties.subjects.models import Encoder, Model, Writer
from redkey_spec.claims import output
from redkey_spec.relations import Different, Exact


def _say_what_was_inferred(model: ModelCaller, held: Finding) -> Finding:
    """Every other claim rests on this one, and so holds only for that."""
    subject = model.subject
    standing = (each for each in subject.inferred if getattr(subject, each.keyword) == each.value)
    inferred = ", ".join(map(str, standing))
    return held.plus(note=inferred and f"Inferred from the module: {inferred}.")


def past_a_block(model: ModelCaller) -> list[ModelCase]:
    """A large model does not get its longest row here."""
    return [model.small_case(131)] if model.budget.longest >= 131 else []


@holds(output.shape, Model, mends=forward_mends, if_held=_say_what_was_inferred)
@given(model_cases(weight=0.5, to_the_limit="if small"), examples=[past_a_block])
def shape(model: ModelCaller, case: ModelCase) -> Iterator[Exact]:
    width, returned = model.profile.width, model.returned(model.inputs(case))
    outputs = in_place(returned, "forward", case.rows, case.length)
    yield output.shape("forward", outputs, case.rows, case.length, width)


@holds(output.shape, Encoder, Writer, mends=time_first_mends)
@given(only_examples(), examples=[lambda model: [model.small_case(3, rows=4)]])
def batch_first(model: ModelCaller, case: ModelCase) -> Iterator[Exact]:
    """A model that takes and returns time first has outputs [T,B,D], though they look right."""
    with suppress(Stop):
        if has_time_first(model, case):
            outputs = model.raw(model.inputs(case)).swapaxes(0, 1)
            yield output.shape("forward", outputs, case.rows, case.length)


def _name_banned_tokens(model: ModelCaller, held: Finding) -> Finding:
    count = model.profile.minus_infinite.sum()
    return (
        variant("banned_tokens", f"{count:,} logits are always minus infinity.") if count else held
    )


@holds(output.finite, Model, mends=pad_mends, if_held=_name_banned_tokens)
@given(
    model_cases(weight=0.5, to_the_limit="always", of_the_weights=True),
    examples=[likely_pads, crowds, far_positions],
)
def finite(model: ModelCaller, case: ModelCase) -> Iterator[Exact]:
    inputs, banned = model.inputs(case), model.profile.minus_infinite
    if banned.any():
        yield from output.finite(model.raw(inputs), banned)
        return
    outputs = model.narrow(model.returned(inputs), "forward", inputs)
    yield from output.finite(outputs, np.zeros(outputs.shape[2], bool))
    model.share(inputs, outputs)


@holds(output.varies, Model)
@given(model_cases(through=calling(rounding=noise.no_noise), shortest=2, weight=0.2))
def varies(model: ModelCaller, case: ModelCase) -> Iterator[Different]:
    yield output.varies(model.run, *model.draw(case))
