"""How alike a model and its original were, over all the inputs that were tried."""

from dataclasses import dataclass

import numpy as np

from redkey_properties.original.noise import Noise
from redkey_properties.original.pair import Sample
from redkey_spec.inputs import Mask

MOST_TOKENS = 64  # of one input whose distributions are compared: a vocabulary is wide


@dataclass
class Predictions:
    """How alike the two models' next-token distributions are."""

    choices: Mask  # [D], the tokens that neither model bans
    tokens: int = 0
    divergence: float = 0  # summed, in nats
    same_first: int = 0

    def add(self, sample: Sample) -> None:
        from scipy.special import log_softmax  # slow to import, and most runs have no original

        rows, slots = np.nonzero(sample.inputs.keep)
        chosen = slice(None, None, -(-len(rows) // MOST_TOKENS))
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
            f"{self.tokens:,} sampled tokens ({1000 * self.same_first // self.tokens / 10:g}%)."
        )


class Tally:
    def __init__(self, noise: Noise) -> None:
        self.noise, self.predictions = noise, Predictions(noise.pair.choices)
        self.gaps: list[float] = []
        self.seen: set[int] = set()  # ids
        self.near_ties = self.longest_padded = 0

    def add(self, sample: Sample) -> None:
        for keep in (sample.inputs.keep, sample.inputs.source_keep):
            if not keep.all():
                self.longest_padded = max(self.longest_padded, keep.shape[1])
        self.seen |= {*sample.inputs.ids[sample.inputs.keep].tolist()}
        self.gaps += sample.gaps[sample.inputs.keep].tolist()
        if self.noise.pair.are_logits:
            self.predictions.add(sample)

    def __str__(self) -> str:
        noise = self.noise
        words = [
            f"Outputs are typically {np.median(self.gaps):.1e} from the original's; "
            f"{noise.precision.name} rounding {'explains' if noise.oracle else 'is allowed'} "
            f"{noise.usual_bound:.0e}."
        ]
        if self.near_ties:
            words.append(f"On {self.near_ties} of the inputs, experts were in a near tie.")
        return " ".join([*words, str(self.predictions)] if noise.pair.are_logits else words)
