"""A subject computes what its oracle does, up to the rounding of its number format.

A port's oracle is the reference, or transformers; a model's is its original. A port's `outputs` are
[real tokens, D].
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats
from redkey_spec.precision import ALLOWANCE
from redkey_spec.relations import Exact, Same
from redkey_spec.results import few

FAR = 0.05  # of a token's output: less than reading another key moves it
STRAY_SHARE = 0.05  # of the tokens: a near-tie may fall one way in the port and the other in ours


class Due(NamedTuple):
    """What a port's oracle computes from the same checkpoint and inputs."""

    exact: Floats  # in float64
    rounded: Floats  # in the port's precision
    are_logits: bool
    oracle: str  # its name


def without_offset(logits: Floats) -> Floats:
    """What a softmax reads. Rounding a large common offset is no noise in that."""
    return np.asarray(logits - logits.mean(axis=-1, keepdims=True))


def token_errors(outputs: Floats, exact: Floats) -> Floats:
    """[tokens], each relative to the exact output."""
    return np.asarray(np.linalg.norm(outputs - exact, axis=1) / np.linalg.norm(exact, axis=1))


@claim(
    "numerics.values",
    source="The released code of BERT, RoBERTa, GPT, GPT-2, T5 and BART; transformers",
    rests_on=["determinism.repeats"],
)
def values(outputs: Floats, due: Due) -> Iterator[Exact | Same]:
    """A port's outputs are its oracle's, up to rounding, at every size and scale of weights.

    All tokens count as one vector, since one token's rounding says little about another's.
    """

    def same(what: str, exact: Floats, outputs: Floats, rounded: Floats) -> Same:
        complaint = f"on {{place}}, {what} are {{gap:.1e}} from {due.oracle}"
        return Same(exact.ravel(), outputs.ravel(), complaint=complaint, rounded=rounded.ravel())

    yield finite(outputs)
    yield same("outputs", due.exact, outputs, due.rounded)
    if due.are_logits and outputs.shape[1] > 1:
        centred = map(without_offset, (due.exact, outputs, due.rounded))
        yield same("logits without their common offset", *centred)


@values.clause
def finite(outputs: Floats) -> Exact:
    return Exact(np.isfinite(outputs).all(axis=1), "the output is not finite")


@values.clause
def of_a_known_width(width: int, are_logits: bool, logits: int, hidden: int) -> Exact:
    """`logits` is the width of the checkpoint's head, or 0, and `hidden` that of its states."""
    expected = f"logits ({logits}) or " * bool(logits) + f"hidden states ({hidden})"
    advice = 'A port that labels each token needs `task="tag"`, or `task="answer"` for spans'
    complaint = f"Outputs are {width} wide; expected {expected}. {advice}"
    return Exact(are_logits or width == hidden, complaint)


@claim(
    "numerics.options",
    source="transformers' configuration classes",
    rests_on=["numerics.values"],
    variants={
        "refuses_options": "The port raises on a rare option or on a form of config.json, and so "
        "does not misread it."
    },
)
def options(outputs: Floats, due: Due) -> Iterator[Exact | Same]:
    """A port takes its options from the checkpoint's config.json, in each form that is published.

    The checkpoint has one option moved off the family's default, or its config.json is as one
    release of transformers writes it, or has keys left out or null.
    """
    yield from values(outputs, due)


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
def extremes(outputs: Floats, due: Due, near_ties: bool, vocab_size: int) -> Iterator[Exact | Same]:
    """Extreme attention scores give the reference's outputs, and do not get past the mask.

    A near-tie that falls the other way moves a whole token. So where there are `near_ties`, the
    tokens that are close are counted.
    """
    if not near_ties:
        yield from values(outputs, due)
        return
    errors, rounding = (token_errors(each, due.exact) for each in (outputs, due.rounded))
    bound = max(FAR, ALLOWANCE * float(np.median(rounding)))
    close, usual = (errors <= bound).mean(), (rounding <= bound).mean()
    # With ALLOWANCE times the noise, a token must survive that many times the near-ties.
    stray = STRAY_SHARE + 2 / vocab_size  # one near-tie recurs with its token
    least = max(1 - stray, 0) * usual**ALLOWANCE
    far = f"{1 - close:.0%} of the outputs are far from {due.oracle}'s"
    yield Exact(close > least, f"{far}, and near-ties explain {1 - least:.0%}")


@extremes.clause
def mask_holds(before: Floats, after: Floats) -> Exact:
    """Other tokens in the hidden slots move no output. Near-ties would cover that leak above."""
    moved = np.mean(~(token_errors(after, before) <= FAR))  # what is not a number has moved
    complaint = f"Other tokens in the hidden slots move {moved:.0%} of the outputs"
    return Exact(moved <= STRAY_SHARE, complaint)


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


@original.clause
def each_module(gaps: Floats, bounds: Floats, tensor: str, of_experts: bool) -> Exact:
    """Given the same input, each module gives what the original's does, up to its own rounding.

    A near tie may strike a few tokens, so a quarter of them must be beyond their `bounds`. Experts
    are given the same choices too, and one gets only a few tokens, so there two are enough.
    """
    gap, bound = telling_gap(gaps, bounds, of_experts)
    return Exact(gap <= bound, f"{tensor} is off by {gap:.1e} (rounding explains {bound:.0e})")


def telling_gap(gaps: Floats, bounds: Floats, of_experts: bool) -> tuple[float, float]:
    """The gap and the bound of the token by which `each_module` judges."""
    token = np.argsort(gaps / bounds)[len(gaps) - 2 if of_experts else len(gaps) * 3 // 4]
    return float(gaps[token]), float(bounds[token])


@original.clause
def quality(loss: float, accepted: float, figures: str, limit: str) -> Exact:
    """A lossy copy loses no more than its user accepts. `loss` is the least that is plausible."""
    return Exact(loss <= accepted, f"It loses more than {limit} accepts. {figures}")
