"""The documents' figures, held against what the reference really does."""

from collections.abc import Iterator

from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.figures.harness import MASK_ID, WordCaller, worked_example
from redkey_properties.subjects.reference import Reference
from redkey_spec.claims import figures
from redkey_spec.relations import Exact, Share

_COUNTED = "Counted from the shapes of the reference's weights at full size, with none allocated."
_MEASURED = "Measured by changing each token in turn, in a tiny reference model."
_AS_THE_EXAMPLE_DRAWS = (
    "The reference decided how many words to select, and what each draw makes of its word. "
    "The places and the random word were drawn as the example draws them, not by the "
    "reference, which takes its draws in another order."
)


@holds(figures.bert_base, Reference)
@given(worked_example(_COUNTED))
def bert_base(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.bert_base(reference.shapes("bert-base"))


@holds(figures.presets, Reference)
@given(worked_example(_COUNTED))
def presets(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.presets(reference.shapes)


@holds(figures.bert_grid, Reference)
@given(worked_example(_MEASURED))
def bert_grid(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.bert_grid(reference.influence("bert"))


@holds(figures.gpt_grid, Reference)
@given(worked_example(_MEASURED))
def gpt_grid(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.gpt_grid(reference.influence("gpt"))


@holds(figures.t5_grids, Reference)
@given(worked_example(_MEASURED))
def t5_grids(reference: WordCaller, case: None) -> Iterator[Exact]:
    encoder, decoder = reference.influence("t5_encoder"), reference.influence("t5")
    yield figures.t5_grids(encoder, decoder, cross=reference.influence("t5", changed=0))


@holds(figures.bert_targets, Reference)
@given(worked_example("Made by the reference's masking, told which word to select and to mask it."))
def bert_targets(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.bert_targets(reference.mask_one)


@holds(figures.gpt_targets, Reference)
@given(worked_example("Made by the reference's next-token batches."))
def gpt_targets(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.gpt_targets(reference.shift)


@holds(figures.t5_targets, Reference)
@given(worked_example("Made by the reference's span corruption, told which span to remove."))
def t5_targets(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.t5_targets(reference.remove)


@holds(figures.sentence, Reference)
@given(worked_example(_AS_THE_EXAMPLE_DRAWS))
def sentence(reference: WordCaller, case: None) -> Iterator[Exact]:
    yield figures.sentence(reference.mask_some)


@holds(figures.mask_rate, Reference)
@given(worked_example())
def mask_rate(reference: WordCaller, case: None) -> Iterator[Share]:
    _, labels = reference.mask_many()
    yield figures.mask_rate(labels)


@holds(figures.mask_split, Reference)
@given(worked_example())
def mask_split(reference: WordCaller, case: None) -> Iterator[Share]:
    yield from figures.mask_split(*reference.mask_many(), mask_id=MASK_ID)
