"""In an encoder-decoder, every position of the target reads the whole source."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import model_cases
from redkey_properties.models.harness.examples import every_token, two_tokens
from redkey_properties.models.harness.faint import too_faint
from redkey_properties.models.harness.grids import with_grid, with_wrong_grid
from redkey_properties.subjects.models import EncoderDecoder
from redkey_spec.claims import cross
from redkey_spec.relations import Moved, Same


@holds(cross.any_length, EncoderDecoder)
@given(model_cases(shortest=2))
def any_length(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    yield cross.any_length(model.run, model.inputs(case))


def every_source_token(model: ModelCaller) -> list[ModelCase]:
    return [replace(case, length=2, source=case.length) for case in every_token(model)]


@holds(
    cross.whole_source,
    EncoderDecoder,
    unless=too_faint,
    if_broken=partial(with_wrong_grid, in_source=True),
    if_held=partial(with_grid, in_source=True),
)
@given(
    model_cases(padded="also", weight=2, to_the_limit="always"),
    examples=[two_tokens, every_source_token],
)
def whole_source(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    inputs, others = model.draw(case)
    for key in model.keys(case, in_source=True):
        yield cross.whole_source(inputs, others, key)
