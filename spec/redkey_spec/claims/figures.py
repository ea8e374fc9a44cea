"""The worked examples, held against what the reference really does.

Every expected value here is a literal. None is computed from a preset or from a default rate,
so that a change to those shows as a failure.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from redkey_spec.claim import claim
from redkey_spec.evidence import Evidence, Grid, Parts, Rows
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact, Share

Words = Sequence[str]
Shapes = Mapping[str, tuple[int, ...]]
# Which outputs move [outputs, tokens] when each token is changed in turn.
Influence = Callable[[Words], Mask]
CrossInfluence = Callable[[Words, Words], Mask]

_BERT, _GPT = "BERT, section 3.1", "GPT, section 3.1"
_SENTENCE = ("red", "key", ".")
_SHARE_ERROR = 0.01  # a share that is off by one point must show


def _figure(holds: bool, *shown: Evidence) -> Exact:
    return Exact(holds, "The reference does not give this figure", figure=shown)


def _size(shapes: Shapes, *prefixes: str) -> int:
    return sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(prefixes))


@claim("figures.bert_base", source="BERT, section 3")
def bert_base(shapes: Shapes) -> Exact:
    """BERT-base has 109,482,240 parameters."""
    expected = {
        "embeddings": 23_837_184,
        "one layer": 7_087_872,
        "12 layers": 85_054_464,
        "pooler": 590_592,
        "total": 109_482_240,
    }
    measured = {
        "embeddings": _size(shapes, "tokens", "segments", "encoder.positions", "encoder.embedding"),
        "one layer": _size(shapes, "encoder.0."),
        "12 layers": _size(shapes, *(f"encoder.{index}." for index in range(12))),
        "pooler": _size(shapes, "pooler."),
        "total": _size(shapes, ""),
    }
    return _figure(measured == expected, Parts(expected, measured))


@claim("figures.presets", source="Each model's paper and released checkpoint")
def presets(shapes_of: Callable[[str], Shapes]) -> Exact:
    """The other presets have their exact counts, each within 6% of the published one.

    Published counts are rounded. T5's "3B" is the furthest off, by 5.2%.
    """
    exact_and_published = {
        "bert-large": (335_141_888, 340e6),
        "roberta-base": (124_645_632, 125e6),
        "gpt1": (116_534_784, 117e6),
        "gpt2": (124_439_808, 124e6),
        "gpt2-medium": (354_823_168, 355e6),
        "gpt2-large": (774_030_080, 774e6),
        "gpt2-xl": (1_557_611_200, 1.5e9),
        "gpt3": (174_604_259_328, 175e9),
        "t5-small": (60_506_624, 60e6),
        "t5-base": (222_903_552, 220e6),
        "t5-large": (737_668_096, 770e6),
        "t5-3b": (2_851_598_336, 3e9),
        "t5-11b": (11_307_321_344, 11e9),
        "flan-t5-small": (76_961_152, 77e6),
        "bart-base": (139_420_416, 140e6),
        "bart-large": (406_291_456, 400e6),
        "smollm2-135m": (134_515_008, 135e6),
        "llama3-8b": (8_030_261_248, 8e9),
        "mistral-7b": (7_241_732_096, 7.3e9),
        "qwen2.5-7b": (7_615_616_512, 7.61e9),
        "qwen3-8b": (8_190_735_360, 8.2e9),
        "gemma2-9b": (9_241_705_984, 9e9),
        "mixtral-8x7b": (46_702_792_704, 46.7e9),
    }
    expected = {name: exact for name, (exact, _) in exact_and_published.items()}
    measured = {name: _size(shapes_of(name), "") for name in expected}
    near = all(
        abs(published - measured[name]) < 0.06 * measured[name]
        for name, (_, published) in exact_and_published.items()
    )
    return _figure(measured == expected and near, Parts(expected, measured))


def _grid(
    name: str,
    reads: Mask,
    outputs: Words,
    tokens: Words,
    expected: str,
    shape: tuple[int, int],
    pairs: int,
) -> Exact:
    """`expected` has a row for each output: `#` where it reads a token, and `.` where not."""
    measured = ["".join("#" if cell else "." for cell in row) for row in reads]
    holds = (measured, reads.shape, reads.sum()) == (expected.split(), shape, pairs)
    return _figure(holds, Grid(expected.split(), measured, name, (*outputs,), (*tokens,)))


@claim("figures.bert_grid", source=_BERT)
def bert_grid(encoder: Influence) -> Exact:
    """On `[MASK] key .`, every output of BERT reads every token: 9 pairs."""
    words = ["[MASK]", "key", "."]
    return _grid("encoder", encoder(words), words, words, "### ### ###", (3, 3), pairs=9)


@claim("figures.gpt_grid", source=_GPT)
def gpt_grid(decoder: Influence) -> Exact:
    """On `BOS red key .`, GPT's outputs read 10 of the 16 pairs."""
    words = ["BOS", "red", "key", "."]
    return _grid("decoder", decoder(words), words, words, "#... ##.. ###. ####", (4, 4), pairs=10)


