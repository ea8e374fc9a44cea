"""Packing puts several documents into one row. It must change nothing else."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds, named
from redkey_properties.engine.search import Search
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import model_cases
from redkey_properties.models.harness.grids import with_wrong_grid
from redkey_properties.models.harness.positions import against_running_positions
from redkey_properties.subjects.models import Decoder, Encoder
from redkey_spec.claims import packing
from redkey_spec.inputs import ModelInputs
from redkey_spec.relations import Same, Unmoved

_TAKES_DOCUMENTS = named("forward", "documents")


@holds(packing.isolated, Encoder, Decoder, needs=_TAKES_DOCUMENTS, if_broken=with_wrong_grid)
@given(model_cases(shortest=2, padded="also", packed="always", weight=2))
def isolated(model: ModelCaller, case: ModelCase) -> Iterator[Unmoved]:
    inputs, others = model.draw(case)
    for number in model.aimed(case, 0, case.documents - 1 - model.causal)[: model.rounds(case, 2)]:
        yield packing.isolated(inputs, others, [number], model.causal)
    for parity in (0, 1) if case.documents > 3 else ():  # every boundary at once
        yield packing.isolated(inputs, others, range(parity, case.documents, 2), model.causal)


@given(model_cases(shortest=2, packed="always", to_the_limit="if small"))
def in_the_same_slots(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    """What must still hold if positions run on from one document to the next."""
    yield from packing.in_the_same_slots(model.run, model.inputs(case))


def _positions_run_on(evidence: tuple[ModelCaller, ModelInputs], _: Any) -> bool:
    model, inputs = evidence
    last = inputs.documents[0] == inputs.documents[0, -1]
    one = inputs.part([0], last)
    running = replace(one, documents=one.documents * 0, positions=np.flatnonzero(last)[None])
    return model.agree(model.run(inputs)[0, last], model.run(running)[0])


RUN_ON = Cause(
    "positions.run_on", "positions do not start again with each document", _positions_run_on
)


def _of_running_positions(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    """That is a variant, if the model was not told otherwise."""
    if model.accepts("positions"):
        return diagnose(failure, [RUN_ON], (model, model.inputs(case)))
    if Search(in_the_same_slots, model.trial).run().verdict.broken:
        objection = "a document's outputs change while it stays in the same slots."
    elif not (objection := against_running_positions(model)):
        return variant("running_positions", failure.message, *failure.evidence)
    return failure.plus(note=f"Positions that run on do not explain it: {objection}")


@holds(packing.alone, Encoder, Decoder, needs=_TAKES_DOCUMENTS, if_broken=_of_running_positions)
@given(model_cases(shortest=2, packed="always"))
def alone(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    inputs = model.inputs(case)
    numbers = model.aimed(case, 0, int(inputs.documents[0, -1]))[:4]
    yield from packing.alone(model.run, inputs, numbers)
