"""A subject computes what its oracle does, up to the rounding of its number format.

A port's oracle is the reference, or transformers; a model's is its original. In these rules
`outputs` is the subject's, `exact` is the oracle's in float64, and `rounded` is the oracle's in the
subject's precision. Each is [real tokens, D].
"""

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats, Mask
from redkey_spec.precision import ALLOWANCE
from redkey_spec.relations import Exact, Same
from redkey_spec.results import few

FAR = 0.05  # of a token's output: less than reading another key moves it
STRAY_SHARE = 0.05  # of the tokens: a near-tie may fall one way in the port and the other in ours


def rms(x: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def distance(outputs: Floats, exact: Floats) -> float:
    """Relative RMS; infinite if anything is not a number. That of `rounded` is the noise."""
    relative = rms(outputs - exact) / (rms(exact) or 1)
    return relative if np.isfinite(relative) else np.inf


def without_offset(logits: Floats) -> Floats:
    """What a softmax reads. Rounding a large common offset is no noise in that."""
    return np.asarray(logits - logits.mean(axis=-1, keepdims=True))


def token_errors(outputs: Floats, exact: Floats) -> Floats:
    """[tokens], each relative to the exact output."""
    return np.asarray(np.linalg.norm(outputs - exact, axis=1) / np.linalg.norm(exact, axis=1))


def mask_holds(before: Floats, after: Floats) -> bool:
    """Other tokens in the hidden slots move none of a port's outputs, but for near-ties."""
    moved: Mask = ~(token_errors(after, before) <= FAR)  # what is not a number has moved
    return bool(moved.mean() <= STRAY_SHARE)


@claim(
    "numerics.values",
    source="The released code of BERT, RoBERTa, GPT, GPT-2, T5 and BART; transformers",
    rests_on=["determinism.repeats"],
)
def values(outputs: Floats, exact: Floats, noise: float, allowance: float = ALLOWANCE) -> bool:
    """A port's outputs are its oracle's, up to rounding, at every size and scale of weights.

    It holds for each id, and for logits `without_offset` too.
    """
    return distance(outputs, exact) <= allowance * noise


@claim(
    "numerics.options",
    source="transformers' configuration classes",
    rests_on=["numerics.values"],
    variants={
        "refuses_options": "The port raises on a rare option or on a form of config.json, and so "
        "does not misread it."
    },
)
def options(outputs: Floats, exact: Floats, noise: float, allowance: float = ALLOWANCE) -> bool:
    """A port takes its options from the checkpoint's config.json, in each form that is published.

    The checkpoint has one option moved off the family's default, or its config.json is as one
    release of transformers writes it, or has keys left out or null.
    """
    return values(outputs, exact, noise, allowance)


@claim(
    "numerics.extremes",
    source="Transformer, section 3.2.3",
    rests_on=["numerics.values"],
    despite=["numerics.values"],
    variants={
        "finite_mask": "The mask is a finite constant, which only extreme scores overcome, as in "
        "the released code of BERT and GPT-1."
    },
)
def extremes(
    outputs: Floats,
    exact: Floats,
    rounded: Floats,
    least_noise: float,
    near_ties: bool,
    vocab_size: int,
    allowance: float = ALLOWANCE,
) -> bool:
    """Extreme attention scores give the reference's outputs, and do not get past the mask.

    Near-ties could cover a leak, so `mask_holds` must be true as well.
    """
    if not np.isfinite(outputs).all():
        return False
    if not near_ties:
        return values(outputs, exact, max(distance(rounded, exact), least_noise), allowance)
    # A near-tie that falls the other way moves a whole token, so the close tokens are counted.
    bound = max(FAR, ALLOWANCE * float(np.median(token_errors(rounded, exact))))
    ours, ports = ((token_errors(each, exact) <= bound).mean() for each in (rounded, outputs))
    # With ALLOWANCE times the noise, a token must survive that many times the near-ties.
    stray = STRAY_SHARE + 2 / vocab_size  # one near-tie recurs with its token
    return bool(ports > max(1 - stray, 0) * ours**ALLOWANCE)


@claim("numerics.original", source="The original itself", rests_on=["determinism.repeats"])
def original(outputs: Floats, originals: Floats, route: str = "the model") -> Same:
    """A model's outputs are its original's, up to rounding, in one pass and in cached steps."""
    return Same(originals, outputs, f"the original and {route}")


@original.clause
def same_width(width: int, originals: int, vocab_size: int) -> Exact:
    advice = "Let both return logits, or both hidden states"
    if min(width, originals) >= vocab_size:
        advice = f"If the logits are padded, cut both to the vocabulary's {vocab_size:,}"
    widths = f"Outputs are {width:,} wide, and the original's {originals:,}"
    return Exact(width == originals, f"{widths}. {advice}")


@original.clause
def each_logit(outputs: Floats, originals: Floats, least: float, allowed: float) -> Exact:
    """In a coarse format, one wrong logit among thousands is lost in their RMS.

    So each is judged by its usual error over the tokens, as a share of its size or of the `least`.
    """
    errors = np.median(abs(outputs - originals), axis=0)  # [V]
    wrong = np.flatnonzero(errors > allowed * np.maximum(np.median(abs(originals), axis=0), least))
    ids = few([str(token) for token in wrong])
    return Exact(not len(wrong), f"The logit of {ids} departs from the original's on most inputs")
