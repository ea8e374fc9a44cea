"""Segment ids tell the two halves of a pair apart."""

from collections.abc import Iterator
from dataclasses import replace

from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds, named
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import model_cases
from redkey_properties.subjects.models import Decoder, Encoder, Pooled
from redkey_spec.claims import segments
from redkey_spec.relations import Moved


@holds(segments.matter, Encoder, Decoder, Pooled, needs=named("forward", "segments"))
@given(model_cases(shortest=2, padded="also", weight=0.5))
def matter(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    inputs = model.inputs(replace(case, optional=(*case.optional, "segments")))
    for slot in model.aimed(case, 1, case.length - 1)[: max(model.rounds(case) // 2, 1)]:
        yield segments.matter(inputs, slot)
