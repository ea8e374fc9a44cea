"""A model's real tensors, held against the count that its configuration implies."""

import math
from collections.abc import Iterator

from redkey_properties.engine.cases import through
from redkey_properties.engine.diagnose import because
from redkey_properties.engine.findings import Finding, inconclusive, passed, variant
from redkey_properties.engine.properties import given, one_case
from redkey_properties.engine.registry import declared, holds
from redkey_properties.parameters.harness.caller import CountingCaller
from redkey_properties.parameters.harness.explain import explain, unmatched_tensors
from redkey_properties.parameters.harness.quantised import beyond_quantising
from redkey_properties.subjects.models import Model
from redkey_spec.claims import parameters
from redkey_spec.configs.counts import count_parts
from redkey_spec.evidence import Parts
from redkey_spec.relations import Exact


def _of_another_count(model: CountingCaller, case: None, failure: Finding) -> Finding:
    config, tensors = model.config, model.tensors
    found = explain(config, tensors, model.gives_logits)
    parts = Parts(count_parts(config), found.parts)
    if found.variant:
        return variant(found.variant, f"{failure.message} The difference: {found.words}.", parts)
    failure = failure.plus(parts)
    if found.cause:
        failure = because(failure, found.cause)
    if not (model.subject.precision or "").startswith("int"):
        too_many, too_few = unmatched_tensors(found.nearest, tensors)
        return failure.plus(note=too_many).plus(note=too_few)
    if objection := beyond_quantising(config, tensors):
        return failure.plus(note=f"Quantising does not explain it: {objection}.")
    return inconclusive(
        f"{failure.message} But quantising may hide matrices, and add scales.", parts
    )


def _say_how_many(model: CountingCaller, held: Finding) -> Finding:
    total, parts = sum(map(math.prod, model.tensors.values())), Parts(count_parts(model.config))
    return passed(f"{total:,} parameters in {len(model.tensors):,} tensors.", parts)


@holds(
    parameters.count,
    Model,
    needs=declared("parameters", "config"),
    if_broken=_of_another_count,
    if_held=_say_how_many,
)
@given(through(CountingCaller), examples=[one_case])
def count(model: CountingCaller, case: None) -> Iterator[Exact]:
    yield parameters.count(model.tensors.values(), model.config)
