"""A batch saves time. It must change nothing else."""

from collections.abc import Iterator
from dataclasses import replace

from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import calling, model_cases
from redkey_properties.models.harness.examples import a_crowd, one_large_call, wide_batches
from redkey_properties.subjects.models import Model
from redkey_spec.claims import batch
from redkey_spec.precision import PRECISIONS
from redkey_spec.relations import Same, Unmoved


def _may_be_int8(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    advice = 'If the model is dynamically quantised, declare `precision="int8"`.'
    is_like_it = model.subject.precision is None and 1e-4 < failure.size < 0.1
    return failure.plus(note=advice) if is_like_it else failure


@holds(batch.independent, Model, if_broken=_may_be_int8)
@given(model_cases(min_rows=2, padded="also"), examples=[wide_batches, a_crowd])
def independent(model: ModelCaller, case: ModelCase) -> Iterator[Unmoved]:
    inputs, others = model.draw(case)
    for row in model.rows(case):
        yield batch.independent(inputs, others, [row])
    if case.rows > 4:  # only some row in the middle may be where a shared capacity runs out
        yield batch.independent(inputs, others, range(1, case.rows, 2))


def _shares_scales(subject: Model) -> str:
    return (
        "" if subject.precision and PRECISIONS[subject.precision].shared_scales else "It has none."
    )


def _rows_do_mix(model: ModelCaller, held: Finding) -> Finding:
    mix = inconclusive("In dynamic int8 the rows share their scales, and so do mix.")
    return mix if held.rounding else replace(held, message="")


@holds(batch.independent, Model, needs=_shares_scales, if_held=_rows_do_mix)
@given(model_cases(through=calling(rounding=noise.of_shared_scales), min_rows=2, weight=0.5))
def independent_under_other_scales(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    """Such a model gets both versions in one batch, under one set of scales. Here it gets two."""
    yield batch.among_other_rows(model.run, *model.draw(case))


@holds(batch.alone, Model)
@given(
    model_cases(min_rows=2, max_rows=lambda model: 2**16, weight=2),
    examples=[wide_batches, one_large_call],
)
def alone(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    yield from batch.alone(model.run, model.inputs(case), model.rows(case, alone=True))
