"""What the steps make of one row of logits, with room for ties and for float32's rounding.

Logits are sorted here, the likeliest first, so a token is known by its rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from redkey_spec.claims import sampling
from redkey_spec.claims.sampling import Step
from redkey_spec.inputs import Floats

Steps = Sequence[Step]

# Logits, log odds and ratios this close count as tied. Float32 moves the designs' by up to 1e-4.
SLACK = 1e-3
_EPSILON = 2.0**-24  # what float32 may lose at each term of a sum of chances


@dataclass(frozen=True)
class Expected:
    """A sampler keeps the first `sure` ranks, and none from `possible` on. Between, it is free.

    The arrays have one more entry than the logits, for the rest of the vocabulary.
    """

    sure: int
    possible: int
    least: Floats  # each token's chance, if all the free tokens are kept
    most: Floats  # and if none of the others is
    rounding: float  # how far the chance of any group of tokens may be off


def value_of(steps: Steps, keyword: str, default: float) -> float:
    return next((step.value for step in steps if step.keyword == keyword), default)


def in_words(steps: Steps) -> str:
    return ", ".join(step.keyword for step in steps)


def unit(steps: Steps, keyword: str) -> float:
    """The difference of logits that a step sees as 1: the temperature, if that came before it."""
    keywords = [step.keyword for step in steps]
    earlier = steps[: keywords.index(keyword)] if keyword in keywords else steps
    return value_of(earlier, "temperature", 1)


def finest_unit(steps: Steps) -> float:
    return min(unit(steps, keyword) for keyword in ("top_p", "min_p", "softmax"))


def unfiltered(logits: Floats, steps: Steps) -> Floats:
    """The chances at the steps' temperature, if every one of these tokens is kept."""
    return sampling.chances(logits, [step for step in steps if step.keyword == "temperature"])


def expect(logits: Floats, steps: Steps) -> Expected:
    tie = max(SLACK * finest_unit(steps), 8 * float(np.spacing(np.abs(logits).max())))
    rounding = (len(logits) + 4) * _EPSILON

    def without_ties(count: int) -> int:
        return int(np.sum(logits > logits[count] + tie)) if count < len(logits) else len(logits)

    def with_ties(count: int) -> int:
        return int(np.sum(logits >= logits[min(count, len(logits)) - 1] - tie))

    def kept(sign: int) -> int:
        """How many tokens are left, if every filter errs to the narrow (-1) or the wide side."""

        def eased(keyword: str, value: float) -> float:
            if keyword == "top_k":
                return with_ties(int(value)) if sign > 0 else max(without_ties(int(value)), 1)
            if keyword == "top_p":
                return value + sign * (SLACK * value * (1 - value) + rounding)
            return min(value * (1 - sign * SLACK), 1) if keyword == "min_p" else value

        eased_steps = [step._replace(value=eased(step.keyword, step.value)) for step in steps]
        return int(np.count_nonzero(sampling.chances(logits, eased_steps)))

    sure, possible = without_ties(kept(-1)), with_ties(kept(+1))
    least, most = np.zeros((2, len(logits) + 1))
    widest = unfiltered(logits[:possible], steps)
    least[:sure] = widest[:sure]
    most[:possible] = widest / least.sum() if sure else 1
    return Expected(sure, possible, least, most, rounding)
