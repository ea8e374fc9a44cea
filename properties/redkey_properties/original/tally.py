"""How alike a model and its original were, over all the inputs that were tried."""

from dataclasses import dataclass, field

import numpy as np

from redkey_spec.inputs import Floats, Mask, ModelInputs

MOST_TOKENS = 64  # of one input whose distributions are compared: a vocabulary is wide


@dataclass(frozen=True)
class Sample:
    """Both models' outputs for one input."""

    inputs: ModelInputs
    originals: Floats  # [B,T,D]
    outputs: Floats  # [B,T,D]
    gaps: Floats  # [B,T], 0 at padding


@dataclass
class Predictions:
    """How alike the two models' next-token distributions are."""

    tokens: int = 0
    divergence: float = 0  # summed, in nats
    same_first: int = 0

    def add(self, sample: Sample, choices: Mask) -> None:
        """`choices` [V] are the tokens that neither model bans."""
        from scipy.special import log_softmax  # slow to import, and most runs have no original

        rows, slots = np.nonzero(sample.inputs.keep)
        chosen = slice(None, None, -(-len(rows) // MOST_TOKENS))
        theirs, ours = (
            log_softmax(logits[rows[chosen], slots[chosen]][:, choices].astype(float), axis=1)
            for logits in (sample.originals, sample.outputs)
        )
        self.tokens += len(ours)
        self.divergence += float((np.exp(theirs) * (theirs - ours)).sum())
        self.same_first += int((theirs.argmax(axis=1) == ours.argmax(axis=1)).sum())

    def __str__(self) -> str:
        if not self.tokens:
            return ""
        return (
            f"The KL divergence from the original is {max(self.divergence, 0) / self.tokens:.1e} "
            f"nats a token, and the first choice agrees on {self.same_first:,} of "
            f"{self.tokens:,} sampled tokens ({1000 * self.same_first // self.tokens / 10:g}%)."
        )


@dataclass
class Tally:
    predictions: Predictions = field(default_factory=Predictions)
    gaps: list[float] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)  # ids
    longest_padded: int = 0

    def add(self, sample: Sample) -> None:
        inputs = sample.inputs
        padded = (keep.shape[1] for keep in (inputs.keep, inputs.source_keep) if not keep.all())
        self.longest_padded = max([self.longest_padded, *padded])
        self.seen |= {*inputs.ids[inputs.keep].tolist()}
        self.gaps += sample.gaps[inputs.keep].tolist()
