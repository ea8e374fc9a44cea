"""A decoder's output depends on its own token and the earlier ones, and on nothing else."""

from collections.abc import Iterator
from dataclasses import replace

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds, named
from redkey_properties.models.harness import mask_causes
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_properties.models.harness.cases import model_cases, only_examples
from redkey_properties.models.harness.examples import (
    block_edges,
    every_token,
    two_tokens,
    wide_batches,
)
from redkey_properties.models.harness.faint import not_one_short, too_faint
from redkey_properties.models.harness.grids import with_grid, with_wrong_grid
from redkey_properties.models.harness.windows import (
    at_the_reach,
    beyond_the_reach,
    cuts_beyond,
    has_a_reach,
    of_the_reach,
    one_short,
    past_the_reach,
    reach_of,
    reads_others,
)
from redkey_properties.subjects.models import Decoder, EncoderDecoder
from redkey_spec.claims import batch, causal
from redkey_spec.relations import Moved, Same, Unmoved

_DENSE = 515, 259, 131, 67, 35, 19  # lengths to cut at every slot, just past a power of two


def every_cut(model: ModelCaller) -> list[ModelCase]:
    """A leak shows only if the change begins between the two tokens, so each cut needs a row."""
    budget = model.budget
    length = next((n for n in _DENSE if budget.cost(n, n) < 4 * budget.share), 9)
    length = min(length, budget.longest)
    rows = 1 if model.trial.has_failed(batch.independent) else min(8, budget.tokens // length)
    return [replace(model.small_case(length, max(rows, 1)), every_slot=True)]


def _say_which_cuts(model: ModelCaller, held: Finding) -> Finding:
    if model.budget.is_light:
        return held
    length = every_cut(model)[0].length
    aimed = "; longer rows were cut at their ends and at block edges"
    said = f"Every cut was tried at length {length}{aimed * (length < model.budget.longest)}."
    return with_grid(model, held.adding(said))


@holds(
    causal.no_future,
    Decoder,
    EncoderDecoder,
    if_broken=mask_causes.of_a_leak,
    if_held=_say_which_cuts,
)
@given(
    model_cases(
        shortest=2,
        padded="also",
        prefixed="also",
        packed="also",
        weight=4,
        to_the_limit="always",
        across_edges=True,
    ),
    examples=[every_cut, block_edges, wide_batches],
)
def no_future(model: ModelCaller, case: ModelCase) -> Iterator[Unmoved]:
    inputs, others = model.draw(case)  # two batches that differ in every token
    for cut in model.cuts(case):
        yield causal.no_future(inputs, others, cut)


@holds(causal.no_length, Decoder, EncoderDecoder)
@given(model_cases(shortest=2, to_the_limit="always", across_edges=True))
def no_length(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    inputs = model.inputs(case)
    # With one source token there is no cross-attention mask to blame.
    inputs = replace(inputs, source=inputs.source[:, :1], source_keep=inputs.source_keep[:, :1])
    length = model.generator(Stream.LENGTH, case.layout).integers(1, min(case.length, 33))
    yield causal.no_length(model.run, inputs, int(length))


@holds(
    causal.reads_past,
    Decoder,
    EncoderDecoder,
    unless=too_faint,
    if_broken=mask_causes.of_a_gap,
    if_held=reads_others,
)
@given(
    model_cases(
        shortest=lambda model: 1 + model.first_free,
        padded="also",
        packed="also",
        weight=2,
        to_the_limit="always",
    ),
    examples=[two_tokens, every_token],
)
def reads_past(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    inputs, others = model.draw(case)
    for key in model.keys(case):
        yield causal.reads_past(inputs, others, key, model.subject.window, model.subject.chunk)


@holds(causal.reads_past, Decoder, unless=not_one_short, if_broken=one_short)
@given(only_examples(), examples=[at_the_reach])
def reads_as_far_as_it_reaches(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    yield causal.reaches(*model.draw(case), key=0, slot=case.length - 1)


@holds(
    causal.prefix,
    Decoder,
    needs=named("forward", "prefix"),
    unless=too_faint,
    if_broken=with_wrong_grid,
)
@given(
    model_cases(shortest=2, padded="also", prefixed="always", weight=1.5, to_the_limit="always"),
    examples=[two_tokens],
)
def prefix(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    inputs, others = model.draw(case)
    for key in model.keys(case):
        yield causal.prefix(inputs, others, key, model.subject.window, model.subject.chunk)


@holds(causal.window, Decoder, EncoderDecoder, needs=has_a_reach, if_broken=of_the_reach)
@given(
    model_cases(shortest=beyond_the_reach, padded="also", weight=2, to_the_limit="always"),
    examples=[past_the_reach],
)
def window(model: ModelCaller, case: ModelCase) -> Iterator[Unmoved]:
    (inputs, others), cuts = model.draw(case), cuts_beyond(model, case)
    yield from causal.window(inputs, others, cuts, reach_of(model), model.subject.chunk)
