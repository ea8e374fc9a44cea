"""BART's denoising: shuffle the sentences, mask spans, and write the whole text again."""

from redkey_spec.claim import claim

_NOISE = "BART, section 2.2"
_RECIPE = "BART, sections 2.2 and 5.1"


@claim("denoise.output", source=_NOISE)
def output() -> None:
    """Source and target are rows of ids of the vocabulary, at every length up to the limit."""


@claim("denoise.target", source=_NOISE, rests_on=["denoise.output"])
def target() -> None:
    """The target is the whole original text."""


@claim("denoise.source", source=_NOISE, rests_on=["denoise.output"])
def source() -> None:
    """The source is the text's sentences, with a mask token wherever something is missing."""


@claim(
    "denoise.permutation", source=_NOISE, rests_on=["denoise.source"], despite=["denoise.source"]
)
def permutation() -> None:
    """Sentences are in a random order if that is declared, and in their own order if not."""


@claim(
    "denoise.density",
    source=_RECIPE,
    rests_on=["denoise.source"],
    despite=["denoise.source"],
    variants={
        "overlapping_spans": "Spans may overlap, so somewhat less is removed, as in fairseq's "
        "denoising_dataset.py."
    },
)
def density() -> None:
    """30% of the tokens are removed."""


@claim(
    "denoise.infilling", source=_NOISE, rests_on=["denoise.density"], despite=["denoise.density"]
)
def infilling() -> None:
    """A span of 3 tokens on average becomes one mask token, which does not tell its length."""
