"""BART's denoising: shuffle the sentences, mask spans, and write the whole text again."""

from redkey_spec.claims import Claim

_NOISE = "BART, section 2.2"
_RECIPE = "BART, sections 2.2 and 5.1"

OUTPUT = Claim(
    "denoise.output",
    "Source and target are rows of ids of the vocabulary, at every length up to the limit.",
    _NOISE,
)
TARGET = Claim(
    "denoise.target",
    "The target is the whole original text.",
    _NOISE,
    rests_on=(OUTPUT,),
)
SOURCE = Claim(
    "denoise.source",
    "The source is the text's sentences, with a mask token wherever something is missing.",
    _NOISE,
    rests_on=(OUTPUT,),
)
PERMUTATION = Claim(
    "denoise.permutation",
    "Sentences are in a random order if that is declared, and in their own order if not.",
    _NOISE,
    rests_on=(SOURCE,),
    despite=(SOURCE,),
)
DENSITY = Claim(
    "denoise.density",
    "30% of the tokens are removed.",
    _RECIPE,
    rests_on=(SOURCE,),
    despite=(SOURCE,),
    variants={
        "overlapping_spans": "Spans may overlap, so somewhat less is removed, as in fairseq's "
        "denoising_dataset.py."
    },
)
INFILLING = Claim(
    "denoise.infilling",
    "A span of 3 tokens on average becomes one mask token, which does not tell its length.",
    _NOISE,
    rests_on=(DENSITY,),
    despite=(DENSITY,),
)
