"""What a departure from the original amounts to, where it starts, and what causes it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.special import log_softmax

from redkey_properties.engine.findings import Stop
from redkey_properties.probes.models.harness.cases import InputCase
from redkey_properties.probes.numerics.diagnosis.search import diagnose
from redkey_properties.probes.numerics.harness.checkpoint import DesignedCheckpoint, InputShape
from redkey_properties.probes.numerics.harness.comparison import compare_loaded
from redkey_properties.probes.numerics.original.noise import Noise
from redkey_properties.probes.numerics.original.pair import Sample
from redkey_spec.claims.numerics import distance, rms
from redkey_spec.evidence import Text
from redkey_spec.inputs import Mask

_MOST_TOKENS = 64  # of one input whose distributions are compared: a vocabulary is wide
_RUN = 4  # outputs in a row, most of which must depart in a lossy format: single ones do by chance
# The most parameters for which a cause is searched, by profile. That takes hundreds of passes.
_SEARCHABLE = (20_000_000, 20_000_000, 2_000_000_000)


@dataclass
class Predictions:
    """How alike the two models' next-token distributions are."""

    choices: Mask  # [D], the tokens that neither model bans
    tokens: int = 0
    divergence: float = 0  # summed, in nats
    same_first: int = 0

    def add(self, sample: Sample) -> None:
        rows, slots = np.nonzero(sample.inputs.keep)
        chosen = slice(None, None, -(-len(rows) // _MOST_TOKENS))
        theirs, ours = (
            log_softmax(logits[rows[chosen], slots[chosen]][:, self.choices].astype(float), axis=1)
            for logits in (sample.originals, sample.outputs)
        )
        self.tokens += len(ours)
        self.divergence += float((np.exp(theirs) * (theirs - ours)).sum())
        self.same_first += int((theirs.argmax(axis=1) == ours.argmax(axis=1)).sum())

    def __str__(self) -> str:
        return (
            f"The KL divergence from the original is {max(self.divergence, 0) / self.tokens:.1e} "
            f"nats a token, and the first choice agrees on {self.same_first:,} of "
            f"{self.tokens:,} tokens ({self.same_first / self.tokens:.0%})."
        )


def along_the_row(sample: Sample, noise: Noise) -> tuple[str, Text]:
    """Where the departure starts in the row that departs most, and its size from there on."""
    row = int(sample.gaps.sum(axis=1).argmax())
    gaps = sample.gaps[row, sample.inputs.keep[row]]
    departs = gaps > noise.bound(len(gaps))
    lasting = [departs[t] and departs[t : t + _RUN].mean() > 1 / 2 for t in range(len(gaps))]
    start = int(np.argmax(lasting if noise.precision.lossy and any(lasting) else departs))
    edges = {0, start, len(gaps), *(2**power for power in range((len(gaps) - 1).bit_length()))}
    lines = ["position      gap"]
    for first, end in pairwise(sorted(edges)):
        span = f"{first} to {end - 1}" if end > first + 1 else str(first)
        lines.append(f"{span:12}  {rms(gaps[first:end]):7.1e}")
    about = "about " if noise.precision.lossy and start else ""
    words = (
        f"In a row of {len(gaps):,} tokens, the departure starts at {about}position {start:,} "
        f"(from 0), and {departs.sum():,} of its outputs depart."
    )
    return words, Text("\n".join(lines))


def cause(noise: Noise, case: InputCase, sample: Sample) -> str:
    """Only what brings the departure down to noise is named."""
    if words := _other_form(sample, noise.bound(case.length)):
        return words
    if noise.oracle is None:
        return "This is unexplained. A cause is searched for if the original is hf: or ref:."
    if noise.oracle.outline.parameters > noise.pair.subject.context.effort(*_SEARCHABLE):
        return "No cause was searched for at this size. `--profile thorough` does, in minutes."
    context, precision = noise.pair.subject.context, noise.pair.subject.precision.name
    usual = InputShape(bare=True)
    longer = max(usual.length, 2 * case.length), max(usual.source, 2 * case.source)
    length, source = (min(size, context.subject.max_length) for size in longer)
    shapes = usual, InputShape(length, source)
    own = DesignedCheckpoint("original", "its own weights", noise.oracle, context.seed, usual)
    with suppress(Stop):
        comparisons = [compare_loaded(context, replace(own, shape=s), precision) for s in shapes]
        if any(each.departs for each in comparisons) and (diagnosis := diagnose(comparisons)):
            return diagnosis.words
    return "This is unexplained: no known cause or pair fits."


def _other_form(sample: Sample, bound: float) -> str:
    """The same outputs on another scale, which needs no look inside the original."""
    real = tuple(index[-_MOST_TOKENS:] for index in np.nonzero(sample.inputs.keep))
    ours, theirs = sample.outputs[real], sample.originals[real]
    # A departure that is barely beyond the bound would fit these too.
    limit = min(bound, distance(ours, theirs) / 8)
    factor = float(np.vdot(ours, theirs) / (np.vdot(theirs, theirs) or 1))
    if distance(ours, factor * theirs) <= limit * abs(factor):
        return f"The outputs are {factor:.4g} times the original's."
    if distance(ours - (ours - theirs).mean(axis=1, keepdims=True), theirs) <= limit:
        return "Each output differs by one constant, as log-probabilities do from logits."
    return ""
