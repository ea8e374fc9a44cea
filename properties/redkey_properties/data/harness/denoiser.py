"""Texts for BART's noise. Every word is unique, so the source can be traced to it."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.data.harness.collator import (
    Collator,
    DataCase,
    Exchange,
    advice_on_error,
    in_arrays,
)
from redkey_properties.engine.judges import judged, require
from redkey_properties.subjects.data import Denoiser
from redkey_spec.claims import denoise
from redkey_spec.claims.denoise import DenoisingExample, Infillings
from redkey_spec.inputs import Ids

_USUAL = 512  # tokens; longer texts are sent only at a few lengths
_ALIKE = 200  # texts of one length, to see how much the count varies


class Sentences(NamedTuple):
    ids: Ids
    opening: list[int]
    sentences: list[list[int]]
    closing: list[int]


class DenoiserCaller(Collator[Denoiser]):
    DRAWN_TOKENS = ("any",)

    def planned_shapes(self) -> list[int]:
        usual, calls = self.lengths.nearest(_USUAL), self.trial.effort(200, 400, 3000)
        return self.lengths.edges() * 2 + self.lengths.spread(calls, usual // 2, usual)

    def conditions(self, view: DenoisingExample) -> set[str]:
        return {"several sentences"} if len(view.sentences) > 1 else set()

    def send(self, case: DataCase) -> Exchange:
        subject, rng = self.subject, self.trial.rng
        opening = [] if subject.bos_id is None else [subject.bos_id]
        closing = [] if subject.eos_id is None else [subject.eos_id]
        size = min(case.shape - len(opening + closing), len(self.trial.ordinary_ids))
        body, cuts = self.unique_text(size, case.tokens), [0, size]
        if subject.stop_id is not None:
            ends = rng.integers(2, np.clip(size // 2, 3, 16), size).cumsum()  # several, if they fit
            cuts = [0, *ends[ends < size - 1].tolist(), size]
            body[np.array(cuts[1:]) - 1] = subject.stop_id
        ids = np.array([*opening, *body.tolist(), *closing])
        sentences = [body[start:stop].tolist() for start, stop in pairwise(cuts)]
        with advice_on_error(len(ids)):
            returned = in_arrays(self.trial.call("denoise", ids))
        return Exchange(Sentences(ids, opening, sentences, closing), returned)

    def view(self, given: Sentences, returned: Any) -> DenoisingExample:
        subject = self.subject
        require(denoise.output(returned, subject.vocab_size))
        return DenoisingExample(*given, returned[0], returned[1], subject.mask_id, subject.stop_id)


def infillings(denoiser: DenoiserCaller) -> Infillings:
    """Of the longer texts."""
    usual = np.median([len(example.text) for example in denoiser.sample])
    long = [example for example in denoiser.sample if len(example.text) > usual / 2]
    tokens = sum(len(sentence) for example in long for sentence in example.sentences)
    return Infillings(len(long), tokens, sum(e.removed for e in long), sum(e.masks for e in long))


def texts_of_one_length(denoiser: DenoiserCaller) -> tuple[tuple[int, ...], int] | None:
    """What each lost, and their tokens. Only if as little is removed as overlap would explain."""
    subject, sums = denoiser.subject, infillings(denoiser)
    share = denoise.density(sums, subject.density, subject.mean_span)
    if not (denoise.falls_short(sums, subject.density) and judged([share]).verdict.held):
        return None
    examples = [denoiser.call_anew(denoiser.lengths.nearest(_USUAL)) for _ in range(_ALIKE)]
    return tuple(example.removed for example in examples), sum(map(len, examples[0].sentences))
