"""Known mistakes between a model's hidden states and its answer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause
from redkey_properties.engine.noise import Gap, size
from redkey_properties.subjects.pipeline import ACTIVATIONS, POOLINGS, normalised
from redkey_spec.inputs import Floats

Both = tuple[Floats, Floats | None]  # ours and theirs, one of them under a mistake

_NEARER = 2  # times, that a cause must bring the two
_PADDED_TO = 32, 64, 128, 256, 384, 512
_POOLED = {
    "mean": "the mean of its tokens",
    "cls": "its first token",
    "max": "the maximum over its tokens",
    "lasttoken": "its last token",
    "mean_sqrt_len": "the sum of its tokens over the root of their number",
    "weightedmean": "a mean that is weighted by position",
}


def apart(ours: Floats, theirs: Floats | None) -> Floats:
    """[N]. Answers of another shape are infinitely far."""
    if theirs is None or ours.shape != theirs.shape:
        return np.full(len(ours), np.inf)
    return Gap(size(theirs))(theirs, ours)


@dataclass(frozen=True)
class Answers:
    """Of the model and of its original to the same rows, [N,D]."""

    ours: Floats
    theirs: Floats
    bound: float
    # The original's with its pipeline changed, or None if its steps are not known.
    mistaken: Callable[..., Floats | None]

    def left_by(self, cause: Cause, value: Any) -> Floats:
        """[N], the gaps."""
        with suppress(Exception):  # either may refuse what a mistake makes of a text
            return apart(*cause.body(self, value))
        return apart(self.ours, None)

    def fit(self, cause: Cause, value: Any) -> bool:
        before = apart(self.ours, self.theirs).max()
        return bool(self.left_by(cause, value).max() < min(self.bound, before / _NEARER))


def with_another(step: str, **fixed: Any) -> Callable[[Answers, Any], Both]:
    """The body of a cause that gives this step of the original's pipeline another value."""
    return lambda answers, value: (answers.ours, answers.mistaken(**{step: value}, **fixed))


def _factor(answers: Answers) -> list[float]:
    theirs = answers.theirs
    return [float(np.vdot(answers.ours, theirs) / (np.vdot(theirs, theirs) or 1))]


def _not_normalised(answers: Answers, _: Any) -> Both:
    return normalised(answers.ours), answers.theirs


def _pooled_and_not_normalised(answers: Answers, pooling: str) -> Both:
    return normalised(answers.ours), answers.mistaken(pooling=pooling)


POOLING = Cause(
    "pooling.other",
    lambda pooling: f"it pools a row by {_POOLED[pooling]}, and the original does not",
    with_another("pooling"),
    lambda _: POOLINGS,
)
OF_AN_ANSWER = (
    Cause("answer.not_normalised", "it does not normalise its vectors", _not_normalised),
    Cause(
        "answer.normalised",
        "it normalises its vectors, and the original does not",
        lambda answers, _: (answers.ours, normalised(answers.theirs)),
    ),
    Cause(
        "answer.activation",
        "it applies {value} to the scores, and the original does not",
        lambda answers, name: (answers.ours, ACTIVATIONS[name](answers.theirs)),
        lambda _: ACTIVATIONS,
    ),
    Cause(
        "answer.no_activation",
        "the original applies {value} to the scores, and it does not",
        lambda answers, name: (ACTIVATIONS[name](answers.ours), answers.theirs),
        lambda _: ACTIVATIONS,
    ),
    Cause(
        "answer.classes_reversed",
        "its classes are in the opposite order",
        lambda answers, _: (answers.ours[:, ::-1], answers.theirs),
    ),
    POOLING,
    Cause(
        "pooling.other",
        lambda pooling: f"{POOLING.said(pooling)}; nor does it normalise its vectors",
        _pooled_and_not_normalised,
        POOLING.values,
    ),
    Cause(
        "segments.lost",
        "it gives the model no segments (token types), so both texts of a pair have the first",
        with_another("segments"),
        lambda _: [False],
    ),
    Cause(
        "outputs.factor",
        "its answers are {value:.4g} times the original's",
        lambda answers, factor: (answers.ours, factor * answers.theirs),
        _factor,
    ),
)
OF_FIXED_PADDING = (
    Cause(
        "pooling.padding",
        "it pads each row to {value} tokens, and pools the padding too",
        with_another("pooled_padding"),
        lambda _: _PADDED_TO,
    ),
    Cause(
        "padding.unmasked",
        "it pads each row to {value} tokens, and gives the model no mask",
        with_another("pooled_padding", mask=False),
        lambda _: _PADDED_TO,
    ),
)
