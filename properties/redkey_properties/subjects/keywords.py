"""Checks of the keywords that several subjects share."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from redkey_properties.subjects.base import Subject, TokenSubject
from redkey_spec.precision import PRECISIONS


def require_masking(subject: Any) -> None:
    """Of a subject with a `rate`, a `split` and `max_predictions`."""
    require_share(subject, "rate", subject.rate)
    shares = list(subject.split) if isinstance(subject.split, Iterable) else []
    subject.require(
        len(shares) == 3
        and all(isinstance(share, Real) and float(share) >= 0 for share in shares)
        and math.isclose(sum(shares), 1, abs_tol=1e-6),
        "split must be three shares that sum to 1 (the mask token, a random token, unchanged), "
        f"such as (0.8, 0.1, 0.1), not {subject.split!r}.",
    )
    if subject.max_predictions is not None:
        subject.require_whole("max_predictions", 1)


def require_lengths(subject: Any) -> None:
    """Of a subject with a `min_length` and a `max_length`."""
    subject.require_whole("min_length", 1)
    subject.require(
        subject.min_length <= subject.max_length,
        f"min_length is {subject.min_length}, which is above max_length, {subject.max_length}.",
    )


def require_noise(subject: Subject, density: float, mean_span: float) -> None:
    require_share(subject, "density", density)
    subject.require(
        isinstance(mean_span, Real) and 1 <= mean_span < math.inf,
        f"mean_span must be a number of at least 1, not {mean_span!r}.",
    )


def require_share(subject: Subject, keyword: str, value: float) -> None:
    subject.require(
        isinstance(value, Real) and 0 < value <= 1,
        f"{keyword} must be above 0 and at most 1, such as 0.15, not {value!r}.",
    )


def require_flag(subject: Subject, keyword: str) -> None:
    value = getattr(subject, keyword)
    subject.require(value in (True, False), f"{keyword} must be True or False, not {value!r}.")


def require_label(subject: Subject, label: Any) -> None:
    subject.require(isinstance(label, Integral), f"ignore_label must be whole, not {label!r}.")


def require_free_label(subject: TokenSubject, label: int) -> None:
    require_label(subject, label)
    subject.require(
        label in subject.reserved_ids or not 0 <= label < subject.vocab_size,
        f"ignore_label is {label}, which is also an ordinary token. Add it to special_ids.",
    )


def require_loss(subject: Any) -> None:
    """Of a subject with a `precision`, a `max_kl` and perhaps a `min_cosine`."""
    for keyword, most in ("max_kl", math.inf), ("min_cosine", 1):
        limit = getattr(subject, keyword, None)
        is_number = isinstance(limit, Real) and not isinstance(limit, bool)
        subject.require(
            limit is None or (is_number and 0 < float(limit) < most),
            f"{keyword} must be a number such as 0.9, from 0 to {most}, not {limit!r:.60}.",
        )
    if subject.precision is not None:
        subject.require_choice("precision", PRECISIONS)