@claim("figures.t5_grids", source="T5, section 3.2.1")
def t5_grids(encoder: Influence, decoder: CrossInfluence, cross: CrossInfluence) -> Exact:
    """T5 reads all 4 pairs of `[2,2]`, 15 of `[5,5]`, and all 10 of `[5,2]`."""
    source, target = ["<S0>", "."], ["BOS", "<S0>", "red", "key", "<S1>"]
    triangle = "#.... ##... ###.. ####. #####"
    grids = (
        _grid("encoder", encoder(source), source, source, "## ##", (2, 2), pairs=4),
        _grid("decoder", decoder(source, target), target, target, triangle, (5, 5), pairs=15),
        _grid("cross", cross(source, target), target, source, "## ## ## ## ##", (5, 2), pairs=10),
    )
    return _figure(all(grid.holds for grid in grids), *(grid.figure[0] for grid in grids))


def _rows(measured: Sequence[Words], **expected: str) -> Exact:
    rows = Rows(
        {name: [*words] for name, words in zip(expected, measured, strict=True)},
        expected={name: [*text.split()] for name, text in expected.items()},
    )
    return _figure(rows.rows == rows.expected, rows)


@claim("figures.bert_targets", source=_BERT)
def bert_targets(mask: Callable[[Words, int], Sequence[Words]]) -> Exact:
    """With `red` hidden, BERT is given `[MASK] key .` and scored on `red` alone.

    `_` marks an output that is computed, but not scored.
    """
    return _rows(mask(_SENTENCE, 0), input="[MASK] key .", targets="red _ _")


@claim("figures.gpt_targets", source=_GPT)
def gpt_targets(shift: Callable[[Words], Sequence[Words]]) -> Exact:
    """GPT is given `BOS red key .` and scored on `red key . EOS`."""
    text = ["BOS", *_SENTENCE, "EOS"]
    return _rows(shift(text), input="BOS red key .", targets="red key . EOS")


@claim("figures.t5_targets", source="T5, section 3.1.4 and figure 2")
def t5_targets(remove: Callable[[Words, range], Sequence[Words]]) -> Exact:
    """With `red key` removed, T5 reads `<S0> .` and is scored on `<S0> red key <S1> EOS`.

    The example leaves out the EOS that ends a real source.
    """
    source, decoder_input, targets = remove(_SENTENCE, range(2))
    return _rows(
        [source[:-1] if "EOS" in source[-1:] else source, decoder_input, targets],
        source="<S0> .",
        input="BOS <S0> red key <S1>",
        targets="<S0> red key <S1> EOS",
    )


@claim("figures.sentence", source=_BERT)
def sentence(mask: Callable[[Words, int], Sequence[Words]]) -> Exact:
    """Of a sentence's 24 words, 4 are selected: three become `[MASK]`, and one another word.

    The draws are those of NumPy's generator with seed 1.
    """
    text = (
        "the transformer decoder is responsible for generating the output sequence "
        "one token at a time using the encoder output and the previously generated tokens"
    )
    seed = 1
    inputs, labels = mask(text.split(), seed)
    scored = {str(place): word for place, word in enumerate(labels) if word != "_"}
    return _rows(
        [inputs, [*scored], [*scored.values()]],
        input="the transformer decoder is responsible for generating the output [MASK] "
        "one [MASK] at a time using the transformer output and the previously [MASK] tokens",
        places="9 11 17 22",
        targets="sequence token encoder generated",
    )


@claim("figures.mask_rate", source=_BERT)
def mask_rate(labels: Ids) -> Share:
    """Left to its defaults, the masking selects 15% of the tokens."""
    return Share("selections", labels != UNSCORED, least=0.15, most=0.15, needed=_SHARE_ERROR)


@claim("figures.mask_split", source=_BERT)
def mask_split(inputs: Ids, labels: Ids, mask_id: int) -> list[Share]:
    """Of the selected tokens, 80% become `[MASK]`, 10% a random token, and 10% stay."""
    selected = labels != UNSCORED
    masked, unchanged = inputs[selected] == mask_id, inputs[selected] == labels[selected]
    return [
        Share("[MASK]", masked, least=0.8, most=0.8, needed=_SHARE_ERROR),
        Share("random ids", ~masked & ~unchanged, least=0.1, most=0.1, needed=_SHARE_ERROR),
        Share("originals", unchanged, least=0.1, most=0.1, needed=_SHARE_ERROR),
    ]
